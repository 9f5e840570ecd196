"""XLA on an accelerator, as far as a CPU can show it."""

import re

import jax
import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import problems
from gtd_jax.engine.backends import accelerators, processors, xla
from gtd_jax.tracing.jaxprs import equations
from tests.helpers import sweep
from tests.sweeping.test_any_input import Gamble


@pytest.fixture(autouse=True)
def _accelerator(monkeypatch):
    """The CPU passes for one, except with `backend="cpu"`."""
    available = processors.available
    tpu = processors.Processor("tpu", jax.devices()[0], reason_for_xla=processors.CHOSEN[0])
    monkeypatch.setattr(
        processors,
        "available",
        lambda backend, _: available("cpu", "") if backend == "cpu" else [tpu],
    )


@pytest.mark.parametrize("length", [{"steps": 1500}, {"episodes": 40}])
@pytest.mark.slow
def test_loops_of_a_fixed_length_give_the_same_results(length):
    arguments = gtd.tdc, problems.collision(), {"alpha": [0.01, 0.03], "lam": [0.2, 0.9]}
    found = sweep(*arguments, seeds=3, **length)
    xr.testing.assert_allclose(
        found, sweep(*arguments, seeds=3, backend="cpu", **length), rtol=1e-4
    )
    assert found.backend.startswith("XLA")


@pytest.mark.parametrize(("room", "whole"), [(2**30, True), (2**18, False)])
@pytest.mark.slow
def test_a_tile_is_as_wide_as_the_memory_allows(room, whole, plans, monkeypatch):
    sizes, measure = {}, accelerators.compiled_bytes
    monkeypatch.setattr(accelerators, "free_bytes", lambda device: room)
    monkeypatch.setattr(
        accelerators, "compiled_bytes", lambda *a: sizes.setdefault(a[2], measure(*a))
    )
    options = {"seeds": 60, "steps": 2, "metrics": "value"}
    sweep(gtd.lstd, problems.random_mdp(features=30), {"ridge": [0.1, 1]}, **options)
    assert (plans[0].shape == (1, 60, 2)) == whole
    assert room / 8 * (not whole) < sizes[plans[0].shape] < room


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
    def lower(runs, taken, count):
        advance, progress = runs._functions.advance, np.int32([taken, count, 64])
        arguments = runs._inputs, runs._carry, runs._keys, progress, count
        lowered = jax.export.export(advance, platforms=["cuda"])(*arguments)
        raise Lowered(count, advance.trace(*arguments).jaxpr.jaxpr, lowered.mlir_module())

    class Lowered(Exception):
        pass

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
