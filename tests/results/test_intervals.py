"""Intervals cover as often as they say, by simulation."""

import tracemalloc

import numpy as np
import pytest
import scipy.stats
import xarray as xr

import gtd_jax as gtd
from gtd_jax import stats
from tests.helpers import sweep

TRIALS = 1000  # a share of 0.95 then has a standard error of 0.007


def covered(interval, truth):
    return ((interval.low <= truth) & (truth <= interval.high)).mean().item()


@pytest.mark.parametrize("seeds", [5, 20, 200])
@pytest.mark.parametrize(("kind", "mean"), [("normal", 0), ("uniform", 0.5), ("exponential", 1)])
def test_the_mean_of_independent_runs(kind, mean, seeds):
    values = getattr(np.random.default_rng(0), kind)(size=(TRIALS, seeds))
    interval = stats.interval(xr.DataArray(values, dims=["trial", "seed"]))
    assert 0.92 < covered(interval, mean) < 0.985
    np.testing.assert_allclose(interval.estimate, values.mean(axis=1))


@pytest.fixture(scope="module")
def on_a_log():
    rng, zeros = np.random.default_rng(0), np.zeros(200)
    columns = dict.fromkeys(["observations", "next_observations", "actions"], zeros)
    log = gtd.problems.from_log(
        columns, rewards=rng.normal(size=200), terminated=zeros + 1, features=[[1]], discount=1
    )
    return sweep(gtd.lstd, log, {"ridge": 0.01}, seeds=200, episodes=log.episodes, curve_points=3)


@pytest.mark.parametrize("seeds", [2, 5, 39, 200])
def test_the_resamples_of_a_log(on_a_log, seeds):
    """Each log's own estimate is off by as much as its resamples are off from that."""
    rng, result = np.random.default_rng(0), on_a_log.isel(seed=slice(seeds))
    values = rng.normal(size=(TRIALS, 1)) + rng.normal(size=(TRIALS, seeds))
    result = result.assign(value_final=(("trial", "seed"), values))
    assert 0.925 < covered(stats.value_interval(result), 0) < 0.975


def test_resamples_are_never_taken_for_independent_runs(on_a_log):
    spread = stats.value_interval(on_a_log)
    assert (spread.high - spread.low).item() == pytest.approx(4 / np.sqrt(160), rel=0.25)
    xr.testing.assert_allclose(stats.interval(on_a_log, "value_final"), spread)
    xr.testing.assert_allclose(stats.interval(2 * on_a_log.value_final), 2 * spread)
    other = on_a_log.value_final.copy(data=on_a_log.value_final.values[::-1] + 0.05)
    assert stats.compare(on_a_log.value_final, other).sign == 0
    (band,) = gtd.plot.learning_curves(on_a_log, metric="value").collections
    assert band.get_paths()[0].vertices[:, 1].max() >= spread.high


def test_memory_does_not_grow_with_seeds_times_resamples():
    values = xr.DataArray(np.random.default_rng(0).normal(size=50_000), dims="seed")
    tracemalloc.start()
    stats.interval(values, resamples=400)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 50_000 * 400 / 2


def test_nearly_tied_seeds_give_no_boundless_interval():
    returns = xr.DataArray([500, 499.9, 500, 499.8, 20.0], dims="seed")
    interval = gtd.stats.interval(returns)
    assert 20 <= interval.low < interval.estimate < interval.high <= 500


def ends(*scores, **options):
    interval = stats.interval(xr.DataArray(np.array(scores, float), dims="seed"), **options)
    return interval.low.item(), interval.high.item()


def capped(rng, seeds, usual=200, others=(20, 120)):
    """Returns of which four in five have one value, and their true mean."""
    returns = np.where(
        rng.random((TRIALS, seeds)) < 0.8, usual, rng.uniform(*others, (TRIALS, seeds))
    )
    return xr.DataArray(returns, dims=["trial", "seed"]), 0.8 * usual + 0.2 * np.mean(others)


