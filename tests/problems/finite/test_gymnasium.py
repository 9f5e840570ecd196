import sys

import gymnasium
import jax
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax.problems import from_gymnasium
from tests.helpers import sweep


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
    ("name", "cause"), [("Pendulum-v1", "continuous"), ("Blackjack-v1", "no transition table")]
)
def test_environments_without_a_table_are_refused(name, cause):
    with pytest.raises(ValueError, match=cause):
        from_gymnasium(name, discount=0.9)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnax", None)
    with pytest.raises(ImportError, match="pip install gymnax"):
        gtd.problems.from_gymnax("MountainCar-v0", discount=1, features=None)
