"""Other forms of operations, where XLA writes them badly or not at all in a kernel."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from gtd_jax.sweeping.cpu.lane_rules import ELEMENTWISE
from gtd_jax.tracing.dtypes import is_float
from gtd_jax.tracing.jaxprs import evaluate, shape_of
from gtd_jax.tracing.types import Array

_FEW = 8
_LARGE = 2**14  # entries; for fewer, a branch costs more than it saves


def as_loops(equation: JaxprEqn, inputs: Sequence[Array]) -> list[Array] | None:
    """A rule for `rewritten`."""
    name, outputs = equation.primitive.name, [shape_of(var).size for var in equation.outvars]
    if (name in ELEMENTWISE or name in ("broadcast_in_dim", "dot_general")) and outputs[
        0
    ] >= _LARGE:
        spread = [
            _stored(own) if isinstance(own, jax.core.Tracer) and 0 < own.size < _LARGE else own
            for own in inputs
        ]
        looped = _row_by_row(equation, spread) if name == "dot_general" else None
        return looped or evaluate(equation, spread)
    if name == "dot_general":
        return _row_by_row(equation, inputs)
    return _place_by_place(equation, inputs) if scatters_in_turn(equation) else None


def _stored(array: Array) -> Array:
    """XLA copies what leads to a small array into each loop that spreads it, but for a branch."""
    if not is_float(array):
        return array
    return lax.cond(array.ravel()[0] > 0, lambda own: own, lambda own: own * 1, array)


def scatters_in_turn(equation: JaxprEqn) -> bool:
    """Whether an equation is a scatter to one place, or to a list of them."""
    return (
        equation.primitive.name.startswith("scatter")
        and shape_of(equation.invars[1]).ndim <= 2
        and not equation.params["dimension_numbers"].operand_batching_dims
    )


def _place_by_place(equation: JaxprEqn, inputs: Sequence[Array]) -> list[Array] | None:
    """XLA turns a scatter to one place into the update of a slice. No other can be in a kernel."""
    (whole, places, updates), numbers = (
        map(jnp.asarray, inputs),
        equation.params["dimension_numbers"],
    )
    if places.ndim == 1:
        return None
    (listed,) = set(range(updates.ndim)) - set(numbers.update_window_dims)
    single = numbers._replace(update_window_dims=tuple(range(updates.ndim - 1)))
    one = equation.replace(params=equation.params | {"dimension_numbers": single})
    steps = places, jnp.moveaxis(updates, listed, 0)
    return [lax.scan(lambda own, step: (evaluate(one, [own, *step])[0], None), whole, steps)[0]]


def _row_by_row(equation: JaxprEqn, inputs: Sequence[Array]) -> list[Array] | None:
    """A kernel has no library to call, and its own product of two matrices is ten times slower."""
    summed, batch = equation.params["dimension_numbers"]
    out = shape_of(equation.outvars[0])

    def arranged(side: int) -> Array:
        """[batch, free, summed]"""
        array = jnp.asarray(inputs[side], out.dtype)
        free = [i for i in range(array.ndim) if i not in (*summed[side], *batch[side])]
        groups = batch[side], free, summed[side]
        sizes = [math.prod(array.shape[i] for i in group) for group in groups]
        return array.transpose([i for group in groups for i in group]).reshape(sizes)

    left, right = arranged(0), arranged(1)
    (stacks, rows, terms), columns = left.shape, right.shape[1]
    if terms > 1 and max(rows, columns) <= _FEW:  # XLA would add each term to a sum in memory
        return [(left[:, :, None] * right[:, None]).sum(-1).reshape(out.shape)]
    if terms <= 1 or (stacks == 1 and 1 in (rows, columns)) or not out.size:
        return None

    def product(left: Array, right: Array) -> Array:
        if len(right) < min(len(left), _FEW):  # the longer side makes the better vectors
            return product(right, left).T
        if terms > len(right):  # along the terms, then
            return lax.map(lambda row: right @ row, left)
        matrix = right.T
        return lax.map(lambda row: row @ matrix, left)

    if stacks == 1:
        return [product(left[0], right[0]).reshape(out.shape)]
    return [lax.map(lambda pair: product(*pair), (left, right)).reshape(out.shape)]
