"""Finite MDPs, sampled from the very tables that their exact errors come from."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.errors.evaluator import Evaluator
from gtd_jax.errors.model import ModelEvaluator
from gtd_jax.errors.quadratic import shortest_root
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
    ProblemState,
)
from gtd_jax.problems.problem import Step, pytree
from gtd_jax.problems.sampling import draw
from gtd_jax.results.bounds import Bounds
from gtd_jax.tracing.trees import tree_index
from gtd_jax.tracing.types import Array, Bits, Flag


class Outcomes(NamedTuple):
    """The K possible outcomes of each action in each state. Every array is [S, A, K]."""

    probability: Array
    tails: Array
    successor: Array
    terminal: Array
    reward: Array
    discount: Array


class TabularPolicy(NamedTuple):
    """A policy's probabilities, with the tables that are computed from them ahead."""

    probability: Array  # [S, A]
    tails: Array  # the same probabilities, in the form that `draw` reads
    features: Features  # [S, n] means over the actions; None for state values


@pytree
class FiniteProblem(Interactive):
    """Holds a finite MDP with its policies and features, and knows its exact values and errors.

    The built-in problems, `from_arrays` and `from_gymnasium` make one. It has the attributes of a
    `Problem`, those below, and the properties `true_values`, `start_value`, `average_reward` and
    `td_fixed_point`.

    The shapes below are for one prediction. With G predictions, a table that differs between them
    has one more axis, of length G. It comes after the axes that a step indexes, as in [S, A, G],
    but first in the results of the exact model, as in the [G, S] of `visitation`.

    Attributes:
        outcomes: The probability, successor, reward, discount and terminal flag of each of the K
            outcomes of an action, all [S, A, K].
        behaviour: The policy that acts. Its `probability` is [S, A].
        target: The policy whose values are learned. Its `probability` is [S, A].
        ratio: [S, A] importance ratios. They are 0 in inactive states, and for actions that the
            behaviour never takes.
        features: [S, n] for state values, or [S, A, n] for action values.
        start: [S] probabilities of an episode's first state.
        start_tails: The same probabilities, in the form that sampling reads.
        interest: [S] interest for emphatic learners, or None if none was given.
        active: [S] mask of the states that are learned in, or None for all.
        available: [S, A] mask of the actions that can be taken, or None for all.
        visitation: D, the behaviour policy's long-run visit frequencies, [S] or [S, A].
        exact_values: The array behind `true_values`, which first checks that the values exist.
        exact_rate: The number behind `average_reward`, which first checks that it exists.
        mean_start_features: [n] mean features at an episode's start, under the target policy.

    Examples:
        >>> import gtd_jax as gtd
        >>> walk = gtd.problems.random_walk("dependent")
        >>> walk.visitation.round(2).tolist()
        [0.11, 0.22, 0.33, 0.22, 0.11]
        >>> walk.true_values.shape, walk.td_fixed_point.shape
        ((5,), (3,))
    """

    outcomes: Outcomes
    behaviour: TabularPolicy
    target: TabularPolicy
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
        """The target policy's values.

        On an average-reward problem they are differential values, with a long-run mean of 0.

        Returns:
            [S] state values or [S, A] action values, after an axis of length G if there are G
            predictions. An unvisited state that has no value gets inf, and an action that is not
            available gets −inf.

        Raises:
            ValueError: If the values do not exist. At discount 1, the target policy may collect
                rewards forever, or have no single average reward.
        """
        self.require("rmsve")
        return self.exact_values

    @property
    def average_reward(self) -> np.ndarray:
        """The target policy's long-run reward per step, on an average-reward problem.

        Returns:
            A scalar, or [G] with G predictions.

        Raises:
            ValueError: If the problem is discounted or ends, or if the target policy can get
                caught in several closed sets of states, and so has no single rate.
        """
        if not self.differential:
            raise ValueError(f"{self.name} has no average_reward: it is discounted, or it ends")
        self.require("rmsve")
        return self.exact_rate

    @property
    def start_value(self) -> np.ndarray:
        """The target policy's expected discounted return from the start of an episode.

        Returns:
            The mean of `true_values` at the start: a scalar, or [G] with G predictions.

        Raises:
            ValueError: If the true values do not exist.
        """
        values = np.where(np.isfinite(self.true_values), self.true_values, 0)
        if self.values == "action":
            target = self.target.probability
            values = (values * (np.moveaxis(target, -1, 0) if self.predictions else target)).sum(-1)
        return values @ self.start

    @property
    def td_fixed_point(self) -> np.ndarray:
        """The weights at which the expected TD(0) update is zero.

        Returns:
            The shortest θ with Aθ = b, in the shape of `initial_weights`.

        Raises:
            ValueError: If Aθ = b has no solution, or the true values do not exist.
        """
        error = self.error("rmspbe")
        members = [
            jax.tree.map(operator.itemgetter(i), error) for i in range(self.predictions or 0)
        ]
        roots = [shortest_root(member) for member in members or [error]]
        if any(root is None for root in roots):
            raise ValueError(f"{self.name} has no TD fixed point: Aθ = b has no solution")
        return np.reshape(roots, np.shape(self.initial_weights))

    @property
    def reward_bounds(self) -> tuple[Bounds, Bounds]:
        def extremes(outcomes: np.ndarray) -> Bounds:
            rewards = np.asarray(self.outcomes.reward)[outcomes]
            return (float(rewards.min()), float(rewards.max())) if rewards.size else (0, 0)

        possible = np.asarray(self.outcomes.probability) > 0
        return extremes(possible & ~np.asarray(self.outcomes.terminal)), extremes(possible)

    def start_features(self, state: ProblemState) -> Array:
        return self.mean_start_features

    def nonlinear_evaluator(self) -> Evaluator:
        return ModelEvaluator(
            encoder=self.encoder,
            features=self.features,
            by_action=self.values == "action",
            dynamics=self.outcomes,
            start=self.start,
            behaviour=self.behaviour.probability,
            target=self.target.probability,
            visitation=self.visitation,
            true_values=self.exact_values,
        )

    @property
    def bits_width(self) -> int:
        return 6 if self.values == "state" and self.outcomes.tails.shape[-1] > 1 else 4

    @property
    def actions(self) -> int:
        return self.outcomes.tails.shape[1]

    def env_reset(self, bits: Bits) -> Array:
        return draw(self.start_tails, bits[RESTART])

    def features_at(self, env_state: Array) -> Features:
        return tree_index(self.features, env_state)

    @property
    def masks_actions(self) -> bool:
        return self.available is not None

    def available_at(self, env_state: Array) -> Array | None:
        return tree_index(self.available, env_state)

    def interest_at(self, env_state: Array) -> Array | None:
        return tree_index(self.interest, env_state)

    def behaviour_action(self, bits: Bits, state: ProblemState) -> Array:
        return state.action

    def objective(self, policy: Array) -> Array:
        """Computes the objective of off-policy actor-critics, J = Σ d(s) i(s) v(s).

        d is the behaviour's share of visits to a state, i the interest, and v the policy's value.

        Args:
            policy: The probabilities of the actions, [S, A].

        Returns:
            J, a scalar. It sums the rewards of the first 2²⁰ steps.
        """
        outcomes = self.outcomes
        states = len(self.start)
        chances = policy[..., None] * outcomes.probability
        rewards = jnp.where(chances > 0, chances * outcomes.reward, 0).sum(axis=(1, 2))
        moves = jnp.zeros((states, states)).at[
            jnp.arange(states)[:, None, None], outcomes.successor
        ]

        def doubled(_: Array, horizon: tuple[Array, Array]) -> tuple[Array, Array]:
            values, moves = horizon
            return values + moves @ values, moves @ moves

        # Unlike a linear solve, this runs on the native back end, and is never singular.
        values, _ = jax.lax.fori_loop(
            0, 20, doubled, (rewards, moves.add(chances * outcomes.discount))
        )
        return values @ (self.visitation * (1 if self.interest is None else self.interest))

    def env_step(self, bits: Bits, env_state: Array, action: Array) -> Outcome:
        outcome_index = draw(self.outcomes.tails, bits[OUTCOME], env_state, action)
        return self.outcome(env_state, action, outcome_index)

    def outcome(self, env_state: Array, action: Array, outcome_index: Array) -> Outcome:
        """Looks up one of the K outcomes of an action."""
        row = tree_index(self.outcomes, env_state, action, outcome_index)
        return Outcome(row.successor, row.reward, row.discount, row.terminal, False)

    def init_state(self, bits: Bits) -> ProblemState:
        env_state = self.env_reset(bits)
        return ProblemState(
            env_state, draw(self.behaviour.tails, bits[ACTION], env_state), jnp.int32(0)
        )

    def behaviour_step(self, bits: Bits, state: ProblemState) -> Step:
        outcome = self.env_step(bits, state.env_state, state.action)
        truncated = False
        ended = outcome.terminated
        episode_step = state.episode_step
        if self.time_limit is not None:
            truncated, ended, episode_step = self.apply_time_limit(outcome, state.episode_step)
        env_state = jnp.where(ended, self.env_reset(bits), outcome.env_state)
        action = draw(self.behaviour.tails, bits[ACTION], env_state)

        sample: Array | Outcome | None = None
        if self.values == "action":
            sample = action
            if self.time_limit is not None:
                action_at_truncation = draw(
                    self.behaviour.tails, bits[NEXT_ACTION], outcome.env_state
                )
                sample = jnp.where(truncated, action_at_truncation, action)
        elif self.predictions is None:
            second_action = draw(self.target.tails, bits[NEXT_ACTION], state.env_state)
            second_bits = bits[min(SECOND_OUTCOME, self.bits_width - 1)]  # unused with one outcome
            sample = self.outcome(
                state.env_state,
                second_action,
                draw(self.outcomes.tails, second_bits, state.env_state, second_action),
            )
        transition = self.transition(state.env_state, state.action, outcome, sample, truncated)
        return Step(ProblemState(env_state, action, episode_step), transition, ended)

    def transition(
        self,
        env_state: Array,
        action: Array,
        outcome: Outcome,
        sample: Array | Outcome | None,
        truncated: Flag,
    ) -> Transition:
        """Builds the transition that a learner sees of a step.

        `sample` is the next action for action values, and a second `Outcome` for state values.
        """
        ratio = tree_index(self.ratio, env_state, action)
        successor = outcome.env_state
        fields: dict[str, Any] = {
            "reward": outcome.reward,
            "discount": outcome.discount,
            "target_prob": tree_index(self.target.probability, env_state, action),
            "behaviour_prob": tree_index(self.behaviour.probability, env_state, action),
            "interest": self.interest_at(env_state),
            "active": tree_index(self.active, env_state),
            "truncated": None if self.time_limit is None else truncated,
            "rho" if self.values == "state" else "trace_rho": ratio,
        }
        if self.values == "action" and self.encoder.linear:
            assert not isinstance(sample, Outcome | None)
            # The tables hold what the encoder would compute, and looking it up is much faster.
            return Transition(
                phi=tree_index(self.features, env_state, action),
                next_phi=tree_index(self.target.features, successor),
                next_phi_behaviour=tree_index(self.behaviour.features, successor),
                next_phi_sampled=tree_index(self.features, successor, sample),
                **fields,
            )
        if self.values == "action":
            fields |= {"action": action, "next_action": sample}
            fields["next_policy"] = tree_index(self.target.probability, successor)
            fields["next_behaviour"] = tree_index(self.behaviour.probability, successor)
        elif isinstance(sample, Outcome):
            fields["next_phi_sampled"] = self.features_at(sample.env_state)
            fields["discount_sampled"] = sample.discount
        phi, next_phi = self.features_at(env_state), self.features_at(successor)
        return self.encoder.complete(Transition(phi=phi, next_phi=next_phi, **fields))

    @classmethod
    def aligned(cls, problems: Sequence[Self]) -> Sequence[Self]:
        most_outcomes = max(problem.outcomes.tails.shape[-1] for problem in problems)

        def widen(table: np.ndarray) -> np.ndarray:
            padding = [
                (0, most_outcomes - table.shape[2] if axis == 2 else 0)
                for axis in range(table.ndim)
            ]
            return np.pad(table, padding)

        return [
            problem
            if problem.outcomes.tails.shape[-1] == most_outcomes
            else dataclasses.replace(problem, outcomes=jax.tree.map(widen, problem.outcomes))
            for problem in problems
        ]
