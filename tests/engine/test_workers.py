import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import NamedTuple

import pytest
import xarray as xr
from distributed import Client, LocalCluster

import gtd_jax as gtd
from tests.helpers import python, sweep, walk


@pytest.mark.slow
def test_the_grid_is_spread_over_all_devices():
    code = """
import jax, numpy as np, gtd_jax as gtd
used, get = set(), jax.device_get
jax.device_get = lambda tree: used.update(jax.tree.leaves(tree)[0].devices()) or get(tree)
arguments = gtd.gq, gtd.problems.random_walk(), {"alpha": np.linspace(0.01, 0.1, 20)}
result = gtd.sweep(*arguments, seeds=24, steps=300, progress=False)
assert used == set(jax.devices()) and len(used) == 4, used
plain = gtd.run_grid(*arguments, seeds=24, steps=300)
np.testing.assert_allclose(result.rmspbe, plain.metrics["rmspbe"], rtol=1e-3)
print("agree")
"""
    assert "agree" in python(
        "-c", code, JAX_NUM_CPU_DEVICES="4", GTD_JAX_CPU_TRICKS="0", JAX_PLATFORMS="cpu"
    )


@pytest.mark.slow
def test_memory_does_not_grow_with_the_steps():
    code = """
import resource, gtd_jax as gtd
arguments = gtd.gq, gtd.problems.random_walk(), {"alpha": [0.01, 0.02, 0.03, 0.04]}
for steps in (100_000, 1_000_000):
    gtd.sweep(*arguments, seeds=20, steps=steps, progress=False)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    short, long = map(int, python("-c", code).split())
    assert long < 1.15 * short  # the longer run's random words alone would add 320 MB


@pytest.mark.release
def test_memory_does_not_grow_with_the_steps_of_an_agent_with_replay():
    code = """
import resource, gtd_jax as gtd
agent, walk = gtd.deep.replay_qrc(gtd.networks.mlp([16])), gtd.problems.random_walk()
for steps in (70_000, 700_000):
    gtd.sweep(agent, walk, {"alpha": 1e-3}, seeds=2, steps=steps, progress=False)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    short, long = map(int, python("-c", code).split())
    assert long < 1.05 * short  # keeping every transition would add a tenth


@pytest.mark.release
def test_batches_of_factorisations_do_not_deadlock():
    code = """
import faulthandler, gtd_jax as gtd
faulthandler.dump_traceback_later(120, exit=True)
learner, problem = gtd.deep.tdrc(gtd.networks.mlp([32, 32])), gtd.problems.random_mdp(states=30)
result = gtd.sweep(learner, problem, {"alpha": [1e-4, 1e-3]}, seeds=16, steps=20, progress=False)
print(result.diverged.sum().item())
"""
    assert python("-c", code).strip() == "0"


def local_algorithm():
    """Defined in a function, as in a notebook, where no worker can import it from."""

    class Params(NamedTuple):
        alpha: float

    class State(NamedTuple):
        theta: object

    def update(params, state, t):
        return State(state.theta + params.alpha * gtd.td_error(state.theta, t) * t.phi)

    return gtd.Algorithm("local", Params, lambda params, theta: State(theta), update)


@pytest.mark.slow
def test_a_process_pool_uses_the_callers_precision(x64):
    arguments = gtd.regularize(gtd.hybrid_gq), walk(target=0.2), {"alpha": [0.1, 0.2]}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        remote = sweep(*arguments, seeds=3, episodes=20, executor=pool)
    assert remote.rmspbe.dtype == float
    xr.testing.assert_allclose(remote, sweep(*arguments, seeds=3, episodes=20), rtol=1e-12)


@pytest.mark.release
def test_a_dask_cluster_survives_a_killed_worker(tmp_path, x64):
    arguments = local_algorithm(), walk("dependent"), {"alpha": [0.01, 0.02, 0.04, 0.08]}
    run, killed = {"seeds": 32, "steps": 500_000}, []
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        victim = next(iter(client.run(os.getpid).values()))

        def kill_midway():
            deadline = time.monotonic() + 120
            while not list(tmp_path.glob("*.piece")) and time.monotonic() < deadline:
                time.sleep(0.01)
            os.kill(victim, signal.SIGKILL)
            killed.append(len(list(tmp_path.glob("*.piece"))))

        killer = threading.Thread(target=kill_midway)
        killer.start()
        remote = sweep(*arguments, **run, executor=client.get_executor(), checkpoint=tmp_path)
        killer.join()
    assert 0 < killed[0] < len(list(tmp_path.glob("*.piece")))
    assert remote.rmspbe.dtype == float
    xr.testing.assert_allclose(remote, sweep(*arguments, **run), rtol=1e-12)
    xr.testing.assert_identical(remote, sweep(*arguments, **run, checkpoint=tmp_path))


def test_forked_workers_are_refused(monkeypatch):
    monkeypatch.setattr("gtd_jax.engine.workers._IMPORTED_BY", -1)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="spawn"):
        sweep(gtd.td, walk(), {"alpha": 0.1}, seeds=1, steps=5, executor=pool)
