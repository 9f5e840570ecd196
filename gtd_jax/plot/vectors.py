"""The entries of a vector over time."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from gtd_jax import stats
from gtd_jax.checks import inputs
from gtd_jax.plot import frames, legends, looks, wording
from gtd_jax.plot.frames import Panel

_RUNS_DRAWN = 10
_MAX_ENTRIES = 64


def trajectories(
    result: xr.Dataset,
    ax: Axes | None = None,
    *,
    metric: str | None = None,
    expected: np.ndarray | None = None,
    legend: bool = True,
) -> Panel:
    """Plots each entry of a vector metric, such as "weights", along steps or episodes.

    Each entry gets a bold line for its mean over all seeds, and faint ones for the first ten runs.

    Args:
        result: A result of `gtd.sweep`, at one setting and on one problem. Choose entries with
            `.sel(weights_entry=...)`.
        ax: The axes to draw on. Default: those of a new figure.
        metric: The metric to draw. Default: the first that is a vector.
        expected: An array [steps, entries] to draw in place of the mean, such as the result of
            `gtd.exact.expected_weights`.
        legend: Whether to draw a legend beside the axes.

    Returns:
        The matplotlib axes.

    Raises:
        ValueError: If the result is not from a sweep, has no curve of such a vector, has more than
            64 entries, or still has several settings or problems. If `expected` is not a matrix,
            has too few entries, or is given for a sweep by episodes.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, setting = gtd.problems.random_walk(), {"alpha": 0.1}
        >>> result = gtd.sweep(
        ...     gtd.tdc, problem, setting, seeds=4, steps=100, metrics="weights", progress=False
        ... )
        >>> gtd.plot.trajectories(result).get_legend_handles_labels()[1]
        ['θ[0]', 'θ[1]', 'θ[2]', 'θ[3]', 'θ[4]']
    """
    stats.swept(result)
    vectors = [k for k in map(str, result.data_vars) if f"{k}_entry" in result.dims]
    if not vectors:
        raise ValueError("the result has no curve of a vector; sweep with metrics='weights'")
    name = vectors[0] if metric is None else metric
    entry_dim = inputs.one_of("metric", name, {vector: f"{vector}_entry" for vector in vectors})
    unit = "episode" if "episode" in result.dims else "step"
    values = frames.check_axes(result[name], unit, entry_dim)
    values = values if "seed" in values.dims else values.expand_dims("seed")
    values = values.where(np.isfinite(values)).transpose(entry_dim, unit, "seed")
    if len(values) > _MAX_ENTRIES:
        raise ValueError(
            f"{len(values)} entries are over {_MAX_ENTRIES}; choose with .sel({entry_dim}=)"
        )
    times = values[unit].values
    means = values.values.mean(axis=-1)
    if expected is not None:
        if unit != "step":
            raise ValueError("expected weights go by steps; sweep with steps=")
        table = inputs.shaped("expected", inputs.floats("expected", expected), (None, None))
        if table.shape[1] <= values[entry_dim].max():
            raise ValueError(f"expected has {table.shape[1]} entries, and the result has more")
        times = times[0] + np.arange(1, len(table) + 1)
        means = table.T[values[entry_dim].values]

    ax = frames.axes_or_new(ax)
    symbol = "θ" if values.attrs.get("built_in") == "weights" else name
    for number, (entry_runs, mean) in enumerate(zip(values, means, strict=True)):
        look = looks.entry_look(number)
        label = wording.literal(f"{symbol}[{entry_runs[entry_dim].item()}]")
        ax.plot(values[unit], entry_runs[:, :_RUNS_DRAWN], linewidth=0.5, alpha=0.25, **look)
        ax.plot(times, mean, linewidth=1.8, label=label, zorder=3, **look)
    ax.set(xlabel=unit.capitalize(), ylabel=wording.metric_label(values))
    frames.short_counts(ax.xaxis)
    ax.grid(alpha=0.25, linewidth=0.5)
    if legend:
        legends.beside(ax)
    return ax
