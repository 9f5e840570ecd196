"""Reads the states that a result kept."""

from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from gtd_jax.problems.problem import Problem
from gtd_jax.problems.streams.stream import Stream
from gtd_jax.results.record import state_names

if TYPE_CHECKING:
    import xarray as xr

STEPS_DONE = "steps_done"
POSITION = "stream_position"


def is_result(state: object) -> "TypeGuard[xr.Dataset]":
    return hasattr(state, "data_vars")  # xarray is slow to import


def kept_states(result: "xr.Dataset") -> "xr.Dataset":
    """The arrays of each run's state, with `steps_done` and `diverged`."""
    _require_states(result)
    position = [POSITION] if POSITION in result else []
    return result[[*state_names(result), STEPS_DONE, "diverged", *position]]


def only_cell(result: "xr.Dataset") -> "xr.Dataset":
    """Drops the axes of a result that kept the state of exactly one run. Refuses any other."""
    _require_states(result)
    if axes := [str(name) for name, size in result.diverged.sizes.items() if size > 1]:
        raise ValueError(f"this result has a state for each {axes[0]}; choose one with .sel")
    return result.squeeze(result.diverged.dims)


def _require_states(result: "xr.Dataset") -> None:
    if STEPS_DONE not in result:
        raise ValueError("this result holds no states to go on from; sweep it with keep_state=True")
    from gtd_jax.results.datasets import require_finished  # it imports xarray, which is slow

    require_finished(result, "going on from kept states")


def check_columns(result: "xr.Dataset", problem: Problem) -> None:
    """Refuses a stream whose columns are not those that the kept states were learned on."""
    from gtd_jax.results.datasets import problem_indices, record_of  # it imports xarray

    if isinstance(problem, Stream):
        record = record_of(result)
        numbers = np.unique(problem_indices(record, result))
        problem.check_goes_on_from([record.problems[number] for number in numbers])
