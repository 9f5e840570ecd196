"""Finds a stream's observations and cumulants in the arrays and tables that the caller passed."""

import os
import reprlib
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.problems.streams import columns, roles
from gtd_jax.problems.streams.columns import Columns, TableOrArray

_Labelled = pd.DataFrame | pd.Series


@runtime_checkable
class _ArrowTable(Protocol):
    column_names: Sequence[str]

    def __getitem__(self, header: str) -> object: ...


@runtime_checkable
class _OtherTable(Protocol):
    """A table of another library, such as polars."""

    columns: Sequence[str]

    def __getitem__(self, header: str) -> object: ...


class Recording(NamedTuple):
    """The numbers of a stream, [T, ...] and [T] or [T, K]."""

    observations: Columns
    cumulants: Columns


def read(observations: object, cumulants: object, times: object, sensors: object) -> Recording:
    """Reads these arguments of `from_stream`, and checks that the rows are in time order."""
    observed = _as_rows("observations", observations)
    if isinstance(observations, _Labelled | Mapping) and isinstance(cumulants, _Labelled):
        _check_same_index(pd.DataFrame(observed).index, cumulants.index)
    if isinstance(observed, pd.DataFrame):
        observed, signals = _from_table(observed, cumulants, times, sensors)
    else:
        for name, given in ("cumulants", cumulants), ("times", times), ("sensors", sensors):
            if isinstance(given, str) or (name == "sensors" and given is not None):
                raise ValueError(f"{name}={given!r} names columns, but observations is no table")
        if times is None:
            _check_index(observations)
        else:
            _check_times(times, len(observed))
        signals = _own_cumulants(cumulants, checked=times is not None)
    recording = Recording(
        columns.read("observations", observed), columns.read("cumulants", signals)
    )
    shapes = (len(observed),), (len(observed), None)
    advice = ", a row per observation"
    inputs.shaped("cumulants", recording.cumulants.values, *shapes, advice=advice)
    return recording


def _from_table(
    table: pd.DataFrame, cumulants: object, times: object, sensors: object
) -> tuple[TableOrArray, TableOrArray]:
    """Returns the sensors and the cumulants, where the other arguments may name columns."""
    chosen = None if sensors is None else _positions("sensors", sensors, table)
    if isinstance(times, str) and times in table.index.names and times not in table:
        times = table.index.get_level_values(times)
    predicted = _named_columns("cumulants", cumulants, table)
    clocks = _named_columns("times", times, table)
    if predicted and not isinstance(cumulants, pd.Series) and (times is None or clocks):
        table = _without_blank_end(table, clocks)

    last = table.iloc[:, -1]
    if not chosen and last.isna().all() and not roles.is_filler(last):
        raise ValueError(
            f"the last column, {last.name!r}, is empty. If a file's rows end in a separator, "
            "pandas has shifted the columns, so read it with index_col=False. Otherwise drop it"
        )
    if times is None:
        clocks = roles.time_columns(table, chosen or [])
        roles.check_found_times(table.index, [table.iloc[:, k] for k in clocks])
    elif clocks:
        parts = [(f"the column {table.columns[k]!r}", table.iloc[:, k]) for k in clocks]
        roles.check_given_times(parts)
    else:
        _check_times(times, len(table))

    # To predict a column is to call it a reading, unless the whole table is predicted.
    readings = [] if len(predicted) == table.shape[1] > 1 else predicted
    kept = chosen or roles.reading_columns("observations", table, clocks, readings)
    observed = table if kept == list(range(table.shape[1])) else table.iloc[:, kept]
    if isinstance(cumulants, pd.Series) and predicted:
        return observed, cumulants
    if _is_header(cumulants, table):
        return observed, table.iloc[:, predicted[0]]
    known = {*observed, *table.columns[[k for k in readings if k not in clocks]]}
    signals = table.iloc[:, predicted] if predicted else cumulants
    checked = times is not None or bool(predicted)
    return observed, _own_cumulants(signals, checked, known, set(table.columns[clocks]))


