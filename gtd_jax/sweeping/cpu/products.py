"""Matrix products as loops of vector-matrix products, which XLA writes well inside a kernel.

It has no library to call there, and its own code for all but the smallest matrices is ten times
slower than these loops.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from gtd_jax.tracing.jaxprs import shape_of
from gtd_jax.tracing.types import Array


def row_by_row(equation: JaxprEqn, inputs: Sequence[Array]) -> list[Array] | None:
    """A rule for `rewritten`."""
    if equation.primitive.name != "dot_general":
        return None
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
