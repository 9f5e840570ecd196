"""Checks that the columns of a log are whole episodes, in the order in which they happened."""

import collections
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
    fillers: Tree = None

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

    def observed_as(self, convert: Callable[..., np.ndarray], *others: Tree) -> "Log":
        """Returns the log with `convert` mapped over its observations, and over `others` too."""

        def converted(observations: Tree) -> Tree:
            return None if observations is None else jax.tree.map(convert, observations, *others)

        changed = self.with_rows(
            observation=converted(self.rows.observation),
            next_observation=converted(self.rows.next_observation),
        )
        return dataclasses.replace(changed, starts=converted(self.starts))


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
    following = cells.in_order_of(columns["observations"], columns["next_observations"])
    starts = cells.in_order_of(columns["observations"], starts)
    columns = {**columns, "next_observations": following}
    log, dtypes = _checked_cells(columns, starts, bool(reset_rows))
    if reset_rows is None and not reset_observations:
        _refuse_reset_rows(log)
    if reset_observations:
        log = _without_truncated_rows(log)
    rows = log.rows
    truncated = np.append(rows.truncated[:-1], True) & ~rows.terminated
    log = log.with_rows(truncated=truncated)
    going_on = np.flatnonzero(~rows.terminated[:-1])
    continues = np.zeros_like(truncated)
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
    # If every row ends an episode, the rows may be shuffled, and their order says nothing.
    if (
        reset_observations is None
        and (suspects := continues & truncated).any()
        and not log.ends.all()
    ):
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


