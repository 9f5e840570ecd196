"""Writes the instructions for terms at the points of a nest. What points share is written once."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from gtd_jax.engine.compiler.instructions import Value, Writer, literal, spelled
from gtd_jax.engine.compiler.terms import BOOL, INT64, Affine, ArrayBuffer, Term, number, offset_of


class Place(NamedTuple):
    """Along one axis: a loop's counter, if there is one, plus a constant."""

    counter: str
    offset: int

    def plus(self, steps: int) -> "Place":
        return Place(self.counter, self.offset + steps)


class Point(NamedTuple):
    """A place in a nest. With a `width` over 1, it is that many places along the `vector` axis."""

    places: Sequence[Place] = ()
    vector: int | None = None
    width: int = 1

    def entry(self, lane: int) -> "Point":
        """One of those places."""
        places = enumerate(self.places)
        return Point([at.plus(lane) if axis == self.vector else at for axis, at in places])


def _key(term: Term, point: Point) -> tuple[Term, int, Hashable]:
    """A term, the width of its value at a point, and as much of the point as that depends on."""
    axes = term.axes
    width = point.width if point.vector is not None and axes >> point.vector & 1 else 1
    places = [at for axis, at in enumerate(point.places) if axes >> axis & 1]
    return term, width, (point.vector if width > 1 else None, *places)


class TermWriter:
    """For one nest. `changing` are the terms that read what the nest itself overwrites."""

    def __init__(self, out: Writer, changing: set[Term] | None = None) -> None:
        self.out = out
        self._changing = changing or set()
        self._known: dict[Hashable, Value] = {}
        self._of_this_point: dict[Hashable, Value] = {}

    def value(self, term: Term, point: Point) -> Value:
        """A vector if the term varies along the point's vector axis, and otherwise a scalar."""
        key = _key(term, point)
        known = self._of_this_point if term in self._changing else self._known
        if (found := known.get(key)) is None:
            found = known[key] = self._computed(term, point, key[1])
        return found

    def know(self, term: Term, point: Point, x: Value) -> None:
        """Takes note of a value that was found in another way."""
        self._known[_key(term, point)] = x

    def widened(self, x: Value, width: int) -> Value:
        if x.width == width:
            return x
        if (key := (x, width)) not in self._known:
            self._known[key] = self.out.widened(x, width)
        return self._known[key]

    def with_values(self, term: Term, given: dict[Term, Value]) -> Value:
        """Of a term that is made of some others, which vary along axis 0."""
        width = next(iter(given.values())).width
        fresh = TermWriter(self.out)
        point = Point([Place("", 0)], 0, width)
        for part, x in given.items():
            fresh.know(part, point, x)
        return fresh.value(term, point)

    def _computed(self, term: Term, point: Point, width: int) -> Value:
        op = term.op
        if op == "constant":
            return literal(number(term), term.dtype)
        if op == "load":
            return self._loaded(term.data[0], offset_of(term), point)
        if op == "index":
            return self._index(offset_of(term), point, width)
        if op == "select" and (flag := self.value(term.args[0], point).name) in ("0", "1"):
            chosen = self.value(term.args[2 - int(flag)], point)
            return self.widened(chosen, width)
        return self._operation(term, [self.widened(self.value(x, point), width) for x in term.args])

    def _operation(self, term: Term, args: list[Value]) -> Value:
        op = term.op
        dtype = term.dtype
        out = self.out
        width = args[0].width
        if op == "intrinsic":
            return out.intrinsic(term.data, args)
        if op == "libm":
            return out.libm(term.data, args)
        if op == "libm if":
            return out.libm_if(term.data, *args)
        if op in ("select", "fneg"):
            return out.do(f"{op} {', '.join(map(str, args))}", dtype, width)
        rest = f" to {spelled(dtype, width)}" if len(args) == 1 else f", {args[1].name}"
        return out.do(f"{op} {args[0]}{rest}", dtype, width)

    def _split(self, index: Affine, point: Point) -> tuple[Value | None, int]:
        """At a point's first place: the part that is known only while running, and the rest."""
        shift = index.shift
        total = None
        for atom, factor in zip(index.atoms, index.factors, strict=True):
            if atom.op == "axis":
                name, offset = point.places[atom.data]
                shift += factor * offset
            else:
                name = self.value(atom, point._replace(width=1)).name
            if name:
                part = (
                    self._once(f"mul nsw i64 {name}, {factor}")
                    if factor != 1
                    else Value(name, INT64)
                )
                total = self._once(f"add nsw {total}, {part.name}") if total else part
        return total, shift

    def _once(self, text: str) -> Value:
        if text not in self._known:
            self._known[text] = self.out.do(text, INT64)
        return self._known[text]

    def _index(self, index: Affine, point: Point, width: int) -> Value:
        step = index.stride(point.vector) if width > 1 and point.vector is not None else 0
        if step is None:
            return self.out.packed([self._index(index, point.entry(k), 1) for k in range(width)])
        running, shift = self._split(index, point)
        entries = ", ".join(f"i64 {shift + step * k}" for k in range(width))
        fixed = Value(f"<{entries}>", INT64, width) if width > 1 else literal(shift)
        if running is None:
            return fixed
        return self.out.do(f"add nsw {self.widened(running, width)}, {fixed.name}", INT64, width)

    def _parts(self, offset: Affine, point: Point) -> Iterator[tuple[Value | None, int, int]]:
        """Offsets and widths: one for neighbouring entries, and otherwise one for each."""
        step = 0 if point.vector is None or point.width == 1 else offset.stride(point.vector)
        if step in (0, 1):
            yield *self._split(offset, point), point.width if step else 1
        else:
            yield from ((*self._split(offset, point.entry(k)), 1) for k in range(point.width))

    def _address(self, buffer: ArrayBuffer, running: Value | None, shift: int) -> str:
        address = self.out.address(buffer)
        kind = f"[{buffer.dtype.itemsize} x i8]"
        for part in running, literal(shift) if shift else None:
            if part:
                address = self._once(f"getelementptr {kind}, ptr {address}, {part}").name
        return address

    def _loaded(self, buffer: ArrayBuffer, offset: Affine, point: Point) -> Value:
        entries = []
        for running, shift, width in self._parts(offset, point):
            if buffer.values is not None and buffer.dtype == BOOL and not running and width == 1:
                entries.append(literal(buffer.values[shift], BOOL))  # so that a select skips work
            else:
                address = self._address(buffer, running, shift)
                entries.append(self.out.load(address, buffer.dtype, width))
        return self.out.packed(entries)

    def store(self, buffer: ArrayBuffer, offset: Affine, x: Value, point: Point) -> None:
        x = self.widened(x, point.width)
        for lane, (running, shift, width) in enumerate(self._parts(offset, point)):
            address = self._address(buffer, running, shift)
            self.out.store(address, x if width == x.width else self.out.lane(x, lane))
        self._of_this_point.clear()
