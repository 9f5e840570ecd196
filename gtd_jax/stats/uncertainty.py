"""Intervals over seeds, and paired comparisons."""

import warnings
from collections.abc import Sequence
from typing import Literal, TypeAlias, TypedDict, Unpack, overload

import numpy as np
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.results import intervals, naming
from gtd_jax.results.comparing import differences
from gtd_jax.results.datasets import (
    Result,
    find_record,
    problem_indices,
)
from gtd_jax.stats.choosing import Statistic, scores

Across: TypeAlias = Literal["problems", "steps"]
Bounds: TypeAlias = tuple[float, float]
_STATISTICS = {"mean": intervals.of_mean, "iqm": intervals.of_interquartile_mean}


class TiedSeedsWarning(UserWarning):
    """Warns that all seeds have one score, and other runs may lie further from it than assumed."""


def _interval(
    terms: Sequence[xr.DataArray],
    confidence: float,
    resamples: int,
    spread: bool = False,
    bounds: Bounds | None = None,
    statistic: Statistic = "mean",
) -> xr.Dataset:
    """Computes the interval of the sum of `terms`.

    It describes their spread if `spread` is set or the seeds are resamples of a log, and otherwise
    their `statistic`.
    """
    of_statistic = inputs.one_of("statistic", statistic, _STATISTICS)
    tail = (1 - inputs.fraction("confidence", confidence)) / 2
    resamples = inputs.count("resamples", resamples)
    if any("seed" not in values.dims for values in terms):
        raise ValueError("an interval needs the seed axis; do not average over it first")
    terms = [values.transpose(*terms[0].dims).transpose("seed", ...) for values in terms]
    template = terms[0].isel(seed=0, drop=True)
    columns = [
        inputs.numbers(str(term.name or "values"), term.values, infinite=True).reshape(
            len(term), -1
        )
        for term in terms
    ]
    use_spread = np.any([_is("resampled", term, template) for term in terms], axis=0) | spread
    rows = np.empty((3, template.size))
    if use_spread.any():
        rows[:, use_spread] = intervals.of_spread(
            [column[:, use_spread] for column in columns], tail
        )
    if not use_spread.all():
        rows[:, ~use_spread] = of_statistic(
            [column[:, ~use_spread] for column in columns], tail, resamples
        )
    tied = np.all([(column == column[0]) & np.isfinite(column) for column in columns], axis=(0, 1))
    one_run = tied & np.all([_is("deterministic", term, template) for term in terms], axis=0)
    rows[1:, one_run] = [[-np.inf], [np.inf]]  # as from a single seed
    tied &= ~one_run & ~use_spread & ~_at_common_start(tied, template) & (len(columns[0]) > 1)
    if tied.any():
        tied_scores = np.array([column[0, tied] for column in columns])
        lowest, highest = _range_of_unseen_runs(tied_scores, len(columns) > 1, bounds)
        rows[:, tied] = intervals.of_tie(tied_scores.sum(0), lowest, highest, len(columns[0]), tail)
        if bounds is None and len(columns) == 1:
            _warn_if_contradicted(columns[0], lowest, highest)
    if bounds is None and len(terms) == 1 and naming.is_error(terms[0]):
        bounds = (0, np.inf) if (columns[0] >= 0).all() else None  # arithmetic keeps attributes
    if bounds is not None:
        rows[1:] = np.where(np.isinf(rows[0]) | one_run, rows[1:], rows[1:].clip(*bounds))
    named_rows = zip(("estimate", "low", "high"), rows.reshape(3, *template.shape), strict=True)
    return xr.Dataset({name: (template.dims, row) for name, row in named_rows}, template.coords)


def _at_common_start(tied: np.ndarray, cells: xr.DataArray) -> np.ndarray:
    """For each cell, whether it is a point of a curve before the runs begin to differ.

    The seeds tie there by construction, so the interval should not be widened.
    """
    for unit in {"step", "episode"} & set(cells.coords):
        if unit in cells.dims:
            axis = cells.get_axis_num(unit)
            return np.logical_and.accumulate(tied.reshape(cells.shape), axis).ravel()
        return (cells[unit] == 0).broadcast_like(cells).values.ravel()
    return np.zeros_like(tied)


