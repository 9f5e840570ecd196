"""Runs any function of arrays natively, in lanes, and holds it against XLA."""

import jax
import numpy as np

from gtd_jax.engine.native.kernel import Kernel
from gtd_jax.engine.native.storing import Target
from gtd_jax.engine.native.terms import Address, Buffer, row_major

ALONE, SIDE_BY_SIDE, IN_REGISTERS = Target(8), Target(8, 3), Target(8, 16, True)
TARGETS = [
    ALONE,
    SIDE_BY_SIDE,
    IN_REGISTERS,
    Target(16, 16, True),
    Target(16),
    Target(4, brief=True),
]
GUARD = 64  # bytes on either side of every array, which no kernel may touch


def guarded(array):
    memory = np.full(array.nbytes + 2 * GUARD, 0xA5, np.uint8)
    inner = memory[GUARD : GUARD + array.nbytes].view(array.dtype).reshape(array.shape)
    inner[...] = array
    return inner, memory


def natively(function, arguments, target=ALONE):
    """Each argument and result has a leading axis of lanes, of length 1 where they share it."""
    closed = jax.make_jaxpr(function)(*(x[0] for x in arguments))
    results = [np.zeros((target.lanes, *aval.shape), aval.dtype) for aval in closed.out_avals]
    arrays, memories = zip(*map(guarded, [*arguments, *results]), strict=True)
    buffers = [
        Buffer(x.shape, x.dtype, row_major(x.shape), Address(n)) for n, x in enumerate(arrays)
    ]
    kernel = Kernel(
        closed, buffers[: len(arguments)], buffers[len(arguments) :], len(arrays), target
    )
    kernel(np.array([[memory.ctypes.data + GUARD for memory in memories]]))
    assert all((m[:GUARD] == 0xA5).all() and (m[-GUARD:] == 0xA5).all() for m in memories)
    for given, after in zip(arguments, arrays, strict=False):
        np.testing.assert_array_equal(after, given)
    return arrays[len(arguments) :]


def check(function, arguments, target=ALONE, rtol=None, atol=None):
    """By default, floats may differ by some roundings of the largest of them."""
    jitted = jax.jit(function)
    found = natively(function, arguments, target)
    for lane in {0, target.lanes // 2, target.lanes - 1}:
        expected = jax.tree.leaves(jitted(*(x[lane % len(x)] for x in arguments)))
        for ours, theirs in zip(found, map(np.asarray, expected), strict=True):
            if theirs.dtype.kind != "f":
                np.testing.assert_array_equal(ours[lane], theirs, strict=True)
                continue
            digits = 300 * np.finfo(theirs.dtype).eps
            size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            tolerances = rtol or digits, digits * size if atol is None else atol
            np.testing.assert_allclose(ours[lane], theirs, *tolerances)
