"""Reads the arguments that several kinds of problem share."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, cast, runtime_checkable

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.errors.quadratic import from_matrix
from gtd_jax.learner.encoder import as_raw_features, could_be_rows, is_image
from gtd_jax.learner.observations import (
    ActionFeatureMap,
    PerAction,
    is_whole_number,
    joined,
    unmarked,
)
from gtd_jax.learner.sparse import Features, Sparse
from gtd_jax.tracing.closures import call_with_copies
from gtd_jax.tracing.types import Array, Numbers, Tree


@runtime_checkable
class SparseMatrix(Protocol):
    """A SciPy sparse matrix or array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def tocsr(self) -> np.ndarray: ...


FeatureTable: TypeAlias = Numbers | Sparse | SparseMatrix
FeatureFunction: TypeAlias = Callable[[Any], Numbers | Sparse | PerAction]
PolicyFunction: TypeAlias = Callable[[Any], Numbers]


class Meaning(NamedTuple):
    """How a problem's features are read.

    Attributes:
        image: Features with several axes are one input.
        doubt: What they could be taken for, though nothing declares it: "rows" for the actions, or
            the "number" of a state. A run refuses the algorithms for which that matters.
    """

    image: bool = False
    doubt: Literal["rows", "number"] | None = None


def observed(observation: Tree) -> Features | PerAction:
    """Gives the default features: the observation, with the parts of a mapping or tuple joined."""
    return observation if isinstance(observation, PerAction | Sparse) else joined(observation)


def marked_features(function: FeatureFunction, observation: Tree) -> Features | PerAction:
    """Calls a feature function, and marks the rows for actions if it declares them."""
    result = function(observation)
    features = as_raw_features(unmarked(result))
    declared = isinstance(result, PerAction) or isinstance(function, ActionFeatureMap)
    return PerAction(cast(Array, features)) if declared else features


def features_from(function: FeatureFunction, observation: Tree) -> Features:
    """Calls a feature function, and returns the raw features that an encoder then takes."""
    if function is observed:
        return unmarked(observed(observation))
    return unmarked(call_with_copies(marked_features, function, observation))


def meaning_of(function: FeatureFunction, features: Features | PerAction, actions: int) -> Meaning:
    """Says how a function's `marked_features` are read. Raw observations are never rows."""
    if isinstance(features, PerAction):
        inputs.shaped("the features for each action", features.rows, (actions or None, None))
        return Meaning()
    if function is observed:
        return Meaning(is_image(features, None), "number" if is_whole_number(features) else None)
    return Meaning(
        is_image(features, actions), "rows" if could_be_rows(features, actions) else None
    )


def feature_table(features: FeatureTable, *leading: tuple[int, ...]) -> Features:
    """Checks that features have one of the `leading` shapes, and converts them to float64."""
    if isinstance(features, SparseMatrix):
        features = from_matrix(features.tocsr())
    if isinstance(features, Sparse):
        indices = np.array(features.indices, np.int32)
        outside = (indices < 0) | (indices >= features.size)
        inputs.refuse("features.indices", indices, outside, f"must lie in [0, {features.size})")
        values = inputs.shaped(
            "features", inputs.numbers("features", features.values), indices.shape
        )
        table: Features = Sparse(indices, values, features.size)
    else:
        table = inputs.numbers("features", features)
    if table.shape[:-1] not in leading or not table.shape[-1]:
        expected = " or ".join(f"({', '.join(map(str, shape))}, n)" for shape in leading)
        raise ValueError(f"features has shape {table.shape}, but must have shape {expected}")
    return table


def starting_weights(initial_weights: Numbers | None, size: int) -> np.ndarray:
    """Checks the initial weights, or returns zeros if none are given."""
    if initial_weights is None:
        return np.zeros(size)
    weights = inputs.numbers("initial_weights", initial_weights)
    return inputs.shaped("initial_weights", weights, (size,))


def start_table(start: Numbers, states: int) -> np.ndarray:
    """Returns [S] start probabilities, given either those or the number of the first state."""
    probabilities = inputs.numbers("start", start)
    if not probabilities.ndim:
        probabilities = np.arange(states) == inputs.count("start", start, least=0, most=states - 1)
    return inputs.distributions("start", inputs.shaped("start", probabilities, (states,)))


def policy_table(
    name: str,
    policy: Numbers,
    shape: tuple[int, int],
    unused: np.ndarray,
    available: np.ndarray | None,
) -> np.ndarray:
    """Returns [S, A] probabilities, given those or [S] actions. `unused` rows are not checked."""
    table = inputs.floats(name, policy)
    actions = np.arange(shape[1])
    if table.shape == shape[:1] and np.issubdtype(np.asarray(policy).dtype, np.integer):
        rule = f"must hold actions below {shape[1]}"
        inputs.refuse(name, table, ~np.isin(table, actions) & ~unused, rule)
        table = table[:, None] == actions
    table = np.where(unused[:, None], 0, inputs.shaped(name, table, shape))
    table = inputs.distributions(name, inputs.numbers(name, table), unused)
    if available is not None:
        rule = "must be 0 for an action with no transitions or a reward of -inf"
        inputs.refuse(name, table, (table > 0) & ~available, rule)
    return table
