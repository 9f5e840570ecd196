"""The tile of a product's sums that a thread keeps in its registers.

A multiprocessor multiplies four times as fast as it loads, so a tile is shaped to save loads.
"""

import math

from gtd_jax.engine.compiler.nests import Nest
from gtd_jax.engine.compiler.terms import Term

_TILE_BYTES = 256  # of a thread's sums
_BODY = 768  # operations in the innermost loop


def is_product(nest: Nest) -> bool:
    """Whether it only sums, and each number that it loads serves several sums."""
    results = sum(1 << axis for axis in range(nest.kept) if nest.extents[axis] > 1)
    reused = all(results & ~load.axes for load in nest.loads)
    return reused and all(store.fold for store in nest.stores)


def tile(nest: Nest, steps: list[int]) -> list[int]:
    """How many of a thread's `steps` along each axis are written side by side."""
    points = max(1, _BODY // nest.operations)
    sums = min(points, _TILE_BYTES // sum(store.buffer.dtype.itemsize for store in nest.stores))
    sizes = [1] * len(steps)

    def doubled(axis: int) -> list[int]:
        return [min(2 * size, steps[k]) if k == axis else size for k, size in enumerate(sizes)]

    def loads(sizes: list[int]) -> int:
        return sum(repeats(load, steps, sizes) for load in nest.loads)

    while larger := [
        wider
        for wider in map(doubled, range(nest.kept))
        if math.prod(sizes) < math.prod(wider) <= sums
    ]:
        sizes = min(larger, key=loads)
    for axis in reversed(range(nest.kept, len(steps))):
        sizes[axis] = min(steps[axis], points // math.prod(sizes))
    return sizes


def repeats(load: Term, steps: list[int], sizes: list[int]) -> int:
    """How often a thread does a load, which all points of a tile share if they can."""
    return math.prod(
        count if load.axes >> axis & 1 else math.ceil(count / size)
        for axis, (count, size) in enumerate(zip(steps, sizes, strict=True))
    )
