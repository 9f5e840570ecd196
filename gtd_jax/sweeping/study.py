"""All that was asked of a sweep, checked once and sorted into groups that share a program."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.grid import Family, ProblemGrid
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.sampling import seed_keys
from gtd_jax.results import tasks
from gtd_jax.results.record import ArrayType
from gtd_jax.results.tasks import Types
from gtd_jax.running import compatibility
from gtd_jax.running.kept import check_columns, is_result
from gtd_jax.running.options import Options
from gtd_jax.running.probing import Probe
from gtd_jax.running.spec import RunSpec, Schedule
from gtd_jax.running.specifying import make_spec
from gtd_jax.running.start import StartState, check_countable, named_arrays
from gtd_jax.sweeping.continuing import SweepStart, read_start
from gtd_jax.sweeping.settings import Settings, SettingsGroup
from gtd_jax.tracing.dtypes import bytes_of, signature
from gtd_jax.tracing.types import Array


class KeptOutputs(NamedTuple):
    """Whether a result keeps each run's last θ as one array, and whether its whole state."""

    weights: bool = False
    state: bool = False


@dataclasses.dataclass(frozen=True)
class Group:
    """Problems of one shape, with settings that share their static params.

    Attributes:
        spec: What runs on them.
        probe: The shapes that the algorithm sees.
        schedule: How long a run is, and when it measures.
        settings: The settings that run.
        cells: The problems' indices in the flattened grid.
        problems: One per cell. A family is a group of its own, and has one per seed.
        per_seed: Whether the group is a family.
        sizes: The numbers of problems, seeds and settings.
    """

    spec: RunSpec
    probe: Probe
    schedule: Schedule
    settings: SettingsGroup
    cells: list[int]
    problems: Sequence[Problem]
    per_seed: bool
    sizes: tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class Study:
    """An algorithm on every problem, setting and seed. `state` is what runs go on from, if any."""

    algorithm: Algorithm
    grid: ProblemGrid
    settings: Settings
    seeds: np.ndarray
    options: Options
    keeps: KeptOutputs = dataclasses.field(default_factory=KeptOutputs)
    state: object = None
    steps_done: int = 0
    version: str | None = None  # of the caller's host callbacks

    def __post_init__(self) -> None:
        self.options.check_fits(self.runs)

    @property
    def axes(self) -> dict[str, np.ndarray]:
        return self.grid.axes | self.settings.axes | {"seed": self.seeds}

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.grid.shape, *self.settings.shape, len(self.seeds))

    @property
    def runs(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def start(self) -> SweepStart | None:
        if self.state is None:
            return None
        if is_result(self.state):
            for problem in (problem for group in self.groups for problem in group.problems):
                check_columns(self.state, problem)
        like = self.groups[0].probe.state
        unit = self.options.unit
        start = read_start(
            self.state, self.steps_done, self.axes, len(self.grid), self.settings, unit, like
        )
        check_countable(int(start.states.steps_done.max()), self.options.steps)
        return start

    def keys(self, group: Group) -> np.ndarray:
        """Returns the data of each seed's key, [seeds, 2].

        Each stage has new experience, but a seed keeps its resample of a log.
        """
        later = self.start and not group.problems[0].resampled
        return seed_keys(self.seeds, self.start.stage if self.start and later else 0)

    @functools.cached_property
    def starts(self) -> list[StartState | None]:
        """Those of each group. Making them checks that every state fits its problem."""
        start = self.start
        count = self.settings.count
        return [
            start.at(np.array(group.cells), group.settings.numbers, count, group.probe.state)
            if start
            else None
            for group in self.groups
        ]

    @functools.cached_property
    def uneven_types(self) -> list[Types]:
        """For each problem, the types of the state's arrays that differ between the problems."""
        by_cell: dict[int, dict[str, ArrayType]] = {}
        for group in self.groups:
            arrays = jax.eval_shape(named_arrays, group.probe.state)
            types = {name: ArrayType(x.shape, x.dtype.name) for name, x in arrays.items()}
            if any(by_cell.setdefault(cell, types) != types for cell in group.cells):
                raise ValueError(
                    "keep_state=True needs states of one shape in all settings. Sweep each value "
                    "of a size, such as buffer_size, in a call of its own"
                )
        return tasks.differing([by_cell[cell] for cell in sorted(by_cell)])

    @property
    def padded_types(self) -> dict[str, ArrayType]:
        """The flat arrays in which a result keeps those."""
        return tasks.padded_types(self.uneven_types) if self.keeps.state else {}

    @functools.cached_property
    def groups(self) -> list[Group]:
        """The groups of runs. Making them checks the algorithm against every problem."""
        by_program = list(self.settings.groups())
        groups = [
            self._group(cells, problems, per_seed, settings)
            for cells, problems, per_seed in self._by_shape()
            for settings in by_program
        ]
        if len({tuple(metric.name for metric in group.spec.metrics) for group in groups}) > 1:
            raise ValueError("these problems have different default metrics; pass metrics=")
        shapes = {tuple(metric.shape for metric in group.spec.metrics) for group in groups}
        if len(shapes) > 1:
            raise ValueError(f"a metric must have one shape on all problems, got {sorted(shapes)}")
        return groups

    def _group(
        self, cells: list[int], problems: Sequence[Problem], per_seed: bool, settings: SettingsGroup
    ) -> Group:
        probe = compatibility.pair(self.algorithm, settings.one(), problems[0], self.options.mode)
        for problem in problems:
            compatibility.check_meaning(probe, problem)
        spec = make_spec(probe, problems[0], self.options)
        copies = int(self.keeps.state) + int(self.state is not None)
        kept_bytes = copies * bytes_of(probe.state)
        if self.keeps.weights:
            kept_bytes += bytes_of(jax.eval_shape(spec.weights, probe.state))
        self.options.check_fits(self.runs, kept_bytes, spec.entries)
        sizes = len(cells), len(self.seeds), len(settings.numbers)
        schedule = self.options.schedule(spec)
        return Group(spec, probe, schedule, settings, cells, problems, per_seed, sizes)

    def _by_shape(self) -> Iterator[tuple[list[int], Sequence[Problem], bool]]:
        encoded = functools.partial(compatibility.encoded_for, self.algorithm)
        singles = {
            i: encoded(p) for i, p in enumerate(self.grid.problems) if not isinstance(p, Family)
        }
        by_structure: dict[Hashable, list[int]] = {}
        for cell, problem in singles.items():
            by_structure.setdefault(jax.tree.structure(problem), []).append(cell)
        by_shape: dict[Hashable, dict[int, Problem]] = {}
        for cells in by_structure.values():
            for cell, problem in zip(cells, _aligned([singles[c] for c in cells]), strict=True):
                by_shape.setdefault(signature(problem), {})[cell] = problem
        for same_shape in by_shape.values():
            yield list(same_shape), list(same_shape.values()), False

        for cell, family in enumerate(self.grid.problems):
            if isinstance(family, Family):
                members = _aligned(
                    [encoded(family.member(int(seed)).current()) for seed in self.seeds]
                )
                if len(set(map(signature, members))) > 1:
                    raise ValueError(f"the members of {family!r} must all have one shape")
                yield [cell], members, True


def _aligned(problems: list[Problem]) -> Sequence[Problem]:
    return type(problems[0]).aligned(problems)


def stack(problems: Sequence[Problem]) -> Problem:
    """Stacks problems of one shape into one pytree with a leading axis, in JAX's precision."""

    def join(*leaves: Array) -> Array:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return jnp.stack(leaves)
        dtype = jax.dtypes.canonicalize_dtype(leaves[0].dtype)
        # A single problem is not copied, since it may hold much data.
        return np.asarray(leaves[0], dtype)[None] if len(leaves) == 1 else np.array(leaves, dtype)

    return jax.tree.map(join, *problems)
