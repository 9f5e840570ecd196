"""A program as three kernels, and the memory that they work on. All native back ends use them."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from gtd_jax.checks.machine import CACHE_LINE
from gtd_jax.engine.backends.operations import tables
from gtd_jax.engine.compiler.kernel import Kernel
from gtd_jax.engine.compiler.layout import Layout, strides_with_last
from gtd_jax.engine.compiler.reading import type_of
from gtd_jax.engine.compiler.terms import Address, ArrayBuffer, Shape, Unsupported, row_major
from gtd_jax.engine.program import ALL_AXES, Axes, BitSource, Program, Variation, scalar
from gtd_jax.engine.tiles import TileInputs
from gtd_jax.tracing import flags

Built = TypeVar("Built")


class Kernels:
    """The start, the steps and the finish.

    Their pointers are to one block with the whole carry, to each input, and to the key. `advance`
    has the source of its bits in the key's place, then takes the progress, and writes how much is
    done. `finish` writes each result.
    """

    def __init__(
        self,
        program: Program,
        varies: Variation,
        layout: Layout,
        lane_axes: Axes,
        bits: BitSource,
        spaced: Callable[[int], int],
        is_brief: Callable[[ClosedJaxpr], bool],
    ) -> None:
        """Lays them out.

        Args:
            program: What they run.
            varies: Along which axes of the grid its arrays vary.
            layout: Of the steps.
            lane_axes: Along which the lanes differ.
            bits: Where the steps get their random bits.
            spaced: From the bytes of an array of the carry, how much later the next one starts.
            is_brief: Whether a start or a finish is not worth optimising.
        """
        layout = layout.for_lookups_in(program.step.jaxpr)

        def given(
            leaf: jax.ShapeDtypeStruct, axes: Axes, pointer: int, last: int = -1
        ) -> ArrayBuffer:
            shape, dtype = type_of(leaf)
            shape = (layout.lanes if axes & lane_axes else 1, *shape)
            return ArrayBuffer(shape, dtype, strides_with_last(shape, last), Address(pointer))

        self.carry: list[ArrayBuffer] = []
        self.carry_bytes = 0
        for leaf, axes in zip(program.carry, varies.carry, strict=True):
            self.carry.append(buffer := layout.buffer(*type_of(leaf), bool(axes & lane_axes)))
            buffer.address = Address(0, self.carry_bytes)
            self.carry_bytes += spaced(buffer.bytes)
        self.carry_bytes += -self.carry_bytes % CACHE_LINE

        # A table keeps its rows whole. Any other input lies as the arrays that it meets do.
        self._last_axes = [
            layout.last_axis(leaf.shape) - leaf.ndim if leaf.ndim and not table else -1
            for leaf, table in zip(program.inputs, tables(program), strict=True)
        ] + [-1]
        abstract_key = scalar("uint32", 2)
        abstract_progress = scalar("int32", 3)
        free = len(program.inputs) + 2  # the first pointer after the key's
        leaves = [*program.inputs, abstract_key]
        marks = [*varies.inputs, varies.key]
        *inputs, key = map(given, leaves, marks, range(1, free), self._last_axes)
        abstract_source = scalar("uint32", *bits.shape)
        source = given(abstract_source, varies.key, free - 1)
        progress = given(abstract_progress, 0, free)
        done = given(scalar("int32"), ALL_AXES, free + 1)
        results = [given(x, ALL_AXES, n) for n, x in enumerate(program.finish.out_avals, free)]

        def once(closed: ClosedJaxpr) -> Layout:
            return layout._replace(brief=is_brief(closed))

        steps = functools.partial(program.advance, bits, bool(varies.done & lane_axes))
        advance = jax.make_jaxpr(steps)(
            program.inputs, program.carry, abstract_source, abstract_progress
        )
        start = jax.make_jaxpr(program.start)(program.inputs, abstract_key)
        finish = program.finish
        state = [*inputs, *self.carry]
        self.start = Kernel(start, [*inputs, key], self.carry, free, once(start))
        self.advance = Kernel(
            advance, [*state, source, progress], [*self.carry, done], free + 2, layout
        )
        self.finish = Kernel(finish, state, results, free + len(results), once(finish))

    def built(self, build: Callable[[Kernel], Built]) -> tuple[Built | None, Built, Built]:
        """Of the start, the steps and the finish. The start is None if it is `Unsupported`.

        An initialiser may need more than the steps do, such as a QR factorisation.
        """
        with ThreadPoolExecutor(2) as pool:  # LLVM releases the GIL, so they overlap
            advance, start, finish = (
                pool.submit(flags.inheriting(build), kernel)
                for kernel in (self.advance, self.start, self.finish)
            )
        known = not isinstance(start.exception(), Unsupported)
        return start.result() if known else None, advance.result(), finish.result()

    def turned(self, tile: TileInputs) -> list[np.ndarray]:
        """The inputs and the keys, with their axes in the order in which the kernels read them."""
        pairs = zip([*tile.inputs, tile.keys], self._last_axes, strict=True)
        return [leaf if axis == -1 else np.moveaxis(leaf, axis, -1) for leaf, axis in pairs]

    def carry_views(self, memory: np.ndarray, blocks: Shape) -> list[np.ndarray]:
        """Each leaf of the carry within an array of blocks, [*blocks, lanes or 1, ...]."""
        views = []
        for buffer in self.carry:
            assert buffer.address
            strides = [n * self.carry_bytes for n in row_major(blocks)]
            strides += [n * buffer.dtype.itemsize for n in buffer.strides]
            shape = (*blocks, *buffer.shape)
            offset = buffer.address.offset
            views.append(np.ndarray(shape, buffer.dtype, memory.data, offset, strides))
        return views
