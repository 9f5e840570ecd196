"""Hands tiles to workers until all are done."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, wait
from threading import Event, RLock
from typing import Any, NamedTuple

import jax
import numpy as np

from gtd_jax.engine.backends import choice
from gtd_jax.engine.backends.processors import Backend
from gtd_jax.engine.checkpoints import Checkpoint, Request, open_checkpoint
from gtd_jax.engine.chunks import Progress, Task, Work
from gtd_jax.engine.loop import Batch, Loop, Tile
from gtd_jax.engine.program import KEY_AXES, Program, axes_of, program_of
from gtd_jax.engine.workers import Workers, open_workers
from gtd_jax.tracing import flags
from gtd_jax.tracing.programs import KEPT

_SAVE_SECONDS = 2.0


class Finished(NamedTuple):
    """The results of a tile, with its three leading axes, and the back ends that gave them."""

    batch: int
    tile: Tile
    results: Any
    backend: str


class _Prepared(NamedTuple):
    shape: tuple[int, ...]
    program: Program
    work: Work
    inputs: list[np.ndarray]
    keys: np.ndarray


@dataclasses.dataclass
class _Running:
    number: int
    batch: int
    tile: Tile
    task: Task
    backends: set[str]  # that have taken some of its steps
    share: float = 0.0
    save_at: float = dataclasses.field(default_factory=lambda: time.monotonic() + _SAVE_SECONDS)


def execute(
    batches: Sequence[Batch],
    *,
    executor: Executor | None = None,
    backend: Backend = "auto",
    checkpoint: Request | None = None,
    progress: Callable[[float], object] = lambda runs: None,
    stop: Event | None = None,
    lanes_like: tuple[int, int, int] | None = None,
) -> Generator[Finished, None, None]:
    """Run every batch, and yield each tile as it is finished.

    Args:
        batches: What to run.
        executor: Runs the tiles. Default: a thread for each core or device.
        backend: As in `gtd.sweep`.
        checkpoint: Where to save tiles, and to go on from.
        progress: Hears of further work done, in runs.
        stop: Once another thread sets it, this soon raises a `CancelledError`.
        lanes_like: The shape of a larger grid, or of a single run. A CPU takes the lanes that it
            would for that, and so needs no new code if such a grid has run.
    """
    with contextlib.ExitStack() as opened:
        workers = opened.enter_context(open_workers(executor, backend))
        prepared = [_prepared(batch, workers, backend, lanes_like) for batch in batches]
        folder = None
        if checkpoint:
            platform = workers.processor.platform
            plans = [batch.work.plan for batch in prepared]
            folder = opened.enter_context(open_checkpoint(checkpoint, platform, plans))
            prepared = [
                batch._replace(work=batch.work._replace(plan=plan))
                for batch, plan in zip(prepared, folder.plans, strict=True)
            ]
        yield from _drive(prepared, workers, folder, progress, stop)


@functools.lru_cache(maxsize=KEPT)
def _tracing(loop: Loop) -> RLock:
    """Held while a loop is traced, so that threads which need the same program make it once."""
    return RLock()


def _prepared(
    batch: Batch, workers: Workers, backend: Backend, lanes_like: tuple[int, int, int] | None
) -> _Prepared:
    leaves, structure = jax.tree.flatten(batch.inputs)
    inputs = [np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves]
    with _tracing(batch.loop):
        program = program_of(batch.loop, structure, inputs, batch.width)
    axes = tuple(map(axes_of, inputs))
    varies = program.variation(axes, KEY_AXES if batch.shape[1] > 1 else 0)
    plan = choice.plan(
        backend, workers.processor, workers.parallel, batch, program, varies, lanes_like
    )
    plan = plan._replace(chaotic=batch.chaotic)
    sizes = batch.width, batch.length, batch.steps
    work = Work(batch.loop, structure, axes, varies.key, *sizes, plan, backend, flags.current())
    return _Prepared(batch.shape, program, work, inputs, batch.keys[None, :, None])


def _tasks(batches: Sequence[_Prepared]) -> Iterator[tuple[int, Tile, Task]]:
    for number, batch in enumerate(batches):
        axes = [*batch.work.input_axes, batch.work.key_axes]
        for tile in batch.work.plan.tiles(batch.shape):
            cuts = [slice(part.start, part.stop) for part in tile]
            by_axes = {
                marks: tuple(cut if marks >> k & 1 else slice(None) for k, cut in enumerate(cuts))
                for marks in set(axes)
            }
            *inputs, keys = (
                x[by_axes[m]] for x, m in zip([*batch.inputs, batch.keys], axes, strict=True)
            )
            yield number, tile, Task(batch.work, tuple(map(len, tile)), inputs, keys)


def _drive(
    batches: Sequence[_Prepared],
    workers: Workers,
    checkpoint: Checkpoint | None,
    report: Callable[[float], object],
    stop: Event | None,
) -> Iterator[Finished]:
    running: dict[Future[Progress], _Running] = {}
    warn = functools.cache(choice.warn_of_a_fall_back)

    def go_on(tile: _Running, progress: Progress) -> Iterator[Finished]:
        if stop and stop.is_set():
            raise CancelledError
        report(math.prod(tile.task.shape) * (progress.share - tile.share))
        tile.share = progress.share
        if progress.results is None:
            running[workers.submit(tile.task, progress)] = tile
        else:
            results = batches[tile.batch].program.results_structure.unflatten(progress.results)
            yield Finished(tile.batch, tile.tile, results, progress.backend)

    def collect() -> Iterator[Finished]:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            tile = running.pop(future)
            progress = future.result()
            warn(progress.backend)
            tile.backends |= {progress.backend}
            progress = progress._replace(backend="; ".join(sorted(tile.backends)))
            if checkpoint and ((now := time.monotonic()) > tile.save_at or progress.results):
                checkpoint.save(tile.number, progress.portable())
                # A large buffer is slow to save, so saving is held to a twentieth of the time.
                tile.save_at = now + max(_SAVE_SECONDS, 20 * (time.monotonic() - now))
            yield from go_on(tile, progress)

    try:
        for number, task in enumerate(_tasks(batches)):
            saved = checkpoint.load(number) if checkpoint else Progress()
            backends = set(saved.backend.split("; ")) - {""}
            yield from go_on(_Running(number, *task, backends), saved)
            while len(running) >= workers.backlog:
                yield from collect()
        while running:
            yield from collect()
    finally:
        for future in running:
            future.cancel()
