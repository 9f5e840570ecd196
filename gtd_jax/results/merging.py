"""Joins results for further seeds or settings."""

import dataclasses
from collections.abc import Sequence
from typing import cast, overload

import numpy as np
import xarray as xr

from gtd_jax.results.datasets import record_of, with_record
from gtd_jax.results.record import SETTING, Axis, Json, Label, Record, Topic, named_differences

_MUST_AGREE: list[Topic] = ["name", "code", "problems", "fixed", "length", "origin", "measurement"]
_ROUNDING = 1e-3


@overload
def merge(*results: dict[str, xr.Dataset]) -> dict[str, xr.Dataset]: ...


@overload
def merge(*results: xr.Dataset | Sequence[xr.Dataset]) -> xr.Dataset: ...


def merge(*results: object) -> xr.Dataset | dict[str, xr.Dataset]:
    """One result from several sweeps that differ only in their seeds or swept values.

    Together they must fill a whole grid, since a missing cell has no honest value. Where they
    overlap, they must agree. Axes keep the order in which their values first appear. Listed
    settings are known by their values, and get a new label where theirs is taken. Dicts of results
    are merged name by name.
    """
    if named := [own for own in results if isinstance(own, dict)]:
        if len(named) < len(results) or any(own.keys() != named[0].keys() for own in named):
            raise ValueError("results by name can only be merged with others of the same names")
        return {name: merge([own[name] for own in named]) for name in named[0]}
    parts: list[xr.Dataset] = []
    for own in results:
        parts += own if isinstance(own, Sequence) else [cast(xr.Dataset, own)]
    if not parts:
        raise ValueError("there are no results to merge")
    if record_of(parts[0]).listed and all(SETTING in part.dims for part in parts):
        parts = _with_common_setting_labels(parts)
    first, records = parts[0], [record_of(part) for part in parts]
    axes = [name for name in (*records[0].swept, "seed") if name in first.dims]
    for number, (part, record) in enumerate(zip(parts, records, strict=True)):
        found = named_differences(_layout(first, axes), _layout(part, axes))
        for earlier in records[:number]:
            found = earlier.differences(record, *_MUST_AGREE) + found
        if found:
            raise ValueError(
                f"cannot merge results that differ in {'; '.join(dict.fromkeys(found))}"
            )

    labels = {a: list(dict.fromkeys(x for p in parts for x in p[a].values.tolist())) for a in axes}
    blanks = {name: np.zeros((), values.dtype) for name, values in first.data_vars.items()}
    merged = first.reindex(labels, fill_value=blanks).copy(deep=True)
    for hyper in _listed_coordinates(first):
        known = {k: v for p in parts for k, v in p[hyper].to_series().items()}
        merged.coords[hyper] = SETTING, np.array([known[label] for label in labels[SETTING]])
    filled = np.zeros([len(own) for own in labels.values()], bool)
    for number, part in enumerate(parts):
        cells = np.ix_(*(merged.indexes[a].get_indexer(part.indexes[a]) for a in axes))
        proven = any(own.proves_same_algorithm(records[number]) for own in records[:number])
        if number and not proven and not filled[cells].any():
            raise ValueError(
                f"nothing shows that these results ran the same {records[0].algorithm}: their "
                "versions or integer hyper-parameters differ. Sweep one setting and seed of the "
                "first again with the second, so that the numbers can show it"
            )
        diverged = part.get("diverged", xr.DataArray(False))
        # Divergence magnifies rounding. Such runs count only if nothing else shows the algorithm.
        overlap = xr.DataArray(filled[cells], dims=axes)
        excused = diverged & (proven or bool((overlap & ~diverged).any()))
        for name, variable in merged.data_vars.items():
            whole = variable.transpose(*axes, ...)
            new = part[name].transpose(*whole.dims)
            seen = np.broadcast_to(filled[cells].T, new.shape[::-1]).T
            if name != "diverged" and set(excused.dims) <= set(new.dims):
                seen = seen & ~excused.broadcast_like(new).transpose(*new.dims).values
            if not agree(whole.values[cells][seen], new.values[seen]):
                raise ValueError(f"cannot merge results that overlap but disagree on {name}")
            whole.values[cells] = new.values
        filled[cells] = True
    if not filled.all():
        hole = ", ".join(
            f"{a}={labels[a][i]!r}" for a, i in zip(axes, np.argwhere(~filled)[0], strict=True)
        )
        raise ValueError(f"the results leave {(~filled).sum()} cells missing, such as {hole}")
    return with_record(merged, _joined(records))


def agree(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether two computations of the same runs differ by rounding only."""
    return np.allclose(old, new, rtol=_ROUNDING, atol=1e-6, equal_nan=True)


def _with_common_setting_labels(parts: list[xr.Dataset]) -> list[xr.Dataset]:
    """Every list numbers its settings from 0, so that a label says nothing outside its result."""
    settings: dict[Label, Json] = {}
    relabelled = []
    for part in parts:
        record, new_labels = record_of(part), dict[Label, Label]()
        if not record.listed:
            return parts
        axis, unmatched = record.swept[SETTING], dict(settings)  # a list may repeat a setting
        for label, value in zip(axis.labels, axis.values, strict=True):
            free = max(map(int, settings)) + 1 if label in settings else label
            new_labels[label] = next((k for k, v in unmatched.items() if v == value), free)
            unmatched.pop(new_labels[label], None)
            settings[new_labels[label]] = value
        swept = {SETTING: Axis(list(new_labels.values()), axis.values)}
        part = part.assign_coords({SETTING: [new_labels[k] for k in part[SETTING].values.tolist()]})
        relabelled.append(with_record(part, dataclasses.replace(record, swept=swept)))
    return relabelled


def _listed_coordinates(result: xr.Dataset) -> list[str]:
    """Those that give each listed setting's hyper-parameters."""
    listed = [name for name in record_of(result).listed if name in result.coords]
    return [name for name in listed if result[name].dims == (SETTING,)]


def _layout(result: xr.Dataset, axes: list[str]) -> dict[str, object]:
    """What has to be the same in the Datasets themselves, which may be selections."""
    joined = [*axes, *_listed_coordinates(result)]
    return {
        "axes": set(result.dims),
        "variables": set(result.data_vars),
        **{str(k): own.values.tolist() for k, own in result.coords.items() if k not in joined},
    }


def _joined(records: list[Record]) -> Record:
    values: dict[str, dict[Label, Json]] = {}
    for record in records:
        for name, axis in record.swept.items():
            for label, value in zip(axis.labels, axis.values, strict=True):
                if values.setdefault(name, {}).setdefault(label, value) != value:
                    raise ValueError(
                        f"cannot merge results in which {name}={label!r} has two values"
                    )
    first, swept = records[0], {k: Axis(list(v), list(v.values())) for k, v in values.items()}
    alike = [own.runs.code for own in records if own.runs and own.code_compares_with(first)]
    code = {key: value for own in alike for key, value in own.items()}
    runs = first.runs and dataclasses.replace(first.runs, code=code)
    return dataclasses.replace(first, swept=swept, runs=runs)
