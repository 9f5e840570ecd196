"""The hyper-parameters and the seeds of a grid."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.axes import split_axes
from gtd_jax.checks.machine import fits_memory
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.running.options import GivenParams, Setting, read_setting
from gtd_jax.tracing.types import Array, SupportsArray

Seeds = int | Sequence[int] | SupportsArray


class Batch(NamedTuple):
    """The settings that share their integers, and so one compiled program.

    Attributes:
        numbers: Their places among all settings.
        numeric: The traced hyper-parameters, [settings, ...].
        constants: The others.
        where: Such as " at window=3"; empty if no integer is swept.
    """

    numbers: np.ndarray
    numeric: dict[str, Array]
    constants: dict[str, object]
    where: str = ""

    def one(self, index: int = 0) -> Setting:
        return Setting({name: own[index] for name, own in self.numeric.items()}, self.constants)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Every combination of hyper-parameters, in row-major order.

    Attributes:
        axes: The labels of each swept hyper-parameter.
        values: Of every numeric hyper-parameter: [labels, ...] if it is swept.
        constants: The hyper-parameters that are compiled in.
        integers: The axes whose values are compiled in, one at a time.
    """

    axes: dict[str, np.ndarray]
    values: dict[str, Array]
    constants: dict[str, object]
    integers: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def fixed(self) -> dict[str, object]:
        return {k: v for k, v in self.values.items() if k not in self.axes} | self.constants

    def batches(self) -> Iterator[Batch]:
        """One per combination of the swept integers."""
        every = np.arange(self.count)
        along = dict(zip(self.axes, np.unravel_index(every, self.shape or (1,)), strict=False))
        for chosen in itertools.product(*(range(len(self.axes[k])) for k in self.integers)):
            places, kept = dict(zip(self.integers, chosen, strict=True)), np.ones(self.count, bool)
            for name, place in places.items():
                kept &= along[name] == place
            numeric = {
                name: own[along[name][kept]] if name in along else own[None][0 * every[kept]]
                for name, own in self.values.items()
                if name not in places
            }
            integers = {name: int(self.values[name][place]) for name, place in places.items()}
            where = "".join(f" at {name}={value}" for name, value in sorted(integers.items()))
            yield Batch(every[kept], numeric, self.constants | integers, where)


def read_settings(algorithm: Algorithm, hyper: GivenParams) -> Settings:
    """Check a dict of hyper-parameters, in which sequences are axes."""
    hyper = hyper._asdict() if hasattr(hyper, "_asdict") else hyper
    if not isinstance(hyper, Mapping):
        raise ValueError(f"hyper must be a dict such as {{'alpha': [0.1, 0.5]}}, got {hyper!r}")
    axes, fixed = split_axes(hyper)
    swept: dict[str, Any] = {}
    for name, axis in axes.items():
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(axis.values)):
            swept[name] = jnp.asarray(axis.values)
        elif any(value is None for value in axis.values):
            raise ValueError(f"the axis {name} holds None; run that setting as a sweep of its own")
        else:
            inputs.numbers(name, axis.values, infinite=True)
            swept[name] = np.asarray(axis.values)
    values, constants = read_setting(algorithm, fixed | swept)
    integers = tuple(k for k in axes if algorithm.hyper[k].integer and values[k].ndim == 1)
    return Settings({name: axis.labels for name, axis in axes.items()}, values, constants, integers)


def read_seeds(seeds: Seeds) -> np.ndarray:
    """Seeds from a count or a sequence."""
    if isinstance(seeds, range):
        fits_memory(256 * len(seeds), f"seeds={seeds!r}", "Lower seeds")
    axes, _ = split_axes({"seeds": seeds})
    if not axes:
        count = inputs.count("seeds", seeds, most=2**63)
        fits_memory(64 * count, f"seeds={seeds!r}", "Lower seeds")
        return np.arange(count)
    array = inputs.numbers("seeds", axes["seeds"].values)
    bad = (array % 1 != 0) | (array < 0) | (array >= 2**32)
    inputs.refuse("seeds", array, bad, "must be whole numbers from 0 to 2**32 - 1")
    return array.astype(np.int64)
