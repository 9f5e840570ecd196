"""How single primitives act on arrays with a trailing lane axis.

A rule returns the batched result, or None to leave the equation to `jax.vmap`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from gtd_jax.problems.sampling import pick
from gtd_jax.tracing.jaxprs import shape_of
from gtd_jax.tracing.types import Array

_CHUNK = 8
SHORT = 32  # sums of up to this many terms are written out, so that they fuse


class Value(NamedTuple):
    """An array, and whether its last axis is the lanes."""

    array: Array
    batched: bool
    is_sum: bool = False  # it ends in a written-out sum, and is not yet stored

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that one lane sees."""
        return np.shape(self.array)[:-1] if self.batched else np.shape(self.array)

    @property
    def is_shared(self) -> bool:
        """Whether all lanes are sure to see the same, as they are if there is only one."""
        return not self.batched or self.array.shape[-1] == 1

    @property
    def shared(self) -> Array:
        """What every lane sees."""
        return self.array.reshape(self.shape) if self.batched else self.array


Rule: TypeAlias = Callable[[JaxprEqn, list[Value], int], Array | None]


def spread(value: Value, lanes: int, shape: tuple[int, ...] | None = None) -> Array:
    """Broadcast to `shape` (by default its own) plus the lanes."""
    full = (*(value.shape if shape is None else shape), lanes)
    if value.batched and value.array.shape == full:
        return value.array
    axes = [*range(len(value.shape)), *([len(full) - 1] if value.batched else [])]
    return lax.broadcast_in_dim(value.array, full, axes)


def _shape(equation: JaxprEqn) -> tuple[int, ...]:
    return shape_of(equation.outvars[0]).shape


def _elementwise(equation: JaxprEqn, inputs: list[Value], lanes: int) -> Array | None:
    arrays = [spread(value, lanes, _shape(equation)) for value in inputs]
    return equation.primitive.bind(*arrays, **equation.params)


def _leading_axes(equation: JaxprEqn, inputs: list[Value], lanes: int) -> Array | None:
    """For primitives whose parameters name axes from the front, and so need no change."""
    return equation.primitive.bind(*(spread(value, lanes) for value in inputs), **equation.params)


def _broadcast(equation: JaxprEqn, inputs: list[Value], lanes: int) -> Array | None:
    shape = _shape(equation)
    axes = (*equation.params["broadcast_dimensions"], len(shape))
    return lax.broadcast_in_dim(inputs[0].array, (*shape, lanes), axes)


def _reshape(equation: JaxprEqn, inputs: list[Value], lanes: int) -> Array | None:
    if equation.params["dimensions"] is not None:
        return None
    return lax.reshape(inputs[0].array, (*_shape(equation), lanes))


def _transpose(equation: JaxprEqn, inputs: list[Value], lanes: int) -> Array | None:
    order = equation.params["permutation"]
    return lax.transpose(inputs[0].array, (*order, len(order)))


def _slice(equation: JaxprEqn, inputs: list[Value], lanes: int) -> Array | None:
    params = equation.params
    strides = params["strides"] and (*params["strides"], 1)
    start, limit = (*params["start_indices"], 0), (*params["limit_indices"], lanes)
    return lax.slice(inputs[0].array, start, limit, strides)


def _shared_corner(indices: list[Value]) -> list[Array] | None:
    if not indices or not all(index.is_shared for index in indices):
        return None
    return [*(index.shared for index in indices), np.zeros((), jnp.result_type(indices[0].array))]


def _dynamic_slice(equation: JaxprEqn, inputs: list[Value], lanes: int) -> Array | None:
    if (corner := _shared_corner(inputs[1:])) is None:
        return None
    sizes = (*_shape(equation), lanes)
    return lax.dynamic_slice(spread(inputs[0], lanes), corner, sizes, allow_negative_indices=False)


def _dynamic_update_slice(equation: JaxprEqn, inputs: list[Value], lanes: int) -> Array | None:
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


def _reduce(
    combine: Callable[[Array, Array], Array], equation: JaxprEqn, inputs: list[Value], lanes: int
) -> Array | None:
    axes = tuple(equation.params["axes"])
    if not _is_short(inputs[0], axes):
        return _leading_axes(equation, inputs, lanes)
    return functools.reduce(combine, [term.array for term in _terms(inputs[0], axes)])


