import matplotlib.pyplot as plt
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import plot, stats
from tests.helpers import ALGORITHMS, HYPER, sweep, walk


def test_every_algorithm_has_a_look_of_its_own():
    distinct = list({a.update: a for a in ALGORITHMS.values()}.values())
    distinct += [gtd.recompute_td_error(a) for a in (gtd.gq2, gtd.gq_neu, gtd.ab, gtd.tdgq)]
    assert len({(look["color"], look["linestyle"]) for look in map(plot.look, distinct)}) == len(
        distinct
    )
    assert plot.look(gtd.recompute_td_error(gtd.gq))["color"] == plot.look(gtd.gq)["color"]


def test_line_plots_draw_the_means_in_one_look(gq, td):
    _, (first, second, third) = plt.subplots(1, 3)
    results = [td.sel(target=0.5), gq.sel(target=0.5)]
    assert plot.learning_curves(results, first) is first
    plot.sensitivity(results, second, along="eta")
    plot.problem_axis([td, gq], third, along="target")
    np.testing.assert_allclose(
        first.lines[1].get_ydata(), stats.best(results[1]).rmspbe.mean("seed"), rtol=1e-5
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


def test_a_stability_map_marks_unknown_verdicts_and_hatches_none_of_them():
    exact = gtd.exact.sweep(gtd.gq, walk("dependent"), HYPER)
    unknown = exact.assign(mean_stable=exact.mean_stable.where(exact.alpha != HYPER["alpha"][0]))
    ax = plot.stability_map(unknown)
    (marks,) = (line for line in ax.lines if line.get_label() == "unknown")
    assert len(marks.get_xdata()) == len(HYPER["eta"])
    assert len(ax.patches) == (unknown.mean_stable == 0).sum()


def test_users_text_stays_text(td):
    ax = plot.learning_curves({r"_costs $5 or $\bad": td.sel(target=0.5)})
    ax.figure.canvas.draw()
    assert "_costs" in ax.get_legend().get_texts()[0].get_text()


def test_no_two_lines_look_alike_and_a_label_keeps_its_look(td):
    result = td.sel(target=0.5, alpha=0.1)
    many = {f"rule {i}": result.assign_attrs(family=f"rule {i // 2}") for i in range(30)}
    figure, (left, right) = plt.subplots(1, 2)
    plot.learning_curves(many, left, legend=False)
    for _ in range(2):
        plot.learning_curves(result, left, legend=False)
    plot.learning_curves({"rule 7": many["rule 7"]}, right)

    def look(line):
        return line.get_color(), str(line._unscaled_dash_pattern)

    assert len(set(map(look, left.lines))) == len(left.lines) == 32
    assert len({line.get_color() for line in left.lines[:10]}) == 10
    assert look(right.lines[0]) == look(left.lines[7])
    assert len(plot.legend(figure).get_texts()) == 31
    assert right.get_legend() is None


@pytest.mark.parametrize("layout", [None, "constrained", "tight"])
def test_a_legend_covers_no_axes_and_stays_in_the_figure(layout, gq, td):
    figure, axes = plt.subplots(1, 2, figsize=(9, 3), layout=layout)
    for ax in axes:
        plot.sensitivity([gq.sel(target=0.5), td.sel(target=0.5)], ax)
    figure.canvas.draw()
    for box in (ax.get_legend().get_window_extent() for ax in axes):
        assert not any(box.overlaps(ax.get_window_extent()) for ax in axes)
        assert box.x1 <= figure.bbox.x1


def test_trajectories_are_a_line_per_weight():
    baird = gtd.problems.baird()
    result = sweep(gtd.td, baird, {"alpha": 0.01}, seeds=3, steps=99, metrics="weights")
    handles, labels = plot.trajectories(result).get_legend_handles_labels()
    assert labels == [f"θ[{i}]" for i in range(8)]
    drawn = np.transpose([line.get_ydata() for line in handles])
    np.testing.assert_allclose(drawn, result.weights.mean("seed"), rtol=1e-5)


def test_a_return_error_is_drawn_on_a_log_scale_under_any_name():
    sensors = np.column_stack([np.sin(np.arange(200) / 5), np.ones(200)])
    stream = gtd.problems.from_stream(sensors, 20 + sensors[:, 0], 0.5)
    grid, metrics = {"alpha": [0.03, 0.1]}, {"miss": "return_error"}
    result = sweep(gtd.td, stream, grid, seeds=1, steps=stream.steps, metrics=metrics)
    assert plot.learning_curves(result).get_yscale() == "log"
    assert plot.sensitivity(result).get_yscale() == "log"
