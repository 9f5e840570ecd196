"""The scores of a result, and the settings at which they are best."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, TypedDict, TypeVar, Unpack

import numpy as np
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.results.datasets import (
    Result,
    find_record,
    record_of,
    require_finished,
    with_record_on_seeds,
)
from gtd_jax.results.record import SETTING, Better

Statistic: TypeAlias = Literal["mean", "iqm"]
ResultOrDict = TypeVar("ResultOrDict", xr.Dataset, dict[str, xr.Dataset])  # one, or several by name
# In a list of settings, this share of a hyper-parameter's values at either end is its edge.
_EDGE = 0.05


class _BestOptions(TypedDict, total=False):
    average: str | Sequence[str]
    keep: str | Sequence[str]
    better: Better | None


def swept(result: xr.Dataset) -> list[str]:
    """Lists the hyper-parameters that are still dimensions of a result.

    Args:
        result: One result of `gtd.sweep`, or a selection from it.

    Returns:
        Their names, in the order of the sweep. A list of settings has the one name "setting".

    Raises:
        ValueError: If `result` is not a Dataset with the attributes of a sweep.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> gtd.stats.swept(result), gtd.stats.swept(result.sel(alpha=0.1))
        (['alpha'], [])
    """
    return [name for name in record_of(result).swept if name in result.dims]


def scores(result: Result, metric: str | None = None) -> xr.DataArray:
    """Selects the variable by which runs are ranked.

    Args:
        result: One result of `gtd.sweep`. A DataArray is returned as it is.
        metric: The name of a metric, which selects `<metric>_mean`, or the full name of a variable,
            such as "rmspbe_final". Default: the mean of the result's first metric.

    Returns:
        That variable. A mean or a final value has the problem axes, the swept hyper-parameters and
        `seed` as its dimensions.

    Raises:
        ValueError: If `result` is neither a Dataset nor a DataArray, or has no such metric.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> scores = gtd.stats.scores(result)
        >>> scores.name, scores.dims
        ('rmspbe_mean', ('alpha', 'seed'))
    """
    if isinstance(result, xr.DataArray):
        return result
    if not isinstance(result, xr.Dataset):
        raise ValueError(
            f"expected one result of gtd.sweep, got {type(result)}; choose one by name"
        )
    means = [str(name) for name in result.data_vars if str(name).endswith("_mean")]
    for name in means[:1] if metric is None else [f"{metric}_mean", metric]:
        if name in result.data_vars:
            return _with_metric_attributes(result, name)
    raise ValueError(f"the result has no metric {metric!r}; it has {list(result.data_vars)}")


def _with_metric_attributes(result: xr.Dataset, name: str) -> xr.DataArray:
    """Takes a variable from a result. In format 1, its attributes are mended from the record."""
    if (record := find_record(result)) is None or record.defines_metrics:
        return result[name]
    values = with_record_on_seeds(result)[name].copy(deep=False)
    runs = record.runs
    if metric := runs and runs.metrics.get(values.attrs.get("metric", "")):
        values.attrs |= {"built_in": metric.built_in} if metric.built_in else {}
        if metric.better is None:
            values.attrs.pop("better", None)
    return values


def _axis_names(result: xr.Dataset, argument: str, names: str | Sequence[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in result.dims:
            raise ValueError(
                f"{argument}={name!r} is no axis of the result; it has {list(result.dims)}"
            )
    return names


def best(
    result: ResultOrDict,
    metric: str | None = None,
    *,
    average: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    allow_diverged: bool = False,
    better: Better | None = None,
) -> ResultOrDict:
    """Selects the setting with the best mean score over seeds, for each problem.

    The winner's score is optimistic, since these seeds chose it. `gtd.rerun` scores it on fresh
    ones. A setting with a diverged run loses to every setting that has none.

    Args:
        result: A result of `gtd.sweep`, or a dict of them by name.
        metric: What to rank by; see `scores`.
        average: Problem axes along which one setting must serve: the one that is best on average.
        keep: Hyper-parameters that stay axes, with the others at their best for each value. In a
            dict, each applies to the results that sweep it.
        allow_diverged: Where every setting has a diverged run, take the one with the fewest, and
            flag it in `all_diverged`. By default that is a ValueError.
        better: Whether a "lower" or a "higher" score is better. Default: what the metric declares.

    Returns:
        The result without the swept axes that were not kept, or a dict of such results. The chosen
        values are coordinates. So are `all_diverged`, and `on_edge`, which is true if a chosen
        value is the lowest or highest of its axis, so that a better one may lie beyond. In a list
        of settings, the outer twentieth of a hyper-parameter's values at either end is its edge.

    Raises:
        ValueError: If `result` is not from a sweep or lacks the metric, or `average` or `keep`
            names no axis. If `better` is unknown, or is needed because the metric declares no
            direction, as with "value". If every setting diverged and that is not allowed.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> chosen = gtd.stats.best(result)
        >>> chosen.alpha.item(), chosen.on_edge.item(), chosen.rmspbe_mean.dims
        (0.1, True, ('seed',))
    """
    if not isinstance(result, dict):
        return _best(result, metric, average, keep, allow_diverged, better)
    keep_names = [keep] if isinstance(keep, str) else keep
    kept_axes = {
        result_name: [name for name in keep_names if name in swept(named_result)]
        for result_name, named_result in result.items()
    }
    if unknown := set(keep_names).difference(*kept_axes.values()):
        raise ValueError(f"keep={unknown.pop()!r} is an axis of none of the results")
    return {
        name: _best(named_result, metric, average, kept_axes[name], allow_diverged, better)
        for name, named_result in result.items()
    }


def _best(
    result: xr.Dataset,
    metric: str | None,
    average: str | Sequence[str],
    keep: str | Sequence[str],
    allow_diverged: bool,
    better: Better | None,
) -> xr.Dataset:
    candidates = swept(result)
    kept = _axis_names(result, "keep", keep)
    averaged = ["seed", *_axis_names(result, "average", average)]
    axes = [name for name in candidates if name not in kept]
    score = scores(result, metric)
    averaged = [name for name in averaged if name in score.dims]
    better = better or score.attrs.get("better")
    is_choice = np.prod([result.sizes[name] for name in axes]) > 1
    if is_choice:
        require_finished(result, "choosing a setting")
    if better is None and is_choice:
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
    all_diverged = (failures > 0).all(axes)
    if all_diverged.any() and not allow_diverged:
        where = (
            all_diverged.isel(all_diverged.argmax(all_diverged.dims))
            if all_diverged.dims
            else all_diverged
        )
        location = ", ".join(f"{name}={where[name].item()!r}" for name in all_diverged.dims)
        raise ValueError(
            f"all settings of {result.attrs['algorithm']} diverged{location and ' at '}{location}, "
            "in at least one run each. Try smaller step sizes, or pass allow_diverged=True"
        )
    ranked = xr.where(all_diverged, failures, loss) if is_choice else failures
    index = ranked.argmin(axes) if axes else {}
    assert isinstance(index, dict)  # as it is for a list of axes
    chosen = result.isel({name: where.variable for name, where in index.items()})
    on_edge = xr.zeros_like(all_diverged).variable | lies_on_edge(chosen, result, axes)
    return chosen.assign_coords(on_edge=on_edge, all_diverged=all_diverged.variable)


def lies_on_edge(chosen: xr.Dataset, result: xr.Dataset, axes: Sequence[str]) -> xr.Variable:
    """Whether each of some settings of a result is at an end of a hyper-parameter's values."""
    on_edge = xr.Variable((), False)
    listed = record_of(result).listed if SETTING in axes else []
    for name in listed or axes:
        labels = result[name].values
        margin = _EDGE if listed else 0
        if labels.dtype.kind in "iuf" and len(values := np.unique(labels)) > 1:
            low, high = values[[count := int(margin * len(values)), -1 - count]]
            on_edge = on_edge | ((chosen[name] <= low) | (chosen[name] >= high)).variable
    return on_edge


