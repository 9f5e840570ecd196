"""Memory and code on a device, which are freed with the objects that hold them."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gtd_jax.engine.backends.devices import Device
from gtd_jax.engine.compiler.kernel import Code
from gtd_jax.engine.compiler.targets.teams.entry import block_size
from gtd_jax.engine.compiler.targets.teams.spans import ALIGNMENT
from gtd_jax.engine.compiler.terms import Shape, row_major


class Pointer(NamedTuple):
    """An address for the first run of a grid, and the bytes to the next run's along each axis."""

    address: int
    strides: Shape


class DeviceMemory:
    """Allocations that are freed together, by `close` or else with this object."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._held = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._held.close)
        self.close.atexit = False

    def allocate(self, leading: Shape, size: int) -> Pointer:
        """So many bytes for each run. Runs share them along an axis whose length is 1."""
        address = self._device.allocate(max(1, size * math.prod(leading)))
        self._held.callback(self._device.free, address)
        pairs = zip(leading, row_major(leading), strict=True)
        return Pointer(address, tuple(size * stride if runs > 1 else 0 for runs, stride in pairs))

    def holding(self, array: np.ndarray, leading: Shape = (1, 1, 1)) -> Pointer:
        """A copy of an array, which may begin with these `leading` axes. Each run's is aligned."""
        rows = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        rows = rows.reshape(math.prod(leading), rows.size // math.prod(leading))
        if len(rows) > 1 and (gap := -rows.shape[1] % ALIGNMENT):
            rows = np.pad(rows, [(0, 0), (0, gap)])
        pointer = self.allocate(leading, rows.shape[1])
        self.write(pointer, rows)
        return pointer

    def write(self, pointer: Pointer, array: np.ndarray) -> None:
        if array.nbytes:
            self._device.write(pointer.address, np.ascontiguousarray(array))

    def read(self, pointer: Pointer, shape: Shape, dtype: np.dtype) -> np.ndarray:
        array = np.empty(shape, dtype)
        if array.nbytes:
            self._device.read(pointer.address, array)
        return array


class DeviceFunction:
    """Code from the emitter for teams, loaded on a device."""

    def __init__(self, device: Device, code: Code) -> None:
        self._code = code
        self._device = device
        self._module = device.load(code)
        weakref.finalize(self, device.unload, self._module).atexit = False

    def bound(
        self, memory: DeviceMemory, pointers: Sequence[Pointer], largest: Shape
    ) -> Callable[[Shape], None]:
        """What runs it for a grid of any shape, up to the `largest`."""
        rows = np.array([[address, *strides] for address, strides in pointers], np.uint64)
        table = memory.holding(rows)
        constants = memory.holding(self._code.constants)
        scratch = memory.allocate(largest, self._code.scratch_bytes)
        return functools.partial(self._launch, table.address, scratch.address, constants.address)

    def _launch(self, table: int, scratch: int, constants: int, shape: Shape) -> None:
        runs = math.prod(shape)
        parameters = np.array([table, runs, *shape[1:], scratch, constants], np.uint64)
        threads = self._code.layout.threads
        block = block_size(threads)
        self._device.launch(self._module, math.ceil(runs * threads / block), block, parameters)
