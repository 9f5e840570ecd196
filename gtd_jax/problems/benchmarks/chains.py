"""Chains: the random walks, the Boyan chain and Collision."""

import functools
from typing import overload

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.problems.finite.arrays import from_arrays
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.finite.model import check_size
from gtd_jax.problems.grid import Family
from gtd_jax.problems.recipe import recorded

_OVERLAPPING = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 1, 1], [0, 0, 1]])
_WALK_FEATURES = {
    "tabular": np.eye(5),
    "inverted": (1 - np.eye(5)) / 2,
    "dependent": _OVERLAPPING / np.linalg.norm(_OVERLAPPING, axis=1, keepdims=True),
}


def one_block_per_action(features: np.ndarray, actions: int) -> np.ndarray:
    """Turns [S, n] state features into [S, A, A·n] action features."""
    return np.einsum("ab,sn->sabn", np.eye(actions), features).reshape(len(features), actions, -1)


def _walk(
    behaviour: float,
    target: float,
    left_reward: float,
    features: np.ndarray,
    discount: float,
    initial_weights: np.ndarray | None = None,
) -> FiniteProblem:
    left, right = 0, 1
    states = np.arange(5)
    transitions = np.zeros((5, 2, 5))
    rewards = np.zeros((5, 2, 5))
    transitions[states, left, np.maximum(states - 1, 0)] = 1
    transitions[states, right, np.minimum(states + 1, 4)] = 1
    terminal = np.zeros((5, 2, 5), bool)
    terminal[0, left] = terminal[4, right] = True
    rewards[0, left] = left_reward
    rewards[4, right] = 1
    behaviour = inputs.fraction("behaviour", behaviour)
    target = inputs.fraction("target", target)
    return from_arrays(
        transitions,
        rewards,
        behaviour=np.tile([1 - behaviour, behaviour], (5, 1)),
        target=np.tile([1 - target, target], (5, 1)),
        start=states == 2,
        terminal=terminal,
        features=features,
        discount=discount,
        initial_weights=initial_weights,
    )


@recorded
def random_walk_with_actions(
    features: str = "tabular", behaviour: float = 0.5, target: float = 0.5, discount: float = 1.0
) -> FiniteProblem:
    """Makes Hackman's five-state random walk, for learning action values.

    An episode starts in the middle, and ends when the walk leaves on either side. Action 0 goes
    left and action 1 goes right. Leaving on the right pays 1, and every other step pays 0. All
    weights start at 0.5.

    Args:
        features: "tabular", "inverted" or "dependent". Each action gets a block of them.
        behaviour: The behaviour policy's probability of going right.
        target: The target policy's probability of going right.
        discount: The discount γ.

    Returns:
        A finite problem with features of shape [5, 2, 10], or [5, 2, 6] if they are "dependent".

    Raises:
        ValueError: If `features` is none of those names, a probability or the discount is outside
            [0, 1], or the target policy takes an action that the behaviour policy never does.

    Examples:
        >>> import gtd_jax as gtd
        >>> walk = gtd.problems.random_walk_with_actions("dependent")
        >>> walk.values, walk.features.shape, round(float(walk.start_value), 3)
        ('action', (5, 2, 6), 0.5)
    """
    phi = one_block_per_action(inputs.one_of("features", features, _WALK_FEATURES), 2)
    weights = np.full(phi.shape[-1], 0.5)
    return _walk(behaviour, target, 0, features=phi, discount=discount, initial_weights=weights)


@recorded
def random_walk(
    features: str = "tabular", behaviour: float = 0.5, target: float = 0.6
) -> FiniteProblem:
    """Makes the five-state random walk, for learning state values.

    An episode starts in the middle, and ends when the walk leaves on either side. Leaving on the
    left pays −1, and leaving on the right pays +1. The discount is 1, and the weights start at 0.

    Args:
        features: "tabular" is one-hot. "inverted" is 0 for the state itself and ½ for the other
            four. "dependent" has three overlapping features.
        behaviour: The behaviour policy's probability of going right.
        target: The target policy's probability of going right.

    Returns:
        A finite problem with features of shape [5, 5], or [5, 3] if they are "dependent".

    Raises:
        ValueError: If `features` is none of those names, a probability is outside [0, 1], or the
            target policy takes an action that the behaviour policy never does.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.problems.random_walk(target=0.6).true_values.round(2).tolist()
        [-0.27, 0.22, 0.54, 0.76, 0.9]
    """
    phi = inputs.one_of("features", features, _WALK_FEATURES)
    return _walk(behaviour, target, -1, features=phi, discount=1.0)


