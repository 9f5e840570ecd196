"""Joins results for further seeds, settings or tasks."""

import dataclasses
from collections import ChainMap
from collections.abc import Sequence
from typing import cast, overload

import numpy as np
import xarray as xr

from gtd_jax.results import tasks
from gtd_jax.results.datasets import (
    FINISHED,
    record_of,
    require_finished,
    with_backends,
    with_record,
)
from gtd_jax.results.record import (
    SETTING,
    Axis,
    Json,
    Label,
    Record,
    Topic,
    named_differences,
    state_names,
)

_MUST_AGREE: list[Topic] = [
    "name",
    "code",
    "problems",
    "fixed",
    "length",
    "start_state",
    "measurement",
]
_ROUNDING = 1e-3


@overload
def merge(*results: dict[str, xr.Dataset]) -> dict[str, xr.Dataset]: ...


@overload
def merge(*results: xr.Dataset | Sequence[xr.Dataset]) -> xr.Dataset: ...


def merge(*results: object) -> xr.Dataset | dict[str, xr.Dataset]:
    """Joins several sweeps that differ only in their seeds, swept values or tasks into one result.

    Together they must fill a whole grid, since a missing cell has no honest value. Where they
    overlap, they must agree up to rounding. Settings from a list are matched by their values, and
    get a new label if theirs is taken. Tasks are joined by the names that a dict of problems gave
    them, and each may have a chosen setting and a network of its own.

    Args:
        *results: Results of `gtd.sweep`, or lists of them. Or dicts of results that all have the
            same names, which are merged name by name.

    Returns:
        A Dataset with the same axes and variables as each part, or a dict of them by name. The
        values along each axis are in the order in which they first appear.

    Raises:
        ValueError: If there are no results, one is not from a sweep, or dicts have different names
            or are mixed with single results. If the results differ in anything but their seeds,
            swept values and tasks, give one label two values, disagree where they overlap, or leave
            cells missing. If neither their records nor an overlap shows that they ran the same
            algorithm.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> more = gtd.sweep(gtd.tdc, problem, grid, seeds=range(4, 8), steps=100, progress=False)
        >>> dict(gtd.merge(result, more).rmspbe_mean.sizes)
        {'alpha': 2, 'seed': 8}
    """
    if dicts := [named for named in results if isinstance(named, dict)]:
        if len(dicts) < len(results) or any(named.keys() != dicts[0].keys() for named in dicts):
            raise ValueError("results by name can only be merged with others of the same names")
        return {name: merge([named[name] for named in dicts]) for name in dicts[0]}
    parts: list[xr.Dataset] = []
    for argument in results:
        parts += argument if isinstance(argument, Sequence) else [cast(xr.Dataset, argument)]
    if not parts:
        raise ValueError("there are no results to merge")
    parts = list(map(_finished, parts))
    if record_of(parts[0]).listed and all(SETTING in part.dims for part in parts):
        parts = _with_common_setting_labels(parts)
    records = list(map(record_of, parts))
    labels = list(map(tasks.labels_of, parts, records))
    alike = all(record.problem_axes == records[0].problem_axes for record in records)
    if (alike and all(own == labels[0] for own in labels)) or len(labels[0]) != 1:
        return _of_same_tasks(parts)
    (axis,) = labels[0]
    by_task: dict[Label, list[xr.Dataset]] = {}
    for part, own in zip(parts, labels, strict=True):
        if list(own) != [axis]:
            raise ValueError(f"cannot merge results of which only some have the axis {axis!r}")
        for label in own[axis]:
            by_task.setdefault(label, []).append(tasks.one_task(part, axis, label))
    return _of_different_tasks(list(map(_of_same_tasks, by_task.values())), axis)


def _refuse(mismatches: list[str]) -> None:
    if mismatches:
        remedy = "Sweep them alike"
        if any(mismatch.startswith("problems") for mismatch in mismatches):
            remedy += ", and give each task a name of its own, as in {'cartpole': problem}"
        raise ValueError(
            f"cannot merge results that differ in {'; '.join(dict.fromkeys(mismatches))}. {remedy}"
        )


