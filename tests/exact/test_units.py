"""No exact answer depends on the units of the features or of the rewards."""

import jax
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import exact, problems
from gtd_jax.exact import slow_moments
from tests.helpers import mdp_arrays, near, one_state, user_algorithm

ARRAYS = mdp_arrays()
UNITS = [[1, 1e-8, 1e7], [1e9, 1, 1], [1e-10] * 3, [1e10] * 3]


def small_step(units):
    return {"alpha": 0.01 / np.max(units) ** 2}


def two_loops(units, rewards=(0, 0), **options):
    """Each action has a feature. The first's weight grows, and the second's shrinks."""
    features = np.array([[[1, 0], [2, 0], [0, 1]]]) * units
    behaviour, target = [[0.8, 0.1, 0.1]], [[0, 1, 0]]
    paid = [[rewards[0], rewards[0], rewards[1]]]
    return problems.from_arrays(
        np.ones((1, 3, 1)), paid, 0.9, behaviour, target, features, [1], **options
    )


@pytest.mark.parametrize("units", [(1, 1), (1, 1e6), (1e-9, 1), (1e-15, 1e15), (1e9, 1)])
def test_a_growing_mode_is_found_beside_any_other(units):
    setting = small_step(units)
    stability = exact.stability(gtd.td, setting, two_loops(np.array(units)))
    rates = np.array([0.8 * (1.8 - 1) + 0.1 * 2 * (1.8 - 2), -0.1])
    np.testing.assert_allclose(stability.eigenvalues, setting["alpha"] * rates * np.square(units))
    assert (stability.mean_stable, stability.mean_square_stable) == (False, False)


@pytest.mark.parametrize("algorithm", [gtd.td, gtd.gtd2, gtd.gtd, gtd.tdrc], ids=lambda a: a.name)
def test_the_fixed_point_follows_the_units(algorithm):
    arrays = ARRAYS | {"target": ARRAYS["behaviour"], "initial_weights": np.ones(3)}
    plain = problems.from_arrays(**arrays).td_fixed_point
    for units, reward_unit in zip(UNITS, [1, 1e-12, 1e12, 1e-6], strict=True):
        scaled = {
            "features": arrays["features"] * units,
            "rewards": arrays["rewards"] * reward_unit,
        }
        stability = exact.stability(
            algorithm, small_step(units), problems.from_arrays(**arrays | scaled)
        )
        assert stability.mean_stable
        assert stability.eigenvalues.all()
        np.testing.assert_allclose(stability.fixed_point * units / reward_unit, plain, rtol=1e-7)


@pytest.mark.parametrize("units", UNITS)
def test_the_product_of_the_eigenvalues_is_the_determinant(units):
    def product(units):
        problem = problems.from_arrays(**ARRAYS | {"features": ARRAYS["features"] * units})
        return exact.stability(gtd.gtd2, {"alpha": 1}, problem).eigenvalues.prod().real

    assert product(units) / np.prod(units) ** 4 == near(product(1), rel=1e-9, abs=0)


@pytest.mark.parametrize("units", [[1e8, 1, 1e8, 1e8], [1, 1e-7, 1e7, 1], [1e-8, 1, 1e-8, 1]])
def test_dependent_features_stay_neutral(units):
    features = np.column_stack([ARRAYS["features"], ARRAYS["features"] @ [1, 0, -2]]) * units
    problem = problems.from_arrays(**ARRAYS | {"features": features})
    stability = exact.stability(gtd.gtd2, small_step(units), problem)
    assert (stability.mean_stable, stability.mean_square_stable) == (True, True)
    assert np.count_nonzero(stability.eigenvalues) == 6
    values = ARRAYS["features"] @ problems.from_arrays(**ARRAYS).td_fixed_point
    np.testing.assert_allclose(features @ stability.fixed_point, values, rtol=1e-7)


@pytest.mark.parametrize(("units", "reward"), [((1, 1), 1e-20), ((1e-12, 1), 1), ((1, 1), 1e20)])
def test_weights_that_drift_are_found_in_any_units(units, reward):
    adder = gtd.from_parts("adder", theta=lambda params, state, t, e: t.reward * e.vector)
    problem = two_loops(np.array(units), (reward, 0), initial_weights=[1, 1])
    stability = exact.stability(adder, {"alpha": 0.1}, problem)
    assert (stability.mean_stable, stability.fixed_point) == (False, None)


def test_large_rewards_do_not_hide_what_is_behind_stop_gradient():
    problem = problems.from_arrays(**ARRAYS | {"rewards": 1e20 * ARRAYS["rewards"]})
    hidden, plain = (
        exact.stability(algorithm, {"alpha": 0.1}, problem).eigenvalues
        for algorithm in (user_algorithm(jax.lax.stop_gradient), gtd.tdc)
    )
    np.testing.assert_allclose(hidden, plain, rtol=1e-9)


CONSTANTS = {
    "one-hot": np.eye(4),
    "bias": np.column_stack([ARRAYS["features"][:, :2], np.ones(4)]),
    "dependent": np.column_stack([np.eye(4)[:, :2], [0, 0, 1, 1], np.ones(4)]),
}
NOISY = gtd.from_parts(
    "noisy", theta=lambda params, state, t, e: (3 * t.reward - t.phi) * t.phi * state.theta
)


def average_reward(features, **changes):
    arrays = ARRAYS | {"target": ARRAYS["behaviour"], "discount": 1, "features": features}
    return problems.from_arrays(**arrays | changes)


