"""The static description of a run, and its schedule."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gtd_jax.agents import Agent
from gtd_jax.learner.algorithm import Algorithm, LearnerState
from gtd_jax.learner.network import Input, outputs_for, unmasked
from gtd_jax.learner.params import Params, build
from gtd_jax.learner.sparse import Features, Sparse, densify
from gtd_jax.learner.trainable import flattened
from gtd_jax.learner.transition import Transition
from gtd_jax.policies import Policy
from gtd_jax.problems.acting import Interactive, Policies, ProblemState
from gtd_jax.problems.problem import Problem, Step
from gtd_jax.problems.sampling import Index, as_key
from gtd_jax.running.resolved_metrics import ResolvedMetric
from gtd_jax.tracing.closures import call_with_copies
from gtd_jax.tracing.types import Array, Bits, Tree, Weights

TracedParams = Mapping[str, Array]  # the hyper-parameters that are traced


class Schedule(NamedTuple):
    """How long to run and when to measure, counted in steps or in episodes.

    Attributes:
        length: Of the run.
        eval_times: The times after 0 at which curves have a point, or sparing measures are taken.
        counted: Which marks are in the means of sparing measures. None if there are none.
        shown: The points of the curves, among the start and the marks. None for all.
    """

    length: Array | int
    eval_times: Array
    counted: Array | None = None
    shown: Array | None = None


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """Equal jobs compile to the same program.

    Attributes:
        algorithm: What learns.
        static_params: The hyper-parameters that are not traced, as (name, value) pairs.
        code: Fingerprints of the algorithm's functions. A notebook may change what one computes,
            through a global or a helper, and a program from before must not answer for it.
        dense: The update cannot take sparse features.
        commit: An agent's update reads the next action, which must then be the one taken.
        dtypes: Of the learner's state, once they have settled.
        metrics: What is reported.
        by_episode: The schedule counts episodes.
        curves: Keep the curves.
    """

    algorithm: Algorithm
    static_params: tuple[tuple[str, object], ...]
    code: tuple[tuple[str, str], ...] = ()
    dense: bool = False
    commit: bool = False
    dtypes: tuple[DTypeLike, ...] = ()
    metrics: tuple[ResolvedMetric, ...] = ()
    by_episode: bool = False
    curves: bool = False

    @property
    def closed_loop(self) -> bool:
        return isinstance(self.algorithm, Agent)

    @property
    def first_point(self) -> int:
        """Where curves begin: at the start, unless a measure has no value there."""
        return int(any(metric.of_episodes for metric in self.metrics))

    @property
    def entries(self) -> int:
        """How many numbers the measures give together."""
        return sum(math.prod(metric.shape) for metric in self.metrics)

    def params(self, hyper: TracedParams) -> Params:
        """The algorithm's params, from the numeric ones and the constants."""
        return build(self.algorithm.params, {**hyper, **dict(self.static_params)})

    def example(self, problem: Problem, bits: Bits) -> Transition | None:
        """A first transition, if the learner needs one to start. An agent's action is random."""
        if not self.algorithm.seeded:
            return None

        def uniform(env_state: Tree, features: Features) -> tuple[Array, Array]:
            actions = cast(Interactive, problem).actions
            return jnp.full(actions, 1 / actions), jnp.full(actions, 1 / actions)

        return self._step(
            problem, uniform, bits, self.first_problem_state(problem, bits)
        ).transition

    def init(
        self,
        hyper: TracedParams,
        weights: Weights,
        bits: Bits | None = None,
        example: Transition | None = None,
        theta: Tree = None,
    ) -> LearnerState:
        """From `theta`, or else a problem's initial weights. `bits` are those of step 0."""
        algorithm, start = self.algorithm, jnp.asarray(weights) if theta is None else theta
        if bits is None or example is None:
            return call_with_copies(algorithm.init, self.params(hyper), start)
        for_network, for_learner = jax.random.split(as_key(bits[:2]))

        def seeded() -> LearnerState:
            first = start
            if (network := algorithm.network) and theta is None:
                first = network.draw(for_network, example)
                if network.from_linear:
                    first = network.from_linear(jnp.asarray(weights), outputs_for(example))
                network.check(first, example)
            return algorithm.init(self.params(hyper), first, key=for_learner, example=example)

        return call_with_copies(seeded)

    def scheduled(self, hyper: TracedParams, steps: Index) -> TracedParams:
        """The hyper-parameters after so many steps, as an agent's policies change them."""
        changed = dict(hyper)
        for policy in self._policies:
            if policy.schedule:
                changed.update(
                    call_with_copies(policy.schedule, self.params(hyper), jnp.asarray(steps))
                )
        return changed

    def update(self, hyper: TracedParams, state: LearnerState, t: Transition) -> LearnerState:
        return call_with_copies(self.algorithm.update, self.params(hyper), state, t)

    @property
    def _policies(self) -> tuple[Policy, ...]:
        own = self.algorithm
        return (own.behaviour, own.target) if isinstance(own, Agent) else ()

    def policies(
        self, hyper: TracedParams, values: Array, available: Array | None
    ) -> tuple[Array, Array]:
        """An agent's behaviour and target, from its action values."""
        behaviour, target = (p.among(self.params(hyper), values, available) for p in self._policies)
        return behaviour, target

    def first_problem_state(self, problem: Problem, bits: Bits) -> Tree:
        return (
            cast(Interactive, problem).start_episode(bits)
            if self.closed_loop
            else problem.init_state(bits)
        )

    def weights(self, state: LearnerState) -> Array:
        """θ as a result keeps it: a network's pytree is flattened."""
        return flattened(state.theta) if self.algorithm.network else state.theta

    def predict(self, state: LearnerState, x: Input | Sparse) -> Array:
        return call_with_copies(self.algorithm.predict, state, x)

    def experience(
        self,
        problem: Problem,
        hyper: TracedParams,
        state: LearnerState,
        bits: Bits,
        problem_state: Tree,
    ) -> Step:
        """One step of the environment, under its own behaviour or the agent's."""

        def policies(env_state: Tree, features: Features) -> tuple[Array, Array]:
            values = self.predict(state, problem.as_input(features))
            available = cast(Interactive, problem).available_at(env_state)
            if self.algorithm.network:
                available = unmasked(values, available)
            return self.policies(hyper, values, available)

        return self._step(problem, policies, bits, problem_state)

    def _step(self, problem: Problem, policies: Policies, bits: Bits, problem_state: Tree) -> Step:
        if self.closed_loop:
            world, env_state = cast(Interactive, problem), cast(ProblemState, problem_state)
            step = world.follow(policies, bits, env_state, commit=self.commit, for_agent=True)
        else:
            step = problem.behaviour_step(bits, problem_state)
        return densify(step) if self.dense else step
