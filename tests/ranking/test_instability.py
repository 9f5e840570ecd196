"""The one test of stability that `rank` gives every rule."""

import functools
from threading import Event

import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax.problems.grid import as_grid
from gtd_jax.ranking import instability
from gtd_jax.running.options import Options
from gtd_jax.sweeping.settings import read_settings
from gtd_jax.sweeping.study import Study
from tests.helpers import near, sweep

rank = functools.partial(gtd.rank, progress=False, rivals=[], steps=100)
TIME = np.linspace(0, 1, 257)


def clipped_td(bound):
    def theta(params, state, t, e):
        return gtd.td_error(state.theta, t).clip(-bound, bound) * e.vector

    return gtd.from_parts("clipped", theta=theta)


def one_weight(discount, **options):
    """TD's weight grows above a discount of 5/6. Below it, the rewards keep it noisy."""
    behaviour, features = [[0.5, 0.5]], [[[1], [2]]]
    return gtd.problems.from_arrays(
        np.ones((1, 2, 1)), [[1, -0.4]], discount, behaviour, [[0, 1]], features, [1], **options
    )


@pytest.mark.slow
def test_slow_divergence_is_found_alike_with_and_without_a_clip():
    families = {"shrinks": one_weight(0.82), "grows": one_weight(0.84)}
    setting = {"alpha": 2**-10}
    modes = [gtd.exact.stability(gtd.td, setting, mdp).growth_rate for mdp in families.values()]
    assert modes[0] < 0 < modes[1] < 2e-5
    ranking = rank([gtd.td, clipped_td(1e4)], problems=families, hyper=setting)
    assert ranking.unstable.values.tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize(("alpha", "unstable"), [(0.5, False), (1.7, True)])
def test_a_step_can_be_too_large_for_a_rule_that_is_stable_in_the_mean(alpha, unstable):
    problem = one_weight(0.2, initial_weights=[5.0])
    exact = gtd.exact.stability(gtd.td, {"alpha": alpha}, problem)
    assert (exact.mean_stable, exact.mean_square_stable) == (True, not unstable)
    ranking = rank(gtd.td, problems=problem, hyper={"alpha": alpha})
    assert (ranking.unstable, ranking.unstable_at_small_step) == (unstable, 0)


def test_a_smaller_step_saves_only_the_problems_on_which_td_is_stable_in_the_mean():
    problems = [one_weight(discount, initial_weights=[5.0]) for discount in (0.9, 0.2, 0.2, 0.95)]
    ranking = rank(gtd.td, problems=problems, hyper={"alpha": 1.7})
    assert (ranking.unstable, ranking.unstable_at_small_step) == (1, 0.5)
    assert "100% unstable; 50% at a small step" in gtd.stats.table(ranking)
    lone = rank(gtd.td, problems=problems[:3], hyper={"alpha": 0.1})
    assert (lone.unstable, lone.unstable_at_small_step) == (1 / 3, 1 / 3)
    assert (lone.long_run < 1, lone.long_run_worst) == (True, np.inf)


def test_a_rule_that_sticks_at_a_huge_error_has_failed():
    def update(params, state, t):
        theta = state.theta + params.alpha * gtd.td_error(state.theta, t) * t.phi
        return gtd.State(theta.clip(-100, 100))

    boxed = gtd.Algorithm("boxed", gtd.hyperparameters("alpha"), lambda _, x: gtd.State(x), update)
    problem = one_weight(0.99)
    ranking = rank(boxed, problems=problem, hyper={"alpha": 0.01})
    at_start, at_clip = (gtd.metrics.rmspbe(problem, np.array([x])) for x in (0.0, 100.0))
    assert ranking.unstable == ranking.unstable_at_small_step == 1
    assert ranking.long_run == near(at_clip / at_start, rel=0.02)
    assert "ends at 470 times its start" in gtd.stats.table(ranking)


def test_noise_is_no_failure_of_a_run_that_starts_at_the_solution():
    problem = one_weight(0.2)
    solved = one_weight(0.2, initial_weights=problem.td_fixed_point)
    ranking = rank(gtd.td, problems=solved, hyper={"alpha": 0.1})
    assert (ranking.unstable, np.isnan(ranking.long_run)) == (0, True)


@pytest.mark.slow
def test_bounded_updates_that_spiral_outwards_are_unstable_under_any_metric():
    capped = gtd.Metric(lambda *at: gtd.metrics.rmsve(*at).clip(max=1), better="lower")
    rule = clipped_td(1)
    ranking = rank(rule, baseline=rule, problems=["baird"], hyper={"alpha": 2**-9}, metric=capped)
    assert ranking.unstable == 1


@pytest.mark.parametrize(
    ("curve", "spread", "unstable"),
    [
        (1 + TIME, 0.01, True),
        (np.exp(-100 * TIME) + 1e-3 * np.exp(4 * TIME), 0.3, True),  # far below its start
        (100 - 99 * np.exp(-100 * TIME), 3, False),  # noisy, and far above its start
        (2 - np.exp(-15 * TIME), 0, False),  # on its way to a worse solution
        (np.exp(-500 * TIME) + 1e-7 * TIME**2, 0, False),  # rounding
        (0 * TIME, 0, False),
    ],
)
def test_growth_is_told_from_noise(curve, spread, unstable):
    noise = np.exp(spread * np.random.default_rng(0).normal(size=(200, 2, len(TIME))))
    assert (instability.grows(curve * noise) == unstable).all()


def test_a_long_run_is_a_cell_of_a_sweep():
    problems, hyper = {"low": one_weight(0.2), "high": one_weight(0.5)}, {"alpha": [0.01, 0.1]}
    options = Options(10, None, "rmsve", 0, "auto")
    study = Study(gtd.td, as_grid(problems), read_settings(gtd.td, hyper), np.arange(2), options)
    curves = instability._curves(study, np.array([1, 0]), 1300, Event())
    cells = sweep(gtd.td, problems, hyper, seeds=4, steps=1300, curve_points=257).rmspbe.values
    np.testing.assert_allclose(curves, cells[[0, 1], [1, 0], 2:], rtol=1e-3, atol=1e-6)
