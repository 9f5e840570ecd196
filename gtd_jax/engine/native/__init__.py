"""The native back end: a compiler from jaxprs to machine code, which knows no algorithm by name.

`docs/architecture.md` says what each module does.
"""
