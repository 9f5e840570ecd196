"""Problems outside the standard suite, each made to be hard for a rule in one way."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from gtd_jax import problems

# Each kind's name, and what it changes in `random_task`.
KINDS: dict[str, dict[str, Any]] = {
    "ordinary": {},
    "features in unequal units": {"units": 30.0},
    "nearly dependent features": {"overlap": 0.97},
    "slow mixing": {"stay": 0.98},
    "rare, large rewards": {"rewarded": 0.01},
    "a far start": {"distance": 1000.0},
    "a long horizon": {"discount": 0.999, "mean_reward": 1.0, "constant": True},
}


def random_task(
    seed: int,
    *,
    units: float = 1.0,
    overlap: float = 0.0,
    stay: float = 0.0,
    rewarded: float = 0.5,
    distance: float = 0.0,
    discount: float = 0.9,
    mean_reward: float = 0.0,
    constant: bool = False,
    sign: float = 1.0,
) -> problems.Problem:
    """An MDP of ten states and four features, whose target is a little off the behaviour.

    Args:
        seed: Fixes all that is random.
        units: How many times larger the first feature is than the last.
        overlap: The share of each feature that all have in common.
        stay: The chance that a step stays in its state, beside that of the ordinary moves.
        rewarded: The chance of an action's second outcome, which alone has a random reward.
        distance: The size of the initial weights.
        discount: γ.
        mean_reward: Is added to every reward.
        constant: Whether the first feature is 1.
        sign: Multiplies the rewards.
    """
    generator = np.random.RandomState(seed)
    states, actions = np.indices((10, 2))
    first = (states + np.where(actions, generator.randint(1, 5, (10, 2)), 1)) % 10  # joins them all
    second = (states + generator.randint(5, 10, (10, 2))) % 10
    moves = (1 - rewarded) * np.eye(10)[first] + rewarded * np.eye(10)[second]
    moves = (1 - stay) * moves + stay * np.eye(10)[states]
    rewards = np.eye(10)[second] * generator.normal(size=(10, 2, 1)) / rewarded + mean_reward
    behaviour = 0.6 * generator.dirichlet([1, 1], 10) + 0.2
    target = 0.7 * behaviour + 0.3 * np.eye(2)[behaviour.argmin(axis=1)]
    phi = generator.normal(size=(10, 4)) / 2
    phi = (1 - overlap) * phi + overlap * phi[:, :1]
    phi *= np.geomspace(1, 1 / units, 4)
    phi[:, 0] = 1 if constant else phi[:, 0]
    weights = distance * generator.normal(size=4)
    return problems.from_arrays(
        moves, sign * rewards, discount, behaviour, target, phi, 0, initial_weights=weights
    )


def two_states(solution: float) -> problems.Problem:
    """θ → 2θ, on which TD diverges. It starts 1 from the solution, where every TD error is 0."""
    phi, moves = np.array([[1.0], [2.0]]), np.tile(np.eye(2), (2, 1, 1))
    rewards, behaviour = solution * (phi - 0.99 * phi.T), [[0.8, 0.2]] * 2
    return problems.from_arrays(
        moves, rewards, 0.99, behaviour, [1, 1], phi, [0.5, 0.5], initial_weights=[solution + 1.0]
    )


def star(
    points: int, on_policy: bool = False, noise: float = 0.0, units: float = 1.0
) -> problems.Problem:
    """Baird's counterexample with another number of outer states, and perhaps with rewards.

    The last feature is made `units` times smaller than the first.
    """
    states, outer = points + 1, np.arange(points)
    transitions, features = np.zeros((states, 2, states)), np.zeros((states, states + 1))
    transitions[:, 0, outer], transitions[:, 1, points] = 1 / points, 1
    features[outer, outer], features[outer, -1], features[points, -2:] = 2, 1, (1, 2)
    behaviour = np.tile([points / states, 1 / states], (states, 1))
    target = behaviour if on_policy else np.ones(states, int)
    rewards = noise * np.random.RandomState(0).normal(size=(states, 2))
    weights = np.where(np.arange(states + 1) == points, 10, 1)
    scales = np.geomspace(1, 1 / units, states + 1)
    features, weights = features * scales, weights / scales
    start = np.full(states, 1 / states)
    return problems.from_arrays(
        transitions, rewards, 0.99, behaviour, target, features, start, initial_weights=weights
    )


def near_the_edge(first_seed: int, spirals: bool) -> Iterator[problems.Problem]:
    """Tiny MDPs on which TD converges, although its matrix A is not positive definite.

    They start far from the solution. With `spirals`, a mode turns over six times as fast as it
    decays, and the rewards are small. Otherwise no mode does, and there are no rewards.
    """
    ring = np.arange(3)
    for seed in itertools.count(first_seed):
        generator = np.random.RandomState(seed)
        reached = generator.randint(3, size=(3, 2))
        reached[ring, generator.randint(2, size=3)] = (ring + 1) % 3
        moves, behaviour = np.eye(3)[reached], 0.8 * generator.dirichlet([1, 1], 3) + 0.1
        target, phi = behaviour.argmin(axis=1), generator.normal(size=(3, 2, 4)) / 2
        lazy_chain = (np.einsum("sa,sat->st", behaviour, moves) + np.eye(3)) / 2
        visits = np.linalg.matrix_power(lazy_chain, 500)[0][:, None] * behaviour
        a = np.einsum("sa,sai,saj->ij", visits, phi, phi - 0.99 * phi[ring, target][reached])
        decay = min(mode.real / abs(mode) for mode in np.linalg.eigvals(a))
        if decay > 0 > np.linalg.eigvalsh(a + a.T).min() and (decay < 0.15) == spirals:
            rewards, weights = (
                0.1 * spirals * generator.normal(size=(3, 2)),
                generator.normal(size=4),
            )
            yield problems.from_arrays(
                moves, rewards, 0.99, behaviour, target, phi, 0, initial_weights=3 * weights
            )


def opposite(first_seed: int, count: int, **sizes: Any) -> list[problems.Problem]:
    options: Any = {"branching": 1, "policy_distance": 1, "discount": 0.99} | sizes
    return [problems.random_mdp(first_seed + i, **options) for i in range(count)]
