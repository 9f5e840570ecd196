"""No exact answer depends on the units of the features or of the rewards."""

import jax
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import exact, problems
from tests.helpers import mdp_arrays, near, user_algorithm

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
