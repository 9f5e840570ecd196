"""What can be shown of the GPU path without a GPU."""

import re

import jax
import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from experiments import gpu_check
from gtd_jax import problems
from gtd_jax.engine import workers, xla
from gtd_jax.tracing.jaxprs import equations
from tests.helpers import python, sweep
from tests.sweeping.test_any_input import Gamble


@pytest.mark.parametrize("length", [{"steps": 1501}, {"episodes": 40}])
def test_the_accelerator_layout_agrees(length, plans, monkeypatch):
    arguments = gtd.tdc, problems.collision(), {"alpha": [0.01, 0.03], "lam": [0.2, 0.9]}
    expected = sweep(*arguments, seeds=3, **length)
    monkeypatch.setattr(workers, "platform", lambda: "gpu")
    xr.testing.assert_allclose(sweep(*arguments, seeds=3, **length), expected, rtol=1e-4)
    assert [plan.fixed_loops for plan in plans] == [False, True]
    assert plans[1].reason_for_xla == "XLA, because it ran on a GPU"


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
def test_a_tile_lowers_for_cuda_as_a_fixed_loop_that_never_calls_the_host(make, monkeypatch):
    def lower(runs, taken, count, length):
        advance, progress = runs._functions.advance, np.int32([taken, count, length])
        arguments = runs._inputs, runs._carry, runs._keys, progress, count
        lowered = jax.export.export(advance, platforms=["cuda"])(*arguments)
        raise Lowered(count, advance.trace(*arguments).jaxpr.jaxpr, lowered.mlir_module())

    class Lowered(Exception):
        pass

    monkeypatch.setattr(workers, "platform", lambda: "gpu")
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
from gtd_jax.engine import workers
second = jax.devices()[1]
workers.cores = lambda: 1  # a real accelerator has no LAPACK to deadlock in
workers.platform = lambda: "gpu" if jax.default_device.value == second else "cpu"
gpu_check.check(second, ["--quick", "--out", sys.argv[1]])
"""
    python("-c", code, str(tmp_path), JAX_NUM_CPU_DEVICES="2")
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert report.count("| yes |") == 9
    assert "Reference" in report
