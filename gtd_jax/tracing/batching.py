"""Branches and loops that stay so under `vmap`."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from gtd_jax.tracing.types import Array

T = TypeVar("T")

any_in_batch_p = Primitive("gtd_jax_any_in_batch")
any_in_batch_p.def_impl(lambda flag: flag)
any_in_batch_p.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(any_in_batch_p, lambda context, flag: [flag])


def any_in_batch(flag: Array) -> Array:
    """A scalar flag; under `vmap`, whether it holds for any member of the batch."""
    return any_in_batch_p.bind(flag)


def _batched(flags: Sequence[Array], axes: Sequence[int]) -> tuple[Array, None]:
    return any_in_batch(flags[0].any()), None


batching.primitive_batchers[any_in_batch_p] = _batched


def when(due: Array, change: Callable[[T], T], old: T) -> T:
    """`change(old)` if it is `due`, and else `old`. A batch skips it unless some member needs it.

    A plain `lax.cond` on a batched flag would compute both branches every time.
    """

    def changed(old: T) -> T:
        return jax.tree.map(lambda new, old: jnp.where(due, new, old), change(old), old)

    return lax.cond(any_in_batch(due), changed, lambda same: same, old)
