"""Recursive least-squares TD(λ) (Bradtke and Barto 1996; Boyan 2002)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gtd_jax.algorithms import traces
from gtd_jax.learner.algorithm import Algorithm, td_error
from gtd_jax.learner.params import hyperparameters
from gtd_jax.learner.parts import as_weights, with_dtypes_of
from gtd_jax.learner.sparse import densify
from gtd_jax.learner.transition import Transition


class LeastSquaresState(NamedTuple):
    theta: Any
    inverse: Any  # [n, n], of ridge·I + Σ e(φ − γφ′)ᵀ
    trace: Any


def _init(params: Any, initial_weights: Any) -> LeastSquaresState:
    theta = as_weights(initial_weights)
    inverse = (jnp.eye(len(theta)) / params.ridge).astype(theta.dtype)
    return LeastSquaresState(theta, inverse, traces.standard.init(params, theta))


def _update(params: Any, state: LeastSquaresState, t: Transition) -> LeastSquaresState:
    """Keep θ the solution of (ridge·I + Σ e(φ − γφ′)ᵀ)θ = ridge·θ₀ + Σ re, by Sherman–Morrison."""
    t = densify(t)
    with jax.default_matmul_precision("highest"):
        e, memory = traces.advance(traces.standard, params, state, t)
        row = (t.phi - t.discount * t.next_phi) @ state.inverse
        gain = state.inverse @ e.vector / (1 + row @ e.vector)
        theta = state.theta + td_error(state.theta, t) * gain
    new = LeastSquaresState(theta, state.inverse - jnp.outer(gain, row), memory)
    return with_dtypes_of(state, new)


lstd = Algorithm(
    "lstd", hyperparameters(ridge=1.0, lam=None), _init, _update, label="LSTD", family="lstd"
)
