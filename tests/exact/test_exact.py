import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gtd_jax as gtd
from gtd_jax import exact, problems
from gtd_jax.exact import moments
from tests.helpers import mdp_arrays, named, near, sweep, user_algorithm, walk

ALPHA = {"alpha": 0.01}
PROBLEMS = {
    "baird": problems.baird(),
    "baird actions": problems.baird(action_values=True),
    "two actions": problems.from_arrays(
        np.ones((1, 2, 1)), np.zeros((1, 2, 1)), 0.99, [[0.9, 0.1]], [[0, 1]], [[[1], [2]]], [1]
    ),
}


@pytest.mark.parametrize(
    ("problem", "name", "eta"),
    [
        *[("baird", name, np.inf) for name in ("bs_gtd", "bs_gtd2")],
        *[("baird", name, 0) for name in ("gtd", "gtd2")],
        ("baird", "tdc", 0.142),
        *[("baird actions", name, 0) for name in ("gq_neu", "gq2")],
        *[("baird actions", name, 0.081) for name in ("gq", "tdgq", "gq+")],
        *[("baird actions", name, 0.10) for name in ("ab", "hybrid_gq")],
        *[("baird actions", name, 1.28) for name in ("factored_gq", "double_factored_gq")],
        *[("two actions", name, 8.6) for name in ("ab", "hybrid_gq")],
        ("two actions", "gq", 0.675),
    ],
)
@pytest.mark.release
def test_smallest_stable_eta(problem, name, eta):
    assert exact.smallest_stable_eta(named(name), ALPHA, PROBLEMS[problem]) == near(eta, rel=0.02)


def test_td_diverges_on_baird_and_neutral_directions_do_not_count():
    assert not exact.stability(gtd.td, ALPHA, PROBLEMS["baird"]).mean_stable
    assert not exact.stability(gtd.expected_sarsa, ALPHA, PROBLEMS["baird actions"]).mean_stable
    stability = exact.stability(gtd.brm, ALPHA, PROBLEMS["baird"])
    assert stability.mean_stable
    assert stability.mean_square_radius < 1
    assert (stability.eigenvalues == 0).sum() == 1
    np.testing.assert_allclose(PROBLEMS["baird"].features @ stability.fixed_point, 0, atol=1e-7)


@pytest.mark.parametrize(
    ("algorithm", "policies", "params", "mean", "radius"),
    [
        (gtd.gq, (0.5, 0.1), {"alpha": 0.25, "eta": 1}, 0.016413, 0.994567),
        (user_algorithm(), (0.5, 0.1), {"alpha": 0.25, "eta": 1}, 0.016413, 0.994567),
        (gtd.hybrid_gq, (0.4, 0.7), {"alpha": 0.1, "eta": 0.5}, 0.008669, 0.997344),
    ],
)
@pytest.mark.parametrize("always_dense", [0, 500])
def test_published_curves_and_radii(
    algorithm, policies, params, mean, radius, always_dense, monkeypatch
):
    monkeypatch.setattr(moments, "_ALWAYS_DENSE", always_dense)
    problem = walk("dependent", *policies)
    curve = exact.expected_mspbe(algorithm, params, problem, steps=200)
    assert (curve.shape, curve.dtype) == ((200,), np.float64)
    assert curve.mean() == near(mean, abs=1e-6)
    assert exact.stability(algorithm, params, problem).mean_square_radius == near(radius, abs=1e-6)


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "by_action", "time_limit"),
    [
        ("tdc", False, None),
        ("brm_double", False, None),
        ("htd", False, 3),
        ("sarsa", True, None),
        ("sarsa", True, 2),
        ("tdgq+", True, None),
    ],
)
def test_expected_errors_match_sampled_means(name, by_action, time_limit):
    terminal = np.random.default_rng(1).uniform(size=(4, 2, 4)) < 0.2
    arrays = mdp_arrays(
        len(name), action_values=by_action, terminal=terminal, initial_weights=np.ones(3)
    )
    problem, params = problems.from_arrays(**arrays, time_limit=time_limit), {"alpha": 0.2}
    result = sweep(
        named(name), problem, params, seeds=20_000, steps=30, metrics=["rmspbe", "rmsve"]
    )
    for metric, function in [("rmspbe", exact.expected_mspbe), ("rmsve", exact.expected_msve)]:
        squares = result[metric].values[:, 1:].astype(float) ** 2
        gap = np.abs(squares.mean(axis=0) - function(named(name), params, problem, steps=30))
        assert (gap < 4.5 * squares.std(axis=0) / np.sqrt(len(squares))).all()


def test_the_radius_is_the_rate_of_the_expected_curve():
    problem, params = problems.baird(), {"alpha": 0.01}
    curve = exact.expected_mspbe(gtd.td, params, problem, steps=8000)
    assert curve[-1] / curve[-2] == near(
        exact.stability(gtd.td, params, problem).mean_square_radius, abs=1e-6
    )
    assert exact.expected_mspbe(gtd.td, {"alpha": 50.0}, problem, steps=500)[-1] == np.inf


