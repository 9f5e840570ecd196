"""Intervals over seeds, and paired comparisons."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, TypedDict, Unpack, overload

import numpy as np
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.results import intervals
from gtd_jax.results.comparing import differences
from gtd_jax.results.datasets import (
    Result,
    find_record,
    problem_numbers,
)
from gtd_jax.stats.choosing import scores

Across: TypeAlias = Literal["problems", "steps"]


def _interval(
    terms: Sequence[xr.DataArray], confidence: float, resamples: int, spread: bool = False
) -> xr.Dataset:
    """Of the sum of `terms`; by their `spread` if asked, or where seeds are resamples of a log."""
    tail = (1 - inputs.fraction("confidence", confidence)) / 2
    resamples = inputs.count("resamples", resamples)
    if any("seed" not in values.dims for values in terms):
        raise ValueError("an interval needs the seed axis; do not average over it first")
    terms = [values.transpose(*terms[0].dims).transpose("seed", ...) for values in terms]
    template = terms[0].isel(seed=0, drop=True)
    columns = [
        inputs.numbers(str(own.name or "values"), own.values, infinite=True).reshape(len(own), -1)
        for own in terms
    ]
    logged = np.any([_resampled(own, template) for own in terms], axis=0).ravel() | spread
    rows = np.empty((3, template.size))
    if logged.any():
        rows[:, logged] = intervals.of_spread([own[:, logged] for own in columns], tail)
    if not logged.all():
        rows[:, ~logged] = intervals.of_mean([own[:, ~logged] for own in columns], tail, resamples)
    named = zip(("estimate", "low", "high"), rows.reshape(3, *template.shape), strict=True)
    return xr.Dataset({name: (template.dims, row) for name, row in named}, template.coords)


def _resampled(values: xr.DataArray, cells: xr.DataArray) -> np.ndarray:
    """For each cell, whether its seeds are resamples of a log."""
    if (record := find_record(values)) is None:
        return np.zeros(cells.shape, bool)
    numbers = problem_numbers(record, values)
    flags = np.array([problem.resampled for problem in record.problems])[numbers.values]
    return xr.Variable(numbers.dims[:-1], flags.any(axis=-1)).set_dims(cells.sizes).values


class _Level(TypedDict, total=False):
    confidence: float
    resamples: int


@overload
def interval(result: Result, metric: str | None = None, **level: Unpack[_Level]) -> xr.Dataset: ...


@overload
def interval(
    result: dict[str, xr.Dataset], metric: str | None = None, **level: Unpack[_Level]
) -> dict[str, xr.Dataset]: ...


def interval(
    result: Result | dict[str, xr.Dataset],
    metric: str | None = None,
    *,
    confidence: float = 0.95,
    resamples: int = 2000,
) -> xr.Dataset | dict[str, xr.Dataset]:
    """The mean over seeds, `estimate`, with its interval from `low` to `high`.

    Takes a result, any variable of it, or results by name. One seed gives an unbounded interval.
    The seeds of a log are no independent runs, so there it is the median and the spread, as in
    `value_interval`.
    """
    if isinstance(result, dict):
        level: _Level = {"confidence": confidence, "resamples": resamples}
        return {name: interval(own, metric, **level) for name, own in result.items()}
    return _interval([scores(result, metric)], confidence, resamples)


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
    if None not in (names := [x.attrs.get("metric") for x in (a, b)]) and names[0] != names[1]:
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
    ours, theirs = find_record(a), find_record(b)
    if ours and theirs and (found := differences(a, ours, b, theirs, allowed)):
        raise ValueError(
            f"cannot compare results that differ in {'; '.join(found)}. If other problems or "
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