@pytest.mark.parametrize("name", CONSTANTS)
@pytest.mark.parametrize("exponents", [[9] * 4, [7.2] * 4, [1, 2.4, 5.3, 6], [0.5, 2, 8.3, 12]])
def test_large_features_that_span_a_constant_do_not_hide_the_average_reward(name, exponents):
    units = 10.0 ** np.array(exponents[: CONSTANTS[name].shape[1]])
    features = CONSTANTS[name] * units
    problem = average_reward(features)
    stability = exact.stability(gtd.differential_td, small_step(units), problem)
    assert (stability.mean_stable, stability.mean_square_stable) == (True, True)
    assert np.count_nonzero(stability.eigenvalues) == np.linalg.matrix_rank(CONSTANTS[name])
    assert np.isfinite(stability.fixed_point).all()


@pytest.mark.parametrize("unit", [1, 1e4, 1e9])
def test_the_average_reward_keeps_its_rate_and_its_share_of_the_weights(unit):
    problem = average_reward(unit * np.eye(4))
    stability = exact.stability(gtd.differential_td, {"alpha": 1, "eta": 2}, problem)
    # Each step moves r̄ by η times the sum of θ's moves over the unit, and both start at 0.
    assert 2 * stability.fixed_point.sum() / unit == near(problem.average_reward, rel=1e-9)
    if unit > 1:  # The values settle first, and then r̄ does, at the rate αη.
        assert stability.growth_rate == near(-2, rel=1e-6)


@pytest.mark.parametrize("unit", [1, 1e-4, 1e-9])
@pytest.mark.parametrize(("alpha", "stable"), [(0.1, True), (0.3, False)])
def test_noise_that_is_too_slow_to_show_in_the_radius_still_counts(unit, alpha, stable):
    """θ is multiplied by 1 − αu² ± 3αu, so its square grows by αu²(9α − 2 + αu²) per step."""
    half, moves = np.full((2, 2), 0.5), np.full((2, 2, 2), 0.5)
    problem = problems.from_arrays(moves, [[1, -1]] * 2, 0.9, half, half, [[unit]] * 2, half[0])
    stability = exact.stability(NOISY, {"alpha": alpha}, problem)
    assert (stability.mean_stable, stability.mean_square_stable) == (True, stable)


@pytest.mark.parametrize(("alpha", "stable"), [(0.1, True), (0.2, False)])
def test_slow_noise_counts_with_its_correlation(alpha, stable):
    """As above, but the sign persists, which doubles the 9α."""
    moves, one = np.array([[[0.6, 0.4]], [[0.4, 0.6]]]), [[1], [1]]
    for unit in (1e-3, 1e-9):  # The radius decides the first.
        problem = problems.from_arrays(moves, [[1], [-1]], 0.9, one, one, [[unit]] * 2, [0.5, 0.5])
        assert exact.stability(NOISY, {"alpha": alpha}, problem).mean_square_stable is stable


def test_states_that_never_meet_are_judged_apart():
    one = [[1], [1]]
    problem = problems.from_arrays(np.eye(2)[:, None], 1, 0.9, one, one, np.eye(2), [0.5, 0.5])
    assert exact.stability(gtd.td, {"alpha": 0.1}, problem).mean_square_stable is True


def test_a_small_eta_is_no_instability():
    problem = problems.from_arrays(**ARRAYS)
    result = exact.sweep(gtd.gtd2, problem, {"alpha": 1e-3, "eta": 10.0 ** np.arange(-14, -7)})
    assert result.mean_square_stable.values.tolist() == [True] * 7


def long_horizon(gap):
    return problems.from_arrays(**ARRAYS | {"discount": 1 - gap, "features": np.eye(4)})


def test_a_mode_that_is_lost_in_rounding_leaves_the_verdicts_unknown():
    """TDC's slowest rate is about (1 − γ)², and float64 holds 10⁻⁸ but not 10⁻¹⁸ beside 1."""
    found, lost = (exact.stability(gtd.tdc, {"alpha": 0.1}, long_horizon(g)) for g in (1e-4, 1e-9))
    assert (found.mean_stable, found.mean_square_stable) == (True, True)
    assert (lost.mean_stable, lost.mean_square_stable) == (None, None)
    assert np.isnan(lost.fixed_point).all()
    assert "mean_stable=unknown" in repr(lost)
    with pytest.raises(ValueError, match=r"unknown.*rounding"):
        exact.smallest_stable_eta(gtd.tdc, {"alpha": 0.1}, long_horizon(1e-9))


def test_a_sweep_marks_the_cells_that_are_unknown():
    grid = gtd.problem_grid(long_horizon, gap=[1e-4, 1e-9])
    result = exact.sweep(gtd.tdc, grid, {"alpha": [0.1, 5]})
    np.testing.assert_array_equal(result.mean_stable, [[1, 1], [np.nan, np.nan]])
    np.testing.assert_array_equal(result.mean_square_stable, [[1, 0], [np.nan, 0]])
    assert result.attrs["unknown"] == "fixed_point, mean_square_stable, mean_stable"
    known = exact.sweep(gtd.tdc, long_horizon(1e-4), {"alpha": [0.1, 5]})
    assert (known.mean_stable.dtype, known.mean_square_stable.dtype) == (bool, bool)
    assert "unknown" not in known.attrs


def test_a_radius_of_1_that_cannot_be_resolved_is_unknown(monkeypatch):
    # With α(1 − γ) = 2 the error changes its sign and keeps its size.
    assert exact.stability(gtd.td, {"alpha": 4}, one_state(discount=0.5)).mean_square_stable is None
    problem, setting = problems.from_arrays(**ARRAYS), {"alpha": 1e-15}
    assert exact.stability(gtd.td, setting, problem).mean_square_stable is True
    monkeypatch.setattr(slow_moments, "LARGEST_DENSE", 10)
    assert exact.stability(gtd.td, setting, problem).mean_square_stable is None
