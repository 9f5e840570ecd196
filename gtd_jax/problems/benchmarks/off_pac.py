"""A counterexample to Off-PAC."""

import numpy as np

from gtd_jax.problems.finite.arrays import from_arrays
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.recipe import recorded


@recorded
def off_pac_counterexample() -> FiniteProblem:
    """Makes the problem on which Off-PAC finds a worse policy than ACE (Imani et al. 2018).

    The first action leads to state 1 or to state 2, and the second ends the episode. State 1 pays 2
    for action 0, and state 2 pays 1 for action 1. The behaviour takes action 0 with chance ¼.
    The features are tabular, for the critic. The actor must be `gtd.networks.aliased()`, which
    cannot tell state 1 from state 2. The metric "objective" then tends to 0.875 under Off-PAC, and
    to the optimal 1.25 under ACE.

    Returns:
        A problem with three states, two actions and no discounting.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.problems.off_pac_counterexample().visitation.round(3).tolist()
        [0.5, 0.125, 0.375]
    """
    transitions = np.eye(3)[[[1, 2], [0, 0], [0, 0]]]
    terminal = np.broadcast_to(np.array([False, True, True])[:, None, None], transitions.shape)
    behaviour = [[0.25, 0.75]] * 3
    rewards = [[0, 0], [2, 0], [0, 1]]
    return from_arrays(
        transitions, rewards, 1.0, behaviour, behaviour, np.eye(3), 0, terminal, time_limit=2
    )
