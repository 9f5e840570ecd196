"""The derivatives of pooling by a maximum or a minimum, written in JAX."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from gtd_jax.engine.compiler.terms import Shape, Unsupported
from gtd_jax.tracing.types import Array

T = TypeVar("T")
_WRITTEN_OUT = 9  # entries of a window. Those of a larger one go through a loop


class _Windows:
    """The entries that one place in a window, its *tap*, has in all the windows.

    Each axis is split into whole strides and the rest, so that those entries are one slice.
    """

    def __init__(
        self, shape: Shape, window: Shape, strides: Shape, padding: Sequence[Shape]
    ) -> None:
        self.shape = shape
        self.taps = math.prod(window)
        spans = [n + low + high for n, (low, high) in zip(shape, padding, strict=True)]
        self.counts = [(n - w) // s + 1 for n, w, s in zip(spans, window, strides, strict=True)]
        self.padding = [
            (low, high + -n % s) for (low, high), n, s in zip(padding, spans, strides, strict=True)
        ]
        self.split = [k for n, s in zip(spans, strides, strict=True) for k in (-(-n // s), s)]
        self.sizes = [k for count in self.counts for k in (count, 1)]
        places = np.indices(window).reshape(len(window), -1)
        self.corners = [k for at, s in zip(places, strides, strict=True) for k in divmod(at, s)]

    def padded(self, x: Array, value: float) -> Array:
        return jnp.pad(x, self.padding, constant_values=value).reshape(self.split)

    def unpadded(self, x: Array) -> Array:
        whole = x.reshape([n * s for n, s in zip(self.split[::2], self.split[1::2], strict=True)])
        starts = [low for low, _ in self.padding]
        return lax.slice(
            whole, starts, [low + n for low, n in zip(starts, self.shape, strict=True)]
        )

    def corner(self, tap: Array | int) -> list[Array]:
        return [
            np.int32(along[tap if along.any() else 0])
            if isinstance(tap, int) or not along.any()
            else jnp.asarray(along, "int32")[tap]
            for along in self.corners
        ]

    def at(self, padded: Array, tap: Array | int) -> Array:
        return lax.dynamic_slice(padded, self.corner(tap), self.sizes, allow_negative_indices=False)

    def fold(self, step: Callable[[Array | int, T], T], first: int, total: T) -> T:
        if self.taps > _WRITTEN_OUT:
            return lax.fori_loop(np.int32(first), np.int32(self.taps), step, total)
        for tap in range(first, self.taps):
            total = step(tap, total)
        return total

    def choices(self, x: Array, select: Primitive) -> Array:
        """The tap that pooling chose in each window."""
        if select not in (lax.ge_p, lax.le_p):
            raise Unsupported(f"pooling by {select}")
        padded = self.padded(x, -np.inf if select is lax.ge_p else np.inf)

        def step(tap: Array | int, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            best, choice = so_far
            stays = select.bind(best, entries := self.at(padded, tap))
            return jnp.where(stays, best, entries), jnp.where(stays, choice, tap)

        return self.fold(step, 1, (self.at(padded, 0), jnp.zeros(self.sizes, "int32")))[1]


def _gradient(
    source: Array,
    x: Array,
    *,
    select_prim: Primitive,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Sequence[Shape],
) -> Array:
    windows = _Windows(x.shape, window_dimensions, window_strides, padding)
    choices = windows.choices(x, select_prim)

    def add(tap: Array | int, total: Array) -> Array:
        part = windows.at(total, tap) + jnp.where(choices == tap, source.reshape(windows.sizes), 0)
        corner = windows.corner(tap)
        return lax.dynamic_update_slice(total, part, corner, allow_negative_indices=False)

    return windows.unpadded(windows.fold(add, 0, jnp.zeros(windows.split, source.dtype)))


def _tangent(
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
    windows = _Windows(x.shape, window_dimensions, window_strides, padding)
    choices = windows.choices(x, select_prim)
    padded = windows.padded(tangent, 0)

    def pick(tap: Array | int, picked: Array) -> Array:
        return jnp.where(choices == tap, windows.at(padded, tap), picked)

    return windows.fold(pick, 1, windows.at(padded, 0)).reshape(windows.counts)


COMPOSITES: dict[str, Callable[..., Array | list[Array]]] = {
    "select_and_scatter_add": _gradient,
    "select_and_gather_add": _tangent,
}
