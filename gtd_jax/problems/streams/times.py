"""Reads times of any dtype, and refuses rows that are not in their order."""

import re
import reprlib
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

_DAY = 86_400  # seconds
_CLOCK = r"(?i)^(\d+):(\d\d?(?:\.\d+)?)(?::(\d\d?(?:\.\d+)?))?\s*(?:([ap])\.?m\.?)?$"
_DURATION = r"(?i)-?\d+ days?\b|P[\dT]|[\d.]+ ?[a-z]+$"
_YEAR_LAST = r"(?<![\d:./-])(\d\d?)[./-](\d\d?)[./-](\d{4}|\d\d)(?!\d)"
# pandas would also read "1,5" and "5 m" as times, but those are readings that were not parsed.
_LIKE_A_TIME = r"(?i)\d:\d\d|\d[./-]\w+[./-]\d|^\d{4}(-\d\d|Q\d)$|[a-z]{3}.*\d{4}|^\d+ days?\b"


class Times(NamedTuple):
    """A column of times: its name in messages, its cells, and values that can be compared."""

    name: str
    cells: pd.Series
    values: pd.Series
    is_clock: bool

    @property
    def has_dates(self) -> bool:
        return self.values.dtype.kind == "M" or isinstance(self.values.dtype, pd.PeriodDtype)


def _has_time_dtype(cells: pd.Series) -> bool:
    return cells.dtype.kind in "mM" or isinstance(cells.dtype, pd.PeriodDtype)


def holds_times(cells: pd.Series) -> bool:
    """Whether the cells are dates, times of day or durations, by their dtype or the first one."""
    if _has_time_dtype(cells):
        return True
    if cells.dtype.kind in "biufc" or cells.isna().all():
        return False
    first = _as_text(cells.dropna().iloc[:1])
    return bool(re.search(_LIKE_A_TIME, first.iloc[0])) and _parsed(first).notna().all()


def read(name: str, cells: pd.Series) -> Times:
    """Parses a column of times, and refuses one that is missing or unreadable."""
    cells = cells.reset_index(drop=True)
    if (missing := cells.isna().to_numpy()).any():
        raise ValueError(
            f"row {missing.argmax()} of {name} holds no time. Fill it in, or drop that row. A "
            "file's row of units is best left out with the skiprows= of pandas.read_csv"
        )
    values = cells
    is_clock = False
    if cells.dtype.kind == "f":
        values = pd.Series(cells.to_numpy(float))  # pyarrow's NaN does not count as missing
    elif cells.dtype.kind not in "iu" and not _has_time_dtype(cells):
        text = _as_text(cells)
        values = _parsed(text)
        is_clock = bool(re.match(_CLOCK, text[0]))
    if (unread := values.isna().to_numpy()).any():
        row = unread.argmax()
        rule = f"no time in the format of row 0, {cells[0]!r}" if row else "no time"
        raise ValueError(
            f"row {row} of {name} holds {reprlib.repr(cells[row])}, which is {rule}. Correct or "
            "drop that row, or convert the column with pandas.to_datetime or pandas.to_numeric"
        )
    return Times(name, cells, values, is_clock)


def _as_text(cells: pd.Series) -> pd.Series:
    """Python's own strings, since pyarrow's have other regular expressions and another NaN."""
    return pd.Series([str(cell).strip() for cell in cells], dtype=object)


def _parsed(text: pd.Series) -> pd.Series:
    """Reads all cells in the format of the first. Those that do not fit it become missing."""
    first = text.iloc[0]
    if re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", first, re.IGNORECASE) and first.count(".") < 2:
        return pd.to_numeric(text, errors="coerce")
    if re.match(_CLOCK, first):
        return _seconds(text)
    if re.match(_DURATION, first):
        return pd.to_timedelta(text, errors="coerce")
    if re.search(_YEAR_LAST, first):
        return _day_or_month_first(text)
    return _dates(text)


