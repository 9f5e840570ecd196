"""Prediction from rows that were recorded in time order."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, cast

import jax.numpy as jnp
from jax import lax

from gtd_jax.errors.evaluator import Evaluator, Predict
from gtd_jax.learner.sparse import Features
from gtd_jax.learner.transition import Transition
from gtd_jax.numerics.sums import Mean
from gtd_jax.problems.arguments import FeatureFunction, features_from
from gtd_jax.problems.problem import Problem, Step, pytree, static
from gtd_jax.results.record import ProblemRecord
from gtd_jax.tracing.trees import tree_index
from gtd_jax.tracing.types import Array, Bits, Tree

RETURN_ERRORS = "return_error", "return_errors", "relative_return_error"
_BY_ROW = "row_discounts", "ratios", "ends"


@pytree
class Stream(Problem):
    """Replays T recorded rows in order. `gtd.problems.from_stream` makes one.

    One pass is an episode, with a step from every row but the last of each recording. A recording
    ends by truncation. The state is the number of the next step. A stream can be large, so its
    arrays are in JAX's precision.

    Attributes:
        observations: [T, ...].
        cumulants: [T], or [T, K] if the predictions differ in them.
        discounts: A number, or [K].
        row_discounts: [T] or [T, K], a factor on those. None if there is none.
        ratios: [T] or [T, K]. None if none were given.
        step_rows: The row that each step leaves. None for a single recording.
        returns: What really followed each row but the last few: [rows], or [rows, K]. It is NaN
            where a recording ends too soon to show that.
        return_variances: Those of the known returns: a number, or [K].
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
    row_discounts: Array | None = None
    ratios: Array | None = None
    step_rows: Array | None = None
    returns: Array
    return_variances: Array
    tag: Array
    feature_function: FeatureFunction = static()
    names: tuple[str, ...] = static()
    sensors: tuple[str, ...] | None = static(None)

    @property
    def steps(self) -> int:
        """The number of steps in one pass."""
        return len(self.observations) - 1 if self.step_rows is None else len(self.step_rows)

    @property
    def record(self) -> ProblemRecord:
        """With the headers that its weights belong to, if it has any."""
        record = super().record
        headers = (
            {"sensors": list(self.sensors), "predictions": list(self.names)} if self.sensors else {}
        )
        given = {k: v for k, v in record.arguments.items() if v is not None or k not in _BY_ROW}
        return dataclasses.replace(record, arguments={**given, **headers})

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
        if self.cumulants.shape[1:] in ((), (1,)):
            return ("return_error",)
        return "relative_return_error", "return_error"  # the cumulants' units may differ

    @property
    def bits_width(self) -> int:
        return 2

    def features_at(self, row: Array | int) -> Features:
        """Returns what the learner gets for a row."""
        observation = tree_index(self.observations, row)
        return self.encoder.observe(features_from(self.feature_function, observation))

    def _row_of(self, step: Array) -> Array:
        return step if self.step_rows is None else tree_index(self.step_rows, step)

    def row_before(self, state: Array) -> Array:
        """Returns the row that the latest step started from."""
        return self._row_of(jnp.where(state == 0, self.steps, state) - 1)

    def return_at(self, row: Array) -> tuple[Array, Array]:
        """Returns what followed a row, and whether that is known. If it is not, it is 0."""
        returns = tree_index(self.returns, jnp.minimum(row, len(self.returns) - 1))
        known = (row < len(self.returns)) & ~jnp.isnan(jnp.ravel(returns)[0])
        return jnp.where(known, returns, 0), known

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
        is_last = state + 1 == self.steps
        following = jnp.where(is_last, 0, state + 1)
        row = self._row_of(state)

        def of_step(column: Array) -> Array:
            return jnp.asarray(tree_index(column, row + 1), float)

        t = Transition(
            phi=self.features_at(row),
            reward=of_step(self.cumulants),
            discount=jnp.asarray(self.discounts, float),
            next_phi=self.features_at(row + 1),
            truncated=is_last if self.step_rows is None else self._row_of(following) != row + 1,
        )
        if self.ratios is None:
            t = t.replace(target_prob=jnp.ones(()), behaviour_prob=jnp.ones(()))
        else:
            t = t.replace(rho=of_step(self.ratios))
        if self.row_discounts is not None:
            t = t.replace(discount=t.discount * of_step(self.row_discounts))
        if self.row_discounts is not None or self.step_rows is not None:
            t = t.replace(ended=t.truncated)  # the end of a recording, and not a discount of 0
        return Step(following, t, is_last)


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
        def add(row: Array, mean: Mean) -> Mean:
            returns, known = self.stream.return_at(row)
            return mean.plus((self._values(predict, theta, row) - returns) ** 2, known)

        rows, *shape = self.stream.returns.shape
        return lax.fori_loop(0, rows, add, Mean.empty(*shape)).value(jnp.inf)

    def error(self, name: str, predict: Predict, theta: Tree) -> Array:
        return super().error(name, predict, theta).mean()

    def start_value(self, predict: Predict, theta: Tree, problem_state: Tree) -> Array:
        return self._values(predict, theta, 0).mean()

    def is_costly(self, name: str, theta: Tree) -> bool:
        return name != "value"