@recorded
def boyan_chain(states: int = 14, discount: float = 1.0) -> FiniteProblem:
    """Makes Boyan's chain, an on-policy problem with four interpolating features.

    An episode starts in the first state and ends on reaching the last. A step moves one or two
    states on, with equal probability, and pays −3. From the last state but one, it moves one state
    on and pays −2.

    Args:
        states: The number of states S, including the terminal one.
        discount: The discount γ.

    Returns:
        A finite problem for state values, with one action and features of shape [S, 4].

    Raises:
        ValueError: If `states` is not a whole number of at least 4, the discount is outside
            [0, 1], or the model would not fit in memory.

    Examples:
        >>> import gtd_jax as gtd
        >>> chain = gtd.problems.boyan_chain()
        >>> chain.features.shape, round(float(chain.start_value), 3)
        ((14, 4), -26.0)
    """
    states = inputs.count("states", states, least=4)
    check_size(states, 1)
    state_numbers = np.arange(states)
    transitions = (np.eye(states, k=1) + np.eye(states, k=2)) / 2
    transitions[-2, -1] = 1
    rewards = np.full((states, states), -3.0)
    rewards[-2] = -2
    spacing = (states - 1) / 3
    return from_arrays(
        transitions[:, None],
        rewards[:, None],
        discount,
        behaviour=np.ones((states, 1)),
        target=np.ones((states, 1)),
        features=np.maximum(0, 1 - np.abs(state_numbers[:, None] / spacing - np.arange(4))),
        start=state_numbers == 0,
        terminal=state_numbers == states - 1,
    )


@overload
def collision(feature_seed: None = None) -> Family: ...


@overload
def collision(feature_seed: int) -> FiniteProblem: ...


@recorded
def collision(feature_seed: int | None = None) -> FiniteProblem | Family:
    """Makes the Collision task (Ghiassian and Sutton 2021).

    An episode starts in one of the first four of eight states in a row. The target policy always
    goes forward, which pays 1 and ends the episode from the last state. In the last four states,
    the behaviour policy retreats half of the time, which ends the episode and pays nothing. The
    discount is 0.9. Each state has three of six binary features on, chosen at random.

    Args:
        feature_seed: The seed that chooses the features, or None for a family of problems.

    Returns:
        With a `feature_seed`, a finite problem with features of shape [8, 6]. Without one, a
        `Family`: a sweep gives seed s the features of `feature_seed=s`.

    Raises:
        ValueError: If `feature_seed` is not None or a whole number from 0 to 2³² − 1.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.problems.collision(feature_seed=3).features.shape
        (8, 6)
        >>> gtd.problems.collision()
        <collision: a problem per seed>
    """
    if feature_seed is None:
        return Family(_collision_member)
    generator = np.random.RandomState(inputs.count("feature_seed", feature_seed, 0, 2**32 - 1))
    forward, retreat = 0, 1
    states = np.arange(8)
    transitions = np.zeros((8, 2, 8))
    rewards = np.zeros((8, 2, 8))
    transitions[states, forward, np.minimum(states + 1, 7)] = transitions[states, retreat, 0] = 1
    terminal = np.zeros((8, 2, 8), bool)
    terminal[7, forward] = terminal[:, retreat] = True
    rewards[7, forward] = 1
    return from_arrays(
        transitions,
        rewards,
        discount=0.9,
        behaviour=[[1, 0]] * 4 + [[0.5, 0.5]] * 4,
        target=[[1, 0]] * 8,
        features=[generator.permutation(6) < 3 for _ in states],
        start=(states < 4) / 4,
        terminal=terminal,
    )


@functools.lru_cache(maxsize=4096)
def _collision_member(seed: int) -> FiniteProblem:
    return collision(feature_seed=seed)
