"""The back end that runs anywhere: one wide batch, by plain `vmap` and JAX's own loops."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from gtd_jax.engine.program import ALL_AXES, Axes, BitSource, Leaves, Program, Variation
from gtd_jax.engine.tiles import Pace, TileInputs, TileRuns, cropped, padded
from gtd_jax.numerics.random_bits import random_bits
from gtd_jax.tracing.flags import BRIEF
from gtd_jax.tracing.host import host_device
from gtd_jax.tracing.jaxprs import equations
from gtd_jax.tracing.types import Array, Bits, Tree

T = TypeVar("T")
_MOST_STEPS = 1024  # in one call on an accelerator
_STEPS_BY_EPISODE = 256  # in such a call, where runs count episodes
_BLOCK = 64  # steps whose random bits are drawn together
# A batch of LAPACK calls waits for XLA's pool from one of its threads. Enough at once deadlock.
_ALONE = threading.Lock()


def _over_tile(
    function: Callable[..., T], axes: Sequence[Tree], shape: Sequence[int], out: Tree
) -> Callable[..., T]:
    """Maps a function of one run. `axes` and `out` are trees like its arguments and its results."""
    mapped = function
    for axis in 2, 1, 0:
        in_axes = jax.tree.map(
            lambda leaf_axes, axis=axis: 0 if leaf_axes >> axis & 1 else None, axes
        )
        mapped = jax.vmap(mapped, in_axes, axis_size=shape[axis])

    def without_shared(leaf_axes: Axes, leaf: Array) -> Array:
        return leaf.squeeze([axis for axis in range(3) if not leaf_axes >> axis & 1])

    def call(*arguments: Tree) -> T:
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
    """The jitted functions of a tile. With a `count`, the loop has that fixed length.

    That spares an accelerator a round trip to the host after every step.
    """
    inputs = list(varies.inputs)
    carry = list(varies.carry)

    def advance(
        leaves: Leaves, state: Leaves, keys: Bits, progress: Array, count: int | None
    ) -> tuple[Leaves, Array]:
        def one(leaves: Leaves, state: Leaves, key: Bits) -> tuple[Leaves, Array]:
            if count is None:
                source = BitSource.key(program.width, _BLOCK)
                return program.advance(source, bool(varies.done), leaves, state, key, progress)

            def step(state: Leaves, bits: Bits) -> tuple[Leaves, None]:
                live = program.loop.done(state) < progress[2]
                return program.loop.step(leaves, state, bits, live), None

            bits = random_bits(key, progress[0] + 1, count, program.width)
            state = lax.scan(step, state, bits.T)[0]
            return state, program.loop.done(state)

        mapped = _over_tile(one, (inputs, carry, varies.key), shape, (carry, varies.done))
        return mapped(leaves, state, keys)

    def make() -> Compiled:
        results = [ALL_AXES] * len(program.finish.out_avals)
        start = _over_tile(program.start, (inputs, varies.key), shape, carry)
        finish = _over_tile(program.loop.finish, (inputs, carry), shape, results)
        once = functools.partial(jax.jit, compiler_options=None if for_accelerator else BRIEF)
        looped = jax.jit(advance, static_argnums=4, donate_argnums=1)
        return Compiled(once(start), looped, once(finish))

    return program.once((Compiled, varies, shape, for_accelerator), make)


def fixed_steps(steps: int | None) -> int:
    """Of a call on an accelerator. A shorter last call would have to be compiled anew."""
    if steps is None:
        return _STEPS_BY_EPISODE
    if steps <= _MOST_STEPS:
        return steps
    counts = range(_MOST_STEPS, _MOST_STEPS // 8, -1)
    return next((count for count in counts if steps % count == 0), _MOST_STEPS)


def runs(tile: TileInputs, carry: Leaves | None, platform: str, reason: str) -> TileRuns:
    """On JAX's default device. An accelerator is of no use for one run at a time."""
    if tile.plan.chaotic and platform == "cpu":
        return SeparateRuns(tile, carry, reason)
    return XlaRuns(tile, carry, platform, reason)


def first_carries(tile: TileInputs) -> list[np.ndarray]:
    """Of a tile whose steps another back end takes."""
    unpadded = tile._replace(plan=tile.plan._replace(shape=tile.shape))
    with jax.default_device(host_device()):
        return runs(unpadded, None, "cpu", "").carry()


def _factorises(program: Program) -> bool:
    known = {value for value in vars(lax.linalg).values() if isinstance(value, Primitive)}
    parts = program.init, program.step, program.finish
    return any(equation.primitive in known for part in parts for equation in equations(part.jaxpr))


