"""Off-policy evaluation from recorded transitions."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gtd_jax.learner.encoder import Encoder, as_raw_features
from gtd_jax.learner.network import Values, weighted
from gtd_jax.learner.sparse import Features, Sparse, as_array
from gtd_jax.learner.transition import Transition
from gtd_jax.numerics.random_bits import scrambled
from gtd_jax.problems.arguments import (
    FeatureFunction,
    Meaning,
    PolicyFunction,
    features_from,
)
from gtd_jax.problems.problem import Problem, Step, pytree, static
from gtd_jax.results.record import ProblemRecord
from gtd_jax.tracing.closures import call_with_copies
from gtd_jax.tracing.trees import tree_index
from gtd_jax.tracing.types import Array, Bits, Tree

_CHUNK = 256


class Rows(NamedTuple):
    """Transitions, in the order in which they happened."""

    observation: Tree
    action: Array
    reward: Array
    next_observation: Tree
    terminated: Array
    truncated: Array
    behaviour_prob: Array | None


class Cursor(NamedTuple):
    """How far a seed has got in its resample of the episodes."""

    row: Array
    episode: Array
    salt: tuple[Bits, Bits]  # the random bits that decide which episodes the seed draws
    start_features: Array  # the mean over the starts, in the problem's `start_columns` if any


@pytree
class LoggedProblem(Problem):
    """A log. Each seed draws as many episodes as there are, with replacement, and replays them.

    The features and the target are each either a table, which is a leaf of the pytree, or a
    function. Without a target, the policy that made the log is evaluated.
    """

    resampled: ClassVar[bool] = True

    rows: Rows
    first_rows: Array  # [episodes]: where each episode that is not held out begins
    starts: Tree  # observations that stand in for the episodes' first ones, or None
    discount: Array
    feature_table: Features | None
    target_table: Array | None
    actions: int = static()  # how many there are, as far as the log shows
    feature_function: FeatureFunction | None = static()
    target_function: PolicyFunction | None = static()
    meaning: Meaning = static()
    # The logged dtype of whole-number observations, where those are themselves the features.
    input_dtype: np.dtype | None = static(None)

    @property
    def episodes(self) -> int:
        """The number of episodes to learn from. Running that many makes one pass over the log."""
        return self.first_rows.shape[-1]

    @property
    def default_metrics(self) -> tuple[str, ...]:
        # For a network `errors` is empty, so the RMSPBE is no default. Its estimate keeps more
        # sampling noise the more weights the network uses.
        return ("rmspbe", "value") if self.errors else ("value",)

    @property
    def record(self) -> ProblemRecord:
        if self.feature_function or self.target_function:
            return super().record
        # The `code` of NumPy functions hashes their results, rounding included. The sketch already
        # covers those results and allows for rounding, so the record leaves the code out.
        return dataclasses.replace(super().record, code="")

    @property
    def bits_width(self) -> int:
        return 2

    def start_features(self, state: Cursor) -> Array:
        if self.start_columns is None:
            return state.start_features
        return Sparse(self.start_columns, state.start_features, self.initial_weights.size).dense()

    def start_entries(self, state: Cursor) -> Array:
        return state.start_features

    def _raw_features(self, observation: Tree) -> Features:
        if (function := self.feature_function) is None:
            features = as_raw_features(tree_index(cast(Features, self.feature_table), observation))
        else:
            features = features_from(function, observation)
        return features if self.input_dtype is None else as_array(features).astype(self.input_dtype)

    def features_of(self, observation: Tree) -> Features:
        """What the learner gets for an observation."""
        return self.encoder.observe(self._raw_features(observation))

    def target_of(self, observation: Tree) -> Array | None:
        if (function := self.target_function) is None:
            return tree_index(self.target_table, observation)
        return call_with_copies(lambda: jnp.asarray(function(observation), float))

    def _expected_features(self, observation: Tree) -> Features:
        phi = self.features_of(observation)
        target = self.target_of(observation)
        return target @ phi if target is not None and self.values == "action" else phi

    def transition(self, row: Rows) -> Transition:
        """Builds the transition that a learner sees of one row."""
        target_prob = row.behaviour_prob
        ratio = None
        target = self.target_of(row.observation)
        if target is not None and row.behaviour_prob is not None:
            target_prob = tree_index(target, row.action)
            ratio = target_prob / row.behaviour_prob
        t = Transition(
            phi=self._raw_features(row.observation),
            reward=row.reward,
            discount=jnp.where(row.terminated, 0.0, self.discount),
            next_phi=self._raw_features(row.next_observation),
            target_prob=target_prob,
            behaviour_prob=row.behaviour_prob,
            truncated=row.truncated,
        )
        if self.values == "state":
            return self.encoder.complete(t.replace(rho=ratio))
        next_policy = self.target_of(row.next_observation)
        t = t.replace(action=row.action, trace_rho=ratio, next_policy=next_policy)
        return self.encoder.complete(t)

    def _first_row(self, salt: tuple[Bits, Bits], episode: Array | int) -> Array:
        """Finds the first row of the episode with this number in a seed's resample.

        A hash of the salt and the number stands in for a table of the seed's draws.
        """
        hashed = jnp.asarray(episode).astype(jnp.uint32)
        for addition in salt:
            hashed = scrambled(hashed + addition)
        return tree_index(self.first_rows, hashed % jnp.uint32(self.episodes))

    def _mean_at_starts(
        self,
        function: Callable[[Tree], Features],
        shape: tuple[int, ...],
        salt: tuple[Bits, Bits],
    ) -> Array:
        count = self.episodes if self.starts is None else len(jax.tree.leaves(self.starts)[0])

        def start(number: Array) -> Features:
            if self.starts is not None:
                return function(tree_index(self.starts, number))
            return function(tree_index(self.rows.observation, self._first_row(salt, number)))

        def add(chunk: Array, total: Array) -> Features:
            numbers = chunk * _CHUNK + jnp.arange(_CHUNK)
            return total + (numbers < count).astype(float) @ jax.vmap(start)(numbers)

        return lax.fori_loop(0, -(-count // _CHUNK), add, jnp.zeros(shape)) / count

    def mean_start_value(self, values: Values, state: Cursor) -> Array:
        def value(observation: Tree) -> Array:
            target = self.target_of(observation) if self.values == "action" else None
            return weighted(values(self.features_of(observation)), target)

        return self._mean_at_starts(value, (), state.salt)

    def with_encoder(self, kind: type[Encoder], by_action: bool = False) -> Self:
        if by_action and self.target_table is None and self.target_function is None:
            raise ValueError("action values on a log need a policy; pass target= to from_log")
        return super().with_encoder(kind, by_action)

    def init_state(self, bits: Bits) -> Cursor:
        salt = (bits[0], bits[1])
        start = jnp.zeros(())
        if self.encoder.linear:
            start = self._mean_at_starts(self._expected_features, self.initial_weights.shape, salt)
            start = start if self.start_columns is None else start[self.start_columns]
        return Cursor(self._first_row(salt, 0), jnp.int32(0), salt, start)

    def resumed(
        self, bits: Bits, state: Cursor, steps_done: Array, position: Array | None
    ) -> Cursor:
        """Goes on at the next unread episode, so that short stages still get through the log."""

        def skip(at: tuple[Array, Cursor, Array]) -> tuple[Array, Cursor, Array]:
            cursor, _, ended = self.behaviour_step(bits, at[1])
            return at[0] - 1, cursor, jnp.asarray(ended)

        first = steps_done, state, jnp.bool_(True)
        return lax.while_loop(lambda at: (at[0] > 0) | ~at[2], skip, first)[1]

    def behaviour_action(self, bits: Bits, state: Cursor) -> Array:
        return tree_index(self.rows.action, state.row)

    def behaviour_step(self, bits: Bits, state: Cursor) -> Step:
        row = tree_index(self.rows, state.row)
        ended = row.terminated | row.truncated
        episode = state.episode + ended.astype(jnp.int32)
        episode = jnp.where(episode == self.episodes, 0, episode)
        next_row = jnp.where(ended, self._first_row(state.salt, episode), state.row + 1)
        return Step(state._replace(row=next_row, episode=episode), self.transition(row), ended)
