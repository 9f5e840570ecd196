"""Derivatives where JAX's own would fail, or be NaN for no good reason."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun
from jax.flatten_util import ravel_pytree

from gtd_jax.tracing.jaxprs import call_rewritten
from gtd_jax.tracing.types import Array

T = TypeVar("T")


def _open_closure(function: Callable[[], T]) -> tuple[Callable[..., T], list[Array]]:
    """A function that takes what `function` closes over as its arguments, and those arrays."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    consts = list(closed.consts)
    structure = jax.tree.structure(shapes)
    # Traced once more with those as arguments, so that what outlives this trace holds no tracer.
    opened = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, closed.jaxpr))(consts)
    return lambda *inputs: jax.tree.unflatten(structure, jaxpr_as_fun(opened)(*inputs)), consts


def _batched_alike(function: Callable[..., T]) -> Callable[..., T]:
    """Under `vmap`, a custom derivative fails if it has a batch axis that its result lacks."""

    def tied(*inputs: Array) -> T:
        never = jnp.array(
            [(x.ravel()[:0] != x.ravel()[:0]).any() for x in map(jnp.asarray, inputs)]
        )
        return jax.tree.map(lambda x: jnp.where(never.any(), x, x), function(*inputs))

    return tied


def call_isolated(function: Callable[[], T], failed: Callable[[T], Array], by_columns: bool) -> T:
    """`function()`, with a derivative of exactly 0 in all that it closes over if it `failed`.

    Otherwise 0 · ∞ from one run of a batch would spoil the gradient of an input that all share.

    Args:
        function: Returns a pytree of arrays.
        failed: From that result, whether the run overflowed.
        by_columns: Take a forward pass per number that is varied. That lets `jax.grad` through a
            loop of unknown length, which JAX can only differentiate forwards.
    """
    flat, closed_over = _open_closure(function)
    tied = _batched_alike(flat)

    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[T, T]:
        result = tied(*primals)
        varied = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        point, unravel = ravel_pytree({i: primals[i] for i in varied})

        def along(direction: Array) -> T:
            def at(point: Array) -> T:
                return flat(*(dict(enumerate(primals)) | unravel(point)).values())

            return jax.jvp(at, (point,), (direction,))[1]

        def masked(tangent: Array) -> Array:
            if tangent.dtype == jax.dtypes.float0:
                return tangent
            return jnp.where(failed(result), jnp.zeros_like(tangent), tangent)

        def combine(column: Array) -> Array:
            if column.dtype == jax.dtypes.float0:
                return column[0]
            return jnp.tensordot(direction.astype(column.dtype), column, 1, precision="highest")

        direction = masked(ravel_pytree(varied)[0])
        if by_columns:
            change = jax.tree.map(combine, jax.vmap(along)(jnp.eye(len(point), dtype=point.dtype)))
        else:
            change = along(direction)
        return result, jax.tree.map(masked, change)

    wrapped = jax.custom_jvp(tied)
    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped(*closed_over)


@jax.custom_jvp
def root(square: Array) -> Array:
    """A square root whose derivative at exactly 0 is 0, and not NaN."""
    return jnp.sqrt(square)


@root.defjvp
def _root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = root(*primals)
    return value, tangents[0] * (0.5 / jnp.where(value > 0, value, jnp.inf))


def call_with_safe_roots(function: Callable[[], T]) -> T:
    """`function()`, with `root` for its square roots.

    Adam takes the root of a squared gradient, which is 0 for a weight that no step has touched.
    """
    return call_rewritten(
        function, lambda equation, x: [root(*x)] if equation.primitive.name == "sqrt" else None
    )
