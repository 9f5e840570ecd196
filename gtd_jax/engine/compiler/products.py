"""Products of matrices, and convolutions."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from gtd_jax.engine.compiler import scalars
from gtd_jax.engine.compiler.arrays import (
    LazyArray,
    Type,
    converted,
    copy,
    full,
    pointwise,
    spread,
    transposed,
    view,
    without,
)
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.reductions import reduced, slid
from gtd_jax.engine.compiler.shapes import padded, reshaped, sliced
from gtd_jax.engine.compiler.terms import BOOL, Index, Shape, combined
from gtd_jax.tracing.jaxprs import shape_of


class _Factor(NamedTuple):
    """One side of a product, and which of the product's axes it has."""

    array: LazyArray
    axes: list[int]

    def ending_in(self, axis: int) -> "_Factor":
        place = self.axes.index(axis)
        order = [*without([place], len(self.axes)), place]
        return _Factor(transposed(self.array, order), [self.axes[k] for k in order])


def with_transposes_folded(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """A jaxpr's equations, with BᵀAᵀ for (AB)ᵀ, which is how JAX writes a layer's gradient.

    The gradient then lies in memory as the weights do.
    """
    read = itertools.chain(jaxpr.outvars, *(equation.invars for equation in jaxpr.eqns))
    uses = collections.Counter(var for var in read if isinstance(var, Var))
    pairs = itertools.pairwise([*jaxpr.eqns, None])
    for first, second in pairs:
        assert first
        if (
            second
            and (first.primitive, second.primitive) == (lax.dot_general_p, lax.transpose_p)
            and second.invars[0] is first.outvars[0]
            and uses[first.outvars[0]] == 1
        ):
            summed, batched = first.params["dimension_numbers"]
            axes = range(len(second.params["permutation"]))
            start = len(batched[0])
            middle = len(shape_of(first.invars[0]).shape) - len(summed[0])
            if second.params["permutation"] == (*axes[:start], *axes[middle:], *axes[start:middle]):
                params = first.params | {"dimension_numbers": (summed[::-1], batched[::-1])}
                yield first.replace(
                    invars=first.invars[::-1], outvars=second.outvars, params=params
                )
                next(pairs)
                continue
        yield first


def _sum_of_products(left: LazyArray, right: LazyArray, summed: int) -> LazyArray:
    """Of two arrays of one shape, over their last axes."""
    rank = len(left.shape)
    times, plus = (scalars.both, "or") if left.dtype == BOOL else (scalars.mul, "add")
    return reduced(plus, pointwise(left.type, times, left, right), range(rank - summed, rank))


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
    factors = []
    for x, its_sums, its_batch in zip(pair, summed, batched, strict=True):
        known = dict(zip([*its_batch, *its_sums], [*range(len(its_batch)), *sums], strict=True))
        axes = [known[axis] if axis in known else next(free) for axis in range(len(x.shape))]
        factors.append(_Factor(converted(x, out.dtype), axes))
    left, right = factors
    if last in right.axes and last not in left.axes and _pays_to_pack(right, shape, last, layout):
        return _by_panels(left, right, shape, last, layout)

    def along_rows(factor: _Factor) -> LazyArray:
        """The result's rows should lie along a factor's, so that no sum crosses a register."""
        x, axes = factor
        turned = layout.costs.turned
        reused = math.prod(shape) >= turned * x.size and math.prod(shape[last + 1 :]) > 1
        if reused and last in axes[:-1] and shape[last] >= turned:
            x, axes = factor.ending_in(last)
            x = copy(x, stored=True, dense=True)
        return spread(x, shape, axes)

    return _sum_of_products(along_rows(left), along_rows(right), len(sums))


def _pays_to_pack(right: _Factor, shape: Shape, last: int, layout: Layout) -> bool:
    """The rows of a panel would otherwise lie far apart, and crowd into a few sets of a cache."""
    costs = layout.costs
    x = right.array
    large = x.size * x.dtype.itemsize > costs.caches[0] and shape[last] > costs.panel * layout.width
    in_vectors = layout.target.shared_bytes == 0 and not layout.lanes_last
    return in_vectors and large and math.prod(shape) >= costs.packed * x.size


def _by_panels(left: _Factor, right: _Factor, shape: Shape, last: int, layout: Layout) -> LazyArray:
    """A product whose right factor is first copied into panels, each some registers wide.

    `shape` has the result's axes, up to `last`, and then those that are summed over.
    """
    columns = shape[last]
    registers = math.ceil(columns / layout.width)
    panels = math.ceil(registers / layout.costs.panel)
    width = math.ceil(registers / panels) * layout.width

    x, (*others, _) = right.ending_in(last)
    config = [*[(0, 0, 0)] * len(others), (0, panels * width - columns, 0)]
    x = reshaped(padded(x, full(Type((), x.dtype), 0), config), (*x.shape[:-1], panels, width))
    order = [len(others), *range(len(others)), len(others) + 1]
    packed = copy(transposed(x, order), stored=True, dense=True)

    def moved(axes: Sequence[int]) -> list[int]:
        return [axis + (axis > last) for axis in axes]

    split = (*shape[:last], panels, width, *shape[last + 1 :])
    sums = _sum_of_products(
        spread(left.array, split, moved(left.axes)),
        spread(packed, split, [last, *moved(others), last + 1]),
        len(shape) - last - 1,
    )
    sums.dense = True
    whole = reshaped(sums, (*shape[:last], panels * width))
    return sliced(whole, shape[: last + 1], [0] * (last + 1))


def convolution(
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
            *slid(at[1 : rank + 1], at[rank + 3 : -1], window_strides, rhs_dilation),
            depth,
        ]

    def in_kernel(at: Index) -> Index:
        return [*at[rank + 3 :], combined([(filters // groups, at[rank + 1]), (1, at[rank + 2])])]

    kernel = copy(kernel, stored=True, dense=True)
    sums = _sum_of_products(view(image, shape, in_image), view(kernel, shape, in_kernel), rank + 1)
    return transposed(reshaped(sums, (*rows, filters)), np.argsort(order).tolist())
