"""The numbers of a line and of the band around it."""

from typing import get_args

import numpy as np
import xarray as xr

from gtd_jax import stats
from gtd_jax.checks import inputs
from gtd_jax.results.bounds import Bounds
from gtd_jax.stats.choosing import Statistic

_FAR = 1e4  # in multiples of the height of a line


def known(values: xr.DataArray, along: str) -> xr.DataArray:
    """Leaves out the seeds that have not begun, and the points that some seed has not reached."""
    if "seed" in values.dims:
        values = values.dropna("seed", how="all")
    if not (values := values.dropna(along)).size:
        raise ValueError(f"no run has a value of {values.name} yet")
    return values


def with_band(values: xr.DataArray, statistic: Statistic, bounds: Bounds | None) -> xr.Dataset:
    """Gives the `estimate` at each point, with `low` and `high` if there are several seeds."""
    inputs.one_of("statistic", statistic, dict.fromkeys(get_args(Statistic)))
    if values.sizes.get("seed", 1) == 1:
        return xr.Dataset({"estimate": values.mean("seed") if "seed" in values.dims else values})
    band = stats.interval(values, statistic=statistic, bounds=bounds)
    return band if np.isfinite([band.low, band.high]).any() else band[["estimate"]]


def drawable_ends(band: xr.Dataset) -> np.ndarray:
    """Gives a band's low and high ends, with infinite ones moved to far outside the plot.

    matplotlib would leave a gap there, which looks like certainty. Where the estimate itself is
    infinite there is no line, and so no band.
    """
    has_line = np.isfinite(band.estimate.values)
    far = _FAR * np.abs(band.estimate.values).max(where=has_line, initial=1)
    ends = np.nan_to_num([band.low.values, band.high.values], neginf=-far, posinf=far)
    return np.where(has_line, ends, np.nan)
