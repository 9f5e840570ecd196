"""A rollout: how its steps are stored, and how they are dealt into minibatches."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.checks.machine import fits_memory
from gtd_jax.learner.params import Params
from gtd_jax.learner.state import BufferRows
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.types import Array, Flag, Key, Tree

T = TypeVar("T")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Counts:
    """The hyper-parameters that set shapes. A state keeps them, since `jit` traces the params."""

    rollout: int
    epochs: int
    minibatches: int
    sequence: int = 1

    @classmethod
    def read(cls, params: Params, envs: int) -> "Counts":
        given = _among(params)
        if traced := [name for name, count in given.items() if _is_traced(count)]:
            raise ValueError(
                f"{traced[0]} sets shapes, so start needs it as a plain integer. Call start "
                "outside jit, or sweep it with gtd.sweep"
            )
        counts = cls(**{name: int(count) for name, count in given.items()})
        if counts.rollout % counts.sequence:
            raise ValueError(f"sequence={counts.sequence} must divide rollout={counts.rollout}")
        sequences = envs * counts.rollout // counts.sequence
        if sequences % counts.minibatches:
            kind = f"sequences of {counts.sequence}" if "sequence" in given else "transitions"
            raise ValueError(
                f"minibatches={counts.minibatches} must divide the {sequences} {kind} that "
                f"envs={envs} and rollout={counts.rollout} make"
            )
        return counts

    def check_same(self, params: Params) -> None:
        for name, count in _among(params).items():
            if not _is_traced(count) and count != vars(self)[name]:
                raise ValueError(
                    f"this state was started with {name}={vars(self)[name]}, but the params have "
                    f"{name}={count}. Pass start the params that you will learn with"
                )


def _among(params: Params) -> dict[str, Array]:
    names = {field.name for field in dataclasses.fields(Counts)}
    return {name: count for name, count in params._asdict().items() if name in names}


def _is_traced(count: Array) -> bool:
    return isinstance(count, jax.core.Tracer)


class Rollout(NamedTuple):
    """Room for T steps of N environments, of which `filled` have been taken."""

    rows: BufferRows
    filled: Array
    counts: Counts

    @classmethod
    def empty(cls, step: Transition, counts: Counts) -> "Rollout":
        what = f"a rollout of {counts.rollout:,} steps, with copies,"
        fits_memory(4 * counts.rollout * bytes_of(step), what, "Lower rollout or envs")
        rows = jax.tree.map(lambda x: jnp.zeros((counts.rollout, *x.shape), x.dtype), step)
        return cls(BufferRows(rows), jnp.int32(0), counts)

    def plus(self, step: Transition) -> tuple["Rollout", Array]:
        """Adds a step, and says whether the rollout is full. If so, the next one begins anew."""

        def write(rows: Array, row: Array) -> Array:
            return lax.dynamic_update_index_in_dim(
                rows, row.astype(rows.dtype), self.filled, 0, allow_negative_indices=False
            )

        rows = BufferRows(jax.tree.map(write, self.rows.transitions, step))
        full = self.filled + 1 == self.counts.rollout
        return Rollout(rows, jnp.where(full, 0, self.filled + 1), self.counts), full


def passes(learn: Callable[[T, Tree], T], state: T, rows: Tree, key: Key, counts: Counts) -> T:
    """Learns from each minibatch of each epoch.

    The arrays in `rows` begin with the axes [T, N], and those of a minibatch with [sequence, any].
    """

    def cut(column: Array) -> Array:
        sequences = column.reshape(-1, counts.sequence, *column.shape[1:]).swapaxes(0, 1)
        return sequences.reshape(counts.sequence, -1, *column.shape[2:])

    sequences = jax.tree.map(cut, rows)
    count = jax.tree.leaves(sequences)[0].shape[1]

    def on_minibatch(state: T, chosen: Array) -> tuple[T, None]:
        minibatch = jax.tree.map(lambda column: jnp.take(column, chosen, 1, mode="clip"), sequences)
        return learn(state, minibatch), None

    def epoch(state: T, key: Key) -> tuple[T, None]:
        # `jax.random.permutation` would sort twice, against ties that are too rare to matter here.
        order = jnp.argsort(jax.random.bits(key, (count,), jnp.uint32))
        return lax.scan(on_minibatch, state, order.reshape(counts.minibatches, -1))

    return lax.scan(epoch, state, jax.random.split(key, counts.epochs))[0]


def at_each_step(function: Callable[..., T], *columns: Tree) -> T:
    """Applies a function of one transition's entries along the first two axes."""
    axes = jax.tree.leaves(columns)[0].shape[:2]
    flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), columns)  # for larger products
    return jax.tree.map(lambda y: y.reshape(*axes, *y.shape[1:]), jax.vmap(function)(*flat))


def mean(values: Array, active: Flag) -> Array:
    """The mean over the active transitions, or 0 if there are none."""
    return jnp.where(active, values, 0).sum() / jnp.maximum(jnp.sum(active, dtype=values.dtype), 1)
