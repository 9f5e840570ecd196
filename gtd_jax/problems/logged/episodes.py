"""Checks that the columns of a log are whole episodes, in the order in which they happened."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.problems.logged import cells
from gtd_jax.problems.logged.cells import flat
from gtd_jax.problems.logged.jumps import are_jumps
from gtd_jax.problems.logged.replay import Rows
from gtd_jax.tracing.types import Tree


@dataclasses.dataclass(frozen=True)
class Log:
    """Checked rows.

    Attributes:
        rows: Once `read_log` is done, a terminated row's next observation is its own observation.
        numbers: Those that the rows had before any were left out.
        starts: Observations that stand in for the episodes' first ones, or None.
        dtype: The one that whole observations were logged in. They are held as int32, in which the
            caller's functions do not wrap around.
        fillers: What the terminated rows were logged with as their next observations.
    """

    rows: Rows
    numbers: np.ndarray
    starts: Tree = None
    dtype: np.dtype | None = None
    fillers: Any = None

    @property
    def ends(self) -> np.ndarray:
        return self.rows.terminated | self.rows.truncated

    def refuse(self, name: str, column: np.ndarray, bad: np.ndarray, rule: str) -> None:
        """Raise for the first cell that is `bad`."""
        inputs.refuse(name, column, bad, rule, rows=self.numbers)

    def with_rows(self, **changes: Tree) -> "Log":
        return dataclasses.replace(self, rows=self.rows._replace(**changes))

    def only(self, kept: np.ndarray) -> "Log":
        rows = jax.tree.map(lambda column: column[kept], self.rows)
        return dataclasses.replace(self, rows=rows, numbers=self.numbers[kept])

    def with_fillers(self) -> "Log":
        """With the next observations as they were logged."""

        def restored(following: np.ndarray, fillers: np.ndarray) -> np.ndarray:
            following = following.astype(float)
            following[self.rows.terminated] = fillers
            return following

        following = jax.tree.map(restored, self.rows.next_observation, self.fillers)
        return self.with_rows(next_observation=following)

    def observed_as(self, convert: Callable[[np.ndarray], np.ndarray]) -> "Log":
        """With every array of observations converted."""
        seen, following, starts = jax.tree.map(
            convert, (self.rows.observation, self.rows.next_observation, self.starts)
        )
        changed = self.with_rows(observation=seen, next_observation=following)
        return dataclasses.replace(changed, starts=starts)


def whole_as_integers(array: np.ndarray) -> np.ndarray:
    """int32 if that loses nothing, and else float64."""
    return array.astype(np.int32 if _holds(np.dtype(np.int32), array) else np.float64)


def _holds(dtype: np.dtype, array: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        return np.array_equal(array.astype(dtype), array)


def read_log(
    given: Mapping[str, Tree],
    starts: Tree,
    reset_rows: bool | None,
    reset_observations: bool | None,
) -> Log:
    """The log in some columns, which are named as `from_log`'s arguments."""
    cells.require_columns(given)
    log, dtypes = _checked_cells(given, starts, bool(reset_rows))
    if reset_rows is None:
        _refuse_reset_rows(log)
    if reset_observations:
        log = _without_truncated_rows(log)
    rows = log.rows
    truncated = np.append(rows.truncated[:-1], True) & ~rows.terminated
    log = log.with_rows(truncated=truncated)
    continues, going_on = np.zeros_like(truncated), np.flatnonzero(~rows.terminated[:-1])
    continues[going_on] = _same(
        flat(rows.next_observation)[going_on], flat(rows.observation)[going_on + 1]
    )
    if (broken := ~continues & ~log.ends).any():
        row, following = log.numbers[broken.argmax() :][:2]
        raise ValueError(
            f"row {following} of the log does not go on from next_observations[{row}], yet row "
            f"{row} is neither terminated nor truncated. Mark where episodes end; if the rows are "
            "shuffled, mark every one as truncated and pass starts="
        )
    if reset_observations is None and (suspects := continues & truncated).any():
        _refuse_reset_observations(log, suspects)
    if starts is None and log.ends.all() and truncated[:-1].any():
        raise ValueError(
            "every row of the log ends an episode, so it does not show where episodes start. Pass "
            "starts=, the observations whose value is wanted"
        )
    return _in_dtypes(_without_fillers(log), dtypes)


def _without_fillers(log: Log) -> Log:
    """Nothing is learned from where an episode terminated, so anything may have stood there."""
    rows = log.rows
    following = jax.tree.map(
        lambda seen, after: np.where(rows.terminated, seen.T, after.T).T,
        rows.observation,
        rows.next_observation,
    )
    fillers = jax.tree.map(lambda after: after[rows.terminated], rows.next_observation)
    return dataclasses.replace(log.with_rows(next_observation=following), fillers=fillers)


