"""Several algorithms in one call, and lists of settings."""

import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import stats
from tests.helpers import GRID, HYPER, run, sweep, walk

SIZES = {"seeds": 20, "steps": 300, "curve_points": 11}
LISTED = [{"alpha": 0.1}, {"alpha": 0.3, "eta": 0.5}, {"alpha": 0.2, "eta": 2, "lam": 0.5}]


@pytest.fixture(scope="module")
def both():
    return sweep([gtd.td, gtd.gq], GRID, HYPER, **SIZES)


@pytest.fixture(scope="module")
def listed():
    return sweep(gtd.gq, walk("dependent"), LISTED, seeds=4, steps=100)


def test_each_gets_the_result_of_its_own_sweep(both, td, gq):
    assert list(both) == ["td", "gq"]
    xr.testing.assert_identical(both["td"], td)
    xr.testing.assert_identical(both["gq"], gq)


def test_results_by_name_are_chosen_rerun_saved_and_drawn(both, gq, tmp_path):
    chosen = stats.best(both, keep="eta")
    assert ["eta" in result.dims for result in chosen.values()] == [False, True]
    gtd.save(stats.best(both), tmp_path / "both.nc")
    fresh = gtd.rerun(gtd.load(tmp_path / "both.nc"), [gtd.gq, gtd.td], GRID, progress=False)
    xr.testing.assert_identical(
        fresh["gq"], gtd.rerun(stats.best(gq), gtd.gq, GRID, progress=False)
    )
    xr.testing.assert_identical(stats.interval(fresh)["td"], stats.interval(fresh["td"]))
    legend = gtd.plot.problem_axis(fresh, along="target").get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["TD", "GQ"]


def test_results_by_name_merge(both):
    halves = [
        {k: result.isel(seed=part) for k, result in both.items()}
        for part in (slice(5), slice(5, 20))
    ]
    xr.testing.assert_equal(gtd.merge(*halves)["gq"], both["gq"])
    with pytest.raises(ValueError, match="same names"):
        gtd.merge(both, {"td": both["td"]})


def test_each_has_a_checkpoint_of_its_own(both, tmp_path):
    named = {"a/b": gtd.td, "a_b": gtd.gq}
    for _ in range(2):
        results = sweep(named, GRID, HYPER, checkpoint=tmp_path, **SIZES)
        xr.testing.assert_identical(results["a_b"], both["gq"])
    assert len(list(tmp_path.glob("*/sweep.json"))) == 2


@pytest.mark.parametrize(
    ("algorithms", "hyper", "message"),
    [
        ([gtd.td, gtd.gq], {"alpha": 0.1, "etta": 1}, "unknown hyper-parameter 'etta'"),
        ([gtd.td, gtd.td], {"alpha": 0.1}, "two algorithms are named 'td'"),
        ([gtd.td, "gq"], {"alpha": 0.1}, "gtd.Algorithm"),
        ([], {"alpha": 0.1}, "empty"),
        ([gtd.td, gtd.etd], {"alpha": 0.1}, "etd does not apply"),
        (gtd.td, [], "empty"),
        (gtd.td, [0.1, 0.2], "list of dicts"),
        (gtd.td, [{"alpha": [0.1, 0.2]}], "several values of alpha"),
        (gtd.td, [{"alpha": 0.1}, {"alpha": -1}], "must not be negative"),
    ],
)
def test_bad_input_is_refused_before_any_run(algorithms, hyper, message, plans):
    with pytest.raises(ValueError, match=message):
        sweep(algorithms, walk(), hyper, seeds=2, steps=5)
    assert not plans


def test_a_list_of_settings_is_one_axis(listed):
    assert listed.rmspbe_mean.dims == ("setting", "seed")
    assert listed.eta.values.tolist() == [1, 0.5, 2]
    for number, setting in enumerate(LISTED):
        expected = run(gtd.gq, setting, walk("dependent"), seed=3, steps=100).mean["rmspbe"]
        np.testing.assert_allclose(listed.rmspbe_mean[number, 3], expected, rtol=1e-4)


def test_a_listed_setting_is_chosen_rerun_merged_and_drawn(listed, tmp_path):
    gtd.save(listed, tmp_path / "listed.nc")
    chosen = stats.best(gtd.load(tmp_path / "listed.nc"))
    number = listed.rmspbe_mean.mean("seed").argmin("setting").item()
    assert (chosen.setting, chosen.alpha) == (number, LISTED[number]["alpha"])
    more = sweep(gtd.gq, walk("dependent"), LISTED, seeds=range(4, 8), steps=100)
    fresh = gtd.rerun(chosen, gtd.gq, walk("dependent"), progress=False)
    np.testing.assert_allclose(fresh.rmspbe, more.rmspbe[number], rtol=1e-4)
    assert gtd.merge(listed, more).sizes["seed"] == 8
    line = gtd.plot.sensitivity(listed).lines[0]
    assert line.get_xdata().tolist() == [0.1, 0.2, 0.3]
    np.testing.assert_allclose(line.get_ydata(), listed.rmspbe_mean.mean("seed")[[0, 2, 1]], 1e-5)


def test_random_settings_follow_their_ranges():
    space = {"a": gtd.log_uniform(1e-4, 1), "b": gtd.uniform(-1, 3), "c": [1, 2], "d": 7}
    drawn = gtd.random_settings(space, 4000, seed=1)
    assert drawn[:10] == gtd.random_settings(space, 10, seed=1) != gtd.random_settings(space, 10)
    a, b, c, d = np.array([list(setting.values()) for setting in drawn]).T
    np.testing.assert_allclose(np.quantile(np.log10(a), [0, 0.5, 1]), [-4, -2, 0], atol=0.1)
    np.testing.assert_allclose(np.quantile(b, [0, 0.5, 1]), [-1, 1, 3], atol=0.1)
    assert (set(c), set(d)) == ({1, 2}, {7})
    for low, high in [(0, 1), (2, 1)]:
        with pytest.raises(ValueError, match="low"):
            gtd.log_uniform(low, high)
