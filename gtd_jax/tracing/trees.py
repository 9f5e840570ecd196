"""Indexing into and choosing between pytrees of arrays."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.tracing.types import Array, Flag

T = TypeVar("T")


def tree_index(table: T, *index: Array | int) -> T:
    """`table[index]` on every array of a pytree, as a slice, which compiles to a plain load."""

    def one(array: Array) -> Array:
        rest = array.shape[len(index) :]
        corner = [jnp.asarray(i, jnp.int32) for i in (*index, *[0] * len(rest))]
        sizes = (1,) * len(index) + rest
        return lax.dynamic_slice(array, corner, sizes, allow_negative_indices=False).reshape(rest)

    return jax.tree.map(one, table)


def tree_repeated(tree: T, count: int | None) -> T:
    """Every array of a pytree, `count` times along a new first axis. None adds no axis."""
    if count is None:
        return tree
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *jnp.shape(leaf))), tree)


def tree_where(condition: Flag, if_true: T, if_false: T) -> T:
    """`jnp.where` on every array of two pytrees, with one condition for all."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
