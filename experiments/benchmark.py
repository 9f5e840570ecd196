"""`gtd.sweep` against plain vmap + scan, timed in turns in one process."""

import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gtd_jax as gtd
from experiments.report import Report

THESIS_GRID = {"alpha": [0.001, 0.01, 0.1, 0.25, 0.5, 0.9, 1, 1.5, 2], "eta": [0.25, 0.5, 1, 2, 4]}


class Workload(NamedTuple):
    name: str
    algorithm: gtd.Algorithm
    problems: list[Any]
    hyper: dict[str, Any]
    seeds: int
    steps: int
    metric: str | None = "rmspbe"  # None: the final weights only
    x64: bool = False

    @property
    def updates(self) -> int:
        settings = np.prod([len(values) for values in self.hyper.values()])
        return int(len(self.problems) * settings * self.seeds * self.steps)


def plain(work: Workload) -> Callable[[], Any]:
    """What a JAX user would write: one scan, under a vmap each for settings, seeds and problems."""
    algorithm = gtd.horde(work.algorithm) if work.problems[0].predictions else work.algorithm

    def run(problem: Any, key: jax.Array, hyper: dict[str, Any]) -> Any:
        params = algorithm.params(**hyper)

        def step(carry: Any, key: jax.Array) -> tuple[Any, None]:
            position, state, total = carry
            position, transition, _ = problem.step(key, position)
            state = algorithm.update(params, state, transition)
            if work.metric:
                total += getattr(gtd.metrics, work.metric)(problem, state.theta)
            return (position, state, total), None

        start = problem.reset(key), algorithm.init(params, problem.initial_weights), jnp.zeros(())
        _, state, total = jax.lax.scan(step, start, jax.random.split(key, work.steps))[0]
        return total / work.steps if work.metric else state.theta.sum()

    grid = jax.jit(
        jax.vmap(jax.vmap(jax.vmap(run, (None, None, 0)), (None, 0, None)), (0, None, None))
    )
    problems = jax.tree.map(lambda *leaves: jnp.stack(leaves), *work.problems)
    keys = jax.random.split(jax.random.key(0), work.seeds)
    meshes = np.meshgrid(*work.hyper.values(), indexing="ij")
    hyper = {
        name: jnp.asarray(mesh.ravel(), float)
        for name, mesh in zip(work.hyper, meshes, strict=True)
    }
    return lambda: np.asarray(grid(problems, keys, hyper))


def engine(work: Workload) -> Callable[[], Any]:
    """The same work through the public call, with its checks, sampling and labels."""
    problems = dict(enumerate(work.problems))
    options: Any = {"metrics": work.metric or "value", "curve_points": 0, "progress": False}
    options["errors_at"] = "updates" if work.metric else "curve_points"
    return lambda: gtd.sweep(
        work.algorithm, problems, work.hyper, seeds=work.seeds, steps=work.steps, **options
    )


class Params(NamedTuple):
    alpha: float
    eta: float


class State(NamedTuple):
    theta: jax.Array
    w: jax.Array


def _own_update(params: Params, state: State, t: gtd.Transition) -> State:
    """A rule that the library lacks: GQ with a clipped TD error and leaky secondary weights."""
    delta = t.reward + t.discount * jnp.dot(state.theta, t.next_phi) - jnp.dot(state.theta, t.phi)
    delta, guess = jnp.clip(delta, -1, 1), jnp.sum(t.phi * state.w)
    theta = state.theta + params.alpha * t.rho * (delta * t.phi - t.discount * guess * t.next_phi)
    return State(theta, 0.99 * state.w + params.alpha * params.eta * (delta - guess) * t.phi)


OWN = gtd.Algorithm("own", Params, lambda params, theta: State(theta, 0 * theta), _own_update)


class Drift:
    """A point that wanders through the unit square."""

    num_actions = 2

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return jnp.full(2, 0.5), jnp.full(2, 0.5)

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        state = (state + jnp.array([0.618, 0.414]) * (action + 0.5)) % 1
        return state, state, state[0], False, False


def reference(seeds: int = 50) -> Workload:
    walks = [
        gtd.problems.random_walk_with_actions("inverted", behaviour / 10, target / 10)
        for behaviour in range(2, 9)
        for target in range(1, 10)
    ]
    return Workload("Reference: GQ, 63 walks × 45 settings", gtd.gq, walks, THESIS_GRID, seeds, 500)


