"""A leg: one worker takes one tile forward for a short while."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import chex
import jax
import numpy as np

from gtd_jax.running.loop import Summary
from gtd_jax.sweeping.kernels import Tile, Wide, draw_block, programs
from gtd_jax.sweeping.planning import Plan
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import signature
from gtd_jax.tracing.types import Array, Tree, Words

_CALL_SECONDS = 0.25  # a compiled call cannot be interrupted
_COMPILED: dict[int, object] = {}  # the first leg with new shapes puts its mark here
# A batch of LAPACK calls waits for XLA's pool from one of its threads. Enough at once deadlock.
ALONE = threading.Lock()


class Progress(NamedTuple):
    """How far a tile has come. It is all that a checkpoint or another machine needs.

    Attributes:
        steps: Steps taken.
        share: Of the whole schedule.
        carry: The leaves of the carry; None before the start and after the end. They stay on
            their device until something needs them elsewhere.
        summary: The results, after the end.
        pace: Steps per compiled call, once that has been measured.
    """

    steps: int = 0
    share: float = 0.0
    carry: list[Array | np.ndarray] | None = None
    summary: Summary | None = None
    pace: int | None = None


@dataclasses.dataclass(frozen=True)
class Leg:
    """A tile, and how to run it."""

    layout: Wide
    plan: Plan
    caller_flags: flags.Flags
    tile: Tile
    keys: Words

    def run(
        self, progress: Progress, seconds: float, device: chex.Device | None = None
    ) -> Progress:
        """Go on from `progress` to the end, or for about this long."""
        with self._settings(device), ALONE if self.plan.alone else contextlib.nullcontext():
            key = (
                self.layout,
                self.plan.block_steps,
                self.caller_flags,
                device,
                signature(self.tile),
            )
            first = _COMPILED.setdefault(hash(key), mine := object()) is mine
            if first and not (self.plan.whole_blocks or self.plan.alone):
                self._compile(device)
            return self._run(progress, time.monotonic() + seconds)

    @contextlib.contextmanager
    def _settings(self, device: chex.Device | None) -> Iterator[None]:
        with flags.applied(self.caller_flags), jax.default_device(device):  # both are per thread
            yield

    def _words(self, steps: int) -> Words:
        width = self.tile.problems.noise_width
        return draw_block(self.keys, np.uint32(steps), self.plan.block_steps + 1, width)

    def _count(self, steps: int) -> np.int32 | None:
        whole = self.plan.whole_blocks and steps == self.plan.block_steps
        return None if whole else np.int32(steps)

    def _compile(self, device: chex.Device | None) -> None:
        """Compile the programs side by side, by calling them on zeros from two threads."""
        begin, advance, finish = programs(self.layout)
        block = jax.eval_shape(lambda: self._words(0))
        carry = jax.eval_shape(begin, self.tile, block)

        def zeros(shapes: Tree) -> Tree:
            return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

        def smaller_ones() -> None:
            with self._settings(device):
                begin(self.tile, self._words(0))
                finish(self.tile, zeros(carry))

        with ThreadPoolExecutor(1) as helper:
            helper.submit(smaller_ones)
            advance(self.tile, zeros(carry), zeros(block), np.int32(0), np.int32(0))

    def _run(self, progress: Progress, deadline: float) -> Progress:
        begin, advance, finish = programs(self.layout)
        plan, tile, length = self.plan, self.tile, int(self.tile.schedule.length)
        by_episode, steps = self.layout.job.by_episode, progress.steps
        pace, block = progress.pace or plan.first_steps, self._words(steps)
        if progress.carry is None:
            carry = begin(tile, block)
        else:
            shapes, structure = jax.tree.flatten(jax.eval_shape(begin, tile, block))
            pairs = zip(progress.carry, shapes, strict=True)
            carry = jax.tree.unflatten(structure, [_as_stored(leaf, own) for leaf, own in pairs])
        while True:
            count = pace if by_episode else min(pace, length - steps)
            started = time.monotonic()
            carry, _ = advance(tile, carry, block, np.int32(steps), self._count(count))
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
                return Progress(steps, done / length, jax.tree.leaves(carry), None, pace)
            block = self._words(steps)


def _as_stored(leaf: Array | np.ndarray, like: jax.ShapeDtypeStruct) -> Array | np.ndarray:
    """NumPy's files forget bfloat16."""
    return leaf if leaf.dtype == like.dtype else leaf.view(like.dtype)