class XlaRuns:
    """A tile on JAX's default device. It is padded to the plan's shape, so that all share code."""

    def __init__(self, tile: TileInputs, carry: Leaves | None, platform: str, reason: str) -> None:
        program = tile.program
        varies = tile.varies
        plan = tile.plan

        def placed(leaves: Leaves, axes: Sequence[Axes]) -> list[Array]:
            pairs = zip(leaves, axes, strict=True)
            return jax.device_put([padded(leaf, marks, plan.shape) for leaf, marks in pairs])

        self.backend = reason
        self._tile = tile
        self._fixed = platform != "cpu"
        # The plan's count is for native code. XLA is slower, most of all for small tiles.
        on_cpu = min(1 + plan.steps_per_call // 8, 4096)
        self.pace = Pace(fixed_steps(tile.steps), None) if self._fixed else Pace(on_cpu)
        self._functions = compiled(program, varies, tuple(plan.shape), self._fixed)
        *self._inputs, self._keys = placed([*tile.inputs, tile.keys], [*varies.inputs, varies.key])
        alone = not self._fixed and program.once(_factorises, lambda: _factorises(program))
        self._lock = _ALONE if alone else contextlib.nullcontext()
        if carry is None:
            with self._lock:
                self._carry = jax.block_until_ready(self._functions.start(self._inputs, self._keys))
        else:
            self._carry = placed(list(map(np.array, carry)), varies.carry)  # a copy, to be donated

    def advance(self, taken: int, count: int) -> int:
        progress = np.array([taken, count, self._tile.length]).astype(np.int32)
        arguments = self._inputs, self._carry, self._keys, progress, count if self._fixed else None
        with self._lock:
            self._carry, done = self._functions.advance(*arguments)
            return int(np.asarray(done).min())

    def carry(self) -> list[np.ndarray]:
        pairs = zip(self._carry, self._tile.varies.carry, strict=True)
        return [cropped(np.array(leaf), axes, self._tile.shape) for leaf, axes in pairs]

    def finish(self) -> list[np.ndarray]:
        with self._lock:
            results = jax.device_get(self._functions.finish(self._inputs, self._carry))
        return [cropped(leaf, ALL_AXES, self._tile.shape) for leaf in results]

    def close(self) -> None:
        """JAX frees the arrays with this object."""


class SeparateRuns:
    """A tile whose runs each go through the code for a single run.

    The order of XLA's sums depends on the width of a batch, and an agent's course on that order.
    """

    def __init__(self, tile: TileInputs, carry: Leaves | None, reason: str) -> None:
        program = tile.program
        leaves = [*tile.inputs, tile.keys]
        alone = tile._replace(
            varies=program.variation((0,) * len(tile.inputs), 0),
            plan=tile.plan._replace(shape=(1, 1, 1)),
            shape=(1, 1, 1),
        )

        def index(leaf: np.ndarray, place: Sequence[int]) -> tuple[int, ...]:
            return tuple(min(at, size - 1) for at, size in zip(place, leaf.shape, strict=False))

        @functools.cache  # so that runs share a large input
        def placed(number: int, at: tuple[int, ...]) -> Array:
            return jax.device_put(leaves[number][(*at, None, None, None)])

        self._tile = tile
        self._runs = []
        for place in np.ndindex(tile.shape):
            *inputs, keys = (placed(n, index(leaf, place)) for n, leaf in enumerate(leaves))
            own = carry and [leaf[(*index(leaf, place), None, None, None)] for leaf in carry]
            self._runs.append(XlaRuns(alone._replace(inputs=inputs, keys=keys), own, "cpu", reason))
        self.backend = reason
        self.pace = self._runs[0].pace

    def _joined(self, by_run: list[list[np.ndarray]]) -> list[np.ndarray]:
        leaves = (np.concatenate(parts) for parts in zip(*by_run, strict=True))
        return [leaf.reshape(*self._tile.shape, *leaf.shape[3:]) for leaf in leaves]

    def advance(self, taken: int, count: int) -> int:
        return min([run.advance(taken, count) for run in self._runs])

    def carry(self) -> list[np.ndarray]:
        leaves = self._joined([run.carry() for run in self._runs])
        pairs = zip(leaves, self._tile.varies.carry, strict=True)
        return [cropped(leaf, axes, self._tile.shape) for leaf, axes in pairs]

    def finish(self) -> list[np.ndarray]:
        return self._joined([run.finish() for run in self._runs])

    def close(self) -> None:
        """JAX frees the arrays with this object."""
