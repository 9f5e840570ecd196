"""Running the settings of a selection from a result again, and selecting alike from the new one."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from gtd_jax.checks.axes import fixed, split_axes
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.grid import ProblemGrid
from gtd_jax.results.datasets import record_of
from gtd_jax.results.record import SETTING, Json, Record
from gtd_jax.results.tasks import labels_of
from gtd_jax.running.options import read_setting
from gtd_jax.sweeping.settings import Settings, read_list, read_settings


def settings_of(algorithm: Algorithm, chosen: xr.Dataset) -> Settings:
    """Rebuilds the chosen settings.

    A record only names a function, so that gets its default, which must have the same name. The
    caller has to compare the fingerprints.
    """

    def as_fixed(values: Mapping[str, Json]) -> dict[str, object]:
        return {
            name: _default_function(algorithm, name, value["function"])
            if isinstance(value, dict)
            else fixed(value)
            for name, value in values.items()
        }

    record = record_of(chosen)
    hyper = as_fixed(record.fixed)
    for name, axis in record.swept.items():
        wanted = np.unique(chosen[name].values).tolist()
        values: dict[Any, Any] = {label: axis.values[axis.labels.index(label)] for label in wanted}
        if isinstance(axis.values[0], dict):
            return _listed(
                algorithm, {label: as_fixed(setting) for label, setting in values.items()}, hyper
            )
        hyper[name] = values
    return read_settings(algorithm, hyper)


def holds_functions(record: Record) -> bool:
    """Whether any hyper-parameter was a function, which only its fingerprint identifies."""
    listed = record.swept[SETTING].values if record.listed else []
    settings = [record.fixed, *(setting for setting in listed if isinstance(setting, dict))]
    return any(isinstance(value, dict) for setting in settings for value in setting.values())


def _default_function(algorithm: Algorithm, name: str, function: Json) -> object:
    default = algorithm.params._field_defaults.get(name)
    if getattr(default, "__name__", type(default).__name__) != function:
        raise ValueError(
            f"the result was swept with the function {function} as {name}, and a result cannot "
            f"store a function. Pass an algorithm whose default for {name} is that function"
        )
    return default


def _listed(
    algorithm: Algorithm, entries: Mapping[int, dict[str, object]], others: dict[str, object]
) -> Settings:
    """Rebuilds a list of settings.

    A hyper-parameter that no entry names keeps its recorded value, even if its default has changed.
    """
    listed = read_list(algorithm, entries)
    traced_params, static_params = read_setting(
        algorithm, split_axes(others | next(iter(entries.values())))[1]
    )
    return dataclasses.replace(
        listed,
        values={name: value for name, value in traced_params.items() if name in listed.fixed},
        static_params={
            name: value for name, value in static_params.items() if name in listed.fixed
        },
    )


def swept_for(name: str, result: xr.Dataset, algorithms: Mapping[str, Algorithm]) -> Algorithm:
    """The algorithm that a result is of: that under the result's key, or under its own name."""
    swept = record_of(result).algorithm
    candidates = [algorithms[name]] if name in algorithms else list(algorithms.values())
    found = [algorithm for algorithm in candidates if algorithm.name == swept]
    if not found:
        others = " or ".join(algorithm.name for algorithm in candidates)
        raise ValueError(f"the result is of {swept}, and not of {others}")
    if len(found) > 1:
        raise ValueError(
            f"several of these algorithms are named {swept}. Pass the one that was swept"
        )
    return found[0]


def grid_for(chosen: xr.Dataset, grid: ProblemGrid) -> ProblemGrid:
    """The part of a grid that a selection is of. A single problem stands for each of its tasks."""
    labels = labels_of(chosen, record_of(chosen))
    axes = {name: np.array(own) for name, own in labels.items()}
    if not grid.axes:
        return ProblemGrid(axes, grid.problems * math.prod(map(len, axes.values())))
    if list(grid.axes) != list(axes):
        return grid
    places = []
    for name, own in labels.items():
        given = grid.axes[name].tolist()
        if missing := [label for label in own if label not in given]:
            raise ValueError(
                f"the result has {name}={missing[0]!r}, which these problems lack. Pass that one "
                f"too, or select the others first with .sel({name}={given})"
            )
        places.append(list(map(given.index, own)))
    cells = np.ravel_multi_index(np.ix_(*places), grid.shape).ravel()
    return ProblemGrid(axes, tuple(grid.problems[cell] for cell in cells))


def selected_like(chosen: xr.Dataset, result: xr.Dataset) -> xr.Dataset:
    """Selects from `result` the problems and the settings that `chosen` has."""
    record = record_of(result)
    result = result.sel({k: chosen[k].values for k in record.problem_axes if k in chosen.coords})
    result = result.sel({name: chosen[name].reset_coords(drop=True) for name in record.swept})
    flagged = (name for name in ("on_edge", "all_diverged") if name in chosen.coords)
    return result.assign_coords({name: chosen[name].variable for name in flagged})
