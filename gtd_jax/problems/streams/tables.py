"""Finds a stream's observations and cumulants in the arrays and tables that the caller passed."""

import os
import reprlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.problems.streams import columns, roles
from gtd_jax.problems.streams.columns import Columns, Rows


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
    table = observed if isinstance(observed, pd.DataFrame) else None
    clocks = _positions("times", times, table, len(observed))
    chosen = _positions("sensors", sensors, table)
    predicted = _positions("cumulants", cumulants, table, len(observed))

    if times is not None and clocks is None:
        _check_times(times, len(observed))
    if table is None:
        _check_index(observations, times)
    else:
        if predicted is None and _is_column_of(table, cumulants):
            predicted = _positions("cumulants", pd.Series(cumulants).name, table)
        if clocks is None and _is_column_of(table, times):
            clocks = _positions("times", pd.Series(times).name, table)
        kept = _sensor_columns(table, times is not None, clocks, chosen, predicted or [])
        observed = table if kept == list(range(table.shape[1])) else table.iloc[:, kept]

    if table is not None and predicted is not None:
        if len(predicted) == table.shape[1] > 1:  # all that the table has to predict
            predicted = [position for position in predicted if position in kept]
        is_one = isinstance(cumulants, pd.Series) or _is_header(cumulants, table)
        signals: Rows = table.iloc[:, predicted[0] if is_one else predicted]
    else:
        signals = _own_cumulants(cumulants, observed, table, times)

    recording = Recording(
        columns.read("observations", observed), columns.read("cumulants", signals)
    )
    shapes = (len(observed),), (len(observed), None)
    inputs.shaped(
        "cumulants", recording.cumulants.values, *shapes, advice=", a row per observation"
    )
    return recording


def _as_rows(name: str, data: object) -> Rows:
    """Makes a DataFrame of whatever has headers, and an array of the rest."""
    rows: Rows
    if isinstance(data, str | os.PathLike):
        raise ValueError(f"{name} must be an array or a table, got {data!r}. Use pandas.read_csv")
    if isinstance(data, pd.DataFrame | pd.Series):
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


def _is_header(given: object, table: pd.DataFrame | None) -> bool:
    if isinstance(given, tuple):
        return table is not None and any(given == header for header in table)
    return isinstance(given, str | int | np.integer)


def _is_column_of(table: pd.DataFrame, given: object) -> bool:
    if not isinstance(given, pd.Series):
        return False
    return list(table).count(given.name) == 1 and given.equals(table[given.name])


def _positions(
    name: str, given: object, table: pd.DataFrame | None, rows: int | None = None
) -> list[int] | None:
    """Finds the columns that an argument names. None means that it has values, for `rows` rows."""
    if given is None:
        return None
    if table is None:
        if rows is None or isinstance(given, str):
            raise ValueError(f"{name}={given!r} names columns, but observations is no table")
        return None
    if _is_header(given, table) or not isinstance(given, Iterable):
        return [_position(name, given, table)]
    if rows is not None and not _lists_headers(given, table):
        return None
    if not (positions := [_position(name, header, table) for header in given]):
        raise ValueError(f"{name} must name at least one column")
    return positions


def _lists_headers(given: object, table: pd.DataFrame) -> bool:
    """Tells a list of headers from a list of values, which has one for each row."""
    if not isinstance(given, list | tuple | range | pd.Index | np.ndarray) or np.isscalar(given):
        return False
    known = set(table)
    is_known = (isinstance(entry, Hashable) and entry in known for entry in given)
    if len(given) == len(table):
        return isinstance(given[0], str) and all(is_known)
    return all(is_known) or (len(given) <= table.shape[1] and isinstance(given[0], str | int))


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


def _check_times(times: object, rows: int) -> None:
    """Checks times that were given as values, in one column or several."""
    given = pd.DataFrame(times if isinstance(times, pd.Index) else _as_rows("times", times))
    if len(given) != rows:
        raise ValueError(f"times has {len(given):,} entries, but observations has {rows:,} rows")
    roles.check_given_times([("times", cells) for _, cells in given.items()])


def _check_index(data: object, times: object) -> None:
    """Checks the times that label the rows of a Series or a DataArray, unless others are given."""
    if times is None and isinstance(data, pd.Series):
        roles.check_found_times(data.index)
    if times is None and isinstance(data, xr.DataArray):
        roles.check_found_times(data.get_index(data.dims[0]))


def _sensor_columns(
    table: pd.DataFrame,
    has_times: bool,
    clocks: list[int] | None,
    chosen: list[int] | None,
    predicted: list[int],
) -> list[int]:
    """Checks the order of a table's rows, and returns the positions of its sensors."""
    if not has_times:
        clocks = roles.time_columns(table, chosen or [])
        roles.check_found_times(table.index, [table.iloc[:, k] for k in clocks])
    elif clocks:
        parts = [(f"the column {table.columns[k]!r}", table.iloc[:, k]) for k in clocks]
        roles.check_given_times(parts)
    if chosen:
        return chosen
    # To predict a column is to call it a reading, unless the whole table is predicted.
    readings = [] if len(predicted) == table.shape[1] > 1 else predicted
    return roles.reading_columns("observations", table, clocks or [], readings)


def _own_cumulants(
    cumulants: object, observed: Rows, table: pd.DataFrame | None, times: object
) -> Rows:
    """Reads cumulants that were given as values. They may have times of their own."""
    signals = _as_rows("cumulants", cumulants)
    if not isinstance(signals, np.ndarray) and not isinstance(observed, np.ndarray):
        if len(signals) == len(observed) and not signals.index.equals(observed.index):
            raise ValueError(
                "observations and cumulants must have the same index. If their rows belong "
                "together as they are, pass the cumulants as an array"
            )
    elif not isinstance(signals, pd.DataFrame):
        _check_index(cumulants, times)
    if not isinstance(signals, pd.DataFrame):
        return signals
    sensors = set(observed) if isinstance(observed, pd.DataFrame) else set()
    readings = [k for k, header in enumerate(signals) if header in sensors]
    clocks = roles.time_columns(signals, readings)
    if times is None:
        roles.check_found_times(signals.index, [signals.iloc[:, k] for k in clocks])
    elif table is not None:
        named = table.columns[_positions("times", times, table, len(table)) or []]
        clocks += [k for k, header in enumerate(signals) if header in named]
    if signals.shape[1] == 1:
        return signals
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
