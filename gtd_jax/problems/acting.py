"""Environments in which actions can be chosen, and one step of following a policy in them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gtd_jax.learner.sparse import Features
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.problem import Problem, Step, pytree
from gtd_jax.problems.sampling import draw_from, tree_index
from gtd_jax.tracing.types import Array, Bits, Flag, Tree

Policies: TypeAlias = Callable[[Any, Features], tuple[Array, Array]]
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
        """[n] for state values, [A, n] for action values."""
        raise NotImplementedError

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

    def follow(
        self,
        policies: Policies,
        bits: Bits,
        problem_state: ProblemState,
        *,
        commit: bool = True,
        for_agent: bool = False,
    ) -> Step:
        """One step under policies that are computed on the spot.

        Args:
            policies: `(env_state, features) -> (behaviour[A], target[A])`.
            bits: Random words.
            problem_state: The state before the step.
            commit: Take next the action behind `next_phi_sampled`. Otherwise the next step
                chooses anew, from whatever the policy is by then.
            for_agent: Add what it takes to compute the policies at s′ again.
        """
        phi = self.features_at(problem_state.env_state)
        behaviour, target = policies(problem_state.env_state, phi)
        chosen = draw_from(behaviour, bits[ACTION])
        action = jnp.where(problem_state.action == UNDECIDED, chosen, problem_state.action)
        outcome = self.env_step(bits, problem_state.env_state, action)
        truncated, ended, episode_step = self.ending(outcome, problem_state.episode_step)

        mu, pi = tree_index(behaviour, action), tree_index(target, action)
        # The policy may have moved away from an action that it committed to a step ago.
        ratio = jnp.where(mu > 0, pi / jnp.where(mu > 0, mu, 1), 1)
        next_phi, next_action = self.features_at(outcome.env_state), jnp.int32(UNDECIDED)
        fields: dict[str, Any]
        if self.values == "state":
            fields = {"phi": self.as_input(phi), "next_phi": self.as_input(next_phi), "rho": ratio}
        else:
            next_behaviour, next_target = policies(outcome.env_state, next_phi)
            sampled = draw_from(next_behaviour, bits[NEXT_ACTION])
            next_action = jnp.where(ended, UNDECIDED, sampled) if commit else next_action
            if self.for_networks:
                ahead = next_phi, next_target, next_behaviour, sampled
                fields = self.network_fields(phi, action, *ahead)
            else:
                fields = {
                    "phi": tree_index(phi, action),
                    "next_phi": next_target @ next_phi,
                    "next_phi_behaviour": next_behaviour @ next_phi,
                    "next_phi_sampled": tree_index(next_phi, sampled),
                    "next_phi_actions": next_phi if for_agent else None,
                }
            fields["trace_rho"] = ratio
            fields["next_available"] = self.available_at(outcome.env_state) if for_agent else None
        transition = Transition(
            reward=outcome.reward,
            discount=outcome.discount,
            target_prob=pi,
            behaviour_prob=mu,
            truncated=truncated,
            **fields,
        )
        env_state = jax.tree.map(
            lambda fresh, old: jnp.where(ended, fresh, old), self.env_reset(bits), outcome.env_state
        )
        return Step(ProblemState(env_state, next_action, episode_step), transition, ended)
