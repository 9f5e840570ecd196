"""The `update` and the `predict` of an `Algorithm`, as it wraps those that it was given."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Protocol, cast, runtime_checkable

import jax
import jax.numpy as jnp

from gtd_jax.learner.carries import with_attached
from gtd_jax.learner.network import Input, Network
from gtd_jax.learner.observations import has_parts, joined, unmarked
from gtd_jax.learner.sparse import Features, Sparse, as_array, as_features
from gtd_jax.learner.state import State, is_among, select_state
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array, Tree, Weights


@runtime_checkable
class LearnerState(Protocol):
    """Any pytree that keeps its value weights in `theta`."""

    @property
    def theta(self) -> Weights: ...


@dataclasses.dataclass(unsafe_hash=True)
class Gated:
    """An update that learns nothing from a transition with `active=False`."""

    function: Callable[..., Tree]
    advancing: tuple[str, ...]  # the fields of the state that change all the same

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.function, updated=())

    @classmethod
    def of(cls, update: Callable[..., Tree], advancing: tuple[str, ...]) -> "Gated":
        return cls(update.function if isinstance(update, Gated) else update, advancing)

    def __call__(self, params: Tree, state: Tree, t: Transition) -> Tree:
        new = self.function(params, state, t)
        if not isinstance(t, Transition) or "active" not in t.given:
            return new
        old = jax.tree.unflatten(jax.tree.structure(new), jax.tree.leaves(state))
        return select_state(jnp.reshape(t.active, ()), new, old, but=self.advancing)


@dataclasses.dataclass(frozen=True)
class Predictor:
    """A learner's `predict`: the caller's own function, or else the network, or else θ·φ."""

    network: Network | None
    own: Callable[..., Array] | None

    def __call__(self, state: LearnerState, x: Input | Sparse, theta: Tree = None) -> Array:
        """Computes the values at `x`, with `theta` in place of the state's weights if given."""
        if self.network and has_parts(x):
            x = joined(x)
        x = jnp.asarray(x) if type(x) in (list, tuple) else x
        weights = cast(Weights, state.theta if theta is None else theta)
        if self.network and self.network.recurrence:
            self.network.recurrent_input(cast(Input, x))
            state = with_attached(cast(State, state)._replace(theta=weights))
            weights = state.theta
        if self.network and self.own:
            return jnp.atleast_1d(self.own(_with_theta(state, weights), x))
        if self.network:
            values = functools.partial(self.network.values, weights)
            scaling = getattr(state, "scaling", None)  # a caller's own state may lack the field
            return values(cast(Input, x)) if scaling is None else scaling.raw_values(values, x)
        features = joined(x) if has_parts(x) else unmarked(x)
        if self.own is None:
            return linear_values(weights, features)
        own = functools.partial(self.own, _with_theta(state, weights))
        return _for_each_vector(own, as_array(as_features(features)))


def _for_each_vector(value: Callable[[Array], Array], features: Array) -> Array:
    if features.ndim > 1:
        return jax.vmap(functools.partial(_for_each_vector, value))(features)
    return jnp.squeeze(value(features))


def _with_theta(state: LearnerState, theta: Tree) -> LearnerState:
    """Any state with other weights."""
    if theta is state.theta:
        return state
    leaves, structure = jax.tree.flatten_with_path(state)
    paths = [path for path, _ in leaves if is_among(path, ["theta"])]
    changed = dict(zip(paths, jax.tree.leaves(theta), strict=True))
    return jax.tree.unflatten(structure, [changed.get(path, leaf) for path, leaf in leaves])


def linear_values(theta: Weights, features: Features) -> Array:
    """Computes θ·φ. A horde's weights, which have several rows, give a further last axis."""
    if jnp.ndim(theta) > 1:
        return jax.vmap(lambda row: features @ row, out_axes=-1)(theta)
    return features @ theta
