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

import numpy as np

from gtd_jax.checks import machine
from gtd_jax.engine.backends import tiling
from gtd_jax.engine.backends.cuda_kernels import DRAWN_STEPS, Written, team_size, write
from gtd_jax.engine.backends.devices import Device
from gtd_jax.engine.backends.launching import DeviceFunction, DeviceMemory, Pointer
from gtd_jax.engine.backends.xla import first_carries
from gtd_jax.engine.compiler.terms import INT32, Shape
from gtd_jax.engine.loop import Batch
from gtd_jax.engine.program import Leaves, Program, Variation, scalar
from gtd_jax.engine.tiles import Pace, Plan, TileInputs, cropped
from gtd_jax.tracing.dtypes import bytes_of

_SHARE = 0.8  # of the free memory, since the driver needs some for the code
_SHARING_BITS = 16  # runs of one seed, from which its bits are drawn once for all of them
# Operations a second on a slow GPU, of all its threads and of one. They bound the first launch.
_SLOW_GPU = 1e11
_SLOW_THREAD = 1e7
_FIRST_SECONDS = 0.25
# A desktop's driver ends a kernel after two seconds, and a later step may take far longer than an
# early one, as when replay begins.
_CALL_SECONDS = 0.02


def draws_ahead(batch: Batch, program: Program, varies: Variation) -> bool:
    """A lone thread spends a quarter of a small step on its bits. A team shares that work."""
    shared = batch.shape[0] * batch.shape[2] >= _SHARING_BITS
    return shared and not batch.chaotic and team_size(program, varies) == 1


def plan(
    sizes: Shape, runs: int, program: Program, varies: Variation, written: Written, free: float
) -> Plan:
    """The widest tile of at most so many runs that fits the GPU's `free` bytes.

    Raises:
        ValueError: If not even one run fits.
    """
    codes = written.codes.values()
    layout = written.codes["advance"].layout
    fixed = sum(code.constants.nbytes for code in codes)
    if layout.threads == 1:  # the driver reserves local memory for every thread that it could hold
        fixed += layout.target.resident_threads * max(code.private_bytes for code in codes)
    drawn_ahead = "draw" in written.codes
    table = bytes_of(scalar("uint32", DRAWN_STEPS, program.width)) if drawn_ahead else 0
    scratch = sum(code.scratch_bytes for code in codes)
    saved = written.kernels.carry_bytes + bytes_of(program.finish.out_avals)

    def needed(shape: Shape) -> int:
        inputs = tiling.bytes_in_tile(program.inputs, varies.inputs, shape)
        return inputs + shape[1] * table + math.prod(shape) * (64 + saved + scratch)

    room = _SHARE * free - fixed
    if needed((1, 1, 1)) > room:
        raise ValueError(
            f"one run needs {(needed((1, 1, 1)) + fixed) / _SHARE / 1e6:,.1f} MB of a GPU's "
            f"memory, and {free / 1e6:,.1f} MB are free for it. JAX takes three quarters of that "
            "memory unless XLA_PYTHON_CLIENT_PREALLOCATE is false. Set that variable, make the "
            'run smaller, or pass backend="cpu"'
        )
    in_a_launch = _FIRST_SECONDS * _SLOW_GPU / (1 + written.operations)
    on_the_host = machine.memory() / 4 / saved  # where a checkpoint takes a copy
    shape = tiling.widest(sizes, min(runs, in_a_launch, on_the_host), needed, room)
    seconds = math.prod(shape) / _SLOW_GPU + 1 / (layout.threads * _SLOW_THREAD)
    steps = max(1, int(_FIRST_SECONDS / (seconds * (1 + written.operations))))
    return Plan(shape, steps, drawn_ahead=drawn_ahead)


