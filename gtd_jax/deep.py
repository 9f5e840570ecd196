"""The published learners and agents with networks. Each is made from a network.

An agent scales its observations and rewards, and results stay raw. Those without an actor act
ε-greedily, with ε falling from `epsilon_start` to `epsilon` over `epsilon_steps`, and learn the
greedy policy's values.
"""

import dataclasses
from typing import Literal, TypedDict, Unpack

from gtd_jax import policies
from gtd_jax.agents import agent
from gtd_jax.algorithms import damped, gradient
from gtd_jax.algorithms.deep_gradient import gtd2, stream_td, td, tdc, tdrc
from gtd_jax.algorithms.dqn import target_td
from gtd_jax.algorithms.maei import maei_gtd2, maei_tdc
from gtd_jax.checks import inputs
from gtd_jax.control.actor_critic import ActorCritic, actor_critic
from gtd_jax.control.rollouts.gradient_ppo import GRADIENT_PPO_PARAMS, GradientPPO
from gtd_jax.control.rollouts.ppo import PPO, PPO_PARAMS
from gtd_jax.control.rollouts.pqn import PQN, PQN_PARAMS
from gtd_jax.control.value_agent import ValueAgent
from gtd_jax.learner.algorithm import Algorithm, cached
from gtd_jax.learner.lifting import Secondary
from gtd_jax.learner.network import Network
from gtd_jax.learner.optimizers import Optimizer, StepSizeSchedule, with_optimizer
from gtd_jax.learner.replay import with_replay
from gtd_jax.learner.scaling import with_scaling
from gtd_jax.learner.with_network import with_network

__all__ = [
    "control",
    "damped_td",
    "dqn",
    "gradient_ppo",
    "gtd2",
    "maei_gtd2",
    "maei_tdc",
    "ppo",
    "pqn",
    "q_lambda",
    "qrc",
    "replay_qrc",
    "stream_ac",
    "stream_q",
    "stream_td",
    "td",
    "tdc",
    "tdrc",
]


class _Options(TypedDict, total=False):
    optimizer: "Optimizer | None"
    scale_observations: bool
    scale_rewards: bool


@cached
def control(
    learner: Algorithm,
    *,
    optimizer: "Optimizer | None" = None,
    scale_observations: bool = True,
    scale_rewards: bool = True,
) -> ValueAgent:
    """Makes an agent that acts, scales and cuts traces as the published ones do.

    It acts by `gtd.policies.decaying_epsilon_greedy`, learns the greedy policy's values, and cuts
    its traces at any action that is not greedy.

    Args:
        learner: An algorithm that is made of parts, has a network, and can learn action values.
        optimizer: As in `gtd.with_optimizer`, such as `optax.adam`. The default is plain steps.
        scale_observations: Whether to standardise observations, as in `gtd.with_scaling`.
        scale_rewards: Whether to scale rewards, as in `gtd.with_scaling`.

    Returns:
        An agent as from `gtd.agent`. It has the learner's hyper-parameters, and `epsilon`,
        `epsilon_start` and `epsilon_steps`.

    Raises:
        ValueError: If the learner is not made of parts, has no network or scales already, or if
            `gtd.with_optimizer` or `gtd.agent` refuses it or the optimiser.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.control(gtd.with_network(gtd.gq_plus, gtd.networks.mlp([32, 32]))).label
        'GQ+ (mlp)'
    """
    wrapped = with_scaling(learner, observations=scale_observations, rewards=scale_rewards)
    if not wrapped.network:
        raise ValueError(f"{learner.name} has no network. Give it one with gtd.with_network")
    wrapped = with_optimizer(wrapped, optimizer) if optimizer else wrapped
    value_agent = agent(wrapped, policies.decaying_epsilon_greedy, policies.greedy, cut_traces=True)
    return value_agent.alias(f"{learner.name}_control", learner.label)


def _published(value_agent: ValueAgent, name: str, label: str, **defaults: float) -> ValueAgent:
    return value_agent.with_defaults(**defaults).alias(name, label)


def _with_adam(options: _Options) -> _Options:
    import optax  # slow to import

    return {"optimizer": optax.adam, **options}


