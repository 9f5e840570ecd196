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
    """Builds all four squared errors from D, Φ, γPΦ, r and the true values.

    Each array has a row per state, or per state-action pair. With `differential`, each error is
    minimised over a constant: the offset of the values, or the estimated average reward.
    """
    rows = len(weights)
    visited = weights > 0
    sqrt_weights = np.sqrt(weights[visited])
    features = sqrt_weights[:, None] * phi[visited]
    reward = sqrt_weights * reward[visited]
    residual = features - sqrt_weights[:, None] * next_phi[visited]
    spanning = features
    values = sqrt_weights * values[visited]
    if differential:

        def centred(columns: np.ndarray, norms: np.ndarray) -> np.ndarray:
            columns = columns - np.multiply.outer(sqrt_weights, sqrt_weights @ columns)
            # Of a constant column only rounding is left, which must count as 0.
            return np.where(np.linalg.norm(columns, axis=0) > 1e-13 * norms, columns, 0)

        spanning = np.column_stack([sqrt_weights, features])
        lengths = column_lengths(features)
        features = centred(features, lengths)
        residual = centred(residual, lengths)
        reward, values = (centred(vector, np.linalg.norm(vector)) for vector in (reward, values))
    basis, singular_values, _ = np.linalg.svd(
        spanning / column_lengths(spanning), full_matrices=False
    )
    projection = basis[:, singular_values > RANK_TOLERANCE * singular_values[0]].T
    matrix = projection @ residual
    target = projection @ reward
    # This factor gives a projected vector the same length as Φᵀ√D does.
    spread = np.linalg.qr((projection @ features).T, mode="r")
    return {
        "rmspbe": least_squares(matrix, target, rows),
        "neu": least_squares(spread @ matrix, spread @ target, rows),
        "rmsbe": least_squares(residual, reward, rows),
        "rmsve": least_squares(features, values, rows),
    }
