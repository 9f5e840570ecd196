"""How a problem was made, for the record of a result."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np

from gtd_jax.errors.network import HeldOut
from gtd_jax.results.record import Json, Sketch
from gtd_jax.tracing import flags

_RECORDED_ENTRIES = 2000  # larger arrays are recorded by their shape alone


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The part of a problem that stays on the host when the problem goes into a compiled call.

    Attributes:
        digest: A hash of the problem's given arrays. Saved results hold it, so it cannot change.
        factory: The name of the function that made the problem.
        arguments: The factory's arguments, as JSON values that keep none of the caller's data
            alive.
        latest: For a problem made of the caller's functions, returns the problem that those
            functions define by now.
        held_out: Takes the problem with another encoder. Returns the samples that its errors are
            estimated from, and the reason for each missing error.
        sketch: Tells the problem from other problems, on any hardware.
        former_digest: The digest by which results up to release 0.2.0 name the problem, if that
            differs from `digest`.
    """

    digest: str = ""
    factory: str = ""
    arguments: Mapping[str, Json] = dataclasses.field(default_factory=dict)
    latest: Callable[[], Any] | None = None
    held_out: Callable[[Any], tuple[HeldOut, dict[str, str]]] | None = None
    sketch: Sketch | None = None
    former_digest: str = ""


class _HasRecipe(Protocol):
    @property
    def recipe(self) -> Recipe | None: ...


ProblemOrFamily = TypeVar("ProblemOrFamily", bound=_HasRecipe)
Arguments = ParamSpec("Arguments")


def with_recipe(problem: ProblemOrFamily, **changes: object) -> ProblemOrFamily:
    """Returns a problem or a family with some fields of its recipe changed."""
    recipe = dataclasses.replace(problem.recipe or Recipe(), **changes)  # type: ignore[arg-type]
    return dataclasses.replace(problem, recipe=recipe)  # type: ignore[type-var]


def _entries(value: object) -> int:
    if isinstance(value, list | tuple):
        return len(value) and len(value) * _entries(value[0])
    return getattr(value, "size", 1)


def brief(value: object) -> Json:
    """Summarises an argument as a JSON value. Large arrays are given by their size alone."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        if _entries(value) > _RECORDED_ENTRIES:
            return f"sequence of {len(value)}"
        return [brief(entry) for entry in value]
    if hasattr(value, "__array__"):
        if len(shape := np.shape(value)) > 1 and not hasattr(value, "dtype"):
            return f"array of shape {shape}"  # a table, whose columns may share no dtype
        array = np.asarray(value)
        small = array.size <= _RECORDED_ENTRIES and array.dtype.kind in "biufU"
        return array.tolist() if small else f"array of shape {array.shape}"
    if spec := getattr(value, "spec", None):  # a Gymnasium environment
        return {"id": spec.id, **{name: brief(argument) for name, argument in spec.kwargs.items()}}
    return getattr(value, "__name__", type(value).__name__)


def recorded(factory: Callable[Arguments, ProblemOrFamily]) -> Callable[Arguments, ProblemOrFamily]:
    """Wraps a factory, so that the problem it returns records its name and arguments."""
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def make(*args: Arguments.args, **kwargs: Arguments.kwargs) -> ProblemOrFamily:
        with flags.plain_arithmetic():
            problem = factory(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = {name: brief(value) for name, value in bound.arguments.items()}
        return with_recipe(problem, factory=factory.__name__, arguments=arguments)

    return make
