"""Reads the columns of a log from a table's headers, and from cells as people write them."""

import difflib
import os
import re
import reprlib
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gtd_jax.tracing.types import Tree

REQUIRED = ("observations", "actions", "rewards", "next_observations", "terminated")
COLUMNS = (*REQUIRED, "truncated", "behaviour_prob")
_LITERALS = {"true": 1, "false": 0, **dict.fromkeys(("", "nan", "none", "null"))}
# How NumPy, JAX and PyTorch print numbers: np.float32(0.5), array([1, 2], dtype=uint8), np.True_.
_KEYWORD = re.compile(r",\s*(?:dtype|device|weak_type|requires_grad)=[^,()]*")
_TYPED = re.compile(r"(?:np\.)?(?:u?int\d+|float\d+|array|tensor)\(([^()]*)\)|np\.(true|false)_")
_TOKEN = re.compile(r"[\[\]()]|[^\s,\[\]()]+")
_BRACKETS = {"[": "]", "(": ")"}
_BRACKETED_NUMBER = re.compile(r"\(\s*([^\s,()]+)\s*\)")  # a tuple would have a comma
# An unknown header is refused if it is at least this similar to a known one. The first bound
# applies where the known header is missing, and the second where it is there as well.
_NEAR_MISS, _NEAR_DOUBLE = 0.7, 0.9


class Column(NamedTuple):
    """A column's [N, ...] values, in a dict if its cells were dicts, and its mask of blanks."""

    values: Any
    blank: np.ndarray


def _plain(header: object) -> str:
    return re.sub(r"[\W_]", "", str(header)).casefold()


def known_columns(table: object, keyword_columns: Collection[str]) -> dict[str, Tree]:
    """Returns a table's columns by their proper names. It must not repeat `keyword_columns`."""
    import pandas as pd  # slow to import, and only needed here

    if isinstance(table, str | bytes | os.PathLike):
        raise ValueError(f"table must be a table, got {table!r}; read a file with pandas.read_csv")
    pairs = list((table if isinstance(table, Mapping) else pd.DataFrame(table)).items())
    proper_names = {_plain(name): name for name in COLUMNS}
    columns: dict[str, Tree] = {}
    for header, cells in pairs:
        if (name := proper_names.get(_plain(header))) in (*columns, *keyword_columns):
            raise ValueError(f"the column {name} is given twice; the table has {header!r}")
        if name:
            columns[name] = cells
    unknown = {_plain(header): header for header, _ in pairs if _plain(header) not in proper_names}
    for name in (name for name in COLUMNS if name not in keyword_columns):
        likeness = _NEAR_DOUBLE if name in columns else _NEAR_MISS
        if near := difflib.get_close_matches(_plain(name), unknown, 1, likeness):
            raise ValueError(
                f"the table's column {unknown[near[0]]!r} is nearly {name!r}. Rename it, to that "
                "or to something unlike it"
            )
    require_columns({*columns, *keyword_columns}, unknown.values())
    return columns


def require_columns(names: Collection[str], other_headers: Collection[object] = ()) -> None:
    """Refuses a log that lacks a column, and shows the headers that it has instead."""
    if missing := [name for name in REQUIRED if name not in names]:
        message = f"the log lacks the column {missing[0]}; it needs {REQUIRED}"
        if other_headers:
            message += f". Its other headers are {str(list(other_headers))[:300]}"
        if other_headers and len(missing) > 1:
            message += ". If pandas misread a file, pass it sep= and decimal=, or skiprows="
        raise ValueError(message)


def read(name: str, cells: object, excused: Container[int] = ()) -> Column:
    """Reads a column as numbers. Integers keep their dtype, and empty cells become 0.

    In the `excused` rows, a cell that cannot be read counts as empty.
    """
    if isinstance(cells, Mapping):
        parts = {key: read(f"{name}[{key!r}]", part, excused) for key, part in cells.items()}
        if len(lengths := {len(part.blank) for part in parts.values()}) != 1:
            raise ValueError(f"the arrays in {name} must have one length, but have {lengths}")
        blank = np.all([part.blank for part in parts.values()], axis=0)
        for key, (values, part_blank) in parts.items():
            if (part_blank != blank).any():  # only part of a cell is empty
                parts[key] = Column(np.where(part_blank & ~blank, np.nan, values.T).T, part_blank)
        return Column({key: part.values for key, part in parts.items()}, blank)
    if isinstance(cells, list | tuple) and any(isinstance(cell, Mapping) for cell in cells):
        return _read_mappings(name, cells, excused)  # NumPy would take some for lists of their keys
    try:
        array = np.atleast_1d(np.asarray(cells))
    except ValueError:  # rows of several shapes, as with None among vectors
        array = np.fromiter(cells, object)
    if array.dtype.kind in "biuf":
        blank = np.isnan(array).all(axis=tuple(range(1, array.ndim)))
        array = array.astype(np.float64 if array.dtype.kind == "f" else array.dtype)
        array[blank] = 0
        return Column(array, blank)
    if any(isinstance(cell, Mapping) for cell in array):
        return _read_mappings(name, array, excused)
    parsed = [_cell(name, row, cell, row in excused) for row, cell in enumerate(array.tolist())]
    return _stacked(name, parsed, excused)


