"""Lets `jax.grad` through a loop of unknown length, which JAX can only differentiate forwards."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree


def call_with_forward_jacobian(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`. Its derivative costs a forward pass per number that is varied."""
    leaves, structure = jax.tree.flatten(args)

    def flat(*leaves: Any) -> Any:
        return function(*jax.tree.unflatten(structure, leaves))

    def jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        varied = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        point, unravel = ravel_pytree({i: primals[i] for i in varied})

        def at(point: Any) -> Any:
            return flat(*(dict(enumerate(primals)) | unravel(point)).values())

        def along(direction: Any) -> Any:
            return jax.jvp(at, (point,), (direction,))

        result, columns = jax.vmap(along, out_axes=(None, 0))(
            jnp.eye(len(point), dtype=point.dtype)
        )
        direction, _ = ravel_pytree(varied)

        def combine(column: Any) -> Any:
            if column.dtype == jax.dtypes.float0:
                return column[0]
            return jnp.tensordot(direction, column, 1, precision="highest")

        return result, jax.tree.map(combine, columns)

    wrapped = jax.custom_jvp(flat)
    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped(*leaves)
