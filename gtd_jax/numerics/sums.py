"""Sums that stay accurate in float32 over any length of run (Kahan)."""

from typing import NamedTuple

import jax.numpy as jnp

from gtd_jax.tracing.types import Array, Flag


class Sum(NamedTuple):
    total: Array
    excess: Array  # what rounding has added to the total

    @classmethod
    def zero(cls, *shape: int) -> "Sum":
        return cls(jnp.zeros(shape), jnp.zeros(shape))

    def plus(self, value: Array) -> "Sum":
        increment = value - self.excess
        total = self.total + increment
        return Sum(total, (total - self.total) - increment)

    def plus_unbounded(self, value: Array) -> "Sum":
        """Like `plus`, but an infinite total stays so, and does not turn into NaN."""
        total, excess = self.plus(value)
        return Sum(total, jnp.where(jnp.isfinite(excess), excess, 0))


class Mean(NamedTuple):
    """The sum of some values, and how many they are."""

    sum: Sum
    size: Sum

    @classmethod
    def empty(cls, *shape: int) -> "Mean":
        return cls(Sum.zero(*shape), Sum.zero())

    def plus(self, value: Array, counts: Flag) -> "Mean":
        one = jnp.asarray(counts, self.size.total.dtype)
        return Mean(self.sum.plus_unbounded(jnp.where(counts, value, 0)), self.size.plus(one))

    def value(self, default: Array) -> Array:
        """The mean, or `default` if there are no values."""
        count = self.size.total
        return jnp.where(count > 0, self.sum.total / jnp.maximum(count, 1), default)
