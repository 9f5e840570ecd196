"""Reads the arrays and tables of a stream, and names the row and the column of any fault."""

import reprlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from gtd_jax.checks.machine import aligned_zeros

_TIME_HEADERS = "time", "times", "timestamp", "datetime", "date"
_ROWS_AT_ONCE = 2**14


class Columns(NamedTuple):
    """Numbers [T, ...] in JAX's precision, with the headers that they had, if any."""

    values: np.ndarray
    headers: list[str] | None


def time_header(table: pd.DataFrame) -> Hashable | None:
    """Finds the first column that holds times, by its dtype or its header."""
    for header, dtype in table.dtypes.items():
        if dtype.kind in "mM" or str(header).strip().casefold() in _TIME_HEADERS:
            return header
    return None


def check_order(name: str, times: Any, rows: int) -> None:
    """Refuses times that are missing or go back. Equal times pass, as from a coarse clock."""
    given = pd.Series(times).reset_index(drop=True)
    if len(given) != rows:
        raise ValueError(f"{name} has {len(given):,} entries, but observations has {rows:,} rows")
    times = given
    if given.dtype.kind not in "iufmM":
        times = pd.to_numeric(given, errors="coerce")
        if times.isna().iloc[0]:
            times = pd.to_datetime(given.astype(str), errors="coerce", format="mixed", utc=True)
    if (missing := times.isna().to_numpy()).any():
        row = missing.argmax()
        raise ValueError(f"row {row} of {name} holds no time, but {reprlib.repr(given[row])}")
    if (back := (times < times.shift()).to_numpy(bool, na_value=False)).any():
        row = back.argmax()
        raise ValueError(
            f"the rows must be in time order, but row {row} of {name} is {given[row]}, after "
            f"{given[row - 1]}. Sort the rows by their time"
        )


def read(name: str, data: Any) -> Columns:
    """Copies an array, a Series or a DataFrame, without a second copy on the way."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    if isinstance(data, pd.Series):
        values, headers = read(name, data.to_frame())
        return Columns(values[:, 0], None if data.name is None else headers)
    if isinstance(data, pd.DataFrame):
        table, headers = data, [str(header) for header in data.columns]
        shape = table.shape
    else:
        try:
            array = np.asarray(data)
        except ValueError:
            raise ValueError(f"the rows of {name} must all have one shape") from None
        if not array.ndim:
            raise ValueError(f"{name} must have a row for each time, got {reprlib.repr(data)}")
        shape, headers = array.shape, None
        table = pd.DataFrame(
            array.reshape(len(array), array.size // max(len(array), 1)), copy=False
        )
    if 0 in shape:
        raise ValueError(f"{name} is empty, with shape {shape}")
    values = aligned_zeros(table.shape, dtype)
    for first in range(0, len(table), _ROWS_AT_ONCE):
        part, block = table.iloc[first : first + _ROWS_AT_ONCE], values[first:][:_ROWS_AT_ONCE]
        with np.errstate(over="ignore"):
            block[...] = _as_numbers(part).to_numpy(float, na_value=np.nan)
        if not np.isfinite(block).all():
            row, column = np.argwhere(~np.isfinite(block))[0]
            label = part.index[row]
            where = f"row {first + row}" + f" ({label})" * bool(label != first + row)
            where += f", column {headers[column]!r}" if headers else f", column {column}"
            raise ValueError(
                f"{name} must be finite numbers in {dtype}, but {where} holds "
                f"{reprlib.repr(part.to_numpy(object)[row, column])}. Fill the gaps first, for "
                "example with DataFrame.ffill"
            )
    return Columns(values.reshape(shape), headers)


def _as_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """Turns what is no number into NaN."""
    if all(dtype.kind in "biuf" for dtype in table.dtypes):
        return table

    def parsed(column: pd.Series) -> pd.Series:
        if column.dtype.kind in "biuf":
            return column
        text = column.astype(str).str.strip().str.casefold()
        return pd.to_numeric(text.replace({"true": "1", "false": "0"}), errors="coerce")

    return table.apply(parsed)
