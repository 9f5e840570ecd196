"""How the numbers of some runs lie in a target's registers and memory."""

import math
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr

from gtd_jax.engine.compiler.arrays import LazyArray
from gtd_jax.engine.compiler.target import Costs, Target
from gtd_jax.engine.compiler.terms import ArrayBuffer, Shape, row_major
from gtd_jax.tracing.jaxprs import equations, shape_of

_SHORT_ROW = 8  # entries, which padding would lengthen by too much
_IN_GLOBAL_MEMORY = 2**15  # entries of an array on a GPU, whose rows should start on a line
_PAGE = 4096  # bytes


class Layout(NamedTuple):
    """What one kernel is written for.

    Attributes:
        target: The processor.
        width: How many numbers an instruction works on: a vector register's, or a warp's.
        lanes: How many runs go through a step together.
        lanes_last: A register holds one number of each of several runs. Otherwise it holds several
            numbers of one run.
        threads: How many of a GPU's threads work on one run.
        brief: The code runs too seldom to be worth unrolling.
        last_axes: For some shapes, the axis along which entries are to be neighbours.
    """

    target: Target
    width: int
    lanes: int = 1
    lanes_last: bool = False
    threads: int = 1
    brief: bool = False
    last_axes: tuple[tuple[Shape, int], ...] = ()

    @property
    def costs(self) -> Costs:
        return self.target.costs

    @property
    def copied_bytes(self) -> int:
        """An argument of up to this size is copied to faster memory while a kernel updates it."""
        return self.costs.local_bytes if self.threads == 1 else self.target.shared_bytes // 3

    def buffer(
        self, shape: Shape, dtype: np.dtype, batched: bool, dense: bool = False
    ) -> ArrayBuffer:
        lanes = self.lanes if batched else 1
        shape = tuple(map(int, shape))
        if batched and self.lanes_last:
            return ArrayBuffer((lanes, *shape), dtype, (1, *row_major((*shape, lanes))[:-1]))
        if dense or not shape:
            return ArrayBuffer((lanes, *shape), dtype, row_major((lanes, *shape)))
        last = self.last_axis(shape)
        strides = {last + 1: 1}
        span = self._padded(shape[last], shape)
        for axis, length in reversed(list(enumerate((lanes, *shape)))):
            if axis not in strides:
                # Entries that lie whole pages apart would all fall into one set of the cache.
                crowded = length > _SHORT_ROW and span * dtype.itemsize % _PAGE == 0
                strides[axis] = span + (self.width if crowded and self.threads == 1 else 0)
                span = strides[axis] * length
        return ArrayBuffer((lanes, *shape), dtype, tuple(map(strides.__getitem__, sorted(strides))))

    def _padded(self, row: int, shape: Shape) -> int:
        if self.threads > 1:  # with odd rows, a column lies in 32 banks of the shared memory
            return row | 1 if _SHORT_ROW < row < math.prod(shape) < _IN_GLOBAL_MEMORY else row
        return row + -row % self.width if row > self.width else row  # rows start on a register

    def last_axis(self, shape: Shape) -> int:
        """The one that fills a register best, unless `last_axes` says otherwise."""
        best = max(range(len(shape)), key=lambda axis: (min(shape[axis], self.width), axis))
        return dict(self.last_axes).get(tuple(shape), best)

    def for_lookups_in(self, jaxpr: Jaxpr) -> "Layout":
        """Lays out arrays so that a gather or a scatter moves whole registers, where it can.

        A horde's weights are [predictions, features], and sparse features pick whole columns.
        """
        chosen: dict[Shape, int] = {}
        for equation in equations(jaxpr):
            if (name := equation.primitive.name) != "gather" and not name.startswith("scatter"):
                continue
            window, collapsed, started, *_ = equation.params["dimension_numbers"]
            moved = equation.outvars[0] if name == "gather" else equation.invars[2]
            table = shape_of(equation.invars[0]).shape
            part = shape_of(moved).shape
            picks_columns = len(table) == 2 and len(window) == 1 and started == collapsed == (1,)
            if picks_columns and part[window[0]] >= self.width:
                chosen |= {table: 0, part: window[0]}
        return self._replace(last_axes=tuple(chosen.items()))

    def entries(self, array: LazyArray) -> int:
        return array.size * (self.lanes if array.batched else 1)


def strides_with_last(shape: Shape, axis: int) -> Shape:
    """Row-major, but for one axis along which entries are neighbours."""
    axis %= len(shape)
    *outer, _ = row_major((*shape[:axis], *shape[axis + 1 :], shape[axis]))
    return (*outer[:axis], 1, *outer[axis:])
