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


@pytest.mark.parametrize("successes", range(9))
def test_successes_and_failures_get_the_exact_binomial_interval(successes):
    exact = scipy.stats.binomtest(successes, 8).proportion_ci()
    found = ends(*np.arange(8) < successes, bounds=(0, 1), resamples=20_000)
    assert found == pytest.approx(exact, abs=1e-6 if successes in (0, 8) else 0.01)


@pytest.mark.parametrize("statistic", ["mean", "iqm"])
@pytest.mark.parametrize("score", [-200, 0, 0.1, 9])
def test_a_tie_has_an_end_only_where_it_has_a_bound(statistic, score):
    tie = [score] * 6
    assert ends(*tie, statistic=statistic) == (-np.inf, np.inf)
    low, high = ends(*tie, statistic=statistic, bounds=(score, np.inf))
    assert (low, high) == (pytest.approx(score), np.inf)
    low, high = ends(*tie, statistic=statistic, bounds=(score - 1, score + 1))
    assert score - 1 < low < score - 0.1 < score + 0.1 < high < score + 1


def test_the_interquartile_mean_of_a_tie_forgives_a_quarter_of_unseen_failures():
    unseen = 1 - 0.025 ** (1 / 8)
    low, _ = ends(*[1] * 8, statistic="iqm", bounds=(0, 1))
    assert low == pytest.approx(1 - (unseen - 0.25) / 0.5)
    assert ends(*[1] * 20, statistic="iqm", bounds=(0, 1)) == (1, 1)
    assert ends(0, *[1] * 6, 2, statistic="iqm") == (-np.inf, np.inf)


@pytest.mark.slow
@pytest.mark.parametrize("statistic", ["mean", "iqm"])
@pytest.mark.parametrize("seeds", [3, 5, 8, 20, 50])
@pytest.mark.parametrize("sign", [1, -1], ids=["cap", "floor"])
def test_a_failure_never_improves_an_end(statistic, seeds, sign):
    def worse_end(scores, cap):
        bounds = sorted([0, sign * cap])
        return min(sign * np.array(ends(*sign * scores, statistic=statistic, bounds=bounds)))

    for failure in 499, 250, 9, -np.inf:
        ladder = [np.where(np.arange(seeds) < count, failure, 500) for count in range(seeds)]
        assert worse_end(ladder[0], cap=900) >= worse_end(ladder[1], cap=900)
        lows = [worse_end(scores, cap=500) for scores in ladder[:8]]
        assert lows == sorted(lows, reverse=True)


@pytest.mark.parametrize("statistic", ["mean", "iqm"])
def test_two_ties_are_told_apart_only_by_their_bounds(statistic):
    perfect, failed = (xr.DataArray(np.full(20, score), dims="seed") for score in (500, 9))
    assert stats.compare(perfect, failed, statistic=statistic).sign == 0
    assert stats.compare(perfect, failed, statistic=statistic, bounds=(0, 500)).sign == 1
    level = stats.compare(perfect[:5], perfect[:5], statistic=statistic, bounds=(0, 500))
    assert -500 < level.low == -level.high < -200


def test_loose_bounds_do_not_widen_scores_that_resampling_can_judge():
    for scores in [-13, -13, -15, -15, -40], [-13, -14, -15]:
        assert ends(*scores, bounds=(-10_000, 9)) == ends(*scores)


def test_successes_that_agree_by_luck_leave_room_for_a_difference():
    successes = xr.DataArray([1, 0, 1, 1, 0], dims="seed")
    assert stats.compare(successes, successes).high == np.inf
    assert stats.compare(successes, successes, bounds=(0, 1)).high == pytest.approx(1 - 0.025**0.2)


def test_what_is_equal_by_construction_has_no_width(td):
    errors = td.rmspbe.isel(alpha=0)
    for start in (stats.interval(errors).sel(step=0), stats.interval(errors.sel(step=0))):
        np.testing.assert_allclose(start.low, start.high)
    final = errors.isel(step=-1).sel(target=0.5)
    for statistic in "mean", "iqm":
        assert not stats.compare(final, final, statistic=statistic).to_dataarray().any()


@pytest.mark.parametrize("steps", [[0, 10, 20], [10, 20, 30]])
def test_a_curve_that_has_not_left_its_floor_is_a_tie_like_any_other(steps):
    curve = xr.DataArray([[0, 0, 0], [0, 0, 0], [0, 1, 0]], {"step": steps, "seed": range(3)})
    highs = stats.interval(curve, bounds=(0, 1)).high
    assert ((highs > 0.5) == (highs.step > 0)).all()


def test_resamples_of_a_log_that_tie_have_no_finite_end(on_a_log):
    spread = stats.interval(0 * on_a_log.value_final)
    assert (spread.low, spread.high) == (-np.inf, np.inf)


def test_the_order_of_the_seeds_plays_no_part():
    rng = np.random.default_rng(0)
    a, b = (xr.DataArray(rng.lognormal(size=12), {"seed": range(12)}) for _ in range(2))
    order = rng.permutation(12)
    xr.testing.assert_equal(stats.interval(a), stats.interval(a[order]))
    xr.testing.assert_equal(stats.compare(a, b), stats.compare(a[order], b))


@pytest.mark.parametrize("seeds", [5, 10, 25])
def test_one_bad_run_keeps_the_ends_between_student_and_cantelli(seeds):
    returns = np.array([*np.linspace(499.8, 500, seeds - 1), 20])
    reach = np.array([-np.sqrt(39), scipy.stats.t.ppf(0.975, seeds - 1)])
    assert ends(*returns) == pytest.approx(returns.mean() + reach * scipy.stats.sem(returns))


@pytest.mark.parametrize(("statistic", "trim"), [("mean", 0), ("iqm", 0.25)])
def test_the_ends_are_those_of_a_plain_bootstrap_t(statistic, trim):
    seeds, rng = 22, np.random.default_rng(0)
    first = np.sort(np.random.default_rng(1).lognormal(size=seeds, sigma=3))
    second = first[::-1] * np.cos(np.arange(seeds)) / 4
    first, second = (scores[np.argsort(-second)] for scores in (first, second))
    if not trim:
        first, second = (scores[np.argsort(first - second)] for scores in (first, second))
    kept = seeds - 2 * int(trim * seeds)

    def estimate_and_error(counts):
        a, b = np.repeat(first, counts), np.repeat(second, counts)
        wins_a, wins_b = (scipy.stats.mstats.winsorize(x, (trim, trim)) for x in (a, b))
        error = np.sqrt(np.var(wins_a - wins_b) * seeds / (kept * (kept - 1)))
        return scipy.stats.trim_mean(a, trim) - scipy.stats.trim_mean(b, trim), error

    estimate, error = estimate_and_error(1)
    drawn = rng.multinomial(seeds, np.full(seeds, 1 / seeds), 200)
    means, errors = np.transpose([estimate_and_error(counts) for counts in drawn])
    high = estimate - error * np.quantile((means - estimate) / errors, 0.025)
    assert high > estimate + error * scipy.stats.t.ppf(0.975, kept - 1)
    pair = (xr.DataArray(scores, dims="seed") for scores in (first, second))
    assert stats.compare(*pair, statistic=statistic, resamples=200).high == pytest.approx(high)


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
