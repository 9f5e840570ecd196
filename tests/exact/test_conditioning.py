"""Features that are nearly dependent give slow modes, which rounding must not lose or make up."""

import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import exact, problems
from tests.exact.test_units import ARRAYS, long_horizon
from tests.helpers import mdp_arrays, near


def mixed(gap):
    """Gives a problem with nearly dependent features, and the matrix that mixed them."""
    mixing = np.array([[1, 0, 1], [0, 1, -2], [0, 0, gap]])
    return problems.from_arrays(**ARRAYS | {"features": ARRAYS["features"] @ mixing}), mixing


@pytest.mark.parametrize("gap", [1e-2, 1e-3, 1e-4])
def test_gtd_keeps_its_fixed_point_though_it_squares_the_condition_number(gap):
    problem, mixing = mixed(gap)
    stability = exact.stability(gtd.gtd, {"alpha": 0.1}, problem)
    assert stability.mean_stable is True
    plain = problems.from_arrays(**ARRAYS).td_fixed_point
    np.testing.assert_allclose(mixing @ stability.fixed_point, plain, rtol=1e-4)


@pytest.mark.parametrize("gap", [1e-2, 1e-3, 1e-4])
def test_the_slowest_rate_of_gtd_is_found_below_the_rounding_of_the_others(gap):
    """The determinant of [[0, Aᵀ], [−A, −I]] is det(A)², and the mixing scales det(A) by gap²."""

    def determinant(gap):
        return exact.stability(gtd.gtd, {"alpha": 1}, mixed(gap)[0]).eigenvalues.prod().real

    assert determinant(gap) / gap**4 == near(determinant(1), rel=1e-4, abs=0)


def test_gtd2_finds_the_values_of_a_very_long_horizon():
    problem = long_horizon(1e-9)
    stability = exact.stability(gtd.gtd2, {"alpha": 0.1}, problem)
    assert stability.mean_stable is True
    np.testing.assert_allclose(stability.fixed_point, problem.true_values, rtol=1e-4)


def about_an_offset(seed, spread):
    """Two features on three states, whose span does not depend on the spread."""
    arrays = mdp_arrays(seed, states=3, n=1)
    features = np.column_stack([np.ones(3), 1 + spread * arrays["features"]])
    return problems.from_arrays(**arrays | {"target": arrays["behaviour"], "features": features})


@pytest.mark.parametrize("seed", range(4))
def test_gtd2_stays_stable_and_finds_the_values_at_the_edge_of_dependence(seed):
    """GTD2 is stable in the mean on any problem. Here only one of θ and w may seem dependent."""
    plain = about_an_offset(seed, 1)
    independent = plain.features @ plain.td_fixed_point
    dependent = about_an_offset(seed, 0).td_fixed_point.sum()
    known = []
    for spread in np.geomspace(1e-7, 1e-4, 25):
        problem = about_an_offset(seed, spread)
        stability = exact.stability(gtd.gtd2, {"alpha": 0.02}, problem)
        assert stability.mean_stable is not False
        values = problem.features @ stability.fixed_point
        known.append(np.isfinite(values).all())
        if known[-1]:
            assert min(abs(values - independent).max(), abs(values - dependent).max()) < 0.01
    assert np.mean(known) > 0.7
