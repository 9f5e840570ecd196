"""Squared errors of linear weights, factored once on the host in float64."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks.machine import fits_memory
from gtd_jax.learner.sparse import Sparse
from gtd_jax.numerics.products import product, upper_product
from gtd_jax.tracing.types import Array, Weights

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# With each feature scaled to length 1, singular values of √D Φ below this share of the largest
# count as 0. Rounding dependent features to float32 leaves about 1e-7, so they stay dependent.
RANK_TOLERANCE = 1e-6
_TRIANGULAR_UP_TO = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quadratic:
    """The squared error ‖factor · inputs · θ − offset‖² + floor, as a function of θ.

    In this form, rounding cannot make it negative. With many predictions, every array has a
    leading axis for them.

    Attributes:
        factor: [rows, m], or None for the identity.
        offset: [rows].
        floor: A scalar part of the error that no weights can remove.
        inputs: [m, n], or None for the identity. It keeps sparse features sparse.
        triangular: Whether the factor is small and upper triangular.
    """

    factor: Array | None
    offset: Array
    floor: Array
    inputs: Sparse | None = None
    triangular: bool = dataclasses.field(default=False, metadata={"static": True})

    def __call__(self, theta: Weights) -> Array:
        if self.inputs is not None:
            sparse_product = jnp.vectorize(
                lambda indices, values, weights: (values * weights[indices]).sum(-1),
                signature="(m,k),(m,k),(n)->(m)",
            )
            theta = sparse_product(self.inputs.indices, self.inputs.values, theta)
        if self.factor is not None:
            theta = (upper_product if self.triangular else product)(self.factor, theta)
        gap = theta - self.offset
        return jnp.einsum("...i,...i->...", gap, gap, precision="highest") + self.floor

    @property
    def entries(self) -> int:
        """How many entries factor · inputs would have as a dense matrix."""
        if self.inputs is not None:
            return self.offset.size * self.inputs.size
        return np.size(self.factor)

    def matrix(self) -> np.ndarray:
        """Returns factor · inputs as one array, for an error of one prediction."""
        if self.inputs is None:
            return np.asarray(self.factor)
        size = 8 * len(self.offset) * self.inputs.size
        fits_memory(size, "the error as a dense matrix", "Use fewer features")
        rows = as_matrix(self.inputs)
        return rows.toarray() if self.factor is None else self.factor @ rows


def as_matrix(features: Sparse) -> "csr_array":
    """Converts [..., n] sparse features to a float64 SciPy array, with the leading axes merged."""
    from scipy.sparse import coo_array  # slow to import, and only needed here

    values = np.asarray(features.values, np.float64).reshape(-1, features.values.shape[-1])
    entries = values.ravel(), (np.indices(values.shape)[0].ravel(), np.ravel(features.indices))
    return coo_array(entries, shape=(len(values), features.size)).tocsr()


def from_matrix(matrix: "csr_array") -> Sparse:
    """Converts a SciPy array to `Sparse`, and pads its shorter rows with zeros."""
    counts = np.diff(matrix.indptr)
    filled = np.arange(max(1, counts.max(initial=0))) < counts[:, None]
    indices = np.zeros(filled.shape, np.int32)
    values = np.zeros(filled.shape)
    indices[filled] = matrix.indices
    values[filled] = matrix.data
    return Sparse(indices, values, matrix.shape[1])


def on_columns(error: Quadratic, columns: np.ndarray, size: int) -> Quadratic:
    """Turns an error of the weights in `columns` into an error of all `size` weights."""
    if len(columns) == size:
        return error
    selection = Sparse(columns.astype(np.int32)[:, None], np.ones((len(columns), 1)), size)
    return dataclasses.replace(error, inputs=selection, triangular=False)


def column_lengths(matrix: np.ndarray) -> np.ndarray:
    """Returns the length of each column, or 1 for a column of zeros.

    Dividing by these keeps a matrix's rank from depending on the features' units.
    """
    lengths = np.sqrt(np.asarray((matrix * matrix).sum(axis=0)))
    return np.where(lengths > 0, lengths, 1)


def least_squares(matrix: np.ndarray, target: np.ndarray, rows: int) -> Quadratic:
    """Builds ‖matrix θ − target‖².

    `rows` is an upper bound on the matrix's rows. The result's shape depends on that bound and on
    the number of weights, and not on how many rows the matrix really has.
    """
    n = matrix.shape[1]
    triangular = n <= _TRIANGULAR_UP_TO or len(matrix) > n
    augmented = np.column_stack([matrix, target])
    floor = 0.0
    if triangular and len(augmented):
        augmented = np.asarray(np.linalg.qr(augmented, mode="r"))
        floor = np.sum(augmented[n:, n] ** 2)
        augmented = augmented[:n]
    augmented = np.pad(augmented, ((0, min(rows, n) - len(augmented)), (0, 0)))
    factor = augmented[:, :n].copy()
    offset = augmented[:, n].copy()
    return Quadratic(factor, offset, np.float64(floor), triangular=n <= _TRIANGULAR_UP_TO)


def stacked(errors: Sequence[Quadratic]) -> Quadratic:
    """Stacks the errors of many predictions, with only as many rows as the highest rank needs."""
    reduced = []
    for error in errors:
        factor = np.asarray(error.factor)
        basis, singular_values, _ = np.linalg.svd(
            factor / column_lengths(factor), full_matrices=False
        )
        basis = basis[:, singular_values > 1e-13 * singular_values[0]]
        residual = error.offset - basis @ (basis.T @ error.offset)
        reduced.append(
            (basis.T @ factor, basis.T @ error.offset, error.floor + residual @ residual)
        )
    rows = max(1, *(len(offset) for _, offset, _ in reduced))
    inputs = errors[0].inputs
    members = [
        dataclasses.replace(least_squares(factor, offset, rows), floor=floor, inputs=inputs)
        for factor, offset, floor in reduced
    ]
    stacked_error = jax.tree.map(lambda *leaves: np.stack(leaves), *members)
    return dataclasses.replace(stacked_error, triangular=errors[0].triangular)


def shortest_root(error: Quadratic) -> np.ndarray | None:
    """Finds the shortest θ at which an error of one prediction is 0, or None if it never is."""
    factor = np.asarray(error.factor)
    offset = np.asarray(error.offset)
    lengths = column_lengths(factor)
    left, singular_values, right = np.linalg.svd(factor / lengths, full_matrices=False)
    kept = singular_values > 1e-12 * singular_values[0]
    coordinates = left[:, kept].T @ offset
    if np.linalg.norm(left[:, kept] @ coordinates - offset) > 1e-6 * np.linalg.norm(offset):
        return None
    # The shortest solution lies in the span of the rows. QR is accurate with the longest first.
    order = np.argsort(-lengths)
    span, triangle = np.linalg.qr((right[kept] * lengths).T[order])
    theta = (span @ np.linalg.solve(triangle.T, coordinates / singular_values[kept]))[
        np.argsort(order)
    ]
    return theta if error.inputs is None else theta @ as_matrix(error.inputs)
