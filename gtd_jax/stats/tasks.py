"""The scores of a result on several tasks, laid out by task and seed, and normalised."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeAlias, TypeVar

import numpy as np
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.results.datasets import Result, find_record, problem_indices, require_finished
from gtd_jax.stats.choosing import scores
from gtd_jax.stats.variable_bounds import bounds_of

Task = TypeVar("Task", bound=Hashable)
Range: TypeAlias = tuple[float, float]  # the scores that count as 0 and as 1
Ranges: TypeAlias = Mapping[Task, Range] | Range


@dataclasses.dataclass(frozen=True)
class TaskScores:
    """A variable whose problem axes are taken as one list of tasks.

    Attributes:
        values: The variable. Its dimensions are the other axes, then `axes`, and then `seed`.
        axes: The problem axes. One that a selection has dropped still names its tasks.
    """

    values: xr.DataArray
    axes: list[str]

    @classmethod
    def of(cls, result: Result, metric: str | None) -> "TaskScores":
        values = scores(result, metric)
        if isinstance(result, xr.Dataset):
            require_finished(result, "a statistic over tasks")
        if "seed" not in values.dims:
            raise ValueError("a statistic over tasks needs the seed axis; do not average over it")
        record = find_record(values)
        if record:
            problems = [record.problems[i] for i in problem_indices(record, values).values.flat]
            if any(problem.resampled for problem in problems):
                raise ValueError(
                    "a statistic over tasks needs independent runs, but the seeds of a log are "
                    "resamples of it. Use gtd.stats.interval or compare on each log"
                )
            is_one_run = (values == values.isel(seed=0, drop=True)).all()
            if is_one_run and all(problem.deterministic for problem in problems):
                values = values.isel(seed=[0])
        # Without a record, or once joined by hand, tasks lie along the axis of a dict of problems.
        names = dict.fromkeys([*(record.problem_axes if record else ()), "problem"])
        axes = [name for name in names if name in values.dims or name in values.coords]
        return cls(values.transpose(..., *axes, "seed", missing_dims="ignore"), axes)

    @property
    def tasks(self) -> list[Hashable]:
        """The label of each task, which is a tuple if there are several problem axes."""
        labels = itertools.product(
            *(self.values[name].values.ravel().tolist() for name in self.axes)
        )
        return [label[0] if len(label) == 1 else label for label in labels]

    @property
    def cells(self) -> xr.DataArray:
        """A variable with the other axes, each cell of which gets a statistic."""
        first = dict.fromkeys([*self.axes, "seed"], 0)
        return self.values.isel(first, missing_dims="ignore").reset_coords(drop=True)

    def scaled(self, zeros: np.ndarray | float, units: np.ndarray | float) -> np.ndarray:
        """Gives [cells, tasks, seeds], in `units` from `zeros`. A diverged run scores −inf."""
        numbers = inputs.numbers(str(self.values.name or "values"), self.values, infinite=True)
        numbers = numbers.reshape(self.cells.size, -1, self.values.sizes["seed"])
        return np.where(np.isinf(numbers), -np.inf, (numbers - zeros) / units)

    def normalised(self, ranges: Ranges[Task]) -> np.ndarray:
        """Gives [cells, tasks, seeds], with the two scores of each task's range at 0 and 1."""
        return self.scaled(*self._zeros_and_units(ranges))

    def normalised_bounds(self, ranges: Ranges[Task]) -> Range:
        """Gives the lowest and the highest normalised score that any task allows."""
        zeros, units = self._zeros_and_units(ranges)
        sizes = {name: self.values.sizes.get(name, 1) for name in self.axes}
        bounds = bounds_of(self.values, None).set_dims(sizes | {"_end": 2}).values.reshape(-1, 2)
        bounds = (bounds - zeros) / units
        return bounds.min(), bounds.max()

    def _zeros_and_units(self, ranges: Ranges[Task]) -> tuple[np.ndarray, np.ndarray]:
        zeros, ones = np.transpose([self._range(task, ranges) for task in self.tasks])[..., None]
        return zeros, ones - zeros

    def _range(self, task: Hashable, ranges: Ranges[Task]) -> np.ndarray:
        name = "ranges"
        given: object = ranges
        if isinstance(ranges, Mapping):
            if not self.axes:
                raise ValueError("the result is of one unnamed problem, so pass one pair as ranges")
            by_task: dict[Hashable, Range] = dict(ranges.items())
            if task not in by_task:
                raise ValueError(
                    f"ranges lacks the task {task!r}. Add the scores that count as 0 and as 1 on "
                    "it, or leave it out of the result with .sel"
                )
            name = f"ranges[{task!r}]"
            given = by_task[task]
        pair = inputs.numbers(name, given)
        if pair.shape != (2,) or pair[0] == pair[1]:
            raise ValueError(
                f"{name} must be the two different scores that count as 0 and as 1, got {given}"
            )
        better = self.values.attrs.get("better")
        if better and (pair[0] < pair[1]) != (better == "higher"):
            raise ValueError(
                f"a {better} {self.values.attrs.get('metric', 'score')} is better, and the better "
                f"score counts as 1, so {name} must be ({pair[1]:g}, {pair[0]:g})"
            )
        return pair


def require_alike(several: Iterable[TaskScores]) -> None:
    """Refuses to put results side by side whose tasks or metrics differ."""
    for first, second in itertools.pairwise(several):
        if unshared := set(first.tasks) ^ set(second.tasks):
            raise ValueError(
                f"only some of the results have the task {min(unshared, key=str)!r}; select the "
                "same tasks from each with .sel"
            )
        names = [each.values.attrs.get("metric") for each in (first, second)]
        if names[0] != names[1]:
            raise ValueError(f"cannot compare the metrics {names[0]} and {names[1]}; pass metric=")
