"""The rule for divergence. It looks at predictions and rewards, and never at what is measured."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.learner.spaces import Box
from gtd_jax.learner.sparse import NOT_FINITE
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.problem import Problem
from gtd_jax.tracing.dtypes import is_float, with_raw_keys
from gtd_jax.tracing.trees import tree_index
from gtd_jax.tracing.types import Array, Flag, Tree

FACTOR = 1e6


class Faults(NamedTuple):
    """What went wrong in a run, other than divergence. A flag is None where it cannot be set."""

    bad_experience: Array | None = None  # the problem gave NaN or infinity first
    bad_action: Array | None = None  # the agent chose an action that it may not take
    nothing_scored: Array | None = None  # no step of the run counted towards a metric

    def refuse(self) -> None:
        """Raises where a fault would otherwise be reported as a score, or as divergence."""
        if _is_set(self.bad_action):
            raise ValueError(
                "the agent chose an action that the problem does not have, or that was not "
                "available. Actions are numbered from 0"
            )
        if _is_set(self.nothing_scored):
            raise ValueError(
                "no row of this run has a known return, so it has no return_error. The last rows "
                "of a stream lack one, since too little follows them. Let the run take earlier "
                "rows too, lower the discount, or pass metrics=[] to learn without a score"
            )
        if _is_set(self.bad_experience):
            raise ValueError(
                "the environment, its features or a policy gave NaN or infinity during a run "
                f"({NOT_FINITE})"
            )


def _is_set(flag: Array | None) -> bool:
    return flag is not None and not isinstance(flag, jax.core.Tracer) and bool(flag.any())


class DivergenceCheck(NamedTuple):
    """Compares a run's values with a million times the size that values should have."""

    limit: Array  # one per prediction
    excess: Array  # the most by which a prediction passed it; above 0, or NaN, is divergence
    faults: Faults

    @classmethod
    def start(
        cls, problem: Problem, acts: bool, first: Array, inherited: Array | None = None
    ) -> "DivergenceCheck":
        """Sets the limit before the first step.

        Args:
            problem: Gives the size that values should have.
            acts: Whether the algorithm is an agent, whose actions are checked too.
            first: The size of the initial values, one per prediction.
            inherited: The size of the values of a state that the run goes on from. If it is within
                the limit, it does not raise it, or a run in stages would never diverge. If it is
                beyond, the state comes from a task with larger values, and it sets the scale.
        """
        scale = jnp.fmax(problem.value_scale, jnp.abs(first))
        scale = jnp.where(scale > 0, scale, 1.0)
        if inherited is not None:
            scale = jnp.where(jnp.abs(inherited) > FACTOR * scale, jnp.abs(inherited), scale)
        unset = jnp.bool_(False)
        faults = Faults(None if problem.known_finite else unset, unset if acts else None)
        return cls(FACTOR * lax.stop_gradient(scale), jnp.zeros(()), faults)

    @property
    def diverged(self) -> Array:
        return ~(self.excess <= 0)

    def raised_by(self, t: Transition, weighted: bool) -> "DivergenceCheck":
        """Raises the limit to allow for this reward.

        With `weighted`, a reward whose importance ratio is 0 is never learned, and does not count.
        """
        reward = lax.stop_gradient(jnp.where(t.rho > 0, t.reward, 0) if weighted else t.reward)
        return self._replace(limit=jnp.maximum(self.limit, FACTOR * jnp.abs(reward)))

    def after(
        self, t: Transition, prediction: Array, actions: int | Box | None, live: Flag
    ) -> "DivergenceCheck":
        """Checks a step, and the values at its state. `actions` is how many the problem has."""
        t, prediction = lax.stop_gradient((t, prediction))
        excess = jnp.max(jnp.abs(prediction) - self.limit)
        excess = jnp.maximum(self.excess, excess if live is True else jnp.where(live, excess, 0))
        if isinstance(actions, Box):  # an action that is not finite makes this NaN
            excess += jnp.where(live, jnp.sum(0 * t.need("action")), 0)
        bad_experience, bad_action, _ = self.faults
        if bad_experience is not None:
            leaves = jax.tree.leaves((t.phi, t.next_phi, t.reward, t.rho))
            finite = jnp.isfinite(
                sum(jnp.sum(0 * leaf) for leaf in leaves if is_float(jnp.asarray(leaf)))
            )
            bad_experience |= ~finite & ~self.diverged & live
        if bad_action is not None and isinstance(actions, int):
            action = t.need("action")
            allowed = (action >= 0) & (action < actions)
            allowed &= True if t.available is None else tree_index(t.available, action)
            bad_action |= ~allowed & live
        return DivergenceCheck(self.limit, excess, Faults(bad_experience, bad_action))


def finite_leaves(state: Tree) -> list[Array]:
    """Says for each array of a state whether it holds no NaN or infinity."""
    leaves = map(jnp.asarray, jax.tree.leaves(with_raw_keys(state)))
    return [jnp.isfinite(leaf).all() for leaf in leaves]
