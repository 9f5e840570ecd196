"""Sums that stay accurate in float32 over any length of run (Kahan)."""

from typing import NamedTuple

import jax.numpy as jnp

from gtd_jax.tracing.types import Array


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
