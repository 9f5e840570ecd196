"""Reads what callers pass to a built-in agent's functions. Each error names the cause."""

import dataclasses
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.encoder import as_raw_features
from gtd_jax.learner.observations import PartShapes, has_parts, joined, unmarked
from gtd_jax.learner.params import Params, build
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.sparse import Features, Sparse
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.dtypes import as_floats
from gtd_jax.tracing.types import Array, Numbers, Tree

StateType = TypeVar("StateType")
ONE_AT_A_TIME = "An agent takes one observation at a time; map over a batch with jax.vmap"


def as_observation(
    observation: Tree, parts: PartShapes = (), name: str = "the observation"
) -> Features:
    """An observation as one array or `Sparse`. Its parts are joined, as in `parts` if given."""
    if has_parts(observation):
        return joined(observation, parts, name)
    features = as_raw_features(cast(Numbers, unmarked(observation)))
    return features if isinstance(features, Sparse) else jnp.atleast_1d(features)


@dataclasses.dataclass(frozen=True)
class Spaces:
    """What `start` was told, and what all later arguments must agree with.

    Attributes:
        shape: Of an observation, once its parts are joined. None where an old result does not say.
        parts: Of an observation.
        actions: Their number, or a `Box`.
        masks: Whether every transition was promised to have masks.
    """

    shape: tuple[int, ...] | None
    parts: PartShapes
    actions: int | Box
    masks: bool

    def observation(self, observation: Tree, name: str = "the observation") -> Features:
        features = as_observation(observation, self.parts, name)
        if self.shape is None or features.shape == self.shape:
            return features
        is_batch = features.shape[-len(self.shape) :] == self.shape
        raise ValueError(
            f"{name} has shape {features.shape}, but this state was started with observations of "
            f"shape {self.shape}" + (f". {ONE_AT_A_TIME}" if is_batch else "")
        )

    def with_observations(self, t: Transition) -> Transition:
        """The transition with checked observations, and without `active`, which was dealt with."""
        return t.replace(
            phi=self.observation(t.phi, "Transition.phi"),
            next_phi=self.observation(t.next_phi, "Transition.next_phi"),
            active=None,
        )


def require_masks(t: Transition, *fields: str) -> None:
    """Refuses a transition that lacks the masks under which the agent acts."""
    if absent := [name for name in fields if name not in t.given]:
        raise ValueError(
            f"this agent acts under a mask, but Transition.{absent[0]} is absent, so it would "
            f"learn from actions that it cannot take. Pass {' and '.join(fields)}"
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
    """A state that came from `start`."""
    if not isinstance(state, kind):
        raise ValueError(
            f"{agent_name} needs the state that its start gave, but got a {type(state).__name__}. "
            "Note that act returns a pair, (action, state)"
        )
    return state


def checked_params(agent: Algorithm, params: Params) -> Params:
    """Hyper-parameters that came from `agent.params`."""
    if not set(getattr(params, "_fields", ())) >= set(agent.params._fields):
        raise ValueError(f"params must come from {agent.name}.params(...), but are {params!r}")
    return params


def params_of_part(agent: Algorithm, part: Algorithm, params: Params) -> Params:
    """Picks the hyper-parameters of an agent's learner or critic out of the agent's."""
    params = checked_params(agent, params)
    return build(part.params, {name: getattr(params, name) for name in part.params._fields})


def initial_weights(learner: Algorithm, weights: Tree, size: int) -> tuple[Array | None, Tree]:
    """Reads `weights=` as either those of so many linear features, or a network's pytree."""
    if not learner.network:
        vector = jnp.zeros(size) if weights is None else as_floats(cast(Numbers, weights))
        return inputs.shaped("weights", vector, (size,)), None
    if isinstance(weights, list | tuple):
        is_vector = all(isinstance(entry, int | float) for entry in weights)
    else:
        is_vector = getattr(weights, "ndim", None) == 1
    return (jnp.asarray(weights), None) if is_vector else (None, weights)
