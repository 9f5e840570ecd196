"""Gymnasium environments that have a transition table."""

from typing import Any

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.extras import require
from gtd_jax.features import one_hot
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.finite.model import build, compact_outcomes
from gtd_jax.problems.problem import recorded


@recorded
def from_gymnasium(
    env: Any,
    *,
    discount: float,
    behaviour: Any = None,
    target: Any = None,
    features: Any = None,
    initial_weights: Any = None,
    time_limit: Any = "env",
) -> FiniteProblem:
    """A problem with exact errors from `env.unwrapped.P`, as FrozenLake and Taxi have.

    States keep Gymnasium's numbers. Wrappers other than the time limit play no part.

    Args:
        env: A Gymnasium environment, or its id.
        discount: γ.
        behaviour: [S, A] probabilities. Default: uniform.
        target: [S, A] probabilities. Default: the behaviour.
        features: [S, n] for state values or [S, A, n] for action values. Default: tabular states.
        initial_weights: [n]. Default 0.
        time_limit: Steps after which an episode is truncated; by default the environment's own.
    """
    gymnasium = require("gymnasium")
    env = gymnasium.make(env) if isinstance(env, str) else env
    if not isinstance(env, gymnasium.Env):
        raise ValueError(f"env must be a Gymnasium environment or its id, got {env!r}")
    name, core = env.spec.id if env.spec else type(env.unwrapped).__name__, env.unwrapped
    if not isinstance(core.action_space, gymnasium.spaces.Discrete):
        raise ValueError(
            f"{name} has continuous actions, {core.action_space}; they must be discrete"
        )
    if not (hasattr(core, "P") and hasattr(core, "initial_state_distrib")):
        raise ValueError(
            f"{name} has no transition table (P and initial_state_distrib); use from_gymnax or "
            "from_environment, or record its transitions for from_log"
        )
    if getattr(core, "fickle_passenger", False):
        raise ValueError(f"the transition table of {name} leaves out fickle_passenger=True")

    states, actions = len(core.P), int(core.action_space.n)
    most = max(len(core.P[s][a]) for s, a in np.ndindex(states, actions))
    rows = np.zeros((states, actions, most, 4))
    for s, a in np.ndindex(states, actions):  # outcomes stay apart, even where they share a state
        rows[s, a, : len(core.P[s][a])] = core.P[s][a]
    probability, successor, reward, terminal = np.moveaxis(inputs.numbers("P", rows), -1, 0)
    absorbing = (terminal == 1) & (successor == np.arange(states)[:, None, None]) & (reward == 0)
    behaviour = np.full((states, actions), 1 / actions) if behaviour is None else behaviour
    return build(
        compact_outcomes(
            inputs.distributions("P", probability),
            successor=successor,
            terminal=terminal == 1,
            reward=reward,
            discount=inputs.fraction("discount", discount),
        ),
        behaviour=behaviour,
        target=behaviour if target is None else target,
        features=one_hot(states) if features is None else features,
        start=core.initial_state_distrib,
        unused=(absorbing | (probability == 0)).all(axis=(1, 2)),
        initial_weights=initial_weights,
        time_limit=_own_limit(env, gymnasium) if time_limit == "env" else time_limit,
    )


def _own_limit(env: Any, gymnasium: Any) -> int | None:
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    return min(limits, default=None)
