import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import plot, stats
from tests.helpers import ALGORITHMS, sweep, walk

GRID = gtd.problem_grid(walk, features="dependent", target=[0.1, 0.5, 0.9])
HYPER = {"alpha": [0.01, 0.1, 0.3, 8.0], "eta": [0.1, 1, 4]}


@pytest.fixture(scope="module")
def gq():
    return sweep(gtd.gq, GRID, HYPER, seeds=20, steps=300, curve_points=11)


@pytest.fixture(scope="module")
def td():
    return sweep(gtd.td, GRID, {"alpha": HYPER["alpha"]}, seeds=20, steps=300, curve_points=11)


def by_seed(*values):
    return xr.DataArray(np.array(values, float), {"seed": range(len(values))})


def test_best_per_problem_on_average_and_per_value(gq):
    means = gq.rmspbe_mean.mean("seed")
    for options, expected in [
        ({}, means.min(["alpha", "eta"])),
        ({"keep": "eta"}, means.min("alpha")),
        ({"average": "target"}, means.mean("target").min()),
    ]:
        found = stats.best(gq, **options).rmspbe_mean.mean(
            ["seed", *options.get("average", "").split()]
        )
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_winner_on_the_edge_is_flagged(td):
    assert not stats.best(td).on_edge.any()
    assert stats.best(td.sel(alpha=[0.1, 0.01])).on_edge.all()


def test_best_says_when_all_diverged(gq):
    with pytest.raises(ValueError, match=r"all settings of gq diverged at target=0\.1"):
        stats.best(gq.sel(alpha=[8.0]))
    assert stats.best(gq.sel(alpha=[8.0]), allow_diverged=True).all_diverged.all()


def test_rerun_takes_the_chosen_settings_to_fresh_seeds(gq):
    chosen = stats.best(gq)
    fresh = gtd.rerun(chosen, gtd.gq, GRID, seeds=4)
    assert fresh.seed.values.tolist() == [20, 21, 22, 23]
    cell = fresh.sel(target=0.9)
    hyper = {name: chosen[name].sel(target=0.9).item() for name in HYPER}
    alone = sweep(gtd.gq, walk("dependent", target=0.9), hyper, seeds=fresh.seed, steps=300)
    np.testing.assert_allclose(cell.rmspbe_mean, alone.rmspbe_mean, rtol=1e-4)
    with pytest.raises(ValueError, match="fresh"):
        gtd.rerun(chosen, gtd.gq, GRID, seeds=[19, 20])
    with pytest.raises(ValueError, match="swept on"):
        gtd.rerun(chosen, gtd.gq, walk())


def test_comparisons_are_paired():
    noise = np.random.default_rng(0).normal(size=20)
    found = stats.compare(by_seed(*noise), by_seed(*noise + 0.01).isel(seed=slice(None, None, -1)))
    assert found.sign == -1
    np.testing.assert_allclose([found.low, found.high], -0.01)
    with pytest.raises(ValueError, match="same values of seed"):
        stats.compare(by_seed(1, 2), by_seed(1, 2, 3))


def test_no_statistic_is_nan(gq):
    inf, fine = by_seed(*[np.inf] * 5), by_seed(1, 1, 1, 1, 1)
    assert stats.interval(inf).to_dataarray().values.tolist() == [np.inf] * 3
    assert stats.interval(fine).to_dataarray().values.tolist() == pytest.approx([1] * 3)
    assert stats.interval(by_seed(1, 2, np.inf)).high == np.inf
    assert stats.compare(inf, inf).to_dataarray().values.tolist() == [0, -np.inf, np.inf, 0]
    assert stats.compare(fine, inf).sign == -1
    assert not stats.interval(gq.rmspbe).to_dataarray().isnull().any()


def test_every_algorithm_has_a_look_of_its_own():
    distinct = list({a.update: a for a in ALGORITHMS.values()}.values())
    distinct += [gtd.recompute_td_error(a) for a in (gtd.gq2, gtd.gq_neu, gtd.ab, gtd.tdgq)]
    assert len({(look["color"], look["linestyle"]) for look in map(plot.look, distinct)}) == len(
        distinct
    )
    assert plot.look(gtd.recompute_td_error(gtd.gq))["color"] == plot.look(gtd.gq)["color"]


def test_line_plots_draw_the_means_in_one_look(gq, td):
    _, (first, second, third) = plt.subplots(1, 3)
    one = [td.sel(target=0.5), gq.sel(target=0.5)]
    assert plot.learning_curves(one, first) is first
    plot.sensitivity(one, second, along="eta")
    plot.problem_axis([td, gq], third, along="target")
    np.testing.assert_allclose(
        first.lines[1].get_ydata(), stats.best(one[1]).rmspbe.mean("seed"), rtol=1e-5
    )
    assert len(set(second.lines[0].get_ydata())) == 1
    assert {ax.lines[1].get_color() for ax in (first, second, third)} == {
        plot.look(gtd.gq)["color"]
    }
    with pytest.raises(ValueError, match="target"):
        plot.learning_curves(gq)


def test_diverged_settings_are_shown_as_diverged(gq):
    result = gq.sel(target=0.5)
    crosses = [line for line in plot.sensitivity(result).lines if line.get_marker() == "x"]
    assert crosses[0].get_xdata().tolist() == [8.0]
    (crosses,) = [line for line in plot.heat_map(result).lines if line.get_marker() == "x"]
    assert len(crosses.get_xdata()) == result.diverged.any("seed").sum()
    ax = plot.learning_curves(result.sel(alpha=8.0))
    assert ax.get_legend().get_texts()[0].get_text() == "GQ (diverged)"
    plot.heat_map(result.sel(alpha=[8.0])).figure.canvas.draw()


def test_a_stability_map_fits_on_a_heat_map(gq):
    exact = gtd.exact.sweep(gtd.gq, walk("dependent"), HYPER)
    ax = plot.stability_map(exact, plot.heat_map(gq.sel(target=0.5)))
    assert ax.collections[0].get_segments()
    with pytest.raises(ValueError, match="other values"):
        plot.stability_map(exact.isel(alpha=[0, 1]), ax)


def test_users_text_stays_text(td):
    ax = plot.learning_curves({r"_costs $5 or $\bad": td.sel(target=0.5)})
    ax.figure.canvas.draw()
    assert "_costs" in ax.get_legend().get_texts()[0].get_text()