@cached
def q_lambda(network: Network, **options: Unpack[_Options]) -> ValueAgent:
    """Makes an agent of Watkins's Q(λ), which learns from one transition at a time.

    Args:
        network: From `gtd.networks`, or a `gtd.Network`.
        **options: `optimizer`, `scale_observations` and `scale_rewards`, as in `control`.

    Returns:
        An agent as from `control`, in which `lam` is 0.8 by default.

    Raises:
        ValueError: If `network` is no `Network`, or `gtd.with_optimizer` refuses the optimiser.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.q_lambda(gtd.networks.mlp([32, 32])).params(alpha=3e-3).lam
        0.8
    """
    return _published(control(td(network), **options), "q_lambda", "Q(λ)", lam=0.8)


@cached
def qrc(network: Network, **options: Unpack[_Options]) -> ValueAgent:
    """Makes an agent of QRC(λ), which is `tdrc` in control (Elelimy et al. 2025).

    Args:
        network: From `gtd.networks`, or a `gtd.Network`. A second one has the secondary weights.
        **options: `optimizer`, `scale_observations` and `scale_rewards`, as in `control`.

    Returns:
        An agent as from `control`. By default `eta` is 0.1, `lam` is 0.8 and `reg` is 1.

    Raises:
        ValueError: If `network` is no `Network`, or `gtd.with_optimizer` refuses the optimiser.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.qrc(gtd.networks.mlp([32, 32])).params(alpha=3e-3)[:4]
        (0.003, 0.1, 0.8, 1.0)
    """
    return _published(control(tdrc(network), **options), "deep_qrc", "QRC(λ)", lam=0.8, eta=0.1)


@cached
def stream_q(network: Network, **options: Unpack[_Options]) -> ValueAgent:
    """Makes an agent of Q(λ) whose step is bounded, so as not to overshoot (Elsayed et al. 2024).

    Args:
        network: From `gtd.networks`, or a `gtd.Network`.
        **options: `scale_observations` and `scale_rewards`, as in `control`.

    Returns:
        An agent as from `control`. By default `alpha` is 1, `lam` is 0.8 and `kappa` is 2. A larger
        `kappa` makes the bound tighter.

    Raises:
        ValueError: If `network` is no `Network`, or an optimiser is given.

    Examples:
        >>> import gtd_jax as gtd
        >>> params = gtd.deep.stream_q(gtd.networks.mlp([32, 32])).params()
        >>> params.alpha, params.lam, params.kappa
        (1.0, 0.8, 2.0)
    """
    return _published(control(stream_td(network), **options), "stream_q", "Stream Q(λ)", lam=0.8)


@cached
def dqn(network: Network, **options: Unpack[_Options]) -> ValueAgent:
    """Makes an agent of Q-learning with replay, Adam and a target network (Mnih et al. 2015).

    Args:
        network: From `gtd.networks`, or a `gtd.Network`.
        **options: `optimizer`, `scale_observations` and `scale_rewards`, as in `control`. Here the
            default optimiser is `optax.adam`, and None gives plain steps.

    Returns:
        An agent as from `control`, with the `buffer_size` and `batch_size` of `gtd.with_replay`. It
        copies its weights to the target every `target_period` steps, which is 10 by default.

    Raises:
        ValueError: If `network` is no `Network`, or `gtd.with_optimizer` refuses the optimiser.

    Examples:
        >>> import gtd_jax as gtd
        >>> params = gtd.deep.dqn(gtd.networks.mlp([32, 32])).params(alpha=1e-3)
        >>> params.target_period, params.buffer_size, params.batch_size
        (10.0, 4000, 32)
    """
    learner = with_replay(target_td(network))
    return _published(control(learner, **_with_adam(options)), "dqn", "DQN")


