"""Control: a learner and a policy make an agent, which is run and swept like any algorithm."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from gtd_jax import policies
from gtd_jax.algorithms.gradient import tdc, tdrc
from gtd_jax.algorithms.hybrid import hybrid_gq
from gtd_jax.algorithms.td import td
from gtd_jax.learner.algorithm import Algorithm, cached
from gtd_jax.learner.building import fields_of
from gtd_jax.learner.horde import Horde
from gtd_jax.learner.network import unmasked
from gtd_jax.learner.params import Params, build, extended
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.policies import Policy

__all__ = ["Agent", "agent", "expected_sarsa", "greedy_gq", "hybrid_greedy_gq", "q_learning", "qrc"]


@dataclasses.dataclass(frozen=True, repr=False)
class Agent(Algorithm):
    """An algorithm that chooses its own actions, by policies over its current action values."""

    behaviour: Policy = policies.epsilon_greedy
    target: Policy = policies.epsilon_greedy


@cached
def agent(
    learner: Algorithm,
    behaviour: Policy = policies.epsilon_greedy,
    target: Policy | None = None,
    *,
    cut_traces: bool = False,
) -> Agent:
    """Close the loop around a learner of action values.

    Args:
        learner: Any algorithm that can learn action values.
        behaviour: The policy that acts. Its hyper-parameters join the learner's.
        target: The policy whose values are learned. Default: the behaviour.
        cut_traces: Cut a trace at an action that the target never takes, and else keep it whole
            (Watkins 1989). Default: weight it by the ratio of target to behaviour.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.agent(gtd.td, gtd.policies.softmax, target=gtd.policies.greedy)
        <Agent td_softmax_greedy(alpha, lam=None, temperature=1.0): action values>
    """
    if not isinstance(learner, Algorithm) or isinstance(learner, Agent | Horde):
        raise ValueError(
            f"learner must be an algorithm that learns one prediction, got {learner!r}"
        )
    if learner.values == "state":
        raise ValueError(f"an agent needs action values, but {learner.name} learns state values")
    chosen = [behaviour] if target is None else [behaviour, target]
    if not all(isinstance(policy, Policy) for policy in chosen):
        raise ValueError(f"behaviour and target must come from gtd.policies, got {chosen!r}")
    hyper = {name: value for policy in chosen for name, value in policy.hyper.items()}
    if shared := set(hyper) & set(learner.params._fields):
        raise ValueError(f"{learner.name} and its policy both have the hyper-parameter {shared}")

    def own(params: Params) -> Params:
        return build(
            learner.params, {name: getattr(params, name) for name in learner.params._fields}
        )

    def cut(t: Transition) -> Transition:
        return t.replace(trace_rho=jnp.where(t.trace_rho > 0, 1.0, 0.0)) if cut_traces else t

    def retarget(params: Params, state: State, t: Transition) -> Transition:
        return _retargeted(learner, (behaviour, target or behaviour), params, state, cut(t))

    functions: dict[str, Any] = {
        "init": lambda params, weights, **seed: learner.init(own(params), weights, **seed),
        "update": lambda params, state, t: learner.update(own(params), state, cut(t)),
        "network": learner.network,
        "seeded": learner.seeded,
    }
    if learner.seeded and learner.parts and learner.update == learner.parts.update:
        functions = fields_of(dataclasses.replace(learner.parts, retarget=retarget))
    return Agent(
        name="_".join([learner.name, *(policy.name for policy in chosen)]),
        params=extended(learner.params, hyper),
        **functions,
        values="action",
        differential=learner.differential,
        memory=learner.memory,
        label=f"{learner.label} control",
        family=learner.family,
        variant=learner.variant,
        doc=f"{learner.label} in control, acting by the {behaviour.name} policy.",
        behaviour=behaviour,
        target=target or behaviour,
    )


def _retargeted(
    learner: Algorithm, chosen: tuple[Policy, Policy], params: Params, state: State, t: Transition
) -> Transition:
    """With the policies at s′ computed anew, since replay and scaling change its values."""
    theta = state.theta if state.target is None else state.target.theta
    if learner.network:
        values = learner.network.values(theta, t.next_phi)
        available = unmasked(values, t.next_available)
        values *= state.scaling.reward_unit if state.scaling else 1  # the units that it acts in
        behaviour, target = (own.among(params, values, available) for own in chosen)
        return t.replace(next_policy=target, next_behaviour=behaviour)
    rows = t.need("next_phi_actions")
    behaviour, target = (own.among(params, rows @ theta, t.next_available) for own in chosen)
    return t.replace(next_phi=target @ rows, next_phi_behaviour=behaviour @ rows)


def _with_slow_correction(control: Agent) -> Agent:
    """At η = 1 and γ = 1, the correction cancels the update of an action that stays in place."""
    return dataclasses.replace(control, params=extended(control.params, {"eta": 0.01}))


q_learning = dataclasses.replace(agent(td, target=policies.greedy), variant=4).alias(
    "q_learning", "Q-learning", "TD toward a greedy target, acting ε-greedily."
)
expected_sarsa = agent(td).alias(
    "expected_sarsa_control", "Expected Sarsa", "TD toward its own ε-greedy policy."
)
greedy_gq = _with_slow_correction(agent(tdc, target=policies.greedy)).alias(
    "greedy_gq", "Greedy-GQ", "GQ toward a greedy target, acting ε-greedily."
)
qrc = agent(tdrc, target=policies.greedy).alias(
    "qrc", "QRC", "TDRC toward a greedy target, acting ε-greedily."
)
hybrid_greedy_gq = _with_slow_correction(agent(hybrid_gq, target=policies.greedy)).alias(
    "hybrid_greedy_gq", "Hybrid-GQ", "Hybrid-GQ toward a greedy target, acting ε-greedily."
)
