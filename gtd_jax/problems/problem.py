"""What a problem is."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.errors.evaluator import Evaluator, LinearEvaluator
from gtd_jax.errors.network import HeldOut, SampleEvaluator
from gtd_jax.errors.quadratic import Quadratic
from gtd_jax.learner.encoder import Encoder, LinearEncoder
from gtd_jax.learner.network import Values
from gtd_jax.learner.transition import Transition
from gtd_jax.numerics.random_bits import random_bits
from gtd_jax.problems.recipe import Recipe, with_recipe
from gtd_jax.problems.sampling import key_bits
from gtd_jax.results.bounds import UNBOUNDED, Bounds
from gtd_jax.results.record import ProblemRecord
from gtd_jax.tracing import flags
from gtd_jax.tracing.fingerprints import calls_back, digest
from gtd_jax.tracing.types import Array, Bits, Flag, Key, Tree, Weights

T = TypeVar("T")
ERRORS = "rmspbe", "rmsve", "rmsbe", "neu"
_MANY_FEATURES = 1024


def static(default: Any = dataclasses.MISSING) -> Any:
    """Declares a field that is part of a pytree's structure, and not one of its leaves."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, kw_only_default=True)
def pytree(cls: type[T]) -> type[T]:
    """Makes a problem class a frozen pytree. Its `recipe` stays on the host."""
    frozen_class: Any = dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)(cls)
    fields = [field for field in dataclasses.fields(frozen_class) if field.name != "recipe"]
    return jax.tree_util.register_dataclass(
        frozen_class,
        data_fields=[field.name for field in fields if not field.metadata],
        meta_fields=[field.name for field in fields if field.metadata],
        drop_fields=["recipe"],
    )


class Step(NamedTuple):
    """The result of `Problem.step`. If the episode ended, `state` starts the next episode."""

    state: Any
    transition: Transition
    episode_end: Flag


def few_columns(used: np.ndarray, size: int) -> np.ndarray | None:
    """Returns the distinct `used` indices, or None unless they are few out of a large `size`."""
    columns = np.unique(used).astype(np.int32)
    return columns if size > _MANY_FEATURES and 0 < 4 * len(columns) < size else None


