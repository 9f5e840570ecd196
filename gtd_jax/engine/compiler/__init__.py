"""A compiler from jaxprs to machine code, which knows no algorithm and nothing of the engine.

`docs/compiler.md` describes its stages.
"""
