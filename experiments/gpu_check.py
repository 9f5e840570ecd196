"""Checks native code on a GPU, and times it beside plain JAX and the host's cores."""

import _thread
import functools
import importlib.util
import itertools
import multiprocessing
import operator
import os
import signal
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

import gtd_jax as gtd
from experiments import benchmark, everyday, workloads
from experiments.plain import plain
from experiments.report import Report
from experiments.workloads import WORKLOADS, alphas, engine

TOLERANCE = {False: 1e-3, True: 1e-8}  # in float32 and float64
NETWORK = gtd.networks.mlp([32, 32])
QRC = "QRC(λ) on our own CartPole, 32-32 networks"
WIDE_DQN = "DQN with 256-256 units and batches of 256"
# Changes to the benchmark's workloads, with which a GPU has work for some tenths of a second.
LONG: dict[str, Any] = {"steps": 20_000}
REPLAY = {"name": "Replay QRC on our own CartPole", "algorithm": gtd.deep.replay_qrc(NETWORK)}
TIMED: list[tuple[str, dict[str, Any]]] = [
    ("Reference: GQ, 63 walks × 45 settings, error", LONG),
    ("TDC(λ) on Collision, 3,420 settings, error", LONG),
    ("TDC, 1,000 dense features, 16 settings", LONG | {"seeds": 256}),
    ("TD, 10,368 sparse features, 16 settings", {}),
    ("LSTD, 100 features, 4 settings", LONG),
    ("A horde of 100 on a stream of 50 sensors, 2 settings", {"steps": 100_000}),
    (QRC, LONG),
    (QRC, LONG | {"seeds": 64, "hyper": alphas(16, 1e-3)}),
    ("Stream AC(λ) on our own CartPole, 32-32 networks", LONG | {"seeds": 256}),
    ("QRC(λ) on our own CartPole, 16 RTUs and 32 units", {"steps": 10_000, "seeds": 256}),
    (QRC, REPLAY | {"steps": 10_000, "seeds": 32}),
    ("QRC(λ) on MinAtar Breakout", {"steps": 2000, "seeds": 128}),
    ("QRC(λ) on MinAtar Breakout", {"steps": 2000, "seeds": 4}),
]


def cases() -> Iterator[tuple[str, gtd.Algorithm, Any, dict[str, Any], bool]]:
    """Agents, and networks with their kinks, turn on last digits, and so are held in float64."""
    walk, sizes = gtd.problems.random_walk(), {"alpha": [0.01, 0.03]}
    code = gtd.features.per_action(gtd.features.tile_coding([0], [4], tiles=6, tilings=4), 2)
    chances = np.random.default_rng(0).dirichlet(np.ones(5), (5, 2))
    uniform, features = np.full((5, 2), 0.5), gtd.features.table(code, np.arange(5))
    tiled = gtd.problems.from_arrays(
        chances, chances, 0.9, uniform, uniform, features, 0, time_limit=20
    )
    yield "Linear", gtd.tdc, gtd.problems.collision(), alphas(16, 0.03) | {"lam": 0.5}, False
    yield "Linear, 1,000 features", gtd.tdrc, gtd.problems.random_mdp(features=1000), sizes, False
    yield "An agent", gtd.agent(gtd.tdrc, gtd.policies.softmax), tiled, sizes, True
    yield "A horde", gtd.tdc, gtd.problems.rooms(), sizes, False
    yield "LSTD", gtd.lstd, gtd.problems.boyan_chain(), {"ridge": [1e-3, 1]}, False
    yield "Hedged TD", gtd.hedged_td, gtd.problems.random_mdp(), sizes, True
    yield "Sparse", gtd.gq_plus, tiled, sizes, False
    yield "A stream", gtd.td, workloads.stream("", 1000).problems[0], alphas(2, 1e-3), False
    critic = gtd.actor_critic(gtd.damped_td, gtd.networks.linear(), off_policy=True)
    yield "An actor-critic", critic, gtd.problems.random_mdp(), sizes | {"actor_alpha": 0.01}, True
    yield "An agent with a network", gtd.deep.qrc(NETWORK), walk, {"alpha": [1e-4, 1e-3]}, True
    yield "An agent with replay", gtd.deep.replay_qrc(NETWORK), walk, {"alpha": 1e-4}, True
    recurrent = gtd.deep.qrc(gtd.networks.rtu(16, [32]))
    yield "A recurrent agent", recurrent, gtd.problems.t_maze(), {"alpha": 1e-3}, True
    rollouts = {"rollout": 16, "epochs": 2, "minibatches": 2}
    yield "An agent with rollouts", gtd.deep.ppo(NETWORK, envs=4), walk, rollouts, True


