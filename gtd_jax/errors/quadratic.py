"""Errors of linear weights, factored once on the host in float64."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Singular values of √D Φ below this share of the largest count as 0. Rounding dependent features
# to float32 leaves about 1e-7 there, so they stay dependent.
RANK_TOLERANCE = 1e-6
_TRIANGULAR_UP_TO = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quadratic:
    """‖factor θ − offset‖² + floor: a sum of squares, which rounding cannot make negative.

    With many predictions, every array has a leading axis for them.
    """

    factor: Any  # [rows, n]
    offset: Any  # [rows]
    floor: Any
    triangular: bool = dataclasses.field(default=False, metadata={"static": True})

    def __call__(self, theta: Any) -> jax.Array:
        gap = jnp.einsum("...ij,...j->...i", self.factor, theta, precision="highest") - self.offset
        return jnp.einsum("...i,...i->...", gap, gap, precision="highest") + self.floor


def least_squares(matrix: np.ndarray, target: np.ndarray, rows: int) -> Quadratic:
    """‖matrix θ − target‖², in a shape that depends only on `rows`, a bound on the matrix's."""
    n = matrix.shape[1]
    triangular = n <= _TRIANGULAR_UP_TO or len(matrix) > n
    both, floor = np.column_stack([matrix, target]), 0.0
    if triangular and len(both):
        both = np.asarray(np.linalg.qr(both, mode="r"))
        both, floor = both[:n], np.sum(both[n:, n] ** 2)
    both = np.pad(both, ((0, min(rows, n) - len(both)), (0, 0)))
    return Quadratic(
        both[:, :n].copy(), both[:, n].copy(), np.float64(floor), n <= _TRIANGULAR_UP_TO
    )


def stacked(errors: Sequence[Quadratic]) -> Quadratic:
    """The errors of many predictions as one, without the rows that their ranks make needless."""
    reduced = []
    for error in errors:
        basis, strengths, _ = np.linalg.svd(error.factor, full_matrices=False)
        basis = basis[:, strengths > 1e-13 * strengths[0]]
        rest = error.offset - basis @ (basis.T @ error.offset)
        reduced.append((basis.T @ error.factor, basis.T @ error.offset, error.floor + rest @ rest))
    rows = max(1, *(len(offset) for _, offset, _ in reduced))
    members = [
        dataclasses.replace(least_squares(factor, offset, rows), floor=floor)
        for factor, offset, floor in reduced
    ]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *members)


def projected_errors(
    strengths: np.ndarray, matrix: np.ndarray, target: np.ndarray, rows: int
) -> dict[str, Quadratic]:
    """The MSPBE and the NEU.

    With √D Φ = UΣVᵀ cut to its rank, pass the diagonal of Σ, Uᵀ√D(Φ − γPΦ) and Uᵀ√D r.
    """
    return {
        "rmspbe": least_squares(matrix, target, rows),
        "neu": least_squares(strengths[:, None] * matrix, strengths * target, rows),
    }


def exact_errors(
    weights: np.ndarray,
    phi: np.ndarray,
    next_phi: np.ndarray,
    reward: np.ndarray,
    values: np.ndarray | None,
) -> dict[str, Quadratic]:
    """Every error, from a row per state or pair of D, Φ, γPΦ, r and, if they exist, the values."""
    rows, seen = len(weights), weights > 0
    root = np.sqrt(weights[seen])
    features, reward = root[:, None] * phi[seen], root * reward[seen]
    residual = features - root[:, None] * next_phi[seen]
    basis, strengths, _ = np.linalg.svd(features, full_matrices=False)
    kept = strengths > RANK_TOLERANCE * strengths[0]
    project = basis[:, kept].T
    errors = projected_errors(strengths[kept], project @ residual, project @ reward, rows)
    errors["rmsbe"] = least_squares(residual, reward, rows)
    if values is not None:
        errors["rmsve"] = least_squares(features, root * values[seen], rows)
    return errors
