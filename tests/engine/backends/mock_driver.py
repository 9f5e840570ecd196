"""Runs two sweeps through NVIDIA's real Python bindings, with the simulator in the driver's place.

The bindings ask the library `libcuda.so.1` for each function by name. `test_devices.py` builds one
from `LIBRARY`, which passes that question on to this module.
"""

import ctypes
import threading
import traceback
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p

import numpy as np
import xarray as xr

import gtd_jax as gtd
from gtd_jax.engine.compiler.targets import cuda
from tests.engine.simulator import Simulator
from tests.engine.test_engine import forget_programs

LIBRARY = """
void *(*lookup)(const char *);
int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, void *status) {
    return (*found = lookup(name)) ? 0 : 500;
}
"""
# By their numbers in cuda.h: the compute capability, shared memory, multiprocessors and threads.
ATTRIBUTES = {75: 9, 76: 0, 97: 227 * 1024, 16: 2, 39: 2048}
CONTEXT, MAX_DYNAMIC_SHARED_BYTES = 77, 8
INVALID_CONTEXT, UNKNOWN = 201, 999  # errors
OUT, OUT_INT = POINTER(c_uint64), POINTER(c_int)

simulator, functions, codes, modules = Simulator(), {}, {}, {}
contexts = threading.local()


def provides(name, *types, in_context=True):
    """What the function returns goes where its first argument points."""

    def register(function):
        def call(*arguments):
            try:
                return checked(*arguments)
            except Exception:  # which ctypes would only print
                traceback.print_exc()
                return UNKNOWN

        def checked(*arguments):
            if in_context and vars(contexts).get("stack", [])[-1:] != [CONTEXT]:
                return INVALID_CONTEXT
            if types[:1] in [(OUT,), (OUT_INT,)]:
                arguments[0][0] = function(*arguments[1:])
            else:
                function(*arguments)
            return 0

        functions[name.encode()] = ctypes.CFUNCTYPE(c_int, *types)(call)

    return register


def on_host(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def load(text):
    module = simulator.load(codes[text.decode()])
    modules[id(module)] = module
    return id(module)


def allow_shared_memory(entry, attribute, size):
    assert (attribute, size) == (MAX_DYNAMIC_SHARED_BYTES, modules[entry].shared_bytes)


def launch(entry, *arguments):
    *sizes, shared_bytes, stream, parameters, extra = arguments
    assert sizes[1:3] == sizes[4:] == [1, 1]
    assert (shared_bytes, stream, extra) == (modules[entry].shared_bytes, 0, 0)
    words = np.array([parameters[number][0] for number in range(6)], np.uint64)
    simulator.launch(modules[entry], sizes[0], sizes[3], words)


for name, types, function in [
    ("cuInit", [c_int], lambda flags: None),
    ("cuDriverGetVersion", [OUT_INT], lambda: 12_000),
    ("cuDeviceGetCount", [OUT_INT], lambda: 1),
    ("cuDeviceGet", [OUT_INT, c_int], lambda number: number),
    ("cuDeviceGetAttribute", [OUT_INT, c_int, c_int], lambda which, _: ATTRIBUTES[which]),
    ("cuDevicePrimaryCtxRetain", [OUT, c_int], lambda _: CONTEXT),
    (
        "cuCtxPushCurrent",
        [c_uint64],
        lambda new: vars(contexts).setdefault("stack", []).append(new),
    ),
]:
    provides(name, *types, in_context=False)(function)
provides("cuCtxPopCurrent", OUT)(lambda: contexts.stack.pop())
provides("cuCtxSynchronize")(lambda: None)
provides("cuMemGetInfo", OUT, OUT)(lambda total: simulator.free_bytes())
provides("cuMemAlloc", OUT, c_uint64)(simulator.allocate)
provides("cuMemFree", c_uint64)(simulator.free)
provides("cuMemcpyHtoD", *[c_uint64] * 3)(lambda to, *part: simulator.write(to, on_host(*part)))
provides("cuMemcpyDtoH", *[c_uint64] * 3)(
    lambda to, at, size: simulator.read(at, on_host(to, size))
)
provides("cuModuleLoadData", OUT, c_char_p)(load)
provides("cuModuleGetFunction", OUT, c_uint64, c_char_p)(
    lambda module, name: {b"entry": module}[name]
)
provides("cuFuncSetAttribute", c_uint64, c_int, c_int)(allow_shared_memory)
provides("cuModuleUnload", c_uint64)(lambda module: simulator.unload(modules.pop(module)))
provides("cuLaunchKernel", c_uint64, *[c_uint] * 7, c_uint64, POINTER(OUT), c_uint64)(launch)


@ctypes.CFUNCTYPE(c_void_p, c_char_p)
def lookup(name):
    return ctypes.cast(functions[name], c_void_p).value if name in functions else None


def remembered(code, ptx=cuda.ptx):
    """The simulator runs the code that the PTX was made from."""
    codes[ptx(code)] = code
    return ptx(code)


def main():
    library = ctypes.CDLL("libcuda.so.1")
    c_void_p.in_dll(library, "lookup").value = ctypes.cast(lookup, c_void_p).value
    cuda.ptx = remembered
    walk = gtd.problems.random_walk_with_actions("inverted", behaviour=0.5, target=0.2)
    agent = gtd.deep.qrc(gtd.networks.mlp([16, 16]))
    for call in [
        (gtd.gq, walk, {"alpha": np.linspace(0.01, 0.1, 8), "eta": [0.25, 1, 4]}),
        (agent, gtd.problems.random_walk(), {"alpha": 1e-3}),
    ]:
        options = {"seeds": 3, "steps": 20, "weights": True, "progress": False}
        pair = (gtd.sweep(*call, **options, backend=backend) for backend in ("gpu", "cpu"))
        xr.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-6)
    forget_programs()
    print(f"{len(codes)} kernels, of which {len(modules)} stay, with {simulator.allocations}")


if __name__ == "__main__":
    main()
