"""Running the settings of a selection from a result again, and selecting alike from the new one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from gtd_jax.checks.axes import fixed, split_axes
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.results.datasets import record_of
from gtd_jax.results.record import Json
from gtd_jax.running.options import read_setting
from gtd_jax.sweeping.settings import Settings, read_list, read_settings


def settings_of(algorithm: Algorithm, chosen: xr.Dataset) -> Settings:
    """Rebuilds the chosen settings. A record only names a function, so that gets its default."""

    def as_fixed(values: Mapping[str, Json]) -> dict[str, object]:
        return {k: fixed(v) for k, v in values.items() if not isinstance(v, dict)}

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


def selected_like(chosen: xr.Dataset, result: xr.Dataset) -> xr.Dataset:
    """Selects from `result` the problems and the settings that `chosen` has."""
    record = record_of(result)
    result = result.sel({k: chosen[k].values for k in record.problem_axes if k in chosen.coords})
    result = result.sel({name: chosen[name].reset_coords(drop=True) for name in record.swept})
    flagged = (name for name in ("on_edge", "all_diverged") if name in chosen.coords)
    return result.assign_coords({name: chosen[name].variable for name in flagged})
