"""Grids of problems, and families with a problem per seed."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from gtd_jax.checks.axes import split_axes
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.recipe import Recipe
from gtd_jax.results.record import ProblemRecord


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """Gives each seed of a sweep a different problem, as `gtd.problems.collision()` does.

    Attributes:
        member: `seed -> Problem`. A sweep runs seed s on `member(s)`. All members must have arrays
            of the same shapes.
        recipe: How the family was made, for the record of a result.

    Examples:
        >>> import gtd_jax as gtd
        >>> mdps = gtd.problems.Family(lambda seed: gtd.problems.random_mdp(seed, states=6))
        >>> mdps.member(3).features.shape
        (6, 4)
    """

    member: Callable[[int], Problem]
    recipe: Recipe = dataclasses.field(default_factory=Recipe)

    @property
    def record(self) -> ProblemRecord:
        """The description that a result keeps: that of member 0, with the family's arguments."""
        first = self.member(0).current().record
        return dataclasses.replace(
            first, factory=self.recipe.factory, arguments=self.recipe.arguments, per_seed=True
        )

    def __repr__(self) -> str:
        return f"<{self.recipe.factory or 'Family'}: a problem per seed>"


@dataclasses.dataclass(frozen=True, eq=False)
class ProblemGrid:
    """Problems along labelled axes, in row-major order."""

    axes: dict[str, np.ndarray]
    problems: tuple[Problem | Family, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(labels) for labels in self.axes.values())

    def __len__(self) -> int:
        return len(self.problems)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}: {len(labels)}" for name, labels in self.axes.items())
        return f"<ProblemGrid ({sizes}), starting with {self.problems[0]!r}>"


Problems: TypeAlias = Problem | Family | ProblemGrid | Mapping[Any, Problem | Family]


def problem_grid(factory: Callable[..., Problem | Family], /, **arguments: object) -> ProblemGrid:
    """Makes a problem for every combination of some arguments, for a sweep to run on.

    Args:
        factory: A function that returns a problem or a `Family`, such as those in `gtd.problems`.
        **arguments: The factory's keywords. A sequence or an array is an axis, a dict is an axis
            of labelled values, and anything else is the same for every problem. To pass one array,
            list or dict as it is, wrap it in `gtd.fixed`.

    Returns:
        A grid that `gtd.sweep` takes in place of a problem. Its `axes` map names to labels, its
        `shape` has their lengths, and its `problems` are in row-major order.

    Raises:
        ValueError: If `factory` cannot be called with these keywords, or returns something other
            than a problem or a family. Also if an axis is empty, has no fixed order, repeats a
            value, or holds values that cannot serve as labels.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.problem_grid(gtd.problems.random_walk, features="inverted", target=[0.1, 0.9]).shape
        (2,)
    """
    if not callable(factory):
        raise ValueError(f"problem_grid needs a function that makes a problem, got {factory!r}")
    name = getattr(factory, "__name__", "the factory")
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise ValueError(f"problem_grid cannot call {name}: {error}") from None
    axes, constants = split_axes(arguments)
    problems = tuple(
        _checked(factory(**constants, **dict(zip(axes, values, strict=True))))
        for values in itertools.product(*(axis.values for axis in axes.values()))
    )
    return ProblemGrid({name: axis.labels for name, axis in axes.items()}, problems)


def as_grid(problems: Problems) -> ProblemGrid:
    """Makes a grid of up-to-date problems from a grid, one problem, or a dict of problems.

    A dict becomes the axis `problem`.
    """
    if isinstance(problems, Mapping):
        problems = problem_grid(lambda problem: problem, problem=problems)
    grid = problems if isinstance(problems, ProblemGrid) else ProblemGrid({}, (_checked(problems),))
    cells = (cell if isinstance(cell, Family) else cell.current() for cell in grid.problems)
    return ProblemGrid(grid.axes, tuple(cells))


def _checked(problem: object) -> Problem | Family:
    if not isinstance(problem, Problem | Family):
        raise ValueError(
            f"expected a problem, a dict of named problems or a gtd.problem_grid, got {problem!r}"
        )
    return problem
