"""Primitives that are written in JAX from simpler ones. Their keywords are their parameters."""

import functools
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.engine.compiler import pooling, sorting
from gtd_jax.tracing.types import Array, Tree

_BLOCK = 32  # entries that a cumulative sum adds one after another, so that its errors stay small
_CUMULATIVE = {"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min}


def _running_totals(combine: Callable[..., Array], rows: Array) -> Array:
    """Along the first axis. Many rows go in blocks, and each then takes in the earlier ones."""

    def step(total: Array, row: Array) -> tuple[Array, Array]:
        return (combine(total, row),) * 2

    length, *others = rows.shape
    if length <= 2 * _BLOCK:
        return jnp.concatenate([rows[:1], lax.scan(step, rows[0], rows[1:])[1]])
    padded = jnp.pad(rows, [(0, -length % _BLOCK), *[(0, 0)] * len(others)])
    blocks = padded.reshape(-1, _BLOCK, *others)
    within = _running_totals(combine, blocks.swapaxes(0, 1)).swapaxes(0, 1)
    earlier = _running_totals(combine, within[:-1, -1])
    later = combine(jnp.broadcast_to(earlier[:, None], within[1:].shape), within[1:])
    return jnp.concatenate([within[:1], later]).reshape(padded.shape)[:length]


def _cumulative(combine: Callable[..., Array], x: Array, *, axis: int, reverse: bool) -> Array:
    rows = jnp.moveaxis(lax.rev(x, [axis]) if reverse else x, axis, 0)
    totals = _running_totals(combine, rows)
    return jnp.moveaxis(totals[::-1] if reverse else totals, 0, axis)


class _HighPrimitive(Protocol):
    in_tree: jax.tree_util.PyTreeDef

    def expand(self, *args: Tree) -> Tree: ...


def _expanded(*args: Array, _prim: _HighPrimitive) -> list[Array]:
    """From jax 0.12, a function such as `searchsorted` is one primitive that holds its own code."""
    return jax.tree.leaves(_prim.expand(*jax.tree.unflatten(_prim.in_tree, args)))


COMPOSITES: dict[str, Callable[..., Array | list[Array]]] = {
    "call_hi_primitive": _expanded,
    **{f"cum{name}": functools.partial(_cumulative, step) for name, step in _CUMULATIVE.items()},
    "cumlogsumexp": functools.partial(_cumulative, jax.numpy.logaddexp),
    **sorting.COMPOSITES,
    **pooling.COMPOSITES,
}
