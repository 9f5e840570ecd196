"""Errors written out row by row, which skips the zeros of their triangular factors."""

import dataclasses

import jax
import jax.numpy as jnp

from gtd_jax.errors.quadratic import Quadratic
from gtd_jax.problems.problem import Problem
from gtd_jax.tracing.types import Array, Weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Unrolled(Quadratic):
    def __call__(self, theta: Weights) -> Array:
        assert self.factor is not None  # it is triangular
        total = self.floor
        for row in range(self.factor.shape[-2]):
            fitted = jnp.einsum("...j,...j->...", self.factor[..., row, row:], theta[..., row:])
            total = total + (fitted - self.offset[..., row]) ** 2
        return total


def with_unrolled_errors(problem: Problem) -> Problem:
    """The same problem, with errors that take half the work in vector lanes."""
    errors = {
        name: _Unrolled(**vars(error)) if error.triangular else error
        for name, error in problem.errors.items()
    }
    return dataclasses.replace(problem, errors=errors)
