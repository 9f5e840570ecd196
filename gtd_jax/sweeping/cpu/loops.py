"""Operations as loops of simpler ones, where XLA writes them badly or not at all in a kernel."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from gtd_jax.tracing.jaxprs import evaluate, shape_of
from gtd_jax.tracing.types import Array


def as_loops(equation: JaxprEqn, inputs: Sequence[Array]) -> list[Array] | None:
    """A rule for `rewritten`."""
    if equation.primitive.name == "dot_general":
        return _row_by_row(equation, inputs)
    return _place_by_place(equation, inputs) if scatters_in_turn(equation) else None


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
    if terms <= 1 or (stacks == 1 and 1 in (rows, columns)) or not out.size:
        return None

    def product(left: Array, right: Array) -> Array:
        if len(right) < min(len(left), 8):  # the longer side makes the better vectors
            return product(right, left).T
        matrix = right.T
        return lax.map(lambda row: row @ matrix, left)

    if stacks == 1:
        return [product(left[0], right[0]).reshape(out.shape)]
    return [lax.map(lambda pair: product(*pair), (left, right)).reshape(out.shape)]