def workloads(quick: bool) -> Iterator[Workload]:
    base = reference(1 if quick else 50)
    yield base
    yield base._replace(name="The same with a user's own update", algorithm=OWN)
    if quick:
        return
    yield base._replace(name="The same in float64", x64=True)
    traced = {"alpha": 2.0 ** np.arange(-18, 1), "lam": np.linspace(0, 1, 12)}
    collision, rooms = [gtd.problems.collision(0)], [gtd.problems.rooms()]
    with_eta = traced | {"eta": 2.0 ** np.arange(-6, 9)}
    yield Workload(
        "TDC(λ) on Collision, 3,420 settings", gtd.tdc, collision, with_eta, 50, 1000, "rmsve"
    )
    yield Workload("TDRC(λ) on Rooms, 228 settings", gtd.tdrc, rooms, traced, 20, 2000, "rmsve")

    def alphas(count: int) -> dict[str, Any]:
        return {"alpha": np.linspace(0.01, 0.1, count)}

    walk = base.problems[:1]
    yield Workload("1 setting × 1,000 seeds", gtd.gq, walk, alphas(1), 1000, 5000)
    yield Workload("5,000 settings × 1 seed", gtd.gq, walk, alphas(5000), 1, 5000)
    yield Workload("1 setting × 1 seed", gtd.gq, walk, alphas(1), 1, 10**6)
    for n in (10, 100, 1000, 10_000):
        mdp = [gtd.problems.random_mdp(features=n)]
        yield Workload(
            f"TD, {n:,} dense features", gtd.td, mdp, alphas(16), 16, min(20_000, 2 * 10**6 // n)
        )
    for tiles in (1, 4, 11, 36):
        code = gtd.features.tile_coding([0, 0], [1, 1], tiles=tiles, tilings=8)
        drift = [gtd.problems.from_environment(Drift(), discount=0.9, features=code)]
        name = f"TD, {8 * tiles**2:,} sparse features, 8 on"
        yield Workload(name, gtd.td, drift, alphas(16), 16, 10_000, None)


def median_seconds(functions: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """After a warm-up, in turns, so that a noisy machine slows each of them alike."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, own in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def compare(work: Workload, rounds: int = 5) -> list[str]:
    with jax.enable_x64(work.x64):
        slow, fast = median_seconds([plain(work), engine(work)], rounds)
    rates = [f"{work.updates / seconds / 1e6:,.3g}" for seconds in (slow, fast)]
    row = [work.name, f"{work.seeds:,} × {work.steps:,}", *rates, f"{slow / fast:.1f}×"]
    print(*row, sep=" | ")
    return row


def first_call() -> None:
    """In a fresh process: prints the time to compile, and peak memory at 1× and 10× the steps."""
    work, _ = reference(), gtd.sweep
    start = time.perf_counter()
    engine(work)()
    cold, (warm,) = time.perf_counter() - start, median_seconds([engine(work)], 3)
    usual = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    engine(work._replace(steps=10 * work.steps))()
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
    kilobyte = 1 if sys.platform == "darwin" else 1024
    runs = [
        in_fresh_process("from experiments.benchmark import *; first_call()")[0].split()
        for _ in range(3)
    ]
    compiling, usual, longer = np.median(np.array(runs, float), axis=0)
    readme = (Path(__file__).parent.parent / "README.md").read_text(encoding="utf-8")
    code = "import os, tempfile\nfolder = tempfile.TemporaryDirectory()\nos.chdir(folder.name)\n"
    code += readme.split("```python\n")[1].split("```")[0]
    quick_start = statistics.median(in_fresh_process(code, MPLBACKEND="Agg")[1] for _ in range(3))
    report.heading("From a cold start")
    report.text("Medians of three fresh processes.")
    report.table(
        ["What", "Measured"],
        [
            ["Compiling the reference workload (first call less a warm one)", f"{compiling:.1f} s"],
            ["Peak memory of that process", f"{usual * kilobyte / 1e9:.2f} GB"],
            ["Peak memory after ten times the steps", f"{longer * kilobyte / 1e9:.2f} GB"],
            ["The README's quick start, from starting Python to its exit", f"{quick_start:.1f} s"],
        ],
    )


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("benchmark", "Speed against plain vmap + scan", argv)
    report.text(
        f"""On {hardware()}, with jax {jax.__version__}. Rates are millions of updates a second:
        medians of five warm runs, taken in turns. The baseline is one jitted scan under three
        vmaps. The engine's time is that of the whole `gtd.sweep` call, with `curve_points=0`.
        The error is taken after every update, except with sparse features."""
    )
    if not report.quick:  # before this process grows, since a child inherits its peak memory
        cold_starts(report)
    rows = [compare(work, 1 if report.quick else 5) for work in workloads(report.quick)]
    if not report.quick and "with AVX-512" in hardware():
        code = "from experiments.benchmark import *; compare(reference())"
        output, _ = in_fresh_process(code, XLA_FLAGS="--xla_cpu_max_isa=AVX2")
        rows.insert(3, ["The same with AVX-512 off", *output.strip().split(" | ")[1:]])
    report.heading("Warm")
    report.table(["Workload", "Seeds × steps", "Plain", "Engine", "Ratio"], rows)
    report.write()


if __name__ == "__main__":
    main()
