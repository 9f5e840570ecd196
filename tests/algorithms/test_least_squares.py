"""Each against a batch solution in float64, and its limit against the exact fixed point."""

import jax
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import exact, problems
from tests.helpers import mdp_arrays, random_stream, sweep

THETA, RIDGE, T = np.array([0.3, -0.2, 0.5, 0.1]), 0.4, random_stream(30)
DIFFERENCE = T.phi - T.discount[:, None] * T.next_phi


def history(algorithm, **setting):
    """θ before each step, and after the last."""
    params = algorithm.params(ridge=RIDGE, **setting)

    def step(state, t):
        return algorithm.update(params, state, t), state.theta

    last, before = jax.lax.scan(step, algorithm.init(params, THETA), T)
    return np.vstack([before, last.theta])


def fit(rows, targets, anchor=THETA):
    """The weighted ridge regression of the first so many steps."""
    weighted = rows[: len(targets)].T * T.rho[: len(targets)]
    matrix = RIDGE * np.eye(4) + weighted @ rows[: len(targets)]
    return np.linalg.solve(matrix, RIDGE * anchor + weighted @ targets)


def lambda_return(theta, first, end, lam):
    """The forward view from step `first`, cut off at `end`."""
    total, weight = T.phi[first] @ theta, 1.0
    for k in range(first, end):
        total += weight * (T.reward[k] - DIFFERENCE[k] @ theta)
        weight *= (lam or 0) * T.discount[k] * ~T.truncated[k] * T.rho[min(k + 1, 29)]
    return total


@pytest.mark.parametrize("lam", [None, 0.6])
def test_lspe_fits_the_returns_of_its_present_weights(lam, x64):
    thetas = history(gtd.lspe, lam=lam, alpha=1)
    for end in (1, 13, 30):
        targets = [lambda_return(thetas[end - 1], k, end, lam) for k in range(end)]
        np.testing.assert_allclose(thetas[end], fit(T.phi, targets), atol=1e-11)


@pytest.mark.parametrize("lam", [None, 0.6])
def test_fpkf_fits_the_returns_of_the_weights_of_their_time(lam, x64):
    thetas = history(gtd.fpkf, lam=lam, gain=1)
    targets = [lambda_return(thetas[k], k, 30, lam) for k in range(30)]
    np.testing.assert_allclose(thetas[-1], fit(T.phi, targets), atol=1e-11)


def test_kalman_td_fits_the_rewards(x64):
    np.testing.assert_allclose(history(gtd.kalman_td)[-1], fit(DIFFERENCE, T.reward), atol=1e-11)


def test_with_drift_it_is_the_posterior_mean_of_a_random_walk(x64):
    variance = 1 / RIDGE + 0.05 * np.arange(1, 31)
    rewards = np.minimum.outer(variance, variance) * (DIFFERENCE @ DIFFERENCE.T) + np.diag(
        1 / T.rho
    )
    expected = THETA + DIFFERENCE.T * variance @ np.linalg.solve(
        rewards, T.reward - DIFFERENCE @ THETA
    )
    np.testing.assert_allclose(history(gtd.kalman_td, drift=0.05)[-1], expected, atol=1e-11)


@pytest.mark.parametrize("by_action", [False, True])
@pytest.mark.parametrize(
    ("name", "same_limit", "setting"),
    [
        *[(name, gtd.td, setting) for name in ("lspe", "fpkf") for setting in ({}, {"lam": 0.6})],
        ("kalman_td", gtd.brm, {}),
    ],
)
@pytest.mark.release
def test_with_defaults_each_reaches_its_exact_fixed_point(name, same_limit, setting, by_action):
    problem = problems.from_arrays(**mdp_arrays(2, action_values=by_action))
    limit = exact.stability(same_limit, {"alpha": 1} | setting, problem).fixed_point
    result = sweep(getattr(gtd, name), problem, setting, seeds=8, steps=100_000, weights=True)
    assert np.abs(limit).max() > 0.2
    np.testing.assert_allclose(result.theta.mean("seed"), limit, atol=0.03)


@pytest.mark.parametrize("name", ["lspe", "fpkf", "kalman_td"])
@pytest.mark.slow
def test_float32_keeps_up_with_a_tiny_ridge_and_dependent_features(name):
    features = np.array([[1, 0, 1, 0], [0, 1, 1, 0], [1, 1, 2, 0], [2, 1, 3, 0]]) / 2
    problem, weights = problems.from_arrays(**mdp_arrays(2, features=features)), []
    for double in (False, True):
        with jax.enable_x64(double):
            options = {"seeds": 4, "steps": 20_000, "weights": True}
            weights.append(
                sweep(getattr(gtd, name), problem, {"ridge": 1e-6}, **options).theta.values
            )
    np.testing.assert_allclose(weights[0] @ features.T, weights[1] @ features.T, atol=1e-3)


@pytest.mark.slow
def test_the_defaults_survive_the_first_steps_on_baird():
    rules = [gtd.lspe, gtd.fpkf, gtd.kalman_td]
    for result in sweep(rules, problems.baird(), {}, seeds=30, steps=2000).values():
        assert not result.diverged.any()
