"""The shapes of tiles: small ones for the cores of a CPU, and wide ones for an accelerator."""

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

    def widened(shape: Shape, axis: int) -> list[Shape]:
        """Along an axis on which it still has one unit."""
        unit = units[axis]
        largest = unit * max(1, min(runs // math.prod(shape), limits[axis] // unit))
        fewest = math.ceil(sizes[axis] / largest)
        multiples = [times * fewest for times in (1, 2, 4, workers, 2 * workers)]
        parts = [*multiples, fewest + 1, workers * math.ceil(fewest / workers)]
        sides = dict.fromkeys(_even(sizes[axis], n, unit) for n in sorted(parts))
        return [(*shape[:axis], side, *shape[axis + 1 :]) for side in sides]

    def duration(shape: Shape) -> float:
        tiles = math.prod(math.ceil(size / part) for size, part in zip(sizes, shape, strict=True))
        work = shape[1] * (shape[0] * (shape[2] + 0.5) + 0.25)  # with what the runs share
        return math.ceil(tiles / workers) * (work + min(runs, math.prod(sizes)) / 200)

    shapes = [units]
    for axis in 2, 0, 1:
        shapes = [wider for shape in shapes for wider in widened(shape, axis)]
    return tuple(map(min, min(shapes, key=duration), sizes))
