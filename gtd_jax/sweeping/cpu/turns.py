"""A tile, a few runs at a time, so that their weights and traces stay in the fastest cache.

That suits runs whose own arrays fill the vector lanes, as wide features and networks do.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.problems.sampling import Index, pick
from gtd_jax.running import loop
from gtd_jax.running.job import Numeric
from gtd_jax.running.loop import Carry
from gtd_jax.sweeping.cpu.fusing import COMPILER_OPTIONS, call_as_one_kernel
from gtd_jax.sweeping.kernels import Tile, Wide, prefix
from gtd_jax.tracing.types import Array, Tree, Words


@dataclasses.dataclass(frozen=True)
class Turns(Wide):
    """`width` settings share a turn and a stream. The carry's leaves are [P, S, H, ...]."""

    compiler_options: ClassVar[dict[str, int | str] | None] = COMPILER_OPTIONS

    width: int

    @property
    def _by_setting(self) -> Carry:
        return prefix(stream=0, rest=0)

    def advance(
        self, tile: Tile, carry: Carry, block: Words, steps_done: Index, count: Index | None
    ) -> tuple[Carry, Tree]:
        assert count is not None  # whole blocks are for accelerators
        problems, seeds, batches = map(jnp.int32, (*self.shape[:2], self.shape[2] // self.width))

        def turn(number: Array, every: Carry) -> Carry:
            stream, first = lax.div(number, batches), lax.rem(number, batches) * self.width
            cell, seed = lax.div(stream, seeds), lax.rem(stream, seeds)
            problem = pick(tile.problems, seed if self.per_seed else cell)
            words = pick(block, seed)[:, 1:]

            def one(hyper: Numeric, own: Carry) -> Carry:
                arguments = problem, hyper, tile.schedule, own, words, steps_done, count
                return loop.advance(self.job, *arguments, lockstep=False)

            def part(array: Array) -> Array:
                return lax.dynamic_slice_in_dim(
                    array, first, self.width, allow_negative_indices=False
                )

            def put(every: Array, own: Array) -> Array:
                own = jnp.broadcast_to(own, (1, 1, self.width, *every.shape[3:]))
                corner = cell, seed, first, *[jnp.int32(0)] * (every.ndim - 3)
                return lax.dynamic_update_slice(every, own, corner, allow_negative_indices=False)

            own = pick(every, cell, seed, first)
            if self.width == 1:
                return jax.tree.map(put, every, one(pick(tile.hyper, first), own))
            hyper, rest = jax.tree.map(part, (tile.hyper, pick(every, cell, seed)))
            axes = prefix(stream=None, rest=0)
            new = jax.vmap(one, (0, axes), axes)(hyper, rest._replace(stream=own.stream))
            return jax.tree.map(put, every, new)

        turns = problems * seeds * batches
        return call_as_one_kernel(lambda c: lax.fori_loop(jnp.int32(0), turns, turn, c), carry)
