import numpy as np
import pytest
import scipy.stats
import xarray as xr

import gtd_jax as gtd
from gtd_jax import stats
from tests.helpers import sweep
from tests.stats import coverage

INF = np.inf
RANGES = {"a": (20, 500), "b": (-500, -80), "c": (0, 1), "unused": (0, 1)}


def suite(scores, **attrs):
    tasks = list("abcde")[: len(scores)]
    return xr.DataArray(
        np.array(scores, float), {"problem": tasks}, ["problem", "seed"], None, attrs
    )


def ends(summary):
    return [summary[name].item() for name in ("estimate", "low", "high")]


@pytest.mark.parametrize("seeds", [2, 3, 7])
@pytest.mark.parametrize(("statistic", "trim"), [("mean", 0), ("iqm", 0.25)])
def test_an_aggregate_is_scipys_and_no_narrower_than_the_plain_bootstrap(statistic, trim, seeds):
    normalised = np.random.default_rng(seeds).lognormal(size=(3, seeds))
    raw = suite(normalised * [[480], [420], [1]] + [[20], [-500], [0]])
    estimate, low, high = ends(stats.aggregate(raw, RANGES, statistic=statistic))
    assert estimate == pytest.approx(scipy.stats.trim_mean(normalised.ravel(), trim))
    plain = scipy.stats.bootstrap(
        tuple(normalised),
        lambda *tasks, axis: scipy.stats.trim_mean(np.concatenate(tasks, axis), trim, axis),
        method="percentile",
        n_resamples=2000,
    ).confidence_interval
    assert low < plain.low + 0.05 * (estimate - plain.low)
    assert high > plain.high - 0.05 * (plain.high - estimate)
    shuffled = stats.aggregate(raw.isel(seed=slice(None, None, -1)).T, RANGES, statistic=statistic)
    assert ends(shuffled) == pytest.approx([estimate, low, high])


def test_many_seeds_give_the_normal_interval_and_copies_of_a_task_add_nothing():
    scores = np.random.default_rng(0).normal([[0], [5], [9]], [[1], [2], [3]], (3, 300))
    _, low, high = ends(stats.aggregate(suite(scores), (0, 1), statistic="mean"))
    independent = np.sqrt(scores.var(axis=1).sum() / 300) / 3
    error = max(independent, scores.mean(axis=0).std() / np.sqrt(300))
    assert high - low == pytest.approx(2 * 1.96 * error, rel=0.05)
    _, low, high = ends(stats.aggregate(suite([scores[0]] * 5), (0, 1), statistic="mean"))
    assert high - low == pytest.approx(2 * 1.96 * scores[0].std() / np.sqrt(300), rel=0.05)


@pytest.mark.parametrize(("better", "sign"), [("higher", 1), ("lower", -1), (None, -1)])
def test_a_diverged_run_is_the_worst(better, sign):
    worst = -INF if better == "higher" else INF

    def with_diverged(count):
        scores = sign * np.arange(8.0)
        scores[8 - count :] = worst  # in place of the best
        return suite(scores.reshape(4, 2).T, better=better)

    two = stats.aggregate(with_diverged(2), (0, sign))
    assert ends(two)[:2] == [1.5, -INF]
    assert np.isfinite(two.high)
    assert stats.table(two).endswith("]; 2 of 8 diverged |")
    assert stats.aggregate(with_diverged(3), (0, sign)).estimate == -INF
    mean = stats.aggregate(with_diverged(1), (0, sign), statistic="mean")
    assert stats.table(mean).endswith("| 1 of 8 diverged |")
    assert ends(stats.aggregate(with_diverged(8), (0, sign))) == [-INF] * 3


def test_ties_and_single_seeds_are_no_certainty():
    capped = suite([[500] * 5] * 2, bounds="[[0, 500]]")
    assert ends(stats.aggregate(capped, (0, 500), statistic="mean")) == pytest.approx(
        [1, 0.025 ** (1 / 10), 1]
    )
    assert stats.aggregate(capped, (0, 500)).low < 1
    assert ends(stats.aggregate(capped.isel(seed=[0]), (0, 500))) == [1, -INF, INF]
    one = suite([[1], [2]], better="higher")
    assert ends(stats.improvement(one + 1, one, better="higher")) == [1, 0, 1]


