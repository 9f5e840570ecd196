"""Baird's counterexample."""

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.problems.benchmarks.chains import one_block_per_action
from gtd_jax.problems.finite.arrays import from_arrays
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.recipe import recorded


@recorded
def baird(action_values: bool = False) -> FiniteProblem:
    """Makes Baird's counterexample, on which off-policy TD diverges (Baird 1995).

    It has seven states, eight features, no rewards and γ = 0.99, and it never ends. Action 0,
    "dashed", goes to one of the first six states, and action 1, "solid", goes to the last. The
    behaviour policy takes the solid action one time in seven, and the target policy always does.

    Args:
        action_values: Whether to learn action values, with a block of eight features per action.

    Returns:
        A finite problem with features of shape [7, 8], or [7, 2, 16] for action values.

    Raises:
        ValueError: If `action_values` is neither true nor false.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.problems.baird().initial_weights.tolist()
        [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 10.0]
    """
    transitions = np.zeros((7, 2, 7))
    transitions[:, 0, :6] = 1 / 6
    transitions[:, 1, 6] = 1
    features = np.column_stack([[1] * 6 + [2], np.diag([2] * 6 + [1])])
    weights = np.array([1] * 7 + [10])
    if inputs.flags("action_values", action_values):
        features = one_block_per_action(features, 2)
        weights = np.tile(weights, 2)
    return from_arrays(
        transitions,
        np.zeros_like(transitions),
        discount=0.99,
        behaviour=[[6 / 7, 1 / 7]] * 7,
        target=[[0, 1]] * 7,
        features=features,
        start=np.arange(7) == 6,
        initial_weights=weights,
    )
