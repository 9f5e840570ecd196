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
    """A stream's numbers. `ends` is [T], `observations` [T, ...], the rest [T] or [T, K]."""

    observations: Columns
    cumulants: Columns
    ends: np.ndarray
    row_discounts: Columns | None = None
    ratios: Columns | None = None


def read(
    observations: object, cumulants: object, times: object, sensors: object, **by_row: object
) -> Recording:
    """Reads these arguments of `from_stream`, and checks that the rows are in time order.

    `by_row` has the arguments `row_discounts`, `ratios` and `ends`.
    """
    observed = _as_rows("observations", observations)
    by_row = {name: given for name, given in by_row.items() if given is not None}
    for name, given in {"cumulants": cumulants, **by_row}.items():
        if isinstance(observations, _Labelled | Mapping) and isinstance(given, _Labelled):
            _check_same_index(name, pd.DataFrame(observed).index, given.index)
    if isinstance(observed, pd.DataFrame):
        return _from_table(observed, cumulants, times, sensors, by_row)
    for name, given in {
        "cumulants": cumulants,
        "times": times,
        "sensors": sensors,
        **by_row,
    }.items():
        if isinstance(given, str) or (name == "sensors" and given is not None):
            raise ValueError(f"{name}={given!r} names columns, but observations is no table")
    ends = _read_ends(by_row.pop("ends", None), len(observed))
    if times is None:
        _check_index(observations, ends)
    else:
        _check_times(times, ends)
    signals = _own_cumulants(cumulants, ends, checked=times is not None)
    return _recording(observed, signals, ends, by_row)


def _recording(
    observed: TableOrArray, signals: TableOrArray, ends: np.ndarray, by_row: Mapping[str, object]
) -> Recording:
    observations = columns.read("observations", observed)
    cumulants = _for_each_row("cumulants", signals, len(ends))
    factors = {name: _for_each_row(name, given, len(ends)) for name, given in by_row.items()}
    for name, (values, _) in factors.items():
        inputs.refuse(name, values, values < 0, "must not be negative")
        if name == "row_discounts":
            inputs.refuse(name, values, values > 1, "must be at most 1")
    return Recording(observations, cumulants, ends, **factors)


def _for_each_row(name: str, given: object, rows: int) -> Columns:
    numbers = columns.read(name, _as_rows(name, given))
    inputs.shaped(name, numbers.values, (rows,), (rows, None), advice=", a row per observation")
    return numbers


def _read_ends(given: object, rows: int) -> np.ndarray:
    """Says for each row whether it is the last of a recording, as the last of all always is."""
    is_last = np.arange(rows) == rows - 1
    if given is None:
        return is_last
    flags = columns.read("ends", _as_rows("ends", given)).values
    inputs.shaped("ends", flags, (rows,), (rows, 1), advice=", a flag for each row")
    rule = "must be true on the last row of each recording, and false elsewhere"
    inputs.refuse("ends", flags, (flags != 0) & (flags != 1), rule)
    return is_last | (flags.ravel() == 1)


def _from_table(
    table: pd.DataFrame,
    cumulants: object,
    times: object,
    sensors: object,
    by_row: dict[str, object],
) -> Recording:
    """Reads a table, whose columns the other arguments may name."""
    chosen = None if sensors is None else _positions("sensors", sensors, table)
    if isinstance(times, str) and times in table.index.names and times not in table:
        times = table.index.get_level_values(times)
    predicted = _named_columns("cumulants", cumulants, table)
    clocks = _named_columns("times", times, table)
    if predicted and not isinstance(cumulants, pd.Series) and (times is None or clocks):
        table = _without_blank_end(table, clocks)

    taken: list[int] = []
    for name, given in by_row.items():
        parts = (
            [cells for _, cells in given.items()] if isinstance(given, pd.DataFrame) else [given]
        )
        named = [k for part in parts for k in _named_columns(name, part, table)]
        taken += named
        if named and not isinstance(given, _Labelled):
            by_row[name] = table.iloc[:, named[0] if _is_header(given, table) else named]
    ends = _read_ends(by_row.pop("ends", None), len(table))

    last = table.iloc[:, -1]
    if not chosen and last.isna().all() and not roles.is_filler(last):
        raise ValueError(
            f"the last column, {last.name!r}, is empty. If a file's rows end in a separator, "
            "pandas has shifted the columns, so read it with index_col=False. Otherwise drop it"
        )
    if times is None:
        clocks = roles.time_columns(table, chosen or [])
        roles.check_found_times(table.index, ends, [table.iloc[:, k] for k in clocks])
    elif clocks:
        given_times = [(f"the column {table.columns[k]!r}", table.iloc[:, k]) for k in clocks]
        roles.check_given_times(given_times, ends)
    else:
        _check_times(times, ends)

    # To predict a column is to call it a reading, unless the whole table is predicted.
    readings = [] if len(predicted) == table.shape[1] > 1 else predicted
    kept = chosen or roles.reading_columns("observations", table, clocks + taken, readings, ends)
    observed = table if kept == list(range(table.shape[1])) else table.iloc[:, kept]
    if isinstance(cumulants, pd.Series) and predicted:
        return _recording(observed, cumulants, ends, by_row)
    if _is_header(cumulants, table):
        return _recording(observed, table.iloc[:, predicted[0]], ends, by_row)
    known = {*observed, *table.columns[[k for k in readings if k not in clocks]]}
    signals = table.iloc[:, predicted] if predicted else cumulants
    checked = times is not None or bool(predicted)
    left_out = set(table.columns[clocks + taken if cumulants is table else clocks])
    return _recording(
        observed, _own_cumulants(signals, ends, checked, known, left_out), ends, by_row
    )


