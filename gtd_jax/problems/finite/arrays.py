"""Finite problems from arrays."""

from typing import Any

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.finite.model import build, compact_outcomes
from gtd_jax.problems.problem import recorded


@recorded
def from_arrays(
    transitions: Any,
    rewards: Any,
    discount: Any,
    behaviour: Any,
    target: Any,
    features: Any,
    start: Any,
    terminal: Any = None,
    initial_weights: Any = None,
    *,
    interest: Any = None,
    active: Any = None,
    time_limit: int | None = None,
) -> FiniteProblem:
    """A finite MDP with S states and A actions, with exact errors.

    Args:
        transitions: [S, A, S] probabilities. The rows of terminal states are not read.
        rewards: [S, A, S].
        discount: A number, or [S, A, S]. A discount of 0 does not end an episode.
        behaviour: [S, A] probabilities of the policy that acts.
        target: [S, A] probabilities of the policy whose values are learned.
        features: [S, n] for state values or [S, A, n] for action values; may be `Sparse`.
        start: [S] probabilities.
        terminal: A mask of the states, [S], or the transitions, [S, A, S], that end an episode.
        initial_weights: [n]. Default 0.
        interest: [S], for emphatic learners. It does not weight the errors.
        active: [S] mask. Elsewhere the weights hold still, and the errors are not counted.
        time_limit: Truncate episodes after this many steps.
    """
    transitions = inputs.numbers("transitions", transitions)
    shape = transitions.shape
    if len(shape) != 3 or shape[0] != shape[2] or not transitions.size:
        raise ValueError(f"transitions has shape {shape}, but must have shape (S, A, S)")
    states = shape[0]
    rewards = inputs.shaped("rewards", inputs.numbers("rewards", rewards), shape)
    discount = inputs.shaped("discount", inputs.unit_interval("discount", discount), (), shape)
    terminal = np.zeros(states, bool) if terminal is None else inputs.flags("terminal", terminal)
    unused = inputs.shaped("terminal", terminal, (states,), shape)
    if terminal.ndim == 3:  # a state that only ever ends an episode may leave its rows empty
        entered = ((transitions > 0) & ~terminal).any(axis=(0, 1))
        unused = ~entered & ~transitions.any(axis=(1, 2))

    idle = unused[:, None, None]
    transitions = inputs.distributions("transitions", transitions, unused[:, None])
    outcomes = compact_outcomes(
        np.where(idle, np.eye(states)[:, None], transitions),
        successor=np.arange(states),
        terminal=terminal | idle,
        reward=np.where(idle, 0.0, rewards),
        discount=discount,
    )
    return build(
        outcomes,
        behaviour=behaviour,
        target=target,
        features=features,
        start=start,
        unused=unused,
        initial_weights=initial_weights,
        interest=interest,
        active=active,
        time_limit=time_limit,
    )
