"""Exact analysis with traces, against closed forms and long runs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import exact, problems
from tests.helpers import mdp_arrays, near, one_state, sweep

ARRAYS, LAM, GAMMA, EYE = mdp_arrays(2), 0.7, 0.8, np.eye(4)
PROBLEM, SETTING = problems.from_arrays(**ARRAYS), {"alpha": 0.5, "lam": LAM}
PI, MU, PHI = ARRAYS["target"], ARRAYS["behaviour"], ARRAYS["features"]


def moves(weights):
    return np.einsum("sa,sat->st", weights, ARRAYS["transitions"])


def closed_form(kept=PI, learned=PI, emphatic=False):
    """A and b, where a trace goes on with the weights `kept` and a step counts with `learned`."""
    d = np.linalg.matrix_power(moves(MU), 500)[0]
    if emphatic:
        d = LAM * d + (1 - LAM) * d @ np.linalg.inv(EYE - GAMMA * moves(PI))
    left = PHI.T * d @ np.linalg.inv(EYE - GAMMA * LAM * moves(kept))
    reward = np.einsum("sa,sat,sat->s", learned, ARRAYS["transitions"], ARRAYS["rewards"])
    return left @ (np.diag(learned.sum(axis=1)) - GAMMA * moves(learned)) @ PHI, left @ reward


class CustomState(NamedTuple):
    theta: jax.Array
    z: jax.Array
    last_rho: jax.Array
    last_discount: jax.Array


def own_rule(accumulate=jnp.add, direction=lambda z: z):
    """TD(λ) as a user might write it, with the ratio kept outside the trace."""

    def update(params, state, t):
        z = accumulate(t.phi, state.last_discount * state.last_rho * params.lam * state.z)
        theta = state.theta + params.alpha * t.rho * gtd.td_error(state.theta, t) * direction(z)
        return CustomState(theta, z, t.rho, t.discount)

    params = gtd.hyperparameters("alpha", "lam")
    return gtd.Algorithm("own", params, lambda params, x: CustomState(x, 0 * x, 0.0, 0.0), update)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "form"),
    [
        (gtd.td, {}),
        (own_rule(), {}),
        (gtd.etd, {"emphatic": True}),
        (gtd.tree_backup, {"kept": PI * MU}),
        (gtd.vtrace, {"kept": np.minimum(PI, MU), "learned": np.minimum(PI, MU)}),
    ],
    ids=lambda argument: getattr(argument, "name", ""),
)
def test_closed_forms(algorithm, form):
    (A, b), stability = closed_form(**form), exact.stability(algorithm, SETTING, PROBLEM)
    np.testing.assert_allclose(stability.fixed_point, np.linalg.solve(A, b), rtol=1e-9)
    expected = np.sort_complex(np.linalg.eigvals(-0.5 * A))[::-1]
    np.testing.assert_allclose(stability.eigenvalues, expected, rtol=1e-9)
    assert (stability.mean_stable, stability.growth_rate) == (True, near(expected[0].real))
    assert (stability.mean_square_radius, stability.mean_square_stable) == (None, None)
    assert "unknown" in repr(stability)


@pytest.mark.parametrize("name", ["gtd2", "gq_plus", "htd", "proximal_gtd2", "true_online_tdc"])
@pytest.mark.slow
def test_gradient_rules_rest_where_td_does(name):
    stability = exact.stability(getattr(gtd, name), SETTING, PROBLEM)
    np.testing.assert_allclose(stability.fixed_point, np.linalg.solve(*closed_form()), rtol=1e-8)
    if name in ("gq_plus", "true_online_tdc"):
        assert stability.growth_rate == near(exact.stability(gtd.tdc, SETTING, PROBLEM).growth_rate)


@pytest.mark.slow
def test_the_variance_of_a_trace():
    radius = np.abs(np.linalg.eigvals(GAMMA**2 * moves(PI**2 / MU))).max()
    assert exact.stability(gtd.td, SETTING, PROBLEM).trace_radius == near(LAM**2 * radius)
    assert exact.stability(gtd.etd, SETTING, PROBLEM).trace_radius == near(radius)
    grid = exact.sweep(gtd.td, problems.baird(), {"alpha": 1, "lam": [0, 0.38, 0.39, 1]})
    np.testing.assert_allclose(grid.trace_radius, 7 * (0.99 * grid.lam) ** 2)
    assert grid.trace_variance_finite.values.tolist() == [True, True, False, False]
    assert grid.mean_stable.values.tolist() == [False, False, False, True]
    assert grid.mean_square_radius.isnull().all()
    assert "mean_square_stable" not in grid
    assert "mean_square_stable" in grid.attrs["unknown"]
    # Its ratios are large, but its episodes are short.
    assert exact.stability(gtd.etd, SETTING, problems.collision(0)).trace_radius == 0


def test_a_trace_without_a_mean_is_unstable_if_it_is_read():
    grid = exact.sweep(gtd.etd, one_state(), {"alpha": 1, "lam": [0.5, 1], "followon_decay": 1})
    assert grid.mean_stable.values.tolist() == [False, True]
    assert not grid.trace_variance_finite.any()
    np.testing.assert_allclose(grid.fixed_point, [[np.nan], [10]])


def test_what_is_not_affine_in_its_trace_is_refused():
    for rule in (own_rule(accumulate=jnp.maximum), own_rule(direction=lambda z: z.clip(-50, 50))):
        with pytest.raises(ValueError, match="not affine"):
            exact.stability(rule, SETTING, PROBLEM)
    with pytest.raises(ValueError, match="unknown"):
        exact.expected_mspbe(gtd.td, SETTING, PROBLEM, steps=5)


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "by_action", "time_limit"),
    [("etd", False, None), ("tree_backup", False, 3), ("vtrace", False, None), ("tdc", True, 4)],
)
def test_long_runs_follow_the_expected_weights_to_the_fixed_point(name, by_action, time_limit):
    terminal = np.random.default_rng(1).uniform(size=(4, 2, 4)) < 0.2
    arrays = mdp_arrays(2, n=2, action_values=by_action, terminal=terminal, initial_weights=[2, -2])
    problem, algorithm = problems.from_arrays(**arrays, time_limit=time_limit), getattr(gtd, name)
    setting, steps = {"alpha": 5e-4, "lam": LAM}, 400_000
    result = sweep(algorithm, problem, setting, seeds=100, steps=steps, metrics="weights")
    expected = exact.expected_weights(algorithm, setting, problem, steps=steps)
    np.testing.assert_allclose(
        result.weights.mean("seed")[1:], expected[result.step[1:] - 1], atol=0.02
    )
    limit = exact.stability(algorithm, setting, problem).fixed_point
    later = exact.expected_weights(algorithm, setting | {"alpha": 0.05}, problem, steps=100_000)
    np.testing.assert_allclose(later[-1], limit, atol=1e-6)


def test_the_expected_weights_of_one_step_rules_are_exact_at_any_step_size():
    setting = {"alpha": 0.3}
    result = sweep(gtd.tdc, PROBLEM, setting, seeds=8000, steps=20, metrics="weights")
    expected, sampled = (
        exact.expected_weights(gtd.tdc, setting, PROBLEM, steps=20),
        result.weights[:, 1:],
    )
    assert (abs(sampled.mean("seed") - expected) < 4 * sampled.std("seed") / np.sqrt(8000)).all()
    lines, _ = gtd.plot.trajectories(result, expected=expected).get_legend_handles_labels()
    np.testing.assert_array_equal(lines[1].get_ydata(), expected[:, 1])
