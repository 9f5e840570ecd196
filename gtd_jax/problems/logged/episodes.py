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
    """The rows of a log, once they have been checked.

    Attributes:
        rows: The transitions. Once `read_log` is done, a terminated row's next observation repeats
            its observation.
        numbers: The number that each row had before any were left out.
        starts: Observations that stand in for the episodes' first ones, or None.
        dtype: The dtype that whole-number observations were logged in. They are held as int32, so
            that the caller's functions do not wrap around.
        fillers: The next observations that the terminated rows were logged with.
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
        """Raises a ValueError for the first cell that is `bad`, with its original row number."""
        inputs.refuse(name, column, bad, rule, rows=self.numbers)

    def with_rows(self, **changes: Tree) -> "Log":
        return dataclasses.replace(self, rows=self.rows._replace(**changes))

    def only(self, kept: np.ndarray) -> "Log":
        rows = jax.tree.map(lambda column: column[kept], self.rows)
        return dataclasses.replace(self, rows=rows, numbers=self.numbers[kept])

    def with_fillers(self) -> "Log":
        """Returns the log with its next observations as they were logged."""

        def restored(next_observations: np.ndarray, fillers: np.ndarray) -> np.ndarray:
            next_observations = next_observations.astype(float)
            next_observations[self.rows.terminated] = fillers
            return next_observations

        next_observations = jax.tree.map(restored, self.rows.next_observation, self.fillers)
        return self.with_rows(next_observation=next_observations)

    def observed_as(self, convert: Callable[[np.ndarray], np.ndarray]) -> "Log":
        """Returns the log with `convert` applied to every array of observations."""
        observations, next_observations, starts = jax.tree.map(
            convert, (self.rows.observation, self.rows.next_observation, self.starts)
        )
        changed = self.with_rows(observation=observations, next_observation=next_observations)
        return dataclasses.replace(changed, starts=starts)


def whole_as_integers(array: np.ndarray) -> np.ndarray:
    """Converts an array to int32 if that loses nothing, and otherwise to float64."""
    return array.astype(np.int32 if _holds(np.dtype(np.int32), array) else np.float64)


def _holds(dtype: np.dtype, array: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        return np.array_equal(array.astype(dtype), array)


def read_log(
    columns: Mapping[str, Tree],
    starts: Tree,
    reset_rows: bool | None,
    reset_observations: bool | None,
) -> Log:
    """Reads and checks a log from columns that are named as `from_log`'s arguments."""
    cells.require_columns(columns)
    following, starts = (
        cells.in_order_of(columns["observations"], others)
        for others in (columns["next_observations"], starts)
    )
    columns = {**columns, "next_observations": following}
    log, dtypes = _checked_cells(columns, starts, bool(reset_rows))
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
        row, next_row = log.numbers[broken.argmax() :][:2]
        raise ValueError(
            f"row {next_row} of the log does not go on from next_observations[{row}], yet row "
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
    """Moves the next observations of terminated rows to `fillers`, and repeats the observations.

    Nothing is learned from the observation after a termination, so the log may hold anything there.
    """
    rows = log.rows
    next_observations = jax.tree.map(
        lambda leaf, next_leaf: np.where(rows.terminated, leaf.T, next_leaf.T).T,
        rows.observation,
        rows.next_observation,
    )
    fillers = jax.tree.map(lambda next_leaf: next_leaf[rows.terminated], rows.next_observation)
    return dataclasses.replace(log.with_rows(next_observation=next_observations), fillers=fillers)


def _in_dtypes(log: Log, logged: list[np.dtype]) -> Log:
    """Converts to int32 those arrays of an observation that were `logged` as integers or flags."""
    trees = [log.rows.observation, log.rows.next_observation]
    trees += [] if log.starts is None else [log.starts]
    converted, dtypes = [], []
    for logged_dtype, *arrays in zip(logged, *map(jax.tree.leaves, trees), strict=True):
        choices = [logged_dtype] * (logged_dtype.itemsize < 4) + [np.dtype(np.int32)]
        fitting = (
            choice
            for choice in choices
            if logged_dtype.kind != "f" and all(_holds(choice, array) for array in arrays)
        )
        dtypes.append(dtype := next(fitting, np.dtype(float)))
        converted.append(
            [array if dtype.kind == "f" else array.astype(np.int32) for array in arrays]
        )
    structure = jax.tree.structure(trees[0])
    observations, next_observations, *starts = (
        jax.tree.unflatten(structure, leaves) for leaves in zip(*converted, strict=True)
    )
    joined = np.result_type(*dtypes)
    return dataclasses.replace(
        log.with_rows(observation=observations, next_observation=next_observations),
        starts=starts[0] if starts else None,
        dtype=None if joined.kind == "f" else joined,
    )


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Marks the rows that are equal: exactly for whole numbers, and otherwise up to rounding."""
    if all(_holds(np.dtype(np.int32), side) for side in (a, b)):
        return (a == b).all(axis=1)
    return np.isclose(a, b, rtol=1e-5, atol=1e-8).all(axis=1)


def _checked_cells(
    raw_columns: Mapping[str, Tree], starts: Tree, reset_rows: bool
) -> tuple[Log, list[np.dtype]]:
    """Returns the rows that are steps, in float64, and the logged dtypes of the observations."""
    constants = {
        name: value
        for name, value in raw_columns.items()
        if name not in cells.REQUIRED and np.isscalar(value)
    }
    final_rows = set(
        np.flatnonzero(cells.read("terminated", raw_columns["terminated"]).values).tolist()
    )
    columns = {
        name: cells.read(name, column, final_rows if name == "next_observations" else ())
        for name, column in raw_columns.items()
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
        name: inputs.shaped(name, column.values, empty.shape, (*empty.shape, 1))
        .ravel()
        .astype(float)
        for name, column in columns.items()
        if "observations" not in name
    }
    if reset_rows:  # the step after an episode's end only stands for the reset
        steps, reset = np.flatnonzero(~empty), np.zeros_like(empty)
        reset[steps[1:]] = ((scalars["terminated"] == 1) | (scalars["truncated"] == 1))[steps[:-1]]
        rule = "must be 0 in the rows that reset_rows leaves out"
        inputs.refuse("rewards", scalars["rewards"], reset & (scalars["rewards"] != 0), rule)
        empty |= reset
    for name, column in columns.items():
        excused = empty | ((name == "next_observations") & (scalars["terminated"] == 1))
        if (holes := column.blank & ~excused).any():
            raise ValueError(f"{name} must not be empty, but {name}[{holes.argmax()}] is nan")
    for name, column in scalars.items():
        inputs.numbers(name, column)
    terminated, truncated = (
        inputs.flags(name, scalars[name]) for name in ("terminated", "truncated")
    )
    actions, mu = scalars["actions"], scalars.get("behaviour_prob")
    discrete = "must be discrete, numbered from 0, and not continuous"
    inputs.refuse("actions", actions, (actions % 1 != 0) | (actions < 0), discrete)
    if mu is not None:
        wrong = ((mu <= 0) | (mu > 1)) & ~empty
        inputs.refuse("behaviour_prob", mu, wrong, "must lie in (0, 1]")
    observations, next_observations, checked_starts = _observations(
        columns, terminated, empty, starts
    )
    rewards, numbers = scalars["rewards"], np.arange(len(empty))
    rows = Rows(
        observations, np.int32(actions), rewards, next_observations, terminated, truncated, mu
    )
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(columns["observations"].values)]
    return Log(rows, numbers, checked_starts).only(~empty), dtypes


def _observations(
    columns: Mapping[str, cells.Column], terminated: np.ndarray, empty: np.ndarray, starts: Tree
) -> tuple[Tree, Tree, Tree]:
    """Returns the observations, the next ones and the starts, all finite and of one shape."""
    observations, next_column = columns["observations"].values, columns["next_observations"]
    others = {"next_observations": observations if next_column.blank.all() else next_column.values}
    if starts is not None:
        if (start_column := cells.read("starts", starts)).blank.any() or not len(
            start_column.blank
        ):
            raise ValueError("starts must hold one or more observations, and no empty ones")
        others["starts"] = start_column.values
    for name, tree in others.items():
        if len({jax.tree.structure(tree), jax.tree.structure(observations)}) > 1:
            raise ValueError(f"{name} must have the same keys as observations")

    def checked_leaves(leaf: np.ndarray, *other_leaves: np.ndarray) -> tuple[np.ndarray, ...]:
        arrays = dict(zip(others, other_leaves, strict=True))
        for name, array in arrays.items():
            inputs.shaped(name, array, (len(array), *leaf.shape[1:]))
        next_leaf, leaf = arrays["next_observations"], np.where(empty, 0, leaf.T).T
        absent = empty | terminated & (
            next_column.blank | ~np.isfinite(flat(next_leaf)).all(axis=1)
        )
        arrays["next_observations"] = np.where(absent, leaf.T, next_leaf.T).T
        return tuple(
            inputs.numbers(name, array) for name, array in {"observations": leaf, **arrays}.items()
        )

    leaves = zip(*map(jax.tree.leaves, (observations, *others.values())), strict=True)
    trees = zip(*(checked_leaves(*group) for group in leaves), strict=True)
    observations, next_observations, *checked_starts = (
        jax.tree.unflatten(jax.tree.structure(observations), group) for group in trees
    )
    return observations, next_observations, checked_starts[0] if checked_starts else None


def _refuse_reset_rows(log: Log) -> None:
    """Refuses a log in which the row after each episode's end seems to stand for the reset.

    Gymnasium's vector environments spend that step on the reset.
    """
    rows, after_end = log.rows, np.append(False, log.ends[:-1])
    observations, next_observations = flat(rows.observation), flat(rows.next_observation)
    if after_end.any():
        continues = _same(next_observations[:-1], observations[1:])[after_end[1:]].all()
        idle = not (rows.reward[after_end].any() or log.ends[after_end].any())
        # The log's first observation is a true start. A real first step leaves from an observation
        # like it, and a reset leads to one.
        from_start, to_start = (
            np.abs(side[after_end] - observations[0]).sum(1).min()
            for side in (observations, next_observations)
        )
        if continues and idle and to_start < from_start / 2:
            raise ValueError(
                f"row {log.numbers[after_end.argmax()]}, like every row after an episode's end, "
                "looks like the filler of a next-step auto-reset. Pass reset_rows=True to leave "
                "these out, or reset_rows=False if they are real steps"
            )


def _refuse_reset_observations(log: Log, suspects: np.ndarray) -> None:
    """Refuses a log whose truncated rows seem to lead to the start of the next episode.

    The `suspects` are the truncated rows that the next row goes on from. That also happens where
    one long stream was cut into pieces, so they are refused only if their moves are unusual.
    """
    if are_jumps(flat(log.rows.observation), flat(log.rows.next_observation), suspects, ~log.ends):
        raise ValueError(
            f"truncated rows, such as row {log.numbers[suspects.argmax()]}, lead to the next "
            "episode's first observation by moves that other rows do not make, as after a "
            "same-step auto-reset. Log the real last observations, or pass "
            "reset_observations=True to leave these rows out, or False if they are real steps"
        )


def _without_truncated_rows(log: Log) -> Log:
    """Drops truncated rows, whose next observations are lost, and truncates the rows before."""
    rows = log.rows
    lost = rows.truncated & ~rows.terminated
    if lost.all():
        raise ValueError("every row of the log is truncated, so reset_observations leaves none")
    return log.with_rows(truncated=np.append(lost[1:], False)).only(~lost)
