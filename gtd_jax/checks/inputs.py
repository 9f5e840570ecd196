"""Checks on what callers pass in. Each error names the argument and the cause."""

import contextlib
import reprlib
from collections.abc import Iterator, Mapping
from types import EllipsisType
from typing import TypeVar

import chex
import numpy as np

T = TypeVar("T")
PROBABILITY_TOLERANCE = 1e-5  # admits probabilities that were rounded to float32


def floats(name: str, value: object) -> np.ndarray:
    """Copies `value` into a float64 array."""
    try:
        array = np.asarray(value)
        if array.dtype.kind in "USc" or value is None:
            raise TypeError
        return array.astype(np.float64)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be numbers of one regular shape, got {reprlib.repr(value)}"
        ) from None


def numbers(name: str, value: object, *, infinite: bool = False) -> np.ndarray:
    """Converts `value` to a float64 array. Refuses NaN, and infinity unless that is allowed."""
    array = floats(name, value)
    refuse(name, array, np.isnan(array), "must not be NaN")
    if not infinite:
        refuse(name, array, np.isinf(array), "must be finite")
    return array


def refuse(
    name: str, array: np.ndarray, bad: np.ndarray, rule: str, rows: np.ndarray | None = None
) -> None:
    """Raises ValueError for the first entry of `array` that is `bad`, if there is one.

    `rows` gives the number by which the caller knows each row, for the message.
    """
    if bad.any():
        index = tuple(int(i) for i in np.argwhere(bad)[0])
        shown_index = list(index) if rows is None else [int(rows[index[0]]), *index[1:]]
        entry_name = f"{name}{shown_index}" if index else name
        raise ValueError(f"{name} {rule}, but {entry_name} is {array[index]:.9g}")


def unit_interval(name: str, value: object) -> np.ndarray:
    """Checks that `value` holds numbers in [0, 1]."""
    array = numbers(name, value)
    refuse(name, array, (array < 0) | (array > 1), "must lie in [0, 1]")
    return array


def fraction(name: str, value: object) -> float:
    """Checks that `value` is one number in [0, 1]."""
    return float(shaped(name, unit_interval(name, value), ()))


def non_negative(name: str, value: object) -> np.ndarray:
    """Checks that `value` holds finite numbers that are at least 0."""
    array = numbers(name, value)
    refuse(name, array, array < 0, "must not be negative")
    return array


def positive(name: str, value: object) -> np.ndarray:
    """Checks that `value` holds finite numbers above 0."""
    array = numbers(name, value)
    refuse(name, array, array <= 0, "must be positive")
    return array


def flags(name: str, value: object) -> np.ndarray:
    """Converts `value` to booleans, which may be written as 0 and 1."""
    array = numbers(name, value)
    refuse(name, array, (array != 0) & (array != 1), "must be a mask of True and False")
    return array.astype(bool)


def shaped(
    name: str, array: T, *shapes: tuple[int | EllipsisType | None, ...], advice: str = ""
) -> T:
    """Checks that `array` has one of the shapes, in which None is any size and ... is any axes."""
    for shape in shapes:
        with contextlib.suppress(AssertionError):
            chex.assert_shape(array, shape)
            return array
    expected = " or ".join(map(str, shapes)).replace("Ellipsis", "...").replace("None", "any")
    raise ValueError(f"{name} has shape {np.shape(array)}, but must have shape {expected}{advice}")


def distributions(name: str, array: np.ndarray, unused: np.ndarray | bool = False) -> np.ndarray:
    """Checks and normalises probabilities along the last axis.

    Rows that are flagged in `unused` may hold anything, and come back uniform.
    """
    array = np.where(np.expand_dims(unused, -1), 1 / array.shape[-1], array)
    refuse(name, array, array < 0, "holds probabilities, which must not be negative")
    totals = array.sum(axis=-1)
    if (wrong := np.abs(totals - 1) > PROBABILITY_TOLERANCE).any():
        index = [int(i) for i in np.argwhere(wrong)[0]]
        raise ValueError(
            f"{name} holds probabilities, which must sum to 1, "
            f"but {name}{index or ''} sums to {totals[tuple(index)]:.9g}"
        )
    return array / totals[..., None]


def count(name: str, value: object, least: int = 1, most: int = 2**31 - 2) -> int:
    """Checks that `value` is a whole number within bounds. A float such as `1e6` counts as one."""
    array = np.asarray(value)
    if array.ndim or array.dtype.kind not in "iuf" or not np.isfinite(array) or array % 1:
        raise ValueError(f"{name} must be a whole number, got {name}={value!r}")
    if not least <= int(array) <= most:
        bound = f"at least {least}" if array < least else f"at most {most}"
        raise ValueError(f"{name} must be {bound}, got {name}={value!r}")
    return int(array)


def one_of(name: str, value: object, options: Mapping[str, T]) -> T:
    """Looks up the option that `value` names."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(map(repr, options))}")
    return options[value]


def function(name: str, value: T) -> T:
    """Checks that `value` can be called."""
    if not callable(value):
        raise ValueError(f"{name} must be a function, got {value!r}")
    return value


@contextlib.contextmanager
def noting(note: str) -> Iterator[None]:
    """Adds a note to any error from the caller's own code, to say where the library called it."""
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise
