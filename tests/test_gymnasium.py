import sys

import gymnasium
import jax
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax.problems import from_gymnasium
from tests.helpers import near, sweep


def action_values(env, discount, policy=None):
    """By dynamic programming on Gymnasium's own table; the optimal ones without a policy."""
    table = env.unwrapped.P
    s, a, p, s2, r, end = np.array(
        [(s, a, *o) for s in table for a in table[s] for o in table[s][a]]
    ).T
    q = np.zeros((len(table), len(table[0])))
    for _ in range(400):
        v = q.max(axis=1) if policy is None else (policy * q).sum(axis=1)
        q = np.zeros_like(q)
        np.add.at(
            q, (s.astype(int), a.astype(int)), p * (r + discount * (1 - end) * v[s2.astype(int)])
        )
    return q


@pytest.mark.parametrize(
    "name", ["FrozenLake-v1", "CliffWalking-v1", "CliffWalkingSlippery-v1", "Taxi-v4"]
)
def test_values_match_dynamic_programming(name):
    env = gymnasium.make(name)
    target = np.random.default_rng(0).dirichlet(
        np.ones(env.action_space.n), env.observation_space.n
    )
    problem = from_gymnasium(env, discount=0.9, target=target)
    values = (target * action_values(env, 0.9, target)).sum(axis=1)
    np.testing.assert_allclose(problem.true_values, values, atol=1e-9)
    assert problem.time_limit == env.spec.max_episode_steps
    assert gtd.metrics.rmsve(problem, values) < 1e-5 * np.abs(values).max()


def test_td_learns_taxi_with_errors_at_curve_points_only():
    problem = from_gymnasium("Taxi-v4", discount=0.5)
    run = {"hyper": {"alpha": 0.05}, "seeds": 2, "steps": 200_000, "metrics": "rmsve"}
    result = sweep(gtd.td, problem, **run)
    assert result.attrs["errors_at"] == "curve_points"
    assert result.rmsve_mean.attrs["mean_over"] == "curve points"
    np.testing.assert_allclose(result.rmsve_mean, result.rmsve[:, 1:].mean("step"), rtol=1e-5)
    assert (result.rmsve_final < 0.2 * result.rmsve[:, 0]).all()


def test_a_time_limit_truncates_and_shapes_the_visits():
    problem = from_gymnasium(gymnasium.make("FrozenLake-v1", max_episode_steps=3), discount=0.9)
    t, ended = gtd.experience(problem, jax.random.key(0), steps=30_000)
    np.testing.assert_allclose(t.phi.mean(axis=0), problem.visitation, atol=0.01)
    np.testing.assert_allclose(t.discount[t.truncated], 0.9)
    assert (t.next_phi[t.truncated].argmax(axis=1) != 0).any()
    assert (t.phi[1:][ended[:-1]].argmax(axis=1) == 0).all()


@pytest.mark.parametrize(
    "agent",
    [gtd.agents.q_learning, gtd.agents.greedy_gq, gtd.agents.qrc, gtd.agents.hybrid_greedy_gq],
    ids=lambda agent: agent.name,
)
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


@pytest.mark.parametrize(
    ("name", "cause"), [("Pendulum-v1", "continuous"), ("Blackjack-v1", "no transition table")]
)
def test_environments_without_a_table_are_refused(name, cause):
    with pytest.raises(ValueError, match=cause):
        from_gymnasium(name, discount=0.9)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnax", None)
    with pytest.raises(ImportError, match="pip install gymnax"):
        gtd.problems.from_gymnax("MountainCar-v0", discount=1, features=None)
