"""What a problem is."""

import dataclasses
import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, dataclass_transform

import jax
import numpy as np

from gtd_jax.errors.quadratic import Quadratic
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.sampling import noise

T = TypeVar("T")
Arguments = ParamSpec("Arguments")
_RECORDED_ENTRIES = 2000  # larger arrays are recorded by their shape alone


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
    episode_end: Any


@pytree
class Problem:
    """A source of experience, with the errors of weights learned from it.

    Its arrays are NumPy float64; a run casts them to JAX's precision.

    Attributes:
        initial_weights: [n], or [G, n] with G predictions.
        errors: The squared errors that it has, by the name of their metric.
        reward_scale: The size of its rewards, for telling when a run has diverged.
        off_policy: Whether target and behaviour differ.
        varied_interest: Whether the interest is anything but 1.
        values: "state" or "action".
        episodic: Every episode under the behaviour policy ends.
        time_limit: Episodes are truncated after this many steps.
        estimated: The errors are estimates from samples.
        lacking: Why it has none of some errors, as (metric, reason) pairs.
        recipe: How it was made, for the record.
    """

    initial_weights: Any
    errors: dict[str, Quadratic]
    reward_scale: Any
    off_policy: Any
    varied_interest: Any = np.False_
    values: str = static()
    episodic: bool = static()
    time_limit: int | None = static(None)
    estimated: bool = static(False)
    lacking: tuple[tuple[str, str], ...] = static(())
    recipe: dict[str, Any] | None = None

    def reset(self, key: jax.Array) -> Any:
        """The environment's state at the start of a first episode."""
        return self.begin(noise(key, 0, 1, self.noise_width)[:, 0])

    def step(self, key: jax.Array, state: Any) -> Step:
        """Follow the behaviour policy for one step, restarting if the episode ends."""
        return self.advance(noise(key, 1, 1, self.noise_width)[:, 0], state)

    @property
    def noise_width(self) -> int:
        """How many random words a step takes."""
        return 4

    def begin(self, words: Any) -> Any:
        """`reset`, from random words that were drawn ahead."""
        raise NotImplementedError

    def advance(self, words: Any, state: Any) -> Step:
        """`step`, from random words that were drawn ahead."""
        raise NotImplementedError

    def start_features(self, state: Any) -> Any:
        """The mean features at an episode's start under the target policy, [n]."""
        raise NotImplementedError

    @classmethod
    def aligned(cls, problems: Sequence[Any]) -> Sequence[Any]:
        """The problems, padded to one shape wherever padding can do that."""
        return problems

    @property
    def predictions(self) -> int | None:
        """How many value functions are learned at once; None for a single one."""
        shape = np.shape(self.initial_weights)
        return shape[0] if len(shape) == 2 else None

    @property
    def name(self) -> str:
        return self.recipe["factory"] if self.recipe else "the problem"

    @property
    def default_metrics(self) -> tuple[str, ...]:
        return ("rmspbe",)

    def error(self, metric: str) -> Quadratic:
        """The square that a metric is based on, or a ValueError that says why there is none."""
        if metric not in self.errors:
            raise ValueError(f"{self.name} has no {metric}: {dict(self.lacking)[metric]}")
        return self.errors[metric]

    @property
    def identity(self) -> str:
        """A hash of its definition."""
        return self.recipe["digest"] if self.recipe else digest(self)

    @functools.cached_property
    def record(self) -> str:
        """The recipe as JSON text."""
        return json.dumps(self.recipe or {"digest": self.identity}, default=plain)

    def __repr__(self) -> str:
        arguments = (self.recipe or {}).get("arguments", {})
        shown = [f"{k}={v!r}" for k, v in arguments.items() if isinstance(v, str | int | float)]
        many = f"{self.predictions} predictions of " if self.predictions else ""
        size = np.shape(self.initial_weights)[-1]
        return f"<{self.name}({', '.join(shown)}): {many}{self.values} values, {size} features>"


def plain(value: Any) -> Any:
    """What stands for a value in JSON."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        small = value.size <= _RECORDED_ENTRIES
        return value.tolist() if small else f"array of shape {value.shape}"
    if spec := getattr(value, "spec", None):  # a Gymnasium environment
        return {"id": spec.id, **spec.kwargs}
    return getattr(value, "__name__", type(value).__name__)


def _brief(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments as JSON values, which hold on to none of the caller's data."""

    def brief(value: Any) -> Any:
        if isinstance(value, list | tuple) or hasattr(value, "__array__"):
            value = np.asarray(value)
        return plain(value)

    return {name: brief(value) for name, value in arguments.items()}


def digest(arrays: Any) -> str:
    """A short hash of the arrays in a pytree."""
    state = hashlib.sha256()
    for leaf in map(np.asarray, jax.tree.leaves(arrays)):
        state.update(f"{leaf.dtype}{leaf.shape}".encode())
        state.update(leaf.tobytes())
    return state.hexdigest()[:16]


def make_recipe(factory: str, arguments: dict[str, Any], definition: Any) -> dict[str, Any]:
    """The record of a problem. The arrays in `definition` tell it from every other."""
    return {"factory": factory, "arguments": arguments, "digest": digest(definition)}


def recorded(factory: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Note a factory's name and arguments in the problem that it returns."""
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def make(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        problem: Any = factory(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        recipe = problem.recipe | {
            "factory": factory.__name__,
            "arguments": _brief(bound.arguments),
        }
        return dataclasses.replace(problem, recipe=recipe)

    return make
