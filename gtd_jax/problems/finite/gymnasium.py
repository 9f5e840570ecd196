"""Gymnasium environments that have a transition table."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.extras import require
from gtd_jax.features import one_hot
from gtd_jax.problems.arguments import FeatureTable, start_table
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.finite.model import build
from gtd_jax.problems.finite.outcomes import compact_outcomes, ended_at_absorbing_states
from gtd_jax.problems.recipe import recorded
from gtd_jax.tracing.types import Numbers

if TYPE_CHECKING:
    from gymnasium import Env


@recorded
def from_gymnasium(
    env: "Env | str",
    *,
    discount: float,
    behaviour: Numbers | None = None,
    target: Numbers | None = None,
    features: FeatureTable | None = None,
    initial_weights: Numbers | None = None,
    time_limit: int | Literal["env"] | None = "env",
) -> FiniteProblem:
    """Makes a problem with exact errors from a Gymnasium environment with a transition table.

    The table is `env.unwrapped.P`, as in FrozenLake and Taxi. States and actions keep Gymnasium's
    order, counted from 0. A `RewardWrapper` or an `ActionWrapper` is applied to the table.

    Args:
        env: A Gymnasium environment, or its id.
        discount: The discount γ.
        behaviour: The policy that acts, as [S, A] probabilities or [S] actions. Default: uniform.
        target: The policy whose values are learned, in either form. Default: the behaviour.
        features: [S, n] for state values or [S, A, n] for action values. Default: tabular states.
        initial_weights: [n] weights to start from. Default: zeros.
        time_limit: Episodes are truncated after this many steps. "env" takes the environment's
            limit, and None means no limit.

    Returns:
        A `FiniteProblem`, which also has the true values and the TD fixed point.

    Raises:
        ImportError: If Gymnasium is not installed.
        ValueError: If `env` is not a Gymnasium environment with discrete actions and a transition
            table. If a wrapper has a `step` or a `reset` of its own, or an environment's own code
            departs from its table. Also if `from_arrays` would refuse the table or one of the
            other arguments.

    Examples:
        >>> import gtd_jax as gtd
        >>> lake = gtd.problems.from_gymnasium("FrozenLake-v1", discount=0.95)
        >>> lake.true_values.shape, lake.actions, lake.time_limit
        ((16,), 4, 100)
    """
    gymnasium = require("gymnasium")
    from gtd_jax.problems.finite import gymnasium_tables

    environment = gymnasium.make(env) if isinstance(env, str) else env
    if not isinstance(environment, gymnasium.Env):
        raise ValueError(f"env must be a Gymnasium environment or its id, got {env!r}")
    table = gymnasium_tables.read(environment)
    limit = gymnasium_tables.time_limit(environment) if time_limit == "env" else time_limit
    states, actions = table.shape[:2]
    probability, successor, reward, terminal = np.moveaxis(inputs.numbers("P", table), -1, 0)
    outcomes = compact_outcomes(
        inputs.distributions("P", probability),
        successor=successor,
        terminal=terminal == 1,
        reward=reward,
        discount=inputs.fraction("discount", discount),
    )
    start = start_table(environment.unwrapped.initial_state_distrib, states)
    terminal_loops = (
        (terminal == 1) & (successor == np.arange(states)[:, None, None]) & (reward == 0)
    )
    unused = (terminal_loops | (probability == 0)).all(axis=(1, 2))
    if limit is None:
        outcomes, absorbing = ended_at_absorbing_states(outcomes, start, limited=False)
        unused |= absorbing
    behaviour = np.full((states, actions), 1 / actions) if behaviour is None else behaviour
    return build(
        outcomes,
        behaviour=behaviour,
        target=behaviour if target is None else target,
        features=one_hot(states) if features is None else features,
        start=start,
        unused=unused & (start == 0),
        initial_weights=initial_weights,
        time_limit=limit,
    )
