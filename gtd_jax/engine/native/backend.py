"""The runs of a tile in machine code.

The tile is cut into groups of lanes. Each group has one block of memory for its whole carry, in
the compiler's layout, and a kernel is called with each group's addresses in turn.
"""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from gtd_jax.checks.machine import CACHE_LINE, aligned_zeros
from gtd_jax.engine.native import machine
from gtd_jax.engine.native.instructions import spaced
from gtd_jax.engine.native.kernel import Kernel
from gtd_jax.engine.native.lanes import Lanes, tables
from gtd_jax.engine.native.reading import type_of
from gtd_jax.engine.native.storing import Target, strides_with_last
from gtd_jax.engine.native.terms import Address, Buffer, Unsupported, row_major
from gtd_jax.engine.program import (
    ALL_AXES,
    Axes,
    Leaves,
    Program,
    Variation,
    cropped,
    padded,
    scalar,
)
from gtd_jax.engine.xla import first_carries
from gtd_jax.tracing import flags
from gtd_jax.tracing.jaxprs import equations, shape_of

_BRIEF_ENTRIES = 2**16  # a kernel that runs once and goes through fewer is not optimised


def vector_width(program: Program) -> int:
    """How many of the program's widest floats a register holds."""
    sizes = [leaf.dtype.itemsize for leaf in program.carry if leaf.dtype.kind == "f"]
    return machine.register_bytes() // max([4, *sizes])


class Kernels:
    """A program's three kernels. Their pointers are to the carry, the inputs, the key and more."""

    def __init__(self, program: Program, varies: Variation, lanes: Lanes) -> None:
        self.program, self.lanes = program, lanes
        target = Target(vector_width(program), lanes.size, lanes.last)
        target = target.for_lookups_in(program.step.jaxpr)

        def by_lane(axes: Axes) -> bool:
            return lanes.size > 1 and bool(axes >> lanes.axis & 1)

        def given(leaf: Any, axes: Axes, pointer: int, last: int = -1) -> Buffer:
            shape, dtype = type_of(leaf)
            shape = (lanes.size if by_lane(axes) else 1, *shape)
            return Buffer(shape, dtype, strides_with_last(shape, last), Address(pointer))

        # A table keeps its rows whole. Any other input lies as the arrays that it meets do.
        self.last_axes = [
            target.last_axis(leaf.shape) - leaf.ndim if leaf.ndim and not table else -1
            for leaf, table in zip(program.inputs, tables(program), strict=True)
        ] + [-1]
        self.carry, self.carry_bytes = [], 0
        for leaf, axes in zip(program.carry, varies.carry, strict=True):
            self.carry.append(buffer := target.buffer(*type_of(leaf), by_lane(axes)))
            buffer.address = Address(0, self.carry_bytes)
            self.carry_bytes += spaced(buffer.bytes)
        abstract_key, free = scalar("uint32", 2), len(program.inputs) + 2
        leaves, marks = [*program.inputs, abstract_key], [*varies.inputs, varies.key]
        *inputs, key = map(given, leaves, marks, range(1, free), self.last_axes)
        progress = given(scalar("int32", 3), 0, free)
        done = given(scalar("int32"), ALL_AXES, free + 1)
        results = [
            given(leaf, ALL_AXES, n) for n, leaf in enumerate(program.finish.out_avals, free)
        ]

        block = 8 if by_lane(varies.key) and lanes.last else 32  # steps with one draw of bits
        advance = jax.make_jaxpr(functools.partial(program.advance, block, by_lane(varies.done)))(
            program.inputs, program.carry, abstract_key, scalar("int32", 3)
        )
        start = jax.make_jaxpr(program.start)(program.inputs, abstract_key)
        finish, state = program.finish, [*inputs, *self.carry]
        with ThreadPoolExecutor(2) as pool:  # LLVM releases the GIL, so they overlap
            submit = functools.partial(_compile_on, pool)
            steps = submit(advance, [*state, key, progress], [*self.carry, done], free + 2, target)
            first = submit(start, [*inputs, key], self.carry, free, _once(start, target))
            last = submit(finish, state, results, free + len(results), _once(finish, target))
        self.advance, self.finish = steps.result(), last.result()
        # An initialiser may need more than the steps do, such as a QR factorisation.
        self.start = None if isinstance(first.exception(), Unsupported) else first.result()


def _with_last(leaf: np.ndarray, axis: int) -> np.ndarray:
    return leaf if axis == -1 else np.moveaxis(leaf, axis, -1)


def _compile_on(pool: ThreadPoolExecutor, *arguments: Any) -> Future[Kernel]:
    def compile_one(settings: flags.Flags) -> Kernel:
        with flags.applied(settings):
            return Kernel(*arguments)

    return pool.submit(compile_one, flags.current())


