"""The back end for native code on an NVIDIA GPU.

A team of threads takes one run through many steps in one launch. Between launches, each run's
carry lies in global memory, in the compiler's layout.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gtd_jax.checks import machine
from gtd_jax.engine.backends import tiling
from gtd_jax.engine.backends.devices import Device
from gtd_jax.engine.backends.kernels import Kernels
from gtd_jax.engine.backends.launching import Function, Memory, Pointer
from gtd_jax.engine.backends.operations import operations
from gtd_jax.engine.backends.xla import first_carries
from gtd_jax.engine.compiler.kernel import Code, written
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.target import Target
from gtd_jax.engine.compiler.targets.teams.emitting import emit
from gtd_jax.engine.compiler.targets.teams.partitions import WARP
from gtd_jax.engine.compiler.terms import INT32, Shape
from gtd_jax.engine.program import Leaves, Program, Variation, scalar
from gtd_jax.engine.tiles import Plan, TileInputs, cropped
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.jaxprs import equations, shape_of

_TEAMS = (128, 1), (2048, WARP), (math.inf, 256)  # by the entries of a step's largest operation
_BRANCH_SHARE = 1 / 16  # of the steps are taken to run a branch
_SHARE = 0.8  # of the free memory, since the driver needs some for the code
# Operations a second on a slow GPU, of all its threads and of one. They bound the first launch.
_SLOW_GPU, _SLOW_THREAD = 1e11, 1e7
_FIRST_SECONDS = 0.25
# A desktop's driver ends a kernel after two seconds, and a later step may take far longer than an
# early one, as when replay begins.
_CALL_SECONDS = 0.02


def team_size(program: Program, varies: Variation) -> int:
    """From the step alone, so that a run's numbers do not depend on the rest of the grid."""
    sizes = [
        operation.entries * (_BRANCH_SHARE if operation.in_branch else 1)
        for operation in operations(program, varies)
    ]
    # A table of sparse weights belongs in shared memory, which a lone thread does not have.
    scatters = (e for e in equations(program.step.jaxpr) if e.primitive.name.startswith("scatter"))
    sizes += [min(shape_of(scatter.outvars[0]).size, _TEAMS[1][0]) for scatter in scatters]
    return next(threads for most, threads in _TEAMS if max(sizes, default=0) <= most)


class Written(NamedTuple):
    """A program's kernels, as far as they get without a GPU.

    Attributes:
        kernels: How their memory is laid out.
        codes: Of the start, which may be None, the steps and the finish.
        operations: Of a step that takes all of its branches.
    """

    kernels: Kernels
    codes: tuple[Code | None, Code, Code]
    operations: float

    @property
    def scratch_bytes(self) -> int:
        return max(code.scratch_bytes for code in self.codes if code)


def write(program: Program, varies: Variation, target: Target) -> Written:
    """Raises `Unsupported` as the compiler does."""

    def make() -> Written:
        threads = team_size(program, varies)
        layout = Layout(target, min(threads, WARP), threads=threads)
        # Each thread draws the bits of one step. LLVM would take seconds over a network's start.
        kernels = Kernels(program, varies, layout, 0, threads, _in_words, lambda _: True)
        count = sum(op.each * op.entries * op.repeats for op in operations(program, varies))
        return Written(kernels, kernels.built(lambda kernel: written(kernel, emit)), count)

    return program.once((Written, target), make)


def _in_words(size: int) -> int:
    return size + -size % 8


def plan(
    sizes: Shape, runs: int, program: Program, varies: Variation, target: Target, free_bytes: float
) -> Plan:
    """The widest tile of at most so many runs that fits the free memory.

    Raises:
        ValueError: If not even one run fits.
    """
    ready = write(program, varies, target)
    codes = [code for code in ready.codes if code]
    # The driver reserves local memory for every thread that the GPU could hold.
    lone = codes[0].layout.threads == 1
    local = target.resident_threads * max(code.private_bytes for code in codes) if lone else 0
    fixed = local + sum(code.constants.nbytes for code in codes)
    on_host = ready.kernels.carry_bytes + bytes_of(program.finish.out_avals)  # for a checkpoint

    def needed(shape: Shape) -> int:
        inputs = tiling.bytes_in_tile(program.inputs, varies.inputs, shape)
        return inputs + math.prod(shape) * (16 + on_host + ready.scratch_bytes)

    room = _SHARE * free_bytes - fixed
    if needed((1, 1, 1)) > room:
        raise ValueError(
            f"one run needs {(needed((1, 1, 1)) + fixed) / _SHARE / 1e6:,.1f} MB of a GPU's "
            f"memory, and {free_bytes / 1e6:,.1f} MB are free for it. JAX takes three quarters of "
            "that memory unless XLA_PYTHON_CLIENT_PREALLOCATE is false. Set that variable, make "
            'the run smaller, or pass backend="cpu"'
        )
    within_a_launch = _FIRST_SECONDS * _SLOW_GPU / (1 + ready.operations)
    shape = tiling.widest(
        sizes, min(runs, within_a_launch, machine.memory() / 4 / on_host), needed, room
    )
    seconds = math.prod(shape) / _SLOW_GPU + 1 / (codes[0].layout.threads * _SLOW_THREAD)
    return Plan(shape, max(1, int(_FIRST_SECONDS / (seconds * (1 + ready.operations)))))


