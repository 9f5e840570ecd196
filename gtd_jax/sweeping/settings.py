"""The hyper-parameters and the seeds of a grid."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.axes import split_axes
from gtd_jax.checks.machine import fits_memory
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.results.record import SETTING
from gtd_jax.running.options import GivenParams, Setting, read_setting
from gtd_jax.tracing.types import Array, SupportsArray

Seeds = int | Sequence[int] | SupportsArray
Grid: TypeAlias = GivenParams | Sequence[GivenParams]  # axes by name, or a list of settings


class SettingsGroup(NamedTuple):
    """The settings that share their static params, and so one compiled program.

    Attributes:
        numbers: Their indices among all settings.
        traced_params: The traced hyper-parameters, [settings, ...].
        static_params: The hyper-parameters that are compiled in.
        where: Text that tells the group from the others, such as " at window=3". It is empty if no
            static param varies.
    """

    numbers: np.ndarray
    traced_params: dict[str, Array]
    static_params: dict[str, object]
    where: str = ""

    def one(self, index: int = 0) -> Setting:
        """Returns one of the group's settings."""
        return Setting(
            {name: column[index] for name, column in self.traced_params.items()}, self.static_params
        )


@dataclasses.dataclass(frozen=True)
class Settings:
    """Every combination of hyper-parameters, in row-major order.

    Attributes:
        axes: The labels of each swept hyper-parameter.
        values: Each numeric hyper-parameter. A swept one has shape [labels, ...].
        static_params: The hyper-parameters that are compiled in.
        integers: The axes whose values are compiled in, one at a time.
    """

    axes: dict[str, np.ndarray]
    values: dict[str, Array]
    static_params: dict[str, object]
    integers: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def fixed(self) -> dict[str, object]:
        return {k: v for k, v in self.values.items() if k not in self.axes} | self.static_params

    @property
    def coordinates(self) -> dict[str, object]:
        return dict(self.axes)

    def along(self, axis: str) -> Iterable[object]:
        """What the labels of an axis stand for."""
        return self.values[axis]

    def groups(self) -> Iterator[SettingsGroup]:
        """Yields a group of settings for each combination of the swept integers."""
        numbers = np.arange(self.count)
        along = dict(zip(self.axes, np.unravel_index(numbers, self.shape or (1,)), strict=False))
        for combination in itertools.product(*(range(len(self.axes[k])) for k in self.integers)):
            indices = dict(zip(self.integers, combination, strict=True))
            selected = np.ones(self.count, bool)
            for name, index in indices.items():
                selected &= along[name] == index
            traced_params = {
                name: values[along[name][selected]]
                if name in along
                else values[None][0 * numbers[selected]]
                for name, values in self.values.items()
                if name not in indices
            }
            integers = {name: int(self.values[name][index]) for name, index in indices.items()}
            yield SettingsGroup(
                numbers[selected], traced_params, self.static_params | integers, _where(integers)
            )


def _where(static_params: Mapping[str, object]) -> str:
    shown = {
        name: getattr(param, "__name__", param) for name, param in sorted(static_params.items())
    }
    return "".join(f" at {name}={value}" for name, value in shown.items())


@dataclasses.dataclass(frozen=True)
class Listed(Settings):
    """A list of settings, which make one axis.

    `entries` have the hyper-parameters that any of them names, and `values` and `static_params`
    have the others.
    """

    entries: Sequence[Setting]

    def along(self, axis: str) -> list[dict[str, object]]:
        return [{**setting.traced_params, **setting.static_params} for setting in self.entries]

    @property
    def coordinates(self) -> dict[str, object]:
        rows = self.along(SETTING)
        coordinates = super().coordinates
        for name in rows[0]:
            column = [row[name] for row in rows]
            if not all(
                np.ndim(value) == 0 and np.asarray(value).dtype.kind in "biuf" for value in column
            ):
                column = [str(getattr(value, "__name__", value)) for value in column]
            coordinates[name] = SETTING, np.array(column)
        return coordinates

    def groups(self) -> Iterator[SettingsGroup]:
        by_program: dict[Hashable, list[int]] = {}
        for number, setting in enumerate(self.entries):
            kinds = tuple((k, np.shape(v), v.dtype) for k, v in setting.traced_params.items())
            by_program.setdefault((kinds, *setting.static_params.items()), []).append(number)
        for numbers in by_program.values():
            rows = [self.values | self.entries[number].traced_params for number in numbers]
            traced_params = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
            first = self.entries[numbers[0]]
            where = _where(first.static_params)
            yield SettingsGroup(
                np.array(numbers), traced_params, self.static_params | first.static_params, where
            )


def as_dict(hyper: object) -> Mapping[str, object]:
    """Returns hyper-parameters by name, from a dict or from params."""
    hyper = hyper._asdict() if hasattr(hyper, "_asdict") else hyper
    if not isinstance(hyper, Mapping):
        raise ValueError(
            f"hyper must be a dict such as {{'alpha': [0.1, 0.5]}}, or a list of dicts with a "
            f"setting each, got {hyper!r}"
        )
    return hyper


def is_list(hyper: object) -> TypeGuard[Sequence[object]]:
    return isinstance(hyper, list | tuple) and not hasattr(hyper, "_asdict")


def read_list(algorithm: Algorithm, labelled: Mapping[int, object]) -> Listed:
    """Checks a list of settings, which come under their labels on the axis `setting`."""
    if not labelled:
        raise ValueError("the list of settings is empty")
    raw_settings = []
    for label, entry in labelled.items():
        axes, single = split_axes(as_dict(entry))
        if axes:
            raise ValueError(
                f"setting {label} has several values of {next(iter(axes))}; list each on its own, "
                "or pass one array as gtd.fixed(array)"
            )
        raw_settings.append(single)
    named = {name for values in raw_settings for name in values}
    if SETTING in named:
        raise ValueError("a hyper-parameter named 'setting' cannot be in a list of settings")
    settings = [read_setting(algorithm, values) for values in raw_settings]

    def part(setting: Setting, listed: bool) -> Setting:
        return Setting._make(
            {k: v for k, v in params.items() if (k in named) == listed} for params in setting
        )

    axis = {SETTING: np.array(list(labelled))}
    return Listed(
        axis, *part(settings[0], False), (), [part(setting, True) for setting in settings]
    )


def read_settings(algorithm: Algorithm, hyper: Grid) -> Settings:
    """Checks a dict of hyper-parameters, in which sequences are axes, or a list of settings."""
    if is_list(hyper):
        return read_list(algorithm, dict(enumerate(hyper)))
    axes, fixed = split_axes(as_dict(hyper))
    swept: dict[str, Any] = {}
    for name, axis in axes.items():
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(axis.values)):
            swept[name] = jnp.asarray(axis.values)
        elif any(value is None for value in axis.values):
            raise ValueError(f"the axis {name} holds None; run that setting as a sweep of its own")
        else:
            inputs.numbers(name, axis.values, infinite=True)
            swept[name] = np.asarray(axis.values)
    values, static_params = read_setting(algorithm, fixed | swept)
    integers = tuple(k for k in axes if algorithm.hyper[k].integer and values[k].ndim == 1)
    return Settings(
        {name: axis.labels for name, axis in axes.items()}, values, static_params, integers
    )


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