def _in_dtypes(log: Log, logged: list[np.dtype]) -> Log:
    """With int32 for the arrays of an observation that were `logged` as integers or flags."""
    trees = [log.rows.observation, log.rows.next_observation]
    trees += [] if log.starts is None else [log.starts]
    converted, dtypes = [], []
    for first, *arrays in zip(logged, *map(jax.tree.leaves, trees), strict=True):
        choices = [first] * (first.itemsize < 4) + [np.dtype(np.int32)]
        fitting = (d for d in choices if first.kind != "f" and all(_holds(d, a) for a in arrays))
        dtypes.append(dtype := next(fitting, np.dtype(float)))
        converted.append([a if dtype.kind == "f" else a.astype(np.int32) for a in arrays])
    structure = jax.tree.structure(trees[0])
    seen, following, *starts = (
        jax.tree.unflatten(structure, leaves) for leaves in zip(*converted, strict=True)
    )
    joined = np.result_type(*dtypes)
    return dataclasses.replace(
        log.with_rows(observation=seen, next_observation=following),
        starts=starts[0] if starts else None,
        dtype=None if joined.kind == "f" else joined,
    )


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Which rows are equal: whole numbers exactly, and others but for rounding."""
    if all(_holds(np.dtype(np.int32), side) for side in (a, b)):
        return (a == b).all(axis=1)
    return np.isclose(a, b, rtol=1e-5, atol=1e-8).all(axis=1)


def _checked_cells(
    given: Mapping[str, Tree], starts: Tree, reset_rows: bool
) -> tuple[Log, list[np.dtype]]:
    """The rows that are steps, in float64, and the dtypes of an observation's arrays."""
    constants = {k: v for k, v in given.items() if k not in cells.REQUIRED and np.isscalar(v)}
    over = set(np.flatnonzero(cells.read("terminated", given["terminated"]).values).tolist())
    columns = {
        name: cells.read(name, column, over if name == "next_observations" else ())
        for name, column in given.items()
        if name not in constants
    }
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
    if reset_rows:  # the step after an episode's end only stands for the reset
        steps, spent = np.flatnonzero(~empty), np.zeros_like(empty)
        spent[steps[1:]] = ((scalars["terminated"] == 1) | (scalars["truncated"] == 1))[steps[:-1]]
        rule = "must be 0 in the rows that reset_rows leaves out"
        inputs.refuse("rewards", scalars["rewards"], spent & (scalars["rewards"] != 0), rule)
        empty |= spent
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
    seen, following, first = _observations(columns, terminated, empty, starts)
    rewards, numbers = scalars["rewards"], np.arange(len(empty))
    rows = Rows(seen, np.int32(actions), rewards, following, terminated, truncated, chance)
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(columns["observations"].values)]
    return Log(rows, numbers, first).only(~empty), dtypes


def _observations(
    columns: Mapping[str, cells.Column], terminated: np.ndarray, empty: np.ndarray, starts: Tree
) -> tuple[Tree, Tree, Tree]:
    """The observations, the next ones and the starts, all finite and of one shape."""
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
        after, seen = arrays["next_observations"], np.where(empty, 0, seen.T).T
        absent = empty | terminated & (following.blank | ~np.isfinite(flat(after)).all(axis=1))
        arrays["next_observations"] = np.where(absent, seen.T, after.T).T
        return tuple(inputs.numbers(k, v) for k, v in {"observations": seen, **arrays}.items())

    leaves = zip(*map(jax.tree.leaves, (seen, *others.values())), strict=True)
    trees = zip(*(alike(*own) for own in leaves), strict=True)
    seen, after, *rest = (jax.tree.unflatten(jax.tree.structure(seen), own) for own in trees)
    return seen, after, rest[0] if rest else None


def _refuse_reset_rows(log: Log) -> None:
    """Gymnasium's vector environments spend the step after an episode's end on the reset."""
    rows, after_end = log.rows, np.append(False, log.ends[:-1])
    seen, following = flat(rows.observation), flat(rows.next_observation)
    if after_end.any():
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


def _refuse_reset_observations(log: Log, suspects: np.ndarray) -> None:
    """The `suspects` are truncated and go on in the next row, as they also do in a cut stream."""
    if are_jumps(flat(log.rows.observation), flat(log.rows.next_observation), suspects, ~log.ends):
        raise ValueError(
            f"truncated rows, such as row {log.numbers[suspects.argmax()]}, lead to the next "
            "episode's first observation by moves that other rows do not make, as after a "
            "same-step auto-reset. Log the real last observations, or pass "
            "reset_observations=True to leave these rows out, or False if they are real steps"
        )


def _without_truncated_rows(log: Log) -> Log:
    """Where those led is lost, so their episodes are cut a step earlier."""
    rows = log.rows
    lost = rows.truncated & ~rows.terminated
    if lost.all():
        raise ValueError("every row of the log is truncated, so reset_observations leaves none")
    return log.with_rows(truncated=np.append(lost[1:], False)).only(~lost)
