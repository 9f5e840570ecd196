import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import gtd_jax as gtd
from gtd_jax import deep, metrics, networks, problems
from gtd_jax.learner.encoder import NetworkEncoder
from tests.helpers import mdp_arrays, near, run, sweep

ERRORS = metrics.rmsve, metrics.rmsbe, metrics.rmspbe, metrics.neu
LINEAR = networks.linear()


def all_errors(problem, theta, network=None):
    return jax.jit(lambda theta: [error(problem, theta, network) for error in ERRORS])(theta)


@pytest.mark.parametrize(
    "make",
    [
        problems.baird,
        problems.boyan_chain,
        lambda: problems.collision().member(0),
        lambda: problems.random_walk_with_actions("dependent", target=0.2),
    ],
)
@pytest.mark.parametrize("double", [False, True])
def test_a_linear_network_has_the_linear_errors(make, double):
    problem = make()
    theta = np.random.default_rng(0).normal(size=problem.initial_weights.shape)
    with jax.enable_x64(double):
        actual, expected = all_errors(problem, theta[:, None], LINEAR), all_errors(problem, theta)
    np.testing.assert_allclose(actual, expected, rtol=1e-10 if double else 1e-4)


def test_an_output_per_action_is_a_block_of_features_per_action(x64):
    arrays = mdp_arrays(states=6)
    blocks = np.einsum("sn,ab->sanb", arrays["features"], np.eye(2)).reshape(6, 2, 6)
    theta = np.random.default_rng(0).normal(size=(3, 2))
    actual = all_errors(problems.from_arrays(**arrays), theta, LINEAR)
    expected = all_errors(problems.from_arrays(**arrays | {"features": blocks}), theta.ravel())
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


def test_the_errors_of_a_hidden_layer_by_their_definitions(x64):
    arrays, network = (
        mdp_arrays(states=12, n=2),
        networks.mlp([2], layer_norm=False, activation=jnp.tanh),
    )
    problem, theta = problems.from_arrays(**arrays), network.init(jax.random.key(0), np.ones(2), 1)
    flat, unravel = ravel_pytree(theta)

    def values(flat):
        return jax.vmap(network.apply, (None, 0))(unravel(flat), arrays["features"])[:, 0]

    chances = arrays["target"][..., None] * arrays["transitions"]
    v, slopes, d = values(flat), jax.jacobian(values)(flat), problem.visitation
    gaps = (chances * (arrays["rewards"] + 0.8 * v)).sum((1, 2)) - v
    fit = slopes @ np.linalg.lstsq(np.sqrt(d)[:, None] * slopes, np.sqrt(d) * gaps, rcond=None)[0]
    squares = d @ (v - problem.true_values) ** 2, d @ gaps**2, d @ fit**2
    np.testing.assert_allclose(all_errors(problem, theta, network)[:3], np.sqrt(squares), rtol=1e-7)


class Ring:
    """Four states with noisy moves, seen as a dict."""

    num_actions = 2

    def reset(self, key):
        return self._observe(jnp.int32(0))

    def step(self, key, state, action):
        state = (state + action + jax.random.bernoulli(key)) % 4
        return *self._observe(state), 1.0 * (state == 3), False, False

    def _observe(self, state):
        return state, {"bias": 1, "place": jax.nn.one_hot(state, 2)}


def ring_as_arrays(time_limit=None):
    moves = np.stack(
        [(np.roll(np.eye(4), a, 1) + np.roll(np.eye(4), a + 1, 1)) / 2 for a in (0, 1)], 1
    )
    rewards, features = np.broadcast_to(np.eye(4)[3], moves.shape), np.c_[np.ones(4), np.eye(4, 2)]
    policies = [[0.5, 0.5]] * 4, [[0.2, 0.8]] * 4
    return problems.from_arrays(moves, rewards, 0.7, *policies, features, 0, time_limit=time_limit)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.release
def test_estimates_on_an_environment_are_near_the_exact_errors(outputs):
    simulated = problems.from_environment(
        Ring(), discount=0.7, target=lambda _: jnp.array([0.2, 0.8])
    )
    theta = np.random.default_rng(1).normal(size=(3, outputs)) + 2
    for error in (metrics.rmsve, metrics.rmspbe):
        assert error(simulated, theta, LINEAR) == near(
            error(ring_as_arrays(), theta, LINEAR), rel=0.06
        )
    with pytest.raises(ValueError, match="cannot be estimated"):
        metrics.rmsbe(simulated, theta, LINEAR)


@pytest.mark.slow
def test_on_a_log_a_linear_network_has_the_linear_numbers():
    t, ended = jax.device_get(gtd.experience(ring_as_arrays(20), jax.random.key(0), steps=2000))
    log = problems.from_log(
        observations=t.phi,
        actions=1 * (t.target_prob > 0.5),
        rewards=t.reward,
        next_observations=t.next_phi,
        terminated=np.zeros(2000),
        truncated=ended,
        behaviour_prob=t.behaviour_prob,
        target=lambda _: jnp.array([0.2, 0.8]),
        discount=0.7,
    )
    actual, expected = (
        sweep(
            learner,
            log,
            {"alpha": 0.02},
            seeds=2,
            steps=500,
            curve_points=5,
            metrics=["rmspbe", "value"],
        )
        for learner in (deep.td(LINEAR), gtd.td)
    )
    np.testing.assert_allclose(actual.value, expected.value, rtol=1e-4)
    np.testing.assert_allclose(actual.rmspbe, expected.rmspbe, rtol=1e-3)
    assert actual.rmspbe.attrs["estimated"]
    # With many weights it would mostly measure noise, so a network has to ask for it.
    assert (log.with_encoder(NetworkEncoder, False).default_metrics, log.default_metrics) == (
        ("value",),
        ("rmspbe", "value"),
    )


@pytest.mark.slow
def test_a_run_reports_the_errors_of_its_own_weights_and_a_sweep_agrees():
    network, problem, hyper = networks.mlp([8]), problems.boyan_chain(), {"alpha": 3e-3, "lam": 0.5}
    learner, chosen = deep.tdrc(network), ["rmspbe", "rmsve", "value"]
    alone = run(learner, hyper, problem, 1, steps=300, metrics=chosen, curve_points=3)
    swept = sweep(learner, problem, hyper, seeds=2, steps=300, metrics=chosen, weights=True).sel(
        seed=1
    )
    theta = alone.state.theta
    assert alone.final["rmsve"] == near(metrics.rmsve(problem, theta, network), rel=1e-4)
    assert alone.final["value"] == near(
        problem.start @ jax.vmap(lambda x: network.apply(theta, x)[0])(problem.features), rel=1e-4
    )
    assert swept.rmsve_final < swept.rmsve.isel(step=0) * 0.75
    np.testing.assert_allclose(swept.theta, ravel_pytree(theta)[0], atol=1e-4)
    assert swept.rmspbe_mean.item() == near(alone.mean["rmspbe"], rel=1e-3)
