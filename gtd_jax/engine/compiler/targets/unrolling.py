"""How far the emitter for vectors unrolls a nest."""

import math
from typing import NamedTuple

from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.nests import Nest
from gtd_jax.engine.compiler.terms import BOOL, Term, offset_of


class Unrolling(NamedTuple):
    """Of a nest.

    Attributes:
        tile: How many steps along each axis are written side by side.
        partials: How many partial sums a result has.
        written_out: The axes whose tiles are written one after another, without a loop.
        innermost: The kept axes whose loops go inside those of the other kept axes.
        turned: A load whose entries are neighbours along another axis than the vector's, and that
            axis. A square of them is loaded along it, and transposed in registers.
    """

    tile: list[int]
    partials: int = 1
    written_out: frozenset[int] = frozenset()
    innermost: frozenset[int] = frozenset()
    turned: tuple[Term, int] | None = None


def _shared(nest: Nest, axis: int, cache: int) -> int:
    """The bytes beyond a cache that steps along an axis could load once for all of them."""
    sizes = (load.data[0].bytes for load in nest.loads if offset_of(load).stride(axis) == 0)
    return sum(size for size in sizes if size > cache)


def _reusing(nest: Nest) -> list[int]:
    """The kept axes along which a product meets the same vectors again, from the last one."""
    assert nest.vector is not None
    vectors = [offset_of(load) for load in nest.loads if load.axes >> nest.vector & 1]
    return [
        axis
        for axis in reversed(range(nest.kept))
        if nest.extents[axis] > 1 and vectors and all(at.stride(axis) == 0 for at in vectors)
    ]


def _transposing(nest: Nest) -> tuple[Term, int] | None:
    if nest.vector is None or nest.width < 4:
        return None
    for load in nest.own_loads:
        at = offset_of(load)
        if at.stride(nest.vector) not in (0, 1, None) and load.data[0] not in nest.writes:
            for axis, extent in enumerate(nest.extents):
                if at.stride(axis) == 1 and extent >= nest.width:
                    return load, axis
    return None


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

    if (
        not nest.folded
        and nest.width * nest.operations <= costs.body
        and (turned := _transposing(nest))
    ):
        tile[turned[1]] = nest.width
        return Unrolling(tile, turned=turned)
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
    if vector in outer and len(nest.stores) == 1 and (reusing := _reusing(nest)):
        widen([vector], costs.panel)
        room = min(3 * costs.registers // 4 // tile[vector], 3 * costs.sums // 2)
        if (
            math.prod(steps[axis] for axis in reusing) * tile[vector] > costs.sums
            and 2 * most >= room * tile[vector]
        ):
            widen(reusing, room)
            widen(inner, terms if terms <= costs.jam else 1)
            overflows = _shared(nest, reusing[0], costs.caches[0])
            return Unrolling(tile, innermost=frozenset(reusing if overflows else ()))
        tile[vector] = 1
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