def gap(found: xr.Dataset, expected: xr.Dataset) -> float:
    """The largest difference in any variable, as a share of that variable's largest size."""
    pairs = [(found[k].astype(float), expected[k].astype(float)) for k in expected.data_vars]
    return float(np.max([abs(a - b).values.max() / (abs(b).values.max() or 1) for a, b in pairs]))


def agreement(quick: bool) -> Iterator[tuple[str, float, float]]:
    options: Any = {"seeds": 4, "steps": 5 if quick else 300, "weights": True, "progress": False}
    for name, algorithm, problem, hyper, double in list(cases())[: 3 if quick else None]:
        sweep = functools.partial(gtd.sweep, algorithm, problem, hyper, **options)
        with jax.enable_x64(double):
            first, second = sweep(backend="gpu"), sweep(backend="gpu")
            found = gap(first, sweep(backend="cpu"))
        print(name, f"{found:.1e}", sep=" | ", flush=True)
        yield f"{name}, against the CPU", found, TOLERANCE[double]
        yield f"{name}, repeated", gap(second, first), 0


def resumed(algorithm: gtd.Algorithm, steps: int) -> float:
    """The gap between a run that Ctrl-C interrupted and one that it did not."""
    options: Any = {"seeds": 1, "steps": steps, "weights": True, "progress": False}
    sweep = functools.partial(
        gtd.sweep, algorithm, gtd.problems.random_walk(), {"alpha": 1e-4}, backend="gpu", **options
    )

    def interrupt_once_saved(folder: str) -> None:
        while not over.wait(0.01):
            if any(b"carry" in piece.read_bytes() for piece in Path(folder).glob("*.piece")):
                return _thread.interrupt_main()

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    over = threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        watcher = threading.Thread(target=interrupt_once_saved, args=[folder])
        watcher.start()
        try:
            sweep(checkpoint=folder)
            over.set()
            watcher.join()
        except KeyboardInterrupt:
            if watcher.is_alive():  # it was the user
                over.set()
                raise
            return gap(sweep(checkpoint=folder), sweep())
    return resumed(algorithm, 4 * steps)  # it ended before anything was saved


class Comparison(NamedTuple):
    """Some work, and the calls that do it on the GPU, on the host's cores and in plain JAX."""

    name: str
    runs: int
    steps: int
    native: Callable[[], object]
    cores: Callable[[], object]
    plain: Callable[[], object]

    @property
    def rivals(self) -> list[Callable[[], object]]:
        """Plain JAX is timed only if it runs on the GPU too."""
        return [self.cores, self.plain] if jax.default_backend() == "gpu" else [self.cores]


