"""The CPU of this machine: which target it is, and code that runs on it."""

import ctypes
import functools
import os
import re
import sys

import llvmlite.binding as llvm
import numpy as np

from gtd_jax.checks.machine import aligned_zeros
from gtd_jax.engine.compiler import lowering
from gtd_jax.engine.compiler.kernel import Code
from gtd_jax.engine.compiler.target import Target
from gtd_jax.engine.compiler.targets import arm, x86
from gtd_jax.engine.compiler.terms import Unsupported

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_AVX_512 = "avx512", "avx10", "evex", "amx"
_FORBIDDEN = {"SSE4_2": ("avx2",), "AVX": ("avx2",), "AVX2": _AVX_512}


@functools.cache
def target() -> Target:
    """Raises `Unsupported` if this machine is none of the targets."""
    triple = llvm.get_process_triple()
    if sys.platform in ("linux", "darwin"):
        if triple.startswith(("aarch64-", "arm64-")):
            return arm.target(triple)
        if triple.startswith("x86_64-"):
            return x86.target(triple, llvm.get_host_cpu_name(), _allowed_features())
    raise Unsupported("any machine but an x86-64 or AArch64 one with Linux or macOS")


def _allowed_features() -> dict[str, bool]:
    """The CPU's, less those that XLA has been told not to use."""
    limit = re.search(r"--xla_cpu_max_isa=(\w+)", os.environ.get("XLA_FLAGS", ""))
    forbidden = _FORBIDDEN.get(limit[1].upper(), ()) if limit else ()
    features = llvm.get_host_cpu_features()
    return {name: present and not name.startswith(forbidden) for name, present in features.items()}


class HostFunction:
    """Code from the emitter `vectors`. Threads may call it at once, and it releases the GIL."""

    def __init__(self, code: Code) -> None:
        self._constants = code.constants
        self._scratch_bytes = code.scratch_bytes
        self._entry = _ENTRY(lowering.loaded(code, owner=self))

    def __call__(self, table: np.ndarray) -> None:
        """Runs it once for each row of a table of addresses, [rows, pointers]."""
        table = np.ascontiguousarray(table, np.int64)
        scratch = aligned_zeros(self._scratch_bytes)
        self._entry(table.ctypes.data, len(table), scratch.ctypes.data, self._constants.ctypes.data)
