"""`gtd.sweep` against plain vmap + scan and against C, timed in turns in one process."""

import functools
import importlib.util
import os
import platform
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import xarray as xr

import gtd_jax as gtd
from experiments import ceiling, own_loop
from experiments.everyday import SWEEPS, Sweep
from experiments.plain import plain
from experiments.report import Report
from experiments.workloads import COLD, WORKLOADS, Workload, engine

HEADER = ["Workload", "Seeds × steps", "Plain", "Engine", "Ratio"]
IN_C = {
    "Reference: GQ, 63 walks × 45 settings, error": ceiling.reference,
    "TDC, 1,000 dense features, 16 settings": ceiling.wide,
    "QRC(λ) on our own CartPole, 32-32 networks": ceiling.network,
}


def median_seconds(functions: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """After a warm-up, in turns, so that a noisy machine slows each of them alike."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, durations in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            durations.append(time.perf_counter() - start)
    return [statistics.median(durations[1:]) for durations in times]


def compare(work: Workload, rounds: int = 3) -> list[str]:
    with jax.enable_x64(work.x64):
        slow, fast = median_seconds([plain(work), engine(work)], rounds)
    rates = [f"{work.updates / seconds / 1e6:,.3g}" for seconds in (slow, fast)]
    row = [work.name, f"{work.seeds:,} × {work.steps:,}", *rates, f"{slow / fast:.1f}×"]
    print(*row, sep=" | ", flush=True)
    return row


def against_c() -> list[list[str]]:
    rows = []
    for name, in_c in IN_C.items():
        work = WORKLOADS[name]()
        slow, fast, best = seconds = median_seconds([plain(work), engine(work), in_c(work)], 5)
        rates = [f"{work.updates / duration / 1e6:,.3g}" for duration in seconds]
        rows.append([name, *rates, f"{slow / fast:.1f}×", f"{best / fast:.0%}"])
        print(*rows[-1], sep=" | ", flush=True)
    return rows


def on_both_back_ends(name: str, sweep: Sweep, rounds: int = 2) -> list[str]:
    slow, fast = median_seconds([functools.partial(sweep, backend="xla"), sweep], rounds)
    row = [name, f"{slow:.2f} s", f"{fast:.2f} s", f"{slow / fast:.1f}×"]
    print(*row, sep=" | ", flush=True)
    return row


def in_a_python_loop(name: str) -> list[str]:
    seconds, row = median_seconds(own_loop.loops(name), 5), [name]
    for real, empty in zip(seconds[::2], seconds[1::2], strict=True):
        row += [f"{real / own_loop.STEPS * 1e6:.0f} µs", f"{real / empty:.1f}×"]
    print(*row, sep=" | ", flush=True)
    return row


def comparisons(report: Report) -> None:
    header = ["Workload", "Plain", "Engine", "C", "Ratio to plain", "Share of C's speed"]
    report.heading("Against C")
    report.text(
        """Medians of five. The C is written by hand for one workload each, and compiled by GCC for
        this CPU. It does only the arithmetic of learning, on data that was drawn ahead."""
    )
    report.table(header, against_c())
    if "with AVX-512" in hardware():
        code = "from experiments.benchmark import *; against_c()"
        output, _ = in_fresh_process(code, XLA_FLAGS="--xla_cpu_max_isa=AVX2")
        report.text("With AVX-512 off:")
        report.table(header, [line.split(" | ") for line in output.splitlines()])
    report.heading("Everyday sweeps on both back ends")
    report.text(
        """Whole `gtd.sweep` calls with their default metrics and curves, as the mean of two warm
        runs."""
    )
    rows = [on_both_back_ends(name, make()) for name, make in SWEEPS.items()]
    report.table(["Sweep", "XLA", "Native", "Ratio"], rows)
    if importlib.util.find_spec("gymnax"):
        report.heading("PPO")
        report.text(
            """Two step sizes and four seeds on CartPole, for 131,072 steps each, as the median of
            three. The plain program collects whole rollouts in a scan, as PureJaxRL does."""
        )
        slow, fast = median_seconds(importlib.import_module("experiments.plain_ppo").rivals(), 3)
        row = [f"{slow:.2f} s", f"{fast:.2f} s", f"{slow / fast:.1f}×"]
        print("PPO", *row, sep=" | ", flush=True)
        report.table(["Plain vmap + scan", "Sweep", "Ratio"], [row])
    report.heading("An agent in a Python loop")
    report.text(
        """The time of a jitted `act` and a jitted `update`, as the median of five loops. With
        arguments on the device, the ratio is to two jitted calls that only take and return the
        state. A Gymnasium loop passes NumPy arrays and waits for each action, and its ratio is to
        two empty calls that do the same."""
    )
    header = ["Agent", "Arguments on the device", "Ratio", "As in a Gymnasium loop", "Ratio"]
    report.table(header, [in_a_python_loop(name) for name in own_loop.AGENTS])


def first_call(name: str) -> None:
    """In a fresh process: prints the time to compile, and peak memory at 1× and 4× the steps."""
    work, _ = WORKLOADS[name](), gtd.sweep
    xr.DataArray([0.0])  # where dask is installed, xarray imports it for its first array
    start = time.perf_counter()
    engine(work)()
    cold, (warm,) = time.perf_counter() - start, median_seconds([engine(work)], 1)
    usual = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    engine(work._replace(steps=4 * work.steps))()
    print(cold - warm, usual, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def in_fresh_process(code: str, **environment: str) -> tuple[str, float]:
    """What the code prints, and how long it takes from the start of Python."""
    start, root = time.perf_counter(), Path(__file__).parent.parent
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=root, env=os.environ | environment, text=True
    )
    return output, time.perf_counter() - start


def hardware() -> str:
    device, cpuinfo = jax.devices()[0], Path("/proc/cpuinfo")
    if device.platform != "cpu" or not cpuinfo.exists():
        return f"{device.device_kind} ({platform.machine()})"
    text = cpuinfo.read_text()
    model = text.partition("model name")[2].partition("\n")[0].strip(":\t ")
    return (
        f"{os.cpu_count()} cores of {model}, {'with' if 'avx512f' in text else 'without'} AVX-512"
    )


def cold_starts(report: Report) -> None:
    gigabytes = 1e-9 if sys.platform == "darwin" else 1024e-9
    rows = []
    for name in filter(WORKLOADS.__contains__, COLD):
        output = in_fresh_process(f"from experiments.benchmark import *; first_call({name!r})")[0]
        compiling, *peaks = map(float, output.split())
        rows.append([name, f"{compiling:.1f} s", *(f"{peak * gigabytes:.2f} GB" for peak in peaks)])
    readme = (Path(__file__).parent.parent / "README.md").read_text(encoding="utf-8")
    code = "import os, tempfile\nfolder = tempfile.TemporaryDirectory()\nos.chdir(folder.name)\n"
    code += next(
        block for block in re.findall("```python\n(.*?)```", readme, re.S) if "sweep" in block
    )
    quick_start = statistics.median(in_fresh_process(code, MPLBACKEND="Agg")[1] for _ in range(3))
    report.heading("From a cold start")
    report.text(
        "Each in a fresh process. Compiling is the first call less a warm one, after all imports."
    )
    report.table(["Workload", "Compiling", "Peak memory", "After four times the steps"], rows)
    report.text(
        f"""The README's first sweep and its figure take {quick_start:.1f} s from starting Python to
        its exit, as the median of three."""
    )
    with tempfile.TemporaryDirectory() as folder:
        code = f"from experiments.workloads import ranking; ranking({folder!r}, {{}})"
        first, edited = (in_fresh_process(code.format(share))[1] for share in (0.5, 0.7))
    report.text(
        f"""`gtd.rank` of one's own rule takes {first:.0f} s with its defaults, and {edited:.0f} s
        from its checkpoint once that rule was edited."""
    )


def describe(report: Report) -> None:
    report.text(
        f"""On {hardware()}, with jax {jax.__version__}. Rates are millions of updates a second:
        medians of three warm runs, taken in turns. The baseline is one jitted scan under vmaps,
        with the same update. The engine's time is that of the whole `gtd.sweep` call, with
        `curve_points=0`. Where a name says "error", that is taken after every update."""
    )


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("benchmark", "Speed against plain vmap + scan", argv)
    describe(report)
    if report.quick:
        small = [make()._replace(seeds=1, steps=20) for make in list(WORKLOADS.values())[::9]]
        rows = [compare(work, 1) for work in small]
    else:
        cold_starts(report)  # before this process grows, since a child inherits its peak memory
        rows = [compare(make()) for make in WORKLOADS.values()]
    report.heading("Warm")
    report.table(HEADER, rows)
    if not report.quick:
        comparisons(report)
    report.write()


if __name__ == "__main__":
    main()
