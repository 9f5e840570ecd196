"""Semi-gradient TD: one direction, with five kinds of trace. Sarsa samples its bootstrap."""

import functools

from gtd_jax.algorithms import traces
from gtd_jax.learner.algorithm import td_error
from gtd_jax.learner.building import from_parts
from gtd_jax.learner.eligibility import Eligibility
from gtd_jax.learner.params import Params
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array


def _td(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """δe (Sutton 1988)"""
    return td_error(state.theta, t) * e.vector


def _sarsa(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """(r + γ θ·φ(s′, a′) − θ·φ)φ, which evaluates the behaviour policy"""
    return td_error(state.theta, t.replace(next_phi=t.need("next_phi_sampled"))) * t.phi


_td_with = functools.partial(from_parts, theta=_td, other_traces="any")

td = _td_with(
    "td",
    trace=traces.standard,
    label="TD",
    family="td",
    doc="Semi-gradient TD(λ). Fast, and may diverge off-policy.",
)
expected_sarsa = td.alias(
    "expected_sarsa", "Expected Sarsa", doc="TD, under its name for action values."
)
sarsa = from_parts(
    "sarsa",
    theta=_sarsa,
    values="action",
    label="Sarsa",
    family="td",
    variant=2,
    doc="TD that bootstraps from the next action taken.",
)
etd = _td_with(
    "etd",
    trace=traces.emphatic,
    label="ETD",
    family="emphatic",
    doc="TD with emphasis, which makes it stable off-policy.",
)
tree_backup = _td_with(
    "tree_backup",
    trace=traces.tree_backup,
    label="Tree backup",
    family="cut",
    doc="TD whose trace is cut by the target's probability.",
)
vtrace = _td_with(
    "vtrace",
    trace=traces.vtrace,
    label="V-trace",
    family="cut",
    variant=2,
    doc="TD with clipped importance ratios.",
)
abtd = _td_with(
    "abtd",
    trace=traces.action_dependent,
    label="ABTD",
    family="cut",
    variant=4,
    doc="TD whose λ depends on the action.",
)
