"""The lowest and the highest value that a variable of a result can have."""

import json
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.results import naming
from gtd_jax.results.datasets import find_record, problem_indices

Bounds: TypeAlias = tuple[float, float]
UNBOUNDED: Bounds = (-np.inf, np.inf)
BOUNDS = "bounds"  # the attribute that holds them, as JSON
_ROUNDING = 1e-6  # a mean in float32 may miss a bound by this share of it


def read_bounds(bounds: object) -> Bounds:
    """Checks the bounds that a caller gave."""
    ends = inputs.floats("bounds", bounds)
    if ends.shape != (2,) or not ends[0] < ends[1]:
        raise ValueError(
            "bounds must be the lowest and the highest possible score, such as (0, 500) or "
            f"(0, math.inf), got {bounds}"
        )
    return float(ends[0]), float(ends[1])


def as_attribute(by_problem: Sequence[Bounds]) -> str | None:
    """Writes the bounds on each problem of a grid, or one pair for all. None if there are none."""
    distinct = set(by_problem)
    if distinct == {UNBOUNDED}:
        return None
    return json.dumps(by_problem if len(distinct) > 1 else by_problem[:1])


def at_bound(scores: np.ndarray, bound: np.ndarray) -> np.ndarray:
    """Whether finite scores equal a bound, up to rounding."""
    return np.isfinite(scores) & np.isclose(scores, bound, rtol=_ROUNDING, atol=0)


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
