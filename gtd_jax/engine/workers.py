"""Where tasks run: on this machine's cores and devices, or on the caller's executor."""

import contextlib
import functools
import io
import os
import pkgutil
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from types import ModuleType
from typing import NamedTuple

import chex
import cloudpickle
import jax

from gtd_jax.checks.machine import cores
from gtd_jax.engine.chunks import Progress, Task, Work

_IMPORTED_BY = os.getpid()
_VERSIONS = ("gtd_jax:__version__", "jax:__version__", "jaxlib:__version__")
_REMOTE_WORKERS = 32  # an executor does not say how many it has; tiles are cut for this many


class Workers(NamedTuple):
    """Something that runs tasks.

    Attributes:
        submit: Starts a task, and returns a future of its `Progress`.
        parallel: How many tasks are expected to run at once.
        backlog: How many tasks may be under way.
        platform: The kind of device that they run on.
        device: One of those devices, if they are on this machine.
    """

    submit: Callable[[Task, Progress], Future[Progress]]
    parallel: int
    backlog: int
    platform: str
    device: chex.Device | None = None


def platform() -> str:
    """The kind of device that JAX computes on here."""
    return _devices()[0].platform


def _devices() -> list[chex.Device]:
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


@contextlib.contextmanager
def open_workers(executor: Executor | None) -> Iterator[Workers]:
    """The caller's executor, or else a thread per core or device."""
    if executor is None:
        yield from _local()
    elif isinstance(executor, Executor):
        # A function of the standard library, since a worker's gtd_jax may lack any of ours.
        _check_versions(_versions(), list(executor.map(pkgutil.resolve_name, _VERSIONS)))
        where = executor.submit(_remote_platform).result()
        submit = functools.partial(_submit_remotely, executor)
        yield Workers(submit, _REMOTE_WORKERS, 8 * _REMOTE_WORKERS, where)
    else:
        raise ValueError(
            "executor must be a concurrent.futures.Executor, such as Dask's "
            f"client.get_executor(), got {executor!r}"
        )


def _local() -> Iterator[Workers]:
    devices = _devices()
    # XLA does not spread such small loops over cores itself.
    count = max(len(devices), cores() if devices[0].platform == "cpu" else 1)
    idle: queue.SimpleQueue[chex.Device] = queue.SimpleQueue()
    for worker in range(count):
        idle.put(devices[worker % len(devices)])

    def run(task: Task, progress: Progress) -> Progress:
        device = idle.get()
        try:
            return task.run(progress, 0.5, device)
        finally:
            idle.put(device)

    pool = ThreadPoolExecutor(count, thread_name_prefix="gtd_jax")
    try:
        # A tile may fill an accelerator's memory, so no second one waits there.
        backlog = 2 * count if (where := platform()) == "cpu" else count
        yield Workers(lambda *task: pool.submit(run, *task), count, backlog, where, devices[0])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _versions() -> list[str]:
    return [pkgutil.resolve_name(name) for name in _VERSIONS]


def _check_versions(callers: Sequence[str], workers: Sequence[str]) -> None:
    for name, ours, theirs in zip(_VERSIONS, callers, workers, strict=True):
        if ours != theirs:
            raise ValueError(
                f"a worker of the executor has version {theirs} of {name.partition(':')[0]}, and "
                f"this process has {ours}. Install the same on both, or their numbers may differ"
            )


def _remote_platform() -> str:
    if os.getpid() != _IMPORTED_BY:
        raise ValueError(
            "the executor's workers were forked, and JAX would deadlock in them. Pass "
            "mp_context=multiprocessing.get_context('spawn') to it"
        )
    return platform()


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
    return Task(_load_code(code), *tile).run(progress, 4.0).portable()


@functools.lru_cache(maxsize=16)
def _load_code(code: bytes) -> Work:
    """Unpickled once, since each copy of a function would be compiled anew."""
    return cloudpickle.loads(code)
