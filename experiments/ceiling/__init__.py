"""Three workloads in hand-written C, which show what the CPU can do. They need GCC.

The C does only the arithmetic of learning, on data of the workload's shapes that was drawn ahead.
It checks nothing for divergence, and scales nothing. Its numbers are never used.
"""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from experiments.workloads import Workload

RANDOM = np.random.default_rng(0)


def _compiled(name: str, *options: str) -> ctypes.CDLL:
    narrow = "--xla_cpu_max_isa=AVX2" in os.environ.get("XLA_FLAGS", "")
    vectors = "-mno-avx512f" if narrow else "-mprefer-vector-width=512"
    source = Path(__file__).with_name(f"{name}.c")
    with tempfile.TemporaryDirectory() as folder:
        command = ["gcc", "-O3", "-march=native", vectors, "-fPIC", *options, "-c", str(source)]
        subprocess.run([*command, "-o", f"{folder}/code.o"], check=True)
        # Linked apart, or -ffast-math would change how the whole process treats denormals.
        subprocess.run(["gcc", "-shared", "code.o", "-lm", "-o", "code.so"], check=True, cwd=folder)
        return ctypes.CDLL(f"{folder}/code.so")


def _on_all_cores(function: Any, calls: Sequence[Sequence[Any]]) -> Callable[[], object]:
    def call(arguments: Sequence[Any]) -> None:
        function(*(x.ctypes if isinstance(x, np.ndarray) else x for x in arguments))

    def everything() -> object:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(call, calls))

    return everything


def _normal(*shape: int) -> np.ndarray:
    return np.float32(RANDOM.normal(size=shape) / np.sqrt(shape[-1]))


def reference(work: Workload) -> Callable[[], object]:
    alphas, etas = np.meshgrid(work.hyper["alpha"], work.hyper["eta"])
    rates = [np.float32(np.pad(x.ravel(), (0, -x.size % 16))) for x in (alphas, alphas * etas)]
    calls = [
        (
            *(1, work.seeds, work.steps, len(rates[0])),
            *(_normal(10, 10) / 2, _normal(10, 10) / 4, _normal(10), _normal(10, 10), _normal(10)),
            RANDOM.integers(10, size=(work.seeds, work.steps), dtype=np.int32),
            *(*rates, np.empty((work.seeds, len(rates[0])), np.float32)),
        )
        for _ in work.problems
    ]
    return _on_all_cores(_compiled("reference", "-fno-math-errno").sweep, calls)


def wide(work: Workload) -> Callable[[], object]:
    size, alphas = work.problems[0].initial_weights.size, np.float32(work.hyper["alpha"])
    calls = [
        (
            *(work.steps, len(alphas), _normal(30, size), _normal(30)),
            RANDOM.integers(30, size=work.steps + 1, dtype=np.int32),
            *(alphas, np.empty((len(alphas), size), np.float32)),
        )
        for _ in range(work.seeds)
    ]
    return _on_all_cores(_compiled("wide", "-fopenmp-simd", f"-DN={size}").sweep, calls)


def network(work: Workload, units: int = 32) -> Callable[[], object]:
    noise, size = RANDOM.random((work.steps, 6), np.float32), units * units + 8 * units + 2
    calls = [
        (work.steps, ctypes.c_float(alpha), *np.float32(RANDOM.normal(size=(2, size)) / 10), noise)
        for alpha in np.tile(work.hyper["alpha"], work.seeds)
    ]
    return _on_all_cores(_compiled("network", "-ffast-math", f"-DH={units}").run, calls)
