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
    """An unending MDP with normal rewards and features, in which every state recurs.

    Args:
        mdp_seed: Fixes the MDP. The same seed with another `policy_distance` changes only the
            target policy.
        states: S.
        actions: A.
        branching: How many states an action can lead to.
        features: n. Feature vectors have mean squared length 1.
        policy_distance: From 0, on-policy, to 1, where the target always takes the action that
            the behaviour takes least. The target is that mixture of the two.
        discount: γ.
        action_values: Draw features per state-action pair.
    """
    # RandomState's streams are frozen, so a seed means the same MDP in every NumPy release.
    generator = np.random.RandomState(inputs.count("mdp_seed", mdp_seed, 0, 2**32 - 1))
    states, actions = inputs.count("states", states), inputs.count("actions", actions)
    branching = inputs.count("branching", branching, most=states)
    features = inputs.count("features", features)
    check_size(states, actions, features * (actions if action_values else 1))
    distance = inputs.fraction("policy_distance", policy_distance)

    priority = generator.uniform(size=(states, actions, states))
    ring = np.arange(states)  # one action per state leads on round a ring, which connects them all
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
