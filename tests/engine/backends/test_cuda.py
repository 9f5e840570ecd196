"""Whole sweeps on a simulated GPU, which allows no race and no stray address."""

import functools
import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from experiments import gpu_check, workloads
from gtd_jax import problems
from gtd_jax.engine import checkpoints, chunks, driver
from gtd_jax.engine.backends import cuda_kernels, devices
from tests.engine.simulator import Simulator
from tests.engine.test_engine import EXPECTED, counting, forget_programs, totals
from tests.helpers import mdp_arrays, needs_cuda_extra, sweep, user_algorithm, walk

on_gpu = functools.partial(sweep, backend="gpu")
ALPHAS = {"alpha": [0.01, 0.1]}


@pytest.fixture
def teams(monkeypatch):
    """The sizes of those that the test's sweeps choose."""
    sizes, choose = [], cuda_kernels.team_size
    monkeypatch.setattr(cuda_kernels, "team_size", lambda *a: sizes.append(choose(*a)) or sizes[-1])
    return sizes


def agrees_with_the_cpu(*arguments, rtol=1e-4, **options):
    found = on_gpu(*arguments, weights=True, **options)
    expected = sweep(*arguments, weights=True, backend="cpu", **options)
    assert not found.diverged.all()
    xr.testing.assert_allclose(found, expected, rtol=rtol, atol=rtol / 100)
    return found


def pole():
    return problems.from_environment(workloads.CartPole(), discount=0.99, time_limit=6)


@pytest.mark.parametrize("chaotic", [False, True], ids=["bits drawn ahead", "bits drawn by each"])
def test_each_run_ends_at_its_own_time(chaotic, gpu, plans):
    found, backend = totals(counting()._replace(chaotic=chaotic), backend="gpu")
    np.testing.assert_array_equal(found, EXPECTED)
    assert (backend, plans[0].drawn_ahead) == ("native, on a GPU", not chaotic)


def test_a_long_run_takes_many_short_launches_with_the_same_bits(gpu, plans):
    hyper = {"alpha": np.linspace(0.01, 0.02, 16)}
    agrees_with_the_cpu(gtd.td, walk(), hyper, seeds=1, steps=2 * cuda_kernels.DRAWN_STEPS + 9)
    assert plans[0].drawn_ahead


@pytest.mark.parametrize("length", [{"steps": 60}, {"episodes": 4}])
def test_a_users_rule_on_a_grid_of_problems_in_float64(length, gpu, teams, x64):
    grid = gtd.problem_grid(walk, features="dependent", target=[0.2, 0.7])
    agrees_with_the_cpu(user_algorithm(), grid, ALPHAS, seeds=3, rtol=1e-10, **length)
    assert teams == [1]


def test_a_network_agent_in_a_users_environment(gpu, teams):
    call = gtd.deep.qrc(gtd.networks.mlp([16, 16])), pole()
    found = agrees_with_the_cpu(*call, {"alpha": [1e-3, 1e-2]}, seeds=2, steps=12)
    alone = on_gpu(*call, {"alpha": [1e-2]}, seeds=[1], steps=12, weights=True)
    xr.testing.assert_equal(alone, found.sel(alpha=[1e-2], seed=[1]))
    assert teams == [32]


def test_a_horde_on_a_stream(gpu, teams):
    problem = workloads.stream("", 1000).problems[0]
    agrees_with_the_cpu(gtd.td, problem, {"alpha": 1e-3}, seeds=1, steps=5)
    assert teams == [256]


def test_sparse_features(gpu, teams):
    problem = workloads.sparse("", 9).problems[0]
    agrees_with_the_cpu(gtd.tdc, problem, ALPHAS | {"lam": 0.5}, seeds=1, steps=15, metrics=[])
    assert teams == [32]


@pytest.mark.slow
def test_replay_by_episodes_and_its_evaluation(gpu, x64):
    agent = gtd.deep.dqn(gtd.networks.mlp([8]))
    problem = problems.from_arrays(**mdp_arrays(), time_limit=6)
    hyper = {"alpha": 1e-2, "batch_size": 4, "buffer_size": 10}
    trained = agrees_with_the_cpu(
        agent, problem, hyper, seeds=2, episodes=3, keep_state=True, rtol=1e-9
    )
    evaluate = functools.partial(gtd.evaluate, agent, trained, problem, episodes=2, progress=False)
    xr.testing.assert_allclose(evaluate(backend="gpu"), evaluate(backend="cpu"))


def test_runs_go_on_from_a_state_that_the_cpu_kept(gpu):
    first = sweep(gtd.tdc, walk(), ALPHAS, seeds=2, steps=30, keep_state=True)
    agrees_with_the_cpu(gtd.tdc, walk(), ALPHAS, seeds=2, steps=30, state=first)


