"""The published learners and agents with networks. Each is made from a network.

An agent acts ε-greedily, with ε falling from `epsilon_start` to `epsilon` over `epsilon_steps`, and
learns the greedy policy's values. It scales its observations and rewards, and results stay raw.
"""

import dataclasses
from typing import TypedDict, Unpack

from gtd_jax import policies
from gtd_jax.agents import agent
from gtd_jax.algorithms import gradient
from gtd_jax.algorithms.deep_gradient import gtd2, stream_td, td, tdc, tdrc
from gtd_jax.algorithms.dqn import target_td
from gtd_jax.algorithms.maei import maei_gtd2, maei_tdc
from gtd_jax.control.value_agent import ValueAgent
from gtd_jax.learner.algorithm import Algorithm, cached
from gtd_jax.learner.lifting import Secondary
from gtd_jax.learner.network import Network
from gtd_jax.learner.optimizers import Optimizer, with_optimizer
from gtd_jax.learner.params import extended
from gtd_jax.learner.replay import with_replay
from gtd_jax.learner.scaling import with_scaling
from gtd_jax.learner.with_network import with_network

__all__ = [
    "control",
    "dqn",
    "gtd2",
    "maei_gtd2",
    "maei_tdc",
    "q_lambda",
    "qrc",
    "replay_qrc",
    "stream_q",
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
    """An agent that acts, scales and cuts traces as the published ones do, from any learner.

    Args:
        learner: Made of parts, with a network.
        optimizer: As in `gtd.with_optimizer`, such as `optax.adam`. Default: plain steps.
        scale_observations: As in `gtd.with_scaling`.
        scale_rewards: Likewise.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.control(gtd.with_network(gtd.gq_plus, gtd.networks.mlp([32, 32]))).label
        'GQ+ (mlp)'
    """
    wrapped = with_scaling(learner, observations=scale_observations, rewards=scale_rewards)
    wrapped = with_optimizer(wrapped, optimizer) if optimizer else wrapped
    value_agent = agent(wrapped, policies.decaying_epsilon_greedy, policies.greedy, cut_traces=True)
    return value_agent.alias(f"{learner.name}_control", learner.label)


def _published(value_agent: ValueAgent, name: str, label: str, **defaults: float) -> ValueAgent:
    return dataclasses.replace(value_agent, params=extended(value_agent.params, defaults)).alias(
        name, label
    )


def _with_adam(options: _Options) -> _Options:
    import optax  # slow to import

    return {"optimizer": optax.adam, **options}


@cached
def q_lambda(network: Network, **options: Unpack[_Options]) -> ValueAgent:
    """Watkins's Q(λ), from one transition at a time. `options` are those of `control`."""
    return _published(control(td(network), **options), "q_lambda", "Q(λ)", lam=0.8)


@cached
def qrc(network: Network, **options: Unpack[_Options]) -> ValueAgent:
    """QRC(λ): `tdrc` in control (Elelimy et al. 2025). `options` are those of `control`.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.qrc(gtd.networks.mlp([32, 32])).params(alpha=3e-3)[:4]
        (0.003, 0.1, 0.8, 1.0)
    """
    return _published(control(tdrc(network), **options), "deep_qrc", "QRC(λ)", lam=0.8, eta=0.1)


@cached
def stream_q(network: Network, **options: Unpack[_Options]) -> ValueAgent:
    """Q(λ) whose step is bounded by `kappa`, so as not to overshoot (Elsayed et al. 2024).

    `options` are those of `control`, but for an optimiser.
    """
    return _published(control(stream_td(network), **options), "stream_q", "Stream Q(λ)", lam=0.8)


@cached
def dqn(network: Network, **options: Unpack[_Options]) -> ValueAgent:
    """Q-learning with replay, Adam and a target network (Mnih et al. 2015).

    The target is copied every `target_period` steps, or 10 by default. `options` are those of
    `control`.
    """
    learner = with_replay(target_td(network))
    return _published(control(learner, **_with_adam(options)), "dqn", "DQN")


@cached
def replay_qrc(
    network: Network, secondary: Secondary = "head", **options: Unpack[_Options]
) -> ValueAgent:
    """QRC with replay and Adam, and no target network (Ghiassian et al. 2020).

    `secondary` is as in `gtd.with_network`, and `options` are those of `control`.
    """
    learner = with_replay(with_network(gradient.tdrc, network, secondary))
    return _published(control(learner, **_with_adam(options)), "replay_qrc", "Replay QRC")
