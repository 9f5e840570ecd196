"""Advantages and returns along a rollout. Every array has time for its first axis."""

import chex
import jax.numpy as jnp
from jax import lax

from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array, Scalar


def advantages(steps: Transition, values: Array, next_values: Array, lam: Scalar) -> Array:
    """A = δ + kA′, where δ = r + gv(s′) − v(s)."""
    chex.assert_equal_shape([steps.reward, values, next_values])
    return _summed(steps.reward + steps.discount * next_values - values, _decays(steps, lam))


def peng_returns(steps: Transition, next_best: Array, lam: Scalar) -> Array:
    """G = r + (g − k) max q(s′, ·) + kG′. An exploring action does not cut it."""
    chex.assert_equal_shape([steps.reward, next_best])
    decays = _decays(steps, lam)
    return _summed(steps.reward + (steps.discount - decays) * next_best, decays)


def _decays(steps: Transition, lam: Scalar) -> Array:
    """k = gλ, but 0 after a truncation, before an inactive step, and at the last step."""
    active = jnp.broadcast_to(steps.active, jnp.shape(steps.reward))
    has_next = jnp.concatenate([active[1:], jnp.zeros_like(active[:1])])
    return jnp.where(has_next & jnp.logical_not(steps.truncated), steps.discount * lam, 0)


def _summed(terms: Array, decays: Array) -> Array:
    def add(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        term, decay = step
        total = term + decay * later
        return total, total

    return lax.scan(add, jnp.zeros_like(terms[0]), (terms, decays), reverse=True)[1]
