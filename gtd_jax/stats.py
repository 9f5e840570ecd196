"""Statistics on results. A diverged run counts with its worst score, and no NaN comes out."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.results import intervals
from gtd_jax.results.comparing import differences
from gtd_jax.results.datasets import (
    Result,
    find_record,
    problem_numbers,
    record_of,
    with_marked_seeds,
)
from gtd_jax.results.record import Better

__all__ = ["best", "compare", "interval", "scores", "swept", "value_interval"]

Across: TypeAlias = Literal["problems", "steps"]


def swept(result: xr.Dataset) -> list[str]:
    """The hyper-parameters that are still dimensions of a result."""
    return [name for name in record_of(result).swept if name in result.dims]


def scores(result: Result, metric: str | None = None) -> xr.DataArray:
    """The variable that ranks runs: `<metric>_mean` of the first or the named metric.

    A full name, such as "rmspbe_final", chooses that variable.
    """
    if isinstance(result, xr.DataArray):
        return result
    means = [str(name) for name in result.data_vars if str(name).endswith("_mean")]
    for name in means[:1] if metric is None else [f"{metric}_mean", metric]:
        if name in result.data_vars:
            return _described(result, name)
    raise ValueError(f"the result has no metric {metric!r}; it has {list(result.data_vars)}")


def _described(result: xr.Dataset, name: str) -> xr.DataArray:
    """A variable that says what the result's record does, which one of format 1 does not."""
    if (record := find_record(result)) is None or record.defines_metrics:
        return result[name]
    values, runs = with_marked_seeds(result)[name].copy(deep=False), record.runs
    if metric := runs and runs.metrics.get(values.attrs.get("metric", "")):
        values.attrs |= {"built_in": metric.built_in} if metric.built_in else {}
        if metric.better is None:
            values.attrs.pop("better", None)
    return values


def _names(result: xr.Dataset, argument: str, names: str | Sequence[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in result.dims:
            raise ValueError(
                f"{argument}={name!r} is no axis of the result; it has {list(result.dims)}"
            )
    return names


def best(
    result: xr.Dataset,
    metric: str | None = None,
    *,
    average: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    allow_diverged: bool = False,
    better: Better | None = None,
) -> xr.Dataset:
    """The result at the setting with the best mean over seeds, for each problem.

    The winner's score is optimistic, since these seeds chose it; `gtd.rerun` takes fresh ones.

    Args:
        result: From `gtd.sweep`.
        metric: What to rank by; see `scores`.
        average: Problem axes along which one setting must serve, best on average.
        keep: Hyper-parameters that stay axes, with the others at their best for each value.
        allow_diverged: Where every setting has a diverged run, take the one with the fewest, and
            mark it in `all_diverged`. By default that is a ValueError.
        better: Whether a "lower" or a "higher" score is. Default: what the metric declares. One
            that declares nothing, such as "value", is refused.

    Returns:
        The result without the swept axes. Their chosen values are coordinates, and so is
        `on_edge`: whether any is the lowest or highest of its axis, with a better maybe beyond.
    """
    candidates = swept(result)
    kept, averaged = _names(result, "keep", keep), ["seed", *_names(result, "average", average)]
    axes = [name for name in candidates if name not in kept]
    score = scores(result, metric)
    averaged = [name for name in averaged if name in score.dims]
    better = better or score.attrs.get("better")
    if better is None and np.prod([result.sizes[name] for name in axes]) > 1:
        raise ValueError(
            f"the metric {score.attrs.get('metric', score.name)!r} has no direction, so no "
            "setting is best. Say whether higher or lower is better, with "
            "gtd.Metric(..., better=) or gtd.stats.best(..., better=), or choose with .sel"
        )
    loss = score.astype(float) * inputs.one_of(
        "better", better or "lower", {"lower": 1, "higher": -1}
    )
    if "diverged" in result and set(result.diverged.dims) <= set(loss.dims):
        loss = loss.where(~result.diverged, np.inf)
    failures = (loss == np.inf).sum(averaged)
    loss = loss.where(failures == 0, np.inf).mean(averaged, skipna=False)
    hopeless = (failures > 0).all(axes)
    if hopeless.any() and not allow_diverged:
        where = hopeless.isel(hopeless.argmax(hopeless.dims)) if hopeless.dims else hopeless
        place = ", ".join(f"{name}={where[name].item()!r}" for name in hopeless.dims)
        raise ValueError(
            f"all settings of {result.attrs['algorithm']} diverged{place and ' at '}{place}, in at "
            "least one run each. Try smaller step sizes, or pass allow_diverged=True"
        )
    index = xr.where(hopeless, failures, loss).argmin(axes) if axes else {}
    assert isinstance(index, dict)  # as it is for a list of axes
    chosen = result.isel({name: where.variable for name, where in index.items()})
    on_edge = xr.zeros_like(hopeless).variable
    for name in axes:
        labels = result[name].values
        if labels.dtype.kind in "iuf" and len(labels) > 1:
            on_edge = on_edge | chosen[name].isin([labels.min(), labels.max()]).variable
    return chosen.assign_coords(on_edge=on_edge, all_diverged=hopeless.variable)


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


def interval(
    result: Result,
    metric: str | None = None,
    *,
    confidence: float = 0.95,
    resamples: int = 2000,
) -> xr.Dataset:
    """The mean over seeds, `estimate`, with its interval from `low` to `high`.

    Takes a result, or any variable of it. One seed gives an unbounded interval. The seeds of a log
    are no independent runs, so there it is the median and the spread, as in `value_interval`.
    """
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
