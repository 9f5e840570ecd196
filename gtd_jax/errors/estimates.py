"""Errors estimated from held-out transitions, for problems without a model."""

from typing import Any

import numpy as np

from gtd_jax.errors.quadratic import RANK_TOLERANCE, Quadratic, least_squares, projected_errors
from gtd_jax.learner.sparse import Sparse
from gtd_jax.learner.transition import Transition

NO_RMSBE = "it cannot be estimated from single transitions; use rmspbe"


def _matrix(features: Any) -> Any:
    """[m, n] features in float64, as a SciPy array if they are sparse."""
    if not isinstance(features, Sparse):
        return np.asarray(features, np.float64)
    from scipy.sparse import coo_array  # slow to import, and only needed here

    rows = np.indices(features.values.shape)[0].ravel()
    entries = np.asarray(features.values, np.float64).ravel(), (rows, np.ravel(features.indices))
    return coo_array(entries, shape=features.shape).tocsr()


def _array(matrix: Any) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _scaled(rows: Any, scale: Any) -> Any:
    product = rows * np.broadcast_to(np.asarray(scale, np.float64), rows.shape[:1])[:, None]
    return product if isinstance(product, np.ndarray) else product.tocsr()


def projected_estimates(t: Transition) -> dict[str, Quadratic]:
    """The MSPBE and the NEU, with A, b and C averaged over m stacked transitions."""
    samples = len(t.reward)
    weight = np.asarray(t.rho, np.float64) / np.sqrt(samples)
    phi = _matrix(t.phi)
    residual = _scaled(phi - _scaled(_matrix(t.next_phi), t.discount), weight)
    reward = weight * np.asarray(t.reward, np.float64)
    phi = phi[:, np.flatnonzero(abs(phi).sum(axis=0))] / np.sqrt(samples)

    by_sample = samples < phi.shape[1]  # the smaller Gram matrix has the same singular values
    squares, basis = np.linalg.eigh(_array(phi @ phi.T if by_sample else phi.T @ phi))
    kept = squares > RANK_TOLERANCE**2 * squares.max(initial=0)
    strengths, project = np.sqrt(squares[kept]), basis[:, kept].T
    if not by_sample:
        project, residual, reward = project / strengths[:, None], phi.T @ residual, phi.T @ reward
    return projected_errors(strengths, project @ residual, project @ reward, max(1, len(strengths)))


def value_estimate(phi: Any, returns: Any) -> Quadratic:
    """The MSVE, from m feature vectors and the target policy's Monte Carlo returns from there."""
    root = np.sqrt(len(returns))
    returns = np.asarray(returns, np.float64)
    return least_squares(_array(_matrix(phi)) / root, returns / root, len(returns))