def _of_different_tasks(parts: list[xr.Dataset], axis: str) -> xr.Dataset:
    """Each part has one task. Their fingerprints differ with their shapes, and so say nothing."""

    def shared(part: xr.Dataset) -> dict[str, object]:
        record = record_of(part)
        facts: dict[str, object] = {
            str(k): set(labels.tolist()) for k, labels in part.indexes.items()
        }
        facts["variables"] = set(part.data_vars) - set(state_names(part))
        facts["versions"] = record.versions
        facts["stages of training"] = record.runs and len(record.runs.past.stages)
        return facts | record.shared_by_tasks()

    for part in parts:
        _refuse(named_differences(shared(parts[0]), shared(part)))
    ordered = [part.sel(dict(parts[0].indexes)) for part in parts]
    return tasks.joined(ordered, axis, _joined(list(map(record_of, parts))))


def _of_same_tasks(parts: list[xr.Dataset]) -> xr.Dataset:
    if len(parts) == 1:
        return parts[0].copy(deep=True)
    first = parts[0]
    records = [record_of(part) for part in parts]
    axes = [name for name in (*records[0].swept, "seed") if name in first.dims]
    for number, (part, record) in enumerate(zip(parts, records, strict=True)):
        mismatches = named_differences(_layout(first, axes), _layout(part, axes))
        for earlier in records[:number]:
            mismatches = earlier.differences(record, *_MUST_AGREE) + mismatches
        _refuse(mismatches)

    labels = {
        axis: list(dict.fromkeys(label for part in parts for label in part[axis].values.tolist()))
        for axis in axes
    }
    blanks = {name: np.zeros((), values.dtype) for name, values in first.data_vars.items()}
    merged = first.reindex(labels, fill_value=blanks).copy(deep=True)
    for parameter in _listed_coordinates(first):
        value_by_label = {k: v for part in parts for k, v in part[parameter].to_series().items()}
        merged.coords[parameter] = (
            SETTING,
            np.array([value_by_label[label] for label in labels[SETTING]]),
        )
    filled = np.zeros([len(axis_labels) for axis_labels in labels.values()], bool)
    for number, part in enumerate(parts):
        cells = np.ix_(*(merged.indexes[axis].get_indexer(part.indexes[axis]) for axis in axes))
        proven = any(earlier.proves_same_algorithm(records[number]) for earlier in records[:number])
        if number and not proven and not filled[cells].any():
            raise ValueError(
                f"nothing shows that these results ran the same {records[0].algorithm}: their "
                "versions or integer hyper-parameters differ. Sweep one setting and seed of the "
                "first again with the second, so that the numbers can show it"
            )
        diverged = part.get("diverged", xr.DataArray(False))
        # Divergence magnifies rounding, so diverged runs have to agree only if nothing else shows
        # that the algorithm is the same.
        overlap = xr.DataArray(filled[cells], dims=axes)
        excused = diverged & (proven or bool((overlap & ~diverged).any()))
        for name, variable in merged.data_vars.items():
            # Older results lack some attributes, such as the bounds.
            merged.variables[name].attrs = part[name].attrs | variable.attrs
            merged_values = variable.transpose(*axes, ...)
            part_values = part[name].transpose(*merged_values.dims)
            must_agree = np.broadcast_to(filled[cells].T, part_values.shape[::-1]).T
            if name != "diverged" and set(excused.dims) <= set(part_values.dims):
                must_agree = (
                    must_agree
                    & ~excused.broadcast_like(part_values).transpose(*part_values.dims).values
                )
            if not agree(merged_values.values[cells][must_agree], part_values.values[must_agree]):
                raise ValueError(f"cannot merge results that overlap but disagree on {name}")
            merged_values.values[cells] = part_values.values
        filled[cells] = True
    if not filled.all():
        example = ", ".join(
            f"{axis}={labels[axis][i]!r}"
            for axis, i in zip(axes, np.argwhere(~filled)[0], strict=True)
        )
        raise ValueError(f"the results leave {(~filled).sum()} cells missing, such as {example}")
    merged = with_backends(merged, (part.attrs.get("backend", "") for part in parts))
    return with_record(merged, _joined(records))


