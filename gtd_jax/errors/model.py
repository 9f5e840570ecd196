"""Scores a network against the model of a finite problem."""

import dataclasses
import functools
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.errors.evaluator import Evaluator, Predict
from gtd_jax.errors.network import Gaps
from gtd_jax.learner.encoder import Encoder
from gtd_jax.learner.sparse import Features
from gtd_jax.tracing.types import Array, Tree

# Above this many states times weights, taking and factoring the gradients dwarfs an update.
_COSTLY_ENTRIES = 2**9


class Dynamics(Protocol):
    """The K possible outcomes of each action in each state. Every array is [S, A, K]."""

    @property
    def probability(self) -> Array: ...
    @property
    def successor(self) -> Array: ...
    @property
    def reward(self) -> Array: ...
    @property
    def discount(self) -> Array: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelEvaluator(Evaluator):
    """Evaluates the network at every state, so its errors are exact.

    Attributes:
        encoder: Turns the `features` into the network's inputs.
        features: [S, n] or [S, A, n].
        by_action: Whether the network gives action values.
        dynamics: The outcomes of each action.
        start: [S] probabilities of an episode's first state.
        behaviour: [S, A] probabilities of the behaviour policy.
        target: [S, A] probabilities of the target policy.
        visitation: D, the behaviour's visit frequencies, [S] or [S, A].
        true_values: The target's values, [S] or [S, A].
    """

    encoder: Encoder
    features: Features
    by_action: bool
    dynamics: Dynamics
    start: Array
    behaviour: Array
    target: Array
    visitation: Array
    true_values: Array

    def squared_error(self, name: str, predict: Predict, theta: Tree) -> Array:
        inputs = jax.vmap(self.encoder.observe)(self.features)
        estimates = jax.vmap(functools.partial(predict, theta))(inputs)
        weights = self.visitation
        targets = self.true_values
        if weights.ndim == 1:
            weights = weights[:, None] * (self.behaviour if self.by_action else 1)
        if name != "rmsve":
            targets = self._backed_up(self._state_values(estimates))
        elif targets.ndim == 1:
            targets = self._backed_up(targets) if self.by_action else targets[:, None]
        gaps = Gaps(inputs, None, jnp.asarray(weights), targets - estimates)
        return gaps.squared(name, predict, theta)

    def start_value(self, predict: Predict, theta: Tree, problem_state: Tree) -> Array:
        estimates = jax.vmap(lambda phi: predict(theta, self.encoder.observe(phi)))(self.features)
        return _expectation(self.start, self._state_values(estimates))

    def is_costly(self, name: str, theta: Tree) -> bool:
        weights = sum(leaf.size for leaf in jax.tree.leaves(theta))
        return np.size(self.visitation) * weights > _COSTLY_ENTRIES

    def _state_values(self, outputs: Array) -> Array:
        """Turns the network's [S, outputs] into [S] values under the target policy."""
        return _expectation(self.target, outputs) if self.by_action else outputs[:, 0]

    def _backed_up(self, state_values: Array) -> Array:
        """Computes r + γPv, [S, outputs], from [S] state values."""
        model = self.dynamics
        next_values = jnp.where(model.discount > 0, jnp.asarray(state_values)[model.successor], 0)
        action_values = _expectation(model.probability, model.reward + model.discount * next_values)
        if self.by_action:
            return action_values
        return _expectation(self.target, action_values)[:, None]


def _expectation(probabilities: Array, values: Array) -> Array:
    """Averages over the last axis. An impossible entry adds nothing, even if it is infinite."""
    return jnp.where(probabilities > 0, probabilities * values, 0).sum(axis=-1)
