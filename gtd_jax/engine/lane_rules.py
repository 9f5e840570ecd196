"""How single primitives act on arrays with a trailing lane axis.

A rule returns the batched result, or None to leave the equation to `jax.vmap`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

SHORT = 32  # sums of up to this many terms are written out, so that they fuse


class Value(NamedTuple):
    """An array, and whether its last axis is the lanes."""

    array: Any
    batched: bool
    is_sum: bool = False  # it ends in a written-out sum, and is not yet stored

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that one lane sees."""
        return np.shape(self.array)[:-1] if self.batched else np.shape(self.array)


def spread(value: Value, lanes: int, shape: tuple[int, ...] | None = None) -> Any:
    """Broadcast to `shape` (by default its own) plus the lanes."""
    full = (*(value.shape if shape is None else shape), lanes)
    if value.batched and value.array.shape == full:
        return value.array
    axes = [*range(len(value.shape)), *([len(full) - 1] if value.batched else [])]
    return lax.broadcast_in_dim(value.array, full, axes)


def _shape(equation: Any) -> tuple[int, ...]:
    return equation.outvars[0].aval.shape


def _elementwise(equation: Any, inputs: list[Value], lanes: int) -> Any:
    arrays = [spread(value, lanes, _shape(equation)) for value in inputs]
    return equation.primitive.bind(*arrays, **equation.params)


def _leading_axes(equation: Any, inputs: list[Value], lanes: int) -> Any:
    """For primitives whose parameters name axes from the front, and so need no change."""
    return equation.primitive.bind(*(spread(value, lanes) for value in inputs), **equation.params)


def _broadcast(equation: Any, inputs: list[Value], lanes: int) -> Any:
    shape = _shape(equation)
    axes = (*equation.params["broadcast_dimensions"], len(shape))
    return lax.broadcast_in_dim(inputs[0].array, (*shape, lanes), axes)


def _reshape(equation: Any, inputs: list[Value], lanes: int) -> Any:
    if equation.params["dimensions"] is not None:
        return None
    return lax.reshape(inputs[0].array, (*_shape(equation), lanes))


def _transpose(equation: Any, inputs: list[Value], lanes: int) -> Any:
    order = equation.params["permutation"]
    return lax.transpose(inputs[0].array, (*order, len(order)))


def _slice(equation: Any, inputs: list[Value], lanes: int) -> Any:
    params = equation.params
    strides = params["strides"] and (*params["strides"], 1)
    start, limit = (*params["start_indices"], 0), (*params["limit_indices"], lanes)
    return lax.slice(inputs[0].array, start, limit, strides)


def _shared_corner(indices: list[Value]) -> list[Any] | None:
    if not indices or any(index.batched for index in indices):
        return None
    return [*(index.array for index in indices), np.zeros((), jnp.result_type(indices[0].array))]


def _dynamic_slice(equation: Any, inputs: list[Value], lanes: int) -> Any:
    if (corner := _shared_corner(inputs[1:])) is None:
        return None
    sizes = (*_shape(equation), lanes)
    return lax.dynamic_slice(inputs[0].array, corner, sizes, allow_negative_indices=False)


def _dynamic_update_slice(equation: Any, inputs: list[Value], lanes: int) -> Any:
    if (corner := _shared_corner(inputs[2:])) is None:
        return None
    whole, part = (spread(value, lanes) for value in inputs[:2])
    return lax.dynamic_update_slice(whole, part, corner, allow_negative_indices=False)


def _terms(value: Value, axes: tuple[int, ...]) -> list[Value]:
    """The slices of `value` at every position along `axes`."""
    if not axes:
        return [value]
    *earlier, last = axes
    earlier = [axis - (axis > last) for axis in earlier]
    return [
        term
        for i in range(value.shape[last])
        for term in _terms(
            Value(lax.index_in_dim(value.array, i, last, keepdims=False), value.batched),
            tuple(earlier),
        )
    ]


def _is_short(value: Value, axes: tuple[int, ...]) -> bool:
    return 0 < math.prod(value.shape[axis] for axis in axes) <= SHORT


def _reduce(combine: Callable[..., Any], equation: Any, inputs: list[Value], lanes: int) -> Any:
    axes = tuple(equation.params["axes"])
    if not _is_short(inputs[0], axes):
        return _leading_axes(equation, inputs, lanes)
    return functools.reduce(combine, [term.array for term in _terms(inputs[0], axes)])


def _dot(equation: Any, inputs: list[Value], lanes: int) -> Any:
    (left_sum, right_sum), (left_batch, right_batch) = equation.params["dimension_numbers"]
    left, right = inputs
    out = equation.outvars[0].aval
    if any(var.aval.dtype != out.dtype for var in equation.invars) or out.dtype == bool:
        return None

    # Number the output's axes, then the lanes, then the summed axes.
    rank = len(out.shape)
    free = iter(range(len(left_batch), rank))

    def labels(value: Value, batch: tuple[int, ...], summed: tuple[int, ...]) -> list[int]:
        named = {axis: i for i, axis in enumerate(batch)}
        named |= {axis: rank + 1 + i for i, axis in enumerate(summed)}
        own = [named[axis] if axis in named else next(free) for axis in range(len(value.shape))]
        return own + [rank] * value.batched

    left_labels = labels(left, left_batch, left_sum)
    right_labels = labels(right, right_batch, right_sum)
    if not _is_short(left, left_sum):
        operands = left.array, left_labels, right.array, right_labels, list(range(rank + 1))
        return jnp.einsum(*operands, precision=equation.params["precision"])

    def aligned(term: Value, names: list[int]) -> Any:
        names = [name for name in names if name <= rank]
        ordered = lax.transpose(term.array, np.argsort(names).tolist())
        return lax.broadcast_in_dim(ordered, (*out.shape, lanes), sorted(names))

    pairs = zip(_terms(left, left_sum), _terms(right, right_sum), strict=True)
    products = [lax.mul(aligned(a, left_labels), aligned(b, right_labels)) for a, b in pairs]
    return functools.reduce(lax.add, products)


_ELEMENTWISE_NAMES = """
    abs add add_any and atan2 ceil clamp convert_element_type copy cos div eq erf exp exp2 expm1
    floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rem
    round rsqrt select_n shift_left shift_right_logical sign sin sqrt square stop_gradient sub
    tanh xor
"""
ELEMENTWISE = frozenset(_ELEMENTWISE_NAMES.split())
RULES: dict[str, Callable[[Any, list[Value], int], Any]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(["concatenate", "rev", "squeeze", "stack"], _leading_axes),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "reduce_and": functools.partial(_reduce, lax.bitwise_and),
    "reduce_max": functools.partial(_reduce, lax.max),
    "reduce_min": functools.partial(_reduce, lax.min),
    "reduce_or": functools.partial(_reduce, lax.bitwise_or),
    "reduce_sum": functools.partial(_reduce, lax.add),
    "reshape": _reshape,
    "slice": _slice,
    "transpose": _transpose,
}
SUMS = {"dot_general", "reduce_max", "reduce_min", "reduce_sum"}
