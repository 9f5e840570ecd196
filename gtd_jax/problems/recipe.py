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
    """What stays on the host when a problem goes into a compiled call.

    Attributes:
        digest: A hash of the arrays that it was given. Saved results hold it, so it cannot change.
        factory: The function that made it.
        arguments: That function's, as JSON values, which hold on to none of the caller's data.
        latest: For a problem made of the caller's functions, the one that they define by now.
        held_out: From the problem with another encoder, the samples behind its estimated errors,
            and why those lack some errors.
        sketch: What tells it from other problems, on any hardware.
        former_digest: The digest by which results up to release 0.2.0 name it, if that is another.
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


def amended(problem: ProblemOrFamily, **changes: object) -> ProblemOrFamily:
    """A problem or a family with some of its recipe changed."""
    recipe = dataclasses.replace(problem.recipe or Recipe(), **changes)  # type: ignore[arg-type]
    return dataclasses.replace(problem, recipe=recipe)  # type: ignore[type-var]


def _entries(value: object) -> int:
    if isinstance(value, list | tuple):
        return len(value) and len(value) * _entries(value[0])
    return getattr(value, "size", 1)


def brief(value: object) -> Json:
    """What stands for an argument in JSON."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        if _entries(value) > _RECORDED_ENTRIES:
            return f"sequence of {len(value)}"
        return [brief(entry) for entry in value]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        small = array.size <= _RECORDED_ENTRIES and array.dtype.kind in "biufU"
        return array.tolist() if small else f"array of shape {array.shape}"
    if spec := getattr(value, "spec", None):  # a Gymnasium environment
        return {"id": spec.id, **{name: brief(argument) for name, argument in spec.kwargs.items()}}
    return getattr(value, "__name__", type(value).__name__)


def recorded(factory: Callable[Arguments, ProblemOrFamily]) -> Callable[Arguments, ProblemOrFamily]:
    """Note a factory's name and arguments in the problem that it returns."""
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def make(*args: Arguments.args, **kwargs: Arguments.kwargs) -> ProblemOrFamily:
        with flags.plain_arithmetic():
            problem = factory(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = {name: brief(value) for name, value in bound.arguments.items()}
        return amended(problem, factory=factory.__name__, arguments=arguments)

    return make