def test_eigenvalues_and_own_fixed_points():
    arrays = mdp_arrays(action_values=True)
    problem = problems.from_arrays(**arrays)
    on_policy = problems.from_arrays(**arrays | {"target": arrays["behaviour"]})
    np.testing.assert_allclose(
        exact.stability(gtd.gq2, ALPHA, problem).fixed_point, problem.td_fixed_point
    )
    np.testing.assert_allclose(
        exact.stability(gtd.sarsa, ALPHA, problem).fixed_point, on_policy.td_fixed_point
    )
    stability = exact.stability(gtd.td, ALPHA, PROBLEMS["two actions"])
    np.testing.assert_allclose(stability.eigenvalues, [0.01 * (0.9 * 0.98 + 0.1 * 2 * -0.02)])


def test_stop_gradient_does_not_hide_an_affine_update():
    hidden, problem = user_algorithm(jax.lax.stop_gradient), walk("dependent", target=0.2)
    actual, reference = (exact.stability(a, ALPHA, problem) for a in (hidden, gtd.tdc))
    np.testing.assert_allclose(actual.eigenvalues, reference.eigenvalues, atol=1e-10)


@pytest.mark.parametrize(
    ("algorithm", "params"),
    [
        (gtd.lspe, {}),
        (gtd.with_optimizer(gtd.td, optax.rmsprop), ALPHA),
        (gtd.lstd, {}),
        (gtd.with_optimizer(gtd.td, optax.adam), ALPHA),
        (user_algorithm(lambda delta: jnp.clip(delta, -1e12, 1e12)), ALPHA),
        (user_algorithm(jnp.sign), ALPHA),
    ],
)
def test_an_update_that_is_not_affine_is_refused(algorithm, params):
    with pytest.raises(ValueError, match="not affine"):
        exact.stability(algorithm, params, problems.random_walk())


def test_a_problem_that_is_too_large_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"too large.*200 states.*600 weights"):
        exact.stability(gtd.tdc, ALPHA, problems.random_mdp(states=200, features=300))
    with pytest.raises(ValueError, match="one prediction"):
        exact.stability(gtd.tdc, ALPHA, problems.rooms())


def test_the_grid_holds_the_single_answers():
    grid = gtd.problem_grid(walk, features="dependent", target=[0.9, 0.1])
    result = exact.sweep(gtd.gq, grid, {"eta": [2, 1], "alpha": [0.25, 3]}, steps=200)
    assert result.mspbe.dims == ("target", "eta", "alpha", "step")
    cell = result.sel(target=0.1, alpha=0.25, eta=1)
    assert cell.mspbe_mean == near(0.016413, abs=1e-6)
    assert cell.mean_square_radius == near(0.994567, abs=1e-6)
    assert result.mean_stable.all()
    assert (result.mean_square_stable == (result.alpha < 1)).all()


def test_step_sizes_are_found_by_what_they_do():
    params = gtd.hyperparameters("fast", "slow")

    def update(p, state, t):
        return gtd.tdc.update(gtd.tdc.params(alpha=1.0), state, t)._replace(
            theta=gtd.tdc.update(gtd.tdc.params(p.slow), state, t).theta,
            w=gtd.tdc.update(gtd.tdc.params(p.fast), state, t).w,
        )

    mine = dataclasses.replace(
        gtd.tdc, params=params, update=update, init=lambda p, x: gtd.State(x, 0 * x)
    )
    verdicts = [
        exact.stability(mine, params(fast, 0.01), PROBLEMS["baird"]).mean_stable
        for fast in (0.001, 0.002)
    ]
    assert verdicts == [False, True]


def test_a_faint_growing_mode_is_found_at_any_step_size():
    regularized, setting = gtd.regularize(gtd.tdgq), {"eta": 0.25, "reg": 2**-8}
    rates = [
        exact.stability(
            algorithm, setting | {"alpha": alpha}, PROBLEMS["baird actions"]
        ).growth_rate
        / alpha
        for algorithm in (gtd.tdrc, regularized, gtd.recompute_td_error(regularized))
        for alpha in (1, 0.001)
    ]
    assert rates[0] > 0
    np.testing.assert_allclose(rates, rates[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("rewards", "verdicts"),
    [([1, 1], (False, False)), ([1, -1], (True, False)), ([0, 0], (True, True))],
)
def test_weights_that_drift_or_wander_for_ever_are_not_stable(rewards, verdicts):
    half = [[0.5, 0.5]]
    problem = problems.from_arrays(np.ones((1, 2, 1)), [rewards], 0.9, half, half, [[1]], 0)
    adder = gtd.from_parts("adder", theta=lambda params, state, t, e: t.reward * e.vector)
    stability = exact.stability(adder, ALPHA, problem)
    assert (stability.mean_stable, stability.mean_square_stable) == verdicts


def test_a_mode_is_found_whatever_the_units_of_its_feature():
    arrays = mdp_arrays()
    problem = problems.from_arrays(**arrays | {"features": arrays["features"] * [1, 1e-4, 1e3]})
    assert np.count_nonzero(exact.stability(gtd.td, ALPHA, problem).eigenvalues) == 3
