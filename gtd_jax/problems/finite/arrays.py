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
    """Makes a problem with exact errors from the tables of an MDP with S states and A actions.

    An action with an empty row or a reward of −inf is not available. Entering a state that is
    never left and pays nothing ends the episode, unless episodes start there and have a time limit.

    Args:
        transitions: [S, A, S] probabilities, or a list of one [S, S] matrix per action. Where
            S = A, those matrices must be sparse. The rows of terminal states are not read.
        rewards: The rewards, in either form of `transitions`, or [S, A], or one number.
        discount: The discount γ, in any form of `rewards`. A 0 does not end an episode.
        behaviour: The policy that acts, as [S, A] probabilities or [S] integer actions.
        target: The policy whose values are learned, in either form of `behaviour`.
        features: [S, n] for state values, or [S, A, n] for action values. They may be sparse.
        start: [S] probabilities of an episode's first state, or the number of that state.
        terminal: A mask of the states, [S], or the transitions, [S, A, S], that end an episode.
        initial_weights: [n] weights to start from. Default: zeros.
        interest: [S] interest, for emphatic learners. It does not weight the errors.
        active: [S] mask of the states to learn in. Elsewhere the weights hold still, and the
            errors are not counted.
        time_limit: Episodes are truncated after this many steps. Default: no limit.

    Returns:
        A `FiniteProblem`, which also has the true values and the TD fixed point.

    Raises:
        ValueError: If an argument has the wrong shape or a value out of range, probabilities do
            not sum to 1, or the model would not fit in memory. If a policy takes an action that is
            not available, or the target takes one that the behaviour never does. If an episode can
            start in a terminal state, an absorbing state keeps paying without a time limit, or the
            behaviour keeps visiting no active state.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem = gtd.problems.from_arrays(
        ...     transitions=[[[1, 0], [0, 1]], [[1, 0], [0, 1]]],  # action a leads to state a
        ...     rewards=[[0, 1], [0, 1]],
        ...     discount=0.9,
        ...     behaviour=[[0.5, 0.5], [0.5, 0.5]],
        ...     target=[1, 1],
        ...     features=[[1.0], [2.0]],
        ...     start=0,
        ... )
        >>> problem.true_values.round(3).tolist()
        [10.0, 10.0]
    """
    probabilities = _dense("transitions", transitions)
    shape = probabilities.shape
    if len(shape) != 3 or shape[0] != shape[2] or not probabilities.size:
        raise ValueError(f"transitions has shape {shape}, but must have shape (S, A, S)")
    states = shape[0]
    start_probabilities = start_table(start, states)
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
    unused = ~available.any(axis=1)
    unavailable = ~available[..., None]

    # An action that is not available keeps the state, so that every row has an outcome.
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
    """Converts a table to an array. A list of one matrix per action becomes [S, A, S]."""
    if isinstance(table, SparseMatrix):
        check_size(table.shape[0], 1)
        return inputs.floats(name, table.tocsr().toarray())
    if getattr(table, "dtype", None) == np.dtype(object) and np.ndim(table) == 1:
        table = list(cast(np.ndarray, table))  # MDP toolboxes keep matrices in object arrays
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
    """Broadcasts a table to [S, A, S]. Impossible transitions get 0, whatever was given."""
    array = inputs.shaped(
        name, _dense(name, table), probabilities.shape, probabilities.shape[:2], ()
    )
    return np.where(probabilities > 0, array[..., None] if array.ndim == 2 else array, 0.0)