def held_out(
    result: ResultOrDict, metric: str | None = None, **choice: Unpack[_BestOptions]
) -> ResultOrDict:
    """Chooses settings on the first half of the seeds, and returns them on the second half.

    The scores are then free of the optimism of `best`. It does the work of `best` followed by
    `gtd.rerun`, from one sweep of twice the seeds.

    Args:
        result: A result of `gtd.sweep`, or a dict of them by name.
        metric: What to rank by; see `scores`.
        **choice: `average`, `keep` and `better`, as in `best`.

    Returns:
        What `best` returns, but with only the second half of the seeds, which is the larger if
        their number is odd. `all_diverged` flags a choice among settings that all diverged.

    Raises:
        ValueError: If there are fewer than two seeds, or for any cause that `best` has other than
            divergence.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> gtd.stats.held_out(result).seed.values.tolist()
        [2, 3]
    """

    def half(full_result: xr.Dataset, second: bool) -> xr.Dataset:
        swept(full_result)
        if not (middle := full_result.sizes.get("seed", 0) // 2):
            raise ValueError("held_out needs at least two seeds: one to choose, and one to score")
        return full_result.isel(seed=slice(middle, None) if second else slice(middle))

    def scored(full_result: xr.Dataset, chosen: xr.Dataset) -> xr.Dataset:
        setting = {
            name: chosen[name].variable for name in full_result.dims if name not in chosen.dims
        }
        flags = {name: chosen[name].variable for name in ("on_edge", "all_diverged")}
        return half(full_result, True).sel(setting).assign_coords(flags)

    if not isinstance(result, dict):
        return scored(result, best(half(result, False), metric, allow_diverged=True, **choice))
    first_halves = {name: half(named_result, False) for name, named_result in result.items()}
    chosen = best(first_halves, metric, allow_diverged=True, **choice)
    return {name: scored(named_result, chosen[name]) for name, named_result in result.items()}
