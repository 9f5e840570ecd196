"""Arithmetic with twice the digits of a dtype, in which each number is the sum of two floats.

The leading digits come only from products that are exact. So it does no harm if a compiler fuses a
product into a sum.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from gtd_jax.tracing.types import Array


class Pair(NamedTuple):
    """The number `rounded + rest`."""

    rounded: Array
    rest: Array


def single(x: Array) -> Pair:
    """Makes a pair from an ordinary array."""
    return Pair(x, jnp.zeros_like(x))


def as_column(a: Pair) -> Pair:
    """Turns a vector [n] into a column [n, 1]."""
    return Pair(a.rounded[:, None], a.rest[:, None])


def negative(a: Pair) -> Pair:
    return Pair(-a.rounded, -a.rest)


def _exact_sum(x: Array, y: Array) -> Pair:
    """Adds exactly by Dekker's method, which needs the larger term first.

    Knuth's method needs no order, but computes (x + y) − x, which XLA folds to y for a constant x.
    """
    in_order = jnp.abs(x) >= jnp.abs(y)
    larger, smaller = jnp.where(in_order, x, y), jnp.where(in_order, y, x)
    rounded = larger + smaller
    return Pair(rounded, smaller - (rounded - larger))


def plus(a: Pair, b: Pair) -> Pair:
    rounded, error = _exact_sum(a.rounded, b.rounded)
    return _exact_sum(rounded, error + (a.rest + b.rest))


def _halves(x: Array) -> tuple[Array, Array]:
    """Splits x into its leading and trailing digits, so that the leading ones multiply exactly."""
    dtype_info = jnp.finfo(x.dtype)
    leading = lax.reduce_precision(
        lax.stop_gradient(x), dtype_info.nexp, (dtype_info.nmant - 1) // 2
    )
    return leading, x - leading


def times(a: Pair, b: Pair) -> Pair:
    (a1, a2), (b1, b2) = _halves(a.rounded), _halves(b.rounded)
    rounded, error = _exact_sum(a1 * b1, a1 * b2 + a2 * b1)
    return Pair(rounded, error + (a2 * b2 + (a.rounded * b.rest + a.rest * b.rounded)))


def over(a: Pair, b: Pair) -> Pair:
    """Divides a by b."""
    guess = a.rounded / b.rounded
    remainder = plus(a, negative(times(single(guess), b)))
    return _exact_sum(guess, remainder.rounded / b.rounded)


def total(a: Pair, axis: int) -> Pair:
    """Sums along an axis. The terms are first rounded to one coarse grid, where sums are exact."""
    grid = 4 * lax.stop_gradient(jnp.abs(a.rounded).sum(axis, keepdims=True))
    coarse = (grid + a.rounded) - grid
    return _exact_sum(coarse.sum(axis), ((a.rounded - coarse) + a.rest).sum(axis))


def product(matrix: Pair, vector: Pair) -> Pair:
    """Multiplies a matrix by a vector."""
    return total(times(matrix, vector), axis=1)
