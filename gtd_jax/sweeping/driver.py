"""Hands tiles to workers until all are done, and gathers their results."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from threading import Event
from typing import Any

import jax
import numpy as np

from gtd_jax.problems.problem import Problem
from gtd_jax.running.divergence import refuse_unsound
from gtd_jax.running.loop import Summary
from gtd_jax.sweeping.checkpoints import Checkpoint
from gtd_jax.sweeping.kernels import Tile
from gtd_jax.sweeping.legs import Leg, Progress
from gtd_jax.sweeping.planning import Block, Plan
from gtd_jax.sweeping.study import Group, Study, stack
from gtd_jax.sweeping.workers import Workers
from gtd_jax.tracing import flags

_SAVE_SECONDS = 2.0


@dataclasses.dataclass
class _Task:
    number: int
    group: Group
    block: Block
    leg: Leg
    progress: Progress = dataclasses.field(default_factory=Progress)
    save_at: float = dataclasses.field(default_factory=lambda: time.monotonic() + _SAVE_SECONDS)

    @property
    def runs(self) -> int:
        return math.prod(map(len, self.block))


def _padded(part: range, length: int) -> np.ndarray:
    """The last tile along an axis repeats its last entry, so that all tiles share one program."""
    return np.minimum(np.arange(part.start, part.start + length), part.stop - 1)


def _legs(study: Study, group: Group, plan: Plan) -> Iterator[tuple[Block, Leg]]:
    layout, keys = plan.layout(group, study.keeps), study.keys(group)
    schedule = group.schedule._replace(length=np.int32(group.schedule.length))

    @functools.lru_cache(maxsize=1)
    def problems(part: range) -> Problem:
        return stack([group.problems[i] for i in _padded(part, plan.shape[group.per_seed])])

    for block in plan.blocks(group.sizes):
        cells, seeds, settings = map(_padded, block, plan.shape)
        hyper = {name: own[settings] for name, own in group.settings.numeric.items()}
        tile = Tile(problems(block.seeds if group.per_seed else block.problems), hyper, schedule)
        if study.start:
            places = np.take(group.cells, cells), seeds, group.settings.numbers[settings]
            tile = tile._replace(origin=study.start.at(*places, study.settings.count))
        yield block, Leg(layout, plan, flags.current(), tile, keys[seeds])


def drive(
    study: Study,
    plans: list[Plan],
    workers: Workers,
    checkpoint: Checkpoint | None,
    report: Callable[[float], object],
    stop: Event | None = None,
) -> Summary:
    """Run everything. The result's arrays are [problems, settings, seeds, ...].

    `report` hears of progress, in runs. Once `stop` is set, no further leg starts.
    """
    result: Any = None
    running: dict[Future[Progress], _Task] = {}

    def go_on(task: _Task, progress: Progress) -> None:
        nonlocal result
        if stop and stop.is_set():
            raise CancelledError
        report(task.runs * (progress.share - task.progress.share))
        task.progress = progress
        if progress.summary is None:
            running[workers.submit(task.leg, progress)] = task
            return
        refuse_unsound(progress.summary.unsound)
        summary = progress.summary._replace(unsound=None)
        if result is None:
            shape = len(study.grid), study.settings.count, len(study.seeds)
            result = jax.tree.map(lambda x: np.empty(shape + x.shape[3:], x.dtype), summary)
        jax.tree.map(functools.partial(_place, task), result, summary)

    def collect() -> None:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            task, progress = running.pop(future), future.result()
            if checkpoint and ((now := time.monotonic()) > task.save_at or progress.summary):
                checkpoint.save(task.number, progress)
                # A large buffer is slow to save, so saving is held to a twentieth of the time.
                task.save_at = now + max(_SAVE_SECONDS, 20 * (time.monotonic() - now))
            go_on(task, progress)

    tiles = (
        (group, block, leg)
        for group, plan in zip(study.groups, plans, strict=True)
        for block, leg in _legs(study, group, plan)
    )
    try:
        for number, (group, block, leg) in enumerate(tiles):
            task = _Task(number, group, block, leg)
            go_on(task, checkpoint.load(number) if checkpoint else Progress())
            while len(running) >= workers.backlog:
                collect()
        while running:
            collect()
    finally:
        for future in running:
            future.cancel()
    return result


def _place(task: _Task, whole: np.ndarray, part: np.ndarray) -> None:
    problems, seeds, settings = task.block
    part = part[: len(problems), : len(seeds), : len(settings)].swapaxes(1, 2)
    cells = np.take(task.group.cells, problems)[:, None]
    whole[cells, task.group.settings.numbers[settings], seeds.start : seeds.stop] = part
