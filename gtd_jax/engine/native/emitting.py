"""Writes tasks: loops, branches, unrolled tiles and reductions."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from gtd_jax.engine.native.arrays import Fold
from gtd_jax.engine.native.evaluating import Evaluator, Place, Point
from gtd_jax.engine.native.instructions import Value, Writer, literal, spelled
from gtd_jax.engine.native.nests import Branching, Nest, Task, unrolling
from gtd_jax.engine.native.storing import Target
from gtd_jax.engine.native.terms import BOOL, INT64, LANE, Term, term, within

Tile: TypeAlias = list[tuple[Place, int]]  # a start and a size along each axis


def emit(out: Writer, tasks: list[Task], target: Target) -> None:
    for task in tasks:
        if isinstance(task, Branching):
            _branching(out, task, target)
        elif isinstance(task, Nest) and not task.idle:
            _nest(out, task, target)


def _branching(out: Writer, task: Branching, target: Target) -> None:
    head, end, *labels = (out.name() for _ in range(2 + len(task.bodies)))
    out.write(f"br label %{head}")
    out.begin(head)
    which = Evaluator(out).value(task.selector, Point())
    if task.repeats:
        out.write(f"br {which}, label %{labels[0]}, label %{end}")
    else:
        cases = (
            f"{literal(k, which.dtype)}, label %{label}" for k, label in enumerate(labels[:-1])
        )
        out.write(f"switch {which}, label %{labels[-1]} [{' '.join(cases)}]")
    for label, body in zip(labels, task.bodies, strict=True):
        out.begin(label)
        emit(out, body, target)
        out.write(f"br label %{head if task.repeats else end}")
    out.begin(end)


def _tiles(out: Writer, axes: Sequence[tuple[int, int, bool]]) -> Iterator[Tile]:
    """Writes loops around what the caller writes for a tile. What is left over is a smaller tile.

    Each axis has its extent, the size of a tile, and whether it is written out without a loop.
    """
    if not axes:
        yield []
        return

    def inner(start: Place, size: int) -> Iterator[Tile]:
        return ([(start, size), *rest] for rest in _tiles(out, axes[1:]))

    extent, size, written_out = axes[0]
    looped = 0 if written_out or extent < 2 * size else extent - extent % size
    if looped:
        counter, head, end = out.variable("i64"), out.name(), out.name()
        out.store(counter, literal(0))
        out.write(f"br label %{head}")
        out.begin(head)
        yield from inner(Place((start := out.load(counter, INT64)).name, 0), size)
        out.store(counter, ahead := out.do(f"add nuw nsw {start}, {size}", INT64))
        out.write(f"br {out.do(f'icmp ne {ahead}, {looped}', BOOL)}, label %{head}, label %{end}")
        out.begin(end)
    for first in range(looped, extent, size):
        yield from inner(Place("", first), min(size, extent - first))


def _points(nest: Nest, tile: Tile, first: int) -> list[Point]:
    """Those of a tile over the axes from `first` on. Rows come side by side, to share loads."""
    along = [axis == nest.vector for axis in range(first, first + len(tile))]
    sizes = [size for _, size in tile]
    ranges = [range(0, n, nest.width if flag else 1) for flag, n in zip(along, sizes, strict=True)]
    length, points = max(itertools.compress(sizes, along), default=1), []
    for steps in sorted(
        itertools.product(*ranges), key=lambda s: sum(itertools.compress(s, along))
    ):
        places = [start.plus(step) for (start, _), step in zip(tile, steps, strict=True)]
        width = min(nest.width, length - sum(itertools.compress(steps, along)))
        points.append(Point(places, nest.vector, width))
    return points


def _changing(nest: Nest) -> set[Term]:
    """The terms that read a buffer which the nest patches, and so may not be shared by points."""
    found = {load for load in nest.loads if load.data[0] in nest.writes}
    if found:
        for part in sorted(within(nest.stores[0].value), key=lambda part: part.serial):
            found |= {part} if found.intersection(part.args) else set()
    return found


def _nest(out: Writer, nest: Nest, target: Target) -> None:
    (tile, partials, written_out), terms = unrolling(nest, target), Evaluator(out, _changing(nest))
    axes = [
        (extent, steps * (nest.width if axis == nest.vector else 1), axis in written_out)
        for axis, (extent, steps) in enumerate(zip(nest.extents, tile, strict=True))
    ]
    kept, folds = (
        len(axes) - nest.folded,
        {store: store.fold for store in nest.stores if store.fold},
    )
    across = nest.vector is not None and nest.vector >= kept  # a register holds terms of one result
    for outer in _tiles(out, axes[:kept]):
        rows = _points(nest, outer, 0)
        totals = {
            store: [
                _Total(terms, fold, nest.width if across else row.width, partials) for row in rows
            ]
            for store, fold in folds.items()
        }
        for inner in _tiles(out, axes[kept:]):
            for column, (number, row) in itertools.product(
                _points(nest, inner, kept), enumerate(rows)
            ):
                point = Point([*row.places, *column.places], nest.vector, row.width * column.width)
                values = [terms.value(store.value, point) for store in nest.stores]
                for store, x in zip(nest.stores, values, strict=True):
                    if store.fold:
                        totals[store][number].add(terms.widened(x, point.width))
                        continue
                    if store.value.op == "select" and x.dtype.kind == "f" and x.width > 1:
                        # LLVM would make a masked store of it, which AMD's CPUs take long over.
                        x = out.intrinsic("arithmetic.fence", [x])
                    terms.store(store.buffer, store.offset, x, point)
        for store, fold in folds.items():
            results = [total.result() for total in totals[store]]
            if across:
                along = max(range(kept), key=lambda axis: outer[axis][1])
                together = Point(rows[0].places, along, len(rows))
                terms.store(store.buffer, store.offset, _across(terms, fold, results), together)
            else:
                for row, result in zip(rows, results, strict=True):
                    terms.store(store.buffer, store.offset, result, row)


class _Total:
    """A running reduction, in some parts that take turns and so do not wait for each other."""

    def __init__(self, terms: Evaluator, fold: Fold, width: int, parts: int) -> None:
        self.terms, self.fold, self.width = terms, fold, width
        self.empty = terms.widened(terms.value(fold.identity, Point()), width)
        self.parts = [terms.out.variable(spelled(self.empty.dtype, width)) for _ in range(parts)]
        for part in self.parts:
            terms.out.write(f"store {self.empty}, ptr {part}")

    def _read(self, part: str) -> Value:
        dtype = self.empty.dtype
        return self.terms.out.do(
            f"load {spelled(dtype, self.width)}, ptr {part}", dtype, self.width
        )

    def add(self, x: Value) -> None:
        if x == self.empty:
            return
        out, part = self.terms.out, self.parts.pop(0)
        if x.width == 1 < self.width:  # the end of a row
            x = out.do(f"insertelement {self.empty}, {x}, i32 0", x.dtype, self.width)
        elif x.width < self.width:
            filler = out.widened(self.terms.value(self.fold.identity, Point()), x.width)
            x = out.shuffle(x, filler, [min(lane, x.width) for lane in range(self.width)])
        out.write(f"store {_combined(self.terms, self.fold, self._read(part), x)}, ptr {part}")
        self.parts.append(part)

    def result(self) -> Value:
        values = [self._read(part) for part in self.parts]
        while len(values) > 1:
            values = [*values[2:], _combined(self.terms, self.fold, *values[:2])]
        return values[0]


def _combined(terms: Evaluator, fold: Fold, *pair: Value) -> Value:
    holes = {term("hole", x.dtype, *LANE.atoms, data=side): x for side, x in enumerate(pair)}
    return terms.with_values(fold.combine(*holes), holes)


def _across(terms: Evaluator, fold: Fold, rows: list[Value]) -> Value:
    """Entry k of the result reduces all of `rows[k]`. Each round merges the rows in pairs."""
    out, count, width = terms.out, len(rows), rows[0].width
    half = 1
    while half < count:
        mixed = [lane + width * bool(lane & half) for lane in range(width)]
        swapped = [lane ^ half for lane in mixed]
        pairs = itertools.zip_longest(rows[::2], rows[1::2], fillvalue=rows[-1])
        rows = [
            _combined(terms, fold, out.shuffle(*p, mixed), out.shuffle(*p, swapped)) for p in pairs
        ]
        half *= 2
    (x,) = rows
    while x.width > half:  # the two halves now hold parts of the same results
        lanes = range(x.width // 2), range(x.width // 2, x.width)
        parts = [
            out.shuffle(x, x, part) if len(part) > 1 else out.lane(x, part[0]) for part in lanes
        ]
        x = _combined(terms, fold, *parts)
    return x if x.width == count else out.shuffle(x, x, range(count))
