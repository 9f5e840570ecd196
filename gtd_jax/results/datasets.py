"""The record of a result, and of any variable that was taken from one."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import xarray as xr

from gtd_jax.results.record import Record

Result: TypeAlias = xr.Dataset | xr.DataArray
FINISHED = "finished"  # the variable that only a result from a checkpoint has


def require_finished(result: xr.Dataset, purpose: str) -> None:
    """Refuses a result from a checkpoint if any of its runs is still under way."""
    if FINISHED in result and result[FINISHED].dtype == bool and not result[FINISHED].all():
        raise ValueError(
            f"{purpose} needs finished runs, but {int((~result[FINISHED]).sum())} of these are "
            "not. Select the others with .sel, by the variable `finished`"
        )


def with_record(result: xr.Dataset, record: Record) -> xr.Dataset:
    """Returns the result with the record in its attributes."""
    return _with_attributes(result, record.attributes())


def with_backends(result: xr.Dataset, backends: Iterable[str]) -> xr.Dataset:
    """Sets the attribute `backend`, which names each once. Each may itself be such a list."""
    each = {backend for listed in backends for backend in listed.split("; ") if backend}
    return result.assign_attrs(backend="; ".join(sorted(each))) if each else result


def with_record_on_seeds(result: xr.Dataset) -> xr.Dataset:
    """Copies the record of a format 1 result onto its seed coordinate, where format 2 has it."""
    return _with_attributes(result, dict(result.attrs))


def _with_attributes(result: xr.Dataset, attributes: Mapping[str, object]) -> xr.Dataset:
    """Puts attributes on a result and on its seed coordinate.

    A variable that is taken from a result keeps that coordinate, but loses the result's attributes.
    """
    result = result.assign_attrs(attributes)  # a copy, whose variables have attributes of their own
    if "seed" in result.coords:
        result.variables["seed"].attrs.update(attributes)
    return result


def find_record(values: Result) -> Record | None:
    """Reads the record of a result or a variable. Returns None if it comes from no sweep."""
    for attrs in (values.attrs, values.coords["seed"].attrs if "seed" in values.coords else {}):
        if "swept" in attrs:
            return Record.read({str(name): value for name, value in attrs.items()})
    return None


def record_of(result: xr.Dataset) -> Record:
    """Reads the record of a whole result, and raises ValueError for anything else."""
    record = isinstance(result, xr.Dataset) and "swept" in result.attrs and find_record(result)
    if not record:
        raise ValueError(f"expected a result of gtd.sweep with its attributes, got {type(result)}")
    return record


def problem_indices(record: Record, values: Result) -> xr.DataArray:
    """Finds the indices in `record.problems` of the problems that `values` was computed on.

    `values` may be a selection. The result has the problem axes that are left, and a last axis,
    "_behind", which holds all the problems of any axis that was averaged away.
    """
    shape = [len(labels) for labels in record.problem_axes.values()]
    numbers = xr.DataArray(
        np.arange(len(record.problems)).reshape(shape), dict(record.problem_axes)
    )
    for name in record.problem_axes:
        with contextlib.suppress(KeyError, ValueError):  # the axis may have been relabelled
            if name in values.coords:
                numbers = numbers.sel({name: values[name].reset_coords(drop=True)})
                continue
        numbers = numbers.drop_vars(name).rename({name: f"_{name}"})
    kept_dims = [name for name in numbers.dims if name in values.dims]
    table = numbers.transpose(*kept_dims, ...).values
    return xr.DataArray(
        table.reshape(*table.shape[: len(kept_dims)], -1), dims=[*kept_dims, "_behind"]
    )
