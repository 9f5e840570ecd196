"""A state that a run goes on from."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.control.state import MOST_STEPS, AgentState, stored_part
from gtd_jax.results.record import state_names
from gtd_jax.running.kept import (
    POSITION,
    STEPS_DONE,
    is_result,
    kept_states,
    only_cell,
)
from gtd_jax.running.upgrading import upgraded
from gtd_jax.tracing.dtypes import with_raw_keys
from gtd_jax.tracing.types import Array, Tree

if TYPE_CHECKING:
    import xarray as xr


class StartState(NamedTuple):
    """Where a run begins, in plain arrays."""

    state: Tree  # the part that a result stores
    steps_done: Array
    diverged: Array
    position: Array | None = None  # in a stream


def _name(path: tuple[object, ...]) -> str:
    return "state" + jax.tree_util.keystr(path)


def named_arrays(state: Tree) -> dict[str, Array]:
    """The arrays that a result stores of a state, by names such as "state.theta"."""
    return arrays_by_path(stored_part(state))


def arrays_by_path(state: Tree) -> dict[str, Array]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(with_raw_keys(state))}


def shapes_of(state: Tree) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of a state's named arrays. The state may be abstract."""
    return {name: array.shape for name, array in jax.eval_shape(named_arrays, state).items()}


def as_state(
    arrays: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]], like: Tree
) -> Tree:
    """Arranges named arrays as the stored part of the state `like`.

    `shapes` are those of the arrays for one run. They must match the state's.
    """
    remedy = "Go on with the same network, on a problem with the same observations and actions"
    check_shapes(shapes, shapes_of(like), remedy)
    shaped = jax.eval_shape(with_raw_keys, stored_part(like))
    return jax.tree.map_with_path(lambda path, _: arrays[_name(path)], shaped)


def check_shapes(
    shapes: Mapping[str, tuple[int, ...]], expected: Mapping[str, tuple[int, ...]], remedy: str
) -> None:
    """Refuses a state whose arrays are not the expected ones, and names the first of them."""
    for name in {**expected, **shapes}:
        if shapes.get(name) != expected.get(name):
            has, needs = (
                f"{name} of shape {by_name[name]}" if name in by_name else f"no {name}"
                for by_name in (shapes, expected)
            )
            raise ValueError(
                f"the given state has {has}, but this learner on this problem has {needs}. "
                + remedy
            )


def read_steps_done(state: object, steps_done: Array | int | None) -> Array | int:
    """Checks the caller's `steps_done`. By default it is an agent's own count, and otherwise 0."""
    if steps_done is None:
        steps_done = state.steps if isinstance(state, AgentState) else 0
        if isinstance(steps_done, jax.core.Tracer):
            return steps_done
    steps_done = inputs.count("steps_done", steps_done, least=0, most=MOST_STEPS)
    if steps_done and (state is None or is_result(state)):
        raise ValueError("steps_done goes with a learner's state; a result knows its own")
    return steps_done


def check_countable(steps_done: Array | int, steps: int | None) -> None:
    """Refuses more steps in all than can be counted. A run by episodes stops counting there."""
    if not isinstance(steps_done, jax.core.Tracer) and int(steps_done) + (steps or 0) > MOST_STEPS:
        raise ValueError(
            f"steps={steps:,} after {steps_done:,} earlier ones would pass the {MOST_STEPS:,} "
            "steps that can be counted. Go on from the learner's state with a lower steps_done"
        )


def single_start(state: object, steps_done: Array | int, like: Tree) -> StartState:
    """Makes a run's start state from one state of the caller's, or from one cell of a result."""
    if is_result(state):
        return start_from_cell(only_cell(state), like)
    if hasattr(like, "theta") and not hasattr(state, "theta"):
        raise ValueError(
            "state must be a learner's state, such as gtd.run(...).state or "
            f"algorithm.init(params, weights), got {type(state).__name__}"
        )
    stored = _as_one_state(named_arrays(state), like)
    count = steps_done if isinstance(steps_done, jax.core.Tracer) else np.int32(steps_done)
    return StartState(stored, count, np.False_)


def start_from_cell(cell: "xr.Dataset", like: Tree) -> StartState:
    """Makes a start state in the structure of `like` from a result of one run."""
    from gtd_jax.results.datasets import problem_indices, record_of  # these import xarray
    from gtd_jax.results.tasks import unpadded

    record = record_of(cell)
    kept = upgraded(kept_states(cell), like)
    arrays = {name: kept[name].values for name in state_names(kept)}
    (problem, *others) = (
        record.problems[number] for number in problem_indices(record, cell).values
    )
    if others and problem.padded:
        raise ValueError("this run no longer says which task it is of. Select it without drop=True")
    stored = _as_one_state(unpadded(arrays, problem.padded), like)
    position = np.int32(kept[POSITION]) if POSITION in kept else None
    return StartState(stored, np.int32(kept[STEPS_DONE]), np.bool_(kept.diverged), position)


def _as_one_state(arrays: Mapping[str, Array], like: Tree) -> Tree:
    return as_state(arrays, {name: np.shape(array) for name, array in arrays.items()}, like)
