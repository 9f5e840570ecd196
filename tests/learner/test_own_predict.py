"""A learner with a `predict` of its own is scored by it, and an agent acts by it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import mdp_arrays, run, sweep

HYPER = {"alpha": 0.1}


def unit(x):
    return x / jnp.linalg.norm(x)


def update(params, state, t):
    return gtd.td.update(params, state, t.replace(phi=unit(t.phi), next_phi=unit(t.next_phi)))


NORMALISING = gtd.Algorithm(
    "normalising", gtd.td.params, gtd.td.init, update, predict=lambda s, x: unit(x) @ s.theta
)
# Its values are twice θ·φ, so it is TD on features of twice the size.
DOUBLING = gtd.from_parts(
    "doubling",
    theta=lambda params, s, t, e: gtd.td_error(2 * s.theta, t) * 2 * e.vector,
    trace=gtd.traces.standard,
    predict=lambda state, x: 2 * x @ state.theta,
)
ROWS = 5 + np.sin(np.arange(300)[:, None] / [3, 5, 7])


def same(mine, plain):
    for name in mine.data_vars:
        np.testing.assert_allclose(mine[name], plain[name], rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("discounts", [0.5, [0.5, 0.8]], ids=["one", "horde"])
def test_on_a_stream_it_scores_as_td_does_on_normalised_rows(discounts, tmp_path):
    options = {
        "seeds": 1,
        "steps": 99,
        "metrics": ["return_error", "predictions", "value", "rmsve"],
    }
    raw, normalised = (
        gtd.problems.from_stream(ROWS, ROWS[:, 0], discounts, features=features)
        for features in (lambda x: x, unit)
    )
    mine = sweep(NORMALISING, raw, HYPER, keep_state=True, **options)
    plain = sweep(gtd.td, normalised, HYPER, keep_state=True, **options)
    same(mine, plain)
    same(
        sweep(NORMALISING, raw, HYPER, state=mine, **options),
        sweep(gtd.td, normalised, HYPER, state=plain, **options),
    )
    np.testing.assert_allclose(gtd.state_of(mine, NORMALISING).theta, plain["state.theta"][0], 1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:this sweep runs on XLA")
@pytest.mark.parametrize("action_values", [False, True])
def test_on_a_finite_problem_every_error_is_that_of_its_values(action_values):
    arrays = mdp_arrays(action_values=action_values)
    doubled = gtd.problems.from_arrays(**arrays | {"features": 2 * arrays["features"]})
    options = {"seeds": 2, "steps": 30, "metrics": ["rmsve", "rmspbe", "rmsbe", "neu", "value"]}
    mine = sweep(DOUBLING, gtd.problems.from_arrays(**arrays), HYPER, **options)
    same(mine, sweep(gtd.td, doubled, HYPER, **options))


@pytest.mark.slow
@pytest.mark.parametrize("combine", [lambda rule: rule, gtd.with_replay], ids=["plain", "replay"])
def test_an_agent_acts_by_it(combine):
    arrays = mdp_arrays(action_values=True, time_limit=9)
    doubled = gtd.problems.from_arrays(**arrays | {"features": 2 * arrays["features"]})
    options = {"seeds": 2, "steps": 30, "metrics": ["episode_return", "rmsve"]}
    mine, plain = (gtd.agent(combine(rule), gtd.policies.softmax) for rule in (DOUBLING, gtd.td))
    same(
        sweep(mine, gtd.problems.from_arrays(**arrays), HYPER, **options),
        sweep(plain, doubled, HYPER, **options),
    )


def test_an_actor_follows_its_td_error():
    def actor(critic, **options):
        agent = gtd.actor_critic(critic, gtd.networks.linear(), **options)
        hyper = HYPER | {"actor_alpha": 0.1}
        return run(agent, hyper, gtd.problems.random_walk(), steps=30).state.actor

    expected = actor(gtd.td, critic_features=lambda x: 2 * x)
    assert expected.any()
    np.testing.assert_allclose(actor(DOUBLING), expected, atol=1e-6)


def test_predict_takes_a_stack_or_sparse_features_and_outlasts_a_copy():
    state = gtd.State(jnp.array([1.0, 2.0]))
    copy = dataclasses.replace(NORMALISING, label="Copy")
    assert jax.jit(copy.predict)(state, 3 * np.eye(2)).tolist() == [1, 2]
    assert copy.predict(state, gtd.Sparse(jnp.array([1]), jnp.array([5.0]), 2)) == 2


def test_what_needs_linear_values_is_refused():
    problem = gtd.problems.random_walk()
    with pytest.raises(ValueError, match="predict of its own"):
        gtd.exact.stability(DOUBLING, HYPER, problem)
    with pytest.raises(ValueError, match="predict of its own"):
        run(DOUBLING, HYPER, gtd.problems.many_predictions([problem, problem]), steps=1)
    with pytest.raises(ValueError, match="is for linear weights"):
        gtd.with_network(DOUBLING, gtd.networks.mlp([4]))
