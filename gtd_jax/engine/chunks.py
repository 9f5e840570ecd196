"""One worker takes one tile forward for a short while."""

import dataclasses
import time
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from gtd_jax.engine.backends import native_kernels
from gtd_jax.engine.loop import Loop
from gtd_jax.engine.native.backend import NativeRuns
from gtd_jax.engine.native.lanes import Lanes
from gtd_jax.engine.program import Axes, Leaves, Runs, program_of
from gtd_jax.engine.tiling import Plan
from gtd_jax.engine.xla import XlaRuns
from gtd_jax.tracing import flags

_CALL_SECONDS = 0.25  # a compiled call cannot be interrupted
_MOST_STEPS = 2**30  # in one call


class Progress(NamedTuple):
    """How far a tile has come. It is all that a checkpoint or another machine needs.

    Attributes:
        steps: Steps taken.
        share: Of the runs' length.
        backend: Which one ran, and why if it was not the native one.
        carry: The leaves of the carry, between the start and the end. They stay with their back
            end until something needs them elsewhere.
        results: Their leaves, after the end.
        steps_per_call: Once their speed has been measured.
        preview: The leaves of the results as they would be if the runs ended now.
    """

    steps: int = 0
    share: float = 0.0
    backend: str = ""
    carry: list[np.ndarray] | Runs | None = None
    results: list[np.ndarray] | None = None
    steps_per_call: int | None = None
    preview: list[np.ndarray] | None = None

    def portable(self) -> "Progress":
        """With plain arrays only, and with a preview if the runs are under way."""
        if (held := self.carry) is None or isinstance(held, list):
            return self
        return self._replace(carry=held.carry(), preview=held.finish())


class Work(NamedTuple):
    """What all tiles of a batch have in common. See `Batch`."""

    loop: Loop
    structure: Any  # of the inputs
    input_axes: tuple[Axes, ...]
    key_axes: Axes
    width: int
    length: int
    steps: int | None
    plan: Plan
    caller_flags: flags.Flags


@dataclasses.dataclass(frozen=True)
class Task:
    """A tile, and how to run it. `inputs` and `keys` have three leading axes."""

    work: Work
    shape: tuple[int, ...]
    inputs: Leaves
    keys: np.ndarray

    def run(
        self, progress: Progress, seconds: float, device: chex.Device | None = None
    ) -> Progress:
        """Go on from `progress` to the end, or for about this long."""
        with flags.applied(self.work.caller_flags), jax.default_device(device):  # both per thread
            held = progress.carry
            runs = self._runs(held) if held is None or isinstance(held, list) else held
            return self._run(runs, progress, time.monotonic() + seconds)

    def _runs(self, carry: Leaves | None) -> Runs:
        work, plan = self.work, self.work.plan
        program = program_of(work.loop, work.structure, self.inputs, work.width)
        varies = program.variation(work.input_axes, work.key_axes)
        kernels = plan.reason_for_xla or native_kernels(
            program, varies, Lanes(*plan.lanes), self.inputs, self.keys, work.length
        )
        tile = varies, self.inputs, self.keys, carry, self.shape
        if isinstance(kernels, str):
            return XlaRuns(program, *tile, tuple(plan.shape), plan.fixed_loops, plan.alone, kernels)
        return NativeRuns(kernels, *tile)

    def _run(self, runs: Runs, progress: Progress, deadline: float) -> Progress:
        work, plan, steps = self.work, self.work.plan, progress.steps
        per_call = progress.steps_per_call or plan.steps_per_call
        if not (progress.steps_per_call or plan.fixed_loops or isinstance(runs, NativeRuns)):
            per_call = min(1 + per_call // 8, 4096)  # XLA is slower, most of all for small tiles
        while True:
            count, started = min(per_call, (work.steps or np.inf) - steps), time.monotonic()
            done = runs.advance(steps, count, work.length)
            steps, now = steps + count, time.monotonic()
            if done >= work.length:
                return Progress(steps, 1.0, runs.backend, results=runs.finish())
            if not plan.fixed_loops:
                fitting = count * _CALL_SECONDS / max(now - started, 1e-6)
                per_call = max(1, min(int(fitting), 16 * count, _MOST_STEPS))
            if now > deadline:
                return Progress(steps, done / work.length, runs.backend, runs, None, per_call)
