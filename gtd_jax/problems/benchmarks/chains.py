"""Chains: the random walks, the Boyan chain and Collision."""

import functools
from typing import Any, overload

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
    """[S, n] state features as [S, A, A·n] action features."""
    return np.einsum("ab,sn->sabn", np.eye(actions), features).reshape(len(features), actions, -1)


def _walk(behaviour: float, target: float, left_reward: float, **options: Any) -> FiniteProblem:
    left, right, states = 0, 1, np.arange(5)
    transitions, rewards = np.zeros((5, 2, 5)), np.zeros((5, 2, 5))
    transitions[states, left, np.maximum(states - 1, 0)] = 1
    transitions[states, right, np.minimum(states + 1, 4)] = 1
    terminal = np.zeros((5, 2, 5), bool)
    terminal[0, left] = terminal[4, right] = True
    rewards[0, left], rewards[4, right] = left_reward, 1
    behaviour, target = inputs.fraction("behaviour", behaviour), inputs.fraction("target", target)
    return from_arrays(
        transitions,
        rewards,
        behaviour=np.tile([1 - behaviour, behaviour], (5, 1)),
        target=np.tile([1 - target, target], (5, 1)),
        start=states == 2,
        terminal=terminal,
        **options,
    )


@recorded
def random_walk_with_actions(
    features: str = "tabular", behaviour: float = 0.5, target: float = 0.5, discount: float = 1.0
) -> FiniteProblem:
    """Hackman's five-state walk, for action values. Leaving on the right pays 1; θ₀ = 0.5.

    Args:
        features: "tabular", "inverted" or "dependent", with one block per action.
        behaviour: The behaviour policy's probability of going right.
        target: The target policy's probability of going right.
        discount: γ.
    """
    phi = one_block_per_action(inputs.one_of("features", features, _WALK_FEATURES), 2)
    weights = np.full(phi.shape[-1], 0.5)
    return _walk(behaviour, target, 0, features=phi, discount=discount, initial_weights=weights)


@recorded
def random_walk(
    features: str = "tabular", behaviour: float = 0.5, target: float = 0.6
) -> FiniteProblem:
    """The five-state walk for state values: −1 on the left, +1 on the right, γ = 1, θ₀ = 0.

    The arguments are those of `random_walk_with_actions`.
    """
    phi = inputs.one_of("features", features, _WALK_FEATURES)
    return _walk(behaviour, target, -1, features=phi, discount=1.0)


@recorded
def boyan_chain(states: int = 14, discount: float = 1.0) -> FiniteProblem:
    """Boyan's on-policy chain with four interpolating features. The last state is terminal."""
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
    """The Collision task (Ghiassian and Sutton 2021): eight states, three of six features on.

    With a `feature_seed` this is one problem. Without, it is a family: a sweep gives seed s the
    features of `feature_seed=s`.
    """
    if feature_seed is None:
        return Family(_collision_member)
    generator = np.random.RandomState(inputs.count("feature_seed", feature_seed, 0, 2**32 - 1))
    forward, retreat, states = 0, 1, np.arange(8)
    transitions, rewards = np.zeros((8, 2, 8)), np.zeros((8, 2, 8))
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
