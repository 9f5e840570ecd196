"""The spiral."""

import numpy as np

from gtd_jax.problems.finite.arrays import from_arrays
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.recipe import recorded


@recorded
def spiral() -> FiniteProblem:
    """Three states in a ring, without rewards (Tsitsiklis and Van Roy 1997).

    With the values of `gtd.networks.spiral()`, TD diverges here, although it is on-policy.
    """
    moves = (np.eye(3) + np.roll(np.eye(3), -1, axis=1)) / 2
    policy = np.ones((3, 1))
    return from_arrays(moves[:, None], 0, 0.9, policy, policy, np.eye(3), np.full(3, 1 / 3))
