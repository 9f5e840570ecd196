"""Intervals over seeds, and paired comparisons."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, TypedDict, Unpack, overload

import numpy as np
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.results import intervals
from gtd_jax.results.bounds import Bounds, read_bounds
from gtd_jax.results.comparing import differences
from gtd_jax.results.datasets import (
    Result,
    find_record,
    problem_indices,
)
from gtd_jax.stats.choosing import Statistic, scores
from gtd_jax.stats.variable_bounds import bounds_of

Across: TypeAlias = Literal["problems", "steps"]
TRIMMED_SHARES = {"mean": 0.0, "iqm": 0.25}


def tail_of(confidence: float) -> float:
    """The probability beyond each end of an interval."""
    return (1 - inputs.fraction("confidence", confidence)) / 2


def _interval(
    variables: Sequence[xr.DataArray],
    confidence: float,
    resamples: int,
    spread: bool = False,
    bounds: Bounds | None = None,
    statistic: Statistic = "mean",
) -> xr.Dataset:
    """Computes the interval of one variable, or of the first of two minus the second.

    It describes their spread if `spread` is set or the seeds are resamples of a log, and otherwise
    their `statistic`.
    """
    trim = inputs.one_of("statistic", statistic, TRIMMED_SHARES)
    tail = tail_of(confidence)
    resamples = inputs.count("resamples", resamples)
    if any("seed" not in values.dims for values in variables):
        raise ValueError("an interval needs the seed axis; do not average over it first")
    cells = variables[0].isel(seed=0, drop=True)
    terms, limits = _terms(variables, cells, None if bounds is None else read_bounds(bounds))

    use_spread = np.any([_is("resampled", values, cells) for values in variables], axis=0) | spread
    rows = np.empty((3, cells.size))
    if use_spread.any():
        rows[:, use_spread] = intervals.of_spread(terms[..., use_spread], tail)
    if not use_spread.all():
        rows[:, ~use_spread] = intervals.of_trimmed_mean(
            terms[..., ~use_spread], limits[..., ~use_spread], trim, tail, resamples
        )

    tied = ((terms == terms[:, :1]) & np.isfinite(terms)).all(axis=(0, 1))
    one_run = tied & np.all([_is("deterministic", values, cells) for values in variables], axis=0)
    rows[1:, one_run | (tied & use_spread)] = [[-np.inf], [np.inf]]  # as from a single seed
    common_start = tied & ~one_run & _at_start(cells) & (terms.shape[1] > 1)
    rows[1:, common_start] = rows[0, common_start]
    lowest, highest = limits.sum(axis=1)
    # Rounding may have put the estimate just beyond a bound.
    within_bounds = rows[1:].clip(np.minimum(lowest, rows[0]), np.maximum(highest, rows[0]))
    rows[1:] = np.where(np.isinf(rows[0]) | one_run, rows[1:], within_bounds)
    return as_dataset(rows, cells)


def as_dataset(rows: np.ndarray, cells: xr.DataArray) -> xr.Dataset:
    """Names the rows of intervals [3, cells], and gives them the axes of `cells`."""
    named_rows = zip(("estimate", "low", "high"), rows.reshape(3, *cells.shape), strict=True)
    return xr.Dataset({name: (cells.dims, row) for name, row in named_rows}, cells.coords)


def _terms(
    variables: Sequence[xr.DataArray], cells: xr.DataArray, bounds: Bounds | None
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the scores [terms, seeds, cells] and their bounds [2, terms, cells].

    A second variable is negated, so that the sum of the terms is the difference.
    """
    terms = []
    limits = []
    for sign, values in zip((1, -1), variables, strict=False):
        by_seed = values.transpose("seed", *cells.dims).values
        numbers = inputs.numbers(str(values.name or "values"), by_seed, infinite=True)
        terms.append(sign * numbers.reshape(len(numbers), -1))
        ends = bounds_of(values, bounds).set_dims({"_end": 2, **cells.sizes}).values
        limits.append(np.sort(sign * ends.reshape(2, -1), axis=0))
    return np.stack(terms), np.stack(limits, axis=1)


def _at_start(cells: xr.DataArray) -> np.ndarray:
    """For each cell, whether it is the point of a curve before any step, where no tie is luck."""
    for unit in {"step", "episode"} & set(cells.coords):
        return (cells[unit].variable == 0).set_dims(cells.sizes).values.ravel()
    return np.zeros(cells.size, bool)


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
    """Estimates the mean over seeds, with a confidence interval from the bootstrap-t.

    One seed gives an unbounded interval, and a diverged run makes the estimate infinite. The seeds
    of a log are not independent runs, so there it gives their median and spread, as
    `value_interval` does.

    Where seeds tie or reach a bound, resampling cannot show how far other runs may lie, so the
    interval allows for them anywhere within the bounds. Without bounds, a tie has no finite end.

    Args:
        result: A result of `gtd.sweep`, any variable of it, or a dict of results by name.
        metric: The variable to take from a result; see `scores`.
        confidence: How often the interval should cover the true mean.
        resamples: How many bootstrap resamples to draw. They are the same in every call.
        bounds: The lowest and the highest score that a run can have. Either may be infinite.
            Default: those of the metric or the problem, if they have any.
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
    bounds: Bounds | None = None,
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
        bounds: The lowest and the highest score that a run of either can have, as in `interval`.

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
    a = scores(first, metric)
    b = aligned(a, scores(second, metric), across, paired=True)
    result = _interval([a, b], confidence, resamples, bounds=bounds, statistic=statistic)
    result = result.drop_vars([name for name in result.coords if name not in result.dims])
    return result.assign(sign=(result.low > 0).astype(int) - (result.high < 0))


def aligned(
    a: xr.DataArray, b: xr.DataArray, across: Across | Sequence[Across], paired: bool
) -> xr.DataArray:
    """Puts `b` in the order of `a`, and refuses it if the two do not measure the same thing."""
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
    axes = [name for name in a.dims if paired or name != "seed"]
    for name in axes:
        if set(a[name].values.tolist()) != set(b[name].values.tolist()):
            raise ValueError(f"a comparison needs the same values of {name} in both results")
    b = b.sel({name: a[name].values for name in axes})
    allowed = [across] if isinstance(across, str) else list(across)
    for topic in allowed:
        inputs.one_of("across", topic, dict.fromkeys(("problems", "steps")))
    record_a, record_b = find_record(a), find_record(b)
    if record_a and record_b and (mismatches := differences(a, record_a, b, record_b, allowed)):
        raise ValueError(
            f"cannot compare results that differ in {'; '.join(mismatches)}. If other problems or "
            "lengths are the point, pass across='problems' or across='steps'"
        )
    return b.transpose(*a.dims)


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
