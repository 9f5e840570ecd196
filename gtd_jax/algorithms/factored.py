"""GQ with its secondary weights split into factors (Hackman 2012, chapter 5)."""

import functools
from collections.abc import Callable

from gtd_jax.learner.algorithm import td_error
from gtd_jax.learner.building import from_parts
from gtd_jax.learner.eligibility import Eligibility
from gtd_jax.learner.params import Params, non_negative
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array, Weights


def _theta(
    correction: Callable[[State], Weights],
    params: Params,
    state: State,
    t: Transition,
    e: Eligibility,
) -> Array:
    """δφ − γφ′(φ·h), where h = `correction` stands for GQ's secondary weights"""
    # h is linear in the weights, so it can be formed from their predictions at φ alone.
    predictions = State(*(weights if weights is None else t.phi @ weights for weights in state[:3]))
    return td_error(state.theta, t) * t.phi - correction(predictions) * t.discount * t.next_phi


def _target_less_value(state: State) -> Weights:
    return state.w - state.theta


def _factors_less_value(state: State) -> Weights:
    return state.w + state.v - state.theta


def _regress_target(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """(r + γθ·φ′ − φ·w)φ"""
    return (t.reward + t.discount * (t.next_phi @ state.theta) - t.phi @ state.w) * t.phi


def _regress_reward(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """(r − φ·w)φ"""
    return (t.reward - t.phi @ state.w) * t.phi


def _regress_next_value(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """(γθ·φ′ − φ·v)φ"""
    return (t.discount * (t.next_phi @ state.theta) - t.phi @ state.v) * t.phi


_factored = functools.partial(from_parts, values="action", family="factored")

factored_gq = _factored(
    "factored_gq",
    theta=functools.partial(_theta, _target_less_value),
    correction=_target_less_value,
    w=_regress_target,
    label="Factored GQ",
    doc="GQ whose secondary weights learn the TD target, and not the TD error.",
)
double_factored_gq = _factored(
    "double_factored_gq",
    theta=functools.partial(_theta, _factors_less_value),
    correction=_factors_less_value,
    w=_regress_reward,
    v=_regress_next_value,
    hyper={"reward_ratio": non_negative(0.5)},
    step_factors={"w": "reward_ratio"},
    label="Double-Factored GQ",
    variant=2,
    doc="Factored GQ with the reward and the next value learned apart.",
)
