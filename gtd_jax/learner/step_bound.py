"""Shortening a step that would overshoot its target (Elsayed et al. 2024)."""

import dataclasses

import jax.numpy as jnp

from gtd_jax.learner.algorithm import Algorithm, cached, td_error
from gtd_jax.learner.combinators import BOUNDED, parts_of, rebuilt
from gtd_jax.learner.eligibility import Eligibility
from gtd_jax.learner.params import Params, extended, non_negative
from gtd_jax.learner.sparse import Features, Sparse
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.learner.vectors import GradientOf, Vector
from gtd_jax.tracing.types import Array, Scalar


def overshoot(step_size: Scalar, kappa: Scalar, delta: Scalar, trace: Features | Vector) -> Array:
    """max(1, ακ max(|δ|, 1)‖e‖₁), by which a step is divided."""
    length = abs(trace.values if isinstance(trace, Sparse) else trace).sum()
    return jnp.maximum(step_size * kappa * jnp.maximum(abs(delta), 1) * length, 1)


@cached
def with_step_bound(algorithm: Algorithm) -> Algorithm:
    """Divides each step of a TD rule by max(1, ακ max(|δ|, 1)‖e‖₁), as Stream TD does.

    A step then does not overshoot its target, so α can be as large as 1. δ is the plain TD error,
    and e is the rule's eligibility trace. κ is the new hyper-parameter `kappa`. Its default is 2,
    and 0 turns the bound off.

    Args:
        algorithm: A rule that is made of parts and has no secondary weights, such as `gtd.td`,
            `gtd.etd` or `gtd.deep.td(network)`.

    Returns:
        The rule with bounded steps.

    Raises:
        ValueError: If the rule is opaque, or has secondary weights, an optimiser, replay or a
            bound already. The bound is derived for plain steps along δe.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.with_step_bound(gtd.td)
        <Algorithm bounded_td(alpha, lam=None, kappa=2.0): state or action values>
    """
    parts = parts_of(algorithm, "with_step_bound")
    refusal = "with_step_bound does not apply to"
    causes = {
        "it has secondary weights": parts.secondary or parts.inner,
        "its optimiser decides the length of a step": parts.optimizer,
        "it steps along the mean of a batch": "replay" in parts.stages,
        "its step size is already part of its direction": parts.trace.holds_step_size,
        "it already has `kappa`": "kappa" in algorithm.params._fields,
    }
    if cause := next((cause for cause, holds in causes.items() if holds), None):
        raise ValueError(f"{refusal} {algorithm.name}: {cause}")
    unbounded = parts.directions["theta"]
    network = parts.network

    def direction(params: Params, state: State, t: Transition, e: Eligibility) -> Features | Vector:
        step = unbounded(params, state, t, e)
        if isinstance(step, GradientOf):
            raise ValueError(f"{refusal} a rule from with_network. Use gtd.deep.td(network)")
        delta = (network.td_error if network else td_error)(state.theta, t)
        return step * (1 / overshoot(params.alpha, params.kappa, delta, e.vector))

    bounded = dataclasses.replace(
        parts,
        directions={"theta": direction},
        trace=dataclasses.replace(parts.trace, holds_step_size=True),
        other_traces="none",
        bounded=True,
    )
    return rebuilt(
        algorithm,
        bounded,
        BOUNDED,
        name=f"bounded_{algorithm.name}",
        label=f"Bounded {algorithm.label}",
        params=extended(algorithm.params, {"kappa": non_negative(2.0)}),
    )
