"""Sorting and `top_k`, written in JAX without branches on the data, so that vectors can do it."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from gtd_jax.tracing.types import Array

_SHORT = 128  # entries, up to which comparing each with every other is quickest
_COLUMNS = 16  # of the table in which a network holds its entries: a register's worth


def _in_total_order(x: Array) -> Array:
    """Integers in the order of these floats, from −NaN by way of −0 and 0 to NaN."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype("int32") if x.dtype == bool else x
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _for_sorting(x: Array) -> Array:
    """The same, but both zeros are equal, and every NaN is last."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = jnp.where(x != x, np.nan, jnp.where(x == 0, 0, x))
    return _in_total_order(x)


def _greatest(key: Array) -> np.generic:
    return key.dtype.type(np.iinfo(key.dtype).max)


def _precedes(first: Sequence[Array], second: Sequence[Array]) -> Array:
    """By the first key that differs. The last keys always do."""
    before = first[-1] < second[-1]
    for a, b in zip(first[-2::-1], second[-2::-1], strict=True):
        before = (a < b) | ((a == b) & before)
    return before


def _order_by_counting(*keys: Array) -> Array:
    """An entry's place is the number of those that go before it."""
    numbers = lax.iota("int32", len(keys[0]))
    keys = (*keys, numbers)
    places = _precedes(keys, [key[:, None] for key in keys]).sum(axis=-1, dtype="int32")
    return numbers.at[places].set(numbers, mode="promise_in_bounds", wrap_negative_indices=False)


def _taken(x: Array, indices: Array, axis: int = 0) -> Array:
    return jnp.take(x, indices, axis, mode="clip")


def _order_by_network(*keys: Array) -> Array:
    """Batcher's bitonic network, which takes n log² n comparisons.

    Its places run down the columns of a table, so most rounds compare whole rows with each other.
    """
    length = len(keys[0])
    depth = (length - 1).bit_length()
    rows = 2**depth // _COLUMNS
    row = lax.iota("int32", rows)
    column = lax.iota("int32", _COLUMNS)
    place = row[:, None] + rows * column
    padded = [jnp.pad(k, (0, 2**depth - length), constant_values=_greatest(k)) for k in keys]
    table = [key.reshape(rows, _COLUMNS) for key in (*padded, lax.iota("int32", 2**depth))]

    def exchange(axis: int, run: Array, bit: Array, table: list[Array]) -> list[Array]:
        """Orders the entries whose places differ in one bit, within runs of some length."""
        gap = jnp.int32(1) << bit
        partners = column ^ (gap >> rows.bit_length() - 1) if axis else row ^ gap
        others = [_taken(part, partners, axis) for part in table]
        wants_lower = ((place & gap) == 0) == ((place & run) == 0)
        swaps = _precedes(others, table) == wants_lower
        return [jnp.where(swaps, other, part) for other, part in zip(others, table, strict=True)]

    def merge(top: Array, table: list[Array]) -> list[Array]:
        run = jnp.int32(2) << top
        top_of_rows = jnp.minimum(top, rows.bit_length() - 2)
        for axis, high, low in (1, top, top_of_rows), (0, top_of_rows, -1):
            step = functools.partial(exchange, axis, run)
            table = _count_down(high, low, step, table)
        return table

    numbers = lax.fori_loop(np.int32(0), np.int32(depth), merge, table)[-1]
    return numbers.T.ravel()[:length]


def _count_down(
    high: Array, low: Array | int, step: Callable[[Array, list[Array]], list[Array]], x: list[Array]
) -> list[Array]:
    return lax.fori_loop(np.int32(0), high - low, lambda count, x: step(high - count, x), x)


def _order(*keys: Array) -> Array:
    """The numbers of the entries from the least to the greatest, along the last axis."""
    order = _order_by_counting if keys[0].shape[-1] <= _SHORT else _order_by_network
    return jnp.vectorize(order, signature=",".join(["(n)"] * len(keys)) + "->(n)")(*keys)


def _least(k: int, keys: Array) -> Array:
    """The numbers of the k least keys, in order. After the first, each takes about √n steps."""
    size = _COLUMNS * math.ceil(math.sqrt(len(keys)) / _COLUMNS)
    greatest = _greatest(keys)
    blocks = jnp.pad(keys, (0, -len(keys) % size), constant_values=greatest).reshape(-1, size)
    places = lax.iota("int32", size)

    def first(flags: Array) -> Array:
        return jnp.where(flags, lax.iota("int32", len(flags)), len(flags) - 1).min()

    def take(heads: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        """Each block has a head: its least key that was not yet taken, and the place of that."""
        least, at = heads
        key = least.min()
        number = first((least == key) & (at < size))
        place = lax.dynamic_index_in_dim(at, number, keepdims=False)
        block = lax.dynamic_index_in_dim(blocks, number, keepdims=False)
        left = _precedes([key, place], [block, places])
        head = jnp.where(left, block, greatest).min()
        head_at = jnp.where(left & (block == head), places, size).min()
        chosen = lax.iota("int32", len(blocks)) == number
        heads = jnp.where(chosen, head, least), jnp.where(chosen, head_at, at)
        return heads, number * size + place

    heads = blocks.min(axis=1), jnp.argmin(blocks, axis=1).astype("int32")
    return lax.scan(take, heads, length=k)[1]


def _arranged(x: Array, order: Array, axis: int) -> Array:
    return jnp.moveaxis(jnp.take_along_axis(x, order, -1, mode="clip"), -1, axis)


def _sort(*operands: Array, dimension: int, is_stable: bool, num_keys: int) -> list[Array]:
    rows = [jnp.moveaxis(x, dimension, -1) for x in operands]
    order = _order(*map(_for_sorting, rows[:num_keys]))
    return [_arranged(x, order, dimension) for x in rows]


def _top_k(x: Array, *, k: int, axis: int = -1, is_stable: bool = True) -> list[Array]:
    rows = jnp.moveaxis(x, axis, -1)
    keys = ~_in_total_order(rows)
    if 8 * k <= rows.shape[-1]:
        order = jnp.vectorize(functools.partial(_least, k), signature="(n)->(k)")(keys)
    else:
        order = _order(keys)[..., :k]
    return [_arranged(rows, order, axis), jnp.moveaxis(order, -1, axis)]


def _compare(compare: Callable[..., Array], a: Array, b: Array) -> Array:
    return compare(_in_total_order(a), _in_total_order(b))


COMPOSITES: dict[str, Callable[..., Array | list[Array]]] = {
    "sort": _sort,
    "top_k": _top_k,
    **{
        f"{test.__name__}_to": functools.partial(_compare, test)
        for test in (lax.eq, lax.le, lax.lt)
    },
}