def _check_same_index(observed: pd.Index, predicted: pd.Index) -> None:
    if len(observed) == len(predicted) and not observed.equals(predicted):
        raise ValueError(
            "observations and cumulants must have the same index. If their rows belong together "
            "as they are, pass the cumulants as an array"
        )


def _as_rows(name: str, data: object) -> TableOrArray:
    """Makes a DataFrame of whatever has headers, and an array of the rest."""
    rows: TableOrArray
    if isinstance(data, str | os.PathLike):
        raise ValueError(f"{name} must be an array or a table, got {data!r}. Use pandas.read_csv")
    if isinstance(data, _Labelled):
        rows = data
    elif isinstance(data, xr.Dataset):
        raise ValueError(f"{name} is an xarray Dataset. Make a table of it with its to_pandas()")
    elif isinstance(data, xr.DataArray) and data.ndim in (1, 2):
        rows = data.to_pandas()
    elif isinstance(data, Mapping):
        rows = pd.DataFrame(dict(data))
    elif isinstance(data, _ArrowTable | _OtherTable):
        headers = data.column_names if isinstance(data, _ArrowTable) else data.columns
        rows = pd.DataFrame({header: np.asarray(data[header]) for header in headers})
    elif isinstance(data, list) and data and isinstance(data[0], Mapping):
        rows = pd.DataFrame(data)
    else:
        rows = _as_array(name, data)
        if fields := rows.dtype.names:
            rows = pd.DataFrame({field: rows[field] for field in fields})
    if 0 in rows.shape:
        raise ValueError(f"{name} is empty: it has no {'columns' if len(rows) else 'rows'}")
    return rows


def _as_array(name: str, data: object) -> np.ndarray:
    try:
        array = np.ma.asarray(data, order="K")
    except ValueError:
        raise ValueError(f"the rows of {name} must all have one shape") from None
    if not array.ndim:
        raise ValueError(f"{name} must have a row for each time, got {reprlib.repr(data)}")
    return array


def _is_header(given: object, table: pd.DataFrame) -> bool:
    if isinstance(given, tuple):
        return any(isinstance(header, tuple) and given == header for header in table)
    return np.isscalar(given)


def _named_columns(name: str, given: object, table: pd.DataFrame) -> list[int]:
    """Finds the columns that an argument names or is. Values of its own name none."""
    if isinstance(given, pd.Series):
        is_column = list(table).count(given.name) == 1 and given.equals(table[given.name])
        return [_position(name, given.name, table)] if is_column else []
    is_named = _is_header(given, table) or _lists_headers(given, table)
    return _positions(name, given, table) if is_named else []


def _lists_headers(given: object, table: pd.DataFrame) -> bool:
    """Tells a list of headers from a list of values, which has one for each row."""
    if not isinstance(given, list | tuple | range | pd.Index | np.ndarray):
        return False
    if isinstance(given, np.ndarray) and given.ndim != 1:
        return False
    known = set(table)
    is_known = (isinstance(entry, Hashable) and entry in known for entry in given)
    if len(given) == len(table):
        return isinstance(given[0], str) and all(is_known)
    return all(is_known) or (len(given) <= table.shape[1] and isinstance(given[0], str | int))


def _positions(name: str, given: object, table: pd.DataFrame) -> list[int]:
    if isinstance(given, set | frozenset):
        raise ValueError(f"{name} must have an order, so pass a list")
    headers = given if isinstance(given, Iterable) and not _is_header(given, table) else [given]
    if not (positions := [_position(name, header, table) for header in headers]):
        raise ValueError(f"{name} must name at least one column")
    return positions


def _position(name: str, header: object, table: pd.DataFrame) -> int:
    """Finds a header as it is, or else whatever its case and the spaces around it."""

    def plain(text: object) -> str:
        return str(text).strip().casefold()

    found = [k for k, other in enumerate(table) if other == header]
    found = found or [k for k, other in enumerate(table) if plain(other) == plain(header)]
    if len(found) > 1:
        raise ValueError(f"{name} names {header!r}, but {len(found)} columns have it. Rename them")
    if not found:
        raise ValueError(
            f"{name} names the column {header!r}, but the table's headers are "
            f"{str(list(table))[:300]}. If pandas misread a file, pass it sep= or skiprows="
        )
    return found[0]


