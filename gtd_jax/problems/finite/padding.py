"""Pads small finite problems to one shape, so that one compiled program runs them all.

All padding is zeros. No draw ever lands on a new state, action or outcome, so each seed keeps its
experience. A new feature is 0 in every state, and its weight starts at 0 and enters no error.
"""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.problem import Problem

_MOST_STATES = 512  # a larger table would slow the small problems that are padded to it


def padded_alike(problems: Sequence[Problem], features: bool = False) -> list[Problem]:
    """Pads the problems, for runs of a linear learner that count steps and measure `errors`.

    Args:
        problems: Any problems. Those that are large, or not finite, come back as they are.
        features: Whether to pad the features and the actions too. Only this can a learner notice,
            as it does if it divides by the number of features.
    """
    padded = list(problems)
    kinds: dict[Hashable, dict[int, Problem]] = {}
    for number, problem in enumerate(problems):
        if isinstance(problem, FiniteProblem) and _is_small(problem):
            endless = dataclasses.replace(problem, episodic=False)  # only `episodes=` reads it
            rows = tuple(np.shape(leaf)[1:] for leaf in jax.tree.leaves(problem.features))
            kind = jax.tree.structure(endless), None if features else (problem.actions, rows)
            kinds.setdefault(kind, {})[number] = endless
    for members in kinds.values():
        shapes = [map(np.shape, jax.tree.leaves(member)) for member in members.values()]
        largest = [tuple(map(max, zip(*leaf, strict=True))) for leaf in zip(*shapes, strict=True)]
        for number, member in members.items():
            leaves, structure = jax.tree.flatten(member)
            grown = jax.tree.unflatten(structure, map(_padded, leaves, largest))
            padded[number] = dataclasses.replace(grown, recipe=member.recipe)
    return padded


def _is_small(problem: FiniteProblem) -> bool:
    """Padding never makes a small triangular error so costly that it is taken less often."""
    cheap = all(error.triangular for error in problem.errors.values())
    return cheap and not problem.predictions and len(problem.start) <= _MOST_STATES


def _padded(leaf: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if np.shape(leaf) == shape:
        return leaf
    table = np.zeros(shape, leaf.dtype)
    table[tuple(map(slice, leaf.shape))] = leaf
    return table
