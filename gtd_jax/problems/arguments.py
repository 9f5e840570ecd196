"""Reads the arguments that several kinds of problem share."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.errors.quadratic import from_matrix
from gtd_jax.learner.encoder import as_raw_features, is_image
from gtd_jax.learner.sparse import Features, Sparse
from gtd_jax.tracing.closures import call_with_copies
from gtd_jax.tracing.dtypes import is_float
from gtd_jax.tracing.types import Array, Numbers, Tree


@runtime_checkable
class SparseMatrix(Protocol):
    """A SciPy sparse matrix or array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def tocsr(self) -> np.ndarray: ...


FeatureTable: TypeAlias = Numbers | Sparse | SparseMatrix
FeatureFunction: TypeAlias = Callable[[Any], Numbers | Sparse]
PolicyFunction: TypeAlias = Callable[[Any], Numbers]


def observed(observation: Tree) -> Array:
    """Gives the default features: the observation, with a dict's or tuple's arrays joined."""
    parts = [jnp.atleast_1d(jnp.asarray(leaf)) for leaf in jax.tree.leaves(observation)]
    if any(map(is_float, parts)):
        parts = [part.astype(float) for part in parts]
    return parts[0] if len(parts) == 1 else jnp.concatenate([part.ravel() for part in parts])


def features_from(function: FeatureFunction, observation: Tree) -> Features:
    """Calls a feature function, and returns the raw features that an encoder then takes."""
    if function is observed:
        return observed(observation)
    return call_with_copies(lambda: as_raw_features(function(observation)))


def gives_image(function: FeatureFunction, features: Features, actions: int) -> bool:
    """Whether a function's `features` are an image. Raw observations have no rows for actions."""
    return is_image(features, None if function is observed else actions)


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
    table, actions = inputs.floats(name, policy), np.arange(shape[1])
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
