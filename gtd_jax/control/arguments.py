"""Reads what callers pass to an agent's functions. Each error names the cause."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.control.state import AgentState, Setup
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.encoder import as_raw_features, could_be_rows
from gtd_jax.learner.observations import (
    ROWS_OR_IMAGE,
    Layout,
    PerAction,
    has_parts,
    joined,
    unmarked,
)
from gtd_jax.learner.params import Params, build
from gtd_jax.learner.spaces import Box, read_actions
from gtd_jax.learner.sparse import Features, Sparse
from gtd_jax.tracing.dtypes import as_floats
from gtd_jax.tracing.types import Array, Numbers

StateType = TypeVar("StateType")
_ONE_AT_A_TIME = "An agent takes one observation at a time; map over a batch with jax.vmap"


def action_count(agent_name: str, actions: object) -> int:
    """The number of actions, for an agent that needs discrete ones."""
    if isinstance(count := read_actions(actions), Box):
        raise ValueError(
            f"{agent_name} chooses among action values, so it needs a number of discrete actions, "
            f"but got the continuous {actions!r}"
        )
    return count


def as_observation(
    observation: Any, layout: Layout = (), name: str = "the observation"
) -> Features:
    """An observation as one array or `Sparse`. Its parts are joined, as in `layout` if given."""
    if has_parts(observation):
        return joined(observation, layout, name)
    features = as_raw_features(unmarked(observation))
    return features if isinstance(features, Sparse) else jnp.atleast_1d(features)


def check_network_input(observation: Any, features: Features, actions: int) -> None:
    """Refuses an observation whose shape leaves open whether a network is to read all of it."""
    if isinstance(observation, PerAction):
        inputs.shaped("the rows of PerAction", features, (actions, None))
    elif could_be_rows(features, actions):
        raise ValueError(f"an observation of shape {features.shape} {ROWS_OR_IMAGE}")


def check_action_features(agent_name: str, features: Features, actions: int | None) -> None:
    """Refuses an observation that a linear agent cannot read."""
    if features.ndim == 2 and actions in (None, features.shape[0]):
        return
    advice = "gtd.features.per_action makes them from a state's features"
    raise ValueError(
        f"{agent_name} is linear, so an observation must be a row of features for each action, of "
        f"shape ({actions or 'A'}, n), but it has shape {features.shape}. "
        f"{_ONE_AT_A_TIME if features.ndim > 2 else advice}"
    )


def checked_observation(
    name: str, observation: Any, expected: tuple[int, ...] | None, layout: Layout
) -> Features:
    """An observation, which must have the parts and the shape of the one that `start` got."""
    features = as_observation(observation, layout, name)
    if expected is None or features.shape == expected:
        return features
    is_batch = features.shape[-len(expected) :] == expected
    raise ValueError(
        f"{name} has shape {features.shape}, but this state was started with observations of "
        f"shape {expected}" + f". {_ONE_AT_A_TIME}" * is_batch
    )


def checked_action(action: Numbers, actions: int) -> Array:
    """The action of a transition, as one integer."""
    array = jnp.asarray(action)
    inputs.shaped("Transition.action", array, (), (1,))
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"Transition.action must be an integer, but has dtype {array.dtype}")
    if not isinstance(array, jax.core.Tracer):
        inputs.count("Transition.action", np.reshape(action, ()), least=0, most=actions - 1)
    return array.astype(jnp.int32).reshape(())


def checked_mask(
    name: str, mask: Numbers | None, actions: int, may_be_empty: bool = False
) -> Array | None:
    """A mask of the available actions, which may be written with 0 and 1."""
    if mask is None:
        return None
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(mask))
    if not traced and not inputs.flags(name, mask).any() and not may_be_empty:
        raise ValueError(f"{name} must allow at least one action")
    return inputs.shaped(name, jnp.asarray(mask, bool), (actions,))


def checked_state(agent_name: str, state: object, kind: type[StateType]) -> StateType:
    """A state that came from `start` or `init`."""
    if not isinstance(state, kind):
        raise ValueError(
            f"{agent_name} needs the state that its start gave, but got a {type(state).__name__}. "
            "Note that act returns a pair, (action, state)"
        )
    return state


def setup_of(agent_name: str, state: AgentState) -> Setup:
    """That of a state which is to act, or to learn from raw observations."""
    if state.setup is None:
        raise ValueError(
            f"this state of {agent_name} came from init, which knows no observations or actions. "
            "Make it with start(params, key, observation, actions)"
        )
    return state.setup


def checked_params(agent: Algorithm, params: Any) -> Any:
    """Hyper-parameters that came from `agent.params`."""
    if not set(getattr(params, "_fields", ())) >= set(agent.params._fields):
        raise ValueError(f"params must come from {agent.name}.params(...), but are {params!r}")
    return params


def is_vector(weights: object) -> bool:
    """Whether weights are those of linear features, and not a network's pytree."""
    if isinstance(weights, list | tuple):
        return all(isinstance(entry, int | float) for entry in weights)
    return getattr(weights, "ndim", None) == 1


def linear_weights(weights: Any, size: int) -> Array:
    """Initial weights for so many features. They are 0 unless they are given."""
    return (
        jnp.zeros(size)
        if weights is None
        else inputs.shaped("weights", as_floats(weights), (size,))
    )


def params_of_part(agent: Algorithm, part: Algorithm, params: Params) -> Params:
    """Picks the hyper-parameters of an agent's learner or critic out of the agent's."""
    params = checked_params(agent, params)
    return build(part.params, {name: getattr(params, name) for name in part.params._fields})
