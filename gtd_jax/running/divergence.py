"""The rule for divergence. It looks at predictions and rewards, and never at what is measured."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.learner.sparse import NOT_FINITE
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.problem import Problem
from gtd_jax.tracing.dtypes import is_float
from gtd_jax.tracing.types import Array, Flag

FACTOR = 1e6


class DivergenceCheck(NamedTuple):
    """Holds a run's values against a million times the size that values should have."""

    limit: Array  # one per prediction
    excess: Array  # the most by which a prediction passed it; above 0, or NaN, is divergence
    bad_experience: Array | None  # the problem gave NaN or infinity first; None where it cannot

    @classmethod
    def start(
        cls, problem: Problem, first: Array, inherited: Array | None = None
    ) -> "DivergenceCheck":
        """`first` is the size of the initial values, one per prediction.

        `inherited` is that of a state which the run goes on from. Within the limit, it does not
        raise it, or a run in stages would never diverge. Beyond, it comes from a larger task.
        """
        scale = jnp.fmax(problem.value_scale, jnp.abs(first))
        scale = jnp.where(scale > 0, scale, 1.0)
        if inherited is not None:
            scale = jnp.where(jnp.abs(inherited) > FACTOR * scale, jnp.abs(inherited), scale)
        bad_experience = None if problem.known_finite else jnp.bool_(False)
        return cls(FACTOR * lax.stop_gradient(scale), jnp.zeros(()), bad_experience)

    @property
    def diverged(self) -> Array:
        return ~(self.excess <= 0)

    def raised_by(self, t: Transition, weighted: bool) -> "DivergenceCheck":
        """With room for this reward. `weighted` says that one whose ratio is 0 is never learned."""
        reward = lax.stop_gradient(jnp.where(t.rho > 0, t.reward, 0) if weighted else t.reward)
        return self._replace(limit=jnp.maximum(self.limit, FACTOR * jnp.abs(reward)))

    def after(self, t: Transition, prediction: Array, live: Flag) -> "DivergenceCheck":
        """Having seen the values at this step's state."""
        t, prediction = lax.stop_gradient((t, prediction))
        excess = jnp.max(jnp.abs(prediction) - self.limit)
        excess = excess if live is True else jnp.where(live, excess, 0)
        bad_experience = self.bad_experience
        if bad_experience is not None:
            given = jax.tree.leaves((t.phi, t.next_phi, t.reward, t.rho))
            finite = jnp.isfinite(
                sum(jnp.sum(0 * leaf) for leaf in given if is_float(jnp.asarray(leaf)))
            )
            bad_experience |= ~finite & ~self.diverged & live
        return DivergenceCheck(self.limit, jnp.maximum(self.excess, excess), bad_experience)


def refuse_bad_experience(bad_experience: Array | None) -> None:
    """Raise where bad experience would otherwise be reported as the learner's divergence."""
    if (
        bad_experience is not None
        and not isinstance(bad_experience, jax.core.Tracer)
        and bad_experience.any()
    ):
        raise ValueError(
            "the environment, its features or a policy gave NaN or infinity during a run "
            f"({NOT_FINITE})"
        )
