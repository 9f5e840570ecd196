"""The compiled programs that begin, advance and finish a tile of runs.

A tile is P problems × S seeds × H settings. `Wide` maps one run over all of it at once. `Lanes`
goes through it a few dozen runs at a time, with those in a CPU's vector lanes and their whole time
loop in one kernel, so that their weights stay in the fastest cache.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.problems.sampling import noise, pick
from gtd_jax.running import loop
from gtd_jax.running.loop import Carry, Job, Schedule
from gtd_jax.running.tallies import Summary
from gtd_jax.sweeping.cpu.fusing import call_as_one_kernel
from gtd_jax.sweeping.cpu.lanes import map_lanes
from gtd_jax.sweeping.cpu.unrolled import with_unrolled_errors

_WIDE_VECTORS = {
    "xla_cpu_prefer_vector_width": 512,  # ignored where the CPU has none
    "xla_backend_optimization_level": 2,  # level 3 unrolls short loops before it vectorises them
}


class Tile(NamedTuple):
    """The arrays that a tile's runs start from."""

    problems: Any  # leaves [P, ...], or [S, ...] for a family
    hyper: dict[str, Any]  # [H, ...]
    schedule: Schedule


@functools.partial(jax.jit, static_argnums=(2, 3))
def draw_block(keys: Any, first: Any, steps: int, width: int) -> jax.Array:
    """Random words, [S, width, steps]. One program serves every algorithm and problem."""
    return jax.vmap(lambda key: noise(key, first, steps, width))(keys)


def _prefix(stream: Any, rest: Any) -> Carry:
    """A prefix tree of the carry."""
    return Carry(stream, rest, rest)


@dataclasses.dataclass(frozen=True)
class Wide:
    """One vmapped batch. The carry's leaves are [P, S, H, ...], less H where it is shared."""

    job: Job
    shape: tuple[int, int, int]
    per_seed: bool
    weights: bool

    def _over_tile(self, run: Callable[..., Carry], carry_axes: Any) -> Callable[..., Carry]:
        """Map `run(problem, hyper, block, carry)` over settings, seeds and problems."""
        problems, _, settings = self.shape
        by_seed, by_problem = (0, None) if self.per_seed else (None, 0)
        run = jax.vmap(run, (None, 0, None, carry_axes), self._by_setting, axis_size=settings)
        run = jax.vmap(run, (by_seed, None, 0, 0))
        return jax.vmap(run, (by_problem, None, None, 0), axis_size=problems)

    @property
    def _by_setting(self) -> Any:
        return _prefix(stream=0 if self.job.closed_loop else None, rest=0)

    def begin(self, tile: Tile, block: Any) -> Carry:
        def one(problem: Any, hyper: Any, block: Any, _: None) -> Carry:
            return loop.begin(self.job, problem, hyper, tile.schedule, block[:, 0])

        return self._over_tile(one, None)(tile.problems, tile.hyper, block, None)

    def advance(self, tile: Tile, carry: Carry, block: Any, steps_done: Any, count: Any) -> Any:
        """Take `count` steps, on the words after the first column of `block`; None takes them all.

        Returns the carry, and a second result that is only there for the compiler.
        """

        def one(problem: Any, hyper: Any, block: Any, carry: Carry) -> Carry:
            arguments = problem, hyper, tile.schedule, carry, block[:, 1:], steps_done
            return loop.advance(
                self.job, *arguments, block.shape[1] - 1 if count is None else count
            )

        return self._over_tile(one, self._by_setting)(tile.problems, tile.hyper, block, carry), None

    def finish(self, tile: Tile, carry: Carry) -> Summary:
        """Leaves are [P, S, H, ...]."""
        one = jax.vmap(functools.partial(self._summary, tile), (self._by_setting,))
        return jax.vmap(jax.vmap(one))(carry)

    def _summary(self, tile: Tile, carry: Carry) -> Summary:
        summary = loop.finish(self.job, tile.schedule, carry)
        return summary._replace(state=summary.state.theta if self.weights else None)


@dataclasses.dataclass(frozen=True)
class Lanes(Wide):
    """Batches of `lanes` runs in turn. The carry's leaves are [batches, ..., lanes].

    The lanes hold settings, which share their experience, or else seeds.
    """

    lanes: int
    of_seeds: bool

    @property
    def _batches(self) -> tuple[int, int, int]:
        problems, seeds, settings = self.shape
        if self.of_seeds:
            return problems, seeds // self.lanes, settings
        return problems, seeds, settings // self.lanes

    @property
    def _has_lanes(self) -> Any:
        return _prefix(stream=self.of_seeds or self.lanes == 1, rest=True)

    @property
    def _lane_axes(self) -> Any:
        return jax.tree.map(lambda flag: -1 if flag else None, self._has_lanes)

    def _arguments(self, tile: Tile, block: Any) -> Callable[[Any], tuple[Any, Any, Any]]:
        """A function from a batch's number to its problem, hyper-parameters and random words."""

        def in_lanes(array: Any) -> Any:
            return jnp.moveaxis(array.reshape(-1, self.lanes, *array.shape[1:]), 1, -1)

        hyper = tile.hyper if self.of_seeds else jax.tree.map(in_lanes, tile.hyper)
        block = in_lanes(block) if self.of_seeds else block

        def of_batch(number: Any) -> tuple[Any, Any, Any]:
            _, seeds, settings = (jnp.int32(size) for size in self._batches)
            stream, setting = lax.div(number, settings), lax.rem(number, settings)
            seed = lax.rem(stream, seeds)
            problem = pick(tile.problems, seed if self.per_seed else lax.div(stream, seeds))
            return problem, pick(hyper, setting), pick(block, seed)

        return of_batch

    def begin(self, tile: Tile, block: Any) -> Carry:
        carry, split = super().begin(tile, block), 1 if self.of_seeds else 2
        if not self.job.closed_loop:
            stream = jax.tree.map(
                lambda x: jnp.repeat(x[:, :, None], self.shape[2], 2), carry.stream
            )
            carry = carry._replace(stream=stream)

        def in_batches(has_lanes: bool, array: Any) -> Any:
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

    def advance(self, tile: Tile, carry: Carry, block: Any, steps_done: Any, count: Any) -> Any:
        def one(problem: Any, hyper: Any, block: Any, carry: Carry) -> Carry:
            arguments = with_unrolled_errors(problem), hyper, tile.schedule, carry, block[:, 1:]
            return loop.advance(self.job, *arguments, steps_done, count, lockstep=False)

        arguments = self._arguments(tile, block)
        batched = False, not self.of_seeds, self.of_seeds, self._has_lanes

        def batch(number: Any, carry: Carry) -> Carry:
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

        def arranged(array: Any) -> Any:
            array = array.reshape(*self._batches, *array.shape[1:])
            array = jnp.swapaxes(array, 2, 3) if self.of_seeds else array
            return array.reshape(*self.shape, *array.shape[4:])

        return jax.tree.map(arranged, jax.vmap(batch)(carry))


class Programs(NamedTuple):
    begin: Callable[..., Carry]
    advance: Callable[..., tuple[Carry, Any]]
    finish: Callable[..., Summary]


@functools.lru_cache(maxsize=128)
def programs(layout: Wide) -> Programs:
    """A layout's three functions, jitted."""
    options = _WIDE_VECTORS if isinstance(layout, Lanes) else None
    advance = jax.jit(layout.advance, donate_argnums=1, compiler_options=options)
    return Programs(jax.jit(layout.begin), advance, jax.jit(layout.finish))
