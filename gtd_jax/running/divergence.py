"""The rule for divergence. It looks at predictions and rewards, and never at what is measured."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.learner.functions import linear_values
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.sparse import NOT_FINITE, as_array, as_features
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.problem import Problem
from gtd_jax.running.adapters import Adapter, Example
from gtd_jax.running.collectors import actions_of
from gtd_jax.running.spec import RunSpec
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
                "of a recording lack one, since too little follows them. Let the run take earlier "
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
    began_finite: list[Array]  # for each array that is watched

    @classmethod
    def start(
        cls,
        spec: RunSpec,
        problem: Problem,
        problem_state: Tree,
        example: Example,
        fresh: Tree,
        state: Tree,
    ) -> "DivergenceCheck":
        """Sets the limit before the first step, by the values of a `fresh` state.

        The run begins with `state`, which may be an earlier run's. If its values are within the
        limit, they do not raise it, or a run in stages would never diverge. If they are beyond,
        they come from a task with larger values, and set the scale.
        """
        adapter = spec.adapter

        def size(state: Tree) -> Array:
            if adapter.linear and adapter.values:
                phi = as_array(problem.start_features(problem_state))
                return jnp.abs(jnp.einsum("...i,...i->...", phi, adapter.values(state).weights))
            # Other values start at about 1 in any units.
            return jnp.abs(_in_use(adapter, problem, state, example.observation)).max(initial=1)

        scale = jnp.fmax(problem.value_scale, size(fresh))
        scale = jnp.where(scale > 0, scale, 1.0)
        if state is not fresh:
            inherited = size(state)
            scale = jnp.where(inherited > FACTOR * scale, inherited, scale)
        faults = Faults(
            bad_experience=None if problem.known_finite else jnp.bool_(False),
            bad_action=jnp.bool_(False) if spec.collector.acts else None,
        )
        limit = FACTOR * lax.stop_gradient(scale)
        return cls(limit, jnp.zeros(()), faults, _finite(adapter.watched(fresh)))

    @property
    def diverged(self) -> Array:
        return ~(self.excess <= 0)

    def after(
        self, spec: RunSpec, problem: Problem, old: Tree, new: Tree, t: Transition, live: Flag
    ) -> "DivergenceCheck":
        """Checks a step from the state `old` to `new`, and the values where it began."""

        def check(t: Transition) -> DivergenceCheck:
            return self._after_transition(spec, problem, old, new, t, live)

        if spec.collector.envs is None:
            return check(t)
        worst = jax.tree.map(lambda by_copy: by_copy.max(axis=0), jax.vmap(check)(t))
        return worst._replace(began_finite=self.began_finite)

    def _after_transition(
        self, spec: RunSpec, problem: Problem, old: Tree, new: Tree, t: Transition, live: Flag
    ) -> "DivergenceCheck":
        values = _checked_values(spec.adapter, problem, old, new, t)
        t, values = lax.stop_gradient((t, values))
        limit = self.limit
        ignores_policy = spec.adapter.algorithm.ignores_policy
        # Otherwise the problem's scale already allows for every reward that can be learned.
        if ignores_policy or not (spec.collector.follows_target and problem.known_finite):
            reward = t.reward if ignores_policy else jnp.where(t.rho > 0, t.reward, 0)
            limit = jnp.maximum(limit, FACTOR * jnp.abs(reward))
        excess = jnp.max(jnp.abs(values) - limit)
        excess = jnp.maximum(self.excess, excess if live is True else jnp.where(live, excess, 0))
        actions = actions_of(problem)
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
        return self._replace(limit=limit, excess=excess, faults=Faults(bad_experience, bad_action))

    def verdict(self, spec: RunSpec, state: Tree) -> tuple[Array, Faults]:
        """Whether a run that ends with this state has diverged, and its faults."""
        pairs = zip(self.began_finite, _finite(spec.adapter.watched(state)), strict=True)
        diverged = self.diverged | jnp.array([began & ~still for began, still in pairs], bool).any()
        if (bad_action := self.faults.bad_action) is None:
            return diverged, self.faults
        # Under `jit` nothing can raise, so a bad action counts as divergence too.
        return diverged | bad_action, self.faults._replace(bad_action=bad_action & ~diverged)


def _checked_values(
    adapter: Adapter, problem: Problem, old: Tree, new: Tree, t: Transition
) -> Array:
    """The values at a step's state. Any but linear ones are from before it, which cost nothing."""
    if not (adapter.linear and adapter.values):
        return _in_use(adapter, problem, old, t.phi, t.action)
    phi = t.phi if t.action is None else as_features(tree_index(t.phi, t.action))
    return linear_values(lax.stop_gradient(adapter.values(new).weights), phi)


def _in_use(
    adapter: Adapter, problem: Problem, state: Tree, observation: Tree, action: Array | None = None
) -> Array:
    """Of action values, the highest and that of the action taken. Any other may be a mask."""
    if adapter.values is None:
        return jnp.zeros(1)
    values = jnp.ravel(adapter.values(state)(observation))
    if len(values) == 1 or problem.predictions:
        return values
    if len(values) == actions_of(problem):
        taken = [] if action is None else [tree_index(values, action)]
        values = jnp.stack([values.max(), *taken])
    return jnp.where(values == -jnp.inf, 0, values)


def _finite(arrays: Tree) -> list[Array]:
    """Says for each array whether it holds no NaN or infinity."""
    leaves = map(jnp.asarray, jax.tree.leaves(with_raw_keys(arrays)))
    return [jnp.isfinite(leaf).all() for leaf in leaves if is_float(leaf)]
