"""Finite MDPs, sampled from the very tables that their exact errors come from."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.errors.network import Gaps
from gtd_jax.errors.quadratic import shortest_root
from gtd_jax.learner.network import Values
from gtd_jax.learner.sparse import Features
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.acting import (
    ACTION,
    NEXT_ACTION,
    OUTCOME,
    RESTART,
    SECOND_OUTCOME,
    Interactive,
    Outcome,
    Position,
)
from gtd_jax.problems.finite import gaps
from gtd_jax.problems.problem import Step, pytree
from gtd_jax.problems.sampling import draw, pick
from gtd_jax.tracing.types import Array, Flag, Words


class Outcomes(NamedTuple):
    """The K things that each action can lead to, all [S, A, K]."""

    probability: Array
    tails: Array
    successor: Array
    terminal: Array
    reward: Array
    discount: Array


class Policy(NamedTuple):
    probability: Array  # [S, A]
    tails: Array
    features: Features  # [S, n]: for action values, the mean over actions


@pytree
class FiniteProblem(Interactive):
    """A finite MDP with a behaviour policy, a target policy and features.

    With G predictions, the tables that differ between them have an axis of length G after those
    that a step indexes, and the results of the exact model have one in front.

    Attributes:
        features: [S, n] or [S, A, n].
        start: [S].
        available: [S, A], or None if every action is.
        visitation: D, [S] or [S, A]: the behaviour's long-run visit frequencies.
    """

    outcomes: Outcomes
    behaviour: Policy
    target: Policy
    ratio: Array
    features: Features
    start: Array
    start_tails: Array
    interest: Array | None
    active: Array | None
    available: Array | None
    visitation: Array
    exact_values: Array
    exact_rate: Array
    mean_start_features: Array

    @property
    def true_values(self) -> np.ndarray:
        """The target policy's values, [S] or [S, A].

        An unvisited state that has none gets inf, and an action that is not available −inf.
        On an average-reward problem they are differential, with a long-run mean of 0.
        """
        self.require("rmsve")
        return self.exact_values

    @property
    def average_reward(self) -> np.ndarray:
        """The target policy's long-run reward per step, on an average-reward problem."""
        if not self.differential:
            raise ValueError(f"{self.name} has no average_reward: it is discounted, or it ends")
        self.require("rmsve")
        return self.exact_rate

    @property
    def start_value(self) -> np.ndarray:
        """The target policy's expected discounted return from the start of an episode."""
        values = np.where(np.isfinite(self.true_values), self.true_values, 0)
        if self.values == "action":
            target = self.target.probability
            values = (values * (np.moveaxis(target, -1, 0) if self.predictions else target)).sum(-1)
        return values @ self.start

    @property
    def td_fixed_point(self) -> np.ndarray:
        """The shortest θ with Aθ = b, in the shape of `initial_weights`."""
        error = self.error("rmspbe")
        members = [
            jax.tree.map(operator.itemgetter(i), error) for i in range(self.predictions or 0)
        ]
        roots = [shortest_root(member) for member in members or [error]]
        if any(root is None for root in roots):
            raise ValueError(f"{self.name} has no TD fixed point: Aθ = b has no solution")
        return np.reshape(roots, np.shape(self.initial_weights))

    def start_features(self, state: Position) -> Array:
        return self.mean_start_features

    def gaps(self, values: Values, bootstrapped: bool) -> Gaps:
        return gaps.gaps(self, values, bootstrapped)

    def start_value_of(self, values: Values, state: Position) -> Array:
        return gaps.start_value(self, values)

    @property
    def noise_width(self) -> int:
        return 6 if self.values == "state" and self.outcomes.tails.shape[-1] > 1 else 4

    @property
    def actions(self) -> int:
        return self.outcomes.tails.shape[1]

    def first_place(self, words: Words) -> Array:
        return draw(self.start_tails, words[RESTART])

    def features_at(self, place: Array) -> Features:
        return pick(self.features, place)

    def available_at(self, place: Array) -> Array | None:
        return pick(self.available, place)

    def act(self, words: Words, place: Array, action: Array) -> Outcome:
        which = draw(self.outcomes.tails, words[OUTCOME], place, action)
        return self.outcome(place, action, which)

    def outcome(self, place: Array, action: Array, which: Array) -> Outcome:
        """One of the K outcomes of an action."""
        row = pick(self.outcomes, place, action, which)
        return Outcome(row.successor, row.reward, row.discount, row.terminal, False)

    def begin(self, words: Words) -> Position:
        place = self.first_place(words)
        return Position(place, draw(self.behaviour.tails, words[ACTION], place), jnp.int32(0))

    def advance(self, words: Words, state: Position) -> Step:
        outcome = self.act(words, state.place, state.action)
        truncated, ended, clock = False, outcome.terminated, state.clock
        if self.time_limit is not None:
            truncated, ended, clock = self.ending(outcome, state.clock)
        place = jnp.where(ended, self.first_place(words), outcome.place)
        action = draw(self.behaviour.tails, words[ACTION], place)

        sample: Any = None
        if self.values == "action":
            sample = action
            if self.time_limit is not None:
                unused = draw(self.behaviour.tails, words[NEXT_ACTION], outcome.place)
                sample = jnp.where(truncated, unused, action)
        elif self.predictions is None:
            other = draw(self.target.tails, words[NEXT_ACTION], state.place)
            word = words[min(SECOND_OUTCOME, self.noise_width - 1)]  # unused with one outcome
            sample = self.outcome(
                state.place, other, draw(self.outcomes.tails, word, state.place, other)
            )
        transition = self.transition(state.place, state.action, outcome, sample, truncated)
        return Step(Position(place, action, clock), transition, ended)

    def transition(
        self, place: Array, action: Array, outcome: Outcome, sample: Any, truncated: Flag
    ) -> Transition:
        """What a learner sees of a step.

        `sample` is the next action for action values, and a second `Outcome` for state values.
        """
        fields: dict[str, Any] = {}
        if self.values == "action" and self.for_networks:
            tables = self.features, self.target.probability, self.behaviour.probability
            ahead = pick(tables, outcome.place)
            fields = self.network_fields(self.features_at(place), action, *ahead, sample)
            fields["trace_rho"] = pick(self.ratio, place, action)
        elif self.values == "action":
            fields["phi"] = pick(self.features, place, action)
            fields["next_phi"] = pick(self.target.features, outcome.place)
            fields["next_phi_behaviour"] = pick(self.behaviour.features, outcome.place)
            fields["next_phi_sampled"] = pick(self.features, outcome.place, sample)
            fields["trace_rho"] = pick(self.ratio, place, action)
        else:
            fields["phi"] = self.as_input(self.features_at(place))
            fields["next_phi"] = self.as_input(self.features_at(outcome.place))
            fields["rho"] = pick(self.ratio, place, action)
            if sample is not None:
                fields["next_phi_sampled"] = self.as_input(self.features_at(sample.place))
                fields["discount_sampled"] = sample.discount
        return Transition(
            reward=outcome.reward,
            discount=outcome.discount,
            target_prob=pick(self.target.probability, place, action),
            behaviour_prob=pick(self.behaviour.probability, place, action),
            interest=pick(self.interest, place),
            active=pick(self.active, place),
            truncated=None if self.time_limit is None else truncated,
            **fields,
        )

    @classmethod
    def aligned(cls, problems: Sequence[Self]) -> Sequence[Self]:
        most = max(problem.outcomes.tails.shape[-1] for problem in problems)

        def widen(table: np.ndarray) -> np.ndarray:
            extra = [(0, most - table.shape[2] if axis == 2 else 0) for axis in range(table.ndim)]
            return np.pad(table, extra)

        return [
            problem
            if problem.outcomes.tails.shape[-1] == most
            else dataclasses.replace(problem, outcomes=jax.tree.map(widen, problem.outcomes))
            for problem in problems
        ]
