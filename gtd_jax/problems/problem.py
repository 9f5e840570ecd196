"""What a problem is."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.errors.network import Gaps, HeldOut, Predict
from gtd_jax.errors.quadratic import Quadratic
from gtd_jax.learner.network import PerAction, Values
from gtd_jax.learner.sparse import Features, as_array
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
    made: Any = dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)(cls)
    fields = [field for field in dataclasses.fields(made) if field.name != "recipe"]
    return jax.tree_util.register_dataclass(
        made,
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
        input_shape: A network gets the features in this shape, as those of an image.
        for_networks: It comes from `as_networks_see`, and has no `errors` of linear weights.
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
    input_shape: tuple[int, ...] | None = static(None)
    for_networks: bool = static(False)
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
        if self.for_networks or not (self.recipe and self.recipe.latest):
            return self
        if (latest := self.recipe.latest()).code == self.code:
            return self
        return amended(latest, factory=self.recipe.factory, arguments=self.recipe.arguments)

    def as_networks_see(self, by_action: bool) -> Self:
        """The problem whose transitions hold a network's inputs, with its errors.

        With action features, each is an input. Otherwise `by_action` asks for an output per action.
        """
        values = "action" if by_action else self.values
        if self.for_networks and values == self.values:
            return self
        seen = dataclasses.replace(self, for_networks=True, errors={}, values=values)
        if self.differential:
            reason = "the errors of a network are not defined on an average-reward problem"
            return dataclasses.replace(
                seen, missing_errors=tuple(dict.fromkeys(ERRORS, reason).items())
            )
        if not self.estimated or self.no_values:
            return seen
        if not (self.recipe and self.recipe.held_out):
            lost = dict.fromkeys(self.errors, "its samples stay behind when it passes through jit")
            return dataclasses.replace(seen, missing_errors=(*self.missing_errors, *lost.items()))
        with jax.core.eval_context(), flags.plain_arithmetic(), flags.quiet_overflow():
            held_out, missing_errors = self.recipe.held_out(seen)
        return dataclasses.replace(
            seen, held_out=held_out, missing_errors=tuple(missing_errors.items())
        )

    def as_input(self, features: Features) -> Any:
        """What a learner gets of the features at one place: [n], or [A, n]."""
        if not self.for_networks:
            return features
        array = jnp.asarray(as_array(features))
        return PerAction(array) if array.ndim == 2 else array.reshape(self.input_shape or -1)

    def network_fields(
        self,
        phi: Features,
        action: Array,
        next_phi: Features,
        next_policy: Array | None,
        next_behaviour: Array | None = None,
        next_action: Array | None = None,
    ) -> dict[str, Tree]:
        """The fields of a transition that tell a network which action values it is about."""
        given = {name: value for name, value in locals().items() if name != "self"}
        return given | {"phi": self.as_input(phi), "next_phi": self.as_input(next_phi)}

    def gaps(self, values: Values, bootstrapped: bool) -> Gaps:
        """A network's gaps to the true values, or to one step of the target policy."""
        assert self.held_out is not None  # else it lacks every error
        return (self.held_out.bellman_gaps if bootstrapped else self.held_out.value_gaps)(values)

    def start_value_of(self, values: Values, state: Any) -> Array:
        """A network's mean value at an episode's start, under the target policy."""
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
        missing_errors = tuple(dict.fromkeys(ERRORS, reason).items())
        return dataclasses.replace(
            self, differential=True, errors={}, missing_errors=missing_errors
        )

    def require(self, metric: str) -> None:
        """Raise a ValueError that says why, if it has no such error."""
        if reason := self.no_values or dict(self.missing_errors).get(metric):
            raise ValueError(f"{self.name} has no {metric}: {reason}")

    def error(self, metric: str) -> Quadratic:
        """The square that a metric is based on, or a ValueError that says why there is none."""
        self.require(metric)
        if self.for_networks:
            raise ValueError(f"these weights are a network's; pass network= to {metric}")
        return self.errors[metric]

    def network_error(self, metric: str, predict: Predict, theta: Tree) -> Array:
        """The same square for a network."""
        self.require(metric)
        gaps = self.gaps(lambda x: predict(theta, x), bootstrapped=metric != "rmsve")
        return gaps.squared(metric, predict, theta)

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
        shown = [f"{k}={v!r}" for k, v in arguments.items() if isinstance(v, str | int | float)]
        many = f"{self.predictions} predictions of " if self.predictions else ""
        size = np.shape(self.initial_weights)[-1]
        return f"<{self.name}({', '.join(shown)}): {many}{self.values} values, {size} features>"
