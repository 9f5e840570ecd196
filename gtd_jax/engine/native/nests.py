"""Loop nests: what they write, which of their axes goes in the registers, and what is unrolled."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gtd_jax.engine.native.arrays import Array, Fold, Patch
from gtd_jax.engine.native.storing import JAM, Target
from gtd_jax.engine.native.terms import (
    BOOL,
    ZERO,
    Affine,
    Buffer,
    Index,
    Shape,
    Term,
    loop_axis,
    offset_of,
    within,
)

_UNROLLED = 8  # registers in a loop's body
_FIRST_CACHE = 2**15  # bytes
_SUMS = 8  # independent sums, which keep two multiply-add units of four cycles busy
_BODY = 160  # operations, beyond which unrolling only makes more to compile
_MASKED = 1024  # entries of a nest that is written out, so that a constant mask skips its work


class Store(NamedTuple):
    buffer: Buffer
    offset: Affine
    value: Term
    fold: Fold | None = None
    plain: bool = False  # it writes each entry of the buffer once, and reads none of them

    @property
    def entry(self) -> Term:
        return self.buffer.at(self.offset)


@dataclasses.dataclass(eq=False)
class Task:
    """Something that a block does, after some other tasks."""

    loads: set[Term]
    writes: set[Buffer]
    after: set["Task"] = dataclasses.field(default_factory=set, kw_only=True)


@dataclasses.dataclass(eq=False)
class Nest(Task):
    """At each index, takes the values of all its stores, and only then writes them.

    Attributes:
        extents: Of its axes. The first is the lanes', and the others are longer than 1.
        folded: How many of the last axes are reduced.
        stores: What it writes.
        vector: The axis in the registers.
        width: How many steps along that axis a register holds.
    """

    extents: Shape
    folded: int
    stores: list[Store]
    vector: int | None = None
    width: int = 1

    @property
    def copied(self) -> Buffer | None:
        """The buffer that it merely copies."""
        store = self.stores[0] if len(self.stores) == 1 else None
        if not (store and store.plain and store.value.op == "load"):
            return None
        source: Buffer = store.value.data[0]
        alike = (source.shape, source.strides) == (store.buffer.shape, store.buffer.strides)
        return source if alike and offset_of(store.value) == store.offset else None

    @property
    def idle(self) -> bool:
        """It has nothing to write, or copies a buffer onto itself."""
        source = self.copied
        return source.memory is self.stores[0].buffer.memory if source else not self.stores


@dataclasses.dataclass(eq=False)
class Branching(Task):
    selector: Term
    bodies: list[list[Task]]
    repeats: bool


def loads_in(*roots: Term) -> set[Term]:
    return {part for part in within(*roots) if part.op == "load"}


def nest(
    lanes: int, domain: Shape, folded: int, write: Callable[[Index], Store], target: Target
) -> Nest:
    """With a loop axis for the lanes, and for each axis of `domain` that is longer than 1."""
    long = [k for k, n in enumerate(domain) if n > 1]
    axes = {k: loop_axis(number) for number, k in enumerate(long, 1)}
    store = write([axes.get(k, ZERO) for k in range(len(domain))])
    parts = within(store.value, *store.offset.atoms)
    loads, extents = (
        {part for part in parts if part.op == "load"},
        (lanes, *(int(domain[k]) for k in long)),
    )
    made = Nest(
        loads, {store.buffer}, extents, sum(k >= len(domain) - folded for k in long), [store]
    )
    if math.prod(extents) > 1:
        made.vector, made.width = _vector_axis(made, parts, target.width)
    return made


def nests_of(array: Array, target: Target) -> Iterator[Nest]:
    """Those that fill an array's buffer."""
    buffer, element, fold = array.buffer, array.element, array.fold
    assert buffer
    if not array.size:
        return

    def patched(patch: Patch) -> Callable[[Index], Store]:
        def write(at: Index) -> Store:
            offset = buffer.offset(patch.place(at))
            return Store(buffer, offset, patch.value(at, buffer.at(offset)))

        return write

    def folding(at: Index) -> Store:
        return Store(buffer, buffer.offset(at[: len(array.shape)]), array.operands[0][at], fold)

    def filling(at: Index) -> Store:
        assert element
        entry = element([ZERO if n == 1 else i for n, i in zip(array.shape, at, strict=True)])
        return Store(buffer, buffer.offset(at), entry, plain=True)

    if fold:
        yield nest(buffer.shape[0], array.operands[0].shape, fold.axes, folding, target)
    if element:
        yield nest(buffer.shape[0], array.shape, 0, filling, target)
    for patch in array.patches:
        if math.prod(patch.domain):
            yield nest(buffer.shape[0], patch.domain, 0, patched(patch), target)


