"""Hybrids: TD on-policy, with a gradient correction for the difference between the policies.

From Hackman 2012, chapter 6, and for state values White and White 2016. Below, φ′ is the next
feature vector under the target policy, and φ′_μ the same under the behaviour.
"""

import dataclasses
import functools

import jax.numpy as jnp

from gtd_jax.algorithms import traces
from gtd_jax.algorithms.gradient import gtd_direction, tdc
from gtd_jax.algorithms.traces import Eligibility, Trace, TraceMemory
from gtd_jax.learner.algorithm import td_error
from gtd_jax.learner.building import from_parts
from gtd_jax.learner.combinators import parts_of
from gtd_jax.learner.params import Params
from gtd_jax.learner.parts import Parts
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array, Tree, Weights


def _next(t: Transition) -> Array:
    """γφ′"""
    return t.discount * t.next_phi


def _next_mu(t: Transition) -> Array:
    """γφ′_μ"""
    return t.discount * t.need("next_phi_behaviour")


def _ab_theta(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """δφ − γφ′(φ·w) + φ(γφ′_μ·w)"""
    return (td_error(state.theta, t) + _next_mu(t) @ state.w) * t.phi - (t.phi @ state.w) * _next(t)


def _ab_w(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """(δ + γφ′_μ·w − φ·w)φ"""
    return (td_error(state.theta, t) + _next_mu(t) @ state.w - t.phi @ state.w) * t.phi


def _hybrid_theta(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """δφ − γ(φ′ − φ′_μ)(φ·w)"""
    return td_error(state.theta, t) * t.phi - (t.phi @ state.w) * (_next(t) - _next_mu(t))


def _hybrid_w(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """(δ − φ·w)φ + (φ·w)γφ′_μ"""
    h = t.phi @ state.w
    return (td_error(state.theta, t) - h) * t.phi + h * _next_mu(t)


def _tdgq_theta(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """(r + γθ_GQ·(φ′ − φ′_μ) + γθ·φ′_μ − θ·φ)φ, with the inner GQ's new weights"""
    off_policy_part = state.inner.theta @ (_next(t) - _next_mu(t))
    return (t.reward + off_policy_part + state.theta @ (_next_mu(t) - t.phi)) * t.phi


def _two_traces_init(
    params: Params, theta: Weights
) -> tuple[TraceMemory | None, TraceMemory | None] | None:
    memory = traces.empty_memory(params.lam, theta)
    return memory and (memory, memory)


def _two_traces(params: Params, state: State, t: Transition) -> tuple[Eligibility, Tree]:
    """The standard trace e, and e_b, the same without importance ratios"""
    memories = state.trace or (None, None)
    (e, memory), (e_b, memory_b) = (
        traces.standard.step(params, state._replace(trace=old_memory), transition)
        for old_memory, transition in zip(memories, (t, t.replace(rho=None)), strict=True)
    )
    return e._replace(extra=e_b.vector), memory and (memory, memory_b)


def _htd_theta(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """δe + (φ − γφ′)((e − e_b)·w)"""
    return td_error(state.theta, t) * e.vector + ((e.vector - e.extra) @ state.w) * (
        t.phi - _next(t)
    )


def _htd_w(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """δe − (φ − γφ′)(e_b·w)"""
    return td_error(state.theta, t) * e.vector - (e.extra @ state.w) * (t.phi - _next(t))


def _faded_theta(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """ρδφ − min(1, 4|ρρ̃ − 1|) ρ(φ·w)γφ′"""
    share = jnp.minimum(1, 4 * abs(t.rho * t.trace_rho - 1))
    return td_error(state.theta, t) * e.vector - share * (e.vector @ state.w) * _next(t)


def _faded_w(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """ρ(δ − φ·w)φ / (1 + αρ‖φ‖²)"""
    error = td_error(state.theta, t) - t.phi @ state.w
    return error / (1 + params.alpha * (e.vector @ t.phi)) * e.vector


def _saddle_w(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """(ρδ − φ·w + ½γφ′·w)φ + ½(φ·w)γφ′"""
    h = t.phi @ state.w
    ahead = _next(t)
    return (t.rho * td_error(state.theta, t) - h + ahead @ state.w / 2) * t.phi + h / 2 * ahead


_hybrid = functools.partial(from_parts, values="action", family="hybrid")

hybrid_gq = _hybrid(
    "hybrid_gq",
    theta=_hybrid_theta,
    w=_hybrid_w,
    label="Hybrid-GQ",
    doc="TD on-policy, with a correction for the gap between the policies.",
)
ab = _hybrid(
    "ab",
    theta=_ab_theta,
    w=_ab_w,
    label="AB",
    variant=2,
    doc="A hybrid whose secondary weights solve with the behaviour's A in place of C.",
)
tdgq = _hybrid(
    "tdgq",
    theta=_tdgq_theta,
    inner=Parts(parts_of(tdc, "tdgq").directions),
    label="TDGQ",
    variant=4,
    doc="TD, with an inner GQ for the gap between the policies.",
)
htd = _hybrid(
    "htd",
    theta=_htd_theta,
    w=_htd_w,
    trace=Trace("hybrid", _two_traces_init, _two_traces, traces.LAM),
    values="state",
    label="HTD",
    variant=6,
    doc="The hybrid for state values: TD(λ) on-policy.",
)
faded_gq_plus = _hybrid(
    "faded_gq+",
    theta=_faded_theta,
    w=_faded_w,
    trace=dataclasses.replace(traces.one_step, holds_step_size=True),
    has_eta=False,
    recompute=True,
    values="both",
    label="Faded GQ+",
    variant=8,
    doc="GQ+ whose correction fades on steps with an importance ratio near 1.",
)
sthtd_mp = _hybrid(
    "sthtd_mp",
    theta=gtd_direction,
    w=_saddle_w,
    has_eta=False,
    look_ahead=True,
    values="state",
    label="STHTD-MP",
    variant=10,
    doc="Proximal GTD2 with the symmetric part of the behaviour's A in place of C.",
)
