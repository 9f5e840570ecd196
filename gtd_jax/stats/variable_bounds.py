"""Finds the bounds that apply to each cell of a variable."""

import json

import numpy as np
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.results import naming
from gtd_jax.results.bounds import BOUNDS, UNBOUNDED, Bounds, at_bound
from gtd_jax.results.datasets import find_record, problem_indices


def bounds_of(values: xr.DataArray, given: Bounds | None) -> xr.Variable:
    """Finds the bounds of a variable, over its problem axes and a last axis of the two ends.

    The caller's come first, then those that the sweep recorded, and then those of a built-in error.
    """
    bounds = _declared(values) if given is None else xr.Variable("_end", list(given))
    scores = inputs.floats("scores", values.values)
    low, high = (bounds.isel(_end=end).set_dims(values.sizes).values for end in (0, 1))
    outside = np.isfinite(scores) & ((scores < low) | (scores > high))
    outside &= ~at_bound(scores, low) & ~at_bound(scores, high)
    if given is not None:
        inputs.refuse("scores", scores, outside, f"must lie within bounds={given}")
    # Arithmetic on a variable keeps its attributes, although they no longer describe it.
    return xr.Variable("_end", list(UNBOUNDED)) if outside.any() else bounds


def _declared(values: xr.DataArray) -> xr.Variable:
    if BOUNDS not in values.attrs:
        return xr.Variable("_end", [0 if naming.is_error(values) else -np.inf, np.inf])
    pairs = np.array(json.loads(values.attrs[BOUNDS]), float)
    record = find_record(values)
    if record and len(pairs) == len(record.problems):
        numbers = problem_indices(record, values).variable
    else:
        numbers = xr.Variable("_behind", np.arange(len(pairs)))
    lows, highs = np.moveaxis(pairs[numbers.values], -1, 0)
    widest = np.stack([lows.min(axis=-1), highs.max(axis=-1)], axis=-1)
    return xr.Variable((*numbers.dims[:-1], "_end"), widest)
