"""Errors estimated from held-out transitions, for problems without a model.

Sparse features stay sparse. The dense matrices made from them are square, and their side is the
number of samples or the number of features in use, whichever is smaller.
"""

import numpy as np

from gtd_jax.checks.machine import fits_memory
from gtd_jax.errors.quadratic import (
    RANK_TOLERANCE,
    Quadratic,
    as_matrix,
    column_lengths,
    from_matrix,
    least_squares,
    on_columns,
)
from gtd_jax.learner.sparse import Features, Sparse
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Scalar

NO_RMSBE = "it cannot be estimated from single transitions; use rmspbe"
_ZERO = np.float64(0)


def _matrix(features: Features) -> np.ndarray:
    """Converts [m, n] features to float64, as a SciPy array if they are sparse."""
    return as_matrix(features) if isinstance(features, Sparse) else np.asarray(features, np.float64)


def _array(matrix: np.ndarray) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _times(matrix: np.ndarray, scale: np.ndarray) -> np.ndarray:
    scaled = matrix * scale
    return scaled if isinstance(scaled, np.ndarray) else scaled.tocsr()


def _per_row(value: Scalar, samples: int) -> np.ndarray:
    return np.broadcast_to(np.asarray(value, np.float64), samples)[:, None]


def _used(matrix: np.ndarray) -> np.ndarray:
    """Returns the indices of the columns that are not all zero."""
    return np.flatnonzero(abs(matrix).sum(axis=0))


def _spectrum(gram: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns a matrix's singular values, and their vectors as rows, from its Gram matrix.

    Those at or below `tolerance` times the largest are left out.
    """
    squares, basis = np.linalg.eigh(_array(gram))
    kept = squares > tolerance**2 * squares.max(initial=0)
    return np.sqrt(squares[kept]), basis[:, kept].T


def _error(factor: np.ndarray, rows: np.ndarray, target: np.ndarray) -> Quadratic:
    """Builds ‖factor (rows θ − target)‖², in the form that is cheaper to evaluate."""
    offset = factor @ target
    bound = max(1, len(factor))
    if isinstance(rows, np.ndarray):
        return least_squares(factor @ rows, offset, bound)
    size = rows.shape[1]
    columns = _used(rows)
    if len(columns) > 2 * rows.shape[0]:
        return Quadratic(factor, offset, _ZERO, from_matrix(rows))
    if 2 * len(columns) > size or not len(columns):
        columns = np.arange(size)
    return on_columns(least_squares(factor @ rows[:, columns], offset, bound), columns, size)


def projected_estimates(t: Transition) -> dict[str, Quadratic]:
    """Estimates the MSPBE and the NEU, with A, b and C averaged over m stacked transitions."""
    samples = np.size(t.reward)
    weight = _per_row(t.rho, samples) / np.sqrt(samples)
    phi = _matrix(t.phi)
    residual = _times(phi - _times(_matrix(t.next_phi), _per_row(t.discount, samples)), weight)
    reward = weight[:, 0] * np.asarray(t.reward, np.float64)
    phi = phi[:, _used(phi)] / np.sqrt(samples)
    side = min(phi.shape)
    lengths = column_lengths(phi)
    fits_memory(48 * side**2, f"estimates with {phi.shape[1]:,} features", "Lower samples")
    unit_phi = _times(phi, 1 / lengths)

    if samples < phi.shape[1]:  # the smaller Gram matrix has the same singular values
        _, projection = _spectrum(unit_phi @ unit_phi.T, RANK_TOLERANCE)
        singular_values, basis = _spectrum(phi @ phi.T, 0)
        spread = singular_values[:, None] * basis
    else:
        singular_values, basis = _spectrum(unit_phi.T @ unit_phi, RANK_TOLERANCE)
        projection = basis / singular_values[:, None]
        spread = np.diag(lengths)
        residual = _times(unit_phi.T @ residual, np.float64(1))
        reward = unit_phi.T @ reward
    return {"rmspbe": _error(projection, residual, reward), "neu": _error(spread, residual, reward)}


def value_estimate(phi: Features, returns: np.ndarray) -> Quadratic:
    """Estimates the MSVE from m feature vectors and the target's Monte Carlo returns there."""
    root = np.sqrt(len(returns))
    rows = _matrix(phi) / root
    target = np.asarray(returns, np.float64) / root
    if isinstance(phi, Sparse) and phi.size**2 > phi.values.size:
        return Quadratic(None, target, _ZERO, from_matrix(rows))
    return least_squares(_array(rows), target, len(returns))
