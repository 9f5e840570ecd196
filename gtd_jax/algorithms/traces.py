"""Kinds of eligibility trace.

A subscript ₋ marks the previous step's value. γ₋ is the previous discount, or 0 at the start and
after a truncation. Without `lam` a trace remembers nothing and costs nothing.
"""

from typing import NamedTuple

import jax.numpy as jnp

from gtd_jax.learner.eligibility import NO_TRACE, Eligibility, Trace, one_step, untraced
from gtd_jax.learner.params import Hyper, Params, fraction, non_negative
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array, Scalar, Weights

__all__ = [
    "Eligibility",
    "Trace",
    "action_dependent",
    "emphatic",
    "one_step",
    "standard",
    "tree_backup",
    "vtrace",
]

LAM = {"lam": fraction(None)}
_CLIP = Hyper(1.0, at_least=0, finite=False)


class TraceMemory(NamedTuple):
    """Last step's trace, and the factor that carries it into this one."""

    vector: Array
    decay: Scalar


def empty_memory(lam: Scalar | None, theta: Weights) -> TraceMemory | None:
    """Gives the memory before the first step, or None if there is no λ."""
    return None if lam is None else TraceMemory(jnp.zeros_like(theta), jnp.zeros((), theta.dtype))


def unless_truncated(value: Scalar, t: Transition) -> Array:
    """Gives `value`, or 0 on a truncated step, since a time limit cuts every trace."""
    return jnp.where(t.truncated, 0.0, value)


def _init(params: Params, theta: Weights) -> TraceMemory | None:
    return empty_memory(params.lam, theta)


def accumulated(params: Params, memory: TraceMemory, phi: Array, t: Transition) -> Array:
    """φ + γ₋ λ ρ̃ e"""
    return phi + memory.decay * t.trace_rho * params.lam * memory.vector


def before_ratio(
    params: Params, memory: TraceMemory | None, phi: Array, t: Transition
) -> tuple[Array, TraceMemory | None]:
    """Gives z of the standard trace e = ρz, and the new memory. Without λ, z is `phi` itself."""
    if params.lam is None:
        return phi, memory
    if memory is None:
        raise ValueError(NO_TRACE)
    z = accumulated(params, memory, phi, t)
    return z, TraceMemory(t.rho * z, unless_truncated(t.discount, t))


def _standard(
    params: Params, state: State, t: Transition
) -> tuple[Eligibility, TraceMemory | None]:
    """e = ρ(φ + γ₋ λ ρ̃ e)"""
    if params.lam is None:
        return untraced(params, state, t)
    e = t.rho * accumulated(params, state.trace, t.phi, t)
    memory = TraceMemory(e, unless_truncated(t.discount, t))
    return Eligibility(e, unless_truncated(params.lam, t)), memory


def _cut(
    memory: TraceMemory, t: Transition, keep: Scalar, weight: Scalar
) -> tuple[Eligibility, TraceMemory]:
    """z = γ₋ keep₋ z + φ and e = weight · z: the standard trace with λ = keep / ρ."""
    z = t.phi + memory.decay * memory.vector
    keep = unless_truncated(keep, t)
    next_lam = keep / jnp.where(t.rho > 0, t.rho, 1.0)
    return Eligibility(weight * z, next_lam), TraceMemory(z, t.discount * keep)


def _tree_backup(
    params: Params, state: State, t: Transition
) -> tuple[Eligibility, TraceMemory | None]:
    """z = γ₋ λ π₋ z + φ and e = ρz"""
    if params.lam is None:
        return untraced(params, state, t)
    return _cut(state.trace, t, params.lam * t.need("target_prob"), t.rho)


def _vtrace(params: Params, state: State, t: Transition) -> tuple[Eligibility, TraceMemory | None]:
    """z = γ₋ λ min(ρ₋, trace_clip) z + φ and e = min(ρ, rho_clip) z"""
    weight = jnp.minimum(t.rho, params.rho_clip)
    if params.lam is None:
        return Eligibility(weight * t.phi), None
    return _cut(state.trace, t, params.lam * jnp.minimum(t.rho, params.trace_clip), weight)


def _action_dependent(
    params: Params, state: State, t: Transition
) -> tuple[Eligibility, TraceMemory | None]:
    """z = γ₋ ν₋ π₋ z + φ and e = ρz, with ν = min(ξ, 1 / max(π, μ))"""
    if params.zeta is None:
        return untraced(params, state, t)
    beyond_half = jnp.maximum(0, 2 * params.zeta - 1)
    xi = 2 * params.zeta * params.xi_zero + beyond_half * (params.xi_max - 2 * params.xi_zero)
    nu = jnp.minimum(xi, 1 / jnp.maximum(t.need("target_prob"), t.need("behaviour_prob")))
    return _cut(state.trace, t, nu * t.need("target_prob"), t.rho)


class EmphaticMemory(NamedTuple):
    followon: Scalar  # c ρ₋ F₋
    memory: TraceMemory | None


def _emphatic_init(params: Params, theta: Weights) -> EmphaticMemory:
    return EmphaticMemory(jnp.zeros((), theta.dtype), _init(params, theta))


def _emphatic(params: Params, state: State, t: Transition) -> tuple[Eligibility, EmphaticMemory]:
    """F = i + c ρ₋ F, M = λi + (1 − λ)F and e = ρ(γ₋ λ e + Mφ), with c = γ₋ or followon_decay"""
    followon = t.interest + state.trace.followon
    memory = state.trace.memory
    discount = decay = unless_truncated(t.discount, t)
    if params.followon_decay is not None:
        decay = jnp.where(discount > 0, params.followon_decay, 0.0)
    if params.lam is None:
        e = t.rho * followon * t.phi
    else:
        emphasis = params.lam * t.interest + (1 - params.lam) * followon
        e = t.rho * (emphasis * t.phi + memory.decay * params.lam * memory.vector)
        memory = TraceMemory(e, discount)
    return Eligibility(e), EmphaticMemory(decay * t.rho * followon, memory)


standard = Trace(
    "standard", _init, _standard, LAM, only_decays=True, doc="Accumulates, with importance ratios."
)
tree_backup = Trace(
    "tree_backup",
    _init,
    _tree_backup,
    LAM,
    "state",
    only_decays=True,
    doc="Decays by the target's probability, in place of the ratio.",
)
vtrace = Trace(
    "vtrace",
    _init,
    _vtrace,
    LAM | {"rho_clip": _CLIP, "trace_clip": _CLIP},
    "state",
    doc="Clips the ratio in the trace and in the update.",
)
action_dependent = Trace(
    "action_dependent",
    lambda params, theta: empty_memory(params.zeta, theta),
    _action_dependent,
    {"zeta": fraction(None), "xi_zero": non_negative(1.0), "xi_max": non_negative(2.0)},
    "state",
    only_decays=True,
    doc="Has a λ per action, set by `zeta`.",
)
emphatic = Trace(
    "emphatic",
    _emphatic_init,
    _emphatic,
    LAM | {"followon_decay": fraction(None)},
    "state",
    reads_interest=True,
    doc="Weights each state by how much is bootstrapped from it.",
)
