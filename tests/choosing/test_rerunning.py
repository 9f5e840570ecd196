import numpy as np
import optax
import pytest

import gtd_jax as gtd
from gtd_jax import stats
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
