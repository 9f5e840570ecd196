"""Primitives that reduce: sums, extremes and pooling."""

import functools
from collections.abc import Sequence

import numpy as np

from gtd_jax.engine.compiler import scalars
from gtd_jax.engine.compiler.arrays import (
    LazyArray,
    Type,
    full,
    iota,
    pointwise,
    reduce,
    spread,
    view,
    without,
)
from gtd_jax.engine.compiler.shapes import Rules, padded
from gtd_jax.engine.compiler.terms import (
    BOOL,
    Affine,
    Index,
    Number,
    Shape,
    Term,
    Unsupported,
    combined,
)


def _identity(kind: str, dtype: np.dtype) -> Number:
    least, most = (-np.inf, np.inf) if dtype.kind == "f" else (False, True)
    if dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return {"max": least, "min": most, "mul": 1, "and": np.array(-1).astype(dtype)}.get(kind, 0)


def reduced(kind: str, x: LazyArray, axes: Sequence[int]) -> LazyArray:
    """`kind` names the elementwise primitive that combines two entries."""
    if x.dtype == BOOL and kind in ("add", "mul"):
        raise Unsupported("a sum or a product of booleans")
    combine = scalars.accumulate if kind == "add" else scalars.CHEAP[kind]
    return reduce(x, axes, combine, _identity(kind, x.dtype))


def _reduce(kind: str, out: Type, x: LazyArray, *, axes: Shape) -> LazyArray:
    return reduced(kind, x, axes)


def _position(
    kind: str, out: Type, x: LazyArray, *, axes: Shape, index_dtype: np.dtype
) -> LazyArray:
    """Of the first NaN, or else of the first best entry."""
    (axis,) = axes
    whole = Type(x.shape, out.dtype)
    best = spread(reduced(kind, x, axes), x.shape, without(axes, len(x.shape)))

    def candidate(entry: Term, best: Term, place: Term) -> Term:
        found = scalars.either(scalars.eq(entry, best), scalars.ne(entry, entry))
        return scalars.where(found, place, x.shape[axis] - 1)

    return reduced("min", pointwise(whole, candidate, x, best, iota(whole, axis)), axes)


def slid(places: Index, taps: Index, strides: Shape, dilations: Shape) -> list[Affine]:
    """Where a window at `places` has its entry `taps`."""
    axes = zip(strides, places, dilations, taps, strict=True)
    return [combined([(stride, place), (gap, tap)]) for stride, place, gap, tap in axes]


def _pool(
    kind: str,
    out: Type,
    x: LazyArray,
    *,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Sequence[Shape],
    base_dilation: Shape,
    window_dilation: Shape,
) -> LazyArray:
    config = [(*ends, gap - 1) for ends, gap in zip(padding, base_dilation, strict=True)]
    rank = len(x.shape)
    x = padded(x, full(Type((), x.dtype), _identity(kind, x.dtype)), config)
    windows = view(
        x,
        (*out.shape, *window_dimensions),
        lambda at: slid(at[:rank], at[rank:], window_strides, window_dilation),
    )
    return reduced(kind, windows, range(rank, 2 * rank))


_KINDS = {"sum": "add", "prod": "mul", **{k: k for k in ("min", "max", "and", "or", "xor")}}
RULES: Rules = {
    **{f"reduce_{name}": functools.partial(_reduce, kind) for name, kind in _KINDS.items()},
    **{f"arg{kind}": functools.partial(_position, kind) for kind in ("min", "max")},
    **{f"reduce_window_{k}": functools.partial(_pool, _KINDS[k]) for k in ("sum", "min", "max")},
}
