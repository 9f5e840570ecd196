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
    problem_numbers,
)
from gtd_jax.stats.choosing import scores

Across: TypeAlias = Literal["problems", "steps"]
Bounds: TypeAlias = tuple[float, float]


class TiedSeedsWarning(UserWarning):
    """All seeds have one score, and other runs could lie further from it than is assumed."""


def _interval(
    terms: Sequence[xr.DataArray],
    confidence: float,
    resamples: int,
    spread: bool = False,
    bounds: Bounds | None = None,
) -> xr.Dataset:
    """Of the sum of `terms`; by their `spread` if asked, or where seeds are resamples of a log."""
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
    use_spread = np.any([_resampled(term, template) for term in terms], axis=0).ravel() | spread
    rows = np.empty((3, template.size))
    if use_spread.any():
        rows[:, use_spread] = intervals.of_spread(
            [column[:, use_spread] for column in columns], tail
        )
    if not use_spread.all():
        rows[:, ~use_spread] = intervals.of_mean(
            [column[:, ~use_spread] for column in columns], tail, resamples
        )
    tied = np.all([(column == column[0]) & np.isfinite(column) for column in columns], axis=(0, 1))
    tied &= ~use_spread & ~_at_common_start(tied, template) & (len(columns[0]) > 1)
    if tied.any():
        tied_scores = np.array([column[0, tied] for column in columns])
        lowest, highest = _range_of_unseen_runs(tied_scores, len(columns) > 1, bounds)
        rows[:, tied] = intervals.of_tie(tied_scores.sum(0), lowest, highest, len(columns[0]), tail)
        if bounds is None and len(columns) == 1:
            _warn_if_contradicted(columns[0], lowest, highest)
    if bounds is None and len(terms) == 1 and naming.is_error(terms[0]):
        bounds = (0, np.inf) if (columns[0] >= 0).all() else None  # arithmetic keeps attributes
    if bounds is not None:
        rows[1:] = np.where(np.isinf(rows[0]), rows[1:], rows[1:].clip(*bounds))
    named_rows = zip(("estimate", "low", "high"), rows.reshape(3, *template.shape), strict=True)
    return xr.Dataset({name: (template.dims, row) for name, row in named_rows}, template.coords)


def _at_common_start(tied: np.ndarray, cells: xr.DataArray) -> np.ndarray:
    """For each cell, whether it is a point of a curve before the runs part. That tie is no luck."""
    for unit in {"step", "episode"} & set(cells.coords):
        if unit in cells.dims:
            axis = cells.get_axis_num(unit)
            return np.logical_and.accumulate(tied.reshape(cells.shape), axis).ravel()
        return (cells[unit] == 0).broadcast_like(cells).values.ravel()
    return np.zeros_like(tied)


def _range_of_unseen_runs(
    tied_scores: np.ndarray, is_difference: bool, bounds: Bounds | None
) -> tuple[np.ndarray, np.ndarray]:
    """What other runs may score in all, from the scores of tied seeds, [terms, cells].

    Without bounds, a positive score is taken for a cap on scores that can fall to 0. A negative
    one is as often a floor as a cap, so others may lie as far from it as 0, on either side.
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
    """The scores of other cells may show that the range assumed for a tie is too narrow."""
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


def _resampled(values: xr.DataArray, cells: xr.DataArray) -> np.ndarray:
    """For each cell, whether its seeds are resamples of a log."""
    if (record := find_record(values)) is None:
        return np.zeros(cells.shape, bool)
    numbers = problem_numbers(record, values)
    flags = np.array([problem.resampled for problem in record.problems])[numbers.values]
    return xr.Variable(numbers.dims[:-1], flags.any(axis=-1)).set_dims(cells.sizes).values


class _IntervalOptions(TypedDict, total=False):
    confidence: float
    resamples: int
    bounds: Bounds | None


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
) -> xr.Dataset | dict[str, xr.Dataset]:
    """The mean over seeds, `estimate`, with its interval from `low` to `high`.

    Takes a result, any variable of it, or results by name. One seed gives an unbounded interval.
    The seeds of a log are no independent runs, so there it is the median and the spread, as in
    `value_interval`.

    `bounds` are the lowest and the highest score that a run can have. The interval stays within
    them, and they decide its width where all seeds tie. Without them, other runs are taken to lie
    between 0 and a positive tied score, or between 0 and twice a negative one.
    """
    if isinstance(result, dict):
        options: _IntervalOptions = {
            "confidence": confidence,
            "resamples": resamples,
            "bounds": bounds,
        }
        return {
            name: interval(named_result, metric, **options) for name, named_result in result.items()
        }
    values = scores(result, metric)
    bounds = None if bounds is None else _read_bounds(bounds, values)
    return _interval([values], confidence, resamples, bounds=bounds)


def compare(
    first: Result,
    second: Result,
    metric: str | None = None,
    *,
    confidence: float = 0.95,
    resamples: int = 2000,
    across: Across | Sequence[Across] = (),
) -> xr.Dataset:
    """First minus second, paired by seed: `estimate`, `low`, `high`, and a `sign`.

    The sign is −1 or 1 where the interval lies below or above 0, and else 0. Where both have
    diverged runs, the estimate and the sign are 0. Both must have the same axes, so choose their
    settings first.

    Results of different problems or lengths are refused, unless `across` names "problems" or
    "steps", which also stands for episodes. Two targets on one log are two problems.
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
    result = _interval([a, -b.astype(float)], confidence, resamples)
    result = result.drop_vars([name for name in result.coords if name not in result.dims])
    return result.assign(sign=(result.low > 0).astype(int) - (result.high < 0))


def value_interval(result: xr.Dataset, *, confidence: float = 0.95) -> xr.Dataset:
    """From a sweep on a log, the target policy's value: the median over seeds and an interval.

    Each seed learned from its own resample of the episodes, so the spread of their final values is
    a bootstrap interval. Few seeds make it wider, and no less sure. It covers the noise of the data
    and of learning, but no bias, whether from the features or from stopping early. A diverged seed
    counts as beyond both ends.
    """
    return _interval([scores(result, "value_final")], confidence, resamples=1, spread=True)
