"""Holds a GPU's results against the CPU's, and then times it."""

import _thread
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

import gtd_jax as gtd
from experiments import benchmark
from experiments.report import Report
from experiments.workloads import WORKLOADS

LAST_START = 480  # seconds; no workload begins later, so that the check ends within ten minutes
MOST_STEPS = 2000  # a GPU takes as long over a step of one run as over one of thousands
TIMED = [  # none of them needs gymnax
    "Reference: GQ, 63 walks × 45 settings, error",
    "TDC(λ) on Collision, 3,420 settings, error",
    "5,000 settings × 1 seed, error",
    "TDC, 1,000 dense features, 16 settings",
    "TD, 10,368 sparse features, 16 settings",
    "TDRC(λ), 32-32 networks, 4 settings",
    "QRC(λ) on our own CartPole, 32-32 networks",
]
TOLERANCE = {False: 1e-3, True: 1e-8}  # in float32 and float64
NETWORK = gtd.networks.mlp([32, 32])


def cases() -> Iterator[tuple[str, gtd.Algorithm, Any, dict[str, Any], bool]]:
    """Agents, and networks with their kinks, turn on last digits, and so are held in float64."""
    walk, alphas = gtd.problems.random_walk, {"alpha": [0.01, 0.03]}
    code = gtd.features.per_action(gtd.features.tile_coding([0], [4], tiles=6, tilings=4), 2)
    chances = np.random.default_rng(0).dirichlet(np.ones(5), (5, 2))
    uniform, features = np.full((5, 2), 0.5), gtd.features.table(code, np.arange(5))
    tiled = gtd.problems.from_arrays(
        chances, chances, 0.9, uniform, uniform, features, 0, time_limit=20
    )
    yield "Linear", gtd.tdc, gtd.problems.collision(), alphas | {"lam": 0.5}, False
    yield "Linear, 1,000 features", gtd.tdrc, gtd.problems.random_mdp(features=1000), alphas, False
    yield "A horde", gtd.tdc, gtd.problems.rooms(), alphas, False
    yield "LSTD", gtd.lstd, gtd.problems.boyan_chain(), {"ridge": [1e-3, 1]}, False
    yield "Sparse", gtd.gq_plus, tiled, alphas, False
    yield "An agent", gtd.agent(gtd.tdrc, gtd.policies.softmax), tiled, alphas, True
    critic = gtd.actor_critic(gtd.damped_td, gtd.networks.linear(), off_policy=True)
    yield "An actor-critic", critic, gtd.problems.random_mdp(), alphas | {"actor_alpha": 0.01}, True
    yield "A network", gtd.deep.tdrc(NETWORK), walk(), {"alpha": [1e-4, 1e-3], "lam": 0.5}, True
    yield "An agent with replay", gtd.deep.replay_qrc(NETWORK), walk(), {"alpha": 1e-4}, True


def gap(found: xr.Dataset, expected: xr.Dataset) -> float:
    """The largest difference in any variable, as a share of that variable's largest size."""
    pairs = [(found[k].astype(float), expected[k].astype(float)) for k in expected.data_vars]
    return float(np.max([abs(a - b).values.max() / (abs(b).values.max() or 1) for a, b in pairs]))


def agreement(device: Any) -> Iterator[tuple[str, float, float]]:
    for name, algorithm, problem, hyper, double in cases():
        results = []
        for each_device in (device, jax.devices("cpu")[0]):
            with jax.default_device(each_device), jax.enable_x64(double):
                options: Any = {"seeds": 4, "steps": 300, "weights": True, "progress": False}
                results.append(gtd.sweep(algorithm, problem, hyper, **options))
        yield name, gap(*results), TOLERANCE[double]


def resumed(device: Any, steps: int) -> float:
    """The gap between a run that was interrupted and one that was not."""

    def sweep(folder: str | None) -> xr.Dataset:
        arguments = gtd.deep.dqn(NETWORK), gtd.problems.random_walk(), {"alpha": 1e-4}
        with jax.default_device(device):
            return gtd.sweep(
                *arguments, seeds=1, steps=steps, weights=True, progress=False, checkpoint=folder
            )

    def interrupt_once_saved(folder: str) -> None:
        while not over.wait(0.01):
            if any(b"carry" in piece.read_bytes() for piece in Path(folder).glob("*.piece")):
                return _thread.interrupt_main()

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with tempfile.TemporaryDirectory() as folder:
        over, watcher = (
            threading.Event(),
            threading.Thread(target=interrupt_once_saved, args=[folder]),
        )
        watcher.start()
        try:
            sweep(folder)
            over.set()
            watcher.join()
        except KeyboardInterrupt:
            if watcher.is_alive():  # it was the user
                over.set()
                raise
            return gap(sweep(folder), sweep(None))
    return resumed(device, 4 * steps)  # it ended before anything was saved


def main(argv: Sequence[str] | None = None) -> None:
    if (platforms := os.environ.get("JAX_PLATFORMS")) and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")  # the CPU is the reference
    if (device := jax.devices()[0]).platform != "gpu":
        sys.exit(f"No GPU: this Python's jax {jax.__version__} sees only {jax.devices()}.")
    check(device, argv)


def check(device: Any, argv: Sequence[str] | None) -> None:
    report = Report("gpu_check", "A GPU against the CPU, and against plain vmap + scan", argv)
    checks = [*agreement(device), ("Resuming with replay", resumed(device, 5000), TOLERANCE[False])]
    failed = [name for name, found, allowed in checks if not found <= allowed]
    report.heading("Agreement")
    report.text("A gap is the largest difference, as a share of its variable's largest size.")
    rows = [[k, f"{a:.1e}", f"{b:.0e}", "**no**" if k in failed else "yes"] for k, a, b in checks]
    report.table(["Sweep", "Gap", "Allowed", "Agrees"], rows)
    report.write()

    report.heading("Speed")
    benchmark.describe(report)
    timed, left_out = [], []
    for name in TIMED[: 1 if report.quick else None]:
        if time.monotonic() - report.started > LAST_START:
            timed.append([name, "out of time", "", "", ""])
            left_out.append(name)
            continue
        work = WORKLOADS[name]()
        timed.append(benchmark.compare(work._replace(steps=min(work.steps, MOST_STEPS))))
    report.table(benchmark.HEADER, timed)
    report.write()
    if failed:
        sys.exit(f"The GPU disagrees with the CPU on: {', '.join(failed)}")
    if left_out:
        sys.exit(f"The check ran out of time, and left out: {'; '.join(left_out)}")


if __name__ == "__main__":
    main()
