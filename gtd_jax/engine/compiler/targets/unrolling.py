"""How far the emitter for vectors unrolls a nest."""

import math
from typing import NamedTuple

from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.nests import Nest
from gtd_jax.engine.compiler.terms import BOOL, offset_of


class Unrolling(NamedTuple):
    """Of a nest.

    Attributes:
        tile: How many steps along each axis are written side by side.
        partials: How many partial sums a result has.
        written_out: The axes whose tiles are written one after another, without a loop.
    """

    tile: list[int]
    partials: int = 1
    written_out: frozenset[int] = frozenset()


def _shared(nest: Nest, axis: int, cache: int) -> int:
    """The bytes beyond a cache that steps along an axis could load once for all of them."""
    sizes = (load.data[0].bytes for load in nest.loads if offset_of(load).stride(axis) == 0)
    return sum(size for size in sizes if size > cache)


def unrolling(nest: Nest, layout: Layout) -> Unrolling:
    costs = layout.costs
    vector = nest.vector
    kept = nest.kept
    steps = [math.ceil(n / nest.width) if k == vector else n for k, n in enumerate(nest.extents)]
    tile = [1] * len(steps)
    terms = math.prod(steps[kept:])
    if layout.brief or math.prod(steps) == 1:
        return Unrolling(tile)
    outer = sorted(range(kept), key=lambda axis: (axis != vector, -axis))
    inner = sorted(range(kept, len(steps)), key=lambda axis: (axis != vector, -axis))
    most = max(1, costs.body // nest.operations)

    def widen(axes: list[int], room: int) -> None:
        for axis in axes:
            tile[axis] = math.ceil(steps[axis] / math.ceil(steps[axis] / max(1, room)))
            room //= tile[axis]

    if not nest.folded:  # a few rows side by side share their loads
        widen(
            [axis for axis in outer if axis != vector and steps[axis] <= costs.jam],
            min(costs.jam, most),
        )
        widen(
            [axis for axis in outer if tile[axis] == 1],
            min(costs.unrolled, most) // math.prod(tile),
        )
        return Unrolling(tile)
    masked = any(buffer.dtype == BOOL and buffer.values is not None for buffer in nest.reads)
    if vector == 0 and masked and math.prod(steps[1:]) <= costs.masked:
        widen([0], 3 if math.prod(steps[1:]) <= costs.masked // 8 else 1)
        widen(outer[1:], costs.jam)
        widen(inner, terms)
        return Unrolling(tile, 1, frozenset(range(1, len(steps))))
    sums = max(1, costs.sums // sum(store.fold is not None for store in nest.stores))
    if vector in inner:  # the rows' registers are reduced together in the end
        rows = [axis for axis in outer if steps[axis] > 1]
        rows.sort(key=lambda axis: -_shared(nest, axis, costs.caches[0]))
        widen(rows[:1], min(nest.width, max(sums, costs.jam), most))
    else:
        widen(outer, min(sums, most))
    results = math.prod(tile)
    room = (
        terms
        if terms * results <= min(4 * costs.unrolled, 2 * most)
        else min(2 * costs.unrolled, most) // results
    )
    widen(inner, room)
    return Unrolling(tile, max(1, min(sums // results, math.prod(tile[kept:]), terms // 4)))
