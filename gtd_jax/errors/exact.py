"""Errors from the model of a finite problem."""

import numpy as np

from gtd_jax.errors.quadratic import RANK_TOLERANCE, Quadratic, column_lengths, least_squares


def exact_errors(
    weights: np.ndarray,
    phi: np.ndarray,
    next_phi: np.ndarray,
    reward: np.ndarray,
    values: np.ndarray,
    differential: bool,
) -> dict[str, Quadratic]:
    """Every error, from a row per state or pair of D, Φ, γPΦ, r and the true values.

    A `differential` one is the least over a constant: the values' offset, or the estimated rate.
    """
    rows, seen = len(weights), weights > 0
    root = np.sqrt(weights[seen])
    features, reward = root[:, None] * phi[seen], root * reward[seen]
    residual = features - root[:, None] * next_phi[seen]
    spanning, values = features, root * values[seen]
    if differential:

        def centred(own: np.ndarray, size: np.ndarray) -> np.ndarray:
            own = own - np.multiply.outer(root, root @ own)
            return np.where(np.linalg.norm(own, axis=0) > 1e-13 * size, own, 0)  # or only rounding

        spanning, lengths = np.column_stack([root, features]), column_lengths(features)
        features, residual = centred(features, lengths), centred(residual, lengths)
        reward, values = (centred(own, np.linalg.norm(own)) for own in (reward, values))
    basis, strengths, _ = np.linalg.svd(spanning / column_lengths(spanning), full_matrices=False)
    project = basis[:, strengths > RANK_TOLERANCE * strengths[0]].T
    matrix, target = project @ residual, project @ reward
    spread = np.linalg.qr((project @ features).T, mode="r")  # as long as Φᵀ√D, on the projection
    return {
        "rmspbe": least_squares(matrix, target, rows),
        "neu": least_squares(spread @ matrix, spread @ target, rows),
        "rmsbe": least_squares(residual, reward, rows),
        "rmsve": least_squares(features, values, rows),
    }
