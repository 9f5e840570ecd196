"""One worker takes one tile forward for a short while."""

import contextlib
import dataclasses
import time
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from gtd_jax.engine.backends import choice
from gtd_jax.engine.backends.processors import Backend, Processor
from gtd_jax.engine.loop import Loop
from gtd_jax.engine.program import Axes, Leaves, program_of
from gtd_jax.engine.tiles import Plan, TileInputs, TileRuns
from gtd_jax.tracing import flags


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
    carry: list[np.ndarray] | TileRuns | None = None
    results: list[np.ndarray] | None = None
    steps_per_call: int | None = None
    preview: list[np.ndarray] | None = None

    @property
    def runs(self) -> TileRuns | None:
        """Those that a back end holds."""
        return None if isinstance(self.carry, list) else self.carry

    def portable(self) -> "Progress":
        """With plain arrays only, and with a preview if the runs are under way."""
        if runs := self.runs:
            return self._replace(carry=runs.carry(), preview=runs.finish())
        return self


class Work(NamedTuple):
    """What all tiles of a batch have in common. See `Batch`."""

    loop: Loop
    structure: PyTreeDef  # of the inputs
    input_axes: tuple[Axes, ...]
    key_axes: Axes
    width: int
    length: int
    steps: int | None
    plan: Plan
    backend: Backend
    caller_flags: flags.Flags


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A tile, and how to run it. `inputs` and `keys` have three leading axes."""

    work: Work
    shape: tuple[int, ...]
    inputs: Leaves
    keys: np.ndarray

    def run(self, progress: Progress, seconds: float, processor: Processor) -> Progress:
        """Go on from `progress` to the end, or for about this long."""
        # Both settings belong to a thread.
        with flags.applied(self.work.caller_flags), jax.default_device(processor.device):
            runs = progress.runs or self._runs(progress, processor)
            with contextlib.ExitStack() as over:
                over.callback(runs.close)
                progress = self._advanced(runs, progress, time.monotonic() + seconds)
                if progress.results is None:
                    over.pop_all()
                return progress

    def _runs(self, progress: Progress, processor: Processor) -> TileRuns:
        work = self.work
        program = program_of(work.loop, work.structure, self.inputs, work.width)
        varies = program.variation(work.input_axes, work.key_axes)
        tile = TileInputs(
            program, varies, work.plan, self.shape, self.inputs, self.keys, work.length, work.steps
        )
        saved = progress.carry if isinstance(progress.carry, list) else None
        return choice.runs(work.backend, processor, tile, saved)

    def _advanced(self, runs: TileRuns, progress: Progress, deadline: float) -> Progress:
        work = self.work
        steps = progress.steps
        per_call = progress.steps_per_call or runs.pace.first
        while True:
            count = min(per_call, (work.steps or np.inf) - steps)
            started = time.monotonic()
            done = runs.advance(steps, count)
            now = time.monotonic()
            steps += count
            if done >= work.length:
                return Progress(steps, 1.0, runs.backend, results=runs.finish())
            per_call = runs.pace.after(count, now - started)
            if now > deadline:
                return Progress(steps, done / work.length, runs.backend, runs, None, per_call)
