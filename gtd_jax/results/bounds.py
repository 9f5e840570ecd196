"""The lowest and the highest score that a run can have, and how a result records them."""

import json
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from gtd_jax.checks import inputs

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


def common_bounds(attribute: str | None) -> Bounds | None:
    """The recorded bounds, if they are the same range on every problem, as a `Metric`'s are."""
    (low, high), *others = json.loads(attribute or "[[0, 0]]")
    return (low, high) if low < high and not others else None


def at_bound(scores: np.ndarray, bound: np.ndarray) -> np.ndarray:
    """Whether finite scores equal a bound, up to rounding."""
    return np.isfinite(scores) & np.isclose(scores, bound, rtol=_ROUNDING, atol=0)
