"""Environments in which actions can be chosen, by a behaviour policy or by an agent."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gtd_jax.learner.sparse import Features
from gtd_jax.problems.problem import Problem, pytree
from gtd_jax.tracing.types import Array, Bits, Flag, Scalar, Tree

UNDECIDED = -1
# Which of a step's random words decides what.
OUTCOME, RESTART, ACTION, NEXT_ACTION, SECOND_OUTCOME = range(5)


class ProblemState(NamedTuple):
    """The state of a problem: where it is, what it will do there, and the episode's length."""

    env_state: Any
    action: Array
    episode_step: Array


class Outcome(NamedTuple):
    """What an action led to, before any restart."""

    env_state: Any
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

    def env_reset(self, bits: Bits) -> Tree:
        """Where an episode starts."""
        raise NotImplementedError

    def env_step(self, bits: Bits, env_state: Any, action: Array) -> Outcome:
        """Take an action, with no regard to `time_limit`."""
        raise NotImplementedError

    def features_at(self, env_state: Any) -> Features:
        """The raw features: [n] or an image for a state, and [A, n] for its actions."""
        raise NotImplementedError

    @property
    def masks_actions(self) -> bool:
        """Whether some actions cannot be taken in some states."""
        return False

    def available_at(self, env_state: Any) -> Array | None:
        """A mask of the actions that can be taken, [A]; None if all can."""
        return None

    def start_episode(self, bits: Bits) -> ProblemState:
        """The start of an episode, with the action left open."""
        return ProblemState(self.env_reset(bits), jnp.int32(UNDECIDED), jnp.int32(0))

    def ending(self, outcome: Outcome, episode_step: Array) -> tuple[Array, Array, Array]:
        """Whether this step truncates the episode, whether it ends it at all, and the new count."""
        truncated = outcome.truncated
        if self.time_limit is not None:
            truncated |= episode_step + 1 >= self.time_limit
        ended = outcome.terminated | truncated
        return truncated & ~outcome.terminated, ended, jnp.where(ended, 0, episode_step + 1)

    def take_action(
        self, bits: Bits, state: ProblemState, action: Array
    ) -> tuple[ProblemState, Outcome, Array]:
        """Takes one step within the time limit, and starts a new episode if this one ends.

        Returns:
            The next state, with its action left open; the outcome, from before any restart; and
            whether the episode ended.
        """
        outcome = self.env_step(bits, state.env_state, action)
        truncated, ended, episode_step = self.ending(outcome, state.episode_step)
        env_state = jax.tree.map(
            functools.partial(jnp.where, ended), self.env_reset(bits), outcome.env_state
        )
        next_state = ProblemState(env_state, jnp.int32(UNDECIDED), episode_step)
        return next_state, outcome._replace(truncated=truncated), ended


def importance_ratio(target_prob: Scalar, behaviour_prob: Scalar) -> Array:
    """π / μ. It is 1 where a policy has moved away from an action that it chose a step ago."""
    possible = behaviour_prob > 0
    return jnp.where(possible, target_prob / jnp.where(possible, behaviour_prob, 1), 1)
