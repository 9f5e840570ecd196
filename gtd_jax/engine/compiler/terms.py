"""Scalar expressions over loop axes and memory. Equal terms are the same object."""

import dataclasses
import itertools
import math
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
SERIALS = itertools.count()  # what is made from something has a higher number
Shape: TypeAlias = tuple[int, ...]
Number: TypeAlias = float | np.generic | np.ndarray  # a scalar of Python or NumPy


class Unsupported(NotImplementedError):
    """A primitive, a parameter, a dtype or a machine that the compiler does not know."""


@dataclasses.dataclass(eq=False, slots=True, weakref_slot=True)
class Term:
    """`op` is an LLVM instruction, or one of constant, axis, index, load, intrinsic and libm."""

    op: str
    dtype: np.dtype
    args: tuple["Term", ...]
    data: Any
    axes: int  # a bit for each loop axis that it varies with
    serial: int


_TERMS: weakref.WeakValueDictionary[Hashable, Term] = weakref.WeakValueDictionary()


def term(op: str, dtype: np.dtype, *args: Term, data: Any = None) -> Term:
    if (known := _TERMS.get(key := (op, dtype, args, data))) is not None:
        return known
    axes = 1 << data if op == "axis" else 0
    for arg in args:
        axes |= arg.axes
    made = _TERMS[key] = Term(op, dtype, args, data, axes, next(SERIALS))
    return made


def constant(value: Number, dtype: np.dtype) -> Term:
    return term("constant", dtype, data=np.asarray(value, dtype).tobytes())


def number(fixed: Term) -> float:
    """The value of a constant."""
    return np.frombuffer(fixed.data, fixed.dtype).item()


class Affine(NamedTuple):
    """An index, shift + Σ factor · atom, from which strides can be read. Atoms are integers."""

    shift: int = 0
    atoms: tuple[Term, ...] = ()
    factors: tuple[int, ...] = ()

    @classmethod
    def of(cls, atom: Term) -> "Affine":
        return cls(int(number(atom))) if atom.op == "constant" else cls(0, (atom,), (1,))

    def scaled(self, factor: int, shift: int = 0) -> "Affine":
        return combined([(factor, self)], shift)

    def plus(self, other: "Affine") -> "Affine":
        return combined([(1, self), (1, other)])

    def stride(self, axis: int) -> int | None:
        """How far it moves for a step along a loop axis, or None if that varies."""
        total = 0
        for atom, factor in zip(self.atoms, self.factors, strict=True):
            if atom.axes >> axis & 1:
                if atom.op != "axis":
                    return None
                total += factor
        return total

    def as_term(self) -> Term:
        return term("index", INT64, *self.atoms, data=(None, self.shift, self.factors))


Index: TypeAlias = Sequence[Affine]
ZERO = Affine()


def combined(parts: Iterable[tuple[int, Affine]], shift: int = 0) -> Affine:
    """A sum of whole multiples, in one standard form."""
    factors: dict[Term, int] = {}
    for multiple, part in parts:
        shift += multiple * part.shift
        for atom, factor in zip(part.atoms, part.factors, strict=True):
            factors[atom] = factors.get(atom, 0) + int(multiple) * factor
    atoms = tuple(sorted((atom for atom in factors if factors[atom]), key=_serial))
    return Affine(int(shift), atoms, tuple(factors[atom] for atom in atoms))


def loop_axis(number: int) -> Affine:
    return Affine.of(term("axis", INT64, data=number))


LANE = loop_axis(0)  # which of the runs that go through a step together


def offset_of(load: Term) -> Affine:
    """Of a load, or the value of an index."""
    return Affine(load.data[1], load.args, load.data[2])


def _serial(made: Term) -> int:
    return made.serial


def within(*roots: Term) -> set[Term]:
    """These terms, and all that they are made of."""
    found = set(roots)
    waiting = list(roots)
    while waiting:
        for arg in waiting.pop().args:
            if arg not in found:
                found.add(arg)
                waiting.append(arg)
    return found


def replaced(root: Term, changes: dict[Term, Term]) -> Term:
    done = dict(changes)
    for part in sorted(within(root) - changes.keys(), key=_serial):
        args = tuple(done[arg] for arg in part.args)
        done[part] = part if args == part.args else term(part.op, part.dtype, *args, data=part.data)
    return done[root]


class Address(NamedTuple):
    argument: int  # which of a kernel's pointers
    offset: int = 0  # bytes


@dataclasses.dataclass(eq=False)
class ArrayBuffer:
    """One value of an array in memory.

    Attributes:
        shape: The first axis is the lanes', of length 1 where they share the array.
        dtype: Of an entry.
        strides: In entries.
        address: Where it lies, if the kernel's caller provides it.
        values: Of a constant, in the order of memory.
        home: An older value, whose memory this one takes over.
    """

    shape: Shape
    dtype: np.dtype
    strides: Shape
    address: Address | None = None
    values: np.ndarray | None = None
    home: "ArrayBuffer | None" = None

    @property
    def memory(self) -> "ArrayBuffer":
        return self.home.memory if self.home else self

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        spans = [n * stride for n, stride in zip(self.shape, self.strides, strict=True) if n > 1]
        return max([1, *spans]) * self.dtype.itemsize

    def offset(self, index: Index, lane: Affine = LANE) -> Affine:
        axes = zip(self.shape, self.strides, (lane, *index), strict=True)
        return combined((stride, i) for n, stride, i in axes if n > 1)

    def at(self, offset: Affine) -> Term:
        return term("load", self.dtype, *offset.atoms, data=(self, offset.shift, offset.factors))

    def load(self, index: Index, lane: Affine = LANE) -> Term:
        return self.at(self.offset(index, lane))


def row_major(shape: Shape) -> Shape:
    """The strides of such an array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
