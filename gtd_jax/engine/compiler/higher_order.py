"""Primitives that hold a user's function, written in JAX as plain loops."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from gtd_jax.engine.compiler.arrays import without
from gtd_jax.engine.compiler.terms import Shape
from gtd_jax.tracing.types import Array

_BLOCK = 32  # XLA reduces so many entries in order, and then the results of such blocks


def while_any(
    *operands: Array,
    cond_jaxpr: ClosedJaxpr,
    cond_nconsts: int,
    body_jaxpr: ClosedJaxpr,
    body_nconsts: int,
) -> list[Array]:
    """A while loop under `vmap`, whose test has the leading axes of the carries."""
    tested = operands[:cond_nconsts]
    fixed = operands[cond_nconsts : cond_nconsts + body_nconsts]

    def test(carry: list[Array]) -> Array:
        return jaxpr_as_fun(cond_jaxpr)(*tested, *carry)[0]

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        running, old = state
        carry = [
            lax.select(lax.broadcast_in_dim(running, x.shape, range(running.ndim)), new, x)
            for new, x in zip(jaxpr_as_fun(body_jaxpr)(*fixed, *old), old, strict=True)
        ]
        return test(carry), carry

    start = list(operands[cond_nconsts + body_nconsts :])
    return lax.while_loop(lambda state: state[0].any(), step, (test(start), start))[1]


def _folded(
    combine: ClosedJaxpr,
    initial: Sequence[Array],
    shape: Shape,
    count: int,
    entries: Callable[[Array], list[Array]],
) -> list[Array]:
    """Combines `entries` of each number in turn. They have this shape, and `combine` scalars."""
    function = jaxpr_as_fun(combine)
    for _ in shape:
        function = jax.vmap(function)
    start = [lax.broadcast(x, shape) for x in initial]
    if not count:
        return start
    return lax.fori_loop(0, count, lambda k, totals: function(*totals, *entries(k)), start)


def _reduce(
    *operands: Array, computation: object, jaxpr: ClosedJaxpr, dimensions: Shape
) -> list[Array]:
    arrays, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    kept = without(dimensions, arrays[0].ndim)
    shape = tuple(arrays[0].shape[axis] for axis in kept)
    count = math.prod(arrays[0].shape[axis] for axis in dimensions)
    rows = [x.transpose(*sorted(dimensions), *kept).reshape(count, *shape) for x in arrays]

    def along_first_axis(rows: list[Array]) -> list[Array]:
        count, *shape = rows[0].shape
        return _folded(jaxpr, initial, tuple(shape), count, lambda k: [x[k] for x in rows])

    def in_blocks(x: Array, identity: Array) -> Array:
        whole = lax.pad(x, identity, [(0, -len(x) % _BLOCK, 0), *[(0, 0, 0)] * len(shape)])
        return whole.reshape(-1, _BLOCK, *shape).swapaxes(0, 1)

    while len(rows[0]) > _BLOCK:
        rows = along_first_axis(list(map(in_blocks, rows, initial)))
    return along_first_axis(rows)


def _reduce_window(
    *operands: Array,
    jaxpr: Jaxpr,
    consts: Sequence[Array],
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Sequence[Shape],
    base_dilation: Shape,
    window_dilation: Shape,
) -> list[Array]:
    arrays, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    config = [(low, high, gap - 1) for (low, high), gap in zip(padding, base_dilation, strict=True)]
    grown = [lax.pad(x, value, config) for x, value in zip(arrays, initial, strict=True)]
    spans = np.subtract(
        grown[0].shape, np.subtract(window_dimensions, 1) * window_dilation
    ).tolist()
    shape = tuple(-(-span // stride) for span, stride in zip(spans, window_strides, strict=True))

    def entries(tap: Array) -> list[Array]:
        places = jnp.unravel_index(tap, window_dimensions)
        corner = [place * gap for place, gap in zip(places, window_dilation, strict=True)]
        parts = (lax.dynamic_slice(x, corner, spans) for x in grown)
        return [lax.slice(part, [0] * len(spans), spans, window_strides) for part in parts]

    combine = ClosedJaxpr(jaxpr, consts)
    return _folded(combine, initial, shape, math.prod(window_dimensions), entries)


COMPOSITES: dict[str, Callable[..., list[Array]]] = {
    "reduce": _reduce,
    "reduce_window": _reduce_window,
}
