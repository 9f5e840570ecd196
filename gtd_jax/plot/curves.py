"""Line plots: a mean over seeds with its 95% interval, a line per algorithm."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from gtd_jax import stats
from gtd_jax.plot import bands, frames, legends, looks, wording
from gtd_jax.plot.frames import Panel
from gtd_jax.results import naming
from gtd_jax.results.bounds import Bounds
from gtd_jax.results.datasets import find_record
from gtd_jax.results.record import SETTING
from gtd_jax.stats.choosing import Statistic

Results: TypeAlias = xr.Dataset | Sequence[xr.Dataset] | Mapping[str, xr.Dataset]
Line: TypeAlias = tuple[str, xr.Dataset, xr.DataArray]  # a label, its result, and what is drawn
_DIVERGED = "diverged"


def learning_curves(
    results: Results,
    ax: Axes | None = None,
    *,
    metric: str | None = None,
    legend: bool = True,
    statistic: Statistic = "mean",
    bounds: Bounds | None = None,
) -> Panel:
    """Plots a metric along steps or episodes, with swept hyper-parameters at their best.

    Each result is a line for the mean over seeds, in a band for its 95% interval. A cross at the
    edge of the plot shows where a run first diverged.

    Args:
        results: A result of `gtd.sweep`, a list of them, or a dict of them by label. Each must be
            on one problem, which `.sel` can choose.
        ax: The axes to draw on. Default: those of a new figure.
        metric: The metric to draw and to choose settings by. Default: each result's first.
        legend: Whether to draw a legend beside the axes.
        statistic: "mean", or "iqm" for the interquartile mean over the seeds.
        bounds: The lowest and the highest possible score, as in `gtd.stats.interval`.

    Returns:
        The matplotlib axes.

    Raises:
        ValueError: If there are no results, or one is not from a sweep, lacks the metric or its
            curve, or still has several problems. If there are settings to choose from, but the
            metric has no direction.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> ax = gtd.plot.learning_curves(result)
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('Step', 'RMSPBE')
        >>> ax.figure.savefig("curves.png")
    """
    lines = []
    for label, result in labelled(results):
        name = stats.scores(result, metric).attrs["metric"]
        if name not in result:
            raise ValueError(
                f"the result of {label} has no curves; sweep with curve_points above 0"
            )
        lines.append(
            (
                label,
                result,
                stats.scores(stats.best(result, metric, allow_diverged=True)[[name]], name),
            )
        )
    unit = "episode" if "episode" in lines[0][2].dims else "step"
    ax = _draw(_with_old_curves_marked(lines), unit, ax, legend, statistic, bounds, is_curve=True)
    ax.set_xlabel(unit.capitalize())
    frames.short_counts(ax.xaxis)
    return ax


def sensitivity(
    results: Results,
    ax: Axes | None = None,
    *,
    along: str = "alpha",
    metric: str | None = None,
    legend: bool = True,
    statistic: Statistic = "mean",
    bounds: Bounds | None = None,
) -> Panel:
    """Plots the score against one hyper-parameter, with the others at their best for each value.

    An algorithm without that hyper-parameter is a level line. A cross at the edge of the plot marks
    a value at which a run diverged.

    Args:
        results: A result of `gtd.sweep`, a list of them, or a dict of them by label. Each must be
            on one problem, which `.sel` can choose.
        ax: The axes to draw on. Default: those of a new figure.
        along: The hyper-parameter on the horizontal axis. It may come from a list of settings.
        metric: The score to draw; see `gtd.stats.scores`.
        legend: Whether to draw a legend beside the axes.
        statistic: "mean", or "iqm" for the interquartile mean over the seeds.
        bounds: The lowest and the highest possible score, as in `gtd.stats.interval`.

    Returns:
        The matplotlib axes.

    Raises:
        ValueError: If no result varies `along`, or one is not from a sweep, lacks the metric, or
            still has several problems. If there are settings to choose from, but the metric has no
            direction.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> ax = gtd.plot.sensitivity(result, along="alpha")
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('α', 'Mean RMSPBE')
    """
    labelled_results = labelled(results)
    swept_values = [result[along] for _, result in labelled_results if along in _varied(result)]
    if not swept_values:
        raise ValueError(f"no result has the axis {along!r}")
    all_values = np.unique(np.concatenate(swept_values))
    lines = []
    for label, result in labelled_results:
        if along in _varied(result) and along not in result.dims:
            frames.check_axes(stats.scores(result, metric), SETTING)
            lines.append((label, result, _by_value(result, along, metric)))
            continue
        keep = [along] if along in result.dims else []
        values = stats.scores(stats.best(result, metric, keep=keep, allow_diverged=True), metric)
        if not keep:
            values = values.drop_vars(along, errors="ignore").expand_dims({along: all_values})
        lines.append((label, result, values))
    ax = _draw(lines, along, ax, legend, statistic, bounds, is_curve=False)
    if (
        all_values.dtype.kind in "iuf"
        and all_values.min() > 0
        and all_values.max() > 8 * all_values.min()
    ):
        ax.set_xscale("log")
        frames.plain_numbers(ax.xaxis)
    return ax


def problem_axis(
    results: Results,
    ax: Axes | None = None,
    *,
    along: str,
    metric: str | None = None,
    legend: bool = True,
    statistic: Statistic = "mean",
    bounds: Bounds | None = None,
) -> Panel:
    """Plots the score along a problem axis, at the one setting that is best on average along it.

    Problems with names, such as those of a dict, get points with error bars and no line.

    Args:
        results: A result of `gtd.sweep` on several problems, a list of them, or a dict by label.
        ax: The axes to draw on. Default: those of a new figure.
        along: The problem axis to put on the horizontal axis.
        metric: The score to draw; see `gtd.stats.scores`.
        legend: Whether to draw a legend beside the axes.
        statistic: "mean", or "iqm" for the interquartile mean over the seeds.
        bounds: The lowest and the highest possible score, as in `gtd.stats.interval`.

    Returns:
        The matplotlib axes.

    Raises:
        ValueError: If there are no results, or one is not from a sweep, lacks the metric or the
            axis `along`, or has several values on another problem axis. If there are settings to
            choose from, but the metric has no direction.

    Examples:
        >>> import gtd_jax as gtd
        >>> walks = gtd.problem_grid(gtd.problems.random_walk, target=[0.4, 0.6])
        >>> grid = {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, walks, grid, seeds=4, steps=100, progress=False)
        >>> gtd.plot.problem_axis(result, along="target").lines[0].get_xdata().tolist()
        [0.4, 0.6]
    """
    lines = [
        (
            label,
            result,
            stats.scores(stats.best(result, metric, average=along, allow_diverged=True), metric),
        )
        for label, result in labelled(results)
    ]
    return _draw(lines, along, ax, legend, statistic, bounds, is_curve=False)


def labelled(results: Results) -> list[tuple[str, xr.Dataset]]:
    """Pairs each result with its label, and refuses any that is not from a sweep."""
    pairs = naming.labelled(results)
    for _, result in pairs:
        stats.swept(result)
    return pairs


def _varied(result: xr.Dataset) -> list[Hashable]:
    """The names of a result's axes, and of the hyper-parameters in its list of settings."""
    return [
        *result.dims,
        *(name for name, coordinate in result.coords.items() if coordinate.dims == (SETTING,)),
    ]


