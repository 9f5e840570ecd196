"""A tile, a few dozen runs at a time.

Those runs are in a CPU's vector lanes and their whole time loop is one kernel, so that their
weights stay in the fastest cache.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.problems.problem import Problem
from gtd_jax.problems.sampling import Index, pick
from gtd_jax.running import loop
from gtd_jax.running.job import Numeric
from gtd_jax.running.loop import Carry, Summary
from gtd_jax.sweeping.cpu.fusing import COMPILER_OPTIONS, call_as_one_kernel
from gtd_jax.sweeping.cpu.lanes import map_lanes
from gtd_jax.sweeping.cpu.unrolled import with_unrolled_errors
from gtd_jax.sweeping.kernels import Tile, Wide, prefix
from gtd_jax.tracing.types import Array, Tree, Words

_Inputs = tuple[Problem, Numeric, Words]


@dataclasses.dataclass(frozen=True)
class Lanes(Wide):
    """Batches of `lanes` runs in turn. The carry's leaves are [batches, ..., lanes].

    The lanes hold settings, which share their experience, or else seeds.
    """

    compiler_options: ClassVar[dict[str, int | str] | None] = COMPILER_OPTIONS

    lanes: int
    of_seeds: bool

    @property
    def _batches(self) -> tuple[int, int, int]:
        problems, seeds, settings = self.shape
        if self.of_seeds:
            return problems, seeds // self.lanes, settings
        return problems, seeds, settings // self.lanes

    @property
    def _has_lanes(self) -> Carry:
        return prefix(stream=self.of_seeds or self.lanes == 1, rest=True)

    @property
    def _lane_axes(self) -> Carry:
        return jax.tree.map(lambda flag: -1 if flag else None, self._has_lanes)

    def _arguments(self, tile: Tile, block: Words) -> Callable[[Array], _Inputs]:
        """A function from a batch's number to its problem, hyper-parameters and random words."""

        def in_lanes(array: Array) -> Array:
            return jnp.moveaxis(array.reshape(-1, self.lanes, *array.shape[1:]), 1, -1)

        hyper = tile.hyper if self.of_seeds else jax.tree.map(in_lanes, tile.hyper)
        block = in_lanes(block) if self.of_seeds else block

        def of_batch(number: Array) -> _Inputs:
            _, seeds, settings = (jnp.int32(size) for size in self._batches)
            stream, setting = lax.div(number, settings), lax.rem(number, settings)
            seed = lax.rem(stream, seeds)
            problem = pick(tile.problems, seed if self.per_seed else lax.div(stream, seeds))
            return problem, pick(hyper, setting), pick(block, seed)

        return of_batch

    def begin(self, tile: Tile, block: Words) -> Carry:
        carry, split = super().begin(tile, block), 1 if self.of_seeds else 2
        if not self.job.closed_loop:
            stream = jax.tree.map(
                lambda x: jnp.repeat(x[:, :, None], self.shape[2], 2), carry.stream
            )
            carry = carry._replace(stream=stream)

        def in_batches(has_lanes: bool, array: Array) -> Array:
            shape = (
                *array.shape[:split],
                self._batches[split],
                self.lanes,
                *array.shape[split + 1 :],
            )
            array = jnp.moveaxis(array.reshape(shape), split + 1, -1)
            array = array.reshape(math.prod(self._batches), *array.shape[3:])
            return array if has_lanes else array[..., 0]

        return jax.tree.map(in_batches, jax.tree.broadcast(self._has_lanes, carry), carry)

    def advance(
        self, tile: Tile, carry: Carry, block: Words, steps_done: Index, count: Index | None
    ) -> tuple[Carry, Tree]:
        assert count is not None  # whole blocks are for accelerators

        def one(problem: Problem, hyper: Numeric, block: Words, carry: Carry) -> Carry:
            arguments = with_unrolled_errors(problem), hyper, tile.schedule, carry, block[:, 1:]
            return loop.advance(self.job, *arguments, steps_done, count, lockstep=False)

        arguments = self._arguments(tile, block)
        batched = False, not self.of_seeds, self.of_seeds, self._has_lanes

        def batch(number: Array, carry: Carry) -> Carry:
            own = *arguments(number), pick(carry, number)
            new = map_lanes(one, own, batched, self._has_lanes, count >= 0)
            return jax.tree.map(
                lambda every, own: lax.dynamic_update_index_in_dim(every, own, number, 0),
                carry,
                new,
            )

        batches = jnp.int32(math.prod(self._batches))
        return call_as_one_kernel(lambda c: lax.fori_loop(jnp.int32(0), batches, batch, c), carry)

    def finish(self, tile: Tile, carry: Carry) -> Summary:
        batch = jax.vmap(functools.partial(self._summary, tile), (self._lane_axes,))

        def arranged(array: Array) -> Array:
            array = array.reshape(*self._batches, *array.shape[1:])
            array = jnp.swapaxes(array, 2, 3) if self.of_seeds else array
            return array.reshape(*self.shape, *array.shape[4:])

        return jax.tree.map(arranged, jax.vmap(batch)(carry))
