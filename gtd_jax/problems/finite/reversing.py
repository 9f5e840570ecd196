"""A finite problem whose task changes during a run."""

import dataclasses
from typing import Self

import jax.numpy as jnp
import numpy as np

from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.problem import Problem, pytree
from gtd_jax.tracing.types import Array

NEVER = 2**31 - 1


@pytree
class ReversingProblem(FiniteProblem):
    """After so many steps every reward changes its sign, and so do the true values."""

    reverses_after: Array

    def as_of(self, steps_done: Array) -> Self:
        sign = jnp.where(steps_done < self.reverses_after, 1.0, -1.0)
        return dataclasses.replace(
            self,
            outcomes=self.outcomes._replace(reward=sign * self.outcomes.reward),
            errors={
                name: dataclasses.replace(error, offset=sign * error.offset)
                for name, error in self.errors.items()
            },
            exact_values=sign * self.exact_values,
            exact_rate=sign * self.exact_rate,
        )


def reversing(problem: Problem, steps: int) -> ReversingProblem:
    """The problem with its rewards reversed after `steps`. Its recipe no longer holds."""
    assert isinstance(problem, FiniteProblem)
    changes = {"recipe": None, "reverses_after": np.int32(steps)}
    return ReversingProblem(**{**vars(problem), **changes})
