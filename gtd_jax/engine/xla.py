"""The back end that runs anywhere: one wide batch, by plain `vmap` and JAX's own loops."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gtd_jax.engine.launches import fixed_steps
from gtd_jax.engine.program import ALL_AXES, Axes, Leaves, Program, Variation, cropped, padded
from gtd_jax.numerics.random_bits import random_bits
from gtd_jax.tracing.flags import BRIEF
from gtd_jax.tracing.types import Array, Bits

_BLOCK = 64  # steps whose random bits are drawn together
# A batch of LAPACK calls waits for XLA's pool from one of its threads. Enough at once deadlock.
_ALONE = threading.Lock()


def _over_tile(
    function: Callable[..., Any], axes: Any, shape: Sequence[int], out: Any
) -> Callable[..., Any]:
    """Maps a function of one run. `axes` and `out` are trees like its arguments and its results."""
    mapped = function
    for axis in 2, 1, 0:
        in_axes = jax.tree.map(
            lambda leaf_axes, axis=axis: 0 if leaf_axes >> axis & 1 else None, axes
        )
        mapped = jax.vmap(mapped, in_axes, axis_size=shape[axis])

    def without_shared(leaf_axes: Axes, leaf: Array) -> Array:
        return leaf.squeeze([axis for axis in range(3) if not leaf_axes >> axis & 1])

    def call(*arguments: Any) -> Any:
        results = mapped(*jax.tree.map(without_shared, axes, arguments))
        return jax.tree.map(lambda leaf_axes, leaf: cropped(leaf, leaf_axes, shape), out, results)

    return call


class Compiled(NamedTuple):
    start: jax.stages.Wrapped
    advance: jax.stages.Wrapped
    finish: jax.stages.Wrapped


def compiled(
    program: Program, varies: Variation, shape: tuple[int, ...], for_accelerator: bool = False
) -> Compiled:
    """The jitted functions of a tile. With a `count`, the loop has that fixed length."""
    inputs, carry = list(varies.inputs), list(varies.carry)

    def advance(
        leaves: Leaves, state: Leaves, keys: Bits, progress: Array, count: int | None
    ) -> Any:
        def one(leaves: Leaves, state: Leaves, key: Bits) -> tuple[Leaves, Array]:
            if count is None:
                return program.advance(_BLOCK, bool(varies.done), leaves, state, key, progress)
            bits = random_bits(key, progress[0] + 1, count, program.width)
            state = fixed_steps(program, varies, leaves, state, bits, progress[2])
            return state, program.loop.done(state)

        mapped = _over_tile(one, (inputs, carry, varies.key), shape, (carry, varies.done))
        return mapped(leaves, state, keys)

    if (key := (Compiled, varies, shape, for_accelerator)) not in program.compiled:
        results = [ALL_AXES] * len(program.finish.out_avals)
        start = _over_tile(program.start, (inputs, varies.key), shape, carry)
        finish = _over_tile(program.loop.finish, (inputs, carry), shape, results)
        once = functools.partial(jax.jit, compiler_options=None if for_accelerator else BRIEF)
        looped = jax.jit(advance, static_argnums=4, donate_argnums=1)
        program.compiled.setdefault(key, Compiled(once(start), looped, once(finish)))
    return program.compiled[key]


def first_carries(
    program: Program, varies: Variation, inputs: Leaves, keys: np.ndarray, shape: tuple[int, ...]
) -> list[np.ndarray]:
    """Of a tile whose steps another back end takes."""
    with _ALONE:
        return jax.device_get(compiled(program, varies, shape).start(inputs, keys))


class XlaRuns:
    """A tile on JAX's default device. It is padded to `full_shape`, so that all share a program."""

    def __init__(
        self,
        program: Program,
        varies: Variation,
        inputs: Leaves,
        keys: np.ndarray,
        carry: Leaves | None,
        shape: tuple[int, ...],
        full_shape: tuple[int, ...],
        fixed_loops: bool,
        alone: bool,
        backend: str,
    ) -> None:
        def placed(leaves: Leaves, axes: Sequence[Axes]) -> list[Array]:
            pairs = zip(leaves, axes, strict=True)
            return jax.device_put(
                [padded(leaf, leaf_axes, full_shape) for leaf, leaf_axes in pairs]
            )

        self.backend, self._varies, self._shape, self._fixed = backend, varies, shape, fixed_loops
        self._functions = compiled(program, varies, full_shape, fixed_loops)
        self._inputs, (self._keys,) = placed(inputs, varies.inputs), placed([keys], [varies.key])
        self._lock = _ALONE if alone else contextlib.nullcontext()
        if carry is None:
            with self._lock:
                self._carry = jax.block_until_ready(self._functions.start(self._inputs, self._keys))
        else:
            self._carry = placed(list(map(np.array, carry)), varies.carry)  # a copy, to be donated

    def advance(self, taken: int, count: int, length: int) -> int:
        progress = np.array([taken, count, length]).astype(np.int32)
        arguments = self._inputs, self._carry, self._keys, progress, count if self._fixed else None
        with self._lock:
            self._carry, done = self._functions.advance(*arguments)
            return int(np.asarray(done).min())

    def carry(self) -> list[np.ndarray]:
        pairs = zip(self._carry, self._varies.carry, strict=True)
        return [cropped(np.array(leaf), leaf_axes, self._shape) for leaf, leaf_axes in pairs]

    def finish(self) -> list[np.ndarray]:
        with self._lock:
            results = jax.device_get(self._functions.finish(self._inputs, self._carry))
        return [cropped(leaf, ALL_AXES, self._shape) for leaf in results]
