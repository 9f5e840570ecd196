"""Compiled programs that are forgotten again, so that a long search does not fill the memory."""

import functools
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

import jax

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
KEPT = 32  # programs, for each function that compiles them


def jit_recent(
    *static: int, compiler_options: dict[str, int | str] | None = None
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`jax.jit` with these static arguments, which keeps only the programs that were used last.

    JAX's own caches hold thousands, at megabytes each, for as long as the function lives.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.lru_cache(maxsize=KEPT)
        def program(key: Hashable) -> Callable[Arguments, Result]:
            copy = functools.wraps(function)(functools.partial(function))
            return jax.jit(copy, static_argnums=static, compiler_options=compiler_options)

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            traced = [argument for i, argument in enumerate(args) if i not in static]
            leaves, structure = jax.tree.flatten((traced, kwargs))
            shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
            return program((tuple(args[i] for i in static), structure, shapes))(*args, **kwargs)

        return call

    return decorate
