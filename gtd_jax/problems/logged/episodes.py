"""Checks that the columns of a log are whole episodes, in the order in which they happened."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.problems.logged import cells
from gtd_jax.problems.logged.cells import flat
from gtd_jax.problems.logged.replay import Rows
from gtd_jax.tracing.types import Tree


@dataclasses.dataclass(frozen=True)
class Log:
    """Checked rows, each with the number that it had before empty ones were left out."""

    rows: Rows
    numbers: np.ndarray
    starts: Tree = None

    @property
    def ends(self) -> np.ndarray:
        return self.rows.terminated | self.rows.truncated

    def refuse(self, name: str, column: np.ndarray, bad: np.ndarray, rule: str) -> None:
        """Raise for the first cell that is `bad`."""
        inputs.refuse(name, column, bad, rule, rows=self.numbers)

    def with_rows(self, **changes: Tree) -> "Log":
        return dataclasses.replace(self, rows=self.rows._replace(**changes))

    def only(self, kept: np.ndarray) -> "Log":
        return Log(jax.tree.map(lambda x: x[kept], self.rows), self.numbers[kept], self.starts)

    def observed_as(self, convert: Callable[[np.ndarray], np.ndarray]) -> "Log":
        """With every array of observations converted."""
        seen, following, starts = jax.tree.map(
            convert, (self.rows.observation, self.rows.next_observation, self.starts)
        )
        changed = self.with_rows(observation=seen, next_observation=following)
        return dataclasses.replace(changed, starts=starts)


def whole_as_integers(array: np.ndarray) -> np.ndarray:
    """int32 if that loses nothing, and else float64."""
    whole = not (array % 1).any() and np.abs(array).max(initial=0) < 2**31
    return array.astype(np.int32 if whole else np.float64)


def read_log(given: Mapping[str, Tree], starts: Tree, reset_rows: bool | None) -> Log:
    """The log in some columns, which are named as `from_log`'s arguments."""
    if missing := [name for name in cells.REQUIRED if name not in given]:
        raise ValueError(f"the log lacks the column {missing[0]}; it needs {cells.REQUIRED}")
    log = _without_reset_rows(_checked_cells(given, starts), reset_rows)
    rows = log.rows
    truncated = np.append(rows.truncated[:-1], True) & ~rows.terminated
    log = log.with_rows(truncated=truncated)
    continues = _same(flat(rows.next_observation)[:-1], flat(rows.observation)[1:])
    if (broken := ~continues & ~log.ends[:-1]).any():
        row, following = log.numbers[broken.argmax() :][:2]
        raise ValueError(
            f"row {following} of the log does not go on from next_observations[{row}], yet row "
            f"{row} is neither terminated nor truncated. Mark where episodes end; if the rows are "
            "shuffled, mark every one as truncated and pass starts="
        )
    if starts is None and log.ends.all() and truncated[:-1].any():
        raise ValueError(
            "every row of the log ends an episode, so it does not show where episodes start. Pass "
            "starts=, the observations whose value is wanted"
        )
    return log


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "i":
        return (a == b).all(axis=1)
    return np.isclose(a, b, rtol=1e-5, atol=1e-8).all(axis=1)


