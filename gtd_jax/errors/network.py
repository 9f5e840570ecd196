"""Squared errors of a network. Unlike linear ones, they cannot be factored ahead."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from gtd_jax.checks.machine import fits_memory
from gtd_jax.errors.evaluator import Evaluator, Predict
from gtd_jax.errors.quadratic import RANK_TOLERANCE
from gtd_jax.learner.network import Input, Network, Values, of_action, weighted
from gtd_jax.learner.trainable import trainable, with_trainable
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.types import Array, Tree

# The estimate of the MSPBE keeps one transition's noise for each weight.
_SAMPLES_PER_WEIGHT = 20


class Gaps(NamedTuple):
    """How far some values lie from their targets.

    Attributes:
        inputs: [m, ...] inputs of the network.
        actions: [m] actions, for samples of action values. Otherwise None.
        weights: D, which is [m] for samples and [m, outputs] for a model.
        gaps: The targets less the values, in the shape of `weights`.
    """

    inputs: Input
    actions: Array | None
    weights: Array
    gaps: Array

    def squared(self, metric: str, predict: Predict, theta: Tree) -> Array:
        """Computes the square behind a metric. `theta` must be the weights that gave the gaps."""
        scaled = jnp.where(self.weights > 0, jnp.sqrt(self.weights) * self.gaps, 0).ravel()
        if metric in ("rmsve", "rmsbe"):
            return scaled @ scaled
        description = f"the gradients behind {metric}, at {len(scaled):,} values,"
        remedy = "Pass metrics='rmsve', or lower the network"
        fits_memory(6 * len(scaled) * bytes_of(theta), description, remedy)
        features = self._features(predict, theta)
        if metric == "neu":
            return jnp.sum((scaled @ features) ** 2)
        return _projected(features, scaled, sampled=self.weights.ndim == 1)

    def _features(self, predict: Predict, theta: Tree) -> Array:
        """Computes √D Φ, where the rows of Φ are the gradients of the values."""

        def gradient_at(network_input: Input, action: Array | None) -> Array:
            def value(flat: Array) -> Array:
                values = predict(unravel(flat), network_input)
                return values if action is None else of_action(values, action)

            return jax.jacrev(value)(flat_theta)

        flat_theta, unravel = ravel_pytree(theta)
        gradients = jax.vmap(gradient_at)(self.inputs, self.actions).reshape(-1, len(flat_theta))
        return jnp.sqrt(self.weights).reshape(-1, 1) * gradients


def over_weights(predict: Predict, tree: Tree, network: Network | None) -> tuple[Predict, Tree]:
    """`predict` as a function of the trainable part of `tree`, and that part, for an evaluator."""
    return lambda weights, x: predict(with_trainable(tree, weights), x), trainable(tree, network)


class HeldOut(NamedTuple):
    """m transitions that no run learns from, and the target's returns from where they start."""

    transitions: Transition
    returns: Array | None


@dataclasses.dataclass(frozen=True)
class SampleEvaluator(Evaluator):
    """Estimates a network's errors from held-out transitions.

    Attributes:
        held_out: The samples, or None if the problem has no errors.
        mean_at_starts: Takes a value function and the problem's state, and returns the mean value
            at an episode's start.
    """

    held_out: HeldOut | None
    mean_at_starts: Callable[[Values, Tree], Array]

    def squared_error(self, name: str, predict: Predict, theta: Tree) -> Array:
        assert self.held_out is not None  # else the problem has said why it has no such error
        samples = len(jax.tree.leaves(self.held_out.transitions.phi)[0])
        size = sum(leaf.size for leaf in jax.tree.leaves(theta))
        if name == "rmspbe" and size > samples / _SAMPLES_PER_WEIGHT:
            raise ValueError(
                f"the rmspbe of a network with {size:,} weights cannot be estimated from "
                f"{samples:,} transitions, since its gradients would fit their noise. Use rmsve or "
                f"value, or make an environment with samples={_SAMPLES_PER_WEIGHT * size} or more"
            )
        values = functools.partial(predict, theta)
        transitions = self.held_out.transitions

        def gap(t: Transition, sampled_return: Array | None) -> Array:
            value = of_action(values(t.phi), t.action)
            if name == "rmsve":
                return sampled_return - value
            # The gap is ρδ. Only a projection averages away its sampling noise.
            next_value = t.discount * weighted(values(t.next_phi), t.next_policy)
            return t.rho * (t.reward + next_value - value)

        gaps = jax.vmap(gap)(transitions, self.held_out.returns)
        weights = jnp.full(len(gaps), 1 / len(gaps))
        return Gaps(transitions.phi, transitions.action, weights, gaps).squared(
            name, predict, theta
        )

    def start_value(self, predict: Predict, theta: Tree, problem_state: Tree) -> Array:
        return self.mean_at_starts(functools.partial(predict, theta), problem_state)

    def is_costly(self, name: str, theta: Tree) -> bool:
        return True


def _projected(features: Array, gaps: Array, sampled: bool) -> Array:
    """The squared length of the part of `gaps` that the columns of `features` can express."""
    lengths = jnp.linalg.norm(lax.stop_gradient(features), axis=0)
    unit_features = features / jnp.where(lengths > 0, lengths, 1)
    epsilon = jnp.finfo(gaps.dtype).eps
    if not sampled:
        basis, singular_values, right = jnp.linalg.svd(
            lax.stop_gradient(unit_features), full_matrices=False
        )
        kept = singular_values > max(RANK_TOLERANCE, 50 * float(epsilon)) * singular_values[0]
        coordinates = jnp.where(kept, lax.stop_gradient(gaps) @ basis, 0)
        # The result is written as the maximum of (2 gaps − fit)·fit over all fits, so that its
        # derivative does not need the derivative of the SVD.
        fit = basis @ coordinates
        change = unit_features - lax.stop_gradient(unit_features)
        fit += change @ (coordinates / jnp.where(kept, singular_values, 1) @ right)
        return jnp.maximum(fit @ (2 * gaps - fit), 0)
    # With thousands of samples, a ridge at the level of rounding is far quicker than an SVD.
    identity = jnp.eye(size := unit_features.shape[1], dtype=unit_features.dtype)
    cholesky = jnp.linalg.cholesky(unit_features.T @ unit_features + 8 * epsilon * size * identity)
    solved = jax.scipy.linalg.solve_triangular(cholesky, gaps @ unit_features, lower=True)
    return solved @ solved