def _finished(part: xr.Dataset) -> xr.Dataset:
    """Makes the finished runs from a checkpoint a result like any other."""
    runs = record_of(part).runs
    require_finished(part, "merging")
    return part if runs and FINISHED in runs.metrics else part.drop_vars(FINISHED, errors="ignore")


def agree(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether two computations of the same runs differ by rounding only."""
    return np.allclose(old, new, rtol=_ROUNDING, atol=1e-6, equal_nan=True)


def _with_common_setting_labels(parts: list[xr.Dataset]) -> list[xr.Dataset]:
    """Relabels listed settings, so that equal settings have the same label in every part.

    Every list numbers its settings from 0, so a label means nothing outside its result.
    """
    settings: dict[Label, Json] = {}
    relabelled = []
    for part in parts:
        record = record_of(part)
        new_labels = dict[Label, Label]()
        if not record.listed:
            return parts
        axis = record.swept[SETTING]
        unmatched = dict(settings)  # a list may repeat a setting
        for label, value in zip(axis.labels, axis.values, strict=True):
            free_label = max(map(int, settings)) + 1 if label in settings else label
            new_labels[label] = next((k for k, v in unmatched.items() if v == value), free_label)
            unmatched.pop(new_labels[label], None)
            settings[new_labels[label]] = value
        swept = {SETTING: Axis(list(new_labels.values()), axis.values)}
        part = part.assign_coords({SETTING: [new_labels[k] for k in part[SETTING].values.tolist()]})
        relabelled.append(with_record(part, dataclasses.replace(record, swept=swept)))
    return relabelled


def _listed_coordinates(result: xr.Dataset) -> list[str]:
    """The names of the coordinates that give each listed setting's hyper-parameters."""
    listed = [name for name in record_of(result).listed if name in result.coords]
    return [name for name in listed if result[name].dims == (SETTING,)]


def _layout(result: xr.Dataset, axes: list[str]) -> dict[str, object]:
    """What has to be the same in the Datasets themselves, which may be selections."""
    joined_coords = [*axes, *_listed_coordinates(result)]
    return {
        "axes": set(result.dims),
        "variables": set(result.data_vars),
        **{
            str(name): coordinate.values.tolist()
            for name, coordinate in result.coords.items()
            if name not in joined_coords
        },
    }


def _joined(records: list[Record]) -> Record:
    """Combines the records of the parts into the record of the merged result."""
    values: dict[str, dict[Label, Json]] = {}
    for record in records:
        for name, axis in record.swept.items():
            for label, value in zip(axis.labels, axis.values, strict=True):
                if values.setdefault(name, {}).setdefault(label, value) != value:
                    raise ValueError(
                        f"cannot merge results in which {name}={label!r} has two values"
                    )
    first = records[0]
    swept = {k: Axis(list(v), list(v.values())) for k, v in values.items()}
    comparable = [source for source in records if source.code_compares_with(first)]
    comparable_code = [source.runs.code for source in comparable if source.runs]
    code = {key: value for fingerprints in comparable_code for key, value in fingerprints.items()}
    runs = first.runs and dataclasses.replace(first.runs, code=code)
    problems = [
        dataclasses.replace(
            problem, algorithm_code=dict(ChainMap(*(dict(p.algorithm_code) for p in same)))
        )
        for problem, *same in zip(first.problems, *(r.problems for r in comparable), strict=True)
    ]
    return dataclasses.replace(first, problems=problems, swept=swept, runs=runs)
