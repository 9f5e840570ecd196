"""Statistics over tasks and seeds, as Agarwal et al. (2021) report them."""

from collections.abc import Sequence
from typing import TypedDict, Unpack, overload

import numpy as np
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.results import naming
from gtd_jax.results.datasets import Result, find_record
from gtd_jax.results.record import Better
from gtd_jax.stats import stratified
from gtd_jax.stats.choosing import Statistic
from gtd_jax.stats.tasks import Ranges, Task, TaskScores, require_alike
from gtd_jax.stats.uncertainty import TRIMMED_SHARES, Across, aligned, as_dataset, tail_of


class _AggregateOptions(TypedDict, total=False):
    statistic: Statistic
    confidence: float
    resamples: int


@overload
def aggregate(
    result: Result,
    ranges: Ranges[Task],
    metric: str | None = None,
    **options: Unpack[_AggregateOptions],
) -> xr.Dataset: ...


@overload
def aggregate(
    result: dict[str, xr.Dataset],
    ranges: Ranges[Task],
    metric: str | None = None,
    **options: Unpack[_AggregateOptions],
) -> dict[str, xr.Dataset]: ...


def aggregate(
    result: Result | dict[str, xr.Dataset],
    ranges: Ranges[Task],
    metric: str | None = None,
    *,
    statistic: Statistic = "iqm",
    confidence: float = 0.95,
    resamples: int = 2000,
) -> xr.Dataset | dict[str, xr.Dataset]:
    """Estimates the IQM or the mean of normalised scores over tasks and seeds, with an interval.

    The interval comes from a stratified bootstrap-t, so it covers other seeds on these tasks, and
    not other tasks. A diverged run scores −inf. That makes the mean −inf, and the IQM too once more
    than a quarter of all runs have diverged.

    Args:
        result: A result on several problems, any variable of it, or a dict of results by name.
        ranges: For each task's label, the scores that count as 0 and as 1. The better one counts as
            1. With several problem axes, a label is a tuple. One pair serves for all tasks.
        metric: The variable to take from a result; see `scores`.
        statistic: "iqm" for the mean of the middle half of all runs, or "mean".
        confidence: How often the interval should cover the true value.
        resamples: How many bootstrap resamples to draw. They are the same in every call.

    Returns:
        A Dataset of `estimate`, `low` and `high`, with the number of `runs` and of `diverged` ones.
        It has every dimension of the variable but `seed` and the problem axes, and `table` prints
        it. A dict of results gives a dict of those.

    Raises:
        ValueError: If a task has no range, or one that runs against the metric's direction. If the
            results of a dict differ in their tasks or their metric, or one is from a log. For any
            cause that `interval` has.

    Examples:
        >>> import gtd_jax as gtd, xarray as xr
        >>> returns = [[500, 260, 380, 20], [-80, -290, -185, -500]]
        >>> scores = xr.DataArray(returns, {"problem": ["pole", "arm"], "seed": range(4)})
        >>> ranges = {"pole": (20, 500), "arm": (-500, -80)}
        >>> gtd.stats.aggregate(scores, ranges).estimate.item()
        0.625
    """
    trim = inputs.one_of("statistic", statistic, TRIMMED_SHARES)
    tail = tail_of(confidence)
    resamples = inputs.count("resamples", resamples)

    def summary(by_task: TaskScores) -> xr.Dataset:
        normalised = by_task.normalised(ranges)
        rows = np.transpose(
            [stratified.of_trimmed_mean(cell, trim, tail, resamples) for cell in normalised]
        )
        if normalised.shape[2] > 1:
            lowest, highest = by_task.normalised_bounds(ranges)
            rows[1] = np.where(np.isinf(rows[1]), rows[1], np.maximum(rows[1], lowest))
            rows[2] = np.minimum(rows[2], highest)
            rows[1:] = np.minimum(rows[1], rows[0]), np.maximum(rows[2], rows[0])
        cells = by_task.cells
        diverged = np.isinf(normalised).sum(axis=(1, 2)).reshape(cells.shape)
        counts = {"diverged": (cells.dims, diverged), "runs": normalised[0].size}
        name = "IQM" if statistic == "iqm" else "Mean"
        heading = f"{name} of normalised {naming.metric_phrase(by_task.values)}"
        return _named(as_dataset(rows, cells).assign(counts), by_task.values, heading)

    if not isinstance(result, dict):
        return summary(TaskScores.of(result, metric))
    several = {name: TaskScores.of(named_result, metric) for name, named_result in result.items()}
    require_alike(several.values())
    return {name: summary(by_task) for name, by_task in several.items()}


def improvement(
    first: Result,
    second: Result,
    metric: str | None = None,
    *,
    confidence: float = 0.95,
    across: Across | Sequence[Across] = (),
    better: Better | None = None,
) -> xr.Dataset:
    """Estimates the chance that a run of `first` beats a run of `second` on a random task.

    On each task, every run of one meets every run of the other, so the scores need no normalising
    and the seeds may differ. A tie is half a win. A diverged run loses to every run but another
    diverged one, with which it ties.

    Args:
        first: A result on one or several problems, or a variable of one.
        second: Another, with the same values along every axis but `seed`.
        metric: The variable to take from each result; see `scores`.
        confidence: How often the interval should cover the true chance.
        across: What the two may differ in, as in `compare`.
        better: Whether a "lower" or a "higher" score is better. Default: what the metric declares.

    Returns:
        A Dataset of `estimate`, `low` and `high`, with every dimension but `seed` and the problem
        axes. Where `low` is above 0.5, the first is better. `table` prints it.

    Raises:
        ValueError: If the metric has no direction and `better` gives none, or a result is from a
            log. For any cause that `compare` has, other than different seeds.

    Examples:
        >>> import gtd_jax as gtd, xarray as xr
        >>> first, second = (xr.DataArray(x, dims="seed") for x in ([2, 4, 5, 6], [1, 2, 3, 7]))
        >>> gtd.stats.improvement(first, second, better="higher").estimate.item()
        0.65625
    """
    tail = tail_of(confidence)
    a = TaskScores.of(first, metric)
    b = TaskScores.of(second, metric)
    values = a.values
    b = TaskScores(aligned(values, b.values, across, paired=False), a.axes)
    directions = {each.values.attrs.get("better") for each in (a, b)} - {None}
    if better is None and len(directions) != 1:
        raise ValueError(
            f"the metric {values.attrs.get('metric', values.name)!r} has no direction, so no run "
            "beats another. Pass better='higher' or better='lower'"
        )
    sign = inputs.one_of("better", better or directions.pop(), {"higher": 1, "lower": -1})
    same_seed = a.values.seed.values[:, None] == b.values.seed.values
    rows = [
        stratified.of_improvement(own, rivals, same_seed, tail)
        for own, rivals in zip(a.scaled(0, sign), b.scaled(0, sign), strict=True)
    ]
    rival = find_record(b.values)
    heading = f"Chance of beating {rival.label}" if rival else "Chance of improvement"
    heading += f" in {naming.metric_phrase(values)}"
    return _named(as_dataset(np.transpose(rows), a.cells), values, heading)


def _named(summary: xr.Dataset, values: xr.DataArray, heading: str) -> xr.Dataset:
    """Gives a statistic the attributes by which a table names its row and its column."""
    record = find_record(values)
    names = {"algorithm": record.algorithm, "label": record.label} if record else {}
    return summary.assign_attrs(names, heading=heading, better="higher")
