"""Prediction from rows that were recorded in time order."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, cast

import jax.numpy as jnp
from jax import lax

from gtd_jax.errors.evaluator import Evaluator, Predict
from gtd_jax.learner.sparse import Features
from gtd_jax.learner.transition import Transition
from gtd_jax.numerics.sums import Sum
from gtd_jax.problems.arguments import FeatureFunction, features_from
from gtd_jax.problems.problem import Problem, Step, pytree, static
from gtd_jax.results.record import ProblemRecord
from gtd_jax.tracing.trees import tree_index
from gtd_jax.tracing.types import Array, Bits, Tree


@pytree
class Stream(Problem):
    """Replays T recorded rows in order. `gtd.problems.from_stream` makes one.

    One pass is an episode of T − 1 steps, which ends by truncation. The state is the number of the
    row that the next step starts from. A stream can be large, so its arrays are in JAX's precision.

    Attributes:
        observations: [T, ...].
        cumulants: [T], or [T, K] if the predictions differ in them.
        discounts: A number, or [K].
        returns: What really followed each row but the last few: [rows], or [rows, K].
        tag: A number that tells this stream from others.
        feature_function: Maps one observation to its features.
        names: A label for each prediction.
        sensors: The headers of the observations' columns as text, or None for a plain array.

    Examples:
        >>> import gtd_jax as gtd, numpy as np
        >>> light = np.sin(np.arange(100) / 5)
        >>> stream = gtd.problems.from_stream(light, light, 0.5)
        >>> stream.steps, stream.returns.shape
        (99, (90,))
    """

    deterministic: ClassVar[bool] = True

    observations: Array
    cumulants: Array
    discounts: Array
    returns: Array
    tag: Array
    feature_function: FeatureFunction = static()
    names: tuple[str, ...] = static()
    sensors: tuple[str, ...] | None = static(None)

    @property
    def steps(self) -> int:
        """The number of steps in one pass."""
        return len(self.observations) - 1

    @property
    def record(self) -> ProblemRecord:
        """With the headers that its weights belong to, if it has any."""
        record = super().record
        headers = (
            {"sensors": list(self.sensors), "predictions": list(self.names)} if self.sensors else {}
        )
        return dataclasses.replace(record, arguments={**record.arguments, **headers})

    def check_goes_on_from(self, earlier: Sequence[ProblemRecord]) -> None:
        """Refuses weights that were learned for other columns, or for these in another order."""
        headers = [record.arguments for record in earlier if "predictions" in record.arguments]
        if not (self.sensors and headers):
            return
        if not (same := [given for given in headers if given["sensors"] == list(self.sensors)]):
            raise ValueError(
                f"the state was learned on the columns {headers[0]['sensors']}, and this stream "
                f"has {list(self.sensors)}. Name those headers, in that order, with sensors="
            )
        before = [cast(list[str], given["predictions"]) for given in same]
        moved = [set(self.names) & set(names) - _in_place(self.names, names) for names in before]
        if all(moved):
            raise ValueError(
                f"the state has the prediction {min(moved[0])!r} at another place than this stream "
                f"does. List the cumulants and discounts in the earlier order: {before[0]}"
            )

    @property
    def default_metrics(self) -> tuple[str, ...]:
        return ("return_error",)

    @property
    def bits_width(self) -> int:
        return 2

    def features_at(self, row: Array | int) -> Features:
        """Returns what the learner gets for a row."""
        observation = tree_index(self.observations, row)
        return self.encoder.observe(features_from(self.feature_function, observation))

    def row_before(self, state: Array) -> Array:
        """Returns the row that the latest step started from."""
        return jnp.where(state == 0, self.steps, state) - 1

    def start_features(self, state: Array) -> Array:
        return self.features_at(0)

    def evaluator(self) -> Evaluator:
        return _ReturnEvaluator(self)

    def init_state(self, bits: Bits) -> Array:
        return jnp.int32(0)

    def position(self, state: Array) -> Array:
        return jnp.stack([self.tag, state])

    def resumed(self, bits: Bits, state: Array, steps_done: Array, position: Array | None) -> Array:
        if position is None:
            return steps_done % self.steps
        return jnp.where(position[0] == self.tag, position[1], 0).astype(jnp.int32)

    def behaviour_step(self, bits: Bits, state: Array) -> Step:
        ended = state + 1 == self.steps
        transition = Transition(
            phi=self.features_at(state),
            reward=jnp.asarray(tree_index(self.cumulants, state + 1), float),
            discount=jnp.asarray(self.discounts, float),
            next_phi=self.features_at(state + 1),
            target_prob=jnp.ones(()),
            behaviour_prob=jnp.ones(()),
            truncated=ended,
        )
        return Step(jnp.where(ended, 0, state + 1), transition, ended)


def _in_place(new: Sequence[str], old: Sequence[str]) -> set[str]:
    return {name for name, other in zip(new, old, strict=False) if name == other}


@dataclasses.dataclass(frozen=True)
class _ReturnEvaluator(Evaluator):
    """Scores weights against the returns of all rows that have one."""

    stream: Stream

    def _values(self, predict: Predict, theta: Tree, row: Array | int) -> Array:
        values = predict(theta, self.stream.features_at(row))
        return jnp.reshape(values, self.stream.returns.shape[1:])

    def squared_error(self, name: str, predict: Predict, theta: Tree) -> Array:
        returns = self.stream.returns

        def add(row: Array, total: Sum) -> Sum:
            return total.plus((self._values(predict, theta, row) - tree_index(returns, row)) ** 2)

        return lax.fori_loop(0, len(returns), add, Sum.zero(*returns.shape[1:])).total / len(
            returns
        )

    def error(self, name: str, predict: Predict, theta: Tree) -> Array:
        return super().error(name, predict, theta).mean()

    def start_value(self, predict: Predict, theta: Tree, problem_state: Tree) -> Array:
        return self._values(predict, theta, 0).mean()

    def is_costly(self, name: str, theta: Tree) -> bool:
        return name != "value"
