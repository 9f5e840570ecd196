"""A counterexample to off-policy Differential TD."""

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.problems.finite.arrays import from_arrays
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.recipe import recorded


@recorded
def differential_counterexample(action_values: bool = False) -> FiniteProblem:
    """Makes an average-reward problem on which Differential TD diverges at every α and η.

    There are four states, and action a leads to state a. The one feature is −3, −1, 1 or 3. The
    behaviour policy mostly visits the inner states. From those the target policy moves outwards,
    and in the outer ones it mostly stays. So under the behaviour's visits, φ′ rises with φ faster
    than φ itself does. The average reward is 1, and θ = 1 gives the differential values.

    Args:
        action_values: Whether to learn action values. Action a then has the feature of state a.

    Returns:
        A finite problem with features of shape [4, 1], or [4, 4, 1] for action values.

    Raises:
        ValueError: If `action_values` is neither true nor false.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem = gtd.problems.differential_counterexample()
        >>> round(float(problem.average_reward), 3), problem.true_values.round(3).tolist()
        (1.0, [-3.0, -1.0, 1.0, 3.0])
    """
    phi = np.array([-3.0, -1, 1, 3])
    target = np.array([[0.8, 0, 0.2, 0], [1, 0, 0, 0], [0, 0, 0, 1], [0, 0.2, 0, 0.8]])
    # A matrix product would round differently on different hardware.
    mean_next_phi = (target * phi).sum(axis=1)
    rewards = (1 + phi - mean_next_phi)[:, None] * np.ones(4)
    features = phi[:, None]
    if inputs.flags("action_values", action_values):
        rewards = rewards.T
        features = np.tile(features, (4, 1, 1))
    return from_arrays(
        np.tile(np.eye(4), (4, 1, 1)),
        rewards,
        discount=1.0,
        behaviour=[[0.1, 0.4, 0.4, 0.1]] * 4,
        target=target,
        features=features,
        start=[0.1, 0.4, 0.4, 0.1],
    )
