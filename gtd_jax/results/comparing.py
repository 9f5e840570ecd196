"""Whether two variables, which may be selections from larger results, measure the same thing."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gtd_jax.results.datasets import problem_numbers
from gtd_jax.results.record import Record, named_differences


def differences(
    a: xr.DataArray, ours: Record, b: xr.DataArray, theirs: Record, across: Sequence[str]
) -> list[str]:
    """In words, how they do not, leaving out what is `across`. They have the same axes."""
    one_length = "steps" not in across and not {"step", "episode"} & set(a.coords) & set(b.coords)
    found = ours.differences(theirs, "length") if one_length else []
    found += [] if across else ours.differences(theirs, "origin")
    numbers = problem_numbers(ours, a), problem_numbers(theirs, b)
    shared = {name: a.sizes[name] for own in numbers for name in own.dims[:-1]}
    rows = (
        own.variable.set_dims(shared | {"_behind": own.shape[-1]}).values.reshape(-1, own.shape[-1])
        for own in numbers
    )
    by_code = ours.code_compares_with(theirs) and "problems" not in across
    for left, right in zip(*rows, strict=True):
        if "problems" not in across:
            old, new = [ours.problems[i] for i in left], [theirs.problems[i] for i in right]
            found += ours.problem_differences(old, theirs, new)
        if found:
            break
        facts = _measurement(a, ours, left, by_code), _measurement(b, theirs, right, by_code)
        if not across:
            known = facts[0].keys() & facts[1].keys()
            found += named_differences(*({key: own[key] for key in known} for own in facts))
    return found


def _measurement(
    values: xr.DataArray, record: Record, problems: np.ndarray, by_code: bool
) -> dict[str, object]:
    metric = record.runs and record.runs.metrics.get(values.attrs.get("metric", ""))
    if not metric:
        return {}
    facts: dict[str, object] = {"the metric": metric.built_in} if record.defines_metrics else {}
    if by_code:
        facts["the metric's function"] = {metric.code[i] for i in problems}
    if "mean_over" in values.attrs:
        facts["errors_at: the points in the mean"] = {metric.mean_points[i] for i in problems}
    return facts