@cached
def replay_qrc(
    network: Network, secondary: Secondary = "head", **options: Unpack[_Options]
) -> ValueAgent:
    """Makes an agent of QRC with replay and Adam, and no target network (Ghiassian et al. 2020).

    Args:
        network: From `gtd.networks`, or a `gtd.Network`.
        secondary: "head", "network" or "tangent", as in `gtd.with_network`.
        **options: `optimizer`, `scale_observations` and `scale_rewards`, as in `control`. Here the
            default optimiser is `optax.adam`, and None gives plain steps.

    Returns:
        An agent as from `control`, with the hyper-parameters of `gtd.tdrc` and `gtd.with_replay`.

    Raises:
        ValueError: If `network` is no `Network`, `secondary` is unknown, or `gtd.with_optimizer`
            refuses the optimiser.

    Examples:
        >>> import gtd_jax as gtd
        >>> params = gtd.deep.replay_qrc(gtd.networks.mlp([32, 32])).params(alpha=1e-3)
        >>> params.reg, params.batch_size
        (1.0, 32)
    """
    learner = with_replay(with_network(gradient.tdrc, network, secondary))
    return _published(control(learner, **_with_adam(options)), "replay_qrc", "Replay QRC")


@cached
def stream_ac(
    network: Network, *, scale_observations: bool = True, scale_rewards: bool = True
) -> ActorCritic:
    """Makes Stream AC(λ), an actor-critic whose steps are bounded (Elsayed et al. 2024).

    It takes discrete or continuous actions. Every hyper-parameter has its published default. `lam`
    is 0.8, and is the λ of both networks unless you set `actor_lam`. The critic has `alpha` = 1 and
    `kappa` = 2, and the actor has `actor_alpha` = 1, `actor_kappa` = 3 and `entropy` = 0.01.

    Args:
        network: The form of the actor and of the critic, which have separate weights.
        scale_observations: As in `gtd.with_scaling`. The actor gets the same scaled observations.
        scale_rewards: As in `gtd.with_scaling`.

    Returns:
        An agent as from `gtd.actor_critic`.

    Raises:
        ValueError: If `network` is no `gtd.Network`.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.stream_ac(gtd.networks.mlp([32, 32])).params().actor_kappa
        3.0
    """
    critic = with_scaling(
        stream_td(network), observations=scale_observations, rewards=scale_rewards, centre=False
    )
    agent = actor_critic(critic, network)
    defaults = {"actor_alpha": 1.0, "actor_lam": None, "entropy": 0.01, "actor_kappa": 3.0}
    published = dataclasses.replace(agent.with_defaults(**defaults), variant=1)
    return published.alias("stream_ac", "Stream AC(λ)")


@cached
def ppo(
    network: Network,
    *,
    envs: int | None = 8,
    schedule: StepSizeSchedule | None = None,
    scale_observations: bool = True,
    scale_rewards: bool = True,
) -> PPO:
    """Makes an agent of Proximal Policy Optimisation (Schulman et al. 2017).

    It takes discrete or continuous actions. Each environment takes `rollout` = 256 steps. The agent
    then makes `epochs` = 4 passes over them in `minibatches` = 32 parts, with Adam, and with each
    network's gradient shortened to `max_norm` = 0.5. The critic has `alpha` = 0.0003, `lam` = 0.95
    and `value_clip` = 0.2. The actor has `actor_alpha` = 0.0003, `clip` = 0.2 and `entropy` = 0.

    Args:
        network: The form of the actor and of the critic, which have separate weights.
        envs: In how many environments it acts at once, as in `gtd.Agent`.
        schedule: An optax schedule that multiplies the step sizes. It counts minibatches.
        scale_observations: As in `gtd.with_scaling`. All environments share the statistics.
        scale_rewards: Likewise, but the values are not centred.

    Returns:
        An agent with `predict` and `policy` as from `gtd.actor_critic`. In its state, `theta` holds
        the critic's weights and `actor` the actor's.

    Raises:
        ValueError: If `network` is no `gtd.Network` or is recurrent, `envs` is no positive integer,
            or `schedule` cannot be called.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> agent = gtd.deep.ppo(gtd.networks.mlp([64, 64]), envs=4)
        >>> params, key, x = agent.params(), jax.random.key(0), jax.numpy.ones((4, 3))
        >>> agent.act(params, agent.start(params, key, x, actions=2), key, x)[0].shape
        (4,)
    """
    return PPO(
        "ppo",
        PPO_PARAMS,
        label="PPO",
        values="state",
        network=network,
        envs=envs,
        schedule=schedule,
        scale_observations=bool(scale_observations),
        scale_rewards=bool(scale_rewards),
    )