def _once(closed: Any, target: Target) -> Target:
    entries = sum(
        shape_of(v).size for equation in equations(closed.jaxpr) for v in equation.outvars
    )
    return target._replace(brief=entries < _BRIEF_ENTRIES)


class NativeRuns:
    """Arrays are held with the lanes' axis last of the three, and padded to whole groups."""

    backend = "native"

    def __init__(
        self,
        kernels: Kernels,
        varies: Variation,
        inputs: Leaves,
        keys: np.ndarray,
        carry: Leaves | None,
        shape: tuple[int, ...],
    ) -> None:
        self._kernels, self._varies, self._shape = kernels, varies, shape
        axis, count, _ = kernels.lanes
        self._padded = [n + -n % count if k == axis else n for k, n in enumerate(shape)]
        *outer, runs = self._arranged_shape = [*np.delete(self._padded, axis), self._padded[axis]]
        self._groups = (*outer, runs // count)
        self._memory = aligned_zeros(math.prod(self._groups) * kernels.carry_bytes)
        turned = map(_with_last, [*inputs, keys], kernels.last_axes)
        self._inputs = list(map(self._arranged, turned, [*varies.inputs, varies.key]))
        blocks = self._memory.ctypes.data + kernels.carry_bytes * np.arange(math.prod(self._groups))
        self._table = np.column_stack([blocks, self._addresses(self._inputs)])
        if carry is None and kernels.start:
            kernels.start(self._table)
            return
        if carry is None:
            carry = first_carries(kernels.program, varies, inputs, keys, shape)
        for leaf, buffer in zip(carry, kernels.carry, strict=True):
            whole = np.broadcast_to(leaf, (*shape, *leaf.shape[3:]))
            grouped = self._arranged(whole, ALL_AXES).reshape(*self._groups, count, *leaf.shape[3:])
            self._view(buffer)[...] = grouped[:, :, :, : buffer.shape[0]]

    def _arranged(self, leaf: np.ndarray, axes: Axes) -> np.ndarray:
        moved = padded(leaf, axes, self._padded).transpose(self._order(leaf.ndim))
        if moved.size > 256 and moved.ctypes.data % CACHE_LINE:  # rows should start on a register
            aligned = aligned_zeros(moved.shape, moved.dtype)
            aligned[...] = moved
            return aligned
        return np.ascontiguousarray(moved)

    def _order(self, rank: int) -> list[int]:
        axis = self._kernels.lanes.axis
        return [*(k for k in range(3) if k != axis), axis, *range(3, rank)]

    def _restored(self, arranged: np.ndarray, axes: Axes) -> np.ndarray:
        return cropped(
            arranged.transpose(np.argsort(self._order(arranged.ndim))), axes, self._shape
        )

    def _addresses(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """[groups, arrays]"""
        strides = np.array([x.strides[:3] for x in arrays]) * (
            np.array([x.shape[:3] for x in arrays]) > 1
        )
        groups = np.indices(self._groups).reshape(3, -1).T * (1, 1, self._kernels.lanes.size)
        return np.array([x.ctypes.data for x in arrays]) + groups @ strides.T

    def _view(self, buffer: Buffer) -> np.ndarray:
        """Of one leaf of the carry, [*groups, lanes or 1, ...]."""
        assert buffer.address
        strides = [n * self._kernels.carry_bytes for n in row_major(self._groups)]
        strides += [n * buffer.dtype.itemsize for n in buffer.strides]
        shape = (*self._groups, *buffer.shape)
        return np.ndarray(shape, buffer.dtype, self._memory.data, buffer.address.offset, strides)

    def advance(self, taken: int, count: int, length: int) -> int:
        progress = np.array([[[[taken, count, length]]]]).astype(np.int32)
        done = np.empty(self._arranged_shape, np.int32)
        self._kernels.advance(np.hstack([self._table, self._addresses([progress, done])]))
        return int(done.min())

    def carry(self) -> list[np.ndarray]:
        leaves, count = [], self._kernels.lanes.size
        for buffer, axes in zip(self._kernels.carry, self._varies.carry, strict=True):
            every = np.broadcast_to(self._view(buffer), (*self._groups, count, *buffer.shape[1:]))
            arranged = every.reshape(*self._arranged_shape, *buffer.shape[1:])
            leaves.append(self._restored(arranged, axes).copy())
        return leaves

    def finish(self) -> list[np.ndarray]:
        leaves = self._kernels.program.finish.out_avals
        results = [np.empty((*self._arranged_shape, *leaf.shape), leaf.dtype) for leaf in leaves]
        self._kernels.finish(np.hstack([self._table, self._addresses(results)]))
        return [self._restored(result, ALL_AXES) for result in results]