@pytree
class Problem:
    """Supplies experience, and the errors of weights that are learned from it.

    This is the base class of all problems. Make one with a function in `gtd.problems`, and pass it
    to `gtd.run` or `gtd.sweep`, or call `reset` and `step` from a loop. A problem is a frozen
    pytree. Its arrays are NumPy float64, and a run casts them to JAX's precision.

    Attributes:
        initial_weights: The weights that a linear learner starts from: [n], or [G, n] with G
            predictions.
        errors: The squared errors of linear weights, by the name of their metric.
        value_scale: The size of the initial values and of the rewards that reach the values. A run
            uses it to tell when a learner has diverged.
        off_policy: Whether the target and behaviour policies differ.
        varied_interest: Whether the interest is anywhere other than 1.
        start_columns: The features that can be nonzero at an episode's start, if they are few out
            of many. Otherwise None.
        values: Whether "state" or "action" values are learned.
        episodic: Whether every episode under the behaviour policy ends.
        time_limit: Episodes are truncated after this many steps. None means no limit.
        estimated: Whether the errors are estimates from samples.
        missing_errors: The errors that the problem does not have, as (metric, reason) pairs.
        no_values: Why there are no true values for a learner to find. It is empty if there are.
        differential: Whether this is an average-reward problem, which has discount 1 and never
            ends. It is None where nothing shows whether the problem ends.
        code: A fingerprint of the caller's functions that the problem is made of.
        encoder: Turns the features into what the learner reads. Only a problem with the linear
            encoder has `errors`.
        held_out: The samples from which a network's errors are estimated.
        recipe: How the problem was made, for the record of a result.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> problem = gtd.problems.random_walk()
        >>> reset_key, step_key = jax.random.split(jax.random.key(0))
        >>> state = problem.reset(reset_key)
        >>> state, transition, episode_end = problem.step(step_key, state)
        >>> transition.phi.shape, bool(episode_end)
        ((5,), False)
    """

    # Whether all seeds draw from one set of data, as on a log.
    resampled: ClassVar[bool] = False
    # Whether all seeds get the same experience, as on a stream.
    deterministic: ClassVar[bool] = False
    # Whether all of its experience was checked to be finite when the problem was made.
    known_finite: ClassVar[bool] = True

    initial_weights: Weights
    errors: dict[str, Quadratic]
    value_scale: Array
    off_policy: Flag
    varied_interest: Flag = np.False_
    start_columns: Array | None = None
    values: Literal["state", "action"] = static()
    episodic: bool = static()
    time_limit: int | None = static(None)
    estimated: bool = static(False)
    missing_errors: tuple[tuple[str, str], ...] = static(())
    no_values: str = static("")
    differential: bool | None = static(False)
    code: str = static("")
    encoder: Encoder = static(LinearEncoder())
    held_out: HeldOut | None = None
    recipe: Recipe | None = None

    @flags.with_plain_arithmetic
    def reset(self, key: Key) -> Tree:
        """Starts a first episode. `step` starts the later ones by itself.

        Args:
            key: A JAX random key.

        Returns:
            The problem's state, a pytree to pass to `step`.

        Raises:
            ValueError: If `key` is not a single JAX random key.
        """
        return self.init_state(random_bits(key_bits(key), 0, 1, self.bits_width)[:, 0])

    @flags.with_plain_arithmetic
    def step(self, key: Key, state: Tree) -> Step:
        """Follows the behaviour policy for one step, and restarts if the episode ends.

        Args:
            key: A JAX random key. Use a new one for each step.
            state: The state from `reset`, or from the previous step.

        Returns:
            A named tuple `(state, transition, episode_end)`. `transition` is the `Transition` to
            learn from. `episode_end` is a boolean scalar, true if the episode terminated or was
            truncated. In that case `state` is the start of the next episode.

        Raises:
            ValueError: If `key` is not a single JAX random key.
        """
        return self.behaviour_step(random_bits(key_bits(key), 1, 1, self.bits_width)[:, 0], state)

    def current(self) -> "Problem":
        """Brings the problem up to date with the caller's functions that it is made of.

        Returns:
            A new problem if those functions compute something else by now, as after an edit in a
            notebook. Otherwise this problem.
        """
        if not (self.recipe and self.recipe.latest):
            return self
        if (latest := self.recipe.latest()).code == self.code:
            return self
        return with_recipe(latest, factory=self.recipe.factory, arguments=self.recipe.arguments)

    def with_encoder(self, kind: type[Encoder], by_action: bool = False) -> Self:
        """Returns the problem as a learner that is not linear sees it.

        Args:
            kind: The class of the learner's encoder.
            by_action: Whether to ask for action values, even from the features of states.
        """
        values = "action" if by_action else self.values
        encoder = kind(self.encoder.image)
        if (values, encoder) == (self.values, self.encoder):
            return self
        encoded = dataclasses.replace(self, encoder=encoder, errors={}, values=values)
        encoded = with_recipe(encoded, latest=None) if self.recipe else encoded
        if self.differential:
            reason = "the errors of a network are not defined on an average-reward problem"
            return encoded.without_errors(dict.fromkeys(ERRORS, reason))
        if not self.estimated or self.no_values:
            return encoded
        if not (self.recipe and self.recipe.held_out):
            reason = "its samples stay behind when it passes through jit"
            return encoded.without_errors(dict.fromkeys(self.errors, reason))
        with jax.core.eval_context(), flags.plain_arithmetic(), flags.quiet_overflow():
            held_out, reasons = self.recipe.held_out(encoded)
        return dataclasses.replace(
            encoded, held_out=held_out, missing_errors=tuple(reasons.items())
        )

    def without_errors(self, reasons: Mapping[str, str]) -> Self:
        """Returns the problem with further `missing_errors`."""
        missing = dict(self.missing_errors) | dict(reasons)
        return dataclasses.replace(self, missing_errors=tuple(missing.items()))

    def evaluator(self) -> Evaluator:
        """Returns what scores the values of a learner with this problem's encoder."""
        if not self.encoder.linear:
            return self.nonlinear_evaluator()
        shape = np.shape(self.initial_weights)
        return LinearEvaluator(self.errors, shape, self.start_entries, self.start_columns)

    def nonlinear_evaluator(self) -> Evaluator:
        """Returns an evaluator for any value function. By default it uses held-out samples."""
        return SampleEvaluator(self.held_out, self.mean_start_value)

    def mean_start_value(self, values: Values, state: Any) -> Array:
        """Averages `values` over sampled starts of episodes, under the target policy."""
        raise NotImplementedError

    @property
    def bits_width(self) -> int:
        """How many uint32s of random bits a step takes."""
        return 4

    def init_state(self, bits: Bits) -> Tree:
        """Does what `reset` does, with random bits that were drawn ahead."""
        raise NotImplementedError

    def position(self, state: Any) -> Array | None:
        """Returns what a result must keep for `resumed`, if the count of steps does not suffice."""
        return None

    def resumed(self, bits: Bits, state: Any, steps_done: Array, position: Array | None) -> Tree:
        """Returns where a run begins that goes on from another. By default that is `state`."""
        return state

    def as_of(self, steps_done: Array) -> Self:
        """Returns the task of the step that follows so many. By default it never changes."""
        return self

    def behaviour_step(self, bits: Bits, state: Any) -> Step:
        """Does what `step` does, with random bits that were drawn ahead."""
        raise NotImplementedError

    def behaviour_action(self, bits: Bits, state: Any) -> Array:
        """Returns the action that `behaviour_step` takes with these arguments."""
        raise NotImplementedError

    def start_features(self, state: Any) -> Array:
        """The mean features at an episode's start under the target policy, [n]."""
        raise NotImplementedError

    def start_entries(self, state: Any) -> Array:
        """Returns `start_features`, cut down to the `start_columns` if the problem has those."""
        features = jnp.asarray(self.start_features(state))
        return features if self.start_columns is None else features[..., self.start_columns]

    @classmethod
    def aligned(cls, problems: Sequence[Self]) -> Sequence[Self]:
        """Pads the problems to one shape, wherever padding can do that."""
        return problems

    @property
    def predictions(self) -> int | None:
        """How many value functions are learned at once; None for a single one."""
        shape = np.shape(self.initial_weights)
        return shape[0] if len(shape) == 2 else None

    @property
    def name(self) -> str:
        """The name of the function that made the problem, for use in messages."""
        return self.recipe.factory if self.recipe else "the problem"

    @property
    def default_metrics(self) -> tuple[str, ...]:
        """The names of the metrics that a learner is measured by if none are asked for."""
        return ("rmspbe",)

    @property
    def reward_bounds(self) -> tuple[Bounds, Bounds]:
        """The lowest and highest reward of a step that does not terminate, and of any step."""
        return UNBOUNDED, UNBOUNDED

    @property
    def return_bounds(self) -> Bounds:
        """Bounds on the sum of an episode's rewards, from `reward_bounds` and the time limit."""
        (low, high), (last_low, last_high) = self.reward_bounds
        earlier_steps = (self.time_limit or np.inf) - 1
        return (
            last_low + (earlier_steps * low if earlier_steps and low < 0 else 0),
            last_high + (earlier_steps * high if earlier_steps and high > 0 else 0),
        )

    def as_sampled_average_reward(self) -> Self:
        """Returns the problem marked as an average-reward one, with no errors.

        This is for a problem without a model that has discount 1 and was never seen to end.
        """
        reason = "it is an average-reward problem, whose errors need a model. Use 'average_reward'"
        sampled = dataclasses.replace(self, differential=True, errors={})
        return sampled.without_errors(dict.fromkeys(ERRORS, reason))

    def require(self, metric: str) -> None:
        """Raises a ValueError that gives the reason, if the problem does not have this error."""
        if reason := self.no_values or dict(self.missing_errors).get(metric):
            raise ValueError(f"{self.name} has no {metric}: {reason}")

    def error(self, metric: str) -> Quadratic:
        """Looks up the squared error of linear weights that a metric is based on.

        Args:
            metric: "rmspbe", "rmsve", "rmsbe" or "neu".

        Returns:
            A `Quadratic`, which gives the squared error when it is called with weights.

        Raises:
            ValueError: If the problem does not have this error, or not as a quadratic form.
        """
        self.require(metric)
        if metric not in self.errors:
            raise ValueError(f"this {metric} is no quadratic form; call gtd.metrics.{metric}")
        return self.errors[metric]

    @property
    def identity(self) -> str:
        """A hash of the problem's given arrays. Its `record` also tells functions apart."""
        return self.recipe.digest if self.recipe else digest(self)

    @property
    def record(self) -> ProblemRecord:
        """The description of the problem that a result keeps."""
        recipe = self.recipe or Recipe()
        return ProblemRecord(
            self.identity,
            recipe.factory,
            recipe.arguments,
            "" if calls_back(self.code) else self.code,
            resampled=self.resampled,
            deterministic=self.deterministic,
            sketch=recipe.sketch,
            former_digest=recipe.former_digest,
        )

    def __repr__(self) -> str:
        arguments = self.recipe.arguments if self.recipe else {}
        shown = [
            f"{name}={value!r}"
            for name, value in arguments.items()
            if isinstance(value, str | int | float)
        ]
        prefix = f"{self.predictions} predictions of " if self.predictions else ""
        size = np.shape(self.initial_weights)[-1]
        return f"<{self.name}({', '.join(shown)}): {prefix}{self.values} values, {size} features>"
