"""Primitives that are written in JAX from simpler ones. Their keywords are their parameters."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from gtd_jax.engine.compiler.terms import Shape, Unsupported
from gtd_jax.tracing.types import Array, Tree

_LONGEST_SORT = 2048  # every entry is compared with every other
_CUMULATIVE = {"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min}


def _cumulative(combine: Callable[..., Array], x: Array, *, axis: int, reverse: bool) -> Array:
    def step(total: Array, row: Array) -> tuple[Array, Array]:
        return (combine(total, row),) * 2

    rows = jnp.moveaxis(lax.rev(x, [axis]) if reverse else x, axis, 0)
    totals = jnp.concatenate([rows[:1], lax.scan(step, rows[0], rows[1:])[1]])
    return jnp.moveaxis(totals[::-1] if reverse else totals, 0, axis)


def _in_total_order(x: Array) -> Array:
    """Integers in the order of these floats, from −NaN by way of −0 and 0 to NaN."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _for_sorting(x: Array) -> Array:
    """The same, but both zeros are equal, and every NaN is last."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = jnp.where(x != x, np.nan, jnp.where(x == 0, 0, x))
    return _in_total_order(x)


def _sorted_by(keys: Sequence[Array], operands: Sequence[Array]) -> list[Array]:
    """Along the last axis. An entry's place is the number of those that go before it."""
    if (length := keys[0].shape[-1]) > _LONGEST_SORT:
        raise Unsupported(f"a sort of more than {_LONGEST_SORT} entries")
    numbers = lax.iota("int32", length)
    before = numbers < numbers[:, None]
    for key in reversed(keys):
        other, entry = key[..., None, :], key[..., None]
        before = (other < entry) | ((other == entry) & before)
    place = jnp.vectorize(lambda x, places: x.at[places].set(x), signature="(n),(n)->(n)")
    return [place(x, before.sum(axis=-1, dtype="int32")) for x in operands]


def _sort(*operands: Array, dimension: int, is_stable: bool, num_keys: int) -> list[Array]:
    rows = [jnp.moveaxis(x, dimension, -1) for x in operands]
    keys = [_for_sorting(x) for x in rows[:num_keys]]
    return [jnp.moveaxis(x, -1, dimension) for x in _sorted_by(keys, rows)]


def _top_k(x: Array, *, k: int, axis: int = -1, is_stable: bool = True) -> list[Array]:
    rows = jnp.moveaxis(x, axis, -1)
    numbers = lax.broadcasted_iota("int32", rows.shape, rows.ndim - 1)
    found = _sorted_by([~_in_total_order(rows)], [rows, numbers])
    return [jnp.moveaxis(part[..., :k], -1, axis) for part in found]


def _chosen_in_windows(
    x: Array, select: Primitive, window: Shape, strides: Shape, padding: Sequence[Shape]
) -> tuple[Array, list[tuple[tuple[slice, ...], Array]]]:
    """The padded array, and for each entry of a window its slice and where pooling chose it."""
    if select not in (lax.ge_p, lax.le_p):
        raise Unsupported(f"pooling by {select}")
    x = jnp.pad(x, padding, constant_values=-np.inf if select is lax.ge_p else np.inf)
    slices = [
        tuple(
            slice(tap, n - size + tap + 1, stride)
            for tap, n, size, stride in zip(taps, x.shape, window, strides, strict=True)
        )
        for taps in itertools.product(*map(range, window))
    ]
    best, choice = x[slices[0]], jnp.int32(0)
    for number, part in enumerate(slices[1:], 1):
        stays = select.bind(best, x[part])
        best, choice = jnp.where(stays, best, x[part]), jnp.where(stays, choice, number)
    return x, [(part, choice == number) for number, part in enumerate(slices)]


def _pooling_gradient(
    source: Array,
    x: Array,
    *,
    select_prim: Primitive,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Sequence[Shape],
) -> Array:
    grown, entries = _chosen_in_windows(x, select_prim, window_dimensions, window_strides, padding)
    total = jnp.zeros_like(grown)
    for part, chosen in entries:
        total = total.at[part].add(jnp.where(chosen, source, 0))
    return total[tuple(slice(low, low + n) for (low, _), n in zip(padding, x.shape, strict=True))]


def _pooling_tangent(
    tangent: Array,
    x: Array,
    *,
    select_prim: Primitive,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Sequence[Shape],
    base_dilation: Shape,
    window_dilation: Shape,
) -> Array:
    if {*base_dilation, *window_dilation} != {1}:
        raise Unsupported("the derivative of dilated pooling")
    _, entries = _chosen_in_windows(x, select_prim, window_dimensions, window_strides, padding)
    grown = jnp.pad(tangent, padding)
    return functools.reduce(
        jnp.add, [jnp.where(chosen, grown[part], 0) for part, chosen in entries]
    )


def _compare(compare: Callable[..., Array], a: Array, b: Array) -> Array:
    return compare(_in_total_order(a), _in_total_order(b))


class _HighPrimitive(Protocol):
    in_tree: jax.tree_util.PyTreeDef

    def expand(self, *args: Tree) -> Tree: ...


def _expanded(*args: Array, _prim: _HighPrimitive) -> list[Array]:
    """From jax 0.12, a function such as `searchsorted` is one primitive that holds its own code."""
    return jax.tree.leaves(_prim.expand(*jax.tree.unflatten(_prim.in_tree, args)))


COMPOSITES: dict[str, Callable[..., Array | list[Array]]] = {
    "call_hi_primitive": _expanded,
    **{f"cum{name}": functools.partial(_cumulative, step) for name, step in _CUMULATIVE.items()},
    "cumlogsumexp": functools.partial(_cumulative, jax.numpy.logaddexp),
    **{
        f"{test.__name__}_to": functools.partial(_compare, test)
        for test in (lax.eq, lax.le, lax.lt)
    },
    "sort": _sort,
    "top_k": _top_k,
    "select_and_scatter_add": _pooling_gradient,
    "select_and_gather_add": _pooling_tangent,
}
