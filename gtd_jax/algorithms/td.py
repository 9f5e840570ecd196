"""Semi-gradient TD: one direction, with five kinds of trace. Sarsa samples its bootstrap."""

import functools

from gtd_jax.algorithms import traces
from gtd_jax.learner.algorithm import td_error
from gtd_jax.learner.eligibility import Eligibility
from gtd_jax.learner.params import Params
from gtd_jax.learner.parts import State, from_parts
from gtd_jax.learner.sparse import Features
from gtd_jax.learner.transition import Transition


def _td(params: Params, state: State, t: Transition, e: Eligibility) -> Features:
    """δe (Sutton 1988)"""
    return td_error(state.theta, t) * e.vector


def _sarsa(params: Params, state: State, t: Transition, e: Eligibility) -> Features:
    """(r + γ θ·φ(s′, a′) − θ·φ)φ, which evaluates the behaviour policy"""
    return td_error(state.theta, t.replace(next_phi=t.need("next_phi_sampled"))) * t.phi


_td_with = functools.partial(from_parts, theta=_td, other_traces="any")

td = _td_with("td", trace=traces.standard, label="TD", family="td")
expected_sarsa = td.alias("expected_sarsa", "Expected Sarsa")
sarsa = from_parts("sarsa", theta=_sarsa, values="action", label="Sarsa", family="td", variant=2)
etd = _td_with("etd", trace=traces.emphatic, label="ETD", family="emphatic")
tree_backup = _td_with("tree_backup", trace=traces.tree_backup, label="Tree backup", family="cut")
vtrace = _td_with("vtrace", trace=traces.vtrace, label="V-trace", family="cut", variant=2)
abtd = _td_with("abtd", trace=traces.action_dependent, label="ABTD", family="cut", variant=4)
