"""The emitter for CPUs. It writes statements as loops over unrolled blocks of vectors."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from gtd_jax.engine.compiler.arrays import Fold
from gtd_jax.engine.compiler.evaluating import Place, Point, TermWriter
from gtd_jax.engine.compiler.instructions import Value, Writer
from gtd_jax.engine.compiler.kernel import Code, Kernel
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.nests import Branching, Nest, Statement
from gtd_jax.engine.compiler.targets.unrolling import unrolling
from gtd_jax.engine.compiler.terms import Term
from gtd_jax.engine.compiler.totals import Total, folded

RegisterTile: TypeAlias = list[tuple[Place, int]]  # a start and a size along each axis

# XLA flushes denormal numbers to zero. Without that, a decaying trace is many times slower.
_ENTRY = """
define void @entry(ptr %table, i64 %rows, ptr %scratch, ptr %constants) #0 {{
start:
  %modes = call i64 @flush_denormals()
  br label %next
next:
  %row = phi i64 [0, %start], [%following, %next]
{pointers}
  call void @kernel({arguments})
  %following = add i64 %row, 1
  %more = icmp slt i64 %following, %rows
  br i1 %more, label %next, label %end
end:
  call void @set_modes(i64 %modes)
  ret void
}}"""
_POINTER = """  %p{0} = getelementptr [{1} x ptr], ptr %table, i64 %row, i64 {0}
  %a{0} = load ptr, ptr %p{0}"""


def emit(kernel: Kernel, statements: list[Statement]) -> Code:
    """Its entry calls the kernel with each row of a table of pointers."""
    out = Writer(kernel.layout.target)
    _statements(out, statements, kernel.layout)
    numbers = range(kernel.pointers)
    names = [*(f"%a{number}" for number in numbers), "%scratch", "%constants"]
    text = out.text([f"ptr noalias {name}" for name in names], "noinline")
    entry = _ENTRY.format(
        pointers="\n".join(_POINTER.format(number, kernel.pointers) for number in numbers),
        arguments=", ".join(f"ptr {name}" for name in names),
    )
    return Code(text + entry, kernel.layout, out.constants(), out.scratch_bytes)


def _statements(out: Writer, statements: list[Statement], layout: Layout) -> None:
    for statement in statements:
        if isinstance(statement, Branching):
            selector = functools.partial(TermWriter(out).value, statement.selector, Point())
            for number in out.branches(selector, len(statement.bodies), statement.repeats):
                _statements(out, statement.bodies[number], layout)
        elif isinstance(statement, Nest):
            _nest(out, statement, layout)


def _tiles(out: Writer, axes: Sequence[tuple[int, int, bool]]) -> Iterator[RegisterTile]:
    """Writes loops around what the caller writes for a tile. What is left over is a smaller tile.

    Each axis has its extent, the size of a tile, and whether it is written out without a loop.
    """
    if not axes:
        yield []
        return

    def inner(start: Place, size: int) -> Iterator[RegisterTile]:
        return ([(start, size), *rest] for rest in _tiles(out, axes[1:]))

    extent, size, written_out = axes[0]
    looped = 0 if written_out or extent < 2 * size else extent - extent % size
    if looped:
        with out.loop(looped, size) as start:
            yield from inner(Place(start.name, 0), size)
    for first in range(looped, extent, size):
        yield from inner(Place("", first), min(size, extent - first))


def _points(nest: Nest, tile: RegisterTile, first: int) -> list[Point]:
    """Those of a tile over the axes from `first` on. Rows come side by side, to share loads."""
    along = [axis == nest.vector for axis in range(first, first + len(tile))]
    sizes = [size for _, size in tile]
    ranges = [range(0, n, nest.width if flag else 1) for flag, n in zip(along, sizes, strict=True)]
    length = max(itertools.compress(sizes, along), default=1)
    points = []
    for steps in sorted(
        itertools.product(*ranges), key=lambda s: sum(itertools.compress(s, along))
    ):
        places = [start.plus(step) for (start, _), step in zip(tile, steps, strict=True)]
        width = min(nest.width, length - sum(itertools.compress(steps, along)))
        points.append(Point(places, nest.vector, width))
    return points


def _nest(out: Writer, nest: Nest, layout: Layout) -> None:
    tile, partials, written_out, innermost, turned = unrolling(nest, layout)
    terms = TermWriter(out, nest.changing)
    axes = [
        (extent, steps * (nest.width if axis == nest.vector else 1), axis in written_out)
        for axis, (extent, steps) in enumerate(zip(nest.extents, tile, strict=True))
    ]
    kept = nest.kept
    folds = {store: store.fold for store in nest.stores if store.fold}
    across = nest.vector is not None and nest.vector >= kept  # a register holds terms of one result
    order = sorted(range(kept), key=innermost.__contains__)
    for in_order in _tiles(out, [axes[axis] for axis in order]):
        outer = [in_order[order.index(axis)] for axis in range(kept)]
        rows = _points(nest, outer, 0)
        if turned and len(rows) == rows[0].width == nest.width:
            _load_transposed(terms, *turned, rows)
        totals = {
            store: [
                Total(terms, fold, nest.width if across else row.width, partials) for row in rows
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
                    masked = store.value.op == "select" and x.dtype.kind == "f" and x.width > 1
                    if masked and layout.costs.slow_masked_stores:  # which LLVM would make of it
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


def _load_transposed(terms: TermWriter, load: Term, axis: int, rows: list[Point]) -> None:
    """Gives a load its values at some rows, from as many vectors that lie along them."""
    width = len(rows)
    vectors = [terms.value(load, Point(rows[0].entry(k).places, axis, width)) for k in range(width)]
    half = width // 2
    interleavings = [
        [first + lane // 2 + width * (lane % 2) for lane in range(width)] for first in (0, half)
    ]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [terms.out.shuffle(*pair, lanes) for pair in pairs for lanes in interleavings]
    for row, x in zip(rows, vectors, strict=True):
        terms.know(load, row, x)


def _across(terms: TermWriter, fold: Fold, rows: list[Value]) -> Value:
    """Entry k of the result reduces all of `rows[k]`. Each round merges the rows in pairs."""
    out = terms.out
    count = len(rows)
    width = rows[0].width
    half = 1
    while half < count:
        mixed = [lane + width if lane & half else lane for lane in range(width)]
        swapped = [lane ^ half for lane in mixed]
        pairs = itertools.zip_longest(rows[::2], rows[1::2], fillvalue=rows[-1])
        rows = [
            folded(terms, fold, out.shuffle(*p, mixed), out.shuffle(*p, swapped)) for p in pairs
        ]
        half *= 2
    (x,) = rows
    while x.width > half:  # the two halves now hold parts of the same results
        lanes = range(x.width // 2), range(x.width // 2, x.width)
        parts = [
            out.shuffle(x, x, part) if len(part) > 1 else out.lane(x, part[0]) for part in lanes
        ]
        x = folded(terms, fold, *parts)
    return x if x.width == count else out.shuffle(x, x, range(count))
