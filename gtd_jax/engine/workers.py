"""Where tasks run: on this machine's cores and devices, or on the caller's executor."""

import collections
import contextlib
import functools
import io
import itertools
import os
import pkgutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from types import ModuleType
from typing import NamedTuple

import cloudpickle

from gtd_jax.checks.machine import cores
from gtd_jax.engine.backends import processors
from gtd_jax.engine.backends.processors import Backend, Processor
from gtd_jax.engine.chunks import Progress, Task, Work
from gtd_jax.engine.tiles import TileRuns

_IMPORTED_BY = os.getpid()
_VERSIONS = ("gtd_jax:__version__", "jax:__version__", "jaxlib:__version__")
_REMOTE_WORKERS = 32  # an executor does not say how many it has; tiles are cut for this many
_SHARING_A_GPU = 8  # so many of them may have their tiles in one GPU's memory


class Workers(NamedTuple):
    """Something that runs tasks.

    Attributes:
        submit: Starts a task, and returns a future of its `Progress`.
        parallel: How many tasks are expected to run at once.
        backlog: How many tasks may be under way.
        processor: The one for which tiles are planned.
    """

    submit: Callable[[Task, Progress], Future[Progress]]
    parallel: int
    backlog: int
    processor: Processor


@contextlib.contextmanager
def open_workers(executor: Executor | None, backend: Backend) -> Iterator[Workers]:
    """The caller's executor, or else a thread per core or device."""
    reason = processors.reason_against_native(backend)  # this process decides that for all
    if executor is None:
        yield from _local(processors.available(backend, reason))
    elif isinstance(executor, Executor):
        # A function of the standard library, since a worker's gtd_jax may lack any of ours.
        _check_versions(_versions(), list(executor.map(pkgutil.resolve_name, _VERSIONS)))
        processor = executor.submit(_remote_processor, backend, reason).result()
        submit = functools.partial(_submit_remotely, executor)
        yield Workers(submit, _REMOTE_WORKERS, 8 * _REMOTE_WORKERS, processor)
    else:
        raise ValueError(
            "executor must be a concurrent.futures.Executor, such as Dask's "
            f"client.get_executor(), got {executor!r}"
        )


def _local(available: list[Processor]) -> Iterator[Workers]:
    """A tile keeps its processor, which holds its memory, until it is finished."""
    on_cpu = available[0].platform == "cpu"
    # XLA does not spread such small loops over cores itself.
    count = max(len(available), cores() if on_cpu else 1)
    # A tile may fill an accelerator's memory, so no second one waits there.
    backlog = 2 * count if on_cpu else count
    idle = collections.deque(itertools.islice(itertools.cycle(available), backlog))
    homes: dict[Task, Processor] = {}
    unfinished: dict[Task, TileRuns] = {}
    abandoned = threading.Event()

    def close_unfinished() -> None:
        for runs in list(unfinished.values()):
            runs.close()

    def run(task: Task, progress: Progress) -> Progress:
        if task not in homes:
            homes[task] = idle.popleft()
        progress = task.run(progress, 0.5, homes[task])
        if progress.runs:
            unfinished[task] = progress.runs
        else:
            unfinished.pop(task, None)
            idle.append(homes.pop(task))
        if abandoned.is_set():
            close_unfinished()
        return progress

    pool = ThreadPoolExecutor(count, thread_name_prefix="gtd_jax")
    tightest = min(available, key=lambda processor: processor.free_bytes)
    try:
        yield Workers(lambda *task: pool.submit(run, *task), count, backlog, tightest)
    finally:  # a notebook keeps the traceback of Ctrl-C, and with it all of these objects
        pool.shutdown(wait=False, cancel_futures=True)
        abandoned.set()
        close_unfinished()


def _versions() -> list[str]:
    return [pkgutil.resolve_name(name) for name in _VERSIONS]


def _check_versions(callers: Sequence[str], workers: Sequence[str]) -> None:
    for name, ours, theirs in zip(_VERSIONS, callers, workers, strict=True):
        if ours != theirs:
            raise ValueError(
                f"a worker of the executor has version {theirs} of {name.partition(':')[0]}, and "
                f"this process has {ours}. Install the same on both, or their numbers may differ"
            )


def _remote_processor(backend: Backend, reason: str) -> Processor:
    if os.getpid() != _IMPORTED_BY:
        raise ValueError(
            "the executor's workers were forked, and JAX would deadlock in them. Pass "
            "mp_context=multiprocessing.get_context('spawn') to it"
        )
    processor = processors.available(backend, reason)[0]
    share = processor.free_bytes / _SHARING_A_GPU
    return processor._replace(device=None, gpu=None, free_bytes=share)


class _Pickler(cloudpickle.Pickler):
    """Restores a wrapper without asking it for `__setstate__`, which it would forward forever."""

    def reducer_override(self, obj: object) -> object:
        kind = type(obj)
        plain = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
        forwards = hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__")
        if (
            plain
            and forwards
            and not isinstance(obj, type | ModuleType)
            and hasattr(obj, "__dict__")
        ):
            return object.__new__, (kind,), vars(obj), None, None, _set_state
        return super().reducer_override(obj)


def _set_state(obj: object, state: dict[str, object]) -> None:
    vars(obj).update(state)


def _submit_remotely(executor: Executor, task: Task, progress: Progress) -> Future[Progress]:
    _Pickler(code := io.BytesIO()).dump(task.work)
    data = cloudpickle.dumps((task.shape, task.inputs, task.keys, progress))
    return executor.submit(_run_remotely, _versions(), code.getvalue(), data)


def _run_remotely(versions: Sequence[str], code: bytes, data: bytes) -> Progress:
    _check_versions(versions, _versions())  # each worker of a cluster may have its own
    *tile, progress = cloudpickle.loads(data)
    work = _load_code(code)
    processor = processors.available(work.backend, work.plan.reason_for_xla)[0]
    return Task(work, *tile).run(progress, 4.0, processor).portable()


@functools.lru_cache(maxsize=16)
def _load_code(code: bytes) -> Work:
    """Unpickled once, since each copy of a function would be compiled anew."""
    return cloudpickle.loads(code)