def _seconds(text: pd.Series) -> pd.Series:
    """Reads a clock or a stopwatch. Taking minutes and seconds for hours keeps their order."""
    parts = text.str.extract(_CLOCK)
    hours, minutes, seconds = (parts[k].astype(float) for k in range(3))
    hours = hours.where(parts[3].isna(), hours % 12 + 12 * parts[3].isin(["p", "P"]))
    if seconds.notna().any() and seconds.isna().iloc[0] and minutes.iloc[0] % 1:
        # A stopwatch that goes from 59:59.9 to 1:00:00.0.
        return (60 * hours + minutes).where(seconds.isna(), 3600 * hours + 60 * minutes + seconds)
    return 3600 * hours + 60 * minutes + seconds.fillna(0)


def _dates(text: pd.Series) -> pd.Series:
    """Reads dates that begin with the year or spell the month, and so have one meaning."""
    dates = pd.to_datetime(text, errors="coerce", format="ISO8601", utc=True)
    if dates.notna().all():
        return dates
    with warnings.catch_warnings(action="ignore"):  # of names of time zones
        unambiguous = text.mask(text.str.extract(_YEAR_LAST)[0].notna())
        return pd.to_datetime(unambiguous, errors="coerce", format="mixed", utc=True)


def _day_or_month_first(text: pd.Series) -> pd.Series:
    """Takes the reading that fits more cells, and of two that fit all, the one in better order."""
    parts = text.str.extract(_YEAR_LAST)
    days = parts[0].str.cat(parts[[1, 2]], sep="/")
    year = "%Y" if len(parts[2].iloc[0]) == 4 else "%y"
    without_date = text.str.replace(_YEAR_LAST, "", regex=True)
    clock = without_date.str.replace(r"^\D+", "", regex=True)  # a weekday or a separator
    since_midnight = _dates(("2000-01-01 " + clock).str.strip()) - pd.Timestamp("2000", tz="UTC")
    readings = [
        pd.to_datetime(days, errors="coerce", format=f"{order}/{year}", utc=True) + since_midnight
        for order in ("%m/%d", "%d/%m")
    ]
    return min(readings, key=lambda dates: (dates.isna().sum(), (dates < dates.shift()).sum()))


def _steps(times: Times) -> np.ndarray:
    """The sign of the step from each row to the next."""
    ranks, _ = pd.factorize(times.values, sort=True)
    return np.sign(np.diff(ranks))


def _passes_midnight(clock: Times) -> np.ndarray:
    """Finds the steps back that would be steps of the usual size into the next day."""
    steps = np.diff(clock.values)
    return (steps < 0) & (steps + _DAY <= 2 * steps.max(initial=0)) & (clock.values.max() < _DAY)


def check_order(parts: Sequence[Times], ends: np.ndarray, advice: str = "") -> None:
    """Refuses times that go back. Each part orders the rows in which the earlier parts are equal.

    Equal times pass, as from a coarse clock, and so does any time after one of the `ends`.
    """
    steps = _steps(parts[0])
    if parts[0].is_clock:
        steps[_passes_midnight(parts[0]) & (np.median(steps if len(steps) else 0) >= 0)] = 1
    for part in parts[1:]:
        steps = np.where(steps == 0, _steps(part), steps)
    steps[ends[:-1]] = 0
    if not (steps < 0).any():
        return
    row = (steps < 0).argmax() + 1
    later, earlier = (" ".join(str(part.cells[k]) for part in parts) for k in (row, row - 1))
    if not (steps > 0).any():
        remedy = "The newest row is first, so reverse the rows with [::-1]"
    elif parts[0].is_clock:
        remedy = "These times have no dates. Add those if a new day begins there, or sort the rows"
    else:
        remedy = (
            "Sort the rows by their time, unless the clock was set back there. If another "
            "recording begins there, mark the row before it in ends="
        )
    raise ValueError(
        f"the rows must be in time order, but row {row} of "
        f"{' and '.join(part.name for part in parts)} is {later}, after {earlier}. {remedy}{advice}"
    )
