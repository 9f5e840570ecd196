"""Hyper-parameters: their NamedTuple types, and what each is declared to be."""

import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import sys
import types
import typing
from collections.abc import Hashable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Protocol, Self, TypeAlias

import jax

from gtd_jax.checks import inputs
from gtd_jax.tracing.types import Array


class Params(Protocol):
    """One setting, as the equations see it: a NamedTuple with a field per hyper-parameter."""

    _fields: ClassVar[tuple[str, ...]]
    _field_defaults: ClassVar[dict[str, object]]

    @classmethod
    def _make(cls, values: Iterable[object]) -> Self: ...

    def __getattr__(self, name: str) -> Array: ...


class _Default(enum.Enum):
    REQUIRED = "required"


@dataclasses.dataclass(frozen=True)
class Hyper:
    """Declares a hyper-parameter's default, and the values that it may take.

    Nothing is inferred from its name or from a value. Give the declaration to `hyperparameters` or
    to any `hyper=` in place of a plain default. In a NamedTuple of your own, annotate the field
    with `Annotated[float, Hyper(...)]`; `int` declares an integer.

    Attributes:
        default: Its value where none is given. Without a default, it is required.
        at_least: The lowest value that it may take.
        above: A bound that it must exceed.
        at_most: The highest value that it may take.
        finite: Whether infinity is refused.
        integer: Whether it is a whole number that is known when the update is compiled, so that it
            can be a size or an index. Each value is then compiled on its own.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.hyperparameters(mix=gtd.Hyper(0.5, at_least=0, at_most=1))(mix=2)
        Traceback (most recent call last):
        ValueError: mix must lie in [0, 1], but mix is 2
    """

    default: object = _Default.REQUIRED
    _: dataclasses.KW_ONLY
    at_least: float = -math.inf
    above: float | None = None
    at_most: float = math.inf
    finite: bool = True
    integer: bool = False

    @property
    def required(self) -> bool:
        return self.default is _Default.REQUIRED

    def check(self, name: str, value: object) -> None:
        """Refuses a value that breaks the declaration.

        Args:
            name: The hyper-parameter's name, for the error.
            value: A number or an array of them. None and traced values are not checked.

        Raises:
            ValueError: If a value is no number, is NaN, is out of bounds, or is not finite or whole
                where it must be.
        """
        if value is None or isinstance(value, jax.core.Tracer):
            return
        array = inputs.numbers(name, value, infinite=not self.finite)
        rule = f"must lie in [{self.at_least:g}, {self.at_most:g}]"
        if (self.at_least, self.at_most) == (0, math.inf):
            rule = "must not be negative"
        inputs.refuse(name, array, (array < self.at_least) | (array > self.at_most), rule)
        if self.above is not None:
            inputs.refuse(name, array, array <= self.above, f"must be above {self.above:g}")
        if self.integer:
            inputs.refuse(name, array, array.round() != array, "is declared as an integer")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Undeclared(Hyper):
    """An undeclared hyper-parameter. It may be text, a function or any non-NaN number."""

    finite: bool = False

    def check(self, name: str, value: object) -> None:
        if not isinstance(value, str) and not callable(value):
            super().check(name, value)


Declaration: TypeAlias = Hyper | float | None  # a plain value is a default, and declares no range


def non_negative(default: object = _Default.REQUIRED) -> Hyper:
    return Hyper(default, at_least=0)


def fraction(default: object) -> Hyper:
    return Hyper(default, at_least=0, at_most=1)


def hyperparameters(*required: str, **declared: Declaration) -> type[Any]:
    """Makes a NamedTuple type of hyper-parameters, for the `params` of an algorithm or an agent.

    Args:
        *required: The names of those that have no default and no bounds.
        **declared: The others, each a `Hyper` or a plain default.

    Returns:
        A NamedTuple type whose required fields come first. When it is called with keywords alone,
        it raises a ValueError for a name that is unknown or missing, or a value out of bounds.

    Raises:
        ValueError: If a default breaks its declaration, or a name cannot be a NamedTuple's field.

    Examples:
        >>> import gtd_jax as gtd
        >>> Params = gtd.hyperparameters("alpha", eta=1.0)
        >>> Params(alpha=0.1)
        Params(alpha=0.1, eta=1.0)
    """
    return extended(_params_type(tuple((name, _Undeclared()) for name in required)), declared)