def _without_blank_end(table: pd.DataFrame, clocks: list[int]) -> pd.DataFrame:
    """Drops the empty rows that a spreadsheet saves below a table. A gap would have a time."""
    if table.iloc[-1].isna().all() and (clocks or roles.time_columns(table, [])):
        filled = np.flatnonzero(table.notna().any(axis=1))
        return table.iloc[: filled.max(initial=0) + 1]
    return table


def _check_times(times: object, rows: int) -> None:
    """Checks times that were given as values, in one column or several."""
    if isinstance(times, pd.Index):
        times = times.to_frame()
    given = pd.DataFrame(_as_rows("times", times))
    if len(given) != rows:
        raise ValueError(f"times has {len(given):,} entries, but observations has {rows:,} rows")
    roles.check_given_times([("times", cells) for _, cells in given.items()])


def _check_index(data: object) -> None:
    """Checks any times that label the rows of a Series or a DataArray."""
    if isinstance(data, pd.Series):
        roles.check_found_times(data.index)
    if isinstance(data, xr.DataArray):
        roles.check_found_times(data.get_index(data.dims[0]))


def _own_cumulants(
    cumulants: object,
    checked: bool,
    reading_headers: Collection[Hashable] = (),
    time_headers: Collection[Hashable] = (),
) -> TableOrArray:
    """Leaves out the cumulants' own times, and checks those unless the order is `checked`."""
    signals = _as_rows("cumulants", cumulants)
    if not isinstance(signals, pd.DataFrame):
        if not checked:
            _check_index(cumulants)
        return signals
    readings = [k for k, header in enumerate(signals) if header in reading_headers]
    clocks = roles.time_columns(signals, readings)
    if not checked:
        roles.check_found_times(signals.index, [signals.iloc[:, k] for k in clocks])
    clocks += [k for k, header in enumerate(signals) if header in time_headers]
    return signals.iloc[:, roles.reading_columns("cumulants", signals, clocks, readings)]


def read_discounts(given: object, cumulants: Columns) -> np.ndarray:
    """Reads one discount, or one for each prediction. Named ones go with their cumulants."""
    rows, *width = cumulants.values.shape
    if isinstance(given, Mapping | pd.Series) and cumulants.headers:
        by_name = {str(header).strip(): discount for header, discount in given.items()}
        if by_name.keys() == set(cumulants.headers) and len(by_name) == len(given):
            given = [by_name[header] for header in cumulants.headers]
    if _varies_by_row(given, rows, width):
        raise ValueError(
            "a discount cannot vary by row. Pass one number, or one for each prediction. For as "
            "many predictions as there are rows, give each its own column of cumulants"
        )
    discounts = inputs.shaped("discounts", inputs.unit_interval("discounts", given), (), (None,))
    if not discounts.size:
        raise ValueError("discounts is empty. Pass one number, or one for each prediction")
    inputs.refuse("discounts", discounts, discounts >= 1, "must be below 1, since a stream goes on")
    if width and discounts.ndim and width[0] not in (1, len(discounts)):
        raise ValueError(
            f"there are {width[0]} cumulants and {len(discounts)} discounts. Each "
            "prediction has one of each, so repeat a cumulant for each of its discounts"
        )
    return discounts


def _varies_by_row(discounts: object, rows: int, width: list[int]) -> bool:
    """Whether discounts are a header, a function, or as many as the rows or the steps."""
    if isinstance(discounts, str) or callable(discounts):
        return True
    if isinstance(discounts, pd.Series) and discounts.index.dtype.kind in "mM":
        return True
    shape = inputs.floats("discounts", discounts).shape
    return bool(shape) and shape[0] > 1 and shape[0] in (rows - 1, rows) and list(shape) != width