def _in_dtypes(log: Log, logged: Tree) -> Log:
    """Converts to int32 those arrays of an observation that were `logged` as integers or flags."""

    def narrowest(dtype: np.dtype, *arrays: np.ndarray) -> np.dtype:
        if dtype.kind != "f":
            for choice in (dtype if dtype.itemsize < 4 else np.dtype(np.int32), np.dtype(np.int32)):
                if all(_holds(choice, array) for array in arrays):
                    return choice
        return np.dtype(float)

    starts = [] if log.starts is None else [log.starts]
    dtypes = jax.tree.map(
        narrowest, logged, log.rows.observation, log.rows.next_observation, *starts
    )
    log = log.observed_as(lambda x, dtype: x if dtype.kind == "f" else x.astype(np.int32), dtypes)
    joined = np.result_type(*jax.tree.leaves(dtypes))
    return dataclasses.replace(log, dtype=None if joined.kind == "f" else joined)


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Marks the rows that are equal: exactly for whole numbers, and otherwise up to rounding."""
    if all(_holds(np.dtype(np.int32), side) for side in (a, b)):
        return (a == b).all(axis=1)
    return np.isclose(a, b, rtol=1e-5, atol=1e-8).all(axis=1)


def _checked_cells(
    raw_columns: Mapping[str, Tree], starts: Tree, reset_rows: bool
) -> tuple[Log, Tree]:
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
        steps = np.flatnonzero(~empty)
        reset = np.zeros_like(empty)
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
    actions = scalars["actions"]
    mu = scalars.get("behaviour_prob")
    discrete = "must be discrete, numbered from 0, and not continuous"
    inputs.refuse("actions", actions, (actions % 1 != 0) | (actions < 0), discrete)
    if mu is not None:
        wrong = ((mu <= 0) | (mu > 1)) & ~empty
        inputs.refuse("behaviour_prob", mu, wrong, "must lie in (0, 1]")
    observations, next_observations, checked_starts = _observations(
        columns, terminated, empty, starts
    )
    rewards = scalars["rewards"]
    rows = Rows(
        observations, np.int32(actions), rewards, next_observations, terminated, truncated, mu
    )
    dtypes = jax.tree.map(lambda leaf: leaf.dtype, columns["observations"].values)
    return Log(rows, np.arange(len(empty)), checked_starts).only(~empty), dtypes


def _observations(
    columns: Mapping[str, cells.Column], terminated: np.ndarray, empty: np.ndarray, starts: Tree
) -> tuple[Tree, Tree, Tree]:
    """Returns the observations, the next ones and the starts, all finite and of one shape."""
    observations = jax.tree.map(lambda x: np.where(empty, 0, x.T).T, columns["observations"].values)

    def alike(name: str, tree: Tree) -> Tree:
        if len({jax.tree.structure(tree), jax.tree.structure(observations)}) > 1:
            raise ValueError(f"{name} must have the same keys as observations")
        return jax.tree.map(
            lambda x, like: inputs.shaped(name, x, (len(x), *like.shape[1:])), tree, observations
        )

    def filled(leaf: np.ndarray, next_leaf: np.ndarray) -> np.ndarray:
        absent = empty | terminated & (blank | ~np.isfinite(flat(next_leaf)).all(axis=1))
        return inputs.numbers("next_observations", np.where(absent, leaf.T, next_leaf.T).T)

    following, blank = columns["next_observations"]
    following = observations if blank.all() else alike("next_observations", following)
    if starts is not None:
        starts, blank_starts = cells.read("starts", starts)
        if blank_starts.any() or not len(blank_starts):
            raise ValueError("starts must hold one or more observations, and no empty ones")
        starts = jax.tree.map(lambda x: inputs.numbers("starts", x), alike("starts", starts))
    observations = jax.tree.map(lambda x: inputs.numbers("observations", x), observations)
    return observations, jax.tree.map(filled, observations, following), starts


def _refuse_reset_rows(log: Log) -> None:
    """Refuses a log in which the rows after the episodes' ends could stand for resets.

    Gymnasium's vector environments spend that step on the reset. It goes on from the episode's last
    observation, pays nothing, and ends nothing. Where recordings were joined, there is no such row.
    """
    after_end = np.flatnonzero(log.ends[:-1]) + 1
    observations = flat(log.rows.observation)
    continues = _same(flat(log.rows.next_observation)[after_end - 1], observations[after_end])
    idle = after_end[continues & (log.rows.reward[after_end] == 0) & ~log.ends[after_end]]
    # Rows that all leave from where the log began are the first steps of their episodes.
    if 2 * len(idle) > len(after_end) and not _same(observations[:1], observations[idle]).all():
        raise ValueError(
            f"row {log.numbers[idle[0]]}, like most rows after an episode's end, could be the "
            "filler of a next-step auto-reset. Pass reset_rows=True to leave these out, or "
            "reset_rows=False if they are real steps. Drop them before you join several recordings"
        )


def _refuse_reset_observations(log: Log, suspects: np.ndarray) -> None:
    """Refuses a log whose truncated rows could hold the start of the next episode.

    The `suspects` are the truncated rows that the next row goes on from. One passes if its action
    always leads there in other rows. It also passes if its action sometimes does, and an episode
    that met the same time limit ends where none starts. The length matters, because the last row of
    each of several joined recordings is truncated without a reset.
    """
    observations = flat(log.rows.observation)
    choices = [row.tobytes() for row in np.column_stack([observations, log.rows.action])]
    following = [row.tobytes() for row in flat(log.rows.next_observation)]
    successors = collections.defaultdict(set)
    for row in np.flatnonzero(~log.ends):
        successors[choices[row]].add(following[row])
    lengths = np.diff(np.flatnonzero(log.ends), prepend=-1)
    length_at = dict(zip(np.flatnonzero(log.ends), lengths, strict=True))
    starts = {row.tobytes() for row in observations[np.roll(log.ends, 1)]}
    truncated = np.flatnonzero(log.rows.truncated)
    limits = {length_at[row] for row in truncated if following[row] not in starts}
    for row in np.flatnonzero(suspects):
        seen = successors[choices[row]]
        if following[row] not in seen or (len(seen) > 1 and length_at[row] not in limits):
            raise ValueError(
                f"the truncated row {log.numbers[row]} leads to the next episode's first "
                "observation. Pass reset_observations=False if truncated rows hold their real next "
                "observations, as in a stream that was cut into pieces. If they hold those from "
                "after an auto-reset, pass reset_observations=True to leave them out"
            )


def _without_truncated_rows(log: Log) -> Log:
    """Drops truncated rows, whose next observations are lost, and truncates the rows before."""
    rows = log.rows
    lost = rows.truncated & ~rows.terminated
    if lost.all():
        raise ValueError("every row of the log is truncated, so reset_observations leaves none")
    return log.with_rows(truncated=np.append(lost[1:], False)).only(~lost)
