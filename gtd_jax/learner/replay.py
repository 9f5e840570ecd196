"""Learning from batches of past transitions (Lin 1992)."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.checks.machine import fits_memory
from gtd_jax.learner.algorithm import Algorithm, cached
from gtd_jax.learner.combinators import REPLAYED, parts_of, rebuilt
from gtd_jax.learner.params import Hyper, Params, extended
from gtd_jax.learner.parts import Seed, Stage
from gtd_jax.learner.state import BufferRows, State, select_state
from gtd_jax.learner.transition import FEATURE_FIELDS, Transition
from gtd_jax.tracing.dtypes import as_floats, bytes_of, is_float
from gtd_jax.tracing.types import Array, Key, Tree

_SAMPLES = 3  # the `purpose` that `Seed.key` gets for the buffer's key
_FLAGS_AND_ACTIONS = "action", "next_action", "next_available", "truncated", "ended", "active"
_AS_GIVEN = *FEATURE_FIELDS, "next_phi_actions", *_FLAGS_AND_ACTIONS
_MAX_COUNT = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReplayBuffer:
    """A ring of the latest transitions. `count` of them have been added."""

    rows: BufferRows
    count: Array
    key: Key
    batch_size: int = dataclasses.field(metadata={"static": True})


def _check_sizes(buffer_size: int, batch_size: int) -> None:
    if batch_size > buffer_size:
        raise ValueError(
            f"batch_size={batch_size} is larger than buffer_size={buffer_size}; a buffer must hold "
            "a whole batch"
        )


def _as_row(t: Transition) -> Transition:
    """Returns a transition as arrays. Numbers become floats, as a first reward may be the int 1."""
    unconverted = {k: v for k, v in t.given.items() if k in _AS_GIVEN}
    return jax.tree.map(jnp.asarray, Transition(**jax.tree.map(as_floats, t.given) | unconverted))


def _empty(name: str, params: Params, state: State, seed: Seed) -> ReplayBuffer:
    size = int(params.buffer_size)
    batch_size = int(params.batch_size)
    row = _as_row(seed.example)
    _check_sizes(size, batch_size)
    if jax.tree.leaves((state.trace, state.inner and state.inner.trace)):
        raise ValueError(
            f"replay takes steps out of order, so it has no traces, but {name} has one. If that "
            "comes from lam, leave lam out"
        )
    what = f"a replay buffer of {size:,} transitions, with copies,"
    fits_memory(4 * size * bytes_of(row), what, "Lower buffer_size")
    rows = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), row)
    return ReplayBuffer(BufferRows(rows), jnp.int32(0), seed.key(_SAMPLES), batch_size)


def _add_and_sample(params: Params, state: State, t: Transition) -> tuple[ReplayBuffer, Transition]:
    buffer: ReplayBuffer = state.replay
    size = jnp.shape(buffer.rows.transitions.reward)[0]

    def write(rows: Array, row: Array) -> Array:
        if is_float(row) and not is_float(rows):
            raise ValueError(
                f"the buffer was made for {rows.dtype} numbers, and would round {row.dtype} ones. "
                "Give init an example with the dtypes of the transitions to come"
            )
        index = lax.rem(buffer.count, jnp.int32(size))
        row = row.astype(rows.dtype)
        return lax.dynamic_update_index_in_dim(rows, row, index, 0, allow_negative_indices=False)

    # A plain write would be fused into the reads below as well, on a copy of the whole buffer. XLA
    # does not look into a loop, so the row is written twice.
    row = _as_row(t)
    if differing := sorted(row.given.keys() ^ buffer.rows.transitions.given.keys()):
        raise ValueError(
            f"a replay buffer holds the same fields for every step, but Transition.{differing[0]} "
            "is given in only one of this step and the example that the buffer was made for"
        )
    count = jnp.where(
        buffer.count == _MAX_COUNT,
        min(_MAX_COUNT, size + (_MAX_COUNT + 1) % size),
        buffer.count + 1,
    )
    rows = lax.fori_loop(
        0, 2, lambda _, stored: jax.tree.map(write, stored, row), buffer.rows.transitions
    )
    bits = jax.random.bits(jax.random.fold_in(buffer.key, count), (buffer.batch_size,), "uint32")
    indices = lax.rem(bits, jnp.minimum(count, size).astype("uint32")).astype("int32")
    batch = jax.tree.map(
        lambda column: column.at[indices].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        ),
        rows,
    )
    return dataclasses.replace(buffer, rows=BufferRows(rows), count=count), batch


class TargetNetwork(NamedTuple):
    """Weights that follow θ only now and then (Mnih et al. 2015)."""

    theta: Tree
    age: Array


def _copy_when_due(params: Params, state: State, t: Transition) -> tuple[TargetNetwork, Transition]:
    target = state.target._replace(age=state.target.age + 1)
    copied = TargetNetwork(state.theta, jnp.int32(0))
    return select_state(target.age >= params.target_period, copied, target), t


target_network = Stage(
    lambda params, state, seed: TargetNetwork(state.theta, jnp.int32(0)), _copy_when_due
)


@cached
def with_replay(algorithm: Algorithm, buffer_size: int = 4000, batch_size: int = 32) -> Algorithm:
    """Makes an algorithm learn from batches of its latest transitions.

    Each update adds its transition to a buffer, and follows the mean direction of a batch. Batches
    are drawn with replacement, from the first step on. There are no traces, so leave `lam` out.

    Args:
        algorithm: An algorithm that is made of parts, linear or with a network.
        buffer_size: How many transitions are kept. It is the default of a new hyper-parameter.
        batch_size: How many are drawn for each update. It is such a default too.

    Returns:
        An algorithm with the hyper-parameters `buffer_size` and `batch_size`. Its `init` needs
        `key=`, and a transition as `example=`.

    Raises:
        ValueError: If the algorithm is not made of parts or has a buffer already, a size is not a
            positive integer, or `batch_size` exceeds `buffer_size`.

    Examples:
        >>> import gtd_jax as gtd
        >>> params = gtd.with_replay(gtd.gq, buffer_size=500).params(alpha=0.1)
        >>> params.buffer_size, params.batch_size
        (500, 32)
    """
    parts = parts_of(algorithm, "with_replay")
    if "replay" in parts.stages:
        raise ValueError(f"with_replay does not apply to {algorithm.name}: it has a buffer already")
    if parts.observe:
        raise ValueError(
            f"with_replay does not apply to {algorithm.name}: its statistics follow single steps, "
            "and not the mean of a batch"
        )
    size = functools.partial(Hyper, at_least=1, at_most=_MAX_COUNT, integer=True)
    params = extended(
        algorithm.params, {"buffer_size": size(buffer_size), "batch_size": size(batch_size)}
    )
    _check_sizes(buffer_size, batch_size)
    if "lam" in params._field_defaults and "lam" in parts.trace.hyper:
        params = extended(params, {"lam": None})
    return rebuilt(
        algorithm,
        dataclasses.replace(
            parts,
            stages={
                **parts.stages,
                "replay": Stage(functools.partial(_empty, algorithm.name), _add_and_sample),
            },
        ),
        REPLAYED,
        name=f"replay_{algorithm.name}",
        label=f"Replay {algorithm.label}",
        params=params,
    )
