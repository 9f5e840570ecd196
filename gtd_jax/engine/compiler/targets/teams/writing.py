"""The instructions and expressions of one thread of a team."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from gtd_jax.engine.compiler.evaluating import Place, Point, TermWriter
from gtd_jax.engine.compiler.instructions import Value, Writer, spelled
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.targets.teams.partitions import WARP
from gtd_jax.engine.compiler.targets.teams.placement import Placement
from gtd_jax.engine.compiler.terms import BOOL, INT32, INT64, Affine, ArrayBuffer, Term

THREAD = Value("%thread", INT64)  # its number in the team
_SELECTED = 16  # entries of the largest private array that selects index


class TeamWriter(Writer):
    """Its function also takes `%shared` and `%thread`."""

    def __init__(self, layout: Layout, placement: Placement) -> None:
        super().__init__(layout.target)
        self.layout = layout
        self.placement = placement

    def _temporary(self, buffer: ArrayBuffer) -> str:
        if self.placement.in_registers(buffer):  # LLVM drops the entries that are never used
            return self._local(buffer, buffer.dtype.itemsize)
        pointer, start, _ = self.placement.spans[buffer]
        return self._within(pointer, start)

    def barrier(self) -> None:
        if self.layout.threads > 1:
            self.write(
                f"call void @wait_for_{'warp' if self.layout.threads == WARP else 'block'}()"
            )

    def thread_index(self, stride: int, count: int) -> Value:
        """`thread // stride % count`"""
        return self.do(f"urem {self.do(f'udiv {THREAD}, {stride}', INT64)}, {count}", INT64)

    def below(self, index: Value, limit: int) -> Value:
        return self.do(f"icmp ult {index}, {limit}", BOOL)

    def butterfly(self, x: Value, mask: int) -> Value:
        """What the thread of this warp has for `x` whose number differs in the bits of `mask`."""

        def exchanged(word: Value) -> Value:
            return self.do(f"call i32 @butterfly({word}, i32 {mask})", INT32)

        kind = spelled(x.dtype)
        if x.dtype.itemsize < 4:
            word = exchanged(self.do(f"zext {x} to i32", INT32))
            return self.do(f"trunc {word} to {kind}", x.dtype)
        count = x.dtype.itemsize // 4
        words = self.do(f"bitcast {x} to {spelled(INT32, count)}", INT32, count)
        words = self.packed([exchanged(self.lane(words, k)) for k in range(count)])
        return self.do(f"bitcast {words} to {kind}", x.dtype)


class TeamTermWriter(TermWriter):
    """Its points are single places."""

    out: TeamWriter

    @contextlib.contextmanager
    def only_if(self, flags: list[Value]) -> Iterator[None]:
        """What is written inside runs in the threads where all flags hold."""
        if not flags:
            yield
            return
        out = self.out
        known = dict(self._known)
        inside, after = out.name(), out.name()
        flag = functools.reduce(lambda a, b: out.do(f"and {a}, {b.name}", BOOL), flags)
        out.write(f"br {flag}, label %{inside}, label %{after}")
        out.begin(inside)
        yield
        out.write(f"br label %{after}")
        out.begin(after)
        self._known = known  # the other threads have computed none of it

    def _operation(self, term: Term, args: list[Value]) -> Value:
        if term.op == "frem":  # LLVM would compute x − y⌊x / y⌋, which rounds
            return self.out.libm("fmod", args)
        if term.dtype == np.float32 and term.op == "fdiv":
            if term.args[1].op == "constant":  # LLVM then multiplies, as XLA does
                return self.out.do(f"fdiv arcp {args[0]}, {args[1].name}", term.dtype)
            return self.out.call("quick_divide", args)
        if term.dtype == np.float32 and (term.op, term.data) == ("intrinsic", "sqrt"):
            return self.out.call("quick_sqrt", args)
        return super()._operation(term, args)

    def _own(self, buffer: ArrayBuffer, point: Point) -> Point:
        """A thread keeps its entries of a distributed array where the first thread's would be."""
        if buffer.memory in self.out.placement.distributed:
            return Point([Place("", place.offset) for place in point.places])
        return point

    def _unknown_place(self, buffer: ArrayBuffer, offset: Affine, point: Point) -> Value | None:
        """In a small private array, if it is known only while running.

        Selects then stand in for an address, with which the array would leave the registers.
        """
        if buffer.memory not in self.out.placement.private or buffer.size > _SELECTED:
            return None
        running, shift = self._split(offset, point)
        if running is None:
            return None
        return self.out.do(f"trunc {self.out.do(f'add {running}, {shift}', INT64)} to i32", INT32)

    def _entries(self, buffer: ArrayBuffer) -> list[str]:
        """The address of each."""
        return [
            self._address(buffer, None, k) for k in range(buffer.bytes // buffer.dtype.itemsize)
        ]

    def _loaded(self, buffer: ArrayBuffer, offset: Affine, point: Point) -> Value:
        out = self.out
        place = self._unknown_place(buffer, offset, point)
        if place is None:
            return super()._loaded(buffer, offset, self._own(buffer, point))
        # A bit of the place at a time, since LLVM would make branches of a chain of comparisons.
        entries = [out.load(address, buffer.dtype) for address in self._entries(buffer)]
        bit = 1
        while len(entries) > 1:
            odd = out.do(f"icmp ne {out.do(f'and {place}, {bit}', INT32)}, 0", BOOL)
            pairs = itertools.zip_longest(entries[1::2], entries[::2], fillvalue=entries[-1])
            entries = [out.do(f"select {odd}, {a}, {b}", buffer.dtype) for a, b in pairs]
            bit *= 2
        return entries[0]

    def store(self, buffer: ArrayBuffer, offset: Affine, x: Value, point: Point) -> None:
        out = self.out
        place = self._unknown_place(buffer, offset, point)
        if place is None:
            return super().store(buffer, offset, x, self._own(buffer, point))
        for number, address in enumerate(self._entries(buffer)):
            meant = out.do(f"icmp eq {place}, {number}", BOOL)
            out.store(
                address, out.do(f"select {meant}, {x}, {out.load(address, x.dtype)}", x.dtype)
            )
        self._of_this_point.clear()
