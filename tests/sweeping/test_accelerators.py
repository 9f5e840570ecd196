"""What can be shown of the GPU path without a GPU."""

import re

import jax
import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import problems
from gtd_jax.sweeping import kernels, legs, workers
from gtd_jax.tracing.jaxprs import equations
from tests.helpers import (
    sweep,
)
from tests.sweeping.test_any_input import Gamble


@pytest.mark.parametrize("length", [{"steps": 1501}, {"episodes": 40}])
def test_the_accelerator_layout_agrees(length, plans, monkeypatch):
    arguments = gtd.tdc, problems.collision(), {"alpha": [0.01, 0.03], "lam": [0.2, 0.9]}
    expected = sweep(*arguments, seeds=3, **length)
    monkeypatch.setattr(workers, "platform", lambda: "gpu")
    xr.testing.assert_allclose(sweep(*arguments, seeds=3, **length), expected, rtol=1e-4)
    assert [plan.whole_blocks for plan in plans] == [False, True]
    assert plans[1].kind == "wide"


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
    ],
    ids=["horde", "episodes", "sparse agent"],
)
def test_a_leg_lowers_for_cuda_as_a_fixed_loop_that_never_calls_the_host(make, monkeypatch):
    def lower(leg, *_):
        begin, advance, _ = kernels.programs(leg.layout)
        block = jax.eval_shape(lambda: leg._words(0))
        arguments = leg.tile, jax.eval_shape(begin, leg.tile, block), block, np.int32(0), None
        traced = advance.trace(*arguments)
        raise Lowered(
            leg.plan, traced.jaxpr.jaxpr, traced.lower(lowering_platforms=("cuda",)).as_text()
        )

    class Lowered(Exception):
        pass

    monkeypatch.setattr(workers, "platform", lambda: "gpu")
    monkeypatch.setattr(legs.Leg, "run", lower)
    algorithm, problem, length = make()
    with pytest.raises(Lowered) as caught:
        sweep(algorithm, problem, {algorithm.params._fields[0]: [0.1, 0.2]}, seeds=3, **length)
    plan, jaxpr, text = caught.value.args
    loops = [own for own in equations(jaxpr) if own.primitive.name in ("scan", "while")]
    assert {own.primitive.name for own in loops} == {"scan"}
    assert plan.block_steps in [own.params["length"] for own in loops]
    assert "stablehlo.while" in text
    assert not re.search("callback|xla_cpu|lapack", text)