def extended(
    params: type[Params], added: Mapping[str, Declaration], without: Iterable[str] = ()
) -> type[Params]:
    """Returns the type `params` with further hyper-parameters, or new defaults for present ones."""
    dropped = set(without)
    declared = {
        name: declaration
        for name, declaration in declarations(params).items()
        if name not in dropped
    }
    for name, declaration in added.items():
        if not isinstance(declaration, Hyper):
            declaration = dataclasses.replace(
                declared.get(name, _Undeclared()), default=declaration
            )
        if not declaration.required:
            declaration.check(name, declaration.default)
        declared[name] = declaration
    return _params_type(tuple(sorted(declared.items(), key=lambda pair: not pair[1].required)))


def _params_type(declared: tuple[tuple[str, Hyper], ...]) -> type[Params]:
    """Makes the type. Equal declarations share one, so their algorithms share compiled programs."""
    try:
        hash(declared)
    except TypeError:  # a default is an array
        return _new_params_type(declared)
    return _shared_params_type(declared, repr(declared))


@functools.lru_cache(maxsize=512)
def _shared_params_type(declared: tuple[tuple[str, Hyper], ...], spelling: str) -> type[Params]:
    """Caches the type. `spelling` tells apart values that are equal, such as 1, 1.0 and True."""
    return _new_params_type(declared)


def _new_params_type(declared: tuple[tuple[str, Hyper], ...]) -> type[Params]:
    defaults = [declaration.default for _, declaration in declared if not declaration.required]
    base = collections.namedtuple("Params", dict(declared), defaults=defaults)  # type: ignore[misc]

    def new(cls: type[Any], *args: object, **keywords: object) -> base:
        # Positional values are not checked: JAX rebuilds pytrees that way, and a gradient with
        # respect to params may well be out of bounds.
        if not args:
            check_names(cls, keywords, "this algorithm")
            for name, declaration in declared:
                declaration.check(name, keywords.get(name))
        return base.__new__(cls, *args, **keywords)

    def reduce(params: base) -> tuple[object, ...]:
        # The type has no name by which pickle could find it, but a subclass may have.
        if type(params).__base__ is base:
            return _unpickled, (declared, tuple(params))
        return type(params), tuple(params)

    hints = {name: Annotated[float, declaration] for name, declaration in declared}
    members = {"__new__": new, "__reduce__": reduce, "__slots__": (), "__annotations__": hints}
    return type("Params", (base,), members)


def _unpickled(declared: tuple[tuple[str, Hyper], ...], values: tuple[object, ...]) -> Params:
    return _params_type(declared)._make(values)


def declarations(params: type[Params]) -> dict[str, Hyper]:
    """Returns what the annotations of a NamedTuple class declare, with its defaults."""
    return _declarations(typing.cast(Hashable, params))


@functools.lru_cache(maxsize=512)
def _declarations(params: type[Params]) -> dict[str, Hyper]:
    hints: dict[str, object] = {}
    for owner in reversed(params.__mro__):
        scope = vars(sys.modules.get(owner.__module__, typing))
        for name, hint in inspect.get_annotations(owner).items():
            with contextlib.suppress(NameError):  # a name that only a type checker imports
                holder = types.SimpleNamespace(__annotations__={name: hint})
                hints |= typing.get_type_hints(holder, scope, include_extras=True)
    return {
        name: dataclasses.replace(
            _declared_by(hints.get(name)),
            default=params._field_defaults.get(name, _Default.REQUIRED),
        )
        for name in params._fields
    }


def _declared_by(hint: object) -> Hyper:
    kind, *annotations = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint,)
    declaration = next(
        (annotation for annotation in annotations if isinstance(annotation, Hyper)), None
    )
    if kind in (int, int | None):
        return dataclasses.replace(declaration or Hyper(), integer=True)
    return declaration or _Undeclared()


def check_names(params: type[Params], names: Iterable[str], owner: str) -> None:
    """Refuses names that the type `params` lacks, and the absence of required ones."""
    names = list(names)
    takes = f"{owner} takes {', '.join(params._fields)}"
    for name in names:
        if name not in params._fields:
            raise ValueError(f"unknown hyper-parameter {name!r}: {takes}")
    for name in params._fields:
        if name not in names and name not in params._field_defaults:
            raise ValueError(f"missing hyper-parameter {name!r}: {takes}")


def build(params: type[Params], values: Mapping[str, object]) -> Params:
    """Makes params from values that were checked before, and may by now be traced."""
    return params._make(values[name] for name in params._fields)
