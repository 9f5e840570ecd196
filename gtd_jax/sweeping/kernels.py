"""The compiled programs that begin, advance and finish a tile of runs.

A tile is P problems × S seeds × H settings. `Wide` maps one run over all of it at once.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax

from gtd_jax.problems.problem import Problem
from gtd_jax.problems.sampling import Index, noise
from gtd_jax.running import loop
from gtd_jax.running.job import Job, Numeric, Schedule
from gtd_jax.running.loop import Carry, Summary
from gtd_jax.running.origin import Origin, named_arrays
from gtd_jax.sweeping.continuing import AGE
from gtd_jax.sweeping.study import Keeps
from gtd_jax.tracing.flags import BRIEF
from gtd_jax.tracing.programs import KEPT
from gtd_jax.tracing.types import Tree, Words


class Tile(NamedTuple):
    """The arrays that a tile's runs start from."""

    problems: Problem  # leaves [P, ...], or [S, ...] for a family
    hyper: Numeric  # [H, ...]
    schedule: Schedule
    origin: Origin | None = None  # [P, S, H, ...]


@functools.partial(jax.jit, static_argnums=(2, 3))
def draw_block(keys: Words, first: Index, steps: int, width: int) -> Words:
    """Random words, [S, width, steps]. One program serves every algorithm and problem."""
    return jax.vmap(lambda key: noise(key, first, steps, width))(keys)


def prefix(stream: object, rest: object) -> Carry:
    """A prefix tree of the carry."""
    return Carry._make([stream, rest, rest, rest, rest])


@dataclasses.dataclass(frozen=True)
class Wide:
    """One vmapped batch. The carry's leaves are [P, S, H, ...], less H where it is shared."""

    compiler_options: ClassVar[dict[str, int | str] | None] = None

    job: Job
    shape: tuple[int, int, int]
    per_seed: bool
    keeps: Keeps

    def _over_tile(
        self, run: Callable[..., Carry], carry_axes: Carry | int
    ) -> Callable[..., Carry]:
        """Map `run(problem, hyper, block, carry)` over settings, seeds and problems."""
        problems, _, settings = self.shape
        by_seed, by_problem = (0, None) if self.per_seed else (None, 0)
        run = jax.vmap(run, (None, 0, None, carry_axes), self._by_setting, axis_size=settings)
        run = jax.vmap(run, (by_seed, None, 0, 0))
        return jax.vmap(run, (by_problem, None, None, 0), axis_size=problems)

    @property
    def _by_setting(self) -> Carry:
        return prefix(stream=0 if self.job.closed_loop or self.job.ages else None, rest=0)

    def begin(self, tile: Tile, block: Words) -> Carry:
        def one(problem: Problem, hyper: Numeric, block: Words, origin: Origin | None) -> Carry:
            return loop.begin(self.job, problem, hyper, tile.schedule, block[:, 0], origin)

        return self._over_tile(one, 0)(tile.problems, tile.hyper, block, tile.origin)

    def advance(
        self, tile: Tile, carry: Carry, block: Words, steps_done: Index, count: Index | None
    ) -> tuple[Carry, Tree]:
        """Take `count` steps, on the words after the first column of `block`; None takes them all.

        Returns the carry, and a second result that is only there for the compiler.
        """

        def one(problem: Problem, hyper: Numeric, block: Words, carry: Carry) -> Carry:
            arguments = problem, hyper, tile.schedule, carry, block[:, 1:], steps_done
            return loop.advance(
                self.job, *arguments, block.shape[1] - 1 if count is None else count
            )

        return self._over_tile(one, self._by_setting)(tile.problems, tile.hyper, block, carry), None

    def finish(self, tile: Tile, carry: Carry) -> Summary:
        """Leaves are [P, S, H, ...], and the state is what is kept of it, by name."""
        one = jax.vmap(functools.partial(self._summary, tile), (self._by_setting,))
        return jax.vmap(jax.vmap(one))(carry)

    def _summary(self, tile: Tile, carry: Carry) -> Summary:
        summary = loop.finish(self.job, tile.schedule, carry)
        kept = {"theta": self.job.weights(summary.state)} if self.keeps.weights else {}
        if self.keeps.state and carry.age is not None:
            kept |= named_arrays(summary.state) | {AGE: carry.age}
        return summary._replace(state=kept)


class Programs(NamedTuple):
    begin: Callable[..., Carry]
    advance: Callable[..., tuple[Carry, Tree]]
    finish: Callable[..., Summary]


@functools.lru_cache(maxsize=KEPT)
def programs(layout: Wide) -> Programs:
    """A layout's three functions, jitted."""
    advance = jax.jit(layout.advance, donate_argnums=1, compiler_options=layout.compiler_options)
    begin, finish = (jax.jit(own, compiler_options=BRIEF) for own in (layout.begin, layout.finish))
    return Programs(begin, advance, finish)
