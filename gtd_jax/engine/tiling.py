"""Cuts a batch into tiles."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from gtd_jax.engine import accelerators
from gtd_jax.engine.backends import reason_for_xla
from gtd_jax.engine.loop import Batch, Tile
from gtd_jax.engine.native import lanes
from gtd_jax.engine.native.backend import vector_width
from gtd_jax.engine.native.terms import Unsupported
from gtd_jax.engine.program import Program, Variation
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.jaxprs import equations, working_bytes

_CPU_BYTES = 2**26  # for the carries and the working memory of a tile's runs
_INPUT_BYTES = 2**23  # of the inputs that vary along one axis of a tile
_FIRST_INSTRUCTIONS = 10**9  # in a call whose speed is not yet known


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a batch is cut up and run.

    Attributes:
        shape: Of a tile.
        lanes: The runs that the native back end takes together, as a `Lanes`.
        steps_per_call: At first. On a CPU it then follows their speed.
        fixed_loops: Loops have a length that is known when they are compiled, which spares an
            accelerator a round trip to the host after every step.
        reason_for_xla: Empty if the native back end may be tried.
        alone: Its tiles factorise matrices on a CPU, and so take turns on XLA.
    """

    shape: tuple[int, ...]
    lanes: tuple[int, int, bool]
    steps_per_call: int
    fixed_loops: bool
    reason_for_xla: str
    alone: bool

    def tiles(self, sizes: Sequence[int]) -> Iterator[Tile]:
        first, second, third = (
            [range(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(sizes, self.shape, strict=True)
        )
        return itertools.product(first, second, third)


def plan(
    batch: Batch,
    program: Program,
    varies: Variation,
    workers: int,
    platform: str,
    device: Any = None,
) -> Plan:
    """For so many workers on that kind of device. `device` is one of theirs, if they are here."""
    reason = reason_for_xla(platform)
    if platform != "cpu":  # not kept, since the free memory changes
        shape = accelerators.tile_shape(batch, program, varies, workers, device)
        steps = accelerators.steps_per_call(batch.steps)
        return Plan(shape, lanes.Lanes(), steps, True, reason, False)
    key = Plan, varies, batch.shape, batch.steps, batch.chaotic, workers, reason, _CPU_BYTES
    if key not in program.compiled:
        width = 8  # where this machine's is not known, the choice matters only to other machines
        with contextlib.suppress(Unsupported):
            width = vector_width(program)
        grid = (1, 1, 1) if batch.chaotic or reason else batch.shape
        together, cost = lanes.choose(program, varies, grid, workers, width)
        units = [together.size if axis == together.axis else 1 for axis in range(3)]
        runs = _CPU_BYTES // _run_bytes(program)
        shape = _tile_shape(batch.shape, units, _limits(program, varies), max(1, runs), workers)
        steps = max(1, int(_FIRST_INSTRUCTIONS / (1 + cost * math.prod(shape))))
        program.compiled[key] = Plan(shape, together, steps, False, reason, _factorises(program))
    return program.compiled[key]


def _run_bytes(program: Program) -> int:
    return 16 + bytes_of(program.carry) + max(map(working_bytes, (program.init, program.step)))


def _limits(program: Program, varies: Variation) -> list[int]:
    """Along each axis, how many runs' inputs a tile may hold."""
    pairs = list(zip(program.inputs, varies.inputs, strict=True))
    sizes = (bytes_of([leaf for leaf, axes in pairs if axes >> axis & 1]) for axis in range(3))
    return [max(1, _INPUT_BYTES // max(1, size)) for size in sizes]


def _factorises(program: Program) -> bool:
    known = {value for value in vars(jax.lax.linalg).values() if isinstance(value, Primitive)}
    every = (
        e for part in (program.init, program.step, program.finish) for e in equations(part.jaxpr)
    )
    return any(equation.primitive in known for equation in every)


def _even(size: int, parts: int, unit: int = 1) -> int:
    """The length of each part, a multiple of `unit`, when `size` is cut into at most `parts`."""
    return unit * math.ceil(size / (parts * unit))


def _tile_shape(
    sizes: Sequence[int], units: list[int], limits: list[int], runs: int, workers: int
) -> tuple[int, ...]:
    """The tile of at most `runs` with which the last worker should finish first.

    Runs with one key share its random bits and often more, so the middle axis is cut first.
    """
    largest = list(units)
    for axis in (2, 0, 1):
        room = max(1, runs // math.prod(largest)) * units[axis]
        limit = max(1, limits[axis] // units[axis]) * units[axis]
        largest[axis] = min(room, limit, _even(sizes[axis], 1, units[axis]))

    def options(axis: int) -> list[int]:
        fewest = math.ceil(sizes[axis] / largest[axis])
        parts = sorted({fewest, fewest + 1, 2 * fewest, workers * fewest, 2 * workers * fewest})
        return list(dict.fromkeys(_even(sizes[axis], n, units[axis]) for n in parts))

    def duration(shape: tuple[int, ...]) -> float:
        tiles = math.prod(math.ceil(size / part) for size, part in zip(sizes, shape, strict=True))
        work = shape[1] * (shape[0] * (shape[2] + 0.5) + 0.25)  # with what the runs share
        return math.ceil(tiles / workers) * (work + min(runs, math.prod(sizes)) / 200)

    best = min(itertools.product(*map(options, range(3))), key=duration)
    return tuple(map(min, best, sizes))
