"""A counterexample to off-policy Differential TD."""

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.problems.finite.arrays import from_arrays
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.recipe import recorded


@recorded
def differential_counterexample(action_values: bool = False) -> FiniteProblem:
    """An average-reward problem on which Differential TD diverges at every α and η.

    Action a leads to state a, and the one feature is −3, −1, 1 or 3. The behaviour keeps to the
    inner states. From those the target moves outwards, and from the outer ones it mostly stays.
    So φ′ rises with φ faster than φ itself, under the behaviour's visits. The average reward is 1,
    and θ = 1 gives the differential values. With `action_values`, action a has state a's feature.
    """
    phi = np.array([-3.0, -1, 1, 3])
    target = np.array([[0.8, 0, 0.2, 0], [1, 0, 0, 0], [0, 0, 0, 1], [0, 0.2, 0, 0.8]])
    mean_next_phi = (target * phi).sum(axis=1)  # a matrix product would round as the hardware does
    rewards, features = (1 + phi - mean_next_phi)[:, None] * np.ones(4), phi[:, None]
    if inputs.flags("action_values", action_values):
        rewards, features = rewards.T, np.tile(features, (4, 1, 1))
    return from_arrays(
        np.tile(np.eye(4), (4, 1, 1)),
        rewards,
        discount=1.0,
        behaviour=[[0.1, 0.4, 0.4, 0.1]] * 4,
        target=target,
        features=features,
        start=[0.1, 0.4, 0.4, 0.1],
    )
