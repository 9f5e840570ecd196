import gymnasium
import jax
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax.problems import from_gymnasium
from tests.helpers import near, run, sweep
from tests.problems.finite.test_gymnasium import action_values


@pytest.mark.parametrize(
    "agent",
    [gtd.agents.q_learning, gtd.agents.greedy_gq, gtd.agents.qrc, gtd.agents.hybrid_greedy_gq],
    ids=lambda agent: agent.name,
)
@pytest.mark.slow
def test_control_finds_the_optimal_policy_on_cliff_walking(agent):
    env = gymnasium.make("CliffWalking-v1")
    problem = from_gymnasium(env, discount=1, features=gtd.features.one_hot(48, 4), time_limit=500)
    result = sweep(agent, problem, {"alpha": 0.5}, seeds=4, episodes=1500, weights=True)
    assert result.episode[0] > 0
    for q in result.theta.values.reshape(-1, 48, 4):
        state, total = 36, 0
        while state != 47 and total > -100:
            _, state, reward, _ = env.unwrapped.P[state][q[state].argmax()][0]
            total += reward
        assert total == action_values(env, 1)[36].max() == -13


@pytest.mark.slow
def test_on_policy_control_takes_the_safer_path():
    problem = from_gymnasium(
        "CliffWalking-v1", discount=1, features=gtd.features.one_hot(48, 4), time_limit=500
    )
    agents = gtd.agents.q_learning, gtd.agents.expected_sarsa, gtd.agent(gtd.sarsa)
    risky, *safe = (sweep(a, problem, {"alpha": 0.3}, seeds=8, episodes=1000) for a in agents)
    for result in safe:
        assert gtd.stats.compare(result, risky).sign == 1


def bandit(rewards, **options):
    shape = (1, len(rewards), 1)
    uniform = np.full(shape[:2], 1 / len(rewards))
    features = gtd.features.one_hot(*shape[:2])
    return gtd.problems.from_arrays(
        np.ones(shape),
        np.reshape(rewards, shape),
        0.9,
        uniform,
        uniform,
        features,
        [1],
        np.ones(shape),
        time_limit=1,
        **options,
    )


def test_ties_are_broken_at_random():
    result = sweep(
        gtd.agents.q_learning,
        bandit([0, 1, 2]),
        {"alpha": 0, "epsilon": 0},
        seeds=1,
        episodes=3000,
        curve_points="all",
    )
    np.testing.assert_allclose(
        np.bincount(result.episode_return[0].astype(int)) / 3000, 1 / 3, atol=0.03
    )
    assert result.episode_length_mean == 1


def test_softmax_follows_its_temperature():
    agent, problem = gtd.agent(gtd.td, gtd.policies.softmax), bandit([0, 1], initial_weights=[0, 1])
    result = sweep(agent, problem, {"alpha": 0, "temperature": [0.5, 2]}, seeds=4, steps=5000)
    np.testing.assert_allclose(
        result.episode_return_mean.mean("seed"), 1 / (1 + np.exp([-2, -0.5])), atol=0.015
    )


def test_a_diverged_agent_has_the_worst_return_and_a_cell_equals_a_run():
    problem = bandit([0, 1, 2])
    result = sweep(gtd.agents.q_learning, problem, {"alpha": [0.1, 5]}, seeds=2, episodes=300)
    assert result.episode_return_mean.sel(alpha=5).values.tolist() == [-np.inf] * 2
    assert gtd.stats.best(result).alpha == 0.1
    run = gtd.run(gtd.agents.q_learning, {"alpha": 0.1}, problem, jax.random.key(1), episodes=300)
    assert result.episode_return_mean.sel(alpha=0.1, seed=1) == near(run.mean["episode_return"])


def ladder(rewards, **options):
    """Action 0 leaves for 1, ending the episode; action 1 stays."""
    ends = np.array([[[True], [False]]])
    return gtd.problems.from_arrays(
        np.ones((1, 2, 1)), [rewards], 1, [0], [0], np.eye(2)[None], 0, ends, **options
    )


@pytest.mark.parametrize(("staying", "expected"), [(-1, -47), (0, 0), (1, 1)])
def test_a_stuck_agent_loses_the_score_of_its_last_episode(staying, expected):
    tire = gtd.from_parts("tire", theta=lambda p, s, t, e: np.array([-1.0, 0]))
    agent, problem = (
        gtd.agent(tire, gtd.policies.greedy),
        ladder([1, staying], initial_weights=[2.5, 0]),
    )
    outcome = run(agent, {"alpha": 1}, problem, steps=50)
    assert outcome.metrics["episode_return"][:4].tolist() == [1] * 4
    assert (outcome.final["episode_return"], outcome.final["episode_length"]) == (expected, 47)


@pytest.mark.slow
def test_a_long_return_is_accurate_in_float32():
    half = [[0.5, 0.5]]
    task = gtd.problems.from_arrays(np.ones((1, 2, 1)), 0.1, 0.9, half, half, np.eye(2)[None], 0)
    result = sweep(gtd.agents.q_learning, task, {"alpha": 0.1}, seeds=1, steps=2**24 + 10**6)
    assert result.episode_length_final == 2**24 + 10**6
    assert result.episode_return_final == near(0.1 * (2**24 + 10**6), rel=1e-6)
