"""What it costs to call an agent from a Python loop, as a Gymnasium program does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import gtd_jax as gtd

STEPS = 5000
# By name: the agent, an observation, and the number of actions.
AGENTS: dict[str, tuple[gtd.Agent, np.ndarray, int]] = {
    "Q-learning, CliffWalking's 192 features": (
        gtd.agents.q_learning,
        np.eye(4, 192, dtype=np.float32),
        4,
    ),
    "Sarsa, the same": (gtd.agent(gtd.sarsa), np.eye(4, 192, dtype=np.float32), 4),
    "QRC(λ), 32-32 networks": (gtd.deep.qrc(gtd.networks.mlp([32, 32])), np.ones(4, np.float32), 2),
}


def loops(name: str) -> list[Callable[[], Any]]:
    """Four loops: the agent and empty calls with arguments on the device, and then on the host."""
    agent, observation, actions = AGENTS[name]
    params, keys = agent.params(alpha=1e-3), list(jax.random.split(jax.random.key(0), STEPS))
    first = agent.start(params, keys[0], observation, actions)
    act, update = (jax.jit(functools.partial(f, params)) for f in (agent.act, agent.update))

    def transition(action: int) -> gtd.Transition:
        return gtd.Transition(
            phi=observation, action=action, reward=1.0, discount=0.9, next_phi=observation
        )

    ready, identity = jax.device_put(transition(0)), jax.jit(lambda state: state)
    empty_act = jax.jit(lambda state, key, observation: (state.steps, state), keep_unused=True)
    empty_update = jax.jit(lambda state, transition: state, keep_unused=True)

    def from_host(act: Callable[..., Any], update: Callable[..., Any], state: Any, key: Any) -> Any:
        action, state = act(state, key, observation)
        return update(state, transition(int(action)))

    def loop(step: Callable[[Any, Any], Any]) -> Callable[[], Any]:
        return lambda: jax.block_until_ready(functools.reduce(step, keys, first))

    return [
        loop(lambda state, key: update(act(state, key, ready.phi)[1], ready)),
        loop(lambda state, key: identity(identity(state))),
        loop(functools.partial(from_host, act, update)),
        loop(functools.partial(from_host, empty_act, empty_update)),
    ]
