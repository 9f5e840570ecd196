"""Loop nests: what they write, and which of their axes goes in the registers."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gtd_jax.engine.compiler.arrays import Fold, LazyArray, Patch
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.terms import (
    ZERO,
    Affine,
    ArrayBuffer,
    Index,
    Shape,
    Term,
    loop_axis,
    offset_of,
    within,
)


class Store(NamedTuple):
    buffer: ArrayBuffer
    offset: Affine
    value: Term
    fold: Fold | None = None
    plain: bool = False  # it writes each entry of the buffer once, and reads none of them

    @property
    def entry(self) -> Term:
        return self.buffer.at(self.offset)


@dataclasses.dataclass(eq=False)
class Statement:
    """Something that a block does, after some other statements."""

    loads: set[Term]
    writes: set[ArrayBuffer]
    after: set["Statement"] = dataclasses.field(default_factory=set, kw_only=True)

    @property
    def reads(self) -> set[ArrayBuffer]:
        return {load.data[0] for load in self.loads}

    @property
    def own_loads(self) -> list[Term]:
        """Without those of any bodies, in the order in which they were made."""
        loads = loads_in(self.selector) if isinstance(self, Branching) else self.loads
        return sorted(loads, key=lambda load: load.serial)

    @property
    def own_buffers(self) -> list[ArrayBuffer]:
        """Without those of any bodies, and in an order that is the same in every process."""
        written = [store.buffer for store in self.stores] if isinstance(self, Nest) else []
        return [*written, *(load.data[0] for load in self.own_loads)]


@dataclasses.dataclass(eq=False)
class Nest(Statement):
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
    def points(self) -> int:
        return math.prod(self.extents)

    @property
    def kept(self) -> int:
        """How many of the first axes are not reduced."""
        return len(self.extents) - self.folded

    @property
    def operations(self) -> int:
        """At each point."""
        return len(within(*(store.value for store in self.stores)))

    @property
    def changing(self) -> set[Term]:
        """The terms that read a buffer which it patches, and so may not be shared by points."""
        found = {load for load in self.loads if load.data[0] in self.writes}
        if found:
            for part in sorted(within(self.stores[0].value), key=lambda part: part.serial):
                found |= {part} if found.intersection(part.args) else set()
        return found

    @property
    def copied(self) -> ArrayBuffer | None:
        """The buffer that it merely copies."""
        store = self.stores[0] if len(self.stores) == 1 else None
        if not (store and store.plain and store.value.op == "load"):
            return None
        source: ArrayBuffer = store.value.data[0]
        alike = (source.shape, source.strides) == (store.buffer.shape, store.buffer.strides)
        return source if alike and offset_of(store.value) == store.offset else None

    @property
    def idle(self) -> bool:
        """It has nothing to write, or copies a buffer onto itself."""
        source = self.copied
        return source.memory is self.stores[0].buffer.memory if source else not self.stores


@dataclasses.dataclass(eq=False)
class Branching(Statement):
    selector: Term
    bodies: list[list[Statement]]
    repeats: bool


def walk(statements: list[Statement]) -> Iterator[Statement]:
    """These, and all in their bodies."""
    for statement in statements:
        yield statement
        if isinstance(statement, Branching):
            for body in statement.bodies:
                yield from walk(body)


def loads_in(*roots: Term) -> set[Term]:
    return {part for part in within(*roots) if part.op == "load"}


def nest(
    lanes: int, domain: Shape, folded: int, write: Callable[[Index], Store], layout: Layout
) -> Nest:
    """With a loop axis for the lanes, and for each axis of `domain` that is longer than 1."""
    long = [k for k, n in enumerate(domain) if n > 1]
    axes = {k: loop_axis(number) for number, k in enumerate(long, 1)}
    store = write([axes.get(k, ZERO) for k in range(len(domain))])
    parts = within(store.value, *store.offset.atoms)
    loads = {part for part in parts if part.op == "load"}
    extents = (lanes, *(int(domain[k]) for k in long))
    made = Nest(
        loads, {store.buffer}, extents, sum(k >= len(domain) - folded for k in long), [store]
    )
    if made.points > 1:
        made.vector, made.width = _vector_axis(made, parts, layout.width)
    return made


def nests_of(array: LazyArray, layout: Layout) -> Iterator[Nest]:
    """Those that fill an array's buffer."""
    buffer = array.buffer
    element = array.element
    fold = array.fold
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
        yield nest(buffer.shape[0], array.operands[0].shape, fold.axes, folding, layout)
    if element:
        yield nest(buffer.shape[0], array.shape, 0, filling, layout)
    for patch in array.patches:
        if math.prod(patch.domain):
            yield nest(buffer.shape[0], patch.domain, 0, patched(patch), layout)


def _vector_axis(nest: Nest, parts: set[Term], width: int) -> tuple[int | None, int]:
    """The one with the fewest instructions, and its width. No two entries go to one place."""
    (store,) = nest.stores
    work = 1 + sum(bool(part.axes) and part.op != "axis" for part in parts)
    offsets = [offset_of(load) for load in nest.loads] + ([] if store.fold else [store.offset])
    costs: dict[tuple[int | None, int], float] = {(None, 1): nest.points * work}
    for axis, n in reversed(list(enumerate(nest.extents))):
        across = axis >= nest.kept
        if n < 2 + 2 * across or not (across or store.offset.stride(axis)):
            continue
        filled = min(width, 1 << (n - 1).bit_length())
        scattered = sum(offset.stride(axis) not in (0, 1) for offset in offsets)
        each = work + 1.5 * filled * scattered
        costs[axis, filled] = (
            nest.points / n * math.ceil(n / filled) * each + 3 * across * store.buffer.size
        )
    return min(costs, key=costs.__getitem__)
