"""The state of an algorithm made of parts."""

import typing
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array, Flag, Weights

T = TypeVar("T")
_UNUSED = typing.cast(Weights, None)  # a rule reads only the weights that it has


def is_among(path: tuple[object, ...], fields: Iterable[str]) -> bool:
    """Whether the leaf at a path of a state lies in one of some fields, such as "inner.trace"."""
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return any(f"{name}.".startswith(f"{field}.") for field in fields)


class BufferRows(NamedTuple):
    """The transitions in a replay buffer, stacked."""

    transitions: Transition


def select_state(condition: Flag, new: T, old: T, but: Iterable[str] = ()) -> T:
    """Returns the state `new` if `condition` holds, and else `old`.

    The fields named in `but` are new either way. So are a buffer's rows, which would be slow to go
    through. That is safe, since a row that was written without being counted is written again
    before anything reads it.
    """

    def select_leaf(
        path: tuple[object, ...], new: Array | BufferRows, old: Array
    ) -> Array | BufferRows:
        if isinstance(new, BufferRows) or is_among(path, but):
            return new
        return jnp.where(condition, new, old)

    return jax.tree.map_with_path(
        select_leaf, new, old, is_leaf=lambda node: isinstance(node, BufferRows)
    )


class State(NamedTuple):
    """Holds the state of any algorithm that is made of parts.

    A field that the rule does not use is None. With a network, `theta`, `w` and `v` are pytrees.

    Attributes:
        theta: [n] value weights.
        w: [n] secondary weights.
        v: [n] further secondary weights.
        trace: What the trace remembers of earlier steps.
        optimizer: An optax state per weight vector.
        inner: The state of a learner that runs inside this one.
        scaling: The running statistics of observations and rewards.
        replay: The buffer of past transitions.
        target: The target network.
        statistics: Whatever else the rule itself keeps. Unlike the trace, it outlasts episodes.
        carry: What each recurrent network remembers of the episode, by the name of its weights.

    Examples:
        >>> import gtd_jax as gtd, jax.numpy as jnp
        >>> state = gtd.tdc.init(gtd.tdc.params(alpha=0.1), jnp.ones(3))
        >>> isinstance(state, gtd.State), state.w.tolist(), state.v
        (True, [0.0, 0.0, 0.0], None)
    """

    theta: Weights
    w: Weights = _UNUSED
    v: Weights = _UNUSED
    trace: Any = None
    optimizer: Any = None
    inner: Any = None
    scaling: Any = None
    replay: Any = None
    target: Any = None
    statistics: Any = None
    carry: Any = None
