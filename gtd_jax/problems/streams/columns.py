"""Copies readings into arrays, and names the row, the column and the cause of any fault."""

import math
import re
import reprlib
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
import pandas as pd

from gtd_jax.checks.machine import aligned_zeros, fits_memory

TableOrArray: TypeAlias = pd.DataFrame | pd.Series | np.ndarray
_CELLS_AT_ONCE = 2**20


class Columns(NamedTuple):
    """Numbers [T, ...] in JAX's precision, with the headers that they had, if any."""

    values: np.ndarray
    headers: tuple[str, ...] | None


def read(name: str, data: TableOrArray) -> Columns:
    """Copies an array, a Series or a DataFrame, without a second copy on the way."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(float))
    size = math.prod(data.shape) * dtype.itemsize
    fits_memory(size, f"{name} of shape {data.shape}", "Pass fewer rows or columns")
    headers = _headers(data)
    values = aligned_zeros(data.shape, dtype)
    flat = values.reshape(len(data), -1)
    rows_at_once = max(1, _CELLS_AT_ONCE // flat.shape[1])
    for first in range(0, len(data), rows_at_once):
        part = _as_table(data, slice(first, first + rows_at_once))
        block = flat[first : first + rows_at_once]
        with np.errstate(over="ignore"):
            block[...] = _as_numbers(part).to_numpy(float, na_value=np.nan)
        if not np.isfinite(block).all():
            row, column = np.argwhere(~np.isfinite(block))[0]
            where = f"row {first + row}"
            if not isinstance(data, np.ndarray) and part.index[row] != first + row:
                where += f" ({part.index[row]})"
            where += f", column {headers[column]!r}" if headers else f", column {column}"
            fault = _fault(part.iloc[:, column], row, at_start=first + row == 0)
            raise ValueError(f"{name} must be finite numbers in {dtype}, but {where} {fault}")
    return Columns(values, headers)


def _headers(data: TableOrArray) -> tuple[str, ...] | None:
    if isinstance(data, np.ndarray) or (isinstance(data, pd.Series) and data.name is None):
        return None
    return tuple(str(header).strip() for header in pd.DataFrame(data))


def _as_table(data: TableOrArray, rows: slice) -> pd.DataFrame:
    """Returns some rows as a table, in which a masked value is missing."""
    if not isinstance(data, np.ndarray):
        return pd.DataFrame(data.iloc[rows])
    part = data[rows].reshape(len(data[rows]), -1)
    table = pd.DataFrame(np.ma.getdata(part))
    return table.astype(object).mask(np.ma.getmask(part), None) if np.ma.is_masked(part) else table


def _as_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """Turns what is no number into NaN."""
    if all(dtype.kind in "biuf" for dtype in table.dtypes):
        return table

    def parsed(column: pd.Series) -> pd.Series:
        if column.dtype.kind in "biuf":
            return column
        text = column.astype(str).str.strip().str.casefold().str.replace("\N{MINUS SIGN}", "-")
        return pd.to_numeric(text.replace({"true": "1", "false": "0"}), errors="coerce")

    return table.apply(parsed)


def _fault(cells: pd.Series, row: int, at_start: bool) -> str:
    """Says what is wrong with a cell, and what to do about it."""
    cell = cells.to_numpy(object)[row]
    numbers = _as_numbers(cells.to_frame()).to_numpy(float, na_value=np.nan)[:, 0]
    found = "is masked or missing" if cell is None else f"holds {reprlib.repr(cell)}"
    is_gap = cells.isna().iloc[row] or not str(cell).strip()
    if at_start and cells.isna().all():
        remedy = "The column is empty from the start, so drop it or those rows"
    elif is_gap and at_start:
        remedy = "No reading comes before this gap, so drop the first rows or use DataFrame.bfill"
    elif is_gap:
        remedy = "Fill the gaps first, for example with DataFrame.ffill"
    elif np.isinf(numbers[row]):
        remedy = "Replace that value, or clip the column"
    elif not np.isnan(numbers[row]):
        remedy = "Rescale the column"
    elif re.fullmatch(r"[-+]?[\d.' ]*,[\d,.]+(e[-+]?\d+)?", str(cell).strip(), re.IGNORECASE):
        remedy = "Tell pandas.read_csv what a comma means, with decimal=',' or thousands=','"
    elif re.search(r"\d", str(cell)):
        remedy = "Write it as a plain number, such as -1234.5, or drop the column if it has none"
    elif np.isnan(numbers).all():
        remedy = (
            "The column holds no numbers. Leave it out, or turn it into numbers, for example "
            "with pandas.get_dummies if it holds categories"
        )
    else:
        remedy = (
            "Correct that cell, or drop its row. If it stands for a gap, pass it to "
            "pandas.read_csv in na_values=, and fill the gap"
        )
    return f"{found}. {remedy}"