def test_xla_makes_a_start_that_the_compiler_does_not_know(gpu):
    network = gtd.Network(
        lambda key, x, _: jax.random.normal(key, x.shape, "bfloat16").astype(x.dtype),
        lambda w, x: jnp.tanh(w @ x)[None],
    )
    arguments = gtd.deep.td(network), problems.random_walk(), ALPHAS
    agrees_with_the_cpu(*arguments, seeds=2, steps=9, metrics="value")


def interrupted(folder, monkeypatch, call):
    """Lets a sweep save its first seven steps, and returns its KeyboardInterrupt."""
    run = chunks.Task.run

    def one_call_only(task, at, seconds, processor):
        if at.steps:
            signal.default_int_handler(0, None)
        return run(task, at._replace(steps_per_call=7), 0.0, processor)

    with monkeypatch.context() as patch:
        patch.setattr(chunks.Task, "run", one_call_only)
        patch.setattr(driver, "_SAVE_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt) as caught:
            call(checkpoint=folder)
    return caught


@pytest.mark.parametrize("length", [{"steps": 30}, {"episodes": 9}])
@pytest.mark.parametrize("features", [5, 150])
def test_ctrl_c_frees_the_memory_and_the_checkpoint_gives_the_same_bits(
    features, length, gpu, tmp_path, monkeypatch
):
    problem = (
        problems.random_mdp(features=features) if "steps" in length else problems.boyan_chain()
    )
    call = functools.partial(on_gpu, gtd.tdc, problem, ALPHAS, seeds=2, weights=True, **length)
    traceback = interrupted(tmp_path, monkeypatch, call)  # which a notebook would keep
    assert traceback.tb
    assert not gpu.allocations
    assert not gtd.load_checkpoint(tmp_path).finished.any()
    xr.testing.assert_identical(call(checkpoint=tmp_path), call())


@pytest.mark.slow
def test_a_checkpoint_has_one_layout_on_all_back_ends(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("gtd_jax.engine.workers.cores", lambda: 1)
    carries = []
    for backend in "cpu", "gpu", "xla":
        arguments = gtd.tdc, problems.rooms(), {"alpha": 0.01}
        call = functools.partial(sweep, *arguments, seeds=1, steps=30, backend=backend)
        interrupted(tmp_path / backend, monkeypatch, call)
        carries.append(checkpoints.peek(tmp_path / backend)[1].load(0).carry)
    for expected, *others in zip(*carries, strict=True):
        for leaf in others:
            np.testing.assert_allclose(leaf, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_tiles_fit_the_free_memory_of_several_gpus(monkeypatch, plans):
    gpus = [Simulator(2**20), Simulator(2**22)]
    monkeypatch.setattr(devices, "gpus", lambda: gpus)
    hyper = {"alpha": np.linspace(0.01, 0.1, 9)}
    agrees_with_the_cpu(gtd.td, walk(), hyper, seeds=50, steps=400, curve_points="all")
    assert 2 < len(list(plans[0].tiles((1, 50, 9)))) < 9
    assert all(gpu.launches and not gpu.allocations for gpu in gpus)


def test_a_run_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "gpus", lambda: [Simulator(2**20)])
    with pytest.raises(ValueError, match=r"needs \d\d\.\d MB .* 1\.0 MB are free.*PREALLOCATE"):
        on_gpu(gtd.td, walk(), ALPHAS, seeds=1, steps=10**6, curve_points="all")


@pytest.mark.slow
def test_an_executors_workers_use_their_gpu(gpu):
    call = functools.partial(on_gpu, gtd.tdc, walk(), ALPHAS, seeds=3, steps=30)
    with ThreadPoolExecutor(2) as pool:
        remote = call(executor=pool)
    assert gpu.launches
    assert not gpu.allocations
    xr.testing.assert_identical(remote, call())


def test_code_is_unloaded_with_its_program(gpu):
    totals(counting(), backend="gpu")
    assert gpu.modules
    forget_programs()
    assert not gpu.modules


def test_without_a_gpu_the_check_says_so_and_fails(tmp_path, monkeypatch):
    def none():
        raise devices.Unavailable("there is none")

    monkeypatch.setattr(devices, "gpus", none)
    with pytest.raises(SystemExit, match="there is none"):
        gpu_check.main(["--out", str(tmp_path)])
    assert not list(tmp_path.iterdir())


@pytest.mark.release
def test_the_check_passes_in_the_simulator(gpu, tmp_path):
    gpu_check.main(["--quick", "--out", str(tmp_path)])
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert report.count("| yes |") == 7
    assert "Reference" in report


@pytest.mark.slow
@needs_cuda_extra
def test_the_reference_compiles_for_an_h100(tmp_path):
    from experiments import gpu_compile

    gpu_compile.main(["--quick", "--out", str(tmp_path)])
    assert "45 settings, error | 1 | " in (tmp_path / "report.md").read_text(encoding="utf-8")
