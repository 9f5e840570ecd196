"""Writes statements as the loops of one thread, and reductions across the threads."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gtd_jax.engine.compiler.arrays import Fold
from gtd_jax.engine.compiler.evaluating import Place, Point
from gtd_jax.engine.compiler.instructions import Value, literal
from gtd_jax.engine.compiler.kernel import Code, Kernel
from gtd_jax.engine.compiler.nests import Branching, Nest, Statement, Store
from gtd_jax.engine.compiler.targets.teams import partitions, tiles
from gtd_jax.engine.compiler.targets.teams.barriers import Barriers
from gtd_jax.engine.compiler.targets.teams.entry import with_entry
from gtd_jax.engine.compiler.targets.teams.partitions import WARP
from gtd_jax.engine.compiler.targets.teams.placement import Placement
from gtd_jax.engine.compiler.targets.teams.writing import THREAD, TeamTermWriter, TeamWriter
from gtd_jax.engine.compiler.terms import INT64
from gtd_jax.engine.compiler.totals import Total, folded

# A lone thread's nest is written out up to these sizes, so that its arrays stay in registers.
_MOST_POINTS = 256
_MOST_OPERATIONS = 8192
_TERMS_IN_A_PART = 8  # the fewest that are worth a partial sum of their own


def emit(kernel: Kernel, statements: list[Statement]) -> Code:
    placement = Placement(statements, kernel.layout)
    out = TeamWriter(kernel.layout, placement)
    _statements(out, statements, Barriers(statements, placement))
    return Code(
        with_entry(out, kernel),
        kernel.layout,
        out.constants(),
        scratch_bytes=placement.bytes_behind("%scratch"),
        shared_bytes=placement.bytes_behind("%shared"),
        private_bytes=sum(memory.bytes for memory in placement.private),
    )


def _statements(out: TeamWriter, statements: list[Statement], barriers: Barriers) -> None:
    def selector(statement: Branching) -> Value:
        if statement in barriers.before_selector:
            out.barrier()
        return TeamTermWriter(out).value(statement.selector, Point())

    for statement in statements:
        if statement in barriers.before:
            out.barrier()
        if isinstance(statement, Branching):
            choose = functools.partial(selector, statement)
            for number in out.branches(choose, len(statement.bodies), statement.repeats):
                _statements(out, statement.bodies[number], barriers)
        elif isinstance(statement, Nest):
            _NestWriter(out, statement).write()


class _Axis(NamedTuple):
    """A thread takes every `ways`-th point from `first` on, `unrolled` of them side by side."""

    extent: int
    ways: int
    first: Value | None
    unrolled: int


class _Block(NamedTuple):
    """Points that are written side by side. A thread has them only if all `flags` hold."""

    points: list[tuple[Place, ...]]
    flags: list[Value]


def _blocks(out: TeamWriter, axes: Sequence[_Axis]) -> Iterator[_Block]:
    """Writes loops around what the caller writes for each block."""
    if not axes:
        yield _Block([()], [])
        return
    extent, ways, first, unrolled = axes[0]

    def inner(counter: Value | None, steps: range, flags: list[Value]) -> Iterator[_Block]:
        places = [Place(counter.name if counter else "", step * ways) for step in steps]
        for points, more in _blocks(out, axes[1:]):
            yield _Block([(place, *rest) for place in places for rest in points], flags + more)

    whole, left = divmod(extent, ways)
    looped = whole - whole % unrolled if whole > unrolled else 0
    if looped:
        with out.loop(looped * ways, unrolled * ways) as start:
            counter = out.do(f"add nuw nsw {start}, {first.name}", INT64) if first else start
            yield from inner(counter, range(unrolled), [])
    if looped < whole:
        yield from inner(first, range(looped, whole), [])
    if left and first:
        yield from inner(first, range(whole, whole + 1), [out.below(first, left)])


class _NestWriter:
    def __init__(self, out: TeamWriter, nest: Nest) -> None:
        self.out = out
        self.nest = nest
        self.terms = TeamTermWriter(out, nest.changing)
        self.partition = out.placement.partitions[nest]
        self.steps = partitions.steps(nest, self.partition)
        self.folds = {store: store.fold for store in nest.stores if store.fold}

    def write(self) -> None:
        out = self.out
        nest = self.nest
        axes = self._axes()
        used = partitions.threads_used(self.partition)
        # Spare threads repeat the work of others, unless that would touch the same memory.
        repeated = used == out.layout.threads or all(map(out.placement.in_registers, nest.writes))
        employed = [] if repeated else [out.below(THREAD, used)]
        if not self.folds:
            with self.terms.only_if(employed):
                for block in _blocks(out, axes):
                    self._points([()], block, {})
            return
        for rows, flags in _blocks(out, axes[: nest.kept]):
            totals = self._totals(len(rows))
            with self.terms.only_if(employed + flags):
                for block in _blocks(out, axes[nest.kept :]):
                    self._points(rows, block, totals)
            self._store_results(rows, employed + flags, totals)

    def _axes(self) -> list[_Axis]:
        axes = []
        for axis, (extent, unrolled) in enumerate(
            zip(self.nest.extents, self._unrolled(), strict=True)
        ):
            split = self.partition.get(axis)
            first = self.out.thread_index(split.stride, split.ways) if split else None
            axes.append(_Axis(extent, split.ways if split else 1, first, unrolled))
        return axes

    def _unrolled(self) -> list[int]:
        """How many of a thread's points along each axis are written side by side."""
        nest = self.nest
        layout = self.out.layout
        placement = self.out.placement
        points = math.prod(self.steps)
        small = points <= _MOST_POINTS and points * nest.operations <= _MOST_OPERATIONS
        distributed = any(b.memory in placement.distributed for b in nest.reads | nest.writes)
        if distributed or (layout.threads == 1 and small and not layout.brief):
            return self.steps
        room = min(layout.costs.unrolled, layout.costs.body // nest.operations)
        room = 1 if layout.brief else max(1, room)
        counts = []
        for steps in reversed(self.steps):
            counts.append(min(steps, room))
            room //= counts[-1]
        if nest in placement.exchanges:  # all results go through it at once
            return [*self.steps[: nest.kept], *counts[::-1][nest.kept :]]
        if layout.threads > WARP and tiles.is_product(nest) and not layout.brief:
            return tiles.tile(nest, self.steps)
        return counts[::-1]

    def _totals(self, rows: int) -> dict[Store, list[Total]]:
        terms = math.prod(self.steps[self.nest.kept :])
        parts = self.out.layout.costs.sums // (rows * len(self.folds))
        parts = max(1, min(parts, terms // _TERMS_IN_A_PART))
        return {
            store: [Total(self.terms, fold, 1, parts) for _ in range(rows)]
            for store, fold in self.folds.items()
        }

    def _points(
        self, rows: list[tuple[Place, ...]], block: _Block, totals: dict[Store, list[Total]]
    ) -> None:
        """All loads go before the stores where they may, so that their waits overlap."""
        stores = self.nest.stores
        delayed = []
        with self.terms.only_if(block.flags):
            for column, (number, row) in itertools.product(block.points, enumerate(rows)):
                point = Point([*row, *column])
                values = [self.terms.value(store.value, point) for store in stores]
                for store, x in zip(stores, values, strict=True):
                    if store.fold:
                        totals[store][number].add(x)
                    elif store.plain:
                        delayed.append((store.buffer, store.offset, x, point))
                    else:
                        self.terms.store(store.buffer, store.offset, x, point)
            for arguments in delayed:
                self.terms.store(*arguments)

    def _store_results(
        self, rows: list[tuple[Place, ...]], flags: list[Value], totals: dict[Store, list[Total]]
    ) -> None:
        out = self.out
        summing = partitions.threads_summing(self.nest, self.partition)
        places = list(itertools.product(self.folds, rows))
        parts = [(fold, t.result()) for store, fold in self.folds.items() for t in totals[store]]
        for bit in range(min(summing, WARP).bit_length() - 1):
            parts = [(f, folded(self.terms, f, x, out.butterfly(x, 1 << bit))) for f, x in parts]
        results = self._across_warps(parts) if summing > WARP else [x for _, x in parts]
        in_memory = []
        for (store, row), x in zip(places, results, strict=True):
            if out.placement.in_registers(store.buffer):
                self.terms.store(store.buffer, store.offset, x, Point(row))
            else:
                in_memory.append((store.buffer, store.offset, x, Point(row)))
        if in_memory:
            leads = [out.below(out.thread_index(1, summing), 1)] if summing > 1 else []
            with self.terms.only_if(flags + leads):
                for arguments in in_memory:
                    self.terms.store(*arguments)

    def _across_warps(self, parts: list[tuple[Fold, Value]]) -> list[Value]:
        """From each warp's result to the team's, which every thread gets."""
        out = self.out
        warps = partitions.threads_summing(self.nest, self.partition) // WARP
        exchange = out.address(out.placement.exchanges[self.nest])

        def slot(number: int, warp: Value) -> str:
            kind = f"[{warps} x i64]"
            return out.do(f"getelementptr {kind}, ptr {exchange}, i64 {number}, {warp}", INT64).name

        leads = [out.below(out.thread_index(1, WARP), 1), out.below(THREAD, warps * WARP)]
        with self.terms.only_if(leads):
            for number, (_, x) in enumerate(parts):
                out.store(slot(number, out.thread_index(WARP, warps)), x)
        out.barrier()
        results = []
        for number, (fold, x) in enumerate(parts):
            values = [out.load(slot(number, literal(warp)), x.dtype) for warp in range(warps)]
            results.append(folded(self.terms, fold, *values))
        return results