class CudaCode:
    """A program, loaded on one GPU."""

    group: Shape = (1, 1, 1)

    def __init__(self, program: Program, varies: Variation, device: Device) -> None:
        self.device = device
        self.written = write(program, varies, device.target)
        start, advance, finish = self.written.codes
        with ThreadPoolExecutor(3) as pool:  # the driver compiles one while LLVM is at the next
            loaded = pool.map(
                functools.partial(Function, device), filter(None, (advance, finish, start))
            )
        self.advance = next(loaded)
        self.finish = next(loaded)
        self.start = next(loaded, None)

    def runs(self, tile: TileInputs, carry: Leaves | None) -> "CudaRuns":
        return CudaRuns(self, tile, carry)


class CudaRuns:
    """Every run has a whole carry of its own, and goes on by itself until it is over."""

    backend = "native"
    call_seconds: float | None = _CALL_SECONDS

    def __init__(self, code: CudaCode, tile: TileInputs, carry: Leaves | None) -> None:
        self.first_steps = tile.plan.steps_per_call
        self._tile = tile
        self._kernels = code.written.kernels
        self._lock = threading.Lock()
        self._memory = Memory(code.device)
        try:
            self._begin(code, carry)
        except BaseException:
            self.close()
            raise

    def _begin(self, code: CudaCode, carry: Leaves | None) -> None:
        tile, kernels, memory, shape = self._tile, self._kernels, self._memory, self._tile.shape
        self._carry = memory.allocate(shape, kernels.carry_bytes)
        self._progress = memory.allocate((1, 1, 1), bytes_of(scalar("int32", 3)))
        self._done = memory.allocate(shape, INT32.itemsize)
        self._results = [memory.allocate(shape, bytes_of(x)) for x in tile.program.finish.out_avals]
        scratch = memory.allocate(shape, code.written.scratch_bytes)
        inputs = [memory.holding(leaf, leaf.shape[:3]) for leaf in kernels.turned(tile)]

        def bound(function: Function, *more: Pointer) -> Callable[[], None]:
            return function.bound(memory, shape, [self._carry, *inputs, *more], scratch)

        self._advance = bound(code.advance, self._progress, self._done)
        self._finish = bound(code.finish, *self._results)
        if carry is None and code.start:
            bound(code.start)()
            return
        blocks = np.zeros(math.prod(shape) * kernels.carry_bytes, np.uint8)
        views = kernels.carry_views(blocks, shape)
        for leaf, view in zip(carry or first_carries(tile), views, strict=True):
            view[:, :, :, 0] = leaf
        memory.write(self._carry, blocks)

    @contextlib.contextmanager
    def _open_memory(self) -> Iterator[Memory]:
        """A kernel on freed memory would ruin the context, which JAX shares."""
        with self._lock:
            if not self._memory.close.alive:
                raise CancelledError
            yield self._memory

    def advance(self, taken: int, count: int) -> int:
        with self._open_memory() as memory:
            memory.write(self._progress, np.array([taken, count, self._tile.length]).astype(INT32))
            self._advance()
            return int(memory.read(self._done, self._tile.shape, INT32).min())

    def carry(self) -> list[np.ndarray]:
        shape = self._tile.shape
        with self._open_memory() as memory:
            blocks = memory.read(
                self._carry, (*shape, self._kernels.carry_bytes), np.dtype("uint8")
            )
        pairs = zip(self._kernels.carry_views(blocks, shape), self._tile.varies.carry, strict=True)
        return [cropped(view[:, :, :, 0], axes, shape).copy() for view, axes in pairs]

    def finish(self) -> list[np.ndarray]:
        pairs = zip(self._results, self._tile.program.finish.out_avals, strict=True)
        with self._open_memory() as memory:
            self._finish()
            return [memory.read(at, (*self._tile.shape, *x.shape), x.dtype) for at, x in pairs]

    def close(self) -> None:
        with self._lock:
            self._memory.close()
