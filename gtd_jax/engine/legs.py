"""A leg: one worker takes one tile forward for a short while."""

import dataclasses
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from gtd_jax.engine.kernels import Tile, Wide, draw_block, programs
from gtd_jax.engine.planning import Plan
from gtd_jax.running.tallies import Summary

_CALL_SECONDS = 0.25  # a compiled call cannot be interrupted


class Progress(NamedTuple):
    """How far a tile has come. It is all that a checkpoint or another machine needs.

    Attributes:
        steps: Steps taken.
        share: Of the whole schedule.
        carry: The leaves of the carry; None before the start and after the end.
        summary: The results, after the end.
        pace: Steps per compiled call, once that has been measured.
    """

    steps: int = 0
    share: float = 0.0
    carry: list[Any] | None = None
    summary: Summary | None = None
    pace: int | None = None


@dataclasses.dataclass(frozen=True)
class Leg:
    """A tile, and how to run it."""

    layout: Wide
    plan: Plan
    x64: bool
    tile: Tile
    keys: Any

    def run(self, progress: Progress, seconds: float, device: Any = None) -> Progress:
        """Go on from `progress` to the end, or for about this long."""
        with jax.enable_x64(self.x64), jax.default_device(device):  # both are per thread
            return self._run(progress, time.monotonic() + seconds)

    def _run(self, progress: Progress, deadline: float) -> Progress:
        begin, advance, finish = programs(self.layout)
        plan, tile, length = self.plan, self.tile, int(self.tile.schedule.length)
        by_episode, steps = self.layout.job.by_episode, progress.steps
        pace = progress.pace or plan.first_steps

        def words() -> Any:
            return draw_block(
                self.keys, np.uint32(steps), plan.block_steps + 1, tile.problems.noise_width
            )

        block = words()
        if progress.carry is None:
            carry = begin(tile, block)
        else:
            structure = jax.tree.structure(jax.eval_shape(begin, tile, block))
            carry = jax.tree.unflatten(structure, progress.carry)
        while True:
            count = pace if by_episode else min(pace, length - steps)
            whole = plan.whole_blocks and count == plan.block_steps
            started = time.monotonic()
            carry, _ = advance(
                tile, carry, block, np.int32(steps), None if whole else np.int32(count)
            )
            steps += count
            done = int(np.asarray(carry.stream.episodes_done).min()) if by_episode else steps
            if done >= length:
                return Progress(steps, 1.0, summary=jax.device_get(finish(tile, carry)))
            jax.block_until_ready(carry)
            now = time.monotonic()
            if not plan.whole_blocks:
                fitting = count * _CALL_SECONDS / max(now - started, 1e-6)
                pace = max(1, min(plan.block_steps, int(fitting)))
            if now > deadline:
                return Progress(
                    steps, done / length, jax.device_get(jax.tree.leaves(carry)), None, pace
                )
            block = words()
