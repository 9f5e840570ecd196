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
from gtd_jax.engine.compiler.terms import Shape, row_major


class Pointer(NamedTuple):
    """An address for the first run of a grid, and the bytes to the next run's along each axis."""

    address: int
    strides: Shape


class Memory:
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
        """A copy of an array, which may begin with these `leading` axes."""
        pointer = self.allocate(leading, array.nbytes // math.prod(leading))
        self.write(pointer, array)
        return pointer

    def write(self, pointer: Pointer, array: np.ndarray) -> None:
        if array.nbytes:
            self._device.write(pointer.address, np.ascontiguousarray(array))

    def read(self, pointer: Pointer, shape: Shape, dtype: np.dtype) -> np.ndarray:
        array = np.empty(shape, dtype)
        if array.nbytes:
            self._device.read(pointer.address, array)
        return array


class Function:
    """Code from the emitter for teams, loaded on a device."""

    def __init__(self, device: Device, code: Code) -> None:
        self._code = code
        self._device = device
        self._module = device.load(code)
        weakref.finalize(self, device.unload, self._module).atexit = False

    def bound(
        self, memory: Memory, shape: Shape, pointers: Sequence[Pointer], scratch: Pointer
    ) -> Callable[[], None]:
        """What runs it for a grid of this shape. `teams.entry` describes its parameters."""
        rows = np.array([[address, *strides] for address, strides in pointers], np.uint64)
        table, constants = memory.holding(rows), memory.holding(self._code.constants)
        words = table.address, math.prod(shape), *shape[1:], scratch.address, constants.address
        return functools.partial(self._launch, math.prod(shape), np.array(words, np.uint64))

    def _launch(self, runs: int, parameters: np.ndarray) -> None:
        threads = self._code.layout.threads
        block = block_size(threads)
        self._device.launch(self._module, math.ceil(runs * threads / block), block, parameters)
