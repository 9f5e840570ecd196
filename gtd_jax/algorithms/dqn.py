"""TD toward a target network (Mnih et al. 2015)."""

import dataclasses

from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.building import from_parts
from gtd_jax.learner.combinators import parts_of, rebuilt
from gtd_jax.learner.eligibility import Eligibility, no_trace
from gtd_jax.learner.network import Network, check_is_network
from gtd_jax.learner.params import Hyper, Params
from gtd_jax.learner.replay import target_network
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.learner.vectors import GradientOf


def target_td(network: Network) -> Algorithm:
    """Builds the learner inside DQN. Its target network is copied every `target_period` steps."""

    def theta(params: Params, state: State, t: Transition, e: Eligibility) -> GradientOf:
        """ρδx, with v(s′) from the target network"""
        delta = t.reward + network.ahead(state.target.theta, t) - network.value(state.theta, t)
        return GradientOf(lambda weights: t.rho * delta * network.value(weights, t))

    check_is_network(network)
    hyper = {"target_period": Hyper(10.0, at_least=1)}
    plain = from_parts(
        "dqn", theta=theta, trace=no_trace, hyper=hyper, network=network, family="dqn"
    )
    parts = dataclasses.replace(parts_of(plain, "dqn"), stages={"target": target_network})
    return rebuilt(plain, parts, 0, label="DQN")
