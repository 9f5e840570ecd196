import numpy as np
import pytest
import xarray as xr

from gtd_jax import stats


def by_seed(*values):
    return xr.DataArray(np.array(values, float), {"seed": range(len(values))})


def test_best_per_problem_on_average_and_per_value(gq):
    means = gq.rmspbe_mean.mean("seed")
    for options, expected in [
        ({}, means.min(["alpha", "eta"])),
        ({"keep": "eta"}, means.min("alpha")),
        ({"average": "target"}, means.mean("target").min()),
    ]:
        best_means = stats.best(gq, **options).rmspbe_mean.mean(
            ["seed", *options.get("average", "").split()]
        )
        np.testing.assert_allclose(best_means, expected, rtol=1e-6)


def test_a_winner_on_the_edge_is_flagged(td):
    assert not stats.best(td).on_edge.any()
    assert stats.best(td.sel(alpha=[0.1, 0.01])).on_edge.all()


def test_best_says_when_all_diverged(gq):
    with pytest.raises(ValueError, match=r"all settings of gq diverged at target=0\.1"):
        stats.best(gq.sel(alpha=[8.0]))
    assert stats.best(gq.sel(alpha=[8.0]), allow_diverged=True).all_diverged.all()


def test_comparisons_are_paired():
    noise = np.random.default_rng(0).normal(size=20)
    difference = stats.compare(
        by_seed(*noise), by_seed(*noise + 0.01).isel(seed=slice(None, None, -1))
    )
    assert difference.sign == -1
    np.testing.assert_allclose([difference.low, difference.high], -0.01)
    with pytest.raises(ValueError, match="same values of seed"):
        stats.compare(by_seed(1, 2), by_seed(1, 2, 3))


def test_no_statistic_is_nan(gq):
    inf, fine = by_seed(*[np.inf] * 5), by_seed(1, 1, 1, 1, 1)
    assert stats.interval(inf).to_dataarray().values.tolist() == [np.inf] * 3
    assert stats.interval(fine).to_dataarray().values.tolist() == [1, -np.inf, np.inf]
    assert stats.interval(by_seed(1, 2, np.inf)).high == np.inf
    assert stats.compare(inf, inf).to_dataarray().values.tolist() == [0, -np.inf, np.inf, 0]
    assert stats.compare(fine, inf).sign == -1
    assert not stats.interval(gq.rmspbe).to_dataarray().isnull().any()
