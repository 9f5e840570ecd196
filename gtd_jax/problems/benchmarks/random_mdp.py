"""Seeded random MDPs."""

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.problems.finite.arrays import from_arrays
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.finite.model import check_size
from gtd_jax.problems.recipe import recorded


@recorded
def random_mdp(
    mdp_seed: int = 0,
    *,
    states: int = 10,
    actions: int = 2,
    branching: int = 2,
    features: int = 4,
    policy_distance: float = 0.5,
    discount: float = 0.9,
    action_values: bool = False,
) -> FiniteProblem:
    """Draws a random MDP that never ends, with normally distributed rewards and features.

    Every state recurs under the behaviour policy.

    Args:
        mdp_seed: The seed that fixes the MDP. The same seed with another `policy_distance` changes
            only the target policy.
        states: The number of states, S.
        actions: The number of actions, A.
        branching: How many states an action can lead to.
        features: The number of features, n. Feature vectors have a mean squared length of 1.
        policy_distance: At 0 the target is the behaviour policy. At 1 it always takes the action
            that the behaviour takes least. In between, it is that mixture of the two.
        discount: The discount γ. At 1 this is an average-reward problem.
        action_values: Whether to learn action values, with features drawn per state-action pair.

    Returns:
        A finite problem with features of shape [S, n], or [S, A, n] for action values.

    Raises:
        ValueError: If a size is not a positive whole number, `branching` exceeds `states`,
            `mdp_seed` is not a whole number from 0 to 2³² − 1, `policy_distance` or `discount` is
            outside [0, 1], `action_values` is no flag, or the model would not fit in memory.

    Examples:
        >>> import gtd_jax as gtd
        >>> mdp = gtd.problems.random_mdp(7, states=20, features=5, policy_distance=0)
        >>> mdp.features.shape, bool(mdp.off_policy)
        ((20, 5), False)
    """
    # RandomState's streams are frozen, so a seed means the same MDP in every NumPy release.
    generator = np.random.RandomState(inputs.count("mdp_seed", mdp_seed, 0, 2**32 - 1))
    states = inputs.count("states", states)
    actions = inputs.count("actions", actions)
    branching = inputs.count("branching", branching, most=states)
    features = inputs.count("features", features)
    check_size(states, actions, features * (actions if action_values else 1))
    distance = inputs.fraction("policy_distance", policy_distance)

    priority = generator.uniform(size=(states, actions, states))
    # In each state one action can lead to the next state of a ring, which connects them all.
    ring = np.arange(states)
    priority[ring, generator.randint(actions, size=states), (ring + 1) % states] = -1
    transitions = np.zeros_like(priority)
    probabilities = generator.dirichlet(np.ones(branching), size=(states, actions))
    np.put_along_axis(
        transitions, priority.argsort(axis=-1)[..., :branching], probabilities, axis=-1
    )
    rewards = generator.normal(size=transitions.shape)
    behaviour = 0.9 * generator.dirichlet(np.ones(actions), size=states) + 0.1 / actions
    rarest = np.eye(actions)[behaviour.argmin(axis=1)]
    rows = (states, actions) if inputs.flags("action_values", action_values) else (states,)
    return from_arrays(
        transitions,
        rewards,
        discount,
        behaviour,
        target=(1 - distance) * behaviour + distance * rarest,
        features=generator.normal(size=(*rows, features)) / np.sqrt(features),
        start=np.full(states, 1 / states),
    )
