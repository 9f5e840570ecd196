"""Intervals cover as often as they say, by simulation."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import stats
from tests.helpers import sweep

TRIALS = 1000  # a share of 0.95 then has a standard error of 0.007


def covered(found, truth):
    return ((found.low <= truth) & (truth <= found.high)).mean().item()


@pytest.mark.parametrize("seeds", [5, 20, 200])
@pytest.mark.parametrize(("kind", "mean"), [("normal", 0), ("uniform", 0.5), ("exponential", 1)])
def test_the_mean_of_independent_runs(kind, mean, seeds):
    values = getattr(np.random.default_rng(0), kind)(size=(TRIALS, seeds))
    found = stats.interval(xr.DataArray(values, dims=["trial", "seed"]))
    assert 0.92 < covered(found, mean) < 0.985
    np.testing.assert_allclose(found.estimate, values.mean(axis=1))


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
    found = gtd.stats.interval(returns)
    assert 20 - 480 <= found.low < found.estimate < found.high <= 500 + 480
