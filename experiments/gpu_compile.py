"""Compiles the benchmark for an H100 on a machine without one, and reports what ptxas counts.

It has to reach into the engine, since a sweep cannot run on a device that is only described.
"""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import llvmlite
from cuda.pathfinder import find_nvidia_binary_utility

from experiments.report import Report
from experiments.workloads import WORKLOADS, Workload, engine
from gtd_jax.engine.backends import choice
from gtd_jax.engine.backends.cuda import draws_ahead
from gtd_jax.engine.backends.cuda_kernels import write
from gtd_jax.engine.compiler.kernel import Code
from gtd_jax.engine.compiler.targets import cuda

H100 = cuda.target(90, shared_bytes=227 * 1024, resident_threads=132 * 2048)
HEADER = "Workload", "Team", "Instructions", "Registers", "Spills", "Shared", "Scratch", "Barriers"


def steps_of(work: Workload) -> Code:
    """Lets `gtd.sweep` go as far as its plan, and gives the kernel of its steps."""
    found = []

    def intercept(*arguments: Any) -> None:
        batch, program, varies = arguments[3:6]
        ahead = draws_ahead(batch, program, varies)
        found.append(write(program, varies, H100, ahead).codes["advance"])
        raise InterruptedError

    with mock.patch.object(choice, "plan", intercept), contextlib.suppress(InterruptedError):
        engine(work)()
    return found[0]


def ptxas(*arguments: str | Path) -> str:
    command = [find_nvidia_binary_utility("ptxas") or "ptxas", *map(str, arguments)]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def counts(code: Code) -> list[int]:
    """The columns of `HEADER` after the first."""
    ptx = cuda.ptx(code)
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "steps.ptx")).write_text(ptx)
        said = ptxas("--verbose", "-arch=sm_90", "-o", source.with_suffix(".cubin"), source)
    registers, spills = (
        max(map(int, re.findall(rf"(\d+) {what}", said)))
        for what in ("registers", "bytes spill stores")
    )
    memory = code.shared_bytes, code.scratch_bytes
    return [code.layout.threads, ptx.count(";"), registers, spills, *memory, ptx.count("\tbar.")]


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("gpu_compile", "What the benchmark compiles to on an H100", argv)
    rows = []
    for make in list(WORKLOADS.values())[: 1 if report.quick else None]:
        with jax.enable_x64((work := make()).x64):
            rows.append([work.name, *(f"{count:,}" for count in counts(steps_of(work)))])
        print(*rows[-1], sep=" | ", flush=True)
    version = re.findall(r"release ([\d.]+)", ptxas("--version"))[0]
    report.text(
        f"""**These are counts from the compilers. Nothing was run, and no time was measured.** The
        steps of each workload of the [benchmark](../benchmark/report.md) were traced by jax
        {jax.__version__}, and compiled for an H100 by llvmlite {llvmlite.__version__} and ptxas
        {version}.

        "Team" is the number of threads that take one run. "Instructions" and "Barriers" are those
        in the kernel's PTX, where a loop counts once. "Registers" are a thread's, and "Spills" are
        the bytes that it stores for lack of more. "Shared" and "Scratch" are the bytes in which a
        run works, in shared and in global memory."""
    )
    report.table(HEADER, rows)
    report.write()


if __name__ == "__main__":
    main()
