"""Tells a table's readings from its times and its row labels, and refuses where that is unclear."""

import re
from collections.abc import Collection, Hashable, Sequence

import numpy as np
import pandas as pd

from gtd_jax.problems.streams import times

_TIME_HEADERS = {"time", "times", "timestamp", "datetime", "date"}
_UNITS = {"s", "sec", "secs", "seconds", "ms", "us", "ns", "min", "h", "utc", "local", "unix"}
_CALENDAR = {"year", "month", "day", "hour", "minute", "second"}
# These words may also name a reading, so they only count if the column never turns back.
_CLOCK_WORDS = {
    *_TIME_HEADERS,
    *_CALENDAR,
    *(f"{unit}s" for unit in _CALENDAR),
    *("t", "ts", "sec", "secs", "ms", "millis", "micros", "stamp", "epoch", "unix", "utc"),
    *("elapsed", "uptime", "clock", "tick", "ticks", "step", "timestep", "frame", "sample"),
}
_LABEL_WORDS = {"index", "idx", "id", "row", "record", "seq", "sequence"}
# The headers that pandas, polars and pyarrow give to an index that has no name.
_SAVED_INDEX = r"(Unnamed: \d+(\.\d+)?|__index_level_\d+__|)"
_RESET_INDEX = "index", "level_0"  # from reset_index, but a reading may be called so too
_UNIX_TIME = 10**9  # in seconds, reached in 2001


def _words(header: Hashable) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(header))
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def _names_time(header: Hashable) -> bool:
    """Whether a header says "time" or the like, and at most a unit besides."""
    bare = re.sub(r"\(.*\)|\[.*\]", "", header) if isinstance(header, str) else header
    return "".join(word for word in _words(bare) if word not in _UNITS) in _TIME_HEADERS


def _is_saved_index(header: Hashable) -> bool:
    return bool(re.fullmatch(_SAVED_INDEX, str(header).strip()))


def _numbers(cells: pd.Series) -> np.ndarray:
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
    return np.where(np.isinf(numbers), np.nan, numbers)


def _is_unix_time(cells: pd.Series) -> bool:
    return cells.dtype.kind in "iuf" and bool((cells >= _UNIX_TIME).all())


def _is_time_column(cells: pd.Series) -> bool:
    if _is_saved_index(cells.name) and _is_unix_time(cells):
        return True
    return _names_time(cells.name) or times.holds_times(cells)


def _is_time_index(level: pd.Series) -> bool:
    """Small whole numbers only label the rows, unless their name says otherwise."""
    if level.dtype.kind == "f":
        return not (level % 1 == 0).all() or _is_time_index(level.astype("int64"))
    if level.dtype.kind in "iu" and _CLOCK_WORDS.intersection(_words(level.name)):
        return True
    return _is_time_column(level) or _is_unix_time(level)


def is_filler(cells: pd.Series) -> bool:
    """Whether a column is the row labels of a saved table, or comes from a trailing separator."""
    if cells.name in _RESET_INDEX and cells.dtype.kind in "iu":
        is_range = cells.max() - cells.min() == len(cells) - 1
        return bool(cells.is_unique and cells.notna().all() and is_range)
    if not _is_saved_index(cells.name):
        return False
    return cells.isna().all() or (cells.is_unique and bool((_numbers(cells) % 1 == 0).all()))


def _is_doubtful(cells: pd.Series, is_first: bool, ends: np.ndarray) -> bool:
    """Whether a column could be a clock or a counter as well as a reading."""
    is_reset_index = cells.name in _RESET_INDEX and cells.dtype.kind in "iu"
    if _names_time(cells.name) or _is_saved_index(cells.name) or is_reset_index:
        return True
    is_named = (_CLOCK_WORDS | _LABEL_WORDS).intersection(_words(cells.name))
    if not (is_named or is_first or _is_unix_time(cells.iloc[:1])):
        return False
    numbers = _numbers(cells)
    steps = np.diff(numbers)[~ends[:-1]]
    if not steps.any() or not ((steps >= 0).all() or (steps <= 0).all()):
        return False
    counts_rows = cells.dtype.kind in "iu" and (abs(steps) == 1).all()
    return bool(is_named or counts_rows or numbers.min() >= _UNIX_TIME)


def _index_name(level: pd.Series) -> str:
    return "the index" if level.name is None else f"the index {level.name!r}"


def _dates_first(parts: Sequence[times.Times]) -> list[times.Times]:
    return sorted(parts, key=lambda part: not (part.has_dates or "date" in _words(part.name)))


def check_given_times(parts: Sequence[tuple[str, pd.Series]], ends: np.ndarray) -> None:
    """Checks the order of the times that the caller named, which together make one time."""
    times.check_order(_dates_first([times.read(name, cells) for name, cells in parts]), ends)


def check_found_times(index: pd.Index, ends: np.ndarray, columns: Sequence[pd.Series] = ()) -> None:
    """Checks the order of these columns of times, and of any times in the index."""
    levels = [pd.Series(index.get_level_values(k)) for k in range(index.nlevels)]
    found = [times.read(_index_name(level), level) for level in levels if _is_time_index(level)]
    found += [times.read(f"the column {cells.name!r}", cells) for cells in columns]
    if not found:
        return
    first, *others = _dates_first(found)
    advice = ". If the times are elsewhere, pass times="
    if any(cells.dtype.kind in "iuf" for cells in columns):
        advice += ", and list the columns that are readings in sensors="
    times.check_order([first, *others], ends, advice)
    for part in others:
        # Numbers that break no tie may be a reading, such as the time that something took.
        if part.has_dates or (part.cells.dtype.kind in "iuf" and first.values.is_unique):
            times.check_order([part], ends, f". The times of {first.name} are in order{advice}")


def time_columns(table: pd.DataFrame, readings: Collection[int]) -> list[int]:
    """Returns the positions of the columns of times, apart from those known to be `readings`."""
    columns = enumerate(cells for _, cells in table.items())
    return [k for k, cells in columns if k not in readings and _is_time_column(cells)]


def reading_columns(
    name: str,
    table: pd.DataFrame,
    clocks: Collection[int],
    readings: Collection[int],
    ends: np.ndarray,
) -> list[int]:
    """Returns the positions of the columns that hold readings.

    `clocks` are the positions of the times that are checked, and of columns with another role.
    `readings` are those of the columns that the caller has shown to be readings. A clock may begin
    anew after each of the `ends`.
    """
    kept = []
    doubtful = []
    has_calendar = {"year", "month", "day"} <= {"".join(_words(header)) for header in table}
    for position, (header, cells) in enumerate(table.items()):
        is_clock = position in clocks or times.holds_times(cells)
        is_spare = is_filler(cells) or (_names_time(header) and cells.is_monotonic_increasing)
        if is_clock or is_spare:
            continue
        kept.append(position)
        in_calendar = has_calendar and "".join(_words(header)) in _CALENDAR
        if position not in readings and (in_calendar or _is_doubtful(cells, position == 0, ends)):
            doubtful.append(header)
    if doubtful:
        remedy = "list the columns that are readings in sensors="
        if name == "cumulants":
            remedy = "pass the cumulants as an array"
        raise ValueError(
            f"the columns {doubtful} of {name} may be times or row numbers, and no readings. If "
            f"they are, drop them or list them in times=. Otherwise {remedy}"
        )
    if not kept:
        raise ValueError(
            f"{name} has no readings, since its columns {list(table)} hold times or row numbers. "
            "If pandas misread a file, pass it sep= or skiprows="
        )
    return kept
