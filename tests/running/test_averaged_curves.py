"""Curves of episodes and of transitions, whose points are means since the previous point."""

import jax
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import stats
from tests.helpers import DATA, mdp_arrays, run, sweep, walk
from tests.running.format_2_sources import OPTIONS, SWEEPS

PROBLEM = walk("inverted")
OF_TRANSITION = {
    "delta": gtd.Metric(lambda params, state, t: gtd.td_error(state.theta, t), of_transition=True),
    "size": gtd.Metric(lambda params, state, t: params.alpha * t.phi, of_transition=True),
}


def test_a_metric_of_the_transition_sees_the_arguments_of_each_update():
    params = gtd.gq.params(alpha=0.1)
    stream, _ = gtd.experience(PROBLEM, jax.random.key(0), steps=60)

    def step(state, t):
        return gtd.gq.update(params, state, t), gtd.td_error(state.theta, t)

    errors = jax.lax.scan(step, gtd.gq.init(params, PROBLEM.initial_weights), stream)[1]
    options = {"seeds": 1, "steps": 60, "curve_points": 7, "errors_at": "curve_points"}
    result = sweep(
        gtd.gq, PROBLEM, {"alpha": 0.1}, metrics={**OF_TRANSITION, "e": "rmspbe"}, **options
    )
    np.testing.assert_allclose(result.delta[0], errors.reshape(6, 10).mean(1), atol=1e-6)
    np.testing.assert_allclose(result.size_mean[0], 0.1 * stream.phi.mean(0), atol=1e-6)
    assert result.delta_final.item() == pytest.approx(errors[-1].item(), abs=1e-6)


def test_its_mean_is_over_the_steps_of_each_runs_own_episodes():
    metrics = {"reward": gtd.Metric(lambda params, state, t: t.reward, of_transition=True)}
    result = sweep(gtd.gq, PROBLEM, {"alpha": 0.1}, seeds=3, episodes=5, metrics=metrics)
    for seed in range(3):
        t, ended = gtd.experience(PROBLEM, jax.random.key(seed), steps=300)
        rewards = t.reward[: np.flatnonzero(ended)[4] + 1]
        assert result.reward_mean[seed].item() == pytest.approx(rewards.mean().item())


@pytest.mark.slow
def test_a_point_of_an_agents_curve_is_the_mean_of_the_episodes_since_the_last():
    agent, hyper = gtd.agents.q_learning, {"alpha": 0.1, "epsilon": 0.9}
    arrays = mdp_arrays(action_values=True, terminal=np.arange(4) == 3, start=0, time_limit=20)
    problem = gtd.problems.from_arrays(**arrays)
    lengths = np.asarray(run(agent, hyper, problem, episodes=200).metrics["episode_length"])
    by_episode = sweep(agent, problem, hyper, seeds=1, episodes=200, curve_points=5)
    np.testing.assert_allclose(by_episode.episode_length[0], lengths.reshape(4, 50).mean(1), 1e-6)
    by_step = sweep(agent, problem, hyper, seeds=1, steps=300, curve_points=4)
    window = (lengths.cumsum() - 1) // 100
    expected = [lengths[window == number].mean() for number in range(3)]
    np.testing.assert_allclose(by_step.episode_length[0], expected, 1e-6)


@pytest.mark.slow
def test_curves_of_single_episodes_are_not_mixed_with_averaged_ones():
    old = gtd.load(DATA / "format_2_states.nc")["dqn"]
    new = gtd.sweep(*SWEEPS["dqn"], steps=400, **OPTIONS)
    with pytest.raises(ValueError, match="a point of the curve"):
        stats.compare(old.episode_return, new.episode_return)
    assert np.isfinite(stats.compare(old, new).estimate)
    labels = [line.get_label() for line in gtd.plot.learning_curves({"a": old, "b": new}).lines]
    assert labels == ["a (single episodes)", "b"]