def _range_of_unseen_runs(
    tied_scores: np.ndarray, is_difference: bool, bounds: Bounds | None
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the lowest and the highest sum of terms that runs which were not seen may have.

    `tied_scores` has shape [terms, cells]. Without bounds, a positive score is taken for a cap on
    scores that can fall to 0. A negative one is as often a floor as a cap, so others may lie as far
    from it as 0 does, on either side.
    """
    if bounds is not None:
        return np.full(tied_scores.shape[1], bounds[0]), np.full(tied_scores.shape[1], bounds[1])
    signs = np.array([[1], [-1]] if is_difference else [[1]])
    scores = signs * tied_scores
    ends = signs * np.stack([np.minimum(2 * scores, 0), np.maximum(scores, 0)])
    return ends.min(axis=0).sum(axis=0), ends.max(axis=0).sum(axis=0)


def _warn_if_contradicted(
    observed_scores: np.ndarray, lowest: np.ndarray, highest: np.ndarray
) -> None:
    """Warns if the scores of other cells show that the range assumed for a tie is too narrow."""
    observed_scores = observed_scores[np.isfinite(observed_scores)]
    if observed_scores.min() < lowest.max() or observed_scores.max() > highest.min():
        warnings.warn(
            "some cells have all their seeds tied, so nothing shows how far other runs may lie, "
            "and their intervals may be too narrow. Use more seeds, or pass the lowest and the "
            "highest possible score to gtd.stats.interval as bounds=",
            TiedSeedsWarning,
            stacklevel=4,
        )


def _read_bounds(bounds: Bounds, values: xr.DataArray) -> Bounds:
    ends = inputs.numbers("bounds", bounds, infinite=True)
    if ends.shape != (2,) or ends[0] >= ends[1]:
        raise ValueError(f"bounds must be the lowest and the highest possible score, got {bounds}")
    observed_scores = inputs.floats("scores", values.values)
    outside = np.isfinite(observed_scores) & (
        (observed_scores < ends[0]) | (observed_scores > ends[1])
    )
    inputs.refuse("scores", observed_scores, outside, f"must lie within bounds={bounds}")
    return ends[0], ends[1]


def _is(fact: str, values: xr.DataArray, cells: xr.DataArray) -> np.ndarray:
    """For each cell, whether the record of its problem has this flag set."""
    if (record := find_record(values)) is None:
        return np.zeros(cells.size, bool)
    numbers = problem_indices(record, values)
    flags = np.array([getattr(problem, fact) for problem in record.problems])[numbers.values]
    return xr.Variable(numbers.dims[:-1], flags.any(axis=-1)).set_dims(cells.sizes).values.ravel()


class _IntervalOptions(TypedDict, total=False):
    confidence: float
    resamples: int
    bounds: Bounds | None
    statistic: Statistic


@overload
def interval(
    result: Result, metric: str | None = None, **options: Unpack[_IntervalOptions]
) -> xr.Dataset: ...


@overload
def interval(
    result: dict[str, xr.Dataset], metric: str | None = None, **options: Unpack[_IntervalOptions]
) -> dict[str, xr.Dataset]: ...


def interval(
    result: Result | dict[str, xr.Dataset],
    metric: str | None = None,
    *,
    confidence: float = 0.95,
    resamples: int = 2000,
    bounds: Bounds | None = None,
    statistic: Statistic = "mean",
) -> xr.Dataset | dict[str, xr.Dataset]:
    """Estimates the mean over seeds, with a confidence interval from the studentised bootstrap.

    One seed gives an unbounded interval, and a diverged run makes the estimate infinite. The seeds
    of a log are not independent runs, so there it gives their median and spread, as
    `value_interval` does.

    If all seeds tie and there are no `bounds`, other runs are taken to lie between 0 and a positive
    tied score, or between 0 and twice a negative one. It warns if other cells contradict that.

    Args:
        result: A result of `gtd.sweep`, any variable of it, or a dict of results by name.
        metric: The variable to take from a result; see `scores`.
        confidence: How often the interval should cover the true mean.
        resamples: How many bootstrap resamples to draw. They are the same in every call.
        bounds: The lowest and the highest score that a run can have. An interval around a finite
            estimate stays within them, and they decide its width where all seeds tie.
        statistic: "mean", or "iqm" for the interquartile mean, which leaves out the lowest and the
            highest quarter of the seeds. A few diverged runs then leave the estimate finite.

    Returns:
        A Dataset of `estimate`, `low` and `high`, with every dimension of the variable but `seed`.
        A dict of results gives a dict of those.

    Raises:
        ValueError: If the result lacks the metric or the `seed` axis, or a score is NaN. If
            `confidence` is outside [0, 1], or `resamples` is not a positive integer. If `bounds` is
            not an increasing pair, or a finite score lies outside it.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> interval = gtd.stats.interval(result)
        >>> list(interval), interval.estimate.dims
        (['estimate', 'low', 'high'], ('alpha',))
    """
    if isinstance(result, dict):
        options: _IntervalOptions = {
            "confidence": confidence,
            "resamples": resamples,
            "bounds": bounds,
            "statistic": statistic,
        }
        return {
            name: interval(named_result, metric, **options) for name, named_result in result.items()
        }
    values = scores(result, metric)
    bounds = None if bounds is None else _read_bounds(bounds, values)
    return _interval([values], confidence, resamples, bounds=bounds, statistic=statistic)


def compare(
    first: Result,
    second: Result,
    metric: str | None = None,
    *,
    confidence: float = 0.95,
    resamples: int = 2000,
    across: Across | Sequence[Across] = (),
    statistic: Statistic = "mean",
) -> xr.Dataset:
    """Estimates the mean of `first` minus `second`, paired by seed, with a confidence interval.

    Both must have the same axes, so choose their settings first.

    Args:
        first: A result of `gtd.sweep`, or a variable of one.
        second: Another, with the same seeds and the same values along every other axis.
        metric: The variable to take from each result; see `scores`.
        confidence: How often the interval should cover the true difference.
        resamples: How many bootstrap resamples to draw.
        across: What the two may differ in: "problems", "steps" or both. "steps" also stands for
            episodes. Two targets on one log count as two problems.
        statistic: "mean", or "iqm" for the difference of the two interquartile means.

    Returns:
        A Dataset of `estimate`, `low`, `high` and `sign`, with every dimension but `seed`. The sign
        is −1 or 1 where the interval lies below or above 0, and otherwise 0. Where both have
        diverged runs, the estimate and the sign are 0.

    Raises:
        ValueError: If the two differ in their metric, their axes or the values along an axis, or in
            problems or lengths that `across` does not allow. Without `across`, also if they differ
            in their start states or in the points of a mean. If `across` is unknown, or for any
            cause that `interval` has.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> difference = gtd.stats.compare(result.sel(alpha=0.1), result.sel(alpha=0.03))
        >>> list(difference), difference.estimate.item() < 0
        (['estimate', 'low', 'high', 'sign'], True)
    """
    a, b = scores(first, metric), scores(second, metric)
    if (
        None not in (names := [values.attrs.get("metric") for values in (a, b)])
        and names[0] != names[1]
    ):
        raise ValueError(f"cannot compare the metrics {names[0]} and {names[1]}; pass metric=")
    if set(a.dims) != set(b.dims):
        raise ValueError(
            f"cannot compare results with the axes {a.dims} and {b.dims}; "
            "choose settings first, with gtd.stats.best or .sel"
        )
    for name in a.dims:
        if set(a[name].values.tolist()) != set(b[name].values.tolist()):
            raise ValueError(f"a paired comparison needs the same values of {name} in both results")
    b = b.sel({name: a[name].values for name in a.dims})
    allowed = [across] if isinstance(across, str) else list(across)
    for topic in allowed:
        inputs.one_of("across", topic, dict.fromkeys(("problems", "steps")))
    record_a, record_b = find_record(a), find_record(b)
    if record_a and record_b and (mismatches := differences(a, record_a, b, record_b, allowed)):
        raise ValueError(
            f"cannot compare results that differ in {'; '.join(mismatches)}. If other problems or "
            "lengths are the point, pass across='problems' or across='steps'"
        )
    result = _interval([a, -b.astype(float)], confidence, resamples, statistic=statistic)
    result = result.drop_vars([name for name in result.coords if name not in result.dims])
    return result.assign(sign=(result.low > 0).astype(int) - (result.high < 0))


def value_interval(result: xr.Dataset, *, confidence: float = 0.95) -> xr.Dataset:
    """Estimates the target policy's value from a sweep on a log, with a confidence interval.

    Each seed learned from a different resample of the episodes, so the spread of their final values
    is a bootstrap interval. Few seeds make it wider, but no less reliable. It covers the noise of
    the data and of learning, but no bias, whether from the features or from stopping early. A
    diverged seed counts as lying beyond both ends.

    Args:
        result: A result of `gtd.sweep` on a problem from `gtd.problems.from_log`.
        confidence: How often the interval should cover the value.

    Returns:
        A Dataset of `estimate`, which is the median over seeds, `low` and `high`. They have every
        dimension of `value_final` but `seed`.

    Raises:
        ValueError: If the result has no `value_final` or no `seed` axis, or `confidence` is outside
            [0, 1].

    Examples:
        >>> import gtd_jax as gtd, numpy as np
        >>> zeros, rewards = np.zeros(50), np.linspace(0, 2, 50)  # 50 episodes of one step
        >>> rows = {"observations": zeros, "actions": zeros, "next_observations": zeros}
        >>> log = gtd.problems.from_log(
        ...     rows, rewards=rewards, terminated=zeros + 1, features=[[1]], discount=1
        ... )
        >>> result = gtd.sweep(
        ...     gtd.lstd, log, {"ridge": 0.01}, seeds=20, episodes=log.episodes, progress=False
        ... )
        >>> value = gtd.stats.value_interval(result)
        >>> round(value.estimate.item()), bool(value.low < value.estimate < value.high)
        (1, True)
    """
    return _interval([scores(result, "value_final")], confidence, resamples=1, spread=True)
