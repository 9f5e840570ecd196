"""True online TDC(λ) (van Hasselt, Mahmood and Sutton 2014).

The paper's traces e and e_w carry their step sizes; here they are kept divided by them.
"""

from typing import NamedTuple

import jax.numpy as jnp

from gtd_jax.algorithms import traces
from gtd_jax.algorithms.gradient import gradient_correction
from gtd_jax.algorithms.traces import Eligibility, Trace
from gtd_jax.learner.algorithm import td_error
from gtd_jax.learner.building import from_parts
from gtd_jax.learner.params import Params
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array, Scalar, Weights


class DutchMemory(NamedTuple):
    e: Array
    e_gradient: Array
    e_w: Array
    theta: Weights
    discount: Scalar
    rho: Scalar


class DutchTraces(NamedTuple):
    e: Array
    e_w: Array
    value_change: Scalar  # (θ − θ₋)·φ


def _init(params: Params, theta: Weights) -> DutchMemory | None:
    if params.lam is None:
        return None
    vector = jnp.zeros_like(theta)
    scalar = jnp.zeros((), theta.dtype)
    return DutchMemory(vector, vector, vector, theta, scalar, scalar)


def _step(params: Params, state: State, t: Transition) -> tuple[Eligibility, DutchMemory | None]:
    """With k = γ₋λ:

    e = ρ(ke + (1 − αρk e·φ)φ)
    e_g = ρ(k e_g + φ)
    e_w = ρ₋k e_w + (1 − αηρ₋k e_w·φ)φ
    """
    if params.lam is None:
        return Eligibility(t.rho * t.phi, extra=DutchTraces(t.rho * t.phi, t.phi, 0.0)), None
    old = state.trace
    k = old.discount * params.lam
    e = t.rho * (k * old.e + (1 - params.alpha * t.rho * k * (old.e @ t.phi)) * t.phi)
    e_gradient = t.rho * (k * old.e_gradient + t.phi)
    kept = old.rho * k * old.e_w
    e_w = kept + (1 - params.alpha * params.eta * (kept @ t.phi)) * t.phi
    extra = DutchTraces(e, e_w, (state.theta - old.theta) @ t.phi)
    discount = traces.unless_truncated(t.discount, t)
    return (
        Eligibility(e_gradient, traces.unless_truncated(params.lam, t), extra),
        DutchMemory(e, e_gradient, e_w, state.theta, discount, t.rho),
    )


def _theta(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """δe + (e − ρφ)((θ − θ₋)·φ) − (1 − λ)(e_g·w)γφ′"""
    dutch = e.extra
    online = dutch.value_change * (dutch.e - t.rho * t.phi)
    return td_error(state.theta, t) * dutch.e + online - gradient_correction(state, t, e)


def _w(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """ρδe_w − (φ·w)φ"""
    return t.rho * td_error(state.theta, t) * e.extra.e_w - (t.phi @ state.w) * t.phi


true_online_tdc = from_parts(
    "true_online_tdc",
    theta=_theta,
    w=_w,
    trace=Trace("dutch", _init, _step, traces.LAM, "state", holds_step_size=True),
    label="True online TDC",
    family="tdc",
    variant=2,
    doc="TDC(λ) with Dutch traces.",
)
