"""Environments in which actions can be chosen, by a behaviour policy or by an agent."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gtd_jax.learner.spaces import Box
from gtd_jax.learner.sparse import Features
from gtd_jax.problems.problem import Problem, pytree
from gtd_jax.tracing.trees import tree_where
from gtd_jax.tracing.types import Array, Bits, Flag, Scalar, Tree

UNDECIDED = -1  # stands for an action that has not been chosen yet
# Each random choice in a step reads the entry of the step's random bits with this index.
OUTCOME, RESTART, ACTION, NEXT_ACTION, SECOND_OUTCOME = range(5)


class ProblemState(NamedTuple):
    """The environment's state, the action chosen there, and the steps so far in the episode."""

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
    """A problem that an agent can act in. A log is not one."""

    @property
    def actions(self) -> int | Box:
        """The number of actions."""
        raise NotImplementedError

    def env_reset(self, bits: Bits) -> Tree:
        """Draws the environment's state at the start of an episode."""
        raise NotImplementedError

    def env_step(self, bits: Bits, env_state: Any, action: Array) -> Outcome:
        """Takes an action, with no regard to `time_limit`."""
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

    def interest_at(self, env_state: Any) -> Array | None:
        """Returns how much a state matters, or None if all matter alike."""
        return None

    def start_episode(self, bits: Bits) -> ProblemState:
        """Starts an episode, and leaves its first action undecided."""
        return ProblemState(self.env_reset(bits), jnp.int32(UNDECIDED), jnp.int32(0))

    def apply_time_limit(self, outcome: Outcome, episode_step: Array) -> tuple[Array, Array, Array]:
        """Applies the time limit to an outcome.

        Returns:
            Whether the episode was truncated without terminating, whether it ended in either way,
            and the next `episode_step`.
        """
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
        truncated, ended, episode_step = self.apply_time_limit(outcome, state.episode_step)
        env_state = tree_where(ended, self.env_reset(bits), outcome.env_state)
        next_state = ProblemState(env_state, jnp.int32(UNDECIDED), episode_step)
        return next_state, outcome._replace(truncated=truncated), ended


def importance_ratio(target_prob: Scalar, behaviour_prob: Scalar) -> Array:
    """Computes π / μ, or 1 if μ is 0, as when a policy has since dropped the action it chose."""
    possible = behaviour_prob > 0
    return jnp.where(possible, target_prob / jnp.where(possible, behaviour_prob, 1), 1)
