"""What a problem is."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.errors.quadratic import Quadratic
from gtd_jax.learner.sparse import Features
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.recipe import Recipe, amended
from gtd_jax.problems.sampling import key_words, noise
from gtd_jax.results.record import ProblemRecord
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import is_float
from gtd_jax.tracing.fingerprints import digest
from gtd_jax.tracing.types import Array, Flag, Key, Tree, Weights, Words

T = TypeVar("T")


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


def finite_at_the_end(features: Features, terminated: Array) -> Features:
    """The observation that ends an episode need not have features, but 0 · NaN would be NaN."""
    return jax.tree.map(
        lambda x: jnp.where(terminated & ~jnp.isfinite(x), 0, x) if is_float(x) else x, features
    )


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
        values: "state" or "action".
        episodic: Every episode under the behaviour policy ends.
        time_limit: Episodes are truncated after this many steps.
        estimated: The errors are estimates from samples.
        lacking: Why it has none of some errors, as (metric, reason) pairs.
        endless: Why it has no values for a learner to find; empty if it has.
        code: A fingerprint of the caller's functions that it is made of.
        recipe: How it was made, for the record.
    """

    resampled: ClassVar[bool] = False  # its seeds draw from one set of data
    vetted: ClassVar[bool] = True  # all of its experience was seen to be finite when it was made

    initial_weights: Weights
    errors: dict[str, Quadratic]
    value_scale: Array
    off_policy: Flag
    varied_interest: Flag = np.False_
    values: Literal["state", "action"] = static()
    episodic: bool = static()
    time_limit: int | None = static(None)
    estimated: bool = static(False)
    lacking: tuple[tuple[str, str], ...] = static(())
    endless: str = static("")
    code: str = static("")
    recipe: Recipe | None = None

    @flags.with_plain_arithmetic
    def reset(self, key: Key) -> Tree:
        """The environment's state at the start of a first episode."""
        return self.begin(noise(key_words(key), 0, 1, self.noise_width)[:, 0])

    @flags.with_plain_arithmetic
    def step(self, key: Key, state: Tree) -> Step:
        """Follow the behaviour policy for one step, restarting if the episode ends."""
        return self.advance(noise(key_words(key), 1, 1, self.noise_width)[:, 0], state)

    def current(self) -> "Problem":
        """This problem, or a new one if the caller's functions compute something else by now."""
        if not (self.recipe and self.recipe.latest):
            return self
        if (latest := self.recipe.latest()).code == self.code:
            return self
        return amended(latest, factory=self.recipe.factory, arguments=self.recipe.arguments)

    @property
    def noise_width(self) -> int:
        """How many random words a step takes."""
        return 4

    def begin(self, words: Words) -> Tree:
        """`reset`, from random words that were drawn ahead."""
        raise NotImplementedError

    def advance(self, words: Words, state: Any) -> Step:
        """`step`, from random words that were drawn ahead."""
        raise NotImplementedError

    def start_features(self, state: Any) -> Array:
        """The mean features at an episode's start under the target policy, [n]."""
        raise NotImplementedError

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

    def error(self, metric: str) -> Quadratic:
        """The square that a metric is based on, or a ValueError that says why there is none."""
        if metric not in self.errors:
            raise ValueError(
                f"{self.name} has no {metric}: {self.endless or dict(self.lacking)[metric]}"
            )
        return self.errors[metric]

    @property
    def identity(self) -> str:
        """A hash of its definition."""
        return self.recipe.digest if self.recipe else digest(self)

    @property
    def record(self) -> ProblemRecord:
        """What a result says of it."""
        recipe = self.recipe or Recipe()
        return ProblemRecord(
            self.identity, recipe.factory, recipe.arguments, self.code, resampled=self.resampled
        )

    def __repr__(self) -> str:
        arguments = self.recipe.arguments if self.recipe else {}
        shown = [f"{k}={v!r}" for k, v in arguments.items() if isinstance(v, str | int | float)]
        many = f"{self.predictions} predictions of " if self.predictions else ""
        size = np.shape(self.initial_weights)[-1]
        return f"<{self.name}({', '.join(shown)}): {many}{self.values} values, {size} features>"
