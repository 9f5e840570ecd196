import dataclasses

import jax
import numpy as np
import optax
import pytest

import gtd_jax as gtd
from gtd_jax import stats
from gtd_jax.learner.params import extended
from tests.helpers import GRID, HYPER, sweep, walk
from tests.tracing.test_edits import OneStep


def test_rerun_takes_the_chosen_settings_to_fresh_seeds(gq):
    chosen = stats.best(gq)
    fresh = gtd.rerun(chosen, gtd.gq, GRID, seeds=4)
    assert fresh.seed.values.tolist() == [20, 21, 22, 23]
    cell = fresh.sel(target=0.9)
    hyper = {name: chosen[name].sel(target=0.9).item() for name in HYPER}
    alone = sweep(gtd.gq, walk("dependent", target=0.9), hyper, seeds=fresh.seed, steps=300)
    np.testing.assert_allclose(cell.rmspbe_mean, alone.rmspbe_mean, rtol=1e-4)
    with pytest.raises(ValueError, match="fresh"):
        gtd.rerun(chosen, gtd.gq, GRID, seeds=[19, 20])
    with pytest.raises(ValueError, match="swept on"):
        gtd.rerun(chosen, gtd.gq, walk())


def test_rerun_refuses_another_rule_or_environment_of_the_same_name():
    plain, heavy = (gtd.with_optimizer(gtd.td, optax.sgd, momentum=m) for m in (0.1, 0.9))
    result = sweep(plain, walk(), {"alpha": 0.1}, seeds=1, steps=5)
    with pytest.raises(ValueError, match="update function"):
        gtd.rerun(result, heavy, walk())

    def paying(prize):
        env = OneStep(np.full(2, prize))
        return gtd.problems.from_environment(env, discount=0.9, features=lambda x: np.eye(2))

    result = sweep(gtd.agents.q_learning, paying(1.0), {"alpha": 0.1}, seeds=1, steps=5)
    with pytest.raises(ValueError, match="the environment"):
        gtd.rerun(result, gtd.agents.q_learning, paying(-5.0))


def small_agent(units=4, **options):
    return gtd.deep.q_lambda(gtd.networks.mlp([units]), **options)


@pytest.fixture(scope="module")
def of_an_agent():
    return sweep(small_agent(), walk(), {"alpha": 0.01}, seeds=1, steps=5)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["precision", "jax_version", "gtd_jax_version"])
def test_an_agent_is_known_in_another_precision_or_version(change, of_an_agent):
    result = of_an_agent.assign_attrs({} if change == "precision" else {change: "0.0.1"})
    others = [small_agent(5)] + [small_agent(scale_rewards=False)] * (change != "gtd_jax_version")
    with jax.enable_x64(change == "precision"):
        for other in others:
            with pytest.raises(ValueError, match="not the algorithm"):
                gtd.rerun(result, other, walk())
        assert gtd.rerun(result, small_agent(), walk(), progress=False).seed == 1


@pytest.mark.parametrize("hyper", [{"alpha": [0.1, 0.2]}, [{"alpha": 0.1}, {"alpha": 0.2}]])
def test_a_default_that_has_changed_keeps_the_value_that_was_run(hyper):
    changed = dataclasses.replace(gtd.gq, params=extended(gtd.gq.params, {"eta": 0.01}))
    result = sweep(gtd.gq, walk(), hyper, seeds=1, steps=20)
    fresh = gtd.rerun(result, changed, walk(), progress=False)
    expected = sweep(gtd.gq, walk(), hyper, seeds=[1], steps=20)
    np.testing.assert_allclose(fresh.rmspbe_final, expected.rmspbe_final, rtol=1e-6)
    assert fresh.attrs["fixed"] == result.attrs["fixed"]
