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
from gtd_jax.problems.recipe import Recipe, amended
from gtd_jax.problems.sampling import key_bits
from gtd_jax.results.record import ProblemRecord
from gtd_jax.tracing import flags
from gtd_jax.tracing.fingerprints import digest
from gtd_jax.tracing.types import Array, Bits, Flag, Key, Tree, Weights

T = TypeVar("T")
ERRORS = "rmspbe", "rmsve", "rmsbe", "neu"
_MANY_FEATURES = 1024


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field that is part of a pytree's structure."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, kw_only_default=True)
def pytree(cls: type[T]) -> type[T]:
    """Make a problem class a frozen pytree. Its `recipe` stays on the host."""
    frozen_class: Any = dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)(cls)
    fields = [field for field in dataclasses.fields(frozen_class) if field.name != "recipe"]
    return jax.tree_util.register_dataclass(
        frozen_class,
        data_fields=[field.name for field in fields if not field.metadata],
        meta_fields=[field.name for field in fields if field.metadata],
        drop_fields=["recipe"],
    )


class Step(NamedTuple):
    """What `Problem.step` returns. After an episode's end, `state` is the next one's first."""

    state: Any
    transition: Transition
    episode_end: Flag


def few_columns(used: np.ndarray, size: int) -> np.ndarray | None:
    """The `used` ones of `size` features, or None if picking them out would save little."""
    columns = np.unique(used).astype(np.int32)
    return columns if size > _MANY_FEATURES and 0 < 4 * len(columns) < size else None


@pytree
class Problem:
    """A source of experience, with the errors of weights learned from it.

    Its arrays are NumPy float64; a run casts them to JAX's precision.

    Attributes:
        initial_weights: [n], or [G, n] with G predictions.
        errors: The squared errors that it has, by the name of their metric.
        value_scale: The size of its initial values and of the rewards that reach the values, for
            telling when a run has diverged.
        off_policy: Whether target and behaviour differ.
        varied_interest: Whether the interest is anything but 1.
        start_columns: The features that can be on at an episode's start, if they are few of many.
        values: "state" or "action".
        episodic: Every episode under the behaviour policy ends.
        time_limit: Episodes are truncated after this many steps.
        estimated: The errors are estimates from samples.
        missing_errors: Why it has none of some errors, as (metric, reason) pairs.
        no_values: Why it has no values for a learner to find; empty if it has.
        differential: It is an average-reward problem: its discount is 1, and it never ends. None
            where nothing shows whether it ends.
        code: A fingerprint of the caller's functions that it is made of.
        encoder: Makes its features into what the learner reads. Only a problem with the linear
            one has `errors`.
        held_out: The samples behind a network's estimated errors.
        recipe: How it was made, for the record.
    """

    resampled: ClassVar[bool] = False  # its seeds draw from one set of data
    known_finite: ClassVar[bool] = (
        True  # all of its experience was seen to be finite when it was made
    )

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
        """The environment's state at the start of a first episode."""
        return self.init_state(random_bits(key_bits(key), 0, 1, self.bits_width)[:, 0])

    @flags.with_plain_arithmetic
    def step(self, key: Key, state: Tree) -> Step:
        """Follow the behaviour policy for one step, restarting if the episode ends."""
        return self.behaviour_step(random_bits(key_bits(key), 1, 1, self.bits_width)[:, 0], state)

    def current(self) -> "Problem":
        """This problem, or a new one if the caller's functions compute something else by now."""
        if not (self.recipe and self.recipe.latest):
            return self
        if (latest := self.recipe.latest()).code == self.code:
            return self
        return amended(latest, factory=self.recipe.factory, arguments=self.recipe.arguments)

    def with_encoder(self, kind: type[Encoder], by_action: bool = False) -> Self:
        """Returns the problem as a learner that is not linear sees it.

        Args:
            kind: Of the learner's encoder.
            by_action: Ask for action values, even from the features of states.
        """
        values, encoder = "action" if by_action else self.values, kind(self.encoder.image)
        if (values, encoder) == (self.values, self.encoder):
            return self
        encoded = dataclasses.replace(self, encoder=encoder, errors={}, values=values)
        encoded = amended(encoded, latest=None) if self.recipe else encoded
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
        """The evaluator of any value function. Without a model, it goes by held-out samples."""
        return SampleEvaluator(self.held_out, self.mean_start_value)

    def mean_start_value(self, values: Values, state: Any) -> Array:
        """The mean of some values over sampled starts of episodes, under the target policy."""
        raise NotImplementedError

    @property
    def bits_width(self) -> int:
        """How many random words a step takes."""
        return 4

    def init_state(self, bits: Bits) -> Tree:
        """`reset`, from random words that were drawn ahead."""
        raise NotImplementedError

    def behaviour_step(self, bits: Bits, state: Any) -> Step:
        """`step`, from random words that were drawn ahead."""
        raise NotImplementedError

    def start_features(self, state: Any) -> Array:
        """The mean features at an episode's start under the target policy, [n]."""
        raise NotImplementedError

    def start_entries(self, state: Any) -> Array:
        """`start_features`, in the `start_columns` alone if it has those."""
        features = jnp.asarray(self.start_features(state))
        return features if self.start_columns is None else features[..., self.start_columns]

    @classmethod
    def aligned(cls, problems: Sequence[Self]) -> Sequence[Self]:
        """The problems, padded to one shape wherever padding can do that."""
        return problems

    @property
    def predictions(self) -> int | None:
        """How many value functions are learned at once; None for a single one."""
        shape = np.shape(self.initial_weights)
        return shape[0] if len(shape) == 2 else None

    @property
    def name(self) -> str:
        return self.recipe.factory if self.recipe else "the problem"

    @property
    def default_metrics(self) -> tuple[str, ...]:
        return ("rmspbe",)

    def as_sampled_average_reward(self) -> Self:
        """For a problem without a model that was seen never to end, at discount 1."""
        reason = "it is an average-reward problem, whose errors need a model. Use 'average_reward'"
        sampled = dataclasses.replace(self, differential=True, errors={})
        return sampled.without_errors(dict.fromkeys(ERRORS, reason))

    def require(self, metric: str) -> None:
        """Raise a ValueError that says why, if it has no such error."""
        if reason := self.no_values or dict(self.missing_errors).get(metric):
            raise ValueError(f"{self.name} has no {metric}: {reason}")

    def error(self, metric: str) -> Quadratic:
        """The square that a metric is based on, or a ValueError that says why there is none."""
        self.require(metric)
        if not self.encoder.linear:
            raise ValueError(f"these weights are a network's; pass network= to {metric}")
        return self.errors[metric]

    @property
    def identity(self) -> str:
        """A hash of the arrays that it was given. Its `record` also tells functions apart."""
        return self.recipe.digest if self.recipe else digest(self)

    @property
    def record(self) -> ProblemRecord:
        """What a result says of it."""
        recipe = self.recipe or Recipe()
        return ProblemRecord(
            self.identity,
            recipe.factory,
            recipe.arguments,
            self.code,
            resampled=self.resampled,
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
