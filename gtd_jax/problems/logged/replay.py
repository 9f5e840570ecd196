"""Off-policy evaluation from recorded transitions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.learner.sparse import as_features
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.problem import Problem, Step, pytree, static
from gtd_jax.problems.sampling import pick

_CHUNK = 256


class Rows(NamedTuple):
    """Transitions, in the order in which they happened."""

    observation: Any
    action: Any
    reward: Any
    next_observation: Any
    terminated: Any
    truncated: Any
    behaviour_prob: Any


class Cursor(NamedTuple):
    """A seed's place in its own resample of the episodes."""

    row: Any
    episode: Any
    salt: Any
    start_features: Any


@pytree
class LoggedProblem(Problem):
    """A log. Each seed draws as many episodes as there are, with replacement, and replays them.

    `features` and `target` are each either a table, which is a leaf, or a function.
    """

    rows: Rows
    first_rows: Any  # [episodes], of those that are not held out
    starts: Any  # observations that stand in for the episodes' first ones, or None
    discount: Any
    feature_table: Any
    target_table: Any
    feature_function: Callable[[Any], Any] | None = static()
    target_function: Callable[[Any], Any] | None = static()

    @property
    def episodes(self) -> int:
        """How many episodes are there to learn from, and so make one pass over the log."""
        return self.first_rows.shape[-1]

    @property
    def default_metrics(self) -> tuple[str, ...]:
        return ("rmspbe", "value") if self.errors else ("value",)

    @property
    def noise_width(self) -> int:
        return 2

    def start_features(self, state: Cursor) -> Any:
        return state.start_features

    def features_of(self, observation: Any) -> Any:
        if self.feature_function is None:
            return pick(self.feature_table, observation)
        return as_features(self.feature_function(observation))

    def target_of(self, observation: Any) -> Any:
        if self.target_function is None:
            return pick(self.target_table, observation)
        return jnp.asarray(self.target_function(observation), float)

    def _expected_features(self, observation: Any) -> Any:
        phi = self.features_of(observation)
        return self.target_of(observation) @ phi if self.values == "action" else phi

    def transition(self, row: Rows) -> Transition:
        """What a learner sees of one row."""
        phi, pi = (
            self.features_of(row.observation),
            pick(self.target_of(row.observation), row.action),
        )
        by_action = self.values == "action"
        return Transition(
            phi=pick(phi, row.action) if by_action else phi,
            reward=row.reward,
            discount=jnp.where(row.terminated, 0.0, self.discount),
            next_phi=self._expected_features(row.next_observation),
            target_prob=pi,
            behaviour_prob=row.behaviour_prob,
            truncated=row.truncated,
            **{"trace_rho" if by_action else "rho": pi / row.behaviour_prob},
        )

    def _first_row(self, salt: Any, episode: Any) -> Any:
        """Of the seed's episode with this number. A hash stands in for a table of its draws."""
        word = jnp.asarray(episode).astype(jnp.uint32)
        for addition in salt:
            word += addition
            word = (word ^ word >> 16) * jnp.uint32(0x85EBCA6B)  # MurmurHash3's finaliser
            word = (word ^ word >> 13) * jnp.uint32(0xC2B2AE35)
            word ^= word >> 16
        return pick(self.first_rows, word % jnp.uint32(self.episodes))

    def _mean_start(self, salt: Any) -> Any:
        count = self.episodes if self.starts is None else len(self.starts)

        def start(number: Any) -> Any:
            if self.starts is not None:
                return self._expected_features(pick(self.starts, number))
            return self._expected_features(
                pick(self.rows.observation, self._first_row(salt, number))
            )

        def add(chunk: Any, total: Any) -> Any:
            numbers = chunk * _CHUNK + jnp.arange(_CHUNK)
            return total + (numbers < count).astype(float) @ jax.vmap(start)(numbers)

        zeros = jnp.zeros(self.initial_weights.shape)
        return lax.fori_loop(0, -(-count // _CHUNK), add, zeros) / count

    def begin(self, words: Any) -> Cursor:
        salt = words[0], words[1]
        return Cursor(self._first_row(salt, 0), jnp.int32(0), salt, self._mean_start(salt))

    def advance(self, words: Any, state: Cursor) -> Step:
        row = pick(self.rows, state.row)
        ended = row.terminated | row.truncated
        episode = state.episode + ended.astype(jnp.int32)
        episode = jnp.where(episode == self.episodes, 0, episode)
        following = jnp.where(ended, self._first_row(state.salt, episode), state.row + 1)
        return Step(state._replace(row=following, episode=episode), self.transition(row), ended)
