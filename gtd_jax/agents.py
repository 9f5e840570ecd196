"""Control: a learner and a policy make an agent, which is run and swept like any algorithm."""

import dataclasses

from gtd_jax import policies
from gtd_jax.algorithms.gradient import tdc, tdrc
from gtd_jax.algorithms.hybrid import hybrid_gq
from gtd_jax.algorithms.td import td
from gtd_jax.control.agent import Agent
from gtd_jax.control.value_agent import ValueAgent
from gtd_jax.learner.algorithm import Algorithm, cached
from gtd_jax.learner.horde import Horde
from gtd_jax.learner.params import extended
from gtd_jax.policies import Policy

__all__ = ["Agent", "agent", "expected_sarsa", "greedy_gq", "hybrid_greedy_gq", "q_learning", "qrc"]


@cached
def agent(
    learner: Algorithm,
    behaviour: Policy = policies.epsilon_greedy,
    target: Policy | None = None,
    *,
    cut_traces: bool = False,
) -> ValueAgent:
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
    used_policies = [behaviour] if target is None else [behaviour, target]
    if not all(isinstance(policy, Policy) for policy in used_policies):
        raise ValueError(f"behaviour and target must come from gtd.policies, got {used_policies!r}")
    hyper = {name: value for policy in used_policies for name, value in policy.hyper.items()}
    if shared := set(hyper) & set(learner.params._fields):
        raise ValueError(f"{learner.name} and its policy both have the hyper-parameter {shared}")

    return ValueAgent(
        "_".join([learner.name, *(policy.name for policy in used_policies)]),
        extended(learner.params, hyper),
        learner=learner,
        behaviour=behaviour,
        target=target or behaviour,
        cut_traces=bool(cut_traces),
        network=learner.network,
        seeded=learner.seeded,
        values="action",
        differential=learner.differential,
        memory=learner.memory,
        label=f"{learner.label} control",
        family=learner.family,
        variant=learner.variant,
        doc=f"{learner.label} in control, acting by the {behaviour.name} policy.",
    )


def _with_slow_correction(control: ValueAgent) -> ValueAgent:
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
