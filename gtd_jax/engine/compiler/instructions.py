"""Writes one LLVM function as text, with explicit vectors. LLVM's own vectorisers are not used."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gtd_jax.checks.machine import CACHE_LINE, aligned_zeros
from gtd_jax.engine.compiler.target import Target
from gtd_jax.engine.compiler.terms import BOOL, INT64, ArrayBuffer

_BYTE = np.dtype(np.uint8)  # a flag in memory
_PURE = "attributes #1 = { nounwind willreturn memory(none) }"
_VISIBLE_BYTES = 4096  # so small a constant is written into the code, where LLVM can fold it


@functools.cache
def spelled(dtype: np.dtype, width: int = 1) -> str:
    names = {"float32": "float", "float64": "double", "bool": "i1"}
    scalar = names.get(dtype.name, f"i{8 * dtype.itemsize}")
    return scalar if width == 1 else f"<{width} x {scalar}>"


class Value(NamedTuple):
    name: str
    dtype: np.dtype
    width: int = 1

    def __str__(self) -> str:
        return f"{spelled(self.dtype, self.width)} {self.name}"


def literal(value: float, dtype: np.dtype = INT64) -> Value:
    text = "0x" + struct.pack(">d", value).hex() if dtype.kind == "f" else str(int(value))
    return Value(text, dtype)


def spaced(size: int) -> int:
    """From one buffer's start to the next. Those a whole page apart would seem to overlap."""
    return size + -size % CACHE_LINE + (3 * CACHE_LINE if size >= 1024 else 0)


