"""The shapes of tiles: small ones for the cores of a CPU, and wide ones for an accelerator."""

import itertools
import math
from collections.abc import Callable, Sequence

from gtd_jax.engine.compiler.terms import Shape
from gtd_jax.engine.program import Axes, Leaves, Program, Variation
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.jaxprs import working_bytes

CPU_BYTES = 2**26  # for the carries and the working memory of a tile's runs
_INPUT_BYTES = 2**23  # of the inputs that vary along one axis of a tile


def for_cores(
    sizes: Shape, program: Program, varies: Variation, units: Shape, workers: int
) -> Shape:
    """A tile whose sides are multiples of `units`."""
    return _tile_shape(sizes, units, _limits(program, varies), runs_on_a_core(program), workers)


def widest(sizes: Shape, runs: float, needed: Callable[[Shape], float], room: float) -> Shape:
    """A tile of at most so many runs, whose `needed` bytes fit the `room`, or else a single run."""
    shape = cut(sizes, runs)
    while (size := needed(shape)) > room and math.prod(shape) > 1:
        shape = cut(sizes, math.prod(shape) * room / size)
    return shape


def cut(sizes: Shape, runs: float) -> Shape:
    """An even part of the grid with at most so many runs, and at least one.

    Settings are cut last, since they share their experience, and problems first.
    """
    shape = list(sizes)
    for axis, size in enumerate(sizes):
        fitting = max(1, min(size, int(runs / (math.prod(shape) // size))))
        shape[axis] = math.ceil(size / math.ceil(size / fitting))
    return tuple(shape)


def leading_shape(axes: Axes, shape: Shape) -> Shape:
    """Of an array in a tile, which is stored only along the axes on which it varies."""
    return tuple(size if axes >> axis & 1 else 1 for axis, size in enumerate(shape))


def bytes_in_tile(leaves: Leaves, marks: Sequence[Axes], shape: Shape) -> int:
    pairs = zip(leaves, marks, strict=True)
    return sum(bytes_of(leaf) * math.prod(leading_shape(axes, shape)) for leaf, axes in pairs)


def runs_on_a_core(program: Program) -> int:
    """The most that a CPU's tile holds."""
    working = max(map(working_bytes, (program.init, program.step)))
    return max(1, CPU_BYTES // (16 + bytes_of(program.carry) + working))


def _limits(program: Program, varies: Variation) -> list[int]:
    """Along each axis, how many runs' inputs a tile may hold."""
    pairs = list(zip(program.inputs, varies.inputs, strict=True))
    sizes = (bytes_of([leaf for leaf, axes in pairs if axes >> axis & 1]) for axis in range(3))
    return [max(1, _INPUT_BYTES // max(1, size)) for size in sizes]


def _even(size: int, parts: int, unit: int = 1) -> int:
    """The length of each part, a multiple of `unit`, when `size` is cut into at most `parts`."""
    return unit * math.ceil(size / (parts * unit))


def _tile_shape(sizes: Shape, units: Shape, limits: list[int], runs: int, workers: int) -> Shape:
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

    def duration(shape: Shape) -> float:
        tiles = math.prod(math.ceil(size / part) for size, part in zip(sizes, shape, strict=True))
        work = shape[1] * (shape[0] * (shape[2] + 0.5) + 0.25)  # with what the runs share
        return math.ceil(tiles / workers) * (work + min(runs, math.prod(sizes)) / 200)

    best = min(itertools.product(*map(options, range(3))), key=duration)
    return tuple(map(min, best, sizes))
