import jax
import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from tests.control.test_own_agent import PREDICTING, TABULAR, WALK
from tests.helpers import sweep

AGENT, FEATURES = gtd.agents.q_learning, gtd.features.one_hot(48, 4)


def cliff(time_limit=100):
    return gtd.problems.from_gymnasium(
        "CliffWalking-v1", discount=1, features=FEATURES, time_limit=time_limit
    )


def evaluate(*arguments, **options):
    return gtd.evaluate(*arguments, **{"episodes": 4, "progress": False} | options)


@pytest.fixture(scope="module")
def trained():
    grid, problems = {"alpha": [1, 0, 1e9], "epsilon": 0.3}, {"long": cliff(), "short": cliff(60)}
    return sweep(AGENT, problems, grid, seeds=[3, 5], episodes=400, keep_state=True)


def test_every_cell_acts_greedily_and_learns_nothing(trained, tmp_path):
    scores = evaluate(AGENT, trained, cliff())
    xr.testing.assert_equal(scores.diverged, trained.diverged)
    assert scores.episode.values.tolist() == [1, 2, 3, 4]
    assert (scores.episode_return.sel(alpha=1) == -13).all()
    assert (scores.episode_return.sel(alpha=0) <= -100).all()
    assert (scores.episode_return_mean.sel(alpha=1e9) == -np.inf).all()
    assert (gtd.stats.best(scores).alpha == 1).all()
    gtd.plot.learning_curves(scores.sel(problem="long"))
    gtd.save(scores, tmp_path / "scores.nc")
    xr.testing.assert_equal(gtd.load(tmp_path / "scores.nc"), scores)
    with pytest.raises(ValueError, match="went on from"):
        gtd.merge(scores, trained)


@pytest.mark.slow
def test_a_selection_another_problem_and_exploration(trained):
    cell = trained.sel(problem="long", alpha=1, seed=5)
    assert evaluate(AGENT, cell, cliff()).episode_return_mean.item() == -13
    assert evaluate(AGENT, cell, cliff(5)).episode_return_mean.item() == -5
    assert evaluate(AGENT, cell, cliff(), greedy=False, episodes=50).episode_return_mean < -30
    best = gtd.stats.best(trained)
    scores = evaluate(AGENT, best, {"long": cliff(), "short": cliff(9)})
    assert scores.episode_return_mean.values.tolist() == [[-13, -13], [-9, -9]]


@pytest.mark.slow
def test_a_network_acts_as_its_predict_says_with_its_scaling_frozen():
    agent = gtd.deep.dqn(gtd.networks.mlp([6]))
    result = sweep(
        agent, WALK, {"alpha": 0.01, "buffer_size": 50}, seeds=2, steps=30, keep_state=True
    )
    values = gtd.Metric(lambda p, state, step: agent.predict(state, p.features[2]), of_state=True)
    scores = evaluate(agent, result, WALK, episodes=None, steps=9, metrics={"q": values})
    state = gtd.state_of(result.sel(seed=1), agent)
    state = state._replace(scaling=state.scaling._replace(starting=False))
    expected = agent.predict(state, WALK.features[2])
    np.testing.assert_allclose(scores.q_final.sel(seed=1), expected, rtol=1e-4)
    other = gtd.deep.dqn(gtd.networks.mlp([6], activation=jax.nn.tanh))
    with pytest.raises(ValueError, match="computes something else"):
        evaluate(other, result, WALK, episodes=None, steps=9)


@pytest.mark.slow
def test_an_agent_of_ones_own_is_greedy_if_it_predicts():
    result = sweep(
        TABULAR, WALK, {"alpha": 0.5, "epsilon": 1}, seeds=2, steps=2000, keep_state=True
    )
    options = {"episodes": None, "steps": 300}
    assert (evaluate(PREDICTING, result, WALK, **options).episode_length_mean == 3).all()
    assert (evaluate(TABULAR, result, WALK, **options).episode_length_mean > 4).all()


def test_what_cannot_be_evaluated_is_refused(trained):
    for arguments, cause in [
        ((gtd.td, trained, cliff()), "needs an agent"),
        ((gtd.agents.qrc, trained, cliff()), "is of q_learning"),
        ((AGENT, trained.drop_vars("steps_done"), cliff()), "keep_state=True"),
        ((AGENT, trained, gtd.problems.random_walk_with_actions("tabular")), "time_limit|shape"),
    ]:
        with pytest.raises(ValueError, match=cause):
            evaluate(*arguments)
