"""Maps over two hyper-parameters, a cell per setting."""

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm, Normalize
from matplotlib.patches import Rectangle

from gtd_jax import stats
from gtd_jax.plot import frames, wording
from gtd_jax.plot.frames import Panel
from gtd_jax.results import naming

_BOUNDARY_COLOUR = "#D55E00"


def heat_map(
    result: xr.Dataset,
    ax: Axes | None = None,
    *,
    x: str = "alpha",
    y: str = "eta",
    metric: str | None = None,
) -> Panel:
    """Plots the mean score over two hyper-parameters, with a coloured cell for each setting.

    Any further hyper-parameters are at their best in each cell. A grey cell with a cross had a run
    that diverged. A star marks the best cell, if the metric has a direction.

    Args:
        result: One result of `gtd.sweep`, on one problem.
        ax: The axes to draw on. Default: those of a new figure.
        x: The hyper-parameter on the horizontal axis.
        y: The hyper-parameter on the vertical axis.
        metric: The score to draw; see `gtd.stats.scores`.

    Returns:
        The matplotlib axes.

    Raises:
        ValueError: If the result is not from a sweep, lacks the metric or the axis `x` or `y`, or
            still has several problems. If there are further settings to choose from, but the metric
            has no direction.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1], "eta": [0.5, 1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> ax = gtd.plot.heat_map(result)
        >>> ax.get_xlabel(), ax.get_ylabel(), ax.images[0].get_array().shape
        ('α', 'η', (2, 2))
    """
    values = stats.scores(stats.best(result, metric, keep=[x, y], allow_diverged=True), metric)
    values = frames.check_axes(values, x, y)
    cells = _cells(values.mean("seed", skipna=False) if "seed" in values.dims else values, x, y)
    ax = _grid(ax, cells, x, y)
    diverged = np.isinf(cells.values)
    finite = cells.values[~diverged]
    higher_is_better = values.attrs.get("better") == "higher"
    norm = Normalize()
    clipped = False
    if naming.is_error(values) and finite.size and finite.min() > 0:
        # Settings on the brink of divergence would take up the whole scale.
        norm = LogNorm(finite.min(), min(finite.max(), 10 * np.median(finite)))
        clipped = finite.max() > 10 * np.median(finite)
    colours = colormaps["viridis" if higher_is_better else "viridis_r"].with_extremes(bad="0.85")
    image = ax.imshow(
        np.ma.array(cells.values, mask=diverged), colours, norm, aspect="auto", origin="lower"
    )
    if finite.size:
        bar = ax.figure.colorbar(
            image, ax=ax, label=wording.metric_label(values), extend="max" if clipped else "neither"
        )
        if isinstance(norm, LogNorm):
            frames.plain_numbers(bar.long_axis)
    if finite.size and "better" in values.attrs:
        row, column = np.argwhere(
            cells.values == (finite.max() if higher_is_better else finite.min())
        )[0]
        ax.plot(
            column, row, "*", color="white", markeredgecolor="black", markersize=10, label="best"
        )
    if diverged.any():
        ax.plot(*np.nonzero(diverged)[::-1], "x", color="0.3", markersize=5, label="diverged")
    return ax


def stability_map(
    exact: xr.Dataset,
    ax: Axes | None = None,
    *,
    x: str = "alpha",
    y: str = "eta",
    legend: bool = True,
) -> Panel:
    """Draws a line around the settings that are stable in mean square.

    Settings that are unstable even in the mean are hatched. If the result has no verdict on the
    mean square, only the hatching is drawn. A question mark shows where a verdict is unknown.

    Args:
        exact: A result of `gtd.exact.sweep`, with one value on every axis but `x` and `y`.
        ax: The axes to draw on. Pass those of a `heat_map` of the same grid to draw on top of it.
            Default: those of a new figure.
        x: The hyper-parameter on the horizontal axis.
        y: The hyper-parameter on the vertical axis.
        legend: Whether to draw a legend above the axes.

    Returns:
        The matplotlib axes.

    Raises:
        ValueError: If `exact` is not from `gtd.exact.sweep`, lacks the axis `x` or `y`, or has
            several values on another axis. If `ax` holds a heat map of other values.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.1, 8], "eta": [0.5, 1]}
        >>> ax = gtd.plot.stability_map(gtd.exact.sweep(gtd.tdc, problem, grid))
        >>> ax.get_legend_handles_labels()[1]
        ['stable in mean square']
    """
    if "mean_stable" not in exact:
        raise ValueError("stability_map needs a result of gtd.exact.sweep")
    mean_stable = _cells(frames.check_axes(exact.mean_stable, x, y), x, y)
    if ax is not None and ax.images:
        shown_ticks = [
            [text.get_text() for text in tick_labels]
            for tick_labels in (ax.get_xticklabels(), ax.get_yticklabels())
        ]
        if shown_ticks != [_ticks(mean_stable[x]), _ticks(mean_stable[y])]:
            raise ValueError(f"the heat map on these axes has other values of {x} or {y}")
    ax = _grid(ax, mean_stable, x, y)
    for number, (row, column) in enumerate(np.argwhere(mean_stable.values == 0)):
        label = None if number else "unstable at any small α"
        cell = Rectangle((column - 0.5, row - 0.5), 1, 1, label=label)
        cell.set(hatch="///", fill=False, linewidth=0, edgecolor=_BOUNDARY_COLOUR)
        ax.add_patch(cell)
    unknown = mean_stable.isnull().values
    if "mean_square_stable" in exact:
        verdicts = _cells(frames.check_axes(exact.mean_square_stable, x, y), x, y)
        unknown = unknown | verdicts.isnull().values
        stable = np.pad(verdicts.values == 1, 1)
        edges = [
            [(c - 0.5, r - 1.5), (c - 0.5, r - 0.5)]
            for r, c in np.argwhere(np.diff(stable, axis=1))
        ]
        edges += [
            [(c - 1.5, r - 0.5), (c - 0.5, r - 0.5)]
            for r, c in np.argwhere(np.diff(stable, axis=0))
        ]
        outline = LineCollection(edges, colors=_BOUNDARY_COLOUR, linewidths=2.5, capstyle="round")
        outline.set(label="stable in mean square", zorder=3, clip_on=False)
        ax.add_collection(outline, autolim=False)
    if unknown.any():
        rows, columns = np.nonzero(unknown)
        ax.plot(columns, rows, linestyle="", marker="$?$", color=_BOUNDARY_COLOUR, label="unknown")
    if legend:
        ax.legend(
            loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, fontsize="small", frameon=False
        )
    return ax


def _cells(values: xr.DataArray, x: str, y: str) -> xr.DataArray:
    return values.sortby([x, y]).transpose(y, x)


def _ticks(labels: xr.DataArray) -> list[str]:
    return [
        f"{v:.3g}" if isinstance(v, float) else wording.literal(v) for v in labels.values.tolist()
    ]


def _grid(ax: Axes | None, cells: xr.DataArray, x: str, y: str) -> Panel:
    ax = frames.axes_or_new(ax)
    rows, columns = cells.shape
    ax.set_xticks(range(columns), _ticks(cells[x]), rotation=90 if columns > 7 else 0)
    ax.set_yticks(range(rows), _ticks(cells[y]))
    ax.set(xlabel=wording.axis_label(x), ylabel=wording.axis_label(y))
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(-0.5, rows - 0.5))
    return ax
