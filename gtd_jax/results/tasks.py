"""The tasks of a result: taking one out, and joining several whose states differ in shape.

An array of a kept state that differs between tasks is stored flat, and padded with zeros to the
longest. Each task's record has its true shape and dtype.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import xarray as xr

from gtd_jax.results import bounds
from gtd_jax.results.datasets import record_of, with_backends, with_record
from gtd_jax.results.record import ArrayType, Label, Past, Record, combined_code, state_names

Types: TypeAlias = Mapping[str, ArrayType | None]  # by name. None for an array that a task lacks
_UNITED = "mean_over", "estimated"  # attributes that may differ between tasks


def differing(by_task: Sequence[Mapping[str, ArrayType]]) -> list[Types]:
    """Of each task's arrays, those that are not of one type in all tasks."""
    names = dict.fromkeys(name for types in by_task for name in types)
    uneven = [name for name in names if len({types.get(name) for types in by_task}) > 1]
    return [{name: types.get(name) for name in uneven} for types in by_task]


def padded_types(by_task: Sequence[Types]) -> dict[str, ArrayType]:
    """The flat arrays that hold those of any task."""
    found = {}
    for name in by_task[0]:
        types = [own for each in by_task if (own := each[name])]
        size = max(math.prod(own.shape) for own in types)
        found[name] = ArrayType((size,), np.result_type(*(own.dtype for own in types)).name)
    return found


def padded(array: np.ndarray, leading: int, to: ArrayType) -> np.ndarray:
    """An array with some `leading` axes of runs, as it is stored."""
    flat = array.reshape(*array.shape[:leading], math.prod(array.shape[leading:]))
    return np.pad(flat.astype(to.dtype), [(0, 0)] * leading + [(0, to.shape[0] - flat.shape[-1])])


def unpadded(arrays: Mapping[str, np.ndarray], types: Types) -> dict[str, np.ndarray]:
    """The stored arrays of some runs of one task, in their true shapes."""
    found = {name: array for name, array in arrays.items() if name not in types}
    for name, own in types.items():
        if own:
            entries = arrays[name][..., : math.prod(own.shape)]
            found[name] = entries.reshape((*entries.shape[:-1], *own.shape)).astype(own.dtype)
    return found


def _with_state(result: xr.Dataset, arrays: Mapping[str, np.ndarray]) -> xr.Dataset:
    runs = result.diverged.dims
    variables = {
        name: ([*runs, *(f"{name}_{axis}" for axis in range(array.ndim - len(runs)))], array)
        for name, array in arrays.items()
    }
    return result.drop_vars(state_names(result)).assign(variables)


def _state_of(result: xr.Dataset) -> dict[str, np.ndarray]:
    runs = result.diverged.dims if state_names(result) else ()
    return {name: result[name].transpose(*runs, ...).values for name in state_names(result)}


def labels_of(result: xr.Dataset, record: Record) -> dict[str, list[Label]]:
    """The labels that a selection has kept along each axis of problems, as far as it shows them."""
    kept = {name: result[name].values for name in record.problem_axes if name in result.coords}
    found = {name: list(dict.fromkeys(values.ravel().tolist())) for name, values in kept.items()}
    return {
        name: found[name] if name in found and set(found[name]) <= set(labels) else labels
        for name, labels in record.problem_axes.items()
    }


def one_task(result: xr.Dataset, axis: str, label: Label) -> xr.Dataset:
    """Selects a task. The result is as if it alone had been swept."""
    result = result.sel({axis: label}) if axis in result.dims else result
    whole = record_of(result)
    record = whole.restricted({axis: [label]})
    (problem,) = record.problems
    if problem.padded and state_names(result):
        result = _with_state(result, unpadded(_state_of(result), problem.padded))
    result = result.copy()
    for variable in result.data_vars.values():
        if len(pairs := json.loads(variable.attrs.get(bounds.BOUNDS, "[]"))) > 1:
            own = pairs[whole.problem_axes[axis].index(label)]
            variable.attrs[bounds.BOUNDS] = json.dumps([own])
    problems = [dataclasses.replace(problem, padded={})]
    return with_record(result, dataclasses.replace(record, problems=problems))


def joined(tasks: Sequence[xr.Dataset], axis: str, like: Record) -> xr.Dataset:
    """The inverse of `one_task`. `like` has what the tasks' records share."""
    states = list(map(_state_of, tasks))
    leading = tasks[0].diverged.ndim if states[0] else 0
    uneven = differing(
        [
            {name: ArrayType(x.shape[leading:], x.dtype.name) for name, x in state.items()}
            for state in states
        ]
    )
    stored = padded_types(uneven)

    def with_padding(task: xr.Dataset, state: dict[str, np.ndarray]) -> xr.Dataset:
        nothing = np.zeros((*task.diverged.shape, 0))
        flat = {name: padded(state.get(name, nothing), leading, to) for name, to in stored.items()}
        return _with_state(task, state | flat)

    parts = list(map(with_padding, tasks, states)) if stored else tasks
    result = xr.concat(
        parts, axis, data_vars="all", coords="different", compat="equals", join="left"
    )
    for name, variable in result.data_vars.items():
        attrs = [part[name].attrs for part in parts]
        for key in _UNITED:
            if values := {value for own in attrs if key in own for value in own[key].split(" or ")}:
                variable.attrs[key] = " or ".join(sorted(values))
        pairs = [
            json.loads(own.get(bounds.BOUNDS, "[null]"))[0] or bounds.UNBOUNDED for own in attrs
        ]
        if attribute := bounds.as_attribute([(low, high) for low, high in pairs]):
            variable.attrs[bounds.BOUNDS] = attribute
    result = with_backends(result, (task.attrs.get("backend", "") for task in tasks))
    return with_record(result, _joined_record(list(map(record_of, tasks)), uneven, axis, like))


def _joined_record(
    records: Sequence[Record], uneven: Sequence[Types], axis: str, like: Record
) -> Record:
    problems = [
        dataclasses.replace(record.problems[0], padded=types)
        for record, types in zip(records, uneven, strict=True)
    ]
    labels = {axis: [record.problem_axes[axis][0] for record in records]}
    record = dataclasses.replace(like, problem_axes=labels, problems=problems)
    if not like.runs:
        return record
    all_runs = [record.runs for record in records if record.runs]
    metrics = {
        name: dataclasses.replace(
            metric,
            code=[runs.metrics[name].code[0] for runs in all_runs],
            mean_points=[runs.metrics[name].mean_points[0] for runs in all_runs],
        )
        for name, metric in like.runs.metrics.items()
    }
    histories = zip(*(runs.past.stages for runs in all_runs), strict=True)
    stages = [" and ".join(dict.fromkeys(stage)) for stage in histories]
    runs = dataclasses.replace(
        like.runs,
        metrics=metrics,
        code=combined_code([problem.algorithm_code for problem in problems]),
        past=Past(stages, like.runs.past.elapsed),
        calls_back=any(runs.calls_back for runs in all_runs),
    )
    return dataclasses.replace(record, runs=runs)
