"""The static description of a run, and its schedule."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax.typing import DTypeLike

from gtd_jax.agents import Agent
from gtd_jax.learner.algorithm import Algorithm, LearnerState
from gtd_jax.learner.params import Params, build
from gtd_jax.learner.sparse import Features, densify
from gtd_jax.learner.transition import Transition
from gtd_jax.policies import Policy
from gtd_jax.problems.acting import Interactive, Position
from gtd_jax.problems.problem import Problem, Step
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

    def params(self, hyper: Numeric) -> Params:
        """The algorithm's params, from the numeric ones and the constants."""
        return build(self.algorithm.params, {**hyper, **dict(self.constants)})

    def init(self, hyper: Numeric, weights: Weights) -> LearnerState:
        return detached(self.algorithm.init, self.params(hyper), jnp.asarray(weights))

    def update(self, hyper: Numeric, state: LearnerState, t: Transition) -> LearnerState:
        return detached(self.algorithm.update, self.params(hyper), state, t)

    def policies(
        self, hyper: Numeric, values: Array, available: Array | None
    ) -> tuple[Array, Array]:
        """An agent's behaviour and target, from its action values."""

        def probabilities(policy: Policy) -> Array:
            own = values if available is None else jnp.where(available, values, -jnp.inf)
            chances = jnp.asarray(detached(policy.probabilities, self.params(hyper), own), float)
            if available is None:
                return chances
            chances = jnp.where(available & (chances > 0), chances, 0)
            chances = jnp.where(chances.any(), chances, available)
            return chances / chances.sum()

        agent = cast(Agent, self.algorithm)
        return probabilities(agent.behaviour), probabilities(agent.target)

    def first_position(self, problem: Problem, words: Words) -> Tree:
        return cast(Interactive, problem).enter(words) if self.closed_loop else problem.begin(words)

    def experience(
        self, problem: Problem, hyper: Numeric, theta: Weights, words: Words, position: Tree
    ) -> Step:
        """One step of the environment, under its own behaviour or the agent's."""
        if self.closed_loop:
            world = cast(Interactive, problem)

            def policies(place: Tree, features: Features) -> tuple[Array, Array]:
                return self.policies(hyper, features @ theta, world.available_at(place))

            step = world.follow(policies, words, cast(Position, position), commit=self.commit)
        else:
            step = problem.advance(words, position)
        return densify(step) if self.dense else step
