"""Whether two variables, which may be selections from larger results, measure the same thing."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gtd_jax.results.datasets import problem_indices
from gtd_jax.results.record import Record, named_differences

_MEAN_POINTS = "errors_at: the points in the mean"


def differences(
    a: xr.DataArray, record_a: Record, b: xr.DataArray, record_b: Record, across: Sequence[str]
) -> list[str]:
    """Describes the ways in which `a` and `b` do not measure the same thing.

    The two must have the same axes. `across` may name "problems" or "steps", which are then allowed
    to differ. So are the start states and the points in a mean, which follow from those.
    """
    check_length = "steps" not in across and not {"step", "episode"} & set(a.coords) & set(b.coords)
    mismatches = record_a.differences(record_b, "length") if check_length else []
    mismatches += [] if across else record_a.differences(record_b, "start_state")
    numbers = problem_indices(record_a, a), problem_indices(record_b, b)
    sizes = {name: a.sizes[name] for indices in numbers for name in indices.dims[:-1]}
    rows = (
        indices.variable.set_dims(sizes | {"_behind": indices.shape[-1]}).values.reshape(
            -1, indices.shape[-1]
        )
        for indices in numbers
    )
    by_code = record_a.code_compares_with(record_b) and "problems" not in across
    for indices_a, indices_b in zip(*rows, strict=True):
        if "problems" not in across:
            problems_a = [record_a.problems[i] for i in indices_a]
            problems_b = [record_b.problems[i] for i in indices_b]
            mismatches += record_a.problem_differences(problems_a, record_b, problems_b)
        if mismatches:
            break
        measurements = (
            _measurement(a, record_a, indices_a, by_code),
            _measurement(b, record_b, indices_b, by_code),
        )
        keys = measurements[0].keys() & measurements[1].keys()
        keys -= {_MEAN_POINTS} if across else set()
        mismatches += named_differences(
            *({key: measurement[key] for key in keys} for measurement in measurements)
        )
    return mismatches


def _measurement(
    values: xr.DataArray, record: Record, problems: np.ndarray, by_code: bool
) -> dict[str, object]:
    """What defines a variable's metric on some problems, keyed by its name in error messages."""
    metric = record.runs and record.runs.metrics.get(values.attrs.get("metric", ""))
    if not metric:
        return {}
    facts: dict[str, object] = {"the metric": metric.built_in} if record.defines_metrics else {}
    if by_code:
        facts["the metric's function"] = {metric.code[i] for i in problems}
    if "mean_over" in values.attrs:
        facts[_MEAN_POINTS] = {metric.mean_points[i] for i in problems}
    if values.name == values.attrs["metric"]:
        facts["a point of the curve"] = metric.curve_point
    return facts
