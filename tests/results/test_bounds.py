"""Bounds come from the metric, the problem or the caller, and every interval uses the same ones."""

import json

import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import stats
from gtd_jax.results import naming
from gtd_jax.running.resolved_metrics import BUILT_IN
from tests.helpers import DATA, sweep, walk

SEEDS = 4
UNSEEN = 1 - 0.025 ** (1 / SEEDS)


def cliff(time_limit):
    features = gtd.features.one_hot(48, 4)
    return gtd.problems.from_gymnasium(
        "CliffWalking-v1", discount=1, features=features, time_limit=time_limit
    )


@pytest.fixture(scope="module")
def lost():
    """No run reaches the goal within its time limit."""
    cliffs = gtd.problem_grid(cliff, time_limit=[5, 10])
    grid = {"alpha": [0.1, 0.2]}
    return sweep(gtd.agents.q_learning, cliffs, grid, seeds=SEEDS, steps=40, curve_points=3)


def tied_at(score, values):
    return values.copy(data=np.full(values.shape, score))


def ends(interval):
    return interval.low.item(), interval.high.item()


def test_a_finite_problem_bounds_its_returns():
    features = gtd.features.one_hot(16, 4)
    lake = gtd.problems.from_gymnasium("FrozenLake-v1", discount=1, features=features)
    assert lake.return_bounds == (0, 1)
    assert cliff(20).return_bounds == (-2000, -1)
    assert cliff(1).return_bounds == (-100, -1)
    assert cliff(None).return_bounds == (-np.inf, -1)


def test_each_problem_of_a_grid_has_its_own_bounds(lost):
    interval = stats.interval(lost.isel(alpha=0), "episode_length")
    np.testing.assert_allclose(interval.high, [5, 10])
    np.testing.assert_allclose(interval.low, [5 - 4 * UNSEEN, 10 - 9 * UNSEEN], rtol=1e-5)
    alone = stats.interval(lost.isel(alpha=0).sel(time_limit=5), "episode_length")
    xr.testing.assert_equal(alone, interval.sel(time_limit=5))
    on_average = lost.episode_length_mean.isel(alpha=0).mean("time_limit", keep_attrs=True)
    assert stats.interval(on_average).high == pytest.approx(7.5 + 2.5 * UNSEEN, rel=1e-5)


@pytest.mark.parametrize("statistic", ["mean", "iqm"])
@pytest.mark.parametrize("bounds", [None, (-3000, 50)])
def test_tables_and_plots_show_the_same_interval(lost, statistic, bounds):
    result, options = lost.sel(time_limit=10), {"statistic": statistic, "bounds": bounds}
    result = result.assign(episode_return_mean=tied_at(-10.0, result.episode_return_mean))
    interval = stats.interval(result.isel(alpha=0), **options)
    low, high = bounds or (-1000, -1)
    assert low < interval.low < -10 < interval.high < high
    assert stats.text(interval) in stats.table(result, **options)
    (band,) = gtd.plot.sensitivity(result, **options).collections
    assert np.unique(band.get_paths()[0].vertices[:, 1]) == pytest.approx(ends(interval))


def test_a_band_without_an_end_runs_off_the_plot(lost):
    result = lost.sel(time_limit=10, alpha=0.1)
    ax = gtd.plot.learning_curves(result, metric="episode_length", bounds=(1, np.inf))
    bottom, top = ax.get_ylim()
    assert 0 <= bottom < 10 < top <= 20 < ax.collections[0].get_paths()[0].vertices[:, 1].max()


def test_bounds_outlast_saving_choosing_and_merging(lost, tmp_path):
    gtd.save(lost, tmp_path / "lost.nc")
    loaded = gtd.load(tmp_path / "lost.nc")
    merged = gtd.merge(loaded.sel(seed=[0, 1]), loaded.sel(seed=[2, 3]))
    interval = stats.interval(stats.best(merged), "episode_length")
    np.testing.assert_allclose(interval.high, [5, 10])


