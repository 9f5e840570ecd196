"""A checked grid of problems, settings and seeds, sorted into groups that share a program."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.axes import split_axes
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.grid import Family, ProblemGrid, as_grid
from gtd_jax.problems.problem import Problem
from gtd_jax.running import preparing
from gtd_jax.running.loop import Job, Schedule
from gtd_jax.running.probing import Findings, signature


@dataclasses.dataclass(frozen=True)
class Settings:
    """Every combination of hyper-parameters, in row-major order.

    Attributes:
        axes: The labels of each swept hyper-parameter.
        values: Of every numeric hyper-parameter: [labels, ...] if it is swept.
        constants: The hyper-parameters that are no numbers.
    """

    axes: dict[str, np.ndarray]
    values: dict[str, Any]
    constants: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def fixed(self) -> dict[str, Any]:
        return {k: v for k, v in self.values.items() if k not in self.axes} | self.constants

    def take(self, numbers: Any) -> dict[str, Any]:
        """The numeric hyper-parameters of the settings with these numbers."""
        along = dict(zip(self.axes, np.unravel_index(numbers, self.shape or (1,)), strict=False))
        first = np.zeros_like(numbers)
        return {k: v[along[k]] if k in along else v[None][first] for k, v in self.values.items()}


def read_settings(algorithm: Algorithm, hyper: Any) -> Settings:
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
    values, constants = preparing.split_params(preparing.check_algorithm(algorithm), fixed | swept)
    return Settings({name: axis.labels for name, axis in axes.items()}, values, constants)


def read_seeds(seeds: Any) -> np.ndarray:
    """Seeds from a count or a sequence."""
    axes, _ = split_axes({"seeds": seeds})
    if not axes:
        count = inputs.count("seeds", seeds, most=2**63)
        inputs.fits_memory(64 * count, f"seeds={seeds!r}", "Lower seeds")
        return np.arange(count)
    array = inputs.numbers("seeds", axes["seeds"].values)
    bad = (array % 1 != 0) | (array < 0) | (array >= 2**32)
    inputs.refuse("seeds", array, bad, "must be whole numbers from 0 to 2**32 - 1")
    return array.astype(np.int64)


@dataclasses.dataclass(frozen=True)
class Group:
    """Problems of one shape.

    Attributes:
        job: What runs on them.
        findings: The shapes that its update sees.
        schedule: How long, and where its curves have points.
        cells: Their places in the flattened problem grid.
        problems: One per cell; for a family, which is a group of its own, one per seed.
        per_seed: Whether it is a family.
    """

    job: Job
    findings: Findings
    schedule: Schedule
    cells: list[int]
    problems: list[Problem]
    per_seed: bool


@dataclasses.dataclass(frozen=True)
class Study:
    """All that was asked of a sweep."""

    algorithm: Algorithm
    grid: ProblemGrid
    settings: Settings
    seeds: np.ndarray
    options: preparing.Options

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.grid.shape, *self.settings.shape, len(self.seeds))

    def check_fits(self, weights: bool) -> None:
        sizes = (np.size(getattr(problem, "initial_weights", 0)) for problem in self.grid.problems)
        self.options.check_fits(math.prod(self.shape), max(sizes) if weights else 0)

    def groups(self) -> list[Group]:
        """Check the algorithm against every problem, and sort the problems by shape."""
        singles = {i: p for i, p in enumerate(self.grid.problems) if not isinstance(p, Family)}
        by_structure: dict[Any, list[int]] = {}
        for cell, problem in singles.items():
            by_structure.setdefault(jax.tree.structure(problem), []).append(cell)
        by_shape: dict[Any, dict[int, Problem]] = {}
        for cells in by_structure.values():
            for cell, problem in zip(cells, _aligned([singles[c] for c in cells]), strict=True):
                by_shape.setdefault(signature(problem), {})[cell] = problem
        groups = [self._group(list(g), list(g.values()), False) for g in by_shape.values()]

        for cell, family in enumerate(self.grid.problems):
            if isinstance(family, Family):
                members = _aligned([family.member(int(seed)) for seed in self.seeds])
                if len(set(map(signature, members))) > 1:
                    raise ValueError(f"the members of {family!r} must all have one shape")
                groups.append(self._group([cell], members, True))

        # One result has one time axis and one meaning of "mean".
        if len({tuple(m.name for m in group.job.measures) for group in groups}) > 1:
            raise ValueError("these problems have different default metrics; pass metrics=")
        if len({group.job.at_marks_only for group in groups}) > 1:
            options = dataclasses.replace(self.options, errors_at="curve_points")
            return dataclasses.replace(self, options=options).groups()
        return groups

    def _group(self, cells: list[int], problems: list[Problem], per_seed: bool) -> Group:
        one_setting = jax.tree.map(lambda leaf: leaf[0], self.settings.take(np.arange(1)))
        findings = preparing.fit(self.algorithm, problems[0], one_setting, self.settings.constants)
        for problem in problems:
            preparing.check_meaning(findings, problem)
        job = preparing.make_job(findings, problems[0], self.options)
        return Group(job, findings, self.options.schedule(job), cells, problems, per_seed)


def _aligned(problems: list[Problem]) -> list[Problem]:
    return list(type(problems[0]).aligned(problems))


def read_study(algorithm: Any, problems: Any, hyper: Any, seeds: Any, **options: Any) -> Study:
    """Check the arguments that `sweep` and `run_grid` share."""
    checked = preparing.Options(**options)
    settings = read_settings(algorithm, hyper)
    return Study(algorithm, as_grid(problems), settings, read_seeds(seeds), checked)


def stack(problems: list[Problem]) -> Any:
    """Problems of one shape as one pytree with a leading axis, in JAX's precision."""

    def join(*leaves: Any) -> Any:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return jnp.stack(leaves)
        return np.array(leaves, jax.dtypes.canonicalize_dtype(leaves[0].dtype))

    return jax.tree.map(join, *problems)
