"""Learners of the average reward r̄ and of differential values. Here δ = r − r̄ + θ·φ′ − θ·φ.

The equations are those of the authors' code: `DifferentialTDAgent` in Naik's
average-reward-methods, and "GQ1" in Zhang's DeepRL. The latter is for action values; its ρ for
state values is derived here, by weighting each term that holds a reward or φ′.
"""

from typing import NamedTuple

import jax.numpy as jnp

from gtd_jax.learner.algorithm import Algorithm, td_error
from gtd_jax.learner.eligibility import one_step
from gtd_jax.learner.params import Params, hyperparameters, non_negative
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import as_floats, cast, dtypes_of
from gtd_jax.tracing.types import Array, Numbers, Weights


class DifferentialState(NamedTuple):
    theta: Weights
    average_reward: Array


class GradientState(NamedTuple):
    theta: Weights
    average_reward: Array
    w: Weights
    w_bias: Array


def _init(params: Params, initial_weights: Numbers) -> DifferentialState:
    theta = as_floats(initial_weights)
    return DifferentialState(theta, jnp.zeros((), theta.dtype))


def _gradient_init(params: Params, initial_weights: Numbers) -> GradientState:
    theta, zero = _init(params, initial_weights)
    return GradientState(theta, zero, jnp.zeros_like(theta), jnp.zeros_like(zero))


def _weighted_error(
    params: Params, state: DifferentialState | GradientState, t: Transition
) -> Array:
    """ρδ"""
    t.check_single(state.theta)
    one_step.advance(params, state, t)  # This call only refuses an interest.
    return t.rho * (td_error(state.theta, t) - state.average_reward)


@flags.with_plain_arithmetic
def _td(params: Params, state: DifferentialState, t: Transition) -> DifferentialState:
    """θ += αρδφ and r̄ += αηρδ"""
    t = t.with_float_features()
    step = params.alpha * _weighted_error(params, state, t)
    new = DifferentialState(state.theta + step * t.phi, state.average_reward + params.eta * step)
    return cast(new, dtypes_of(state))


@flags.with_plain_arithmetic
def _gq(params: Params, state: GradientState, t: Transition) -> GradientState:
    """With h = φ·w + b: θ += αρh(φ − φ′), r̄ += αρh, w += αη(ρδ − h)φ and b += αη(ρδ − h)"""
    t = t.with_float_features()
    error = _weighted_error(params, state, t)
    h = t.phi @ state.w + state.w_bias
    step = params.alpha * t.rho * h
    secondary = params.alpha * params.eta * (error - h)
    new = GradientState(
        state.theta + step * (t.phi - t.discount * t.next_phi),
        state.average_reward + step,
        state.w + secondary * t.phi,
        state.w_bias + secondary,
    )
    return cast(new, dtypes_of(state))


_PARAMS = hyperparameters(alpha=non_negative(), eta=non_negative(1.0))
differential_td = Algorithm(
    "differential_td",
    _PARAMS,
    _init,
    _td,
    label="Differential TD",
    family="td",
    variant=4,
    differential=True,
    doc="TD for the average reward (Wan, Naik and Sutton 2021). It may diverge off-policy.",
)
differential_gq = Algorithm(
    "differential_gq",
    _PARAMS,
    _gradient_init,
    _gq,
    label="Differential GQ",
    family="gtd2",
    variant=6,
    differential=True,
    doc="Diff-GQ1 of Zhang, Wan, Sutton and Whiteson 2021, without their ridge. Stable at any η.",
)
