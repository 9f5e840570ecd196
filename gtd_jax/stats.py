"""Statistics on results. A diverged run counts with its worst score, and no NaN comes out."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from gtd_jax.checks import inputs

_CELLS_AT_ONCE = 2048


def swept(result: xr.Dataset) -> list[str]:
    """The hyper-parameters that are still dimensions of a result."""
    if not isinstance(result, xr.Dataset) or "swept" not in result.attrs:
        raise ValueError(f"expected a result of gtd.sweep with its attributes, got {type(result)}")
    return [name for name in json.loads(result.attrs["swept"]) if name in result.dims]


def scores(result: xr.Dataset | xr.DataArray, metric: str | None = None) -> xr.DataArray:
    """The variable that ranks runs: `<metric>_mean` of the first or the named metric.

    A full name, such as "rmspbe_final", chooses that variable.
    """
    if isinstance(result, xr.DataArray):
        return result
    means = [str(name) for name in result.data_vars if str(name).endswith("_mean")]
    for name in means[:1] if metric is None else [f"{metric}_mean", metric]:
        if name in result.data_vars:
            return result[name]
    raise ValueError(f"the result has no metric {metric!r}; it has {list(result.data_vars)}")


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

    Returns:
        The result without the swept axes. Their chosen values are coordinates, and so is
        `on_edge`: whether any is the lowest or highest of its axis, with a better maybe beyond.
    """
    candidates = swept(result)
    kept, averaged = _names(result, "keep", keep), ["seed", *_names(result, "average", average)]
    axes = [name for name in candidates if name not in kept]
    score = scores(result, metric)
    averaged = [name for name in averaged if name in score.dims]
    loss = score.astype(float) * (-1 if score.attrs.get("better") == "higher" else 1)
    failures, loss = (abs(loss) == np.inf).sum(averaged), loss.mean(averaged, skipna=False)
    hopeless = (failures > 0).all(axes)
    if hopeless.any() and not allow_diverged:
        where = hopeless.isel(hopeless.argmax(hopeless.dims)) if hopeless.dims else hopeless
        place = ", ".join(f"{name}={where[name].item()!r}" for name in hopeless.dims)
        raise ValueError(
            f"all settings of {result.attrs['algorithm']} diverged{place and ' at '}{place}, in at "
            "least one run each. Try smaller step sizes, or pass allow_diverged=True"
        )
    index: Any = xr.where(hopeless, failures, loss).argmin(axes) if axes else {}
    chosen = result.isel({name: where.variable for name, where in index.items()})
    on_edge = xr.zeros_like(hopeless).variable
    for name in axes:
        labels = result[name].values
        if labels.dtype.kind in "iuf" and len(labels) > 1:
            on_edge = on_edge | chosen[name].isin([labels.min(), labels.max()]).variable
    return chosen.assign_coords(on_edge=on_edge, all_diverged=hopeless.variable)


def _bootstrap(samples: Sequence[xr.DataArray], confidence: float, resamples: int) -> xr.Dataset:
    """The percentile bootstrap over seeds of the first mean, less the second if there is one.

    SciPy's does the same for finite samples, but gives NaN as soon as one is infinite.
    """
    tail = (1 - inputs.fraction("confidence", confidence)) / 2
    if any("seed" not in values.dims for values in samples):
        raise ValueError("an interval needs the seed axis; do not average over it first")
    samples = [values.transpose(*samples[0].dims).transpose("seed", ...) for values in samples]
    seeds, template = samples[0].sizes["seed"], samples[0].isel(seed=0, drop=True)
    columns = [
        inputs.numbers(str(s.name or "values"), s.values, infinite=True).reshape(seeds, -1)
        for s in samples
    ]
    chances = np.full(seeds, 1 / seeds)
    counts = np.random.default_rng(0).multinomial(
        seeds, chances, inputs.count("resamples", resamples)
    )
    weights = np.vstack([chances, counts / seeds])

    def summarise(cells: slice) -> np.ndarray:
        parts = [sign * own[:, cells] for sign, own in zip((1, -1), columns, strict=False)]
        means = weights @ sum(np.where(np.isinf(part), 0, part) for part in parts)
        up, down = (weights @ sum(part == end for part in parts) > 0 for end in (np.inf, -np.inf))
        # Where infinities of both signs meet, nothing is known: the interval opens both ways.
        lowest = np.where(down, -np.inf, np.where(up, np.inf, means))
        highest = np.where(up, np.inf, lowest)
        low = np.quantile(lowest[1:], tail, axis=0, method="lower")
        high = np.quantile(highest[1:], 1 - tail, axis=0, method="higher")
        if seeds == 1:
            low, high = np.full_like(low, -np.inf), np.full_like(high, np.inf)
        return np.stack([np.where(up[0] & down[0], 0, lowest[0]), low, high])

    cuts = range(0, template.size, _CELLS_AT_ONCE)
    rows = np.hstack([summarise(slice(cut, cut + _CELLS_AT_ONCE)) for cut in cuts])
    named = zip(("estimate", "low", "high"), rows.reshape(3, *template.shape), strict=True)
    return xr.Dataset({name: (template.dims, row) for name, row in named}, template.coords)


def interval(
    result: xr.Dataset | xr.DataArray,
    metric: str | None = None,
    *,
    confidence: float = 0.95,
    resamples: int = 2000,
) -> xr.Dataset:
    """The mean over seeds, `estimate`, with its bootstrap interval from `low` to `high`.

    Takes a result, or any variable of it. One seed gives an unbounded interval.
    """
    return _bootstrap([scores(result, metric)], confidence, resamples)


def compare(
    first: xr.Dataset | xr.DataArray,
    second: xr.Dataset | xr.DataArray,
    metric: str | None = None,
    *,
    confidence: float = 0.95,
    resamples: int = 2000,
) -> xr.Dataset:
    """First minus second, paired by seed: `estimate`, `low`, `high`, and a `sign`.

    The sign is −1 or 1 where the interval lies below or above 0, and else 0. Where both have
    diverged runs, the estimate and the sign are 0. Both must have the same axes, so choose their
    settings first.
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
    result = _bootstrap([a.reset_coords(drop=True), b], confidence, resamples)
    return result.assign(sign=(result.low > 0).astype(int) - (result.high < 0))


def value_interval(result: xr.Dataset, *, confidence: float = 0.95) -> xr.Dataset:
    """From a sweep on a log, the target policy's value: the median over seeds and an interval.

    Each seed learned from its own resample of the episodes, so the spread of their final values is
    a bootstrap interval. It covers the noise of the data and of learning, but no bias, whether from
    the features or from stopping early. A diverged seed counts as beyond both ends.
    """
    values = scores(result, "value_final").astype(float)
    tail = (1 - inputs.fraction("confidence", confidence)) / 2
    lowest = values.where(np.isfinite(values), -np.inf)
    bounds: Any = {
        "estimate": (values, 0.5, "lower"),
        "low": (lowest, tail, "lower"),
        "high": (values, 1 - tail, "higher"),
    }
    return xr.Dataset(
        {
            name: own.reduce(np.quantile, "seed", q=share, method=method)
            for name, (own, share, method) in bounds.items()
        }
    )
