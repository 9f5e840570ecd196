"""Spaces of actions. A discrete one is just its number of actions."""

from typing import Protocol, runtime_checkable

import jax
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.tracing.types import Numbers


@jax.tree_util.register_static
class Box:
    """Describes continuous actions: vectors whose entries each lie between two bounds.

    Args:
        low: The lowest value of each entry, [D]. It may be −inf. One number stands for all entries.
        high: The highest value of each entry, likewise.

    Raises:
        ValueError: If the bounds are no vectors of one length, or `low` is not below `high`.

    Examples:
        >>> import gtd_jax as gtd
        >>> torque = gtd.Box([-2.0], [2.0])
        >>> torque, torque.shape
        (Box([-2.0], [2.0]), (1,))
    """

    def __init__(self, low: Numbers, high: Numbers) -> None:
        lows = np.atleast_1d(inputs.numbers("low", low, infinite=True))
        highs = np.atleast_1d(inputs.numbers("high", high, infinite=True))
        shape = (max(len(lows), len(highs), 1),)
        for name, argument, bounds in ("low", low, lows), ("high", high, highs):
            inputs.shaped(name, bounds, shape if np.ndim(argument) else (1,))
        lows, highs = np.broadcast_arrays(lows, highs)
        inputs.refuse("low", lows, lows >= highs, "must lie below high")
        self._bounds = tuple(lows.tolist()), tuple(highs.tolist())

    @property
    def low(self) -> np.ndarray:
        """The lower bounds, [D]."""
        return np.array(self._bounds[0])

    @property
    def high(self) -> np.ndarray:
        """The upper bounds, [D]."""
        return np.array(self._bounds[1])

    @property
    def shape(self) -> tuple[int]:
        """The shape of one action."""
        return (len(self._bounds[0]),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and self._bounds == other._bounds

    def __hash__(self) -> int:
        return hash(self._bounds)

    def __repr__(self) -> str:
        return f"Box({self.low.tolist()}, {self.high.tolist()})"


@runtime_checkable
class _Space(Protocol):
    """A space of Gymnasium or gymnax."""

    shape: tuple[int, ...] | None
    dtype: np.dtype | None

    def sample(self) -> object: ...


@runtime_checkable
class _Bounded(_Space, Protocol):
    low: Numbers
    high: Numbers


@runtime_checkable
class _Discrete(_Space, Protocol):
    n: int

    def contains(self, action: int) -> bool: ...


def read_actions(actions: object) -> int | Box:
    """Reads a number of actions or a `Box`, either of which may be given as Gymnasium's space."""
    if isinstance(actions, Box):
        return actions
    if isinstance(actions, jax.core.Tracer):
        raise ValueError(
            "actions sets the size of the state, so it cannot be traced. Call start outside jit, "
            "or pass static_argnames='actions' to jit"
        )
    if isinstance(actions, _Bounded):
        shape = actions.shape or ()
        if len(shape) == 1 and np.dtype(actions.dtype).kind == "f":
            return Box(np.broadcast_to(actions.low, shape), np.broadcast_to(actions.high, shape))
    elif isinstance(actions, _Discrete) and actions.shape == ():
        if actions.contains(0) and actions.contains(actions.n - 1):
            return int(actions.n)
    elif not isinstance(actions, _Space):
        return inputs.count("actions", actions)
    raise ValueError(
        "actions must be their number, counted from 0, or a gtd.Box of vectors, but are "
        f"{actions!r}. Pass one of those, and convert each action for the environment"
    )
