"""Kinds of eligibility trace.

A subscript ₋ marks the previous step's value. g₋ is the previous discount, or 0 at the start and
after a truncation. Without `lam` a trace remembers nothing and costs nothing.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.learner.transition import Transition


class Eligibility(NamedTuple):
    """What a trace hands to the directions.

    Attributes:
        vector: [n]. The trace e, with this step's importance ratio in it.
        next_lam: The λ with which e will be carried to the next step.
        extra: Further traces, for rules that keep several.
    """

    vector: Any
    next_lam: Any = 0.0
    extra: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """A kind of trace.

    Attributes:
        name: Its name.
        init: `(params, theta) -> memory`.
        step: `(params, state, transition) -> (Eligibility, memory)`; `state.trace` is the memory.
        hyper: Its hyper-parameters, with their defaults.
        values: The values it is right for: "state", "action" or "both".
        only_decays: It is the standard trace with some λ per step, so gradient corrections hold.
        reads_interest: It uses `Transition.interest`.
        holds_step_size: The step size is part of the trace, so the rule has no pure direction.
    """

    name: str
    init: Callable[..., Any]
    step: Callable[..., tuple[Eligibility, Any]]
    hyper: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    values: str = "both"
    only_decays: bool = False
    reads_interest: bool = False
    holds_step_size: bool = False

    def __repr__(self) -> str:
        return f"<Trace {self.name}({', '.join(self.hyper)})>"


class Memory(NamedTuple):
    """Last step's trace, and the factor that carries it into this one."""

    vector: Any
    decay: Any


def advance(trace: Trace, params: Any, state: Any, t: Transition) -> tuple[Eligibility, Any]:
    """Step a trace, refusing an interest that it would ignore."""
    known = not isinstance(t.interest, jax.core.Tracer)
    if known and not trace.reads_interest and np.any(np.asarray(t.interest) != 1):
        raise ValueError(f"interest={t.interest} would be ignored: only emphatic traces use it")
    return trace.step(params, state, t)


def empty_memory(lam: Any, theta: Any) -> Memory | None:
    """The memory before the first step; None if there is no λ."""
    return None if lam is None else Memory(jnp.zeros_like(theta), jnp.zeros((), theta.dtype))


def unless_truncated(value: Any, t: Transition) -> Any:
    """A time limit cuts every trace."""
    return jnp.where(t.truncated, 0.0, value)


def _init(params: Any, theta: Any) -> Memory | None:
    return empty_memory(params.lam, theta)


def _one_step(params: Any, state: Any, t: Transition) -> tuple[Eligibility, None]:
    """e = ρφ"""
    return Eligibility(t.rho * t.phi), None


def _standard(params: Any, state: Any, t: Transition) -> tuple[Eligibility, Memory | None]:
    """e = ρ(φ + g₋ λ ρ̃ e)"""
    if params.lam is None:
        return _one_step(params, state, t)
    e = t.rho * (t.phi + state.trace.decay * t.trace_rho * params.lam * state.trace.vector)
    memory = Memory(e, unless_truncated(t.discount, t))
    return Eligibility(e, unless_truncated(params.lam, t)), memory


def _cut(memory: Memory, t: Transition, keep: Any, weight: Any) -> tuple[Eligibility, Memory]:
    """z = g₋ keep₋ z + φ and e = weight · z: the standard trace with λ = keep / ρ."""
    z = t.phi + memory.decay * memory.vector
    keep = unless_truncated(keep, t)
    next_lam = keep / jnp.where(t.rho > 0, t.rho, 1.0)
    return Eligibility(weight * z, next_lam), Memory(z, t.discount * keep)


def _tree_backup(params: Any, state: Any, t: Transition) -> tuple[Eligibility, Memory | None]:
    """z = g₋ λ π₋ z + φ and e = ρz"""
    if params.lam is None:
        return _one_step(params, state, t)
    return _cut(state.trace, t, params.lam * t.need("target_prob"), t.rho)


def _vtrace(params: Any, state: Any, t: Transition) -> tuple[Eligibility, Memory | None]:
    """z = g₋ λ min(ρ₋, trace_clip) z + φ and e = min(ρ, rho_clip) z"""
    weight = jnp.minimum(t.rho, params.rho_clip)
    if params.lam is None:
        return Eligibility(weight * t.phi), None
    return _cut(state.trace, t, params.lam * jnp.minimum(t.rho, params.trace_clip), weight)


def _action_dependent(params: Any, state: Any, t: Transition) -> tuple[Eligibility, Memory | None]:
    """z = g₋ ν₋ π₋ z + φ and e = ρz, with ν = min(ξ, 1 / max(π, μ))"""
    if params.zeta is None:
        return _one_step(params, state, t)
    beyond_half = jnp.maximum(0, 2 * params.zeta - 1)
    xi = 2 * params.zeta * params.xi_zero + beyond_half * (params.xi_max - 2 * params.xi_zero)
    nu = jnp.minimum(xi, 1 / jnp.maximum(t.need("target_prob"), t.need("behaviour_prob")))
    return _cut(state.trace, t, nu * t.target_prob, t.rho)


class EmphaticMemory(NamedTuple):
    followon: Any  # c ρ₋ F₋
    memory: Memory | None


def _emphatic_init(params: Any, theta: Any) -> EmphaticMemory:
    return EmphaticMemory(jnp.zeros((), theta.dtype), _init(params, theta))


def _emphatic(params: Any, state: Any, t: Transition) -> tuple[Eligibility, EmphaticMemory]:
    """F = i + c ρ₋ F, M = λi + (1 − λ)F and e = ρ(g₋ λ e + Mφ), with c = g₋ or followon_decay"""
    followon, memory = t.interest + state.trace.followon, state.trace.memory
    discount = decay = unless_truncated(t.discount, t)
    if params.followon_decay is not None:
        decay = jnp.where(discount > 0, params.followon_decay, 0.0)
    if params.lam is None:
        e = t.rho * followon * t.phi
    else:
        emphasis = params.lam * t.interest + (1 - params.lam) * followon
        e = t.rho * (emphasis * t.phi + memory.decay * params.lam * memory.vector)
        memory = Memory(e, discount)
    return Eligibility(e), EmphaticMemory(decay * t.rho * followon, memory)


one_step = Trace("one_step", lambda params, theta: None, _one_step, only_decays=True)
standard = Trace("standard", _init, _standard, {"lam": None}, only_decays=True)
tree_backup = Trace("tree_backup", _init, _tree_backup, {"lam": None}, "state", only_decays=True)
vtrace = Trace("vtrace", _init, _vtrace, {"lam": None, "rho_clip": 1.0, "trace_clip": 1.0}, "state")
action_dependent = Trace(
    "action_dependent",
    lambda params, theta: empty_memory(params.zeta, theta),
    _action_dependent,
    {"zeta": None, "xi_zero": 1.0, "xi_max": 2.0},
    "state",
    only_decays=True,
)
emphatic = Trace(
    "emphatic",
    _emphatic_init,
    _emphatic,
    {"lam": None, "followon_decay": None},
    "state",
    reads_interest=True,
)
