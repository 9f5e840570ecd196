"""Primitives that rearrange entries.

A rule takes the type of its first result, and the operands. Its keywords are the parameters that
it knows, and `reading` refuses any others.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from gtd_jax.engine.compiler.arrays import (
    LazyArray,
    Patch,
    Type,
    copy,
    full,
    iota,
    spread,
    transposed,
    view,
)
from gtd_jax.engine.compiler.terms import ZERO, Index, Shape, Term, Unsupported, combined, row_major

Rules: TypeAlias = dict[str, Callable[..., LazyArray | list[LazyArray]]]
Platforms: TypeAlias = Sequence[Sequence[str] | None]  # for each branch; None is the default


def reshaped(x: LazyArray, shape: Shape) -> LazyArray:
    if x.shape == shape:
        return x
    if x.uniform is not None or not x.size:
        return full(Type(shape, x.dtype), x.uniform if x.size else 0)
    if (groups := _split_axes(x.shape, shape)) is not None:
        return view(x, shape, lambda at: [combined((n, at[k]) for k, n in axes) for axes in groups])
    # Axes are merged. In memory without gaps, that takes no division.
    source = copy(x, stored=True, dense=True)

    def element(index: Index) -> Term:
        assert source.buffer
        step = source.buffer.strides[-1]
        start = source.buffer.offset([ZERO] * len(x.shape))
        parts = zip(row_major(shape), index, strict=True)
        return source.buffer.at(combined([(1, start), *((step * n, i) for n, i in parts)]))

    return LazyArray(shape, x.dtype, (source,), element)


def _split_axes(old: Shape, new: Shape) -> list[list[tuple[int, int]]] | None:
    """For each old axis, the new ones that it is split into, with their strides in it."""
    groups = []
    axis = 0
    for length in old:
        group = []
        while length > 1:
            if length % new[axis]:
                return None
            length //= new[axis]
            group.append((axis, length))
            axis += 1
        groups.append(group)
    return groups


def sliced(
    x: LazyArray, shape: Shape, starts: Sequence[int], steps: Sequence[int] | None = None
) -> LazyArray:
    pairs = list(zip(steps or [1] * len(shape), starts, strict=True))
    if shape == x.shape and all(pair == (1, 0) for pair in pairs):
        return x
    return view(x, shape, lambda at: [i.scaled(*pair) for i, pair in zip(at, pairs, strict=True)])


def _placed(x: LazyArray, starts: Sequence[int], steps: Sequence[int]) -> Patch:
    def place(index: Index) -> Index:
        return [i.scaled(n, start) for i, n, start in zip(index, steps, starts, strict=True)]

    return Patch(x.shape, place, lambda index, old: x[index])


def padded(x: LazyArray, value: LazyArray, config: Sequence[Sequence[int]]) -> LazyArray:
    """`config` has (low, high, interior) for each axis. A negative end is cut off."""
    if not any(map(any, config)):
        return x
    spans = [max(0, n + gap * (n - 1)) for n, (_, _, gap) in zip(x.shape, config, strict=True)]
    grown, shape = (
        tuple(n + limit(low) + limit(high) for n, (low, high, _) in zip(spans, config, strict=True))
        for limit in (functools.partial(max, 0), int)
    )
    base = spread(value, grown, ())
    patch = _placed(x, [max(0, low) for low, _, _ in config], [gap + 1 for _, _, gap in config])
    whole = LazyArray(grown, x.dtype, (base, x), base.__getitem__, patches=[patch])
    return sliced(whole, shape, [max(0, -low) for low, _, _ in config])


def _along(axis: int, rank: int, value: int) -> list[int]:
    return [value if k == axis else 0 for k in range(rank)]


def _split(out: Type, x: LazyArray, *, sizes: Shape, axis: int) -> list[LazyArray]:
    def part(size: int, start: int) -> LazyArray:
        shape = (*x.shape[:axis], int(size), *x.shape[axis + 1 :])
        return sliced(x, shape, _along(axis, len(shape), start))

    return list(map(part, sizes, itertools.accumulate(sizes, initial=0)))


def _unstack(out: Type, x: LazyArray, *, axis: int) -> list[LazyArray]:
    parts = _split(out, x, sizes=(1,) * x.shape[axis], axis=axis)
    return [reshaped(part, out.shape) for part in parts]


def _concatenate(out: Type, *parts: LazyArray, dimension: int) -> LazyArray:
    rank = len(out.shape)
    lengths = (x.shape[dimension] for x in parts)
    pairs = zip(parts, itertools.accumulate(lengths, initial=0), strict=False)
    patches = [_placed(x, _along(dimension, rank, start), [1] * rank) for x, start in pairs]
    return parts[0] if len(parts) == 1 else LazyArray(*out, parts, patches=patches)


def _stack(out: Type, *parts: LazyArray, axis: int) -> LazyArray:
    one = (*out.shape[:axis], 1, *out.shape[axis + 1 :])
    return _concatenate(out, *(reshaped(x, one) for x in parts), dimension=axis)


def _reshape(out: Type, x: LazyArray, *, new_sizes: Shape, dimensions: Shape | None) -> LazyArray:
    return reshaped(x if dimensions is None else transposed(x, dimensions), out.shape)


def _rev(out: Type, x: LazyArray, *, dimensions: Shape) -> LazyArray:
    starts = [n - 1 if axis in dimensions else 0 for axis, n in enumerate(x.shape)]
    return sliced(x, x.shape, starts, [-1 if start else 1 for start in starts])


def _slice(
    out: Type, x: LazyArray, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> LazyArray:
    return sliced(x, out.shape, start_indices, strides)


def _broadcast(out: Type, x: LazyArray, *, shape: Shape, broadcast_dimensions: Shape) -> LazyArray:
    return spread(x, out.shape, broadcast_dimensions)


def _tile(out: Type, x: LazyArray, *, reps: Shape) -> LazyArray:
    pairs = tuple(itertools.chain(*zip(reps, x.shape, strict=True)))
    assert math.prod(pairs) == math.prod(out.shape)
    return reshaped(spread(x, pairs, range(1, len(pairs), 2)), out.shape)


def place_of_cpu(platforms: Platforms) -> int:
    """Every target takes the CPU's branch, since its code is checked against XLA on the CPU."""
    for place, names in enumerate(platforms):
        if names is None or "cpu" in names:
            return place
    raise Unsupported("platform_dependent without a branch for the CPU")


RULES: Rules = {
    "empty": lambda out, *, shape, dtype: full(out, 0),
    "empty2": lambda out, *, dtype, memory_space: full(out, 0),
    "platform_index": lambda out, *, platforms: full(out, place_of_cpu(platforms)),
    "iota": lambda out, *, dimension, dtype, shape: iota(out, dimension),
    "broadcast_in_dim": _broadcast,
    "transpose": lambda out, x, *, permutation: transposed(x, permutation),
    "squeeze": lambda out, x, *, dimensions: reshaped(x, out.shape),
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "rev": _rev,
    "tile": _tile,
    "concatenate": _concatenate,
    "stack": _stack,
    "pad": lambda out, x, value, *, padding_config: padded(x, value, padding_config),
}
