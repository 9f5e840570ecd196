"""Calls the caller's functions so that no compiled program holds on to their arrays."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import numpy as np

from gtd_jax.tracing import flags

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def call_with_copies(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """`function(*args)`, on copies of the NumPy arrays that it closes over.

    JAX converts such an array once, and reuses the result for as long as any program holds it,
    even after the array was edited or the precision changed.
    """
    if flags.eager():
        return function(*args, **kwargs)
    closed, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
    copies = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(closed.jaxpr, copies))
