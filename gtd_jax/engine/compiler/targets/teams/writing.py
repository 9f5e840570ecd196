"""The instructions and expressions of one thread of a team."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from gtd_jax.engine.compiler.evaluating import Evaluator, Place, Point
from gtd_jax.engine.compiler.instructions import Value, Writer, spelled
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.targets.teams.partitions import WARP
from gtd_jax.engine.compiler.targets.teams.placement import Placement
from gtd_jax.engine.compiler.terms import BOOL, INT32, INT64, Affine, Buffer, Term

THREAD = Value("%thread", INT64)  # its number in the team
_SELECTED = 16  # entries of a private array that is indexed by selects, to stay in registers


class TeamWriter(Writer):
    """Its function also takes `%shared` and `%thread`."""

    def __init__(self, layout: Layout, placement: Placement) -> None:
        super().__init__(layout.target)
        self.layout = layout
        self.placement = placement

    def _temporary(self, buffer: Buffer) -> str:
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


class TeamEvaluator(Evaluator):
    """Its points are single places."""

    out: TeamWriter

    @contextlib.contextmanager
    def only_if(self, flags: list[Value]) -> Iterator[None]:
        """What is written inside runs in the threads where all flags hold."""
        if not flags:
            yield
            return
        out, known = self.out, dict(self._known)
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

    def _own(self, buffer: Buffer, point: Point) -> Point:
        """A thread keeps its entries of a distributed array where the first thread's would be."""
        if buffer.memory in self.out.placement.distributed:
            return Point([Place("", place.offset) for place in point.places])
        return point

    def _choices(self, buffer: Buffer, offset: Affine, point: Point) -> list[tuple[Value, str]]:
        """Whether each entry is the one that is meant, and its address.

        It is empty unless a small private array is indexed by a number that is not known ahead.
        """
        memory = buffer.memory
        if memory not in self.out.placement.private or memory.size > _SELECTED:
            return []
        running, shift = self._split(offset, point)
        return [
            (self.out.do(f"icmp eq {running}, {k - shift}", BOOL), self._address(buffer, None, k))
            for k in range(memory.bytes // memory.dtype.itemsize if running else 0)
        ]

    def _loaded(self, buffer: Buffer, offset: Affine, point: Point) -> Value:
        if not (choices := self._choices(buffer, offset, point)):
            return super()._loaded(buffer, offset, self._own(buffer, point))
        found = self.out.load(choices[0][1], buffer.dtype)
        for meant, address in choices[1:]:
            entry = self.out.load(address, buffer.dtype)
            found = self.out.do(f"select {meant}, {entry}, {found}", buffer.dtype)
        return found

    def store(self, buffer: Buffer, offset: Affine, x: Value, point: Point) -> None:
        if not (choices := self._choices(buffer, offset, point)):
            return super().store(buffer, offset, x, self._own(buffer, point))
        for meant, address in choices:
            old = self.out.load(address, x.dtype)
            self.out.store(address, self.out.do(f"select {meant}, {x}, {old}", x.dtype))
        self._of_this_point.clear()