def _dot(
    equation: JaxprEqn, inputs: list[Value], lanes: int, as_loop: bool = False
) -> Array | None:
    (left_sum, right_sum), (left_batch, right_batch) = equation.params["dimension_numbers"]
    left, right = inputs
    out = shape_of(equation.outvars[0])
    if any(shape_of(var).dtype != out.dtype for var in equation.invars) or out.dtype == bool:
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

    def aligned(term: Value, names: list[int]) -> Array:
        names = [name for name in names if name <= rank]
        ordered = lax.transpose(term.array, np.argsort(names).tolist())
        return lax.broadcast_in_dim(ordered, (*out.shape, lanes), sorted(names))

    def chain(left: Value, right: Value) -> Array:
        pairs = zip(_terms(left, left_sum), _terms(right, right_sum), strict=True)
        products = [lax.mul(aligned(a, left_labels), aligned(b, right_labels)) for a, b in pairs]
        return functools.reduce(lax.add, products)

    def part(start: Array | int, length: int) -> Array:
        cut = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        sides = (left, left_sum[0]), (right, right_sum[0])
        return chain(*(Value(cut(v.array, start, length, axis), v.batched) for v, axis in sides))

    if _is_short(left, left_sum):
        return chain(left, right)
    if as_loop and len(left_sum) == 1 and left.array.size:
        rounds, last = divmod(left.shape[left_sum[0]] - 1, _CHUNK)
        rest = part(rounds * _CHUNK, last + 1)
        return lax.fori_loop(0, rounds, lambda i, total: total + part(i * _CHUNK, _CHUNK), rest)
    operands = left.array, left_labels, right.array, right_labels, list(range(rank + 1))
    return jnp.einsum(*operands, precision=equation.params["precision"])


def picks_entries(equation: JaxprEqn) -> bool:
    """Whether a gather or scatter is `vector[indices]`, with indices that are in bounds."""
    vector, indices = (shape_of(var) for var in equation.invars[:2])
    return (
        (vector.ndim, indices.ndim, indices.shape[-1:]) == (1, 2, (1,))
        and equation.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS
        and not equation.params["dimension_numbers"][0]  # no axes for slices
    )


def _gather(equation: JaxprEqn, inputs: list[Value], lanes: int) -> Array | None:
    if not inputs[1].is_shared or not picks_entries(equation):
        return None
    rows = spread(inputs[0], lanes).at[inputs[1].shared[:, 0]]
    return rows.get(mode="promise_in_bounds", wrap_negative_indices=False)


def _scatter_add(equation: JaxprEqn, inputs: list[Value], lanes: int) -> Array | None:
    """Row by row and in place, since a scatter could not be part of a kernel."""
    if not inputs[1].is_shared or not picks_entries(equation):
        return None
    indices, additions = inputs[1].shared, spread(inputs[2], lanes)

    def add(i: Array, rows: Array) -> Array:
        index = pick(indices, i, 0)
        row = pick(rows, index) + pick(additions, i)
        return lax.dynamic_update_index_in_dim(rows, row, index, 0, allow_negative_indices=False)

    return lax.fori_loop(0, len(indices), add, spread(inputs[0], lanes))


_ELEMENTWISE_NAMES = """
    abs add add_any and atan2 ceil clamp convert_element_type copy cos div eq erf exp exp2 expm1
    floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rem
    reduce_precision round rsqrt select_n shift_left shift_right_logical sign sin sqrt square
    stop_gradient sub tanh xor
"""
ELEMENTWISE = frozenset(_ELEMENTWISE_NAMES.split())
RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(["concatenate", "rev", "squeeze", "stack"], _leading_axes),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "reduce_and": functools.partial(_reduce, lax.bitwise_and),
    "reduce_max": functools.partial(_reduce, lax.max),
    "reduce_min": functools.partial(_reduce, lax.min),
    "reduce_or": functools.partial(_reduce, lax.bitwise_or),
    "reduce_sum": functools.partial(_reduce, lax.add),
    "reshape": _reshape,
    "scatter-add": _scatter_add,
    "slice": _slice,
    "transpose": _transpose,
}
# A library's product is faster than a loop, but cannot be part of one kernel. In a branch, which is
# where costly errors are taken now and then, that would slow down every step.
RULES_IN_BRANCHES = RULES | {"dot_general": functools.partial(_dot, as_loop=True)}
SUMS = {"dot_general", "reduce_max", "reduce_min", "reduce_sum"}
