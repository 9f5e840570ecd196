"""The memory and the cores that this process may use, a container's limits included."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import DTypeLike

CACHE_LINE = 64  # bytes
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yields the numbers in `files` for each control group that limits this process.

    Version 2 has one tree, whose controller is "". Version 1 has a tree per controller.
    """
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                paths = [_CGROUPS / controller / folder / file for file in files]
                if all(os.access(path, os.R_OK) for path in paths):
                    fields = " ".join(path.read_text() for path in paths).split()
                    if all(field.isdigit() for field in fields):  # "max" and −1 mean no limit
                        yield [int(field) for field in fields]


def memory() -> float:
    """The number of bytes that this process may use."""
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min(psutil.virtual_memory().total, _address_space(), *(limit for (limit,) in limits))


def _address_space() -> float:
    """The limit that `ulimit -v` sets."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


def cores() -> int:
    """The number of cores that this process can keep busy."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([visible or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def fits_memory(size: float, what: str, remedy: str) -> None:
    """Refuses a `size` in bytes of over half the memory, since working with it takes the rest."""
    if size > 2**24 and size > (available := memory()) / 2:
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB of memory, "
            f"and this process may use {available / 1e9:.1f} GB. {remedy}"
        )


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Zeros that start on a cache line, which both back ends can read without a copy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)
