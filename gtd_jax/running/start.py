"""A state that a run goes on from."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.learner.algorithm import LearnerState
from gtd_jax.learner.state import State, is_among
from gtd_jax.learner.transition import Transition
from gtd_jax.running.kept import STEPS_DONE, is_result, kept_states, state_names
from gtd_jax.tracing.dtypes import with_raw_keys
from gtd_jax.tracing.types import Array, Tree

MOST_STEPS = 2**31 - 1  # they are counted in 32 bits


class StartState(NamedTuple):
    """Where a run begins, in plain arrays."""

    learner: LearnerState
    steps_done: Array  # the steps behind it
    diverged: Array

    def learner_in_place_of(self, fresh: LearnerState, memory: tuple[str, ...]) -> LearnerState:
        """The run begins a new episode, so the traces are those of a `fresh` learner."""

        def one(path: tuple[object, ...], fresh: Array, given: Array) -> Array:
            return fresh if is_among(path, memory) else given

        return jax.tree.map_with_path(one, with_raw_keys(fresh), self.learner)


def _name(path: tuple[object, ...]) -> str:
    return "state" + jax.tree_util.keystr(path)


def named_arrays(state: Tree) -> dict[str, Array]:
    """A state's arrays, by names such as "state.theta"."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(with_raw_keys(state))}


def shapes_of(state: Tree) -> dict[str, tuple[int, ...]]:
    """Of its named arrays, which may be abstract."""
    return {name: own.shape for name, own in jax.eval_shape(named_arrays, state).items()}


def arrays_of(state: object, example: Transition) -> dict[str, Array]:
    """Those of a caller's state. `example` has the shapes of the transitions to come."""
    if not hasattr(state, "theta"):
        raise ValueError(
            "state must be a learner's state, such as gtd.run(...).state or "
            f"algorithm.init(params, weights), got {type(state).__name__}"
        )
    if isinstance(state, State) and state.pending:
        state = state.completed(jax.tree.map(jnp.zeros_like, example))
    return named_arrays(state)


def as_state(
    arrays: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]], like: LearnerState
) -> LearnerState:
    """Named arrays in the structure of `like`. `shapes` are theirs for one run."""
    wanted = shapes_of(like)
    for name in {**wanted, **shapes}:
        if shapes.get(name) != wanted.get(name):
            has, needs = (
                f"{name} of shape {own[name]}" if name in own else f"no {name}"
                for own in (shapes, wanted)
            )
            raise ValueError(
                f"the given state has {has}, but this learner on this problem has {needs}"
            )
    shaped = jax.eval_shape(with_raw_keys, like)
    return jax.tree.map_with_path(lambda path, _: arrays[_name(path)], shaped)


def read_steps_done(state: object, steps_done: int) -> int:
    """The caller's `steps_done`."""
    steps_done = inputs.count("steps_done", steps_done, least=0)
    if steps_done and (state is None or is_result(state)):
        raise ValueError("steps_done goes with a learner's state; a result knows its own")
    return steps_done


def check_countable(steps_done: int, steps: int | None) -> None:
    """Refuse more steps in all than can be counted. A run by episodes stops counting there."""
    if steps_done + (steps or 0) > MOST_STEPS:
        raise ValueError(
            f"steps={steps:,} after {steps_done:,} earlier ones would pass the {MOST_STEPS:,} "
            "steps that can be counted. Go on from the learner's state with a lower steps_done"
        )


def single_start(
    state: object, steps_done: int, like: LearnerState, example: Transition
) -> StartState:
    """From one state of the caller's, or from one cell of a result."""
    diverged = np.False_
    if is_result(state):
        cell = kept_states(state, like)
        if axes := [str(name) for name, size in cell.diverged.sizes.items() if size > 1]:
            raise ValueError(
                f"state is a result with a state for each {axes[0]}; choose one with .sel"
            )
        cell = cell.squeeze(cell.diverged.dims)
        arrays = {name: cell[name].values for name in state_names(cell)}
        steps_done, diverged = int(cell[STEPS_DONE]), np.bool_(cell.diverged)
    else:
        arrays = arrays_of(state, example)
    shapes = {name: np.shape(own) for name, own in arrays.items()}
    return StartState(as_state(arrays, shapes, like), np.int32(steps_done), diverged)
