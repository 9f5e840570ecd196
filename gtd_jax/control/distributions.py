"""The distributions over actions that an actor's outputs stand for."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gtd_jax.learner.network import of_action
from gtd_jax.learner.spaces import Box
from gtd_jax.tracing.types import Array, Key

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Softmax(NamedTuple):
    """A policy over discrete actions, from a preference for each. A masked action has −inf."""

    preferences: Array  # [A]

    @property
    def probabilities(self) -> Array:
        return jax.nn.softmax(self.preferences)

    def sample(self, key: Key) -> Array:
        # Noise in 32 bits, so that a seed means the same in either precision.
        noise = jax.random.gumbel(key, self.preferences.shape, jnp.float32)
        return jnp.argmax(self.preferences + noise).astype(jnp.int32)

    def mode(self) -> Array:
        return jnp.argmax(self.preferences).astype(jnp.int32)

    def log_prob(self, action: Array) -> Array:
        return of_action(jax.nn.log_softmax(self.preferences), action)

    def entropy(self) -> Array:
        logs = jax.nn.log_softmax(self.preferences)
        return -jnp.sum(jnp.exp(logs) * jnp.where(logs == -jnp.inf, 0, logs))


class Gaussian(NamedTuple):
    """A policy over vectors of D independent normal entries. Its actions are never clipped."""

    mean: Array  # [D]
    deviation: Array  # [D]

    def sample(self, key: Key) -> Array:
        return self.mean + self.deviation * jax.random.normal(key, self.mean.shape, jnp.float32)

    def mode(self) -> Array:
        return self.mean

    def log_prob(self, action: Array) -> Array:
        standardised = (action - self.mean) / self.deviation
        return -jnp.sum(standardised**2 / 2 + jnp.log(self.deviation) + _LOG_ROOT_TWO_PI)

    def entropy(self) -> Array:
        return jnp.sum(jnp.log(self.deviation) + _LOG_ROOT_TWO_PI + 0.5)


def output_count(actions: int | Box) -> int:
    """How many outputs an actor needs: a preference per action, or D means and D deviations."""
    return 2 * actions.shape[0] if isinstance(actions, Box) else actions


def distribution(outputs: Array, actions: int | Box, available: Array | None) -> Softmax | Gaussian:
    """Returns the policy that an actor's outputs stand for."""
    if isinstance(actions, Box):
        size = actions.shape[0]
        return Gaussian(outputs[:size], jax.nn.softplus(outputs[size:]))
    return Softmax(outputs if available is None else jnp.where(available, outputs, -jnp.inf))
