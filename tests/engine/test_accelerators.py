"""What can be shown of the GPU path without a GPU."""

import re

import jax
import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from experiments import gpu_check, hlo
from gtd_jax import problems
from gtd_jax.engine import accelerators, launches, workers, xla
from gtd_jax.tracing.jaxprs import equations
from tests.helpers import mdp_arrays, python, sweep
from tests.sweeping.test_any_input import Gamble


@pytest.fixture(autouse=True)
def _less_unrolled(monkeypatch):
    monkeypatch.setattr(launches, "_UNROLLED", [(500, 2)])  # which compiles far sooner


@pytest.mark.parametrize("length", [{"steps": 1500}, {"episodes": 40}])
def test_the_accelerator_layout_agrees(length, plans, monkeypatch):
    arguments = gtd.tdc, problems.collision(), {"alpha": [0.01, 0.03], "lam": [0.2, 0.9]}
    expected = sweep(*arguments, seeds=3, **length)
    monkeypatch.setattr(workers, "platform", lambda: "gpu")
    xr.testing.assert_allclose(sweep(*arguments, seeds=3, **length), expected, rtol=1e-4)
    assert [plan.fixed_loops for plan in plans] == [False, True]
    assert plans[1].reason_for_xla == "XLA, because it ran on a GPU"


@pytest.mark.parametrize("length", [{"steps": 37}, {"episodes": 4}])
def test_wide_experience_is_drawn_ahead_with_the_same_results(length, monkeypatch):
    problem = problems.from_arrays(**mdp_arrays(n=200, time_limit=9))
    arguments = gtd.tdc, problem, {"alpha": [1e-4, 1e-3], "lam": 0.5}
    expected, parts, split = sweep(*arguments, seeds=2, **length), [], launches._split
    monkeypatch.setattr(launches, "_split", lambda *args: parts.append(split(*args)) or parts[-1])
    monkeypatch.setattr(workers, "platform", lambda: "gpu")
    xr.testing.assert_allclose(sweep(*arguments, seeds=2, **length), expected, rtol=1e-4)
    assert parts[0]


@pytest.mark.parametrize(("room", "whole"), [(2**30, True), (2**18, False)])
def test_a_tile_is_as_wide_as_the_memory_allows(room, whole, plans, monkeypatch):
    sizes, measure = [], accelerators.compiled_bytes
    monkeypatch.setattr(workers, "platform", lambda: "gpu")
    monkeypatch.setattr(accelerators, "free_bytes", lambda device: room)
    monkeypatch.setattr(
        accelerators, "compiled_bytes", lambda *a: sizes.append(measure(*a)) or sizes[-1]
    )
    options = {"seeds": 60, "steps": 2, "metrics": "value"}
    monkeypatch.setattr(workers, "cores", lambda: 1)
    sweep(gtd.lstd, problems.random_mdp(features=30), {"ridge": [0.1, 1]}, **options)
    assert (plans[0].shape == (1, 60, 2)) == whole
    assert room / 8 * (not whole) < sizes[-1] < room


def test_launches_are_counted_through_loops():
    text = """
%body (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  %a = f32[] fusion(%p), kind=kLoop
  ROOT %b = f32[] conditional(%a)
}

ENTRY %main (p: f32[]) -> f32[] {
  %c = f32[] copy(%p)
  %w = f32[] while(%c), body=%body, backend_config={"known_trip_count":{"n":"5"}}
  ROOT %v = f32[] while(%w), body=%body
}
"""
    assert hlo.counts(text) == (13, 6, 1)


NETWORK = gtd.networks.mlp([8])


def gamble():
    return problems.from_environment(Gamble(), discount=0.9, time_limit=20)


def tiled_agent():
    features = gtd.features.per_action(gtd.features.tile_coding([0, 0], [1, 1]), 2)
    problem = problems.from_environment(Gamble(), discount=0.9, features=features)
    return gtd.agents.qrc, problem, {"steps": 64}


@pytest.mark.parametrize(
    "make",
    [
        lambda: (gtd.tdc, problems.rooms(), {"steps": 64}),
        lambda: (gtd.lstd, problems.boyan_chain(), {"episodes": 5}),
        tiled_agent,
        lambda: (gtd.gq, problems.random_walk_with_actions(), {"steps": 64, "metrics": "weights"}),
        lambda: (gtd.td, problems.collision(), {"steps": 64}),
        lambda: (gtd.deep.tdrc(NETWORK), problems.random_walk(), {"steps": 64, "metrics": "rmsve"}),
        lambda: (gtd.deep.qrc(NETWORK), gamble(), {"steps": 64}),
        lambda: (gtd.deep.dqn(NETWORK), gamble(), {"episodes": 5}),
    ],
    ids=[
        "horde",
        "episodes",
        "sparse agent",
        "linear",
        "family",
        "network",
        "deep agent",
        "replay",
    ],
)
@pytest.mark.slow
def test_a_tile_lowers_for_cuda_as_a_fixed_loop_that_never_calls_the_host(make, monkeypatch):
    def lower(runs, taken, count, length):
        advance, progress = runs._functions.advance, np.int32([taken, count, length])
        arguments = runs._inputs, runs._carry, runs._keys, progress, count
        lowered = jax.export.export(advance, platforms=["cuda"])(*arguments)
        raise Lowered(count, advance.trace(*arguments).jaxpr.jaxpr, lowered.mlir_module())

    class Lowered(Exception):
        pass

    monkeypatch.setattr(workers, "platform", lambda: "gpu")
    monkeypatch.setattr(accelerators, "compiled_bytes", lambda *_: 1)
    monkeypatch.setattr(xla.XlaRuns, "advance", lower)
    algorithm, problem, length = make()
    with pytest.raises(Lowered) as caught:
        sweep(algorithm, problem, {algorithm.params._fields[0]: [0.1, 0.2]}, seeds=3, **length)
    count, jaxpr, text = caught.value.args
    loops = [
        equation for equation in equations(jaxpr) if equation.primitive.name in ("scan", "while")
    ]
    assert {equation.primitive.name for equation in loops} == {"scan"}
    assert count in [equation.params["length"] for equation in loops]
    assert "stablehlo.while" in text
    assert not re.search("callback|xla_cpu|lapack", text)


def test_without_a_gpu_the_check_says_so_and_fails(tmp_path):
    if jax.default_backend() == "gpu":
        pytest.skip("there is one")
    with pytest.raises(SystemExit, match="No GPU"):
        gpu_check.main(["--out", str(tmp_path)])
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_check_runs_with_the_accelerators_layout_on_a_cpu(tmp_path):
    code = """
import sys, jax
from experiments import gpu_check
from gtd_jax.engine import launches, workers
launches._UNROLLED = []  # for time
second = jax.devices()[1]
workers.cores = lambda: 1  # a real accelerator has no LAPACK to deadlock in
workers.platform = lambda: "gpu" if jax.default_device.value == second else "cpu"
gpu_check.check(second, ["--quick", "--out", sys.argv[1]])
"""
    python("-c", code, str(tmp_path), JAX_NUM_CPU_DEVICES="2")
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert report.count("| yes |") == 10
    assert "Reference" in report
