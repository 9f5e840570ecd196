"""Primitives that reduce: sums, extremes, matrix products, convolutions and pooling."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from gtd_jax.engine.compiler import scalars
from gtd_jax.engine.compiler.arrays import (
    LazyArray,
    Type,
    converted,
    copy,
    full,
    iota,
    pointwise,
    reduce,
    spread,
    transposed,
    view,
    without,
)
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.shapes import Rules, padded, reshaped, sliced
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


def _sum_of_products(left: LazyArray, right: LazyArray, summed: int) -> LazyArray:
    """Of two arrays of one shape, over their last axes."""
    rank = len(left.shape)
    products = pointwise(left.type, scalars.mul, left, right)
    return reduced("add", products, range(rank - summed, rank))


def dot(
    layout: Layout,
    out: Type,
    *pair: LazyArray,
    dimension_numbers: lax.DotDimensionNumbers,
    preferred_element_type: np.dtype | None,
) -> LazyArray:
    """The rule for a product of matrices, once it is given a layout."""
    summed, batched = dimension_numbers
    shape = (*out.shape, *(pair[0].shape[axis] for axis in summed[0]))
    sums = range(len(out.shape), len(shape))
    free = itertools.count(len(batched[0]))
    last = len(out.shape) - 1
    turned = layout.costs.turned
    factors = []
    for x, its_sums, its_batch in zip(pair, summed, batched, strict=True):
        known = dict(zip([*its_batch, *its_sums], [*range(len(its_batch)), *sums], strict=True))
        axes = [known[axis] if axis in known else next(free) for axis in range(len(x.shape))]
        factors.append((converted(x, out.dtype), axes))
    if (
        last in factors[1][1]
        and last not in factors[0][1]
        and _pays_to_pack(pair[1], shape, last, layout)
    ):
        return _by_panels(*factors, shape, last, layout)

    def along_rows(x: LazyArray, axes: list[int]) -> LazyArray:
        """The result's rows should lie along a factor's, so that no sum crosses a register."""
        reused = math.prod(shape) >= turned * x.size and math.prod(shape[last + 1 :]) > 1
        if reused and last in axes[:-1] and shape[last] >= turned:
            order = [*without([axes.index(last)], len(axes)), axes.index(last)]
            x = copy(transposed(x, order), stored=True, dense=True)
            axes = [axes[k] for k in order]
        return spread(x, shape, axes)

    return _sum_of_products(along_rows(*factors[0]), along_rows(*factors[1]), len(summed[0]))


def _pays_to_pack(x: LazyArray, shape: Shape, last: int, layout: Layout) -> bool:
    """The rows of a panel would otherwise lie far apart, and crowd into a few sets of a cache."""
    costs = layout.costs
    large = x.size * x.dtype.itemsize > costs.caches[0] and shape[last] > costs.panel * layout.width
    in_vectors = layout.target.shared_bytes == 0 and not layout.lanes_last
    return in_vectors and large and math.prod(shape) >= costs.packed * x.size


def _by_panels(
    left: tuple[LazyArray, list[int]],
    right: tuple[LazyArray, list[int]],
    shape: Shape,
    last: int,
    layout: Layout,
) -> LazyArray:
    """A product whose right factor is first copied into panels, each some registers wide.

    Each factor comes with the axes of `shape` that it has. The result's last axis is `last`.
    """
    x, axes = right
    columns = shape[last]
    registers = math.ceil(columns / layout.width)
    panels = math.ceil(registers / layout.costs.panel)
    width = math.ceil(registers / panels) * layout.width
    order = [*without([axes.index(last)], len(axes)), axes.index(last)]
    config = [*[(0, 0, 0)] * (len(axes) - 1), (0, panels * width - columns, 0)]
    x = padded(transposed(x, order), full(Type((), x.dtype), 0), config)
    x = reshaped(x, (*x.shape[:-1], panels, width))
    x = copy(
        transposed(x, [len(axes) - 1, *range(len(axes) - 1), len(axes)]), stored=True, dense=True
    )

    def moved(axes: Sequence[int]) -> list[int]:
        return [axis + (axis > last) for axis in axes]

    split = (*shape[:last], panels, width, *shape[last + 1 :])
    packed = spread(x, split, [last, *moved([axes[k] for k in order[:-1]]), last + 1])
    sums = _sum_of_products(spread(left[0], split, moved(left[1])), packed, len(shape) - last - 1)
    sums.dense = True
    whole = reshaped(sums, (*shape[:last], panels * width))
    return sliced(whole, shape[: last + 1], [0] * (last + 1))


def _slid(places: Index, taps: Index, strides: Shape, dilations: Shape) -> list[Affine]:
    """Where a window at `places` has its entry `taps`."""
    axes = zip(strides, places, dilations, taps, strict=True)
    return [combined([(stride, place), (gap, tap)]) for stride, place, gap, tap in axes]


def _convolution(
    out: Type,
    image: LazyArray,
    kernel: LazyArray,
    *,
    window_strides: Shape,
    padding: Sequence[Shape],
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: np.dtype | None,
) -> LazyArray:
    """Over [batch, *places, group, filter, *taps, channel]."""
    (batch, channel, *space), (filter_, depth, *taps), out_spec = dimension_numbers
    image = transposed(converted(image, out.dtype), [batch, *space, channel])
    kernel = transposed(converted(kernel, out.dtype), [*taps, depth, filter_])
    config = [(*ends, gap - 1) for ends, gap in zip(padding, lhs_dilation, strict=True)]
    image = padded(image, full(Type((), out.dtype), 0), [(0, 0, 0), *config, (0, 0, 0)])
    order = [out_spec[0], *out_spec[2:], out_spec[1]]
    rank = len(space)
    *rows, filters = (out.shape[axis] for axis in order)
    groups = feature_group_count * batch_group_count
    channels = kernel.shape[-2]
    shape = (*rows, groups, filters // groups, *kernel.shape[:-1])

    def in_image(at: Index) -> Index:
        row = combined([(1, at[0]), (rows[0] if batch_group_count > 1 else 0, at[rank + 1])])
        depth = combined([(1, at[-1]), (channels if feature_group_count > 1 else 0, at[rank + 1])])
        return [
            row,
            *_slid(at[1 : rank + 1], at[rank + 3 : -1], window_strides, rhs_dilation),
            depth,
        ]

    def in_kernel(at: Index) -> Index:
        return [*at[rank + 3 :], combined([(filters // groups, at[rank + 1]), (1, at[rank + 2])])]

    kernel = copy(kernel, stored=True, dense=True)
    sums = _sum_of_products(view(image, shape, in_image), view(kernel, shape, in_kernel), rank + 1)
    return transposed(reshaped(sums, (*rows, filters)), np.argsort(order).tolist())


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
        lambda at: _slid(at[:rank], at[rank:], window_strides, window_dilation),
    )
    return reduced(kind, windows, range(rank, 2 * rank))


_KINDS = {"sum": "add", "prod": "mul", **{k: k for k in ("min", "max", "and", "or", "xor")}}
RULES: Rules = {
    **{f"reduce_{name}": functools.partial(_reduce, kind) for name, kind in _KINDS.items()},
    **{f"arg{kind}": functools.partial(_position, kind) for kind in ("min", "max")},
    **{f"reduce_window_{k}": functools.partial(_pool, _KINDS[k]) for k in ("sum", "min", "max")},
    "conv_general_dilated": _convolution,
}
