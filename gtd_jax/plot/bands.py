"""The numbers of a line and of the band around it."""

import warnings
from collections.abc import Sequence
from typing import get_args

import numpy as np
import xarray as xr

from gtd_jax import stats
from gtd_jax.checks import inputs
from gtd_jax.stats.choosing import Statistic
from gtd_jax.stats.uncertainty import Bounds, TiedSeedsWarning


def known(values: xr.DataArray, along: str) -> xr.DataArray:
    """Leaves out the seeds that have not begun, and the points that some seed has not reached."""
    if "seed" in values.dims:
        values = values.dropna("seed", how="all")
    if not (values := values.dropna(along)).size:
        raise ValueError(f"no run has a value of {values.name} yet")
    return values


def seen_range(results: Sequence[xr.Dataset], values: xr.DataArray) -> Bounds | None:
    """The lowest and the highest return or length of episodes anywhere in the results.

    An environment does not say which returns are possible, so these stand in for its bounds. Other
    metrics get None.
    """
    built_in = values.attrs.get("built_in", "")
    if not built_in.startswith("episode_"):
        return None
    metric = values.attrs["metric"]
    names = metric, f"{metric}_mean", f"{metric}_final"
    seen = [result[name].values.ravel() for result in results for name in names if name in result]
    finite = (scores := np.concatenate(seen))[np.isfinite(scores)]
    return (finite.min(), finite.max()) if finite.size and np.ptp(finite) else None


def with_band(values: xr.DataArray, statistic: Statistic, bounds: Bounds | None) -> xr.Dataset:
    """Gives the `estimate` at each point, with `low` and `high` if there are several seeds."""
    inputs.one_of("statistic", statistic, dict.fromkeys(get_args(Statistic)))
    if values.sizes.get("seed", 1) == 1:
        return xr.Dataset({"estimate": values.mean("seed") if "seed" in values.dims else values})
    # Tied seeds need no warning here, since the rest of the line shows how far scores vary.
    with warnings.catch_warnings(action="ignore", category=TiedSeedsWarning):
        band = stats.interval(values, statistic=statistic, bounds=bounds)
    return band if np.isfinite(band.low).any() else band[["estimate"]]