class Writer:
    """The function `kernel`. Its pointers are `%a0`, `%a1` and so on, `%scratch` and `%constants`.

    Attributes:
        block: The label of the block that is being written.
        scratch_bytes: How much of the scratch memory has been given out.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.block = "start"
        self.scratch_bytes = 0
        self._lines: list[str] = []
        self._prologue: list[str] = []
        self._globals: dict[str, None] = {}
        self._addresses: dict[ArrayBuffer, str] = {}
        self._constants = bytearray()
        self._names = map("v{}".format, itertools.count())

    def text(self, parameters: Sequence[str], attributes: str) -> str:
        head = f"define internal void @kernel({', '.join(parameters)}) {attributes} #0 {{\nstart:"
        body = [*self._prologue, *self._lines, "ret void\n}"]
        return "\n".join([_PURE, *self._globals, head, *body])

    def constants(self) -> np.ndarray:
        """The bytes at `%constants`."""
        aligned = aligned_zeros(len(self._constants))
        aligned[:] = np.frombuffer(self._constants, np.uint8)
        return aligned

    def name(self) -> str:
        return next(self._names)

    def write(self, line: str) -> None:
        self._lines.append(line)

    def begin(self, label: str) -> None:
        self.block = label
        self.write(f"{label}:")

    def do(self, text: str, dtype: np.dtype, width: int = 1) -> Value:
        self.write(f"%{(name := self.name())} = {text}")
        return Value(f"%{name}", dtype, width)

    def _at_the_start(self, text: str) -> str:
        self._prologue.append(f"%{(name := self.name())} = {text}")
        return f"%{name}"

    def variable(self, kind: str) -> str:
        return self._at_the_start(f"alloca {kind}")

    def address(self, buffer: ArrayBuffer) -> str:
        """A pointer to the start of a buffer's memory."""
        if (memory := buffer.memory) not in self._addresses:
            self._addresses[memory] = self._allocated(memory)
        return self._addresses[memory]

    def _allocated(self, buffer: ArrayBuffer) -> str:
        if buffer.values is not None:
            return self._constant(buffer.values)
        if buffer.address:
            return self._within(f"%a{buffer.address.argument}", buffer.address.offset)
        return self._temporary(buffer)

    def _within(self, pointer: str, offset: int) -> str:
        return self._at_the_start(f"getelementptr inbounds i8, ptr {pointer}, i64 {offset}")

    def _constant(self, values: np.ndarray) -> str:
        if values.nbytes > _VISIBLE_BYTES:
            offset = len(self._constants)
            self._constants += values.tobytes().ljust(spaced(values.nbytes), b"\0")
            return self._within("%constants", offset)
        escaped = "".join(f"\\{byte:02X}" for byte in values.tobytes())
        name = f"@{self.name()}"
        kind = f"[{values.nbytes} x i8]"
        self._globals[f'{name} = private constant {kind} c"{escaped}", align {CACHE_LINE}'] = None
        return name

    def _temporary(self, buffer: ArrayBuffer) -> str:
        if buffer.bytes <= self.target.costs.local_bytes:
            return self._local(buffer, CACHE_LINE)
        offset = self.scratch_bytes
        self.scratch_bytes += spaced(buffer.bytes)
        return self._within("%scratch", offset)

    def _local(self, buffer: ArrayBuffer, alignment: int) -> str:
        held = _BYTE if buffer.dtype == BOOL else buffer.dtype
        count = buffer.bytes // held.itemsize
        alignment = min(alignment, 1 << buffer.bytes.bit_length() - 1)
        kind = f"[{count} x {spelled(held)}], align {alignment}"
        return self.variable(kind if count > 1 else spelled(held))

    @contextlib.contextmanager
    def loop(self, end: int, step: int) -> Iterator[Value]:
        """Repeats what is written inside, with a counter from 0 up to a multiple of `step`."""
        counter = self.variable("i64")
        head, after = self.name(), self.name()
        self.write(f"store i64 0, ptr {counter}")
        self.write(f"br label %{head}")
        self.begin(head)
        yield (start := self.do(f"load i64, ptr {counter}", INT64))
        ahead = self.do(f"add nuw nsw {start}, {step}", INT64)
        self.write(f"store {ahead}, ptr {counter}")
        self.write(f"br {self.do(f'icmp ne {ahead}, {end}', BOOL)}, label %{head}, label %{after}")
        self.begin(after)

    def branches(self, selector: Callable[[], Value], count: int, repeats: bool) -> Iterator[int]:
        """Writes a switch or a loop around the bodies that the caller writes for each number."""
        head, end, *labels = (self.name() for _ in range(2 + count))
        self.write(f"br label %{head}")
        self.begin(head)
        which = selector()
        if repeats:
            self.write(f"br {which}, label %{labels[0]}, label %{end}")
        else:
            cases = [f"{literal(k, which.dtype)}, label %{label}" for k, label in enumerate(labels)]
            self.write(f"switch {which}, label %{labels[-1]} [{' '.join(cases[:-1])}]")
        for number, label in enumerate(labels):
            self.begin(label)
            yield number
            self.write(f"br label %{head if repeats else end}")
        self.begin(end)

    def load(self, address: str, dtype: np.dtype, width: int = 1) -> Value:
        held = _BYTE if dtype == BOOL else dtype
        x = self.do(
            f"load {spelled(held, width)}, ptr {address}, align {held.itemsize}", held, width
        )
        return (
            self.do(f"trunc nuw {x} to {spelled(BOOL, width)}", BOOL, width) if dtype == BOOL else x
        )

    def store(self, address: str, x: Value) -> None:
        if x.dtype == BOOL:
            x = self.do(f"zext {x} to {spelled(_BYTE, x.width)}", _BYTE, x.width)
        self.write(f"store {x}, ptr {address}, align {x.dtype.itemsize}")

    def shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.do(f"shufflevector {a}, {b}, {mask}", a.dtype, len(lanes))

    def lane(self, x: Value, lane: int) -> Value:
        return x if x.width == 1 else self.do(f"extractelement {x}, i32 {lane}", x.dtype)

    def packed(self, entries: Sequence[Value]) -> Value:
        made = Value("poison", entries[0].dtype, len(entries))
        for place, entry in enumerate(entries if len(entries) > 1 else ()):
            made = self.do(f"insertelement {made}, {entry}, i32 {place}", made.dtype, made.width)
        return made if len(entries) > 1 else entries[0]

    def widened(self, x: Value, width: int) -> Value:
        if x.width == width:
            return x
        if not x.name.startswith("%"):
            return Value(f"splat ({x})", x.dtype, width)
        kind = spelled(x.dtype, width)
        first = self.do(f"insertelement {kind} poison, {x}, i32 0", x.dtype, width)
        return self.do(
            f"shufflevector {first}, {first}, <{width} x i32> zeroinitializer", x.dtype, width
        )

    def call(self, name: str, args: Sequence[Value]) -> Value:
        _, dtype, width = args[0]
        return self.do(
            f"call {spelled(dtype, width)} @{name}({', '.join(map(str, args))})", dtype, width
        )

    def _declare(self, name: str, kind: str, arguments: int) -> None:
        self._globals[f"declare {kind} @{name}({', '.join([kind] * arguments)}) #1"] = None

    def intrinsic(self, name: str, args: Sequence[Value]) -> Value:
        _, dtype, width = args[0]
        scalar = f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
        suffix = f"v{width}{scalar}" if width > 1 else scalar
        self._declare(name := f"llvm.{name}.{suffix}", spelled(dtype, width), len(args))
        return self.call(name, args)

    def libm(self, name: str, args: Sequence[Value]) -> Value:
        """A vector goes through a function of our own, which calls the library for each entry."""
        _, dtype, width = args[0]
        name = self.target.library_prefix + name + ("f" if dtype.itemsize == 4 else "")
        kind = spelled(dtype, width)
        self._declare(name, spelled(dtype), len(args))
        if width == 1:
            return self.call(name, args)
        inner = Writer(self.target)
        parameters = [Value(f"%x{number}", dtype, width) for number in range(len(args))]
        entries = [inner.call(name, [inner.lane(x, k) for x in parameters]) for k in range(width)]
        inner.write(f"ret {inner.packed(entries)}\n}}")
        head = f"define internal {kind} @{name}.{width}({', '.join(map(str, parameters))})"
        self._globals["\n".join([f"{head} noinline memory(none) #0 {{", *inner._lines])] = None
        return self.call(f"{name}.{width}", args)

    def libm_if(self, name: str, flags: Value, x: Value, otherwise: Value) -> Value:
        """The library's answer where the flags hold. They seldom do, so it is behind a branch."""
        before = self.block
        rare = self.name()
        after = self.name()
        bits = self.do(f"bitcast {flags} to i{flags.width}", INT64).name
        raised = self.do(f"icmp ne i{flags.width} {bits}, 0", BOOL)
        self.write(f"br {raised}, label %{rare}, label %{after}")
        self.begin(rare)
        mended = self.do(f"select {flags}, {self.libm(name, [x])}, {otherwise}", x.dtype, x.width)
        self.write(f"br label %{after}")
        self.begin(after)
        ways = f"[{mended.name}, %{rare}], [{otherwise.name}, %{before}]"
        return self.do(f"phi {spelled(x.dtype, x.width)} {ways}", x.dtype, x.width)
