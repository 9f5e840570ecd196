"""Other forms of operations, where XLA writes them badly or not at all in a kernel."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from gtd_jax.sweeping.cpu.lane_rules import ELEMENTWISE
from gtd_jax.tracing.dtypes import is_float
from gtd_jax.tracing.jaxprs import evaluate, shape_of
from gtd_jax.tracing.types import Array

_FEW = 8
_VECTORISES_DOTS = jax.__version_info__ < (0, 11)  # later, a dot in a kernel is a scalar loop
_LARGE = 2**14  # entries; for fewer, a branch costs more than it saves


def as_loops(equation: JaxprEqn, inputs: Sequence[Array]) -> list[Array] | None:
    """A rule for `rewritten`."""
    name = equation.primitive.name
    spreads = name in ELEMENTWISE or name in ("broadcast_in_dim", "dot_general")
    if spreads and shape_of(equation.outvars[0]).size >= _LARGE:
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
    if terms <= 1 or not out.size or (_VECTORISES_DOTS and stacks == 1 and 1 in (rows, columns)):
        return None
    # The longer side makes the better vectors, and the other is gone through row by row.
    side = int(columns >= min(rows, _FEW))
    matrices, vectors = (right, left) if side else (left, right)
    terms_last = summed[side][-1] == np.ndim(inputs[side]) - 1

    def product(matrix: Array, vectors: Array) -> Array:
        along_terms = terms > len(matrix) if _VECTORISES_DOTS else terms_last or len(matrix) <= _FEW
        stored = matrix if along_terms else matrix.T
        found = _mapped(functools.partial(_along if along_terms else _across, stored), vectors)
        return found if side else found.T

    return [_mapped(product, matrices, vectors).reshape(out.shape)]


def _mapped(function: Callable[..., Array], *arrays: Array) -> Array:
    if len(arrays[0]) == 1:
        return function(*(own[0] for own in arrays))[None]
    return lax.map(lambda rows: function(*rows), arrays)


def _along(matrix: Array, vector: Array) -> Array:
    return matrix @ vector if _VECTORISES_DOTS else (matrix * vector).sum(axis=1)


def _across(matrix: Array, vector: Array) -> Array:
    """vector @ matrix"""
    if _VECTORISES_DOTS:
        return vector @ matrix

    def part(start: Array | int, length: int) -> Array:
        cut = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        factors, rows = cut(vector, start, length), cut(matrix, start, length)
        return functools.reduce(jnp.add, [factors[i] * rows[i] for i in range(length)])

    rounds, last = divmod(len(vector) - 1, _FEW)
    rest = part(rounds * _FEW, last + 1)
    if not rounds:
        return rest
    return lax.fori_loop(0, rounds, lambda i, total: total + part(i * _FEW, _FEW), rest)
