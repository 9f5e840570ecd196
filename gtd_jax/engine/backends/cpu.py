"""The back end for native code on a CPU.

A tile is cut into groups of lanes. Each group has one block of memory for its whole carry, in the
compiler's layout, and a kernel is called with each group's addresses in turn.
"""

import math
from collections.abc import Sequence

import numpy as np
from jax.extend.core import ClosedJaxpr

from gtd_jax.checks.machine import CACHE_LINE, aligned_zeros
from gtd_jax.engine.backends import lanes, tiling
from gtd_jax.engine.backends.kernels import Kernels
from gtd_jax.engine.backends.lanes import Lanes, vector_width
from gtd_jax.engine.backends.xla import first_carries
from gtd_jax.engine.compiler.instructions import spaced
from gtd_jax.engine.compiler.kernel import Kernel, written
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.target import Target
from gtd_jax.engine.compiler.targets import host, vectors
from gtd_jax.engine.compiler.terms import Shape
from gtd_jax.engine.program import ALL_AXES, Axes, BitSource, Leaves, Program, Variation
from gtd_jax.engine.tiles import Pace, Plan, TileInputs, cropped, padded
from gtd_jax.tracing.jaxprs import equations, shape_of

FIRST_INSTRUCTIONS = 10**9  # in a call whose speed is not yet known
_BRIEF_ENTRIES = 2**16  # a kernel that runs once and goes through fewer is not optimised
# The shorter sides up to which our factorisations were timed to keep up with LAPACK's.
_AS_FAST = {"cholesky": 64, "triangular_solve": 64, "svd": 16, "eigh": 8}


def slower_than_xla(program: Program) -> str:
    """Why native code would be, if it would. What a branch does may be too rare to matter."""
    for equation in equations(program.step.jaxpr, branches=False):
        most = _AS_FAST.get(name := equation.primitive.name)
        if most and min(shape_of(equation.invars[0]).shape[-2:]) > most:
            return f"every step takes {name} of a matrix above {most} × {most}, where XLA wins"
    return ""


def plan(
    sizes: Shape, program: Program, varies: Variation, workers: int, target: Target, alone: bool
) -> Plan:
    """With `alone`, each run goes through its steps by itself."""

    def make() -> Plan:
        grid = (1, 1, 1) if alone else sizes
        together, cost = lanes.choose(program, varies, grid, workers, target)
        shape = tiling.for_cores(sizes, program, varies, together.shape, workers)
        return Plan(
            shape, max(1, int(FIRST_INSTRUCTIONS / (1 + cost * math.prod(shape)))), together
        )

    return program.once((Plan, sizes, varies, workers, target, alone, tiling.CPU_BYTES), make)


class CpuCode:
    """A program, compiled for this CPU and for some lanes."""

    def __init__(self, program: Program, varies: Variation, lanes: Lanes, target: Target) -> None:
        self.lanes = lanes
        self.group = lanes.shape
        layout = Layout(target, vector_width(program, target), lanes.size, lanes.last)
        bits = BitSource.key(program.width, 8 if varies.key & lanes.axes and lanes.last else 32)
        self.kernels = Kernels(program, varies, layout, lanes.axes, bits, spaced, _is_brief)
        self.start, self.advance, self.finish = self.kernels.built(_compiled)

    def runs(self, tile: TileInputs, carry: Leaves | None) -> "CpuRuns":
        return CpuRuns(self, tile, carry)


def _is_brief(closed: ClosedJaxpr) -> bool:
    results = (var for equation in equations(closed.jaxpr) for var in equation.outvars)
    return sum(shape_of(var).size for var in results) < _BRIEF_ENTRIES


def _compiled(kernel: Kernel) -> host.HostFunction:
    return host.HostFunction(written(kernel, vectors.emit))


class CpuRuns:
    """Arrays are held with the lanes' axis last of the three, and padded to whole groups."""

    backend = "native"

    def __init__(self, code: CpuCode, tile: TileInputs, carry: Leaves | None) -> None:
        self.pace = Pace(tile.plan.steps_per_call)
        self._code = code
        self._tile = tile
        kernels = code.kernels
        varies = tile.varies
        shape = tile.shape
        axis, count, _ = code.lanes
        self._padded = [n + -n % count if k == axis else n for k, n in enumerate(shape)]
        *outer, runs = self._arranged_shape = [*np.delete(self._padded, axis), self._padded[axis]]
        self._groups = (*outer, runs // count)
        self._memory = aligned_zeros(math.prod(self._groups) * kernels.carry_bytes)
        self._inputs = list(map(self._arranged, kernels.turned(tile), [*varies.inputs, varies.key]))
        blocks = self._memory.ctypes.data + kernels.carry_bytes * np.arange(math.prod(self._groups))
        self._table = np.column_stack([blocks, self._addresses(self._inputs)])
        if carry is None and code.start:
            code.start(self._table)
            return
        views = kernels.carry_views(self._memory, self._groups)
        for leaf, view in zip(carry or first_carries(tile), views, strict=True):
            whole = np.broadcast_to(leaf, (*shape, *leaf.shape[3:]))
            grouped = self._arranged(whole, ALL_AXES).reshape(*self._groups, count, *leaf.shape[3:])
            view[...] = grouped[:, :, :, : view.shape[3]]

    def _arranged(self, leaf: np.ndarray, axes: Axes) -> np.ndarray:
        moved = padded(leaf, axes, self._padded).transpose(self._order(leaf.ndim))
        if moved.size > 256 and moved.ctypes.data % CACHE_LINE:  # rows should start on a register
            aligned = aligned_zeros(moved.shape, moved.dtype)
            aligned[...] = moved
            return aligned
        return np.ascontiguousarray(moved)

    def _order(self, rank: int) -> list[int]:
        axis = self._code.lanes.axis
        return [*(k for k in range(3) if k != axis), axis, *range(3, rank)]

    def _restored(self, arranged: np.ndarray, axes: Axes) -> np.ndarray:
        return cropped(
            arranged.transpose(np.argsort(self._order(arranged.ndim))), axes, self._tile.shape
        )

    def _addresses(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """[groups, arrays]"""
        strides = np.array([x.strides[:3] for x in arrays]) * (
            np.array([x.shape[:3] for x in arrays]) > 1
        )
        groups = np.indices(self._groups).reshape(3, -1).T * (1, 1, self._code.lanes.size)
        return np.array([x.ctypes.data for x in arrays]) + groups @ strides.T

    def advance(self, taken: int, count: int) -> int:
        progress = np.array([[[[taken, count, self._tile.length]]]]).astype(np.int32)
        done = np.empty(self._arranged_shape, np.int32)
        self._code.advance(np.hstack([self._table, self._addresses([progress, done])]))
        return int(done.min())

    def carry(self) -> list[np.ndarray]:
        leaves = []
        views = self._code.kernels.carry_views(self._memory, self._groups)
        for view, axes in zip(views, self._tile.varies.carry, strict=True):
            every = np.broadcast_to(view, (*self._groups, self._code.lanes.size, *view.shape[4:]))
            arranged = every.reshape(*self._arranged_shape, *view.shape[4:])
            leaves.append(self._restored(arranged, axes).copy())
        return leaves

    def finish(self) -> list[np.ndarray]:
        leaves = self._tile.program.finish.out_avals
        results = [np.empty((*self._arranged_shape, *leaf.shape), leaf.dtype) for leaf in leaves]
        self._code.finish(np.hstack([self._table, self._addresses(results)]))
        return [self._restored(result, ALL_AXES) for result in results]

    def close(self) -> None:
        """NumPy frees the arrays with this object."""
