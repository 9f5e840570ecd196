"""The spiral."""

import numpy as np

from gtd_jax.problems.finite.arrays import from_arrays
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.recipe import recorded


@recorded
def spiral() -> FiniteProblem:
    """Makes a ring of three states without rewards (Tsitsiklis and Van Roy 1997).

    A step stays where it is or moves round the ring, with equal probability, and γ = 0.9. With the
    values of `gtd.networks.spiral()`, TD diverges here, although the problem is on-policy.

    Returns:
        A finite problem for state values, with one action and one-hot features of shape [3, 3].

    Examples:
        >>> import gtd_jax as gtd
        >>> problem = gtd.problems.spiral()
        >>> problem.true_values.tolist(), bool(problem.off_policy)
        ([0.0, 0.0, 0.0], False)
    """
    moves = (np.eye(3) + np.roll(np.eye(3), -1, axis=1)) / 2
    policy = np.ones((3, 1))
    return from_arrays(moves[:, None], 0, 0.9, policy, policy, np.eye(3), np.full(3, 1 / 3))
