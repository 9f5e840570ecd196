"""Tiles, the blocks of a grid that a worker runs together, as the back ends see them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from gtd_jax.engine.loop import Tile
from gtd_jax.engine.program import ALL_AXES, Axes, Leaves, Program, Variation


class Plan(NamedTuple):
    """How a batch is cut up and run. A checkpoint stores it.

    Attributes:
        shape: Of a tile.
        steps_per_call: At first. It then follows their speed.
        lanes: The runs that go through a step together on a CPU, as a `Lanes`.
        reason_for_xla: Empty if native code is to be tried.
        drawn_ahead: A GPU draws each seed's random bits once for all of its runs.
        chaotic: See `Batch`.
    """

    shape: tuple[int, ...]
    steps_per_call: int
    lanes: tuple[int, int, bool] = (2, 1, False)
    reason_for_xla: str = ""
    drawn_ahead: bool = False
    chaotic: bool = False

    def tiles(self, sizes: Sequence[int]) -> Iterator[Tile]:
        first, second, third = (
            [range(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(sizes, self.shape, strict=True)
        )
        return itertools.product(first, second, third)


class TileInputs(NamedTuple):
    """All that the runs of one tile start from.

    Attributes:
        program: What they run.
        varies: Along which axes each of its arrays varies.
        plan: Of their batch.
        shape: Of the tile, which at the grid's edge is smaller than the plan's.
        inputs: The leaves, with three leading axes.
        keys: [1, seeds, 1, 2]
        length: A run is over once this much of it is done.
        steps: How many steps that takes, if it is known ahead.
    """

    program: Program
    varies: Variation
    plan: Plan
    shape: tuple[int, ...]
    inputs: Leaves
    keys: np.ndarray
    length: int
    steps: int | None

    def corner(self, shape: tuple[int, ...]) -> "TileInputs":
        """Its first runs along each axis."""
        *inputs, keys = (cropped(leaf, ALL_AXES, shape) for leaf in [*self.inputs, self.keys])
        return self._replace(shape=shape, inputs=inputs, keys=keys)


class Pace(NamedTuple):
    """How many steps a call takes. A compiled call cannot be interrupted, so each is kept short.

    Attributes:
        first: While their speed is not known.
        seconds: How long a later call should take, or None if all take as many steps as the first.
        most: In any call.
    """

    first: int
    seconds: float | None = 0.25
    most: int = 2**30

    def after(self, steps: int, seconds: float) -> int:
        """For the call after one of so many steps that took so long."""
        if self.seconds is None:
            return self.first
        fitting = int(steps * self.seconds / max(seconds, 1e-6))
        return max(1, min(fitting, 16 * steps, self.most))


class TileRuns(Protocol):
    """The runs of one tile, as a back end holds them. They start afresh or from a saved carry.

    Attributes:
        backend: What a result's attribute of that name says of them.
        pace: Of its calls.
    """

    backend: str
    pace: Pace

    def advance(self, taken: int, count: int) -> int:
        """Takes up to `count` more steps. Returns how much the slowest run has done."""

    def carry(self) -> list[np.ndarray]:
        """Its leaves, with three leading axes, which have length 1 where the runs share one."""

    def finish(self) -> list[np.ndarray]:
        """The leaves of the results, with the tile's three leading axes."""

    def close(self) -> None:
        """Frees a device's memory at once. Another thread may call it."""


def padded(leaf: np.ndarray, axes: Axes, shape: Sequence[int]) -> np.ndarray:
    """Up to a tile's shape along the `axes`, by repeating its last entry."""
    for axis, length in enumerate(shape):
        if axes >> axis & 1 and leaf.shape[axis] < length:
            leaf = leaf.take(np.arange(length), axis, mode="clip")
    return leaf


def cropped(leaf: np.ndarray, axes: Axes, shape: Sequence[int]) -> np.ndarray:
    """Without padding, and with one entry along any axis that is not among the `axes`."""
    return leaf[
        tuple(slice(length if axes >> axis & 1 else 1) for axis, length in enumerate(shape))
    ]