def _vector_axis(nest: Nest, parts: set[Term], width: int) -> tuple[int | None, int]:
    """The one with the fewest instructions, and its width. No two entries go to one place."""
    (store,), points = nest.stores, math.prod(nest.extents)
    work = 1 + sum(bool(part.axes) and part.op != "axis" for part in parts)
    offsets = [offset_of(load) for load in nest.loads] + ([] if store.fold else [store.offset])
    costs: dict[tuple[int | None, int], float] = {(None, 1): points * work}
    for axis, n in reversed(list(enumerate(nest.extents))):
        across = axis >= len(nest.extents) - nest.folded
        if n < 2 + 2 * across or not (across or store.offset.stride(axis)):
            continue
        filled = min(width, 1 << (n - 1).bit_length())
        scattered = sum(offset.stride(axis) not in (0, 1) for offset in offsets)
        each = work + 1.5 * filled * scattered
        costs[axis, filled] = (
            points / n * math.ceil(n / filled) * each + 3 * across * store.buffer.size
        )
    return min(costs, key=costs.__getitem__)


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


def _shared(nest: Nest, axis: int) -> int:
    """The bytes beyond the first cache that steps along an axis could load once for all of them."""
    sizes = (load.data[0].bytes for load in nest.loads if offset_of(load).stride(axis) == 0)
    return sum(size for size in sizes if size > _FIRST_CACHE)


def unrolling(nest: Nest, target: Target) -> Unrolling:
    vector, kept = nest.vector, len(nest.extents) - nest.folded
    steps = [math.ceil(n / nest.width) if k == vector else n for k, n in enumerate(nest.extents)]
    tile, terms = [1] * len(steps), math.prod(steps[kept:])
    if target.brief or math.prod(steps) == 1:
        return Unrolling(tile)
    outer = sorted(range(kept), key=lambda axis: (axis != vector, -axis))
    inner = sorted(range(kept, len(steps)), key=lambda axis: (axis != vector, -axis))
    most = max(1, _BODY // len(within(*(store.value for store in nest.stores))))

    def widen(axes: list[int], room: int) -> None:
        for axis in axes:
            tile[axis] = math.ceil(steps[axis] / math.ceil(steps[axis] / max(1, room)))
            room //= tile[axis]

    if not nest.folded:  # a few rows side by side share their loads
        widen([axis for axis in outer if axis != vector and steps[axis] <= JAM], min(JAM, most))
        widen([axis for axis in outer if tile[axis] == 1], min(_UNROLLED, most) // math.prod(tile))
        return Unrolling(tile)
    masks = [load.data[0] for load in nest.loads if load.dtype == BOOL]
    if vector == 0 and any(m.values is not None for m in masks) and math.prod(steps[1:]) <= _MASKED:
        widen([0], 3 if math.prod(steps[1:]) <= _MASKED // 8 else 1)
        widen(outer[1:], JAM)
        widen(inner, terms)
        return Unrolling(tile, 1, frozenset(range(1, len(steps))))
    sums = max(1, _SUMS // sum(store.fold is not None for store in nest.stores))
    if vector in inner:  # the rows' registers are reduced together in the end
        rows = sorted((axis for axis in outer if steps[axis] > 1), key=lambda k: -_shared(nest, k))
        widen(rows[:1], min(nest.width, max(sums, JAM), most))
    else:
        widen(outer, min(sums, most))
    results = math.prod(tile)
    room = (
        terms
        if terms * results <= min(4 * _UNROLLED, 2 * most)
        else min(2 * _UNROLLED, most) // results
    )
    widen(inner, room)
    return Unrolling(tile, max(1, min(sums // results, math.prod(tile[kept:]), terms // 4)))
