"""The inverse of a ridge plus a growing sum of outer products, accurate in float32.

A small ridge makes the inverse huge in the directions that no data has reached, and their rounding
errors would swamp all the other directions. Factored forms (QR, Bierman's UD) delay that only a
little, as the matrix is not symmetric. So the inverse is kept as a `Pair`, with twice the digits.
"""

from typing import NamedTuple

import jax.numpy as jnp

from gtd_jax.numerics.pairs import (
    Pair,
    as_column,
    negative,
    over,
    plus,
    product,
    single,
    times,
    total,
)
from gtd_jax.tracing.types import Array, Scalar, Weights


class Inverse(NamedTuple):
    """The inverse of a matrix A, stored as A⁻¹ = matrix + diag(waiting).

    Attributes:
        matrix: Shape [n, n], with zeros for the features that have not been seen.
        waiting: Shape [n]. It is 1 / ridge for those features, and 0 for the others.
    """

    matrix: Pair
    waiting: Array

    @classmethod
    def of_ridge(cls, ridge: Scalar, theta: Weights) -> "Inverse":
        """Makes the inverse of ridge·I, with the size and dtype of `theta`."""
        return cls(
            single(jnp.zeros_like(theta, shape=2 * theta.shape)), jnp.full_like(theta, 1 / ridge)
        )

    def plus(self, u: Array, v: Array, weight: Scalar | None = None) -> tuple["Inverse", Array]:
        """Returns (A + uvᵀ)⁻¹ and its product with u, by the Sherman-Morrison formula.

        A `weight` multiplies u in twice the digits, so that rounding does not change its direction.
        """
        dtype = self.waiting.dtype
        left, right = single(jnp.asarray(u, dtype)), single(jnp.asarray(v, dtype))
        if weight is not None:
            left = times(left, single(jnp.asarray(weight, dtype).reshape(())))
        # A ridge smaller than the rounding error of its feature's square is raised to that size.
        squares = jnp.maximum(left.rounded**2, right.rounded**2)
        min_ridge = squares * (jnp.finfo(dtype).eps / 8)
        entering = jnp.where(
            squares > 0, self.waiting / jnp.maximum(1, min_ridge * self.waiting), 0
        )
        diagonal = jnp.eye(len(squares), dtype=dtype) * entering
        old = self.matrix._replace(rounded=self.matrix.rounded + diagonal)

        column = product(old, left)
        row = total(times(as_column(right), old), axis=0)
        gain = over(column, plus(single(jnp.ones((), dtype)), total(times(row, left), axis=0)))
        new = plus(old, negative(times(as_column(gain), row)))
        return Inverse(new, jnp.where(squares > 0, 0, self.waiting)), gain.rounded

    def times(self, vector: Pair) -> Array:
        """A⁻¹ times a vector."""
        return product(self.matrix, vector).rounded + self.waiting * vector.rounded

    def widened(self, amount: Scalar) -> "Inverse":
        """A⁻¹ + amount · I."""
        eye = jnp.eye(len(self.waiting), dtype=self.waiting.dtype)
        return self._replace(matrix=plus(self.matrix, single(eye * jnp.asarray(amount, eye.dtype))))