@cached
def gradient_ppo(
    network: Network,
    *,
    rule: Literal["tdrc", "tdc", "gtd2"] = "tdrc",
    envs: int | None = 8,
    schedule: StepSizeSchedule | None = None,
    scale_observations: bool = True,
    scale_rewards: bool = True,
) -> GradientPPO:
    """Makes an agent of PPO whose critic learns by gradient TD(λ) (Elelimy et al. 2025).

    It has the hyper-parameters of `ppo` but `value_clip`, with `alpha` = 0.003 and `minibatches` =
    8. A minibatch holds whole sequences of `sequence` = 32 steps. A third network estimates the
    advantage, with the step size `alpha` · `eta`, where `eta` = 1. TDRC also has `reg` = 1.

    Args:
        network: The form of all three networks, which have separate weights.
        rule: The critic's.
        envs: As in `ppo`.
        schedule: As in `ppo`.
        scale_observations: As in `ppo`.
        scale_rewards: As in `ppo`.

    Returns:
        An agent as from `ppo`, whose state also has the third network's weights in `w`.

    Raises:
        ValueError: If `rule` is unknown, and for the causes that `ppo` lists.

    Examples:
        >>> import gtd_jax as gtd
        >>> agent = gtd.deep.gradient_ppo(gtd.networks.mlp([64, 64]), rule="tdc")
        >>> agent.label, agent.params().sequence
        ('Gradient PPO (TDC)', 32)
    """
    params = inputs.one_of("rule", rule, GRADIENT_PPO_PARAMS)
    published = rule == "tdrc"
    return GradientPPO(
        "gradient_ppo" if published else f"gradient_ppo_{rule}",
        params,
        label="Gradient PPO" if published else f"Gradient PPO ({rule.upper()})",
        family="gradient_ppo",
        variant=list(GRADIENT_PPO_PARAMS).index(rule),
        values="state",
        network=network,
        rule=rule,
        envs=envs,
        schedule=schedule,
        scale_observations=bool(scale_observations),
        scale_rewards=bool(scale_rewards),
    )


@cached
def pqn(
    network: Network,
    *,
    envs: int | None = 32,
    schedule: StepSizeSchedule | None = None,
    scale_observations: bool = True,
    scale_rewards: bool = True,
) -> PQN:
    """Makes an agent of Q(λ) from rollouts, with no replay or target network (Gallici et al. 2025).

    Each environment takes `rollout` = 64 steps. The agent then makes `epochs` = 4 passes over them
    in `minibatches` = 16 parts, with RAdam, `alpha` = 0.001, `lam` = 0.95 and `max_norm` = 10. Its
    ε falls as that of `qrc` does, and counts the steps of all environments.

    Args:
        network: It should have a layer norm on every hidden layer.
        envs: As in `ppo`.
        schedule: As in `ppo`.
        scale_observations: As in `ppo`.
        scale_rewards: As in `ppo`.

    Returns:
        An agent for discrete actions. Its `predict` gives the action values at one observation.

    Raises:
        ValueError: For the causes that `ppo` lists.

    Examples:
        >>> import gtd_jax as gtd
        >>> agent = gtd.deep.pqn(gtd.networks.mlp([64, 64], layer_norm=True))
        >>> agent.envs * agent.params().rollout
        2048
    """
    return PQN(
        "pqn",
        PQN_PARAMS,
        label="PQN",
        values="action",
        network=network,
        envs=envs,
        schedule=schedule,
        scale_observations=bool(scale_observations),
        scale_rewards=bool(scale_rewards),
    )


@cached
def damped_td(network: Network, *, curvature: bool = False) -> Algorithm:
    """Builds Damped TD(λ) for a network, with the gradients of its values as the features.

    The energy identity then holds only to first order, around the present weights.

    Args:
        network: The network that gives the values.
        curvature: Whether to count the energy that comes from the values' second derivatives. That
            stops divergence on the spiral, but damps ordinary networks more than they need.

    Returns:
        An algorithm with the hyper-parameters `alpha`, `lam` and `min_damping`.

    Raises:
        ValueError: If `network` is no `Network`.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.damped_td(gtd.networks.mlp([16])).params(alpha=0.01)
        Params(alpha=0.01, lam=None, min_damping=0.0)
    """
    return damped.for_network(network, bool(curvature))
