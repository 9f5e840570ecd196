"""Bellman residual minimisation (Baird 1995)."""

from gtd_jax.learner.algorithm import td_error
from gtd_jax.learner.building import from_parts
from gtd_jax.learner.eligibility import Eligibility
from gtd_jax.learner.params import Params
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array


def _single(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """ρδ(φ − γφ′), which descends the mean squared TD error"""
    return t.rho * td_error(state.theta, t) * (t.phi - t.discount * t.next_phi)


def _double(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """ρδ(φ − γ₂φ′₂) with an independent second successor, which descends the MSBE"""
    second = t.discount_sampled * t.need("next_phi_sampled")
    return t.rho * td_error(state.theta, t) * (t.phi - second)


brm = from_parts(
    "brm", theta=_single, label="BRM", family="residual", doc="Descends the mean squared TD error."
)
brm_double = from_parts(
    "brm_double",
    theta=_double,
    values="state",
    label="BRM double",
    family="residual",
    variant=2,
    doc="Descends the MSBE, with a second sample of the next state.",
)
