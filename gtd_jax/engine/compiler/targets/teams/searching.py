"""Looks for a partition that spares a team of several warps many passes through its memory."""

import collections
import functools
import itertools
import math
from collections.abc import Container, Iterator

from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.nests import Nest
from gtd_jax.engine.compiler.targets.teams import partitions, tiles
from gtd_jax.engine.compiler.targets.teams.partitions import WARP, Partition
from gtd_jax.engine.compiler.terms import Affine, ArrayBuffer, offset_of

# The usual partition lets arrays stay in registers, so another must take at most this share of
# its time.
_WORTHWHILE = 0.7
_FEW_POINTS = 4  # of a thread
_SCHEDULERS = 4  # of a multiprocessor. Each issues one instruction of a warp in a cycle
_LINE = 128  # bytes of global memory, which a warp loads in one pass
_BANK = 4  # bytes of shared memory
_LARGE_BYTES = 2**15  # of an array that may well lie in global memory


def best_partition(nest: Nest, layout: Layout, private: Container[ArrayBuffer]) -> Partition:
    """The usual one, unless another is clearly faster."""
    usual = partitions.partition(nest, layout.threads, private)
    free = all(
        (store.fold or store.plain) and store.buffer.memory not in private for store in nest.stores
    )
    large = layout.threads > WARP and nest.points >= _FEW_POINTS * layout.threads
    if layout.brief or not (free and large):
        return usual
    cycles = functools.partial(_cycles, nest)
    best = min(_candidates(nest, layout.threads), key=cycles, default=usual)
    return best if cycles(best) < _WORTHWHILE * cycles(usual) else usual


def _candidates(nest: Nest, threads: int) -> Iterator[Partition]:
    """So many threads share each sum, so many lie along one axis, and others along the rest."""
    kept = partitions.by_preference(nest, range(nest.kept))
    summed = partitions.by_preference(nest, range(nest.kept, len(nest.extents)))
    powers = [2**k for k in range(threads.bit_length())]
    seen = set()
    for sharing, first, along, used in itertools.product(powers, kept, powers, powers[-3:]):
        if sharing <= WARP and sharing * along <= used:
            counts = partitions.spread(nest, summed, sharing)
            counts |= partitions.spread(nest, [first], along)
            others = [axis for axis in kept if axis != first]
            counts |= partitions.spread(nest, others, used // math.prod(counts.values()))
            partition = partitions.splits(counts)
            if (key := tuple(partition.items())) not in seen:
                seen.add(key)
                yield partition


def _cycles(nest: Nest, partition: Partition) -> float:
    """An estimate for one multiprocessor, from its passes through memory and its instructions."""
    steps = partitions.steps(nest, partition)
    sizes = tiles.tile(nest, steps)
    points = math.prod(steps)
    results = math.prod(steps[: nest.kept])
    accesses = [(x.data[0], offset_of(x), tiles.repeats(x, steps, sizes)) for x in nest.loads]
    accesses += [(x.buffer, x.offset, results if x.fold else points) for x in nest.stores]
    passes = sum(count * _passes(buffer, offset, partition) for buffer, offset, count in accesses)
    rounds = partitions.threads_summing(nest, partition).bit_length() - 1
    shuffles = rounds * results * sum(bool(store.fold) for store in nest.stores)
    arithmetic = points * max(1, nest.operations - len(nest.loads) - len(steps))
    instructions = arithmetic + sum(count for *_, count in accesses) + 2 * shuffles
    warps = math.ceil(partitions.threads_used(partition) / WARP)
    # A lone warp leaves its scheduler idle about half of the time.
    return warps * (passes + shuffles) + max(2, warps / _SCHEDULERS) * instructions


def _passes(buffer: ArrayBuffer, offset: Affine, partition: Partition) -> int:
    """That serve one access of a warp: one for each word of a bank, or for each line."""
    places = {0}
    for axis, split in partition.items():
        stride = offset.stride(axis)
        apart = _LINE + _BANK if stride is None else stride * buffer.dtype.itemsize
        in_warp = range(min(split.ways, math.ceil(WARP / split.stride)))
        places = {place + k * apart for place in places for k in in_warp}
    words = {place // _BANK for place in places}
    conflicts = max(collections.Counter(word % WARP for word in words).values())
    lines = len({place // _LINE for place in places}) if buffer.bytes > _LARGE_BYTES else 0
    return max(conflicts, lines)
