"""Gives each array of a team's kernel the fastest kind of memory that can hold it.

- A *private* array is small. Every thread holds and computes all of it, so all take each branch.
- A *distributed* array lies in registers too, but each thread has only the entries that it uses.
- Any other array lies in shared or in global memory, where `spans` puts it.
"""

import collections
import itertools
import math
from collections.abc import Hashable, Iterator

import numpy as np

from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.nests import Nest, Statement, walk
from gtd_jax.engine.compiler.targets.teams import partitions
from gtd_jax.engine.compiler.targets.teams.partitions import WARP, Partition
from gtd_jax.engine.compiler.targets.teams.searching import best_partition
from gtd_jax.engine.compiler.targets.teams.spans import memories, spans
from gtd_jax.engine.compiler.terms import Affine, ArrayBuffer, offset_of

# The driver reserves local memory for every thread that the GPU could hold.
_LOCAL_BYTES = 2**13  # of all private arrays of a thread that has a run to itself
PRIVATE_ENTRIES = 8  # of an array in a larger team
_REGISTERS = 112  # of a thread, for distributed arrays
_WRITTEN_OUT = 64  # points of a thread in a nest, since registers cannot be indexed in a loop


class Placement:
    """Of one kernel. All its arrays are the `memory` of buffers.

    Attributes:
        private: The private arrays.
        partitions: Of each nest.
        distributed: The distributed arrays.
        exchanges: For each nest whose sums cross warps, the array that they go through.
        spans: Where those arrays lie that are neither in registers, arguments nor constants.
    """

    def __init__(self, statements: list[Statement], layout: Layout) -> None:
        self._layout = layout
        every = list(walk(statements))
        used = (buffer for statement in every for buffer in statement.own_buffers)
        temporaries = [m for m in memories(used) if not m.address and m.values is None]
        self.private = self._private(temporaries)
        self.partitions = {
            statement: best_partition(statement, layout, self.private)
            for statement in every
            if isinstance(statement, Nest)
        }
        others = [memory for memory in temporaries if memory not in self.private]
        self.distributed = self._distributed(others, every)
        self.exchanges = dict(self._exchanges())
        others = [memory for memory in others if memory not in self.distributed]
        room = layout.target.shared_bytes if layout.threads > 1 else 0
        self.spans = spans(others, self.exchanges, statements, room)

    def in_registers(self, buffer: ArrayBuffer) -> bool:
        return buffer.memory in self.private or buffer.memory in self.distributed

    def bytes_behind(self, pointer: str) -> int:
        return max((span.end for span in self.spans.values() if span.pointer == pointer), default=0)

    def _private(self, temporaries: list[ArrayBuffer]) -> set[ArrayBuffer]:
        if self._layout.threads > 1:
            return {memory for memory in temporaries if memory.size <= PRIVATE_ENTRIES}
        small = [m for m in temporaries if m.bytes <= self._layout.costs.local_bytes]
        small.sort(key=lambda memory: memory.bytes)
        totals = itertools.accumulate(memory.bytes for memory in small)
        return {
            memory for memory, total in zip(small, totals, strict=True) if total <= _LOCAL_BYTES
        }

    def _distributed(
        self, candidates: list[ArrayBuffer], statements: list[Statement]
    ) -> set[ArrayBuffer]:
        """The smallest of those whose entries belong to the same threads in every statement."""
        if self._layout.brief:
            return set()
        owners = collections.defaultdict[ArrayBuffer, set[Hashable]](set)
        shares: dict[ArrayBuffer, int] = {}
        for statement in statements:
            if isinstance(statement, Nest):
                for memory, owned_by, share in self._accesses(statement):
                    owners[memory].add(owned_by)
                    shares[memory] = share
            else:
                for buffer in statement.own_buffers:
                    owners[buffer.memory].add(None)
        chosen = set()
        free = _REGISTERS
        for memory in sorted(candidates, key=lambda memory: memory.size):
            if len(owners[memory]) == 1 and None not in owners[memory]:
                # Arrays with one entry for each thread are short-lived, and so are not counted.
                words = math.ceil(memory.dtype.itemsize / 4)
                registers = shares[memory] * words if shares[memory] > 1 else 0
                if registers <= free:
                    chosen.add(memory)
                    free -= registers
        return chosen

    def _accesses(self, nest: Nest) -> Iterator[tuple[ArrayBuffer, Hashable, int]]:
        """Each array that it uses, which threads have which entries, and how many a thread has."""
        partition = self.partitions[nest]
        steps = partitions.steps(nest, partition)
        # Spare threads must repeat the work on a distributed array, and must not on any other.
        mixed = len(nest.stores) > 1 and partitions.threads_used(partition) < self._layout.threads
        accesses = [(load.data[0], offset_of(load)) for load in nest.loads]
        for buffer, offset in [*accesses, *((store.buffer, store.offset) for store in nest.stores)]:
            possible = math.prod(steps) <= _WRITTEN_OUT and not (mixed and buffer in nest.writes)
            share = math.prod(count for axis, count in enumerate(steps) if offset.stride(axis))
            owned_by = _owners(buffer.memory, offset, nest, partition) if possible else None
            yield buffer.memory, owned_by, share

    def _exchanges(self) -> Iterator[tuple[Statement, ArrayBuffer]]:
        for nest, partition in self.partitions.items():
            if (warps := partitions.threads_summing(nest, partition) // WARP) > 1:
                count = warps * sum(store.buffer.size for store in nest.stores if store.fold)
                yield nest, ArrayBuffer((1, count), np.dtype(np.uint64), (count, 1))


def _owners(memory: ArrayBuffer, offset: Affine, nest: Nest, partition: Partition) -> Hashable:
    """The split of each of the array's axes, or None unless the nest goes along all of them."""
    if offset.shift or any(atom.op != "axis" for atom in offset.atoms):
        return None
    strides = {atom.data: stride for atom, stride in zip(offset.atoms, offset.factors, strict=True)}
    walked = sorted((stride, nest.extents[axis]) for axis, stride in strides.items())
    whole = sorted(pair for pair in zip(memory.strides, memory.shape, strict=True) if pair[1] > 1)
    splits = frozenset((strides[k], split) for k, split in partition.items() if k in strides)
    return splits if splits and walked == whole else None
