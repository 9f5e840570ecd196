"""Reads the arguments of an agent with `envs`, and gives each a leading axis of environments."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gtd_jax.checks import inputs
from gtd_jax.control.arguments import Spaces
from gtd_jax.learner.encoder import as_raw_features
from gtd_jax.learner.observations import as_pytree, has_parts, unmarked
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.sparse import as_array
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.trees import tree_repeated, tree_where
from gtd_jax.tracing.types import Array, Numbers, Tree


def stacked(observations: Tree, envs: int | None, name: str = "the observation") -> Tree:
    """Observations as a pytree whose arrays have the leading axis."""
    if has_parts(observations):
        tree = as_pytree(observations)
    else:
        tree = as_raw_features(unmarked(observations))  # type: ignore[arg-type]
    if envs is None:
        return tree_repeated(tree, 1)
    advice = f", since the agent was made with envs={envs}. For no such axis, pass envs=None"
    for leaf in jax.tree.leaves(tree):
        inputs.shaped(name, np.broadcast_to(0, np.shape(leaf)), (envs, ...), advice=advice)
    return tree


def observations(spaces: Spaces, given: Tree, envs: int | None, name: str) -> Array:
    """Observations as one dense array."""
    return jax.vmap(lambda x: as_array(spaces.observation(x, name)))(stacked(given, envs, name))


def masks(spaces: Spaces, given: Numbers | None, envs: int | None, name: str) -> Array | None:
    """Masks of the discrete actions, which by default are all available."""
    if isinstance(spaces.actions, Box):
        if given is not None:
            raise ValueError("a mask of available actions needs discrete actions, and not a Box")
        return None
    if given is None:
        return jnp.ones((envs or 1, spaces.actions), bool)
    return _column(name, given, envs, bool, spaces.actions)


def transitions(spaces: Spaces, t: Transition, envs: int | None) -> Transition:
    """The fields that a rollout holds. Whatever must not be learned from is made harmless."""
    active = _scalars("active", t.active, envs, bool)
    step = Transition(
        phi=observations(spaces, t.phi, envs, "Transition.phi"),
        action=_actions(spaces.actions, t.need("action"), envs),
        reward=_scalars("reward", t.reward, envs, float),
        discount=_scalars("discount", t.discount, envs, float),
        next_phi=observations(spaces, t.next_phi, envs, "Transition.next_phi"),
        truncated=_scalars("truncated", t.truncated, envs, bool),
        active=active,
        available=masks(spaces, t.available, envs, "Transition.available"),
        next_available=masks(spaces, t.next_available, envs, "Transition.next_available"),
    )
    return jax.vmap(_harmless)(step)


def _harmless(t: Transition) -> Transition:
    """Anything may stand in an inactive step or after a termination: NaN, or an empty mask."""
    t = tree_where(t.active, t, jax.tree.map(jnp.zeros_like, t))
    terminated = t.discount == 0
    t = t.replace(next_phi=jnp.where(terminated, t.phi, t.next_phi))
    if t.available is None or t.next_available is None:
        return t
    available = t.available | jnp.logical_not(t.active)
    return t.replace(available=available, next_available=t.next_available | terminated)


def _actions(actions: int | Box, given: Array, envs: int | None) -> Array:
    name = "Transition.action"
    if isinstance(actions, Box):
        return _column(name, jnp.atleast_1d(given), envs, float, *actions.shape)
    if not jnp.issubdtype(dtype := jnp.result_type(given), jnp.integer):
        raise ValueError(f"{name} must be an integer, but has dtype {dtype}")
    if not isinstance(given, jax.core.Tracer):
        numbers = np.asarray(given)
        outside = (numbers < 0) | (numbers >= actions)
        inputs.refuse(name, numbers, outside, f"must lie in [0, {actions - 1}]")
    return _column(name, given, envs, jnp.int32)


def _scalars(field: str, given: Numbers, envs: int | None, dtype: DTypeLike) -> Array:
    """One number stands for all environments."""
    array = jnp.asarray(given)
    array = array if array.ndim else tree_repeated(array, envs)
    return _column(f"Transition.{field}", array, envs, dtype)


def _column(name: str, given: Numbers, envs: int | None, dtype: DTypeLike, *shape: int) -> Array:
    whole = (envs or 1, *shape)
    allowed = [whole] if envs else [shape, whole]
    return inputs.shaped(name, jnp.asarray(given, dtype), *allowed).reshape(whole)
