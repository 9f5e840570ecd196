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
from gtd_jax.problems.acting import Interactive, Policies, Position
from gtd_jax.problems.problem import Problem, Step
from gtd_jax.problems.sampling import Index, as_key
from gtd_jax.running.measures import Measure
from gtd_jax.tracing.closures import detached
from gtd_jax.tracing.types import Array, Tree, Weights, Words

Numeric = Mapping[str, Array]  # the hyper-parameters that are traced


class Schedule(NamedTuple):
    """How long to run and when to measure, counted in steps or in episodes.

    Attributes:
        length: Of the run.
        marks: The times after 0 at which curves have a point, or sparing measures are taken.
        counted: Which marks are in the means of sparing measures. None if there are none.
        shown: The points of the curves, among the start and the marks. None for all.
    """

    length: Array | int
    marks: Array
    counted: Array | None = None
    shown: Array | None = None


@dataclasses.dataclass(frozen=True)
class Job:
    """Equal jobs compile to the same program.

    Attributes:
        algorithm: What learns.
        constants: The hyper-parameters that are not traced, as (name, value) pairs.
        code: Fingerprints of the algorithm's functions. A notebook may change what one computes,
            through a global or a helper, and a program from before must not answer for it.
        dense: The update cannot take sparse features.
        commit: An agent's update reads the next action, which must then be the one taken.
        dtypes: Of the learner's state, once they have settled.
        measures: What is reported.
        by_episode: The schedule counts episodes.
        curves: Keep the curves.
    """

    algorithm: Algorithm
    constants: tuple[tuple[str, object], ...]
    code: tuple[tuple[str, str], ...] = ()
    dense: bool = False
    commit: bool = False
    dtypes: tuple[DTypeLike, ...] = ()
    measures: tuple[Measure, ...] = ()
    by_episode: bool = False
    curves: bool = False

    @property
    def closed_loop(self) -> bool:
        return isinstance(self.algorithm, Agent)

    @property
    def first_point(self) -> int:
        """Where curves begin: at the start, unless a measure has no value there."""
        return int(any(measure.of_episodes for measure in self.measures))

    @property
    def entries(self) -> int:
        """How many numbers the measures give together."""
        return sum(math.prod(measure.shape) for measure in self.measures)

    def params(self, hyper: Numeric) -> Params:
        """The algorithm's params, from the numeric ones and the constants."""
        return build(self.algorithm.params, {**hyper, **dict(self.constants)})

    def example(self, problem: Problem, words: Words) -> Transition | None:
        """A first transition, if the learner needs one to start. An agent's action is random."""
        if not self.algorithm.seeded:
            return None

        def uniform(place: Tree, features: Features) -> tuple[Array, Array]:
            actions = cast(Interactive, problem).actions
            return jnp.full(actions, 1 / actions), jnp.full(actions, 1 / actions)

        return self._step(problem, uniform, words, self.first_position(problem, words)).transition

    def init(
        self,
        hyper: Numeric,
        weights: Weights,
        words: Words | None = None,
        example: Transition | None = None,
        theta: Tree = None,
    ) -> LearnerState:
        """From `theta`, or else a problem's initial weights. `words` are those of step 0."""
        algorithm, start = self.algorithm, jnp.asarray(weights) if theta is None else theta
        if words is None or example is None:
            return detached(algorithm.init, self.params(hyper), start)
        for_network, for_learner = jax.random.split(as_key(words[:2]))

        def seeded() -> LearnerState:
            first = start
            if (network := algorithm.network) and theta is None:
                first = network.draw(for_network, example)
                if network.from_linear:
                    first = network.from_linear(jnp.asarray(weights), outputs_for(example))
                network.check(first, example)
            return algorithm.init(self.params(hyper), first, key=for_learner, example=example)

        return detached(seeded)

    def scheduled(self, hyper: Numeric, steps: Index) -> Numeric:
        """The hyper-parameters after so many steps, as an agent's policies change them."""
        changed = dict(hyper)
        for policy in self._policies:
            if policy.schedule:
                changed.update(detached(policy.schedule, self.params(hyper), jnp.asarray(steps)))
        return changed

    def update(self, hyper: Numeric, state: LearnerState, t: Transition) -> LearnerState:
        return detached(self.algorithm.update, self.params(hyper), state, t)

    @property
    def _policies(self) -> tuple[Policy, ...]:
        own = self.algorithm
        return (own.behaviour, own.target) if isinstance(own, Agent) else ()

    def policies(
        self, hyper: Numeric, values: Array, available: Array | None
    ) -> tuple[Array, Array]:
        """An agent's behaviour and target, from its action values."""
        behaviour, target = (p.among(self.params(hyper), values, available) for p in self._policies)
        return behaviour, target

    def first_position(self, problem: Problem, words: Words) -> Tree:
        return cast(Interactive, problem).enter(words) if self.closed_loop else problem.begin(words)

    def weights(self, state: LearnerState) -> Array:
        """θ as a result keeps it: a network's pytree is flattened."""
        return flattened(state.theta) if self.algorithm.network else state.theta

    def predict(self, state: LearnerState, x: Input | Sparse) -> Array:
        return detached(self.algorithm.predict, state, x)

    def experience(
        self, problem: Problem, hyper: Numeric, state: LearnerState, words: Words, position: Tree
    ) -> Step:
        """One step of the environment, under its own behaviour or the agent's."""

        def policies(place: Tree, features: Features) -> tuple[Array, Array]:
            values = self.predict(state, problem.as_input(features))
            available = cast(Interactive, problem).available_at(place)
            if self.algorithm.network:
                available = unmasked(values, available)
            return self.policies(hyper, values, available)

        return self._step(problem, policies, words, position)

    def _step(self, problem: Problem, policies: Policies, words: Words, position: Tree) -> Step:
        if self.closed_loop:
            world, place = cast(Interactive, problem), cast(Position, position)
            step = world.follow(policies, words, place, commit=self.commit, for_agent=True)
        else:
            step = problem.advance(words, position)
        return densify(step) if self.dense else step
