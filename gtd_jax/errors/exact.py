"""Errors from the model of a finite problem."""

import numpy as np

from gtd_jax.errors.quadratic import RANK_TOLERANCE, Quadratic, column_lengths, least_squares


def exact_errors(
    weights: np.ndarray,
    phi: np.ndarray,
    next_phi: np.ndarray,
    reward: np.ndarray,
    values: np.ndarray,
) -> dict[str, Quadratic]:
    """Every error, from a row per state or pair of D, Φ, γPΦ, r and the true values."""
    rows, seen = len(weights), weights > 0
    root = np.sqrt(weights[seen])
    features, reward = root[:, None] * phi[seen], root * reward[seen]
    residual = features - root[:, None] * next_phi[seen]
    basis, strengths, _ = np.linalg.svd(features / column_lengths(features), full_matrices=False)
    project = basis[:, strengths > RANK_TOLERANCE * strengths[0]].T
    matrix, target = project @ residual, project @ reward
    spread = np.linalg.qr((project @ features).T, mode="r")  # as long as Φᵀ√D, on the projection
    return {
        "rmspbe": least_squares(matrix, target, rows),
        "neu": least_squares(spread @ matrix, spread @ target, rows),
        "rmsbe": least_squares(residual, reward, rows),
        "rmsve": least_squares(features, root * values[seen], rows),
    }
