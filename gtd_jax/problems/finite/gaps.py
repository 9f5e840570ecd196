"""A network's values against the model of a finite problem."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from gtd_jax.errors.network import Gaps
from gtd_jax.learner.network import Values
from gtd_jax.tracing.types import Array

if TYPE_CHECKING:
    from gtd_jax.problems.finite.mdp import FiniteProblem


def _mixed(probabilities: Array, values: Array) -> Array:
    """A mean over the last axis, to which what cannot happen adds nothing, even if infinite."""
    return jnp.where(probabilities > 0, probabilities * values, 0).sum(axis=-1)


def _of_states(problem: "FiniteProblem", values: Array) -> Array:
    """[S], from [S, outputs]."""
    return values[:, 0] if problem.values == "state" else _mixed(problem.target.probability, values)


def _backed_up(problem: "FiniteProblem", state_values: Array) -> Array:
    """r + γPv, [S, outputs]."""
    outcomes = problem.outcomes
    ahead = jnp.where(outcomes.discount > 0, jnp.asarray(state_values)[outcomes.successor], 0)
    by_action = _mixed(outcomes.probability, outcomes.reward + outcomes.discount * ahead)
    if problem.values == "action":
        return by_action
    return _mixed(problem.target.probability, by_action)[:, None]


def gaps(problem: "FiniteProblem", values: Values, bootstrapped: bool) -> Gaps:
    """From the true values, or from one step of the target policy, at every state."""
    inputs = jax.vmap(problem.as_input)(problem.features)
    estimates, weights, true = jax.vmap(values)(inputs), problem.visitation, problem.exact_values
    if weights.ndim == 1:
        per_action = problem.behaviour.probability if problem.values == "action" else 1
        weights = weights[:, None] * per_action
    if bootstrapped:
        true = _backed_up(problem, _of_states(problem, estimates))
    elif true.ndim == 1:
        true = _backed_up(problem, true) if problem.values == "action" else true[:, None]
    return Gaps(inputs, None, jnp.asarray(weights), true - estimates)


def start_value(problem: "FiniteProblem", values: Values) -> Array:
    estimates = jax.vmap(lambda phi: values(problem.as_input(phi)))(problem.features)
    return _mixed(problem.start, _of_states(problem, estimates))
