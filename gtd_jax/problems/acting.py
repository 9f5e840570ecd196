"""Environments in which actions can be chosen, and one step of following a policy in them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gtd_jax.learner.sparse import Features
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.problem import Problem, Step, pytree
from gtd_jax.problems.sampling import draw_from, pick
from gtd_jax.tracing.types import Array, Flag, Tree, Words

Policies: TypeAlias = Callable[[Any, Features], tuple[Array, Array]]
UNDECIDED = -1
# Which of a step's random words decides what.
OUTCOME, RESTART, ACTION, NEXT_ACTION, SECOND_OUTCOME = range(5)


class Position(NamedTuple):
    """The state of a problem: where it is, what it will do there, and the episode's length."""

    place: Any
    action: Array
    clock: Array


class Outcome(NamedTuple):
    """What an action led to, before any restart."""

    place: Any
    reward: Array
    discount: Array
    terminated: Array
    truncated: Flag


@pytree
class Interactive(Problem):
    """A problem that an agent can act in, which a log is not."""

    @property
    def actions(self) -> int:
        """How many there are."""
        raise NotImplementedError

    def first_place(self, words: Words) -> Tree:
        """Where an episode starts."""
        raise NotImplementedError

    def act(self, words: Words, place: Any, action: Array) -> Outcome:
        """Take an action, with no regard to `time_limit`."""
        raise NotImplementedError

    def features_at(self, place: Any) -> Features:
        """[n] for state values, [A, n] for action values."""
        raise NotImplementedError

    def available_at(self, place: Any) -> Array | None:
        """A mask of the actions that can be taken, [A]; None if all can."""
        return None

    def enter(self, words: Words) -> Position:
        """The start of an episode, with the action left open."""
        return Position(self.first_place(words), jnp.int32(UNDECIDED), jnp.int32(0))

    def ending(self, outcome: Outcome, clock: Array) -> tuple[Array, Array, Array]:
        """Whether the step after `clock` truncates, whether it ends at all, and the new clock."""
        truncated = outcome.truncated
        if self.time_limit is not None:
            truncated |= clock + 1 >= self.time_limit
        ended = outcome.terminated | truncated
        return truncated & ~outcome.terminated, ended, jnp.where(ended, 0, clock + 1)

    def follow(
        self,
        policies: Policies,
        words: Words,
        position: Position,
        *,
        commit: bool = True,
        for_agent: bool = False,
    ) -> Step:
        """One step under policies that are computed on the spot.

        Args:
            policies: `(place, features) -> (behaviour[A], target[A])`.
            words: Random words.
            position: The state before the step.
            commit: Take next the action behind `next_phi_sampled`. Otherwise the next step
                chooses anew, from whatever the policy is by then.
            for_agent: Add what it takes to compute the policies at s′ again.
        """
        phi = self.features_at(position.place)
        behaviour, target = policies(position.place, phi)
        chosen = draw_from(behaviour, words[ACTION])
        action = jnp.where(position.action == UNDECIDED, chosen, position.action)
        outcome = self.act(words, position.place, action)
        truncated, ended, clock = self.ending(outcome, position.clock)

        mu, pi = pick(behaviour, action), pick(target, action)
        # The policy may have moved away from an action that it committed to a step ago.
        ratio = jnp.where(mu > 0, pi / jnp.where(mu > 0, mu, 1), 1)
        next_phi, next_action = self.features_at(outcome.place), jnp.int32(UNDECIDED)
        fields: dict[str, Any]
        if self.values == "state":
            fields = {"phi": self.as_input(phi), "next_phi": self.as_input(next_phi), "rho": ratio}
        else:
            next_behaviour, next_target = policies(outcome.place, next_phi)
            sampled = draw_from(next_behaviour, words[NEXT_ACTION])
            next_action = jnp.where(ended, UNDECIDED, sampled) if commit else next_action
            if self.for_networks:
                ahead = next_phi, next_target, next_behaviour, sampled
                fields = self.network_fields(phi, action, *ahead)
            else:
                fields = {
                    "phi": pick(phi, action),
                    "next_phi": next_target @ next_phi,
                    "next_phi_behaviour": next_behaviour @ next_phi,
                    "next_phi_sampled": pick(next_phi, sampled),
                    "next_phi_actions": next_phi if for_agent else None,
                }
            fields["trace_rho"] = ratio
            fields["next_available"] = self.available_at(outcome.place) if for_agent else None
        transition = Transition(
            reward=outcome.reward,
            discount=outcome.discount,
            target_prob=pi,
            behaviour_prob=mu,
            truncated=truncated,
            **fields,
        )
        place = jax.tree.map(
            lambda fresh, old: jnp.where(ended, fresh, old), self.first_place(words), outcome.place
        )
        return Step(Position(place, next_action, clock), transition, ended)
