"""The problems that only the suite uses. A change to one needs a new `suite.VERSION`."""

import numpy as np

from gtd_jax import features, problems
from gtd_jax.problems.problem import Problem


def garnet(seed: int, action_values: bool) -> Problem:
    """A random MDP whose rewards and features are positive (Geist and Scherrer 2014).

    Its features are strongly correlated, so learning is slow for the sake of conditioning, and not
    of noise. The seed also sets how far the target is from the behaviour.
    """
    generator = np.random.RandomState(seed)
    states = 30
    size = 8
    ring = np.arange(states)
    transitions = np.zeros((states, 2, states))
    reached = np.stack([generator.randint(states, size=(states, 2)) for _ in range(2)], axis=-1)
    reached[ring, generator.randint(2, size=states), 0] = (ring + 1) % states  # connects them all
    chances = generator.dirichlet([1, 1], (states, 2))
    np.add.at(transitions, (ring[:, None, None], np.arange(2)[:, None], reached), chances)
    behaviour = 0.5 * generator.dirichlet([1, 1], states) + 0.25
    distance = (0, 0.2, 0.4, 0.6)[seed % 4]
    return problems.from_arrays(
        transitions,
        np.repeat(generator.uniform(size=(states, 1)), 2, axis=1),
        0.95,
        behaviour,
        (1 - distance) * behaviour + distance * np.eye(2)[behaviour.argmin(axis=1)],
        generator.uniform(size=(states, 2, size) if action_values else (states, size)) / 2,
        np.full(states, 1 / states),
    )


def opposite_mdp(seed: int) -> Problem:
    """A random MDP of five states, whose target takes the action that the behaviour takes least."""
    return problems.random_mdp(
        seed, states=5, features=3, branching=1, policy_distance=1, discount=0.99
    )


def _moves(states: int, ring: bool) -> np.ndarray:
    """Action 0 goes left and action 1 right. The ends are joined, or else they are walls."""
    reached = np.arange(states)[:, None] + [-1, 1]
    return np.eye(states)[reached % states if ring else reached.clip(0, states - 1)]


def _going_right(states: int, probability: float) -> np.ndarray:
    return np.tile([1 - probability, probability], (states, 1))


def tabular_walk(states: int, target: float) -> Problem:
    """A walk between an exit that pays −1 and one that pays 1. Every λ has the same solution."""
    size = states + 2
    rewards = np.zeros((size, 2))
    rewards[1, 0], rewards[-2, 1] = -1, 1
    policies = _going_right(size, 0.5), _going_right(size, target)
    table = np.eye(size)[:, 1:-1]
    exits = np.isin(np.arange(size), [0, size - 1])
    return problems.from_arrays(_moves(size, False), rewards, 1, *policies, table, size // 2, exits)


def tiled_ring(states: int, target: float) -> Problem:
    """A ring whose rewards follow a wave, with four tilings of eight tiles."""
    places = np.arange(states)
    rewards = np.repeat(np.sin(4 * np.pi * places / states)[:, None], 2, axis=1)
    policies = _going_right(states, 0.7), _going_right(states, target)
    table = features.table(features.tile_coding([0], [states - 1], tilings=4), places)
    return problems.from_arrays(_moves(states, True), rewards, 0.9, *policies, table, 0)


def corridor(states: int, target: float) -> Problem:
    """A long way to an exit at a cost of 0.01 a step, seen as five groups of states.

    The value jumps between groups, so even at the solution the TD error is far above the reward.
    """
    places = np.arange(states + 1)
    policies = _going_right(states + 1, 0.9), _going_right(states + 1, target)
    table = np.eye(5)[np.minimum(5 * places // states, 4)]
    moves = _moves(states + 1, False)
    return problems.from_arrays(moves, -0.01, 1, *policies, table, 0, places == states)
