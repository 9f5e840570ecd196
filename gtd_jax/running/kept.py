"""Reads the states that a result kept, in the form that the present learners hold them."""

from typing import TYPE_CHECKING, TypeGuard

import jax
import numpy as np

from gtd_jax.control.state import stored_part
from gtd_jax.learner.algorithm import LearnerState
from gtd_jax.learner.trainable import trainable
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.streams.stream import Stream
from gtd_jax.tracing.types import Tree

if TYPE_CHECKING:
    import xarray as xr

STEPS_DONE, POSITION = "steps_done", "stream_position"
ROWS = "state.replay.rows.transitions."


def is_result(state: object) -> "TypeGuard[xr.Dataset]":
    return hasattr(state, "data_vars")  # xarray is slow to import


def kept_states(result: "xr.Dataset", like: Tree) -> "xr.Dataset":
    """The arrays of each run's state, with `steps_done` and `diverged`.

    `like` has the shapes and dtypes of the state that is to go on from them.
    """
    _require_states(result)
    kept = result[
        [*state_names(result), STEPS_DONE, "diverged", *[POSITION] * (POSITION in result)]
    ]
    if result.attrs.get("gtd_jax_version") != "0.2.0" or not hasattr(like, "theta"):
        return kept
    return _with_masks(_from_0_2_0(kept, stored_part(like)), stored_part(like))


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


def state_names(result: "xr.Dataset") -> list[str]:
    names = map(str, result.data_vars)
    return [name for name in names if f"{name}.".startswith(("state.", "state["))]


def _with_masks(kept: "xr.Dataset", like: LearnerState) -> "xr.Dataset":
    """Adds the masks that a buffer of release 0.2.0 lacked where every action was available."""
    name = f"{ROWS}next_available"
    shapes = {
        f"state{jax.tree_util.keystr(k)}": v.shape for k, v in jax.tree.leaves_with_path(like)
    }
    if name in kept or name not in shapes:
        return kept
    return kept.assign({name: ((f"{name}_0", f"{name}_1"), np.ones(shapes[name], bool))})


def _from_0_2_0(kept: "xr.Dataset", like: LearnerState) -> "xr.Dataset":
    """Converts states of release 0.2.0, which learned all leaves and stored scaled rows.

    Each row was scaled by the statistics of its own time, which are lost. So the buffer is emptied.
    """
    all_paths, weight_paths = (_paths(tree) for tree in (like.theta, trainable(like.theta)))
    if frozen := tuple(all_paths - weight_paths):
        needed = {f"state{path}" for path in _paths(like)}
        kept = kept.drop_vars(
            k for k in state_names(kept) if k.endswith(frozen) and k not in needed
        )
    if f"{ROWS}reward" not in kept or getattr(like, "scaling", None) is None:
        return kept
    emptied = [name for name in state_names(kept) if name.startswith((ROWS, "state.replay.count"))]
    return kept.assign({name: kept[name].copy(data=np.zeros_like(kept[name])) for name in emptied})


def _paths(tree: object) -> set[str]:
    return {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)}
