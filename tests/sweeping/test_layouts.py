"""A sweep computes the rule, whatever the rule does with its arrays."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import run, sweep


@pytest.mark.parametrize("length", [3, 12])
def test_a_rule_may_shift_an_array_of_its_state(length):
    def update(params, state, t):
        errors = state.w.at[1:].set(state.w[:-1]).at[0].set(t.rho * gtd.td_error(state.theta, t))
        return gtd.State(state.theta + params.alpha * errors[-1] * t.phi, errors)

    def init(params, theta):
        return gtd.State(theta, jnp.zeros(length))

    delayed = gtd.Algorithm("delayed", gtd.hyperparameters("alpha"), init, update)
    problem, options = gtd.problems.random_walk(), {"steps": 60, "metrics": "weights"}
    expected = run(delayed, {"alpha": 0.1}, problem, 1, **options).state.theta
    found = sweep(delayed, problem, {"alpha": 0.1}, seeds=[1], **options).weights_final[0]
    assert expected.any()
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_replay_credits_the_action_that_was_taken():
    policy = [[0.5, 0.5]]
    bandit = gtd.problems.from_arrays(np.ones((1, 2, 1)), [[2, -1]], 0, policy, policy, [[1.0]], 0)
    learner = gtd.with_replay(gtd.deep.td(gtd.networks.linear()), buffer_size=50, batch_size=8)
    learner = dataclasses.replace(learner, values="action")
    result = sweep(learner, bandit, {"alpha": 0.2}, seeds=2, steps=300, metrics=[], weights=True)
    np.testing.assert_allclose(result.theta, [[2, -1]] * 2, atol=1e-3)