def test_improvement_is_mann_and_whitneys_with_ties_and_diverged_runs():
    rng = np.random.default_rng(0)
    first, second = rng.integers(4, size=(3, 6)) * 1.0, rng.integers(4, size=(3, 9)) * 1.0
    first[0, :2] = second[0, 0] = second[1, 0] = INF
    expected = scipy.stats.mannwhitneyu(-first, -second, axis=1).statistic.mean() / 54
    a, b = suite(first, better="lower"), suite(second, better="lower")
    estimate, low, high = ends(stats.improvement(a, b.isel(problem=[2, 0, 1]).T))
    assert low < estimate == pytest.approx(expected)
    assert ends(stats.improvement(b, a)) == pytest.approx([1 - estimate, 1 - high, 1 - low])
    assert stats.improvement(a, a).estimate == pytest.approx(0.5)


def test_winning_every_time_has_the_binomial_interval():
    scores = suite(np.arange(10).reshape(2, 5))
    chance = stats.improvement(scores + 100, scores, better="higher")
    assert ends(chance) == pytest.approx([1, 0.025 ** (1 / 10), 1])


def test_sweeps_and_choices_are_aggregated_and_printed(td, gq):
    ranges = {0.1: (1, 0), 0.5: (0.5, 0), 0.9: (2, 0.1)}
    chosen = stats.best({"td": td, "gq": gq})
    means = stats.aggregate(chosen, ranges, statistic="mean")
    errors = chosen["gq"].rmspbe_mean.mean("seed").values
    assert means["gq"].estimate == pytest.approx(np.mean(([1, 0.5, 2] - errors) / [1, 0.5, 1.9]))
    assert stats.table(means).splitlines()[::3] == [
        "| Algorithm | Mean of normalised mean RMSPBE |",
        f"| GQ | {stats.text(means['gq'])} |",
    ]
    assert stats.table(means, format="latex").count("textbf") == 1
    assert stats.aggregate(td, ranges).diverged.values.tolist() == [0, 0, 0, 60]
    assert stats.aggregate(chosen["td"].rmspbe, ranges).estimate.dims == ("step",)
    alone = chosen["td"].sel(target=0.5)
    assert stats.aggregate(alone, ranges).estimate == pytest.approx(
        1 - 2 * stats.interval(alone, statistic="iqm").estimate.item()
    )
    assert stats.improvement(chosen["gq"], td.sel(alpha=8.0)).estimate == 1
    assert "Chance of beating TD in mean RMSPBE" in stats.table(
        stats.improvement(chosen["gq"], chosen["td"])
    )


def test_mistakes_are_refused_with_their_remedy(td):
    chosen = stats.best(td)
    unlike = {"all": chosen, "some": chosen.sel(target=[0.1, 0.5])}
    scores = suite([[1, 2], [3, 4]])
    for call, message in [
        (lambda: stats.aggregate(chosen, {0.1: (1, 0)}), "lacks the task 0.5"),
        (lambda: stats.aggregate(chosen, (0, 1)), r"lower rmspbe is better.* must be \(1, 0\)"),
        (lambda: stats.aggregate(chosen, (1, 1)), "two different scores"),
        (lambda: stats.aggregate(unlike, (1, 0)), "only some of the results have the task 0.9"),
        (lambda: stats.aggregate(scores.where(scores > 1), (0, 1)), "NaN"),
        (lambda: stats.aggregate(scores.mean("seed"), (0, 1)), "seed axis"),
        (lambda: stats.improvement(*unlike.values()), "same values of target"),
        (lambda: stats.improvement(chosen, td), "choose settings first"),
        (lambda: stats.improvement(scores, scores), "Pass better="),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_seeds_of_a_stream_are_one_run_and_those_of_a_log_are_refused():
    sensors = np.column_stack([np.sin(np.arange(200) / 5), np.ones(200)])
    stream = gtd.problems.from_stream(sensors, sensors[:, 0], 0.5)
    result = sweep(gtd.td, stream, {"alpha": 0.1}, seeds=3, steps=stream.steps)
    assert ends(stats.aggregate(result, (1, 0)))[1:] == [-INF, INF]
    zeros = np.zeros(9)
    rows = {"observations": zeros, "actions": zeros, "next_observations": zeros}
    log = gtd.problems.from_log(
        rows, rewards=zeros, terminated=zeros + 1, features=[[1]], discount=1
    )
    with pytest.raises(ValueError, match="resamples"):
        stats.aggregate(sweep(gtd.td, log, {"alpha": 0.1}, seeds=3, steps=9), (0, 1))


@pytest.mark.parametrize("statistic", ["iqm", "mean", "improvement", "profile"])
@pytest.mark.parametrize("name", list(coverage.SUITES)[:3])
def test_three_seeds_cover_the_truth(name, statistic):
    options = {"resamples": 200} if statistic in ("iqm", "mean") else {}
    assert coverage.coverage(coverage.SUITES[name], 3, statistic, 300, **options) > 0.9
