"""Chooses which runs go through a step together, by counting the step's instructions."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gtd_jax.engine.backends import tiling
from gtd_jax.engine.backends.operations import Operation, operations
from gtd_jax.engine.compiler.target import Costs, Target
from gtd_jax.engine.program import Axes, Program, Variation
from gtd_jax.tracing.dtypes import bytes_of


class Lanes(NamedTuple):
    """So many runs along one axis of the grid. See `Layout.lanes_last`."""

    axis: int = 2
    size: int = 1
    last: bool = False

    @property
    def axes(self) -> Axes:
        """Along which they differ."""
        return 1 << self.axis if self.size > 1 else 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.size if axis == self.axis else 1 for axis in range(3))


def vector_width(program: Program, target: Target) -> int:
    """How many of the program's widest floats a register holds."""
    sizes = [leaf.dtype.itemsize for leaf in program.carry if leaf.dtype.kind == "f"]
    return target.register_bytes // max([4, *sizes])


def _instructions(operation: Operation, lanes: Lanes, width: int, costs: Costs) -> float:
    shape = operation.shape
    entries = math.prod(operation.shape)
    row = max(shape, key=lambda n: min(n, width), default=1) or 1
    alone = (
        operation.each * entries / row * math.ceil(row / width)
        + min(operation.sums, costs.latency) * 3
    )
    if operation.place_axes is not None and len(shape) < 2 and operation.each > 1:
        alone = operation.each * entries  # a scatter goes entry by entry
    if lanes.size == 1 or not operation.axes >> lanes.axis & 1:
        return alone + (costs.latency if operation.sums > 0 and lanes.size == 1 else 0)
    if (operation.place_axes or 0) >> lanes.axis & 1 and (lanes.last or entries < width):
        return (operation.each + 1) * entries * lanes.size
    if lanes.last:
        return costs.without_shuffles * operation.each * entries * lanes.size / width
    return alone * (0.75 * lanes.size if entries > 1 else 1)


def choose(
    program: Program, varies: Variation, shape: tuple[int, ...], workers: int, target: Target
) -> tuple[Lanes, float]:
    """The lanes with which the last worker should finish first, and a run's cost for a step."""
    width = vector_width(program, target)
    steps = [operation for operation in operations(program, varies) if not operation.in_branch]

    def group_cost(lanes: Lanes) -> float:
        pairs = zip(program.carry, varies.carry, strict=True)
        held = sum(
            bytes_of(leaf) * (lanes.size if axes >> lanes.axis & 1 else 1) for leaf, axes in pairs
        )
        slowdown = 1.4 ** sum(held > cache for cache in target.costs.caches)
        return sum(
            _instructions(op, lanes, width, target.costs)
            * op.repeats
            * (slowdown if op.entries > 8 else 1)
            for op in steps
            if not op.masks or op.masks & lanes.axes
        )

    def duration(lanes: Lanes) -> float:
        groups = math.prod(shape) // shape[lanes.axis] * math.ceil(shape[lanes.axis] / lanes.size)
        return math.ceil(groups / workers) * group_cost(lanes)

    most = tiling.runs_on_a_core(program)
    best = min((lanes for lanes in candidates(shape, width) if lanes.size <= most), key=duration)
    return best, group_cost(best) / best.size


def candidates(shape: tuple[int, ...], width: int) -> Iterator[Lanes]:
    yield Lanes()
    for axis in 2, 1, 0:
        if (runs := shape[axis]) > 1:
            yield from (Lanes(axis, count) for count in (2, 3, 4) if count <= runs)
            registers = math.ceil(runs / width)
            parts = {math.ceil(registers / math.ceil(registers / most)) for most in (1, 2, 4, 6)}
            yield from (Lanes(axis, width * part, True) for part in sorted(parts))
