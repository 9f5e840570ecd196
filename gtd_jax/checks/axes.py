"""The axes of a grid: a sequence is an axis, a dict labels its values, a scalar is fixed."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Fixed:
    """A value that `split_axes` never takes for an axis."""

    value: object


def fixed(value: object) -> Fixed:
    """Marks an array, a list or a dict as one value, where a grid would take it for an axis.

    Args:
        value: A hyper-parameter for `gtd.sweep`, or an argument for `gtd.problem_grid`.

    Returns:
        A wrapper that the grid removes, so that every cell gets `value` as it is.

    Examples:
        >>> import gtd_jax as gtd
        >>> def loop(features, discount):  # one state, with one action that returns to it
        ...     return gtd.problems.from_arrays(
        ...         [[[1]]], [[[1]]], discount, [[1]], [[1]], features, start=[1]
        ...     )
        >>> grid = gtd.problem_grid(loop, features=gtd.fixed([[1, 2]]), discount=[0.5, 0.9])
        >>> list(grid.axes)
        ['discount']
    """
    return Fixed(value)


class AxisValues(NamedTuple):
    """The labels of an axis, as its coordinate, and the values that they stand for."""

    labels: np.ndarray
    values: Sequence[object]


def split_axes(arguments: Mapping[str, object]) -> tuple[dict[str, AxisValues], dict[str, object]]:
    """Splits arguments into the axes, in the caller's order, and the fixed values."""
    axes = {}
    fixed_values = {}
    for name, value in arguments.items():
        if isinstance(value, Mapping | list | tuple | range) or getattr(value, "ndim", 0) > 0:
            axes[name] = _axis(name, value)
        elif isinstance(value, set | frozenset | Iterator):
            raise ValueError(f"{name}={value!r} has no fixed order; pass a list")
        else:
            fixed_values[name] = value.value if isinstance(value, Fixed) else value
    return axes, fixed_values


def _axis(
    name: str, argument: Mapping[object, object] | Sequence[object] | np.ndarray
) -> AxisValues:
    if not len(argument):
        raise ValueError(f"the axis {name}={argument!r} is empty")
    if not isinstance(argument, Mapping) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(argument)
    ):
        return AxisValues(np.arange(len(argument)), argument)
    entries = (
        list(argument) if isinstance(argument, Mapping | list | tuple) else np.asarray(argument)
    )
    if isinstance(entries, np.ndarray) and entries.dtype in (np.int64, np.float64):
        entries = entries.tolist()
    labels = [_label(name, entry) for entry in entries]
    if len({isinstance(label, str) for label in labels}) > 1:
        raise ValueError(
            f"the axis {name}={argument!r} mixes text and numbers; label it with a dict"
        )
    if len(set(labels)) < len(labels):
        repeated = next(label for i, label in enumerate(labels) if label in labels[:i])
        raise ValueError(f"the axis {name} has the repeated value {repeated!r}")
    return AxisValues(
        np.array(labels), list(argument.values()) if isinstance(argument, Mapping) else labels
    )


def _label(name: str, entry: object) -> object:
    if not isinstance(entry, str | int | float):
        array = np.asarray(entry, dtype=object if isinstance(entry, list | tuple) else None)
        if array.ndim or array.dtype.kind not in "biufU":
            raise ValueError(
                f"the axis {name} holds {entry!r}, which is no number or text. Give such values "
                "labels with a dict, or pass a single one as gtd.fixed(value)"
            )
        # Going through text turns float32's 0.1 into the 0.1 that the caller will select by.
        entry = float(str(array[()])) if array.dtype.kind == "f" else array.item()
    if entry != entry:
        raise ValueError(f"{name} must not be NaN")
    return entry.item() if isinstance(entry, np.generic) else entry