def test_a_result_without_bounds_merges_with_one_that_has_them(lost):
    old = lost.sel(seed=[0, 1]).copy(deep=True)
    for values in old.data_vars.values():
        values.attrs.pop("bounds", None)
    for parts in (old, lost.sel(seed=[2, 3])), (lost.sel(seed=[2, 3]), old):
        xr.testing.assert_equal(gtd.merge(parts).sortby("seed"), lost)
        assert gtd.merge(parts).episode_length.attrs == lost.episode_length.attrs


def test_bounds_that_arithmetic_has_outdated_are_not_used(lost):
    returns = lost.episode_return_mean.isel(time_limit=0, alpha=0)
    assert ends(stats.interval(tied_at(9.0, returns))) == (-np.inf, np.inf)


def test_a_metric_declares_its_bounds():
    share = gtd.Metric(lambda problem, theta: 1.0 * (theta[0] > 99), bounds=[0, 1])
    metrics = {"share": share, "rmspbe": gtd.Metric("rmspbe", bounds=(0, 2))}
    result = sweep(gtd.td, walk("inverted"), {"alpha": 0.1}, seeds=SEEDS, steps=9, metrics=metrics)
    assert ends(stats.interval(result)) == pytest.approx((0, UNSEEN), abs=1e-5)
    assert ends(stats.interval(result, bounds=(-np.inf, np.inf))) == (-np.inf, np.inf)
    assert json.loads(result.rmspbe.attrs["bounds"]) == [[0, 2]]


def test_a_rerun_keeps_the_bounds_of_a_built_in_metric():
    problem, metric = walk("inverted"), gtd.Metric("rmspbe", bounds=(0, 2))
    result = sweep(gtd.td, problem, {"alpha": 0.1}, seeds=SEEDS, steps=9, metrics=metric)
    fresh = gtd.rerun(result, gtd.td, problem, progress=False)
    assert json.loads(fresh.rmspbe.attrs["bounds"]) == [[0, 2]]


def test_only_a_bare_gymnax_environment_has_known_rewards():
    gymnax = pytest.importorskip("gymnax")
    for name, bounds in {"CartPole-v1": (0, 500), "MountainCar-v0": (-200, -1)}.items():
        assert gtd.problems.from_gymnax(name, discount=0.9).return_bounds == bounds

    class Edited(type(gymnax.make("CartPole-v1")[0])):
        pass

    assert gtd.problems.from_gymnax(Edited(), discount=0.9).return_bounds == (-np.inf, np.inf)


def test_a_mean_that_rounding_took_past_its_bound_is_at_that_bound():
    scores = xr.DataArray(np.full(SEEDS, 0.1, np.float32), dims="seed")
    interval = stats.interval(scores, bounds=(0, 0.1))
    assert interval.low == pytest.approx(0.1 * (1 - UNSEEN), rel=1e-5)
    assert interval.high == interval.estimate


@pytest.mark.parametrize("bounds", [(1, 0), (0, np.nan), (0, 1, 2), 500])
def test_bad_bounds_are_refused(bounds):
    with pytest.raises(ValueError, match="lowest and the highest"):
        gtd.Metric("rmspbe", bounds=bounds)
    with pytest.raises(ValueError, match="lowest and the highest"):
        stats.interval(xr.DataArray([0.5, 0.6], dims="seed"), bounds=bounds)


def test_scores_outside_the_callers_bounds_are_refused():
    with pytest.raises(ValueError, match="within bounds"):
        stats.interval(xr.DataArray([1, 2], dims="seed"), bounds=(0, 1))


def test_the_returns_in_an_old_file_take_the_callers_bounds():
    old = gtd.load(DATA / "format_2_states.nc")["dqn"]
    tied = tied_at(0.5, stats.scores(old).squeeze())
    assert ends(stats.interval(tied)) == (-np.inf, np.inf)
    assert 0.5 < stats.interval(tied, bounds=(0, 1)).high < 1


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_metric_to_minimise_is_an_error(name):
    values = xr.DataArray([0.1, 0.3], dims="seed", attrs={"built_in": name})
    is_error = BUILT_IN[name].better == "lower"
    assert naming.is_error(values) == is_error
    assert (stats.interval(values).low == 0) == is_error