class CudaCode:
    """A program, loaded on one GPU."""

    group: Shape = (1, 1, 1)

    def __init__(self, tile: TileInputs, device: Device) -> None:
        self.device = device
        self.written = write(tile.program, tile.varies, device.target, tile.plan.drawn_ahead)
        codes = self.written.codes
        with ThreadPoolExecutor(3) as pool:  # the driver compiles one while LLVM is at the next
            loaded = pool.map(functools.partial(DeviceFunction, device), codes.values())
        self.functions = dict(zip(codes, loaded, strict=True))
        self.start = self.functions.get("start")

    def runs(self, tile: TileInputs, carry: Leaves | None) -> "CudaRuns":
        return CudaRuns(self, tile, carry)


class CudaRuns:
    """Every run has a whole carry of its own, and goes on by itself until it is over."""

    backend = "native, on a GPU"

    def __init__(self, code: CudaCode, tile: TileInputs, carry: Leaves | None) -> None:
        self.pace = Pace(tile.plan.steps_per_call, _CALL_SECONDS)
        if tile.plan.drawn_ahead:
            self.pace = Pace(min(self.pace.first, DRAWN_STEPS), _CALL_SECONDS, DRAWN_STEPS)
        self._tile = tile
        self._kernels = code.written.kernels
        self._lock = threading.Lock()
        self._memory = DeviceMemory(code.device)
        try:
            self._begin(code, carry)
        except BaseException:
            self.close()
            raise

    def _begin(self, code: CudaCode, carry: Leaves | None) -> None:
        tile = self._tile
        kernels = self._kernels
        memory = self._memory
        shape = self._tile.shape
        self._carry = memory.allocate(shape, kernels.carry_bytes)
        self._progress = memory.allocate((1, 1, 1), bytes_of(scalar("int32", 3)))
        self._done = memory.allocate(shape, INT32.itemsize)
        self._results = [memory.allocate(shape, bytes_of(x)) for x in tile.program.finish.out_avals]
        *inputs, keys = (memory.holding(leaf, leaf.shape[:3]) for leaf in kernels.turned(tile))

        def bound(name: str, *more: Pointer) -> Callable[[Shape], None]:
            return code.functions[name].bound(memory, [self._carry, *inputs, *more], shape)

        source = keys
        self._draw = None
        if draw := code.functions.get("draw"):  # its grid has a step in place of a setting
            row = bytes_of(scalar("uint32", tile.program.width))
            source = memory.allocate(tile.keys.shape[:3], DRAWN_STEPS * row)
            rows = source._replace(strides=(*source.strides[:2], row))
            numbers = memory.holding(np.arange(DRAWN_STEPS, dtype=INT32), (1, 1, DRAWN_STEPS))
            pointers = [keys, self._progress, numbers, rows]
            self._draw = draw.bound(memory, pointers, (1, tile.keys.shape[1], DRAWN_STEPS))
        self._advance = bound("advance", source, self._progress, self._done)
        self._finish = bound("finish", keys, *self._results)
        if carry is None and code.start:
            bound("start", keys)(shape)
            return
        blocks = np.zeros(math.prod(shape) * kernels.carry_bytes, np.uint8)
        views = kernels.carry_views(blocks, shape)
        for leaf, view in zip(carry or first_carries(tile), views, strict=True):
            view[:, :, :, 0] = leaf
        memory.write(self._carry, blocks)

    @contextlib.contextmanager
    def _open_memory(self) -> Iterator[DeviceMemory]:
        """A kernel on freed memory would ruin the context, which JAX shares."""
        with self._lock:
            if not self._memory.close.alive:
                raise CancelledError
            yield self._memory

    def advance(self, taken: int, count: int) -> int:
        shape = self._tile.shape
        length = self._tile.length
        with self._open_memory() as memory:
            memory.write(self._progress, np.array([taken, count, length]).astype(INT32))
            if self._draw:
                self._draw((1, self._tile.keys.shape[1], count))
            self._advance(shape)
            return int(memory.read(self._done, shape, INT32).min())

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
            self._finish(self._tile.shape)
            return [memory.read(at, (*self._tile.shape, *x.shape), x.dtype) for at, x in pairs]

    def close(self) -> None:
        with self._lock:
            self._memory.close()
