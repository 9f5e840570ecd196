"""A jaxpr as machine code, on memory that its caller lays out."""

import ctypes
import threading
from collections.abc import Sequence

import numpy as np
from jax.extend.core import ClosedJaxpr

from gtd_jax.checks.machine import aligned_zeros
from gtd_jax.engine.native import machine
from gtd_jax.engine.native.arrays import TOP, Array, copy
from gtd_jax.engine.native.emitting import emit
from gtd_jax.engine.native.instructions import Writer
from gtd_jax.engine.native.reading import Reader, type_of
from gtd_jax.engine.native.scheduling import schedule
from gtd_jax.engine.native.storing import Target, store
from gtd_jax.engine.native.terms import Buffer

_WRITING = threading.Lock()  # all compilations share one table of terms
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class Kernel:
    """Threads may call it at once, and it releases the GIL."""

    def __init__(
        self,
        closed: ClosedJaxpr,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        pointers: int,
        target: Target,
    ) -> None:
        """Every buffer has an address. An output that is also an input is updated in place.

        Raises:
            Unsupported: For a primitive, a parameter, a dtype or a machine that is not known.
        """
        with _WRITING:
            writer = _written(closed, inputs, outputs, pointers, target)
        self._tables, self._scratch_bytes = writer.tables, writer.scratch_bytes
        self._entry = _ENTRY(machine.compiled(writer.text(), pointers, target.brief, self))

    def __call__(self, table: np.ndarray) -> None:
        """Run once for each row of a table of addresses, [rows, pointers]."""
        table, scratch = np.ascontiguousarray(table, np.int64), aligned_zeros(self._scratch_bytes)
        self._entry(table.ctypes.data, len(table), scratch.ctypes.data)


def _written(
    closed: ClosedJaxpr,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    pointers: int,
    target: Target,
) -> Writer:
    arguments = [
        Array(*type_of(aval), buffer=buffer, batched=buffer.shape[0] > 1)
        for aval, buffer in zip(closed.in_avals, inputs, strict=True)
    ]
    results, ends, fresh = [], {}, []
    for array, buffer in zip(Reader(target.lanes).read(closed, arguments), outputs, strict=True):
        assert buffer.shape[0] > 1 or not array.batched
        results.append(result := copy(array, batched=buffer.shape[0] > 1, buffer=buffer))
        if buffer not in inputs:
            fresh.append(buffer)
        elif buffer.size:
            result.buffer = ends[buffer] = Buffer(buffer.shape, buffer.dtype, buffer.strides)
    writer = Writer(pointers)
    emit(writer, schedule(store(results, target), TOP, target, ends, fresh), target)
    return writer
