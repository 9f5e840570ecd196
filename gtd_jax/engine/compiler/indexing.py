"""Primitives that read or write at places computed from data. Each place is clamped first."""

import functools
from collections.abc import Sequence

import numpy as np
from jax import lax

from gtd_jax.engine.compiler import scalars
from gtd_jax.engine.compiler.arrays import (
    LazyArray,
    Patch,
    Type,
    full,
    pointwise,
    spread,
    view,
    without,
)
from gtd_jax.engine.compiler.shapes import Rules, reshaped, sliced
from gtd_jax.engine.compiler.terms import BOOL, INT64, ZERO, Affine, Index, Shape, Term, Unsupported


def _clamped(start: LazyArray, room: int) -> LazyArray:
    """In [0, room], in memory, so that it is computed once."""
    room = min(room, np.iinfo(start.dtype).max)
    if start.uniform is not None or not room:
        return full(start.type, np.clip(start.uniform or 0, 0, room))
    made = pointwise(start.type, lambda entry: scalars.clamp(0, entry, room), start)
    made.stored = True
    return made


def _as_index(entry: Term) -> Affine:
    return Affine.of(entry if entry.op == "constant" else scalars.convert(entry, INT64))


def _window(starts: Sequence[LazyArray], index: Index) -> Index:
    return [i.plus(_as_index(start[()])) for i, start in zip(index, starts, strict=True)]


def _corner(x: LazyArray, sizes: Shape, starts: Sequence[LazyArray]) -> list[LazyArray]:
    return [_clamped(i, n - size) for i, n, size in zip(starts, x.shape, sizes, strict=True)]


def dynamic_slice(
    out: Type, x: LazyArray, *starts: LazyArray, slice_sizes: Shape = ()
) -> LazyArray:
    corner = _corner(x, out.shape, starts)
    return view(x, out.shape, functools.partial(_window, corner), *corner)


def dynamic_update_slice(out: Type, x: LazyArray, new: LazyArray, *starts: LazyArray) -> LazyArray:
    corner = _corner(x, new.shape, starts)
    patch = Patch(new.shape, functools.partial(_window, corner), lambda index, old: new[index])
    return LazyArray(*out, (x, new, *corner), x.__getitem__, patches=[patch])


class _Lookup:
    """Where each entry of a gather's result, or of a scatter's updates, lies in the operand.

    The dimension numbers of both have the same five fields, in the same order.
    """

    def __init__(
        self,
        x: LazyArray,
        indices: LazyArray,
        domain: Shape,
        numbers: lax.GatherDimensionNumbers | lax.ScatterDimensionNumbers,
        mode: lax.GatherScatterMode,
    ) -> None:
        if mode.name not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS") or not x.size:
            raise Unsupported(f"indexing an array of shape {x.shape} with {mode}")
        window, collapsed, started, batched, batched_indices = numbers
        self.rank = len(x.shape)
        self.batch_axes = without(window, len(domain))
        self.windows = dict(zip(without([*collapsed, *batched], self.rank), window, strict=True))
        self.batches = dict(zip(batched, batched_indices, strict=True))
        self.starts: dict[int, LazyArray] = {}
        rows = indices.shape[:-1]
        in_range = full(Type(rows, BOOL), True)
        for column, axis in enumerate(started):
            start = reshaped(sliced(indices, (*rows, 1), [*[0] * len(rows), column]), rows)
            size = domain[self.windows[axis]] if axis in self.windows else 1
            self.starts[axis] = clamped = _clamped(start, x.shape[axis] - size)
            in_range = pointwise(in_range.type, _unmoved, in_range, start, clamped)
        self.in_range = spread(in_range, domain, self.batch_axes)

    def place(self, index: Index) -> Index:
        batch = [index[axis] for axis in self.batch_axes]
        place = [ZERO] * self.rank
        for axis, source in self.windows.items():
            place[axis] = index[source]
        for axis, source in self.batches.items():
            place[axis] = batch[source]
        for axis, start in self.starts.items():
            place[axis] = place[axis].plus(_as_index(start[batch]))
        return place


def _unmoved(so_far: Term, start: Term, clamped: Term) -> Term:
    return scalars.both(so_far, scalars.eq(start, clamped))


def _gather(
    out: Type,
    x: LazyArray,
    indices: LazyArray,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: object,
) -> LazyArray:
    lookup = _Lookup(x, indices, out.shape, dimension_numbers, mode)
    found = view(x, out.shape, lookup.place, *lookup.starts.values())
    if mode.name != "FILL_OR_DROP":
        return found
    if not isinstance(fill_value, bool | int | float | np.generic | np.ndarray):
        raise Unsupported(f"a gather that fills with {fill_value!r}")
    return pointwise(out, scalars.where, lookup.in_range, found, full(out, fill_value))


def _scatter(
    kind: str,
    out: Type,
    x: LazyArray,
    indices: LazyArray,
    new: LazyArray,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: scalars.Binary | None,
    update_consts: Sequence[object],
) -> LazyArray:
    """For the kind "set", `reading` has made a function of terms of any `update_jaxpr`."""
    combine = scalars.CHEAP.get(kind, update_jaxpr)
    if out.dtype == BOOL and kind in ("add", "sub", "mul"):
        raise Unsupported(f"scatter-{kind} of booleans")
    lookup = _Lookup(x, indices, new.shape, dimension_numbers, mode)

    def value(index: Index, old: Term) -> Term:
        changed = combine(old, new[index]) if combine else new[index]
        return (
            changed if mode.name == "CLIP" else scalars.where(lookup.in_range[index], changed, old)
        )

    operands = x, new, lookup.in_range, *lookup.starts.values()
    return LazyArray(*out, operands, x.__getitem__, patches=[Patch(new.shape, lookup.place, value)])


RULES: Rules = {
    "dynamic_slice": dynamic_slice,
    "dynamic_update_slice": dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, "set"),
    **{f"scatter-{k}": functools.partial(_scatter, k) for k in ("add", "sub", "mul", "min", "max")},
}
