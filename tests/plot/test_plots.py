import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_rgb

import gtd_jax as gtd
from gtd_jax import plot, stats
from gtd_jax.plot import frames
from tests.helpers import ALGORITHMS, GRID, HYPER, sweep, walk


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


def nearest(colours):
    pairs = itertools.combinations(map(to_rgb, colours), 2)
    return min(np.linalg.norm(np.subtract(*pair)) for pair in pairs)


def test_colours_that_meet_are_far_apart(td):
    network = gtd.networks.mlp([4])
    names = "q_lambda", "qrc", "stream_q", "stream_ac", "dqn", "replay_qrc"
    agents = [vars(gtd.deep)[name](network) for name in names]
    agents += [agents[0].alias(name, name) for name in ("ppo", "gradient_ppo", "pqn")]
    assert nearest(plot.look(agent)["color"] for agent in agents) > 0.2
    ax = plot.learning_curves(dict.fromkeys("abcd", td.sel(target=0.5, alpha=0.1)))
    assert nearest(line.get_color() for line in ax.lines) > 0.6


def test_named_problems_are_points_with_error_bars(td):
    problems = dict(zip("xyz", GRID.problems, strict=True))
    named = sweep(gtd.td, problems, {"alpha": 0.1}, seeds=5, steps=300, curve_points=11)
    ax = plot.problem_axis({"a": named, "b": named}, along="problem")
    assert [line.get_linestyle() for line in ax.lines] == ["None"] * 2
    assert [label.get_text() for label in ax.get_xticklabels()] == ["x", "y", "z"]
    assert (ax.lines[0].get_xdata() < ax.lines[1].get_xdata()).all()
    interval = stats.interval(named)
    ends = np.array(ax.collections[0].get_segments())[..., 1]
    np.testing.assert_allclose(ends.T, [interval.low, interval.high])
    assert plot.problem_axis(td, along="target").lines[0].get_linestyle() == "-"


@pytest.mark.parametrize("rows", [(59_500, 59_700), (1_200_000, 1_200_040), (0, 300_000)])
@pytest.mark.parametrize("inches", [2.5, 4, 6.6])
def test_the_labels_of_steps_do_not_touch(rows, inches):
    _, ax = plt.subplots(figsize=(inches, 2))
    ax.set_xlim(rows)
    frames.short_counts(ax.xaxis)
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert len(boxes) > 1
    assert all(left.x1 < right.x0 for left, right in itertools.pairwise(boxes))


def test_a_profile_is_the_share_of_runs_above_each_score(td):
    result = td.sel(alpha=0.1).copy(deep=True)
    result.rmspbe_mean[0, :6] = np.inf
    result.rmspbe_mean[1, 0] = 1e30
    ax = plot.profile(result, (0.5, 0))
    x, y = ax.lines[0].get_data()
    normalised = (result.rmspbe_mean.values.astype(float) - 0.5) / -0.5
    np.testing.assert_allclose(y, [(normalised > score).mean() for score in x])
    assert (y[0], y[-1], len(x)) == (0.9, 0, 56)
    assert ax.get_xlim()[0] > -1.1
    assert ax.get_legend().get_texts()[0].get_text() == "TD (diverged)"
    with pytest.raises(ValueError, match="axis 'alpha'"):
        plot.profile(td, (0.5, 0))
