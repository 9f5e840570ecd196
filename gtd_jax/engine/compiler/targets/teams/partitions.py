"""Divides the points of a nest among the threads of a team."""

import math
from collections.abc import Container, Iterable
from typing import NamedTuple, TypeAlias

from gtd_jax.engine.compiler.nests import Nest, Store
from gtd_jax.engine.compiler.terms import ArrayBuffer

WARP = 32  # threads, which can exchange numbers without memory
_FEW_TERMS = 8  # which every thread adds up by itself
_MANY_TERMS = 4 * WARP  # from which one result is worth several warps, and a barrier
_LONG_ROW = 8 * WARP  # terms, from which a warp reads a row together whatever the count of rows


class Split(NamedTuple):
    """Along an axis, thread t takes every `ways`-th point, from `t // stride % ways` on."""

    ways: int
    stride: int


Partition: TypeAlias = dict[int, Split]  # by axis. Every thread takes all of any other axis


def threads_used(partition: Partition) -> int:
    """Later threads have the same points as these."""
    return math.prod(split.ways for split in partition.values())


def threads_summing(nest: Nest, partition: Partition) -> int:
    """How many threads have terms of one result. They are neighbours."""
    return math.prod(split.ways for axis, split in partition.items() if axis >= nest.kept)


def steps(nest: Nest, partition: Partition) -> list[int]:
    """The most points that a thread has along each axis."""
    counts = (partition[k].ways if k in partition else 1 for k in range(len(nest.extents)))
    return [math.ceil(extent / count) for extent, count in zip(nest.extents, counts, strict=True)]


def partition(nest: Nest, threads: int, private: Container[ArrayBuffer]) -> Partition:
    """Every thread must end with all entries of the `private` arrays that the nest writes."""
    if threads == 1:
        return {}
    kept = by_preference(nest, range(nest.kept))
    summed = by_preference(nest, range(nest.kept, len(nest.extents)))
    terms = math.prod(nest.extents[nest.kept :])
    is_private = [store.buffer.memory in private for store in nest.stores]
    if all(is_private):
        sharing = threads if terms > _MANY_TERMS else min(threads, WARP)
        counts = spread(nest, summed, sharing if terms > _FEW_TERMS else 1)
    elif any(is_private):  # no two threads may write the same entry, and all need the results
        counts = spread(nest, summed, threads)
        counts[summed[-1]] *= threads // math.prod(counts.values())
    elif summed:
        along_rows = terms >= _LONG_ROW and nest.vector in summed
        spare = threads // _power_of_two(nest.points // terms)
        counts = spread(nest, summed, min(WARP, threads if along_rows else max(1, spare)))
        counts |= spread(nest, kept, threads // math.prod(counts.values()))
    else:
        apart = [axis for axis in kept if _writes_apart(nest.stores[0], axis)]
        counts = spread(nest, apart, threads)
    return splits(counts)


def spread(nest: Nest, axes: list[int], threads: int) -> dict[int, int]:
    """How many of these threads lie along each axis, if the earlier axes take all that they can."""
    counts = {}
    for axis in axes:
        counts[axis] = min(threads, _power_of_two(nest.extents[axis]))
        threads //= counts[axis]
    return counts


def splits(counts: dict[int, int]) -> Partition:
    """Neighbouring threads lie along the first of these axes."""
    made: Partition = {}
    for axis, count in counts.items():
        if count > 1:
            made[axis] = Split(count, threads_used(made))
    return made


def by_preference(nest: Nest, axes: Iterable[int]) -> list[int]:
    """Neighbouring threads should read neighbouring entries."""
    long = (axis for axis in axes if nest.extents[axis] > 1)
    return sorted(long, key=lambda axis: (axis != nest.vector, -axis))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _writes_apart(store: Store, axis: int) -> bool:
    """Whether points that differ along an axis never write one entry.

    A scatter's other points are taken in order, so that its result is the same every time.
    """
    parts = zip(store.offset.atoms, store.offset.factors, strict=True)
    looked_up = {factor for atom, factor in parts if atom.op != "axis" and atom.axes}
    return store.offset.stride(axis) not in {None, 0, *looked_up}