def _check_same_index(name: str, observed: pd.Index, other: pd.Index) -> None:
    if len(observed) == len(other) and not observed.equals(other):
        raise ValueError(
            f"observations and {name} must have the same index. If their rows belong together "
            f"as they are, pass the {name} as an array"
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


def _check_times(times: object, ends: np.ndarray) -> None:
    """Checks times that were given as values, in one column or several."""
    if isinstance(times, pd.Index):
        times = times.to_frame()
    given = pd.DataFrame(_as_rows("times", times))
    if len(given) != (rows := len(ends)):
        raise ValueError(f"times has {len(given):,} entries, but observations has {rows:,} rows")
    roles.check_given_times([("times", cells) for _, cells in given.items()], ends)


def _check_index(data: object, ends: np.ndarray) -> None:
    """Checks any times that label the rows of a Series or a DataArray."""
    if isinstance(data, pd.Series):
        roles.check_found_times(data.index, ends)
    if isinstance(data, xr.DataArray):
        roles.check_found_times(data.get_index(data.dims[0]), ends)


def _own_cumulants(
    cumulants: object,
    ends: np.ndarray,
    checked: bool,
    reading_headers: Collection[Hashable] = (),
    left_out: Collection[Hashable] = (),
) -> TableOrArray:
    """Leaves out the cumulants' own times, and checks those unless the order is `checked`."""
    signals = _as_rows("cumulants", cumulants)
    if len(signals) != len(ends):
        return signals  # it is refused for its shape
    if not isinstance(signals, pd.DataFrame):
        if not checked:
            _check_index(cumulants, ends)
        return signals
    readings = [k for k, header in enumerate(signals) if header in reading_headers]
    clocks = roles.time_columns(signals, readings)
    if not checked:
        roles.check_found_times(signals.index, ends, [signals.iloc[:, k] for k in clocks])
    clocks += [k for k, header in enumerate(signals) if header in left_out]
    return signals.iloc[:, roles.reading_columns("cumulants", signals, clocks, readings, ends)]


def read_discounts(given: object, recording: Recording) -> np.ndarray:
    """Reads one discount, or one for each prediction. Named ones go with their cumulants."""
    cumulants = recording.cumulants
    rows, *width = cumulants.values.shape
    if given is None:
        if recording.row_discounts is None:
            raise ValueError("a stream needs discounts, or row_discounts= with one for each row")
        return np.ones(())
    if isinstance(given, Mapping | pd.Series) and cumulants.headers:
        by_name = {str(header).strip(): discount for header, discount in given.items()}
        if by_name.keys() == set(cumulants.headers) and len(by_name) == len(given):
            given = [by_name[header] for header in cumulants.headers]
    if _varies_by_row(given, rows, width):
        raise ValueError(
            "discounts cannot vary by row. Pass those that do as row_discounts=. For as many "
            "predictions as there are rows, give each its own column of cumulants"
        )
    discounts = inputs.shaped("discounts", inputs.unit_interval("discounts", given), (), (None,))
    if not discounts.size:
        raise ValueError("discounts is empty. Pass one number, or one for each prediction")
    if recording.row_discounts is None:
        rule = "must be below 1, since a stream goes on"
        inputs.refuse("discounts", discounts, discounts >= 1, rule)
    return discounts


def _varies_by_row(discounts: object, rows: int, width: list[int]) -> bool:
    """Whether discounts are a header, a function, or as many as the rows or the steps."""
    if isinstance(discounts, str) or callable(discounts):
        return True
    if isinstance(discounts, pd.Series) and discounts.index.dtype.kind in "mM":
        return True
    shape = inputs.floats("discounts", discounts).shape
    return bool(shape) and shape[0] > 1 and shape[0] in (rows - 1, rows) and list(shape) != width
