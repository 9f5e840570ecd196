"""Where legs run: on this machine's cores and devices, or on the caller's executor."""

import contextlib
import dataclasses
import functools
import os
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import cloudpickle
import jax

from gtd_jax.sweeping.legs import Leg, Progress

_IMPORTED_BY = os.getpid()
_REMOTE_WORKERS = 32  # an executor does not say how many it has; tiles are cut for this many


class Workers(NamedTuple):
    """Something that runs legs.

    Attributes:
        submit: Starts a leg, and returns a future of its `Progress`.
        parallel: How many legs are expected to run at once.
        backlog: How many legs may be under way.
        platform: The kind of device that they run on.
    """

    submit: Callable[[Leg, Progress], Future[Progress]]
    parallel: int
    backlog: int
    platform: str


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def platform() -> str:
    """The kind of device that JAX computes on here."""
    return _devices()[0].platform


def _devices() -> list[Any]:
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
    idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for worker in range(count):
        idle.put(devices[worker % len(devices)])

    def run(leg: Leg, progress: Progress) -> Progress:
        device = idle.get()
        try:
            return leg.run(progress, 0.5, device)
        finally:
            idle.put(device)

    pool = ThreadPoolExecutor(count, thread_name_prefix="gtd_jax")
    try:
        yield Workers(lambda *arguments: pool.submit(run, *arguments), count, 2 * count, platform())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _remote_platform() -> str:
    if os.getpid() != _IMPORTED_BY:
        raise ValueError(
            "the executor's workers were forked, and JAX would deadlock in them. Pass "
            "mp_context=multiprocessing.get_context('spawn') to it"
        )
    return platform()


def _submit_remotely(executor: Executor, leg: Leg, progress: Progress) -> Future[Progress]:
    arrays, structure = jax.tree.flatten((leg.tile, leg.keys))
    code = cloudpickle.dumps((dataclasses.replace(leg, tile=None, keys=None), structure))  # type: ignore[arg-type]
    return executor.submit(_run_remotely, code, cloudpickle.dumps((arrays, progress)))


def _run_remotely(code: bytes, data: bytes) -> Progress:
    (leg, structure), (arrays, progress) = _load_code(code), cloudpickle.loads(data)
    tile, keys = structure.unflatten(arrays)
    return dataclasses.replace(leg, tile=tile, keys=keys).run(progress, 4.0)


@functools.lru_cache(maxsize=16)
def _load_code(code: bytes) -> Any:
    """Unpickled once, since each copy of a function would be compiled anew."""
    return cloudpickle.loads(code)