def _read_mappings(name: str, cells: Iterable[object], excused: Container[int]) -> Column:
    """Reads cells that hold named parts. A part that some row lacks is empty there."""
    rows = [cell if isinstance(cell, Mapping) else {} for cell in cells]
    needed = [row for number, row in enumerate(rows) if row and number not in excused]
    keys = dict.fromkeys(key for row in needed or rows for key in row)
    if not keys:
        return read(name, [None] * len(rows), excused)
    return read(name, {key: [row.get(key) for row in rows] for key in keys}, excused)


def in_order_of(observations: Tree, others: Tree) -> Tree:
    """Puts a DataFrame's columns in the order of `observations`, if both have the same headers."""
    import pandas as pd  # slow to import

    if isinstance(observations, pd.DataFrame) and isinstance(others, pd.DataFrame):
        headers = observations.columns
        if headers.is_unique and set(headers) == set(others.columns):
            return others[headers]
    return others


def _cell(name: str, row: int, cell: object, excused: bool) -> np.ndarray | None:
    try:
        number = np.asarray(_parsed(_signed(cell) if name == "rewards" else cell))
        if number.dtype.kind == "O":  # some of it is empty
            number = number.astype(float)
    except (TypeError, ValueError):
        if excused:
            return None
        raise ValueError(
            f"{name} must be numbers, but row {row} holds {reprlib.repr(cell)}"
        ) from None
    return None if np.isnan(number).all() else number


def _signed(cell: object) -> object:
    """A spreadsheet's accounting format writes -2.50 as (2.50)."""
    cost = isinstance(cell, str) and _BRACKETED_NUMBER.fullmatch(cell.strip())
    return f"-{cost[1]}" if cost else cell


def _number(token: str) -> float | None:
    if token in _LITERALS:
        return _LITERALS[token]
    return int(token) if token.lstrip("+-").isdigit() else float(token)


def _nested(tokens: Iterator[str], closing: str) -> list[Tree]:
    entries: list[Tree] = []
    for token in tokens:
        if token == closing:
            return entries
        entries.append(_nested(tokens, _BRACKETS[token]) if token in _BRACKETS else _number(token))
    raise ValueError


def _from_text(cell: str) -> Tree:
    """Parses a number, or an array as Python prints one, which is how a CSV file holds it."""
    text = cell.strip().casefold().replace("\N{MINUS SIGN}", "-")
    if _BRACKETED_NUMBER.fullmatch(text):
        raise ValueError  # a negative number to a spreadsheet, and a positive one to Python
    text = _TYPED.sub(r"\1\2", _KEYWORD.sub("", text))
    if text[:1] not in _BRACKETS:
        return _number(text)
    (array,) = _nested(iter([*_TOKEN.findall(text), "\n"]), closing="\n")
    return array


def _parsed(cell: object) -> Tree:
    if isinstance(cell, str):
        return _from_text(cell)
    if cell is None or repr(cell) == "<NA>":
        return None
    if isinstance(cell, list | tuple):
        return [_parsed(entry) for entry in cell]
    if np.asarray(cell).dtype.kind not in "biuf":
        raise TypeError
    return cell


def _stacked(name: str, cells: list[np.ndarray | None], excused: Container[int]) -> Column:
    filled = {row: cell for row, cell in enumerate(cells) if cell is not None}
    zero = np.zeros_like(filled[min(filled, key=excused.__contains__)] if filled else 0)
    for row, cell in filled.items():
        if cell.shape != zero.shape:
            if row not in excused:
                raise ValueError(f"{name} has shape {cell.shape} in row {row}, after {zero.shape}")
            cells[row] = None
    values = np.array([zero if cell is None else cell for cell in cells])
    return Column(read(name, values).values, np.array([cell is None for cell in cells]))


def flat(observations: Tree) -> np.ndarray:
    """Flattens N observations, which may be dicts of arrays, into one [N, d] array."""
    leaves: Iterable[np.ndarray] = jax.tree.leaves(observations)
    return np.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves])
