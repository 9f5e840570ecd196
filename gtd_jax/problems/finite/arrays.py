"""Finite problems from arrays."""

from collections.abc import Sequence
from typing import TypeAlias, cast

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.problems.arguments import FeatureTable, SparseMatrix, start_table
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.finite.model import build, check_size
from gtd_jax.problems.finite.outcomes import compact_outcomes, ended_at_absorbing_states
from gtd_jax.problems.recipe import recorded
from gtd_jax.tracing.types import Numbers

PerTransition: TypeAlias = Numbers | SparseMatrix | Sequence[SparseMatrix]


@recorded
def from_arrays(
    transitions: PerTransition,
    rewards: PerTransition,
    discount: PerTransition,
    behaviour: Numbers,
    target: Numbers,
    features: FeatureTable,
    start: Numbers,
    terminal: Numbers | None = None,
    initial_weights: Numbers | None = None,
    *,
    interest: Numbers | None = None,
    active: Numbers | None = None,
    time_limit: int | None = None,
) -> FiniteProblem:
    """A finite MDP with S states and A actions, with exact errors.

    An action with an empty row or a reward of −inf is not available. A state that is never left
    and pays nothing ends the episode.

    Args:
        transitions: [S, A, S] probabilities, or a list of one [S, S] matrix per action, which
            must be sparse where S = A. The rows of terminal states are not read.
        rewards: Likewise, or [S, A], or one number.
        discount: In the forms of `rewards`. A discount of 0 does not end an episode.
        behaviour: [S, A] probabilities of the policy that acts, or [S] actions.
        target: The same, of the policy whose values are learned.
        features: [S, n] for state values or [S, A, n] for action values; may be sparse.
        start: [S] probabilities, or the number of a state.
        terminal: A mask of the states, [S], or the transitions, [S, A, S], that end an episode.
        initial_weights: [n]. Default 0.
        interest: [S], for emphatic learners. It does not weight the errors.
        active: [S] mask. Elsewhere the weights hold still, and the errors are not counted.
        time_limit: Truncate episodes after this many steps.
    """
    probabilities = _dense("transitions", transitions)
    shape = probabilities.shape
    if len(shape) != 3 or shape[0] != shape[2] or not probabilities.size:
        raise ValueError(f"transitions has shape {shape}, but must have shape (S, A, S)")
    states, start_probabilities = shape[0], start_table(start, shape[0])
    ends = (
        np.zeros(states, bool)
        if terminal is None
        else inputs.flags("terminal", _dense("terminal", terminal))
    )
    if inputs.shaped("terminal", ends, (states,), shape).ndim == 1:
        probabilities[ends] = 0
    probabilities = inputs.numbers("transitions", probabilities)
    reward_table = _per_transition("rewards", rewards, probabilities)
    available = probabilities.any(axis=2) & ~np.isneginf(reward_table).any(axis=2)
    unused, unavailable = ~available.any(axis=1), ~available[..., None]

    # An action that is not available stays in place, so that every row has an outcome.
    probabilities = inputs.distributions("transitions", probabilities, ~available)
    outcomes = compact_outcomes(
        np.where(unavailable, np.eye(states)[:, None], probabilities),
        successor=np.arange(states),
        terminal=ends | unused,
        reward=inputs.numbers("rewards", np.where(unavailable, 0.0, reward_table)),
        discount=inputs.unit_interval(
            "discount", _per_transition("discount", discount, probabilities)
        ),
    )
    outcomes, absorbing = ended_at_absorbing_states(
        outcomes, start_probabilities, time_limit is not None
    )
    unused |= absorbing & (start_probabilities == 0)
    available |= unused[:, None]
    return build(
        outcomes,
        behaviour=behaviour,
        target=target,
        features=features,
        start=start_probabilities,
        unused=unused,
        available=None if available.all() else available,
        initial_weights=initial_weights,
        interest=interest,
        active=active,
        time_limit=time_limit,
    )


def _dense(name: str, table: PerTransition) -> np.ndarray:
    """The table as an array, with the actions of a list of matrices as its second axis."""
    if isinstance(table, SparseMatrix):
        check_size(table.shape[0], 1)
        return inputs.floats(name, table.tocsr().toarray())
    if getattr(table, "dtype", None) == np.dtype(object) and np.ndim(table) == 1:
        table = list(cast(np.ndarray, table))  # as MDP toolboxes hold their matrices
    if isinstance(table, list | tuple) and any(
        isinstance(matrix, SparseMatrix) for matrix in table
    ):
        check_size(np.shape(table[0])[0], len(table))
        return inputs.floats(name, [_dense(name, matrix) for matrix in table]).swapaxes(0, 1)
    if len(shape := getattr(table, "shape", ())) == 3:
        check_size(*shape[:2])
    array = inputs.floats(name, table)
    if not isinstance(table, list | tuple) or array.ndim != 3 or array.shape[1] != array.shape[2]:
        return array
    by_action = array.swapaxes(0, 1)
    if len(array) != array.shape[1]:
        return by_action
    if hasattr(table[0], "shape") and not np.array_equal(array, by_action, equal_nan=True):
        raise ValueError(
            f"{name} is a list of {len(array)} square matrices, which could be one per action or "
            f"one per state. Pass np.stack({name}, axis=1) for the first, or axis=0 for the second"
        )
    return array


def _per_transition(name: str, table: PerTransition, probabilities: np.ndarray) -> np.ndarray:
    """[S, A, S], with 0 for what cannot happen, whatever the caller put there."""
    array = inputs.shaped(
        name, _dense(name, table), probabilities.shape, probabilities.shape[:2], ()
    )
    return np.where(probabilities > 0, array[..., None] if array.ndim == 2 else array, 0.0)