def _by_value(result: xr.Dataset, along: str, metric: str | None) -> xr.DataArray:
    """Selects the scores of the best listed setting at each value of a hyper-parameter."""
    chosen = [
        stats.best(group, metric, allow_diverged=True)[SETTING].item()
        for _, group in result[[stats.scores(result, metric).name, "diverged"]].groupby(along)
    ]
    return stats.scores(result, metric).sel({SETTING: chosen}).swap_dims({SETTING: along})


def _with_old_curves_marked(lines: list[Line]) -> list[Line]:
    """Marks the curves of single episodes, which 0.2.0 saved, if they stand among averaged ones."""

    def is_averaged(result: xr.Dataset, curve: xr.DataArray) -> bool:
        runs = (record := find_record(result)) and record.runs
        metric = runs.metrics.get(str(curve.name)) if runs else None
        return bool(metric and metric.averaged)

    averaged = [is_averaged(result, curve) for _, result, curve in lines]
    return [
        (label if new or not any(averaged) else f"{label} (single episodes)", result, curve)
        for (label, result, curve), new in zip(lines, averaged, strict=True)
    ]


def _draw(
    lines: list[Line],
    along: str,
    ax: Axes | None,
    legend: bool,
    statistic: Statistic,
    bounds: Bounds | None,
    is_curve: bool,
) -> Panel:
    example = lines[0][2]
    points = []
    for *_, values in lines:
        values = bands.known(frames.check_axes(values, along), along)
        values = values.sortby(along) if values[along].dtype.kind in "iuf" else values
        points.append(bands.with_band(values, statistic, bounds))
    ax = frames.axes_or_new(ax)
    worst_is_low = example.attrs.get("better") == "higher"
    # Points with names share a place on the axis, so those of each result stand a little aside.
    offsets = (np.arange(len(lines)) - (len(lines) - 1) / 2) * min(0.12, 0.7 / len(lines))
    for (label, result, _), band, offset in zip(lines, points, offsets, strict=True):
        style = looks.distinct_look(ax, wording.literal(label), result)
        _line(ax, label, band, along, style, is_curve, worst_is_low, offset)

    ax.set_xlabel(wording.axis_label(along))
    ax.set_ylabel(wording.metric_label(example, statistic))
    if naming.is_error(example):
        _fit_log_scale(ax, is_curve)
    else:
        _fit_linear_scale(ax)
    ax.grid(alpha=0.25, linewidth=0.5)
    if legend:
        legends.beside(ax)
    return ax


