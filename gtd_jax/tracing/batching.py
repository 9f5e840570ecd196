"""A branch that stays a branch under `vmap`."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.tracing.types import Array

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def _anywhere(flag: Array) -> Array:
    """The flag; under `vmap`, whether it holds for any member of the batch."""
    return flag


@_anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _anywhere(flags.any()), False


def when(due: Array, change: Callable[[T], T], old: T) -> T:
    """`change(old)` if it is `due`, and else `old`. A batch skips it unless some member needs it.

    A plain `lax.cond` on a batched flag would compute both branches every time.
    """

    def changed(old: T) -> T:
        return jax.tree.map(lambda new, old: jnp.where(due, new, old), change(old), old)

    return lax.cond(_anywhere(due), changed, lambda same: same, old)
