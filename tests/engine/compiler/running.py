"""Runs any function of arrays natively, on a CPU or a simulated GPU, and holds it against XLA."""

import functools

import jax
import numpy as np

from gtd_jax.engine.backends.launching import DeviceFunction, DeviceMemory
from gtd_jax.engine.compiler.kernel import Kernel, written
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.targets import host, vectors
from gtd_jax.engine.compiler.targets.teams import emitting
from gtd_jax.engine.compiler.terms import Address, ArrayBuffer, row_major
from tests.engine.simulator import H100, Simulator

CPU = host.target()
ALONE, IN_REGISTERS = Layout(CPU, 8), Layout(CPU, 8, 16, True)
ON_CPU = [
    ALONE,
    Layout(CPU, 4, 3),
    IN_REGISTERS,
    Layout(CPU, 16, 16, True),
    Layout(CPU, 16),
    Layout(CPU, 4, brief=True),
    Layout(CPU, 4, 12, True),
    Layout(CPU, 2),
]
GUARD = 64  # bytes on either side of every array, which no kernel may touch


def team(threads, target=H100, **fields):
    return Layout(target, min(threads, 32), threads=threads, **fields)


def kernel_of(function, arguments, layout):
    """Each argument has a leading axis of lanes, of length 1 where they share it."""
    closed = jax.make_jaxpr(function)(*(x[0] for x in arguments))
    shapes = [(x.shape, x.dtype) for x in arguments]
    shapes += [((layout.lanes, *aval.shape), aval.dtype) for aval in closed.out_avals]
    buffers = [
        ArrayBuffer(shape, dtype, row_major(shape), Address(n))
        for n, (shape, dtype) in enumerate(shapes)
    ]
    count = len(arguments)
    return Kernel(closed, buffers[:count], buffers[count:], len(buffers), layout)


def natively(function, arguments, layout=ALONE):
    kernel = kernel_of(function, arguments, layout)
    arrays = (on_cpu if layout.target == CPU else on_gpu)(kernel, arguments)
    for given, after in zip(arguments, arrays, strict=False):
        np.testing.assert_array_equal(after, given)
    return arrays[len(arguments) :]


def guarded(array):
    memory = np.full(array.nbytes + 2 * GUARD, 0xA5, np.uint8)
    inner = memory[GUARD : GUARD + array.nbytes].view(array.dtype).reshape(array.shape)
    inner[...] = array
    return inner, memory


def on_cpu(kernel, arguments):
    results = [np.zeros(buffer.shape, buffer.dtype) for buffer in kernel.outputs]
    arrays, memories = zip(*map(guarded, [*arguments, *results]), strict=True)
    function = host.HostFunction(written(kernel, vectors.emit))
    function(np.array([[memory.ctypes.data + GUARD for memory in memories]]))
    assert all((m[:GUARD] == 0xA5).all() and (m[-GUARD:] == 0xA5).all() for m in memories)
    return arrays


@functools.cache
def simulator():
    return Simulator()


def on_gpu(kernel, arguments, change=lambda code: code):
    code, one = change(written(kernel, emitting.emit)), (1, 1, 1)
    memory = DeviceMemory(simulator())
    pointers = [memory.holding(x) for x in arguments]
    pointers += [memory.allocate(one, x.size * x.dtype.itemsize) for x in kernel.outputs]
    DeviceFunction(simulator(), code).bound(memory, pointers, one)(one)
    buffers = [*kernel.inputs, *kernel.outputs]
    return [memory.read(at, x.shape, x.dtype) for at, x in zip(pointers, buffers, strict=True)]


def check(function, arguments, layout=ALONE, rtol=None, atol=None):
    """By default, floats may differ by some roundings of the largest of them."""
    jitted = jax.jit(function)
    found = natively(function, arguments, layout)
    for lane in {0, layout.lanes // 2, layout.lanes - 1}:
        expected = jax.tree.leaves(jitted(*(x[lane % len(x)] for x in arguments)))
        for ours, theirs in zip(found, map(np.asarray, expected), strict=True):
            if theirs.dtype.kind != "f":
                np.testing.assert_array_equal(ours[lane], theirs, strict=True)
                continue
            digits = 300 * np.finfo(theirs.dtype).eps
            size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            tolerances = rtol or digits, digits * size if atol is None else atol
            np.testing.assert_allclose(ours[lane], theirs, *tolerances)
