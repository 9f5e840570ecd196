"""A tile, one run at a time, so that a run's weights and traces stay in the fastest cache.

That suits runs whose own arrays are long enough to fill the vector lanes, as a network's are.
"""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.problems.sampling import Index, pick
from gtd_jax.running import loop
from gtd_jax.running.loop import Carry
from gtd_jax.sweeping.cpu.fusing import COMPILER_OPTIONS, call_as_one_kernel
from gtd_jax.sweeping.kernels import Tile, Wide, prefix
from gtd_jax.tracing.types import Array, Tree, Words


@dataclasses.dataclass(frozen=True)
class Turns(Wide):
    """The carry's leaves are [P, S, H, ...]."""

    compiler_options: ClassVar[dict[str, int | str] | None] = COMPILER_OPTIONS

    @property
    def _by_setting(self) -> Carry:
        return prefix(stream=0, rest=0)

    def advance(
        self, tile: Tile, carry: Carry, block: Words, steps_done: Index, count: Index | None
    ) -> tuple[Carry, Tree]:
        assert count is not None  # whole blocks are for accelerators

        def turn(number: Array, every: Carry) -> Carry:
            _, seeds, settings = map(jnp.int32, self.shape)
            stream, setting = lax.div(number, settings), lax.rem(number, settings)
            cell, seed = lax.div(stream, seeds), lax.rem(stream, seeds)
            problem, hyper = (
                pick(tile.problems, seed if self.per_seed else cell),
                pick(tile.hyper, setting),
            )
            own, words = pick(every, cell, seed, setting), pick(block, seed)[:, 1:]
            new = loop.advance(
                self.job,
                problem,
                hyper,
                tile.schedule,
                own,
                words,
                steps_done,
                count,
                lockstep=False,
            )

            def put(every: Array, own: Array) -> Array:
                corner = cell, seed, setting, *[jnp.int32(0)] * own.ndim
                return lax.dynamic_update_slice(every, own[None, None, None], corner)

            return jax.tree.map(put, every, new)

        runs = jnp.int32(math.prod(self.shape))
        return call_as_one_kernel(lambda c: lax.fori_loop(jnp.int32(0), runs, turn, c), carry)
