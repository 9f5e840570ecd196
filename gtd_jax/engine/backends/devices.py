"""What the back end for CUDA needs of a GPU, and NVIDIA's driver, which provides it."""

import functools
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from gtd_jax.engine.compiler.kernel import Code
from gtd_jax.engine.compiler.target import Target
from gtd_jax.engine.compiler.targets import cuda
from gtd_jax.engine.compiler.terms import Unsupported

_OLDEST_DRIVER = 12_000  # CUDA 12.0
Module = TypeVar("Module")  # code that a device has loaded


class Device(Protocol[Module]):
    """Each call returns when its work is done, and any thread may make it."""

    target: Target

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> int:
        """Returns an address, or raises a `MemoryError`."""

    def free(self, address: int) -> None: ...

    def write(self, address: int, array: np.ndarray) -> None:
        """From a contiguous array."""

    def read(self, address: int, array: np.ndarray) -> None:
        """Into a contiguous array."""

    def load(self, code: Code) -> Module: ...

    def unload(self, module: Module) -> None: ...

    def launch(self, module: Module, blocks: int, threads: int, parameters: np.ndarray) -> None:
        """Runs a module's entry in blocks of so many threads. Each parameter has 64 bits."""


class Unavailable(RuntimeError):
    """Says why no GPU can run native code."""


class DriverError(RuntimeError):
    """A call of the driver has failed."""


def gpus(numbers: list[int] | None = None) -> list[Device]:
    """Those with these numbers, or else all.

    Raises:
        Unavailable: Without the extra, a driver that is new enough, or a GPU.
        Unsupported: For a GPU that is too old.
    """
    try:
        from cuda.bindings import driver

        cuda.libdevice()
    except (ImportError, RuntimeError) as error:
        remedy = 'in a clone of gtd_jax, run pip install ".[cuda]"'
        raise Unavailable(f"the extra cuda is not installed ({remedy})") from error
    try:
        _checked(driver.cuInit(0))
        if (version := _checked(driver.cuDriverGetVersion())) < _OLDEST_DRIVER:
            raise DriverError(f"it is for CUDA {version // 1000}, and must be for 12 or later")
        every = range(_checked(driver.cuDeviceGetCount()))
        return [_gpu(driver, number) for number in numbers or every]
    except Unsupported:
        raise
    except RuntimeError as error:  # as the bindings raise where they find no driver
        raise Unavailable(f"NVIDIA's driver cannot be used: {error}") from error


def _checked(answer: tuple[Any, ...]) -> Any:
    """The bindings give a status, and then any results."""
    status, *results = answer
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise MemoryError("the GPU's memory is full. Another process may have taken some of it")
    if status.name != "CUDA_SUCCESS":
        raise DriverError(status.name)
    return results[0] if results else None


class _Loaded(NamedTuple):
    handle: object
    entry: object
    shared_bytes: int


class Gpu:
    """A `Device`. It uses the primary context, as JAX does, and so works with and without it."""

    def __init__(self, driver: ModuleType, number: int) -> None:
        self._driver = driver
        device = _checked(driver.cuDeviceGet(number))

        def attribute(name: str) -> int:
            known = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _checked(driver.cuDeviceGetAttribute(known, device))

        self.target = cuda.target(
            10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            attribute("MULTIPROCESSOR_COUNT") * attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        )
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(device))

    def _call(self, name: str, *arguments: object) -> Any:
        """The thread gets its context back, since the garbage collector may call at any time."""
        _checked(self._driver.cuCtxPushCurrent(self._context))
        try:
            return _checked(getattr(self._driver, name)(*arguments))
        finally:
            self._driver.cuCtxPopCurrent()

    def free_bytes(self) -> int:
        return self._call("cuMemGetInfo")

    def allocate(self, size: int) -> int:
        return int(self._call("cuMemAlloc", size))

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def write(self, address: int, array: np.ndarray) -> None:
        self._call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)

    def read(self, address: int, array: np.ndarray) -> None:
        self._call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)

    def load(self, code: Code) -> _Loaded:
        text = np.frombuffer(cuda.ptx(code).encode() + b"\0", np.uint8)
        module = self._call("cuModuleLoadData", text.ctypes.data)
        entry = self._call("cuModuleGetFunction", module, b"entry")
        limit = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call("cuFuncSetAttribute", entry, limit, code.shared_bytes)
        return _Loaded(module, entry, code.shared_bytes)

    def unload(self, module: _Loaded) -> None:
        self._call("cuModuleUnload", module.handle)

    def launch(self, module: _Loaded, blocks: int, threads: int, parameters: np.ndarray) -> None:
        addresses = parameters.ctypes.data + 8 * np.arange(len(parameters), dtype=np.uint64)
        sizes = blocks, 1, 1, threads, 1, 1, module.shared_bytes
        self._call("cuLaunchKernel", module.entry, *sizes, 0, addresses.ctypes.data, 0)
        self._call("cuCtxSynchronize")


_gpu = functools.cache(Gpu)
