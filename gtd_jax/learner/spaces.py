"""Spaces of actions. A discrete one is just its number of actions."""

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