def _checked_cells(given: Mapping[str, Tree], starts: Tree) -> Log:
    constants = {k: v for k, v in given.items() if k not in cells.REQUIRED and np.isscalar(v)}
    columns = {k: cells.read(k, v) for k, v in given.items() if k not in constants}
    lengths = {name: len(column.blank) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns of the log must have one length, but they have {lengths}")
    empty = np.all([column.blank for column in columns.values()], axis=0)
    if empty.all():
        raise ValueError("the log is empty")
    for name, value in {"truncated": False, **constants}.items():
        columns.setdefault(name, cells.read(name, np.full(len(empty), value)))

    scalars = {
        name: inputs.shaped(name, own.values, empty.shape, (*empty.shape, 1)).ravel().astype(float)
        for name, own in columns.items()
        if "observations" not in name
    }
    for name, own in columns.items():
        excused = empty | ((name == "next_observations") & (scalars["terminated"] == 1))
        if (holes := own.blank & ~excused).any():
            raise ValueError(f"{name} must not be empty, but {name}[{holes.argmax()}] is nan")
    for name, column in scalars.items():
        inputs.numbers(name, column)
    terminated, truncated = (inputs.flags(k, scalars[k]) for k in ("terminated", "truncated"))
    actions, chance = scalars["actions"], scalars.get("behaviour_prob")
    discrete = "must be discrete, numbered from 0, and not continuous"
    inputs.refuse("actions", actions, (actions % 1 != 0) | (actions < 0), discrete)
    if chance is not None:
        wrong = ((chance <= 0) | (chance > 1)) & ~empty
        inputs.refuse("behaviour_prob", chance, wrong, "must lie in (0, 1]")
    seen, following, first = _observations(columns, terminated, starts)
    rewards, numbers = scalars["rewards"], np.arange(len(empty))
    rows = Rows(seen, np.int32(actions), rewards, following, terminated, truncated, chance)
    return Log(rows, numbers, first).only(~empty)


def _observations(
    columns: Mapping[str, cells.Column], terminated: np.ndarray, starts: Tree
) -> tuple[Tree, Tree, Tree]:
    """The observations, the next ones and the starts, all in the dtypes of the first."""
    seen, following = columns["observations"].values, columns["next_observations"]
    others = {"next_observations": seen if following.blank.all() else following.values}
    if starts is not None:
        if (first := cells.read("starts", starts)).blank.any() or not len(first.blank):
            raise ValueError("starts must hold one or more observations, and no empty ones")
        others["starts"] = first.values
    for name, own in others.items():
        if len({jax.tree.structure(own), jax.tree.structure(seen)}) > 1:
            raise ValueError(f"{name} must have the same keys as observations")

    def alike(seen: np.ndarray, *rest: np.ndarray) -> tuple[np.ndarray, ...]:
        arrays = dict(zip(others, rest, strict=True))
        for name, array in arrays.items():
            inputs.shaped(name, array, (len(array), *seen.shape[1:]))
        # Nothing is learned from where an episode terminated, so anything may stand there.
        after = arrays["next_observations"]
        absent = terminated & (following.blank | ~np.isfinite(flat(after)).all(axis=1))
        arrays["next_observations"] = np.where(absent, seen.T, after.T).T
        arrays = {k: inputs.numbers(k, v) for k, v in {"observations": seen, **arrays}.items()}
        whole = all(whole_as_integers(own).dtype == np.int32 for own in arrays.values())
        dtype = np.int32 if whole and seen.dtype.kind == "i" else np.float64
        return tuple(own.astype(dtype) for own in arrays.values())

    leaves = zip(*map(jax.tree.leaves, (seen, *others.values())), strict=True)
    trees = zip(*(alike(*own) for own in leaves), strict=True)
    seen, after, *rest = (jax.tree.unflatten(jax.tree.structure(seen), own) for own in trees)
    return seen, after, rest[0] if rest else None


def _without_reset_rows(log: Log, declared: bool | None) -> Log:
    """Gymnasium's vector environments spend the step after an episode's end on the reset."""
    rows, after_end = log.rows, np.append(False, log.ends[:-1])
    seen, following = flat(rows.observation), flat(rows.next_observation)
    if declared:
        paid = after_end & (rows.reward != 0)
        log.refuse("rewards", rows.reward, paid, "must be 0 in the rows that reset_rows leaves out")
        return log.only(~after_end)
    if declared is None and after_end.any():
        alike = _same(following[:-1], seen[1:])[after_end[1:]].all()
        idle = not (rows.reward[after_end].any() or log.ends[after_end].any())
        # The log's first observation is a true start. Do these rows leave from such, or lead there?
        from_start, to_start = (
            np.abs(own[after_end] - seen[0]).sum(1).min() for own in (seen, following)
        )
        if alike and idle and to_start < from_start / 2:
            raise ValueError(
                f"row {log.numbers[after_end.argmax()]}, like every row after an episode's end, "
                "looks like the filler of a next-step auto-reset. Pass reset_rows=True to leave "
                "these out, or reset_rows=False if they are real steps"
            )
    return log