def against_plain(name: str, changes: dict[str, Any]) -> Comparison:
    work = WORKLOADS[name]()._replace(**changes)
    calls = engine(work, "gpu"), engine(work, "cpu"), plain(work)
    return Comparison(work.name, work.updates // work.steps, work.steps, *calls)


def against_plain_ppo() -> Comparison:
    rivals = importlib.import_module("experiments.plain_ppo").rivals
    in_jax, sweep = rivals(alphas=[3e-4, 1e-3], seeds=64, rollouts=8)
    calls = functools.partial(sweep, "gpu"), functools.partial(sweep, "cpu"), in_jax
    return Comparison("PPO on CartPole, 64-64 networks", 128, 8 * 2048, *calls)


def against_xla(name: str, make: Callable[[int], everyday.Sweep], seeds: int) -> Comparison:
    calls = (functools.partial(make(seeds), steps=200, backend=to) for to in ("gpu", "cpu", "xla"))
    return Comparison(f"{name} †", seeds, 200, *calls)


COMPARISONS: list[Callable[[], Comparison]] = [
    functools.partial(against_plain, name, changes) for name, changes in TIMED if name in WORKLOADS
]
if importlib.util.find_spec("gymnax"):
    COMPARISONS += [
        against_plain_ppo,
        functools.partial(against_xla, "DQN on MinAtar Breakout", everyday.minatar_dqn, 64),
    ]
COMPARISONS += [
    functools.partial(against_xla, WIDE_DQN, everyday.wide_dqn, seeds) for seeds in (64, 1)
]


@functools.cache
def compiled(number: int, quick: bool) -> Comparison:
    comparison = (
        against_plain(TIMED[0][0], {"steps": 5, "seeds": 1}) if quick else COMPARISONS[number]()
    )
    with ThreadPoolExecutor() as pool:
        list(pool.map(operator.call, [comparison.native, *comparison.rivals]))
    return comparison


def prepare(number: int, quick: bool) -> None:
    """A worker keeps the comparison, since its calls cannot be sent to another process."""
    compiled(number, quick)


def speeds(number: int, quick: bool) -> list[str]:
    comparison = compiled(number, quick)
    (native,) = benchmark.median_seconds([comparison.native], 3)
    row = [comparison.name, f"{comparison.runs:,} × {comparison.steps:,}", f"{native:.3f} s"]
    for rival in comparison.rivals:
        seconds = timeit.timeit(rival, number=1)
        row.append(f"{seconds:.3f} s ({seconds / native:.1f}×)")
    print(*row, sep=" | ", flush=True)
    return row + ["JAX has no GPU"] * (2 - len(comparison.rivals))


def workers(quick: bool) -> list[Executor]:
    """One for each comparison. XLA takes minutes over a network, so they compile side by side."""
    if quick:
        return [ThreadPoolExecutor(1)]
    spawn = multiprocessing.get_context("spawn")
    pools = [
        ProcessPoolExecutor(1, spawn) for _ in range(min(len(COMPARISONS), os.cpu_count() or 1))
    ]
    return list(itertools.islice(itertools.cycle(pools), len(COMPARISONS)))


def main(argv: Sequence[str] | None = None) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share the GPU
    first = engine(WORKLOADS[QRC]()._replace(steps=1, seeds=1), "gpu")
    started = time.perf_counter()
    try:  # before anything else has been compiled
        first()
    except ValueError as error:
        sys.exit(str(error))
    first_call = time.perf_counter() - started

    report = Report("gpu_check", "Native code on a GPU", argv)
    assigned = list(enumerate(workers(report.quick)))
    compiling = [worker.submit(prepare, number, report.quick) for number, worker in assigned]
    algorithm = gtd.td if report.quick else gtd.deep.dqn(NETWORK)
    checks = [*agreement(report.quick), ("Resumed after Ctrl-C", resumed(algorithm, 200_000), 0)]
    failed = [name for name, found, allowed in checks if not found <= allowed]
    report.heading("Agreement")
    report.text("A gap is the largest difference, as a share of its variable's largest size.")
    rows = [[k, f"{a:.1e}", f"{b:.0e}", "**no**" if k in failed else "yes"] for k, a, b in checks]
    report.table(["Sweep", "Gap", "Allowed", "Agrees"], rows)
    report.write()

    report.heading("Speed")
    report.text(
        f"""On {benchmark.hardware()}, with jax {jax.__version__}. Times are those of whole calls,
        once they were compiled. That of native code is the median of three. In brackets is how many
        times as long a rival takes. "Plain" is one jitted scan under vmaps on the same GPU, and
        with † it is the same sweep with `backend="xla"`. The first call of QRC(λ) in a process
        took {first_call:.1f} s."""
    )
    for future in compiling:
        future.result()
    rows = [worker.submit(speeds, number, report.quick).result() for number, worker in assigned]
    report.table(["Workload", "Runs × steps", "Native", "The host's cores", "Plain"], rows)
    report.write()
    if failed:
        sys.exit(f"The GPU failed on: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