@pytest.mark.parametrize("seeds", [3, 8, 30])
@pytest.mark.parametrize(
    ("usual", "others"), [(200, (20, 120)), (-200, (-180, -90)), (-13, (-25, -15))]
)
def test_scores_that_mostly_tie_are_covered(usual, others, seeds):
    returns, mean = capped(np.random.default_rng(0), seeds, usual, others)
    interval = stats.interval(returns)
    assert covered(interval, mean) > 0.93
    assert (interval.low < interval.high).all()


@pytest.mark.parametrize("seeds", [3, 8, 30])
def test_two_sets_of_capped_returns_are_not_told_apart(seeds):
    rng = np.random.default_rng(0)
    interval = stats.compare(capped(rng, seeds)[0], capped(rng, seeds, others=(0, 60))[0])
    assert covered(interval, 0.2 * (70 - 30)) > 0.93


def test_a_tie_gets_the_exact_binomial_interval():
    exact = scipy.stats.binomtest(6, 6).proportion_ci().low
    assert ends(*[1] * 6) == pytest.approx((exact, 1))
    assert ends(*[0] * 6, bounds=(0, 1)) == pytest.approx((0, 1 - exact))
    with pytest.raises(ValueError, match="within bounds"):
        ends(1, 2, bounds=(0, 1))


def test_a_tie_warns_where_other_cells_show_that_its_interval_is_too_narrow():
    successes = xr.DataArray([[0, 0, 0], [0, 1, 0]], dims=["alpha", "seed"])
    with pytest.warns(UserWarning, match="bounds="):
        stats.interval(successes)
    assert stats.interval(successes, bounds=(0, 1)).high[0] > 0.5


def test_what_is_equal_by_construction_has_no_width(td):
    errors = td.rmspbe.isel(alpha=0)
    for start in (stats.interval(errors).sel(step=0), stats.interval(errors.sel(step=0))):
        np.testing.assert_allclose(start.low, start.high)
    final = errors.isel(step=-1)
    assert not stats.compare(final, final).to_dataarray().any()
    assert ends(0, 0, 0) == (0, 0)


def test_the_order_of_the_seeds_plays_no_part():
    rng = np.random.default_rng(0)
    a, b = (xr.DataArray(rng.lognormal(size=12), {"seed": range(12)}) for _ in range(2))
    order = rng.permutation(12)
    xr.testing.assert_equal(stats.interval(a), stats.interval(a[order]))
    xr.testing.assert_equal(stats.compare(a, b), stats.compare(a[order], b))


@pytest.mark.parametrize("seeds", [10, 25])
def test_one_bad_run_among_many_takes_no_end_outside_the_scores(seeds):
    returns = [*np.linspace(90, 100, seeds - 1), 1]
    low, high = ends(*returns)
    assert 1 < low < np.mean(returns) < high <= 100


def test_the_interval_of_an_error_is_never_negative():
    errors = xr.DataArray([0.1, 0.3], dims="seed", attrs={"built_in": "rmspbe"})
    assert stats.interval(errors).low == 0


@pytest.mark.parametrize("seeds", [5, 10, 50])
@pytest.mark.parametrize("kind", ["normal", "exponential"])
def test_the_interquartile_mean_of_independent_runs(kind, seeds):
    draw = getattr(np.random.default_rng(0), kind)
    values, truth = draw(size=(TRIALS // 2, seeds)), scipy.stats.trim_mean(draw(size=10**6), 0.25)
    scores = xr.DataArray(values, dims=["trial", "seed"])
    interval = stats.interval(scores, statistic="iqm", resamples=500)
    np.testing.assert_allclose(interval.estimate, scipy.stats.trim_mean(values, 0.25, axis=1))
    assert 0.92 < covered(interval, truth) < 0.995


def test_the_interquartile_mean_outlasts_a_diverged_run_and_compares():
    scores = xr.DataArray([*range(19), np.inf], dims="seed")
    interval = stats.interval(scores, statistic="iqm")
    assert interval.low < interval.estimate == 9.5 < interval.high < 19
    difference = stats.compare(scores + 30, scores, statistic="iqm")
    assert (difference.estimate, difference.sign) == (30, 1)
    with pytest.raises(ValueError, match="iqm"):
        stats.interval(scores, statistic="median")