def _line(
    ax: Axes,
    label: str,
    band: xr.Dataset,
    along: str,
    style: looks.Look,
    is_curve: bool,
    worst_is_low: bool,
    offset: float,
) -> None:
    x, y = band[along].values, band.estimate.values
    is_joined = x.dtype.kind in "iuf"  # nothing lies between two names
    if not is_joined:
        x = frames.places(ax.xaxis, [wording.literal(entry) for entry in x]) + offset
        style = style | {"linestyle": "none"}
    diverged = np.isinf(y)
    suffix = looks.DIVERGED if diverged.all() or (is_curve and diverged.any()) else ""
    # On a curve, a few markers tell similar dashes apart. They are staggered from line to line.
    marker_spacing = max(1, len(x) // 6) if is_curve else 1
    ax.plot(
        x,
        np.where(diverged, np.nan, y),
        label=wording.literal(label) + suffix,
        linewidth=1.5,
        markersize=3.5 if is_joined else 5,
        markevery=(marker_spacing * len(ax.lines) * 2 // 7 % marker_spacing, marker_spacing),
        **style,
    )
    if "low" in band:
        low, high = bands.drawable_ends(band)
        if is_joined:
            ax.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
        else:
            ax.vlines(x, low, high, color=style["color"], linewidth=1.2)
    if diverged.any():
        inset = 0.025 + 0.035 * (sum(line.get_gid() == _DIVERGED for line in ax.lines) % 8)
        cross_xs = x[diverged][:1] if is_curve else x[diverged]
        cross_ys = np.full(len(cross_xs), inset if worst_is_low else 1 - inset)
        (crosses,) = ax.plot(
            cross_xs, cross_ys, "x", color=style["color"], transform=ax.get_xaxis_transform()
        )
        crosses.set(markersize=5, gid=_DIVERGED)


def _heights(ax: Axes) -> list[np.ndarray]:
    return [np.asarray(line.get_ydata(), float) for line in ax.lines if line.get_gid() != _DIVERGED]


def _fit_linear_scale(ax: Axes) -> None:
    """Fits the vertical axis to the lines, so the wide bands of few seeds cannot flatten them."""
    heights = np.concatenate(_heights(ax))
    heights = heights[np.isfinite(heights)]
    if heights.size:
        margin = 0.15 * np.ptp(heights) or abs(heights[0]) or 1
        bottom, top = ax.dataLim.intervaly + np.array([-margin, margin]) / 3
        ax.set_ylim(max(bottom, heights.min() - margin), min(top, heights.max() + margin))


def _fit_log_scale(ax: Axes, is_curve: bool) -> None:
    lines = [y[y > 0] for y in _heights(ax) if (y > 0).any()]
    if not lines:
        _fit_linear_scale(ax)
        return
    lowest, highest = min(y.min() for y in lines), max(y.max() for y in lines)
    if not is_curve:  # settings on the brink of divergence would flatten all the others
        typical_height = max(min(max(y[0], np.median(y)), 1000 * y.min()) for y in lines)
        highest = min(highest, 3 * typical_height)
    margin = max(highest / lowest, 1.2) ** 0.08
    ax.set_yscale("log")
    ax.set_ylim(lowest / margin, highest * margin)
    frames.plain_numbers(ax.yaxis)
