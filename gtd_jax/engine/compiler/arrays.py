"""Lazy arrays. Each is a function from an index to a term, until `storing` gives it memory.

So chains of elementwise operations, broadcasts, transposes and outer products melt into whatever
reads them. Several runs may go through a step together, each in a lane. An index never names the
lane: an array is simply `batched` if it differs between them.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtd_jax.engine.compiler.scalars import Binary, convert
from gtd_jax.engine.compiler.terms import (
    SERIALS,
    ZERO,
    ArrayBuffer,
    Index,
    Number,
    Shape,
    Term,
    constant,
)

DEAR = 8  # the cost of an operation that should never be done twice


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype


@dataclasses.dataclass(eq=False)
class Block:
    """A loop's body or a branch."""

    depth: int


TOP = Block(0)


class Patch(NamedTuple):
    """For each index in `domain`, in turn, puts a `value` at a `place`."""

    domain: Shape
    place: Callable[[Index], Index]
    value: Callable[[Index, Term], Term]  # of the index and the old entry


class Fold(NamedTuple):
    """Reduces the last axes of the first operand, of which there are `axes`."""

    axes: int
    combine: Binary
    identity: Term


class Control(NamedTuple):
    """Repeats its one body while the first operand holds, or else runs the body of that number."""

    bodies: list[Block]
    repeats: bool
    slots: list["LazyArray"]  # the carries of a loop, or the outputs of branches


@dataclasses.dataclass(eq=False)
class LazyArray:
    """Its entries come from `element` and then `patches`, from a `fold`, or from elsewhere.

    Attributes:
        shape: For one lane.
        dtype: Of an entry.
        operands: All the arrays that it reads.
        element: Gives an entry.
        cost: The operations that `element` adds to those of its operands.
        patches: Overwrite some of the entries.
        fold: A reduction.
        control: It stands for a loop or a branching, and has no entries.
        results: For a slot of a loop or a branching, what each body leaves in it.
        batched: It differs between lanes. By default it does if an operand does.
        block: Where it is computed: in the innermost block of its operands, which takes constant
            work out of loops.
        stored: It gets memory whatever its cost.
        dense: That memory has its entries in order, without gaps.
        indexed: Its place in its first operand is computed from data.
        uniform: The value of all its entries, if that is known.
        buffer: Its memory.
    """

    shape: Shape
    dtype: np.dtype
    operands: Sequence["LazyArray"] = ()
    element: Callable[[Index], Term] | None = None
    cost: int = 0
    patches: Sequence[Patch] = ()
    fold: Fold | None = None
    control: Control | None = None
    results: Sequence["LazyArray"] = ()
    batched: bool | None = None
    block: Block = TOP
    stored: bool = False
    dense: bool = False
    indexed: bool = False
    uniform: np.ndarray | None = None
    buffer: ArrayBuffer | None = None
    serial: int = dataclasses.field(default_factory=SERIALS.__next__)

    def __post_init__(self) -> None:
        for operand in self.operands:
            if operand.block.depth > self.block.depth:
                self.block = operand.block
        if self.batched is None:
            self.batched = any(operand.batched for operand in self.operands)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    def __getitem__(self, index: Index) -> Term:
        if self.buffer:
            return self.buffer.load(index)
        assert self.element
        return self.element([ZERO if n == 1 else i for n, i in zip(self.shape, index, strict=True)])


def full(out: Type, value: Number) -> LazyArray:
    entry = constant(value, out.dtype)
    return LazyArray(*out, element=lambda _: entry, uniform=np.asarray(value, out.dtype))


def iota(out: Type, axis: int) -> LazyArray:
    return LazyArray(*out, element=lambda index: convert(index[axis].as_term(), out.dtype))


def view(
    x: LazyArray, shape: Shape, place: Callable[[Index], Index], *others: LazyArray
) -> LazyArray:
    """Entries of `x`. `others` are the arrays that `place` reads."""
    if x.uniform is not None:
        return full(Type(shape, x.dtype), x.uniform)
    return LazyArray(
        shape, x.dtype, (x, *others), lambda index: x[place(index)], indexed=bool(others)
    )


def spread(x: LazyArray, shape: Shape, axes: Sequence[int]) -> LazyArray:
    """A broadcast or a transpose, in which axis k of `x` becomes `axes[k]`."""
    if x.shape == shape and list(axes) == sorted(axes):
        return x
    return view(x, shape, lambda index: [index[axis] for axis in axes])


def transposed(x: LazyArray, order: Sequence[int]) -> LazyArray:
    return spread(x, tuple(x.shape[axis] for axis in order), np.argsort(order).tolist())


def copy(x: LazyArray, **fields: Any) -> LazyArray:
    return LazyArray(x.shape, x.dtype, (x,), x.__getitem__, **fields)


def pointwise(
    out: Type, function: Callable[..., Term], *inputs: LazyArray, cost: int = 1
) -> LazyArray:
    operands = [spread(x, out.shape, range(len(x.shape))) for x in inputs]
    return LazyArray(*out, operands, lambda index: function(*[x[index] for x in operands]), cost)


def converted(x: LazyArray, dtype: np.dtype) -> LazyArray:
    if x.dtype == dtype:
        return x
    if x.uniform is not None and np.can_cast(x.dtype, dtype):
        return full(Type(x.shape, dtype), x.uniform)
    return pointwise(Type(x.shape, dtype), lambda entry: convert(entry, dtype), x)


def without(axes: Sequence[int], rank: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def reduce(x: LazyArray, axes: Sequence[int], combine: Binary, identity: Number) -> LazyArray:
    kept = without(axes, len(x.shape))
    out = Type(tuple(x.shape[axis] for axis in kept), x.dtype)
    x = transposed(x, [*kept, *axes])
    if not x.size:
        return full(out, identity)
    if x.size == math.prod(out.shape):  # as in an outer product
        return view(x, out.shape, lambda index: [*index, *[ZERO] * len(axes)])
    return LazyArray(*out, (x,), fold=Fold(len(axes), combine, constant(identity, x.dtype)))
