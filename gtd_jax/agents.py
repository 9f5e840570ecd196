"""Control: a learner and a policy make an agent, which is run and swept like any algorithm."""

import dataclasses

from gtd_jax import policies
from gtd_jax.algorithms.gradient import tdc, tdrc
from gtd_jax.algorithms.hybrid import hybrid_gq
from gtd_jax.algorithms.td import td
from gtd_jax.control.actor_critic import ActorCritic, actor_critic
from gtd_jax.control.agent import Agent
from gtd_jax.control.value_agent import ValueAgent
from gtd_jax.learner.algorithm import Algorithm, cached, declare_built_in, refuse_prediction_only
from gtd_jax.learner.horde import Horde
from gtd_jax.learner.network import Network
from gtd_jax.learner.params import extended
from gtd_jax.policies import Policy

__all__ = [
    "Agent",
    "ac_lambda",
    "ace",
    "agent",
    "expected_sarsa",
    "greedy_gq",
    "hybrid_greedy_gq",
    "off_pac",
    "q_learning",
    "qrc",
]


@cached
def agent(
    learner: Algorithm,
    behaviour: Policy = policies.epsilon_greedy,
    target: Policy | None = None,
    *,
    cut_traces: bool = False,
) -> ValueAgent:
    """Makes an agent that acts by a policy over the action values of a learner.

    Pass the agent to `gtd.run` or `gtd.sweep`, or call its functions from a loop of your own. They
    are pure and unbatched, and their `params` come from `agent.params(...)`.

    - `start(params, key, observation, actions, *, weights=None, masks=False) -> state`. `actions`
      is their number, and `weights` are the initial weights. `masks` promises that every transition
      has masks. For a linear learner, an observation has a row of features for each action, [A, n].
    - `act(params, state, key, observation, *, available=None, greedy=False) -> (action, state)`.
      Give it a new key each time. `available` is a boolean mask [A] of the actions that may be
      taken. With `greedy`, it takes an action of the highest value.
    - `update(params, state, transition) -> state`. The transition has the observation in `phi`, the
      `action`, the `reward`, a `discount` that is 0 on termination, and in `next_phi` the next
      observation from before any reset. Set `truncated` at a time limit, and `available` and
      `next_available` where there are masks. A transition with `active=False` changes nothing.
    - `predict(state, observation) -> values`, of shape [A].

    Args:
        learner: Any algorithm that can learn action values.
        behaviour: The policy that acts, from `gtd.policies`.
        target: The policy whose values are learned. The default is the behaviour.
        cut_traces: Whether to cut a trace at an action that the target never takes, and else keep
            it whole (Watkins 1989). By default it is weighted by the ratio of target to behaviour.

    Returns:
        A `gtd.Agent` whose state is a `gtd.AgentState`. It has the hyper-parameters of the learner
        and of both policies.

    Raises:
        ValueError: If `learner` is no algorithm, is an agent or a horde, learns only state values,
            or is for prediction only. Also if a policy is no `Policy`, or shares the name of a
            hyper-parameter with the learner.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> agent = gtd.agent(gtd.td, gtd.policies.softmax, target=gtd.policies.greedy)
        >>> agent
        <Agent td_softmax_greedy(alpha, lam=None, temperature=1.0): action values>
        >>> params, x = agent.params(alpha=0.5), jax.numpy.eye(2)
        >>> state = agent.start(params, jax.random.key(0), x, actions=2)
        >>> action, state = agent.act(params, state, jax.random.key(1), x)
        >>> t = gtd.Transition(phi=x, action=action, reward=1.0, discount=0.0, next_phi=x)
        >>> state = jax.jit(agent.update)(params, state, t)
        >>> float(agent.predict(state, x)[action])
        0.5
    """
    if not isinstance(learner, Algorithm) or isinstance(learner, Agent | Horde):
        raise ValueError(
            f"learner must be an algorithm that learns one prediction, got {learner!r}"
        )
    refuse_prediction_only(learner)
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
    """Lowers the default η to 0.01.

    At η = 1 and γ = 1, the correction cancels the update of an action that stays in place.
    """
    return control.with_defaults(eta=0.01)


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
declare_built_in([q_learning, expected_sarsa, greedy_gq, qrc, hybrid_greedy_gq])


def _preset(agent: ActorCritic, name: str, label: str, **defaults: float | None) -> ActorCritic:
    preset = agent.with_defaults(**defaults)
    return preset.alias(f"{name}_{agent.critic.name}", f"{label} ({agent.critic.label})")


@cached
def ac_lambda(network: Network, critic: Algorithm = td) -> ActorCritic:
    """Makes AC(λ), the on-policy actor-critic with eligibility traces.

    The actor's trace has the critic's `lam`, unless you set `actor_lam`. Without either, this is
    the one-step actor-critic.

    Args:
        network: The actor's.
        critic: Any learner of state values.

    Returns:
        An agent as from `gtd.actor_critic`, which needs `alpha` and `actor_alpha`.

    Raises:
        ValueError: If `gtd.actor_critic` refuses the critic or the network.

    Examples:
        >>> import gtd_jax as gtd
        >>> agent = gtd.agents.ac_lambda(gtd.networks.linear())
        >>> agent.label, agent.off_policy
        ('AC(λ) (TD)', False)
    """
    return _preset(actor_critic(critic, network), "ac_lambda", "AC(λ)", actor_lam=None)


@cached
def off_pac(network: Network, critic: Algorithm = tdc) -> ActorCritic:
    """Makes Off-PAC, an actor-critic that learns from another policy (Degris et al. 2012).

    It weights states by how often the behaviour visits them, which can lead it to a worse policy
    than ACE finds. The actor's trace has the critic's `lam`, unless you set `actor_lam`.

    Args:
        network: The actor's.
        critic: Any learner of state values.

    Returns:
        An agent as from `gtd.actor_critic`, which needs `alpha` and `actor_alpha`.

    Raises:
        ValueError: If `gtd.actor_critic` refuses the critic or the network.

    Examples:
        >>> import gtd_jax as gtd
        >>> agent = gtd.agents.off_pac(gtd.networks.linear())
        >>> agent.label, agent.off_policy
        ('Off-PAC (TDC)', True)
    """
    return _preset(
        actor_critic(critic, network, off_policy=True), "off_pac", "Off-PAC", actor_lam=None
    )


@cached
def ace(network: Network, critic: Algorithm = tdrc) -> ActorCritic:
    """Makes ACE, an off-policy actor-critic with emphatic weightings (Imani et al. 2018).

    With its `emphasis` of 1 and an exact critic, its mean step follows the gradient of the metric
    "objective". A lower emphasis trades that for less variance.

    Args:
        network: The actor's.
        critic: Any learner of state values.

    Returns:
        An agent as from `gtd.actor_critic`, which needs `alpha` and `actor_alpha`.

    Raises:
        ValueError: If `gtd.actor_critic` refuses the critic or the network.

    Examples:
        >>> import gtd_jax as gtd
        >>> agent = gtd.agents.ace(gtd.networks.linear())
        >>> agent.params(alpha=0.1, actor_alpha=0.1).emphasis
        1.0
    """
    return _preset(actor_critic(critic, network, off_policy=True), "ace", "ACE", emphasis=1.0)
