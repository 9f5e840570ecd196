"""Linear algebra for matrices whose rows and columns differ in scale by any factor.

Features in different units give such matrices. An orthogonal basis would mix the scales, and so
lose the small ones in the rounding of the large.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dgebal
from scipy.optimize import linear_sum_assignment

ROUNDING = 1e-13  # the share of its terms that a sum may be off by
_WINDOW = 1e4  # the spread of the eigenvalues that are taken from one decomposition


def scales(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds divisors for the rows and the columns of a square matrix with entries of these sizes.

    After the division, the entries with the largest product, one from each row and column, are 1,
    and no other is larger. An empty row or column gets the divisor 1.
    """
    logarithms = np.log(sizes, out=np.full(sizes.shape, -1e7), where=sizes > 0)
    matched = np.array(linear_sum_assignment(logarithms, maximize=True))
    i, j = matched[:, sizes[*matched] > 0]
    rows = np.zeros(len(sizes))
    columns = np.zeros(len(sizes))
    core = sizes[np.ix_(i, j)]
    rows[i] = np.sqrt(sizes[i, j])
    for _ in i:
        columns[j] = sizes[i, j] / rows[i]
        needed = (core / columns[j]).max(axis=1)
        if (needed < 1.001 * rows[i]).all():
            break
        rows[i] = needed
    columns = np.where(columns > 0, columns, (sizes[i] / rows[i, None]).max(axis=0, initial=0))
    columns = np.where(columns > 0, columns, 1)
    rows = np.where(rows > 0, rows, (sizes / columns).max(axis=1, initial=0))
    return np.where(rows > 0, rows, 1), columns


def conditioning(matrix: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds divisors as `scales` does, but ones that leave the matrix further from singular.

    GTD's [[0, Aᵀ], [−A, −I]] has the square of A's smallest singular value, unless the I is scaled
    down to that value. Scaling each unknown by its sensitivity to rounding does so.
    """
    rows, columns = scales(sizes)
    left, singular_values, right = np.linalg.svd(matrix / rows[:, None] / columns)
    if (singular_values > 1 / _WINDOW).all():
        return rows, columns
    inverse = right.T / np.maximum(singular_values, 1e-16) @ left.T
    sensitivities = np.abs(inverse) @ (sizes / rows[:, None] / columns).sum(axis=1)
    new_columns = columns / np.maximum(sensitivities, 1)
    new_rows = np.maximum((sizes / new_columns).max(axis=1), rows)
    rescaled = np.linalg.svd(matrix / new_rows[:, None] / new_columns, compute_uv=False)
    better = rescaled[-1] > max(singular_values[-1], ROUNDING)
    return (new_rows, new_columns) if better else (rows, columns)


def balanced(matrices: np.ndarray) -> np.ndarray:
    """Changes the units of matrices [k, d, d], so that each row is about as large as its column.

    Beside the identity, a large entry would magnify the rounding of the small one opposite it.
    """
    units = dgebal(np.abs(matrices).max(axis=0), scale=1, permute=0)[3]
    return matrices / units[:, None] * units


class Span(NamedTuple):
    """A subspace, in which a vector is determined by its entries at `pivots`.

    Attributes:
        basis: [d, rank]. Its rows at `pivots` are the identity.
        pivots: [rank] indices of rows.
        left_out: The largest singular value that counted as 0, on the scale of the tolerance.
    """

    basis: np.ndarray
    pivots: np.ndarray
    left_out: float


def span(
    scaled: np.ndarray, rows: np.ndarray, tolerance: float, avoided: np.ndarray | bool = False
) -> Span:
    """Finds the column space of a matrix. `scaled` is that matrix with its rows divided by `rows`.

    Singular values below `tolerance` count as 0, so the entries should be of the order of 1. The
    rows marked in `avoided` become pivots only if no others can.
    """
    triangle = np.asarray(np.linalg.qr(scaled.T, mode="r"))
    _, singular_values, directions = np.linalg.svd(triangle, full_matrices=False)
    scale = singular_values.max(initial=1)
    kept = singular_values > tolerance * scale
    left_out = singular_values[~kept].max(initial=0)
    if kept.sum() == len(rows):
        return Span(np.eye(len(rows)), np.arange(len(rows)), 0.0)
    basis = directions[kept].T
    pivots = np.zeros(kept.sum(), int)
    dropped = max(left_out, 1e-15 * singular_values.max(initial=0))
    rounding = min(1e-6, 100 * dropped / singular_values[kept].min(initial=np.inf))
    floors = np.full((len(rows), 1), rounding)  # A pivot's row holds no rounding.
    for column in range(len(pivots)):
        # Rounding in a large row must not pass for an entry. The largest rows are the pivots.
        basis[np.abs(basis) < floors] = 0
        sizes = np.abs(basis[:, column:]) * rows[:, None]
        if (preferred := np.where(np.reshape(avoided, (-1, 1)), 0, sizes)).any():
            sizes = preferred
        pivot, other = divmod(int(sizes.argmax()), sizes.shape[1])
        basis[:, [column, column + other]] = basis[:, [column + other, column]]
        vector = basis[:, column] / np.abs(basis[:, column]).max()
        basis -= np.outer(vector / vector[pivot], basis[pivot])
        basis[pivot], basis[:, column], pivots[column] = 0, vector, pivot
        basis /= np.abs(basis).max(axis=0)
        floors[pivot] = 0
    basis[np.abs(basis) < floors] = 0
    basis *= rows[:, None]
    return Span(basis / basis[pivots, range(len(pivots))], pivots, left_out / scale)


def eigenvalues(matrix: np.ndarray) -> np.ndarray:
    """Computes the eigenvalues of an invertible matrix, each accurate relative to its size.

    One decomposition is accurate only for the largest. The others are found a window of sizes at a
    time: the matrix is shifted by about their size, which makes them the largest of its inverse.
    """
    estimates = np.linalg.eigvals(matrix).astype(complex)
    identity = np.eye(len(matrix))
    floor = np.abs(estimates).max(initial=0) / _WINDOW
    accepted = estimates[np.abs(estimates) > floor]
    while len(accepted) < len(matrix) and floor > 1e-280:
        # The shift is not a round number, since that might be an eigenvalue.
        shift, floor = floor / np.pi**4, floor / _WINDOW
        shifted = matrix - shift * identity
        rows, columns = conditioning(shifted, np.abs(matrix) + shift * identity)
        inverse = np.linalg.inv(shifted / rows[:, None] / columns)
        reciprocals = np.linalg.eigvals(inverse / columns[:, None] / rows * shift)
        estimates = shift + shift / np.where(np.abs(reciprocals) > 1e-16, reciprocals, 1e-16)
        smallest = estimates[np.argsort(np.abs(estimates))[: len(matrix) - len(accepted)]]
        accepted = np.append(accepted, smallest[np.abs(smallest) > floor])
    return np.pad(accepted, (0, len(matrix) - len(accepted)))
