"""Predictions of a stream, over the returns that followed."""

from typing import Protocol, runtime_checkable

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from gtd_jax import stats
from gtd_jax.checks import inputs
from gtd_jax.plot import frames, legends, looks, wording
from gtd_jax.plot.curves import Results
from gtd_jax.plot.frames import Panel
from gtd_jax.results import naming
from gtd_jax.results.datasets import problem_indices, record_of
from gtd_jax.results.record import even_times


@runtime_checkable
class StreamLike(Protocol):
    """The attributes of a problem from `from_stream` that the plot uses."""

    @property
    def returns(self) -> np.ndarray: ...

    @property
    def names(self) -> tuple[str, ...]: ...

    @property
    def steps(self) -> int: ...

    @property
    def step_rows(self) -> np.ndarray | None: ...

    @property
    def identity(self) -> str: ...


def predictions(
    results: Results,
    stream: StreamLike,
    ax: Axes | None = None,
    *,
    entry: int = 0,
    legend: bool = True,
) -> Panel:
    """Plots what learners predicted at each row of a stream, over the return that really followed.

    Where a point of the curve is a mean over several rows, the returns are averaged alike. Their
    line has a gap where they are not known.

    Args:
        results: A result of `gtd.sweep` with `steps=` and the metric "predictions", a list of them,
            or a dict of them by label. Choose one setting first, and rows with `.sel(step=...)`.
        stream: The problem that they ran on.
        ax: The axes to draw on. Default: those of a new figure.
        entry: Which prediction of a horde to draw.
        legend: Whether to draw a legend beside the axes.

    Returns:
        The matplotlib axes.

    Raises:
        ValueError: If a result lacks that curve, still has several settings, went on from a state
            part of the way through the stream, or is from another problem.

    Examples:
        >>> import gtd_jax as gtd, numpy as np
        >>> phase = np.arange(500) / 10
        >>> sensors = np.column_stack([np.sin(phase), np.cos(phase)])
        >>> stream = gtd.problems.from_stream(sensors, sensors[:, 0], 0.9)
        >>> options = {"steps": stream.steps, "metrics": "predictions", "curve_points": "all"}
        >>> result = gtd.sweep(gtd.td, stream, {"alpha": 0.1}, seeds=1, **options)
        >>> gtd.plot.predictions(result, stream).get_ylabel()
        'Prediction 0, γ = 0.9'
    """
    if not isinstance(stream, StreamLike):
        raise ValueError(f"stream must be a problem from gtd.problems.from_stream, got {stream!r}")
    entry = inputs.count("entry", entry, least=0, most=len(stream.names) - 1)
    lines = [(k, result, _curve(result, stream, entry)) for k, result in naming.labelled(results)]
    rows = np.arange(stream.steps) if stream.step_rows is None else stream.step_rows
    returns = stream.returns.reshape(len(stream.returns), -1)[
        rows[rows < len(stream.returns)], entry
    ]
    sums = np.append(0, np.nancumsum(returns, dtype=float))
    unknown = np.append(0, np.cumsum(np.isnan(returns)))
    first, last, _ = lines[0][2]
    first, last = first[last <= len(returns)], last[last <= len(returns)]

    ax = frames.axes_or_new(ax)
    means = np.where(unknown[last] > unknown[first], np.nan, sums[last] - sums[first]) / (
        last - first
    )
    ax.plot((rows[first] + rows[last - 1]) / 2, means, color="0.75", linewidth=3, label="Return")
    for label, result, (first, last, values) in lines:
        look = looks.distinct_look(ax, text := wording.literal(label), result)
        middles = (rows[first] + rows[last - 1]) / 2
        ax.plot(middles, values, linewidth=1.2, label=text, markersize=0, **look)
    ax.set(xlabel="Row", ylabel=wording.literal(stream.names[entry]))
    frames.short_counts(ax.xaxis)
    ax.grid(alpha=0.25, linewidth=0.5)
    if legend:
        legends.beside(ax)
    return ax


def _curve(result: xr.Dataset, stream: StreamLike, entry: int) -> tuple[np.ndarray, ...]:
    """For each point: its first step, the step after its last, and the mean over the seeds."""
    stats.swept(result)
    record = record_of(result)
    if "predictions" not in result or "step" not in result.dims or record.runs is None:
        raise ValueError(
            "the result has no such curve; sweep with steps= and metrics='predictions'"
        )
    values = result.predictions
    values = values.sel(predictions_entry=entry) if stream.returns.ndim == 2 else values
    values = frames.check_axes(values, "step")
    if record.problems[problem_indices(record, values).values.flat[0]].digest != stream.identity:
        raise ValueError("the result is not from this stream")
    runs = record.runs
    if runs.past.stages and runs.length != stream.steps:
        raise ValueError("a run that went on from a state must cover the whole stream")
    last = values.step.values - runs.past.elapsed
    points = runs.length + 1 if runs.curve_points == "all" else int(runs.curve_points)
    ends = even_times(runs.length, points).astype(int)
    means = values.mean("seed", skipna=False) if "seed" in values.dims else values
    return ends[np.searchsorted(ends, last) - 1], last, means.where(np.isfinite(means)).values
