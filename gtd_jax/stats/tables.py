"""Results as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.results import naming, rankings, typesetting
from gtd_jax.results.bounds import Bounds
from gtd_jax.results.datasets import Result, find_record, problem_indices
from gtd_jax.results.record import SETTING
from gtd_jax.results.typesetting import Table
from gtd_jax.stats.choosing import Statistic, scores
from gtd_jax.stats.uncertainty import interval

_FORMATS = {"markdown": typesetting.markdown, "latex": typesetting.latex}
_MAX_CELLS = 10_000
_PROBLEMS = "_problems"  # the variable of a summary that says what each cell was run on
_Place = TypeVar("_Place")


def text(value: float | xr.Dataset, digits: int = 3) -> str:
    """Formats a number, or one interval, as text.

    Args:
        value: A number, or a single interval from `interval` or `compare`.
        digits: How many significant digits to show.

    Returns:
        The number, or "estimate [low, high]". An interval with an infinite estimate is "diverged".

    Raises:
        ValueError: If `digits` is not a positive integer, or `value` holds several intervals.

    Examples:
        >>> import gtd_jax as gtd, xarray as xr
        >>> gtd.stats.text(xr.Dataset({"estimate": 0.1234, "low": 0.12, "high": 0.12678}))
        '0.123 [0.12, 0.127]'
    """
    digits = inputs.count("digits", digits)
    if not isinstance(value, xr.Dataset):
        return naming.number(float(value), digits)
    estimate, low, high = (value[name].item() for name in ("estimate", "low", "high"))
    if np.isinf(estimate):
        return "diverged"
    if (low, high) == (-np.inf, np.inf):
        return naming.number(estimate, digits)
    return "{} [{}, {}]".format(
        *(naming.number(number, digits) for number in (estimate, low, high))
    )


def setting_text(chosen: Result) -> str:
    """Formats the one setting that was chosen as text.

    Args:
        chosen: A result or a variable at one setting, from `best`, `held_out` or `.sel`.

    Returns:
        The values of the swept hyper-parameters, such as "α = 0.25, η = 1". It ends in † if the
        setting is on the edge of the grid.

    Raises:
        ValueError: If several settings were chosen, such as one for each problem.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> gtd.stats.setting_text(gtd.stats.best(result))
        'α = 0.1 †'
    """
    if "on_edge" in chosen.coords and chosen.on_edge.size > 1:
        raise ValueError(f"there is a setting for each {chosen.on_edge.dims[0]}; choose with .sel")
    return _setting(chosen, _hyperparameter_names(chosen)) + _edge_flag(chosen)


def _hyperparameter_names(result: Result) -> list[str]:
    record = find_record(result)
    return [k for k in (record.listed or record.swept if record else ()) if k in result.coords]


def _setting(cell: Result, names: Sequence[str]) -> str:
    return naming.setting({k: cell[k].item() for k in names if cell[k].size == 1})


def _edge_flag(cell: Result) -> str:
    return " †" if cell.coords.get("on_edge", False) else ""


def table(
    result: Result | Sequence[Result] | Mapping[str, Result],
    metric: str | None = None,
    *,
    format: Literal["markdown", "latex"] = "markdown",
    columns: str | None = None,
    settings: bool = True,
    digits: int = 3,
    statistic: Statistic = "mean",
    bounds: Bounds | None = None,
) -> str:
    """Typesets a ranking, chosen results or their aggregates as a table with 95% intervals.

    Args:
        result: A ranking from `gtd.rank`, which gets a row for each family. Or one result or
            variable, a list of them, or a dict by name, which get a row for each algorithm and each
            value of the axes that are left. So do those of `aggregate` and `improvement`, which
            have their own metric and statistic.
        metric: The score to show; see `scores`. A ranking ignores this, `columns` and `settings`.
        format: "markdown" or "latex". Either way, special characters in names are escaped. LaTeX
            has the best estimate on each problem in bold, if the metric has a direction.
        columns: An axis whose values go side by side, under the name of the metric.
        settings: Whether to show the chosen hyper-parameters.
        digits: How many significant digits the scores have.
        statistic: "mean", or "iqm" for the interquartile mean over the seeds.
        bounds: The lowest and the highest possible score, as in `interval`.

    Returns:
        The table as text. † marks a setting on the edge of the grid. Where runs diverged, the cell
        says how many did.

    Raises:
        ValueError: If `format` is unknown, or `digits` is not a positive integer. If there are no
            results, or one is not a Dataset or a DataArray, lacks the metric or the axis `columns`,
            or would fill more than 10,000 cells.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> print(gtd.stats.table(gtd.stats.best(result)))  # doctest: +ELLIPSIS
        | Algorithm | Setting | Mean RMSPBE |
        | --- | --- | --- |
        | TDC | α = 0.1 | ... † |
    """
    typeset = inputs.one_of("format", format, _FORMATS)
    digits = inputs.count("digits", digits)
    if isinstance(result, xr.Dataset) and rankings.is_ranking(result):
        return typeset(_ranking_table(result, digits))
    cells: list[_Cell] = []
    for number, (label, named_result) in enumerate(naming.labelled(result)):
        if isinstance(named_result, xr.Dataset) and {"estimate", "low", "high"} <= {*named_result}:
            summary = named_result
        else:
            summary = _summary(scores(named_result, metric), statistic, bounds)
        if columns is not None and columns not in (axes := summary.estimate.dims):
            raise ValueError(f"columns={columns!r} is no axis of {label}; it has {axes}")
        cells += _cells(summary, number, label, digits)
    return typeset(_laid_out(cells, columns, settings))


class _Cell(NamedTuple):
    """One score of a table.

    Attributes:
        result: The number of its result.
        label: The name of that result.
        heading: The name of its metric and statistic.
        coordinates: Its value on each axis.
        contest: What a rival must share: the problem, and all coordinates but the settings.
        setting: The hyper-parameters that were chosen for it.
        text: The score with its interval.
        merit: The estimate as shown, signed so that higher is better. −inf if it cannot win.
    """

    result: int
    label: str
    heading: str
    coordinates: dict[str, str]
    contest: frozenset[object]
    setting: str
    text: str
    merit: float


def _summary(values: xr.DataArray, statistic: Statistic, bounds: Bounds | None) -> xr.Dataset:
    """Describes the runs in each cell of a variable, in the form that `aggregate` gives."""
    size = values.size // values.sizes.get("seed", 1)
    if size > _MAX_CELLS:
        raise ValueError(
            f"a table of {size:,} cells is more than {_MAX_CELLS:,}; choose first, "
            "with gtd.stats.best or .sel"
        )
    if "seed" in values.dims:
        summary = interval(values, statistic=statistic, bounds=bounds)
        diverged = (abs(values) == np.inf).sum("seed")
        summary = summary.assign(diverged=diverged, runs=values.sizes["seed"])
    else:
        summary = values.to_dataset(name="estimate")
    if record := find_record(values):
        names = np.array([problem.digest + problem.code for problem in record.problems], object)
        numbers = problem_indices(record, values)
        summary[_PROBLEMS] = numbers.dims[:-1], names[numbers.values].sum(axis=-1)
    return summary.assign_attrs(
        record.attributes() if record else {},
        heading=naming.metric_label(values, statistic),
        better=values.attrs.get("better"),
    )


def _cells(summary: xr.Dataset, number: int, label: str, digits: int) -> Iterator[_Cell]:
    axes = [str(name) for name in summary.estimate.dims]
    hyperparameters = {*_hyperparameter_names(summary), SETTING}
    chosen_names = [name for name in _hyperparameter_names(summary) if name not in (*axes, SETTING)]
    sign = {"higher": 1, "lower": -1}.get(summary.attrs.get("better", ""), np.nan)
    for index in np.ndindex(*summary.estimate.shape):
        cell = summary.isel(dict(zip(axes, index, strict=True)))
        estimate = cell.estimate.item()
        score = text(cell if "low" in cell else estimate, digits)
        if "diverged" in cell and cell.diverged:
            count = f"{cell.diverged.item()} of {cell.runs.item()} diverged"
            score = f"{score}; {count}" if np.isfinite(estimate) else count
        coordinates = {name: str(cell[name].item()) for name in axes}
        shared = [item for item in coordinates.items() if item[0] not in hyperparameters]
        merit = sign * float(text(estimate, digits))
        yield _Cell(
            number,
            label,
            summary.attrs.get("heading", "Estimate"),
            coordinates,
            frozenset([*shared, cell.get(_PROBLEMS, xr.DataArray("")).item()]),
            _setting(cell, chosen_names),
            score + _edge_flag(cell),
            merit if np.isfinite(merit) else -np.inf,
        )


def _laid_out(cells: Sequence[_Cell], columns: str | None, settings: bool) -> Table:
    """Gives each result a row for each value of its axes, other than `columns`."""
    headings = {cell.heading for cell in cells}
    has_title = columns is not None and len(headings) == 1
    rows: dict[tuple[object, ...], dict[str, str]] = {}
    leading_columns: dict[str, None] = {"Algorithm": None}
    contests: dict[object, dict[tuple[tuple[object, ...], str], float]] = {}
    for cell in cells:
        coordinates = {
            naming.SYMBOLS.get(name, name): value
            for name, value in cell.coordinates.items()
            if name != columns
        }
        leading_columns |= dict.fromkeys(coordinates)
        key = cell.result, *coordinates.values()
        row = rows.setdefault(key, {"Algorithm": cell.label, **coordinates})
        setting = cell.setting if settings else ""
        # The space keeps a score's column apart from a leading one of the same name.
        if columns is None:
            name = f" {cell.heading}"
            row[name] = cell.text
            if setting:
                row["Setting"] = setting
                leading_columns["Setting"] = None
        else:
            value = cell.coordinates[columns]
            name = f" {value}" if has_title else f" {cell.heading}, {value}"
            row[name] = f"{cell.text}; {setting}" if setting else cell.text
        contests.setdefault((name, cell.contest), {})[key, name] = cell.merit
    names = list(leading_columns | {name: None for row in rows.values() for name in row})
    numbers = {key: number for number, key in enumerate(rows, 1)}
    winners = {
        (numbers[key], names.index(name))
        for merits in contests.values()
        for key, name in _winners(merits)
    }
    body = ([row.get(name, "") for name in names] for row in rows.values())
    title = (
        f"{cells[0].heading}, by {naming.SYMBOLS.get(str(columns), columns)}" if has_title else ""
    )
    return Table([names, *body], winners, title, len(leading_columns))


def _winners(merits: Mapping[_Place, float]) -> list[_Place]:
    """The places of the highest merit. There are none without a rival, or if none can win."""
    highest = max(merits.values())
    is_contest = len(merits) > 1 and highest > -np.inf
    return [place for place, merit in merits.items() if is_contest and merit == highest]


def _ranking_table(ranking: xr.Dataset, digits: int) -> Table:
    def cell_text(standing: xr.Dataset) -> str:
        if (status := standing.status.item()) == rankings.DOES_NOT_APPLY:
            return status
        if status == rankings.RANKED:
            ends = {"estimate": standing.error_ratio, "low": standing.low, "high": standing.high}
            status = text(xr.Dataset(ends), digits)
        else:
            status += f"; error {text(standing.error.item(), digits)}"
        return "; ".join([status + rankings.edge_mark(standing), *rankings.warnings(standing)])

    def merit(standing: xr.Dataset) -> float:
        is_ranked = standing.status.item() == rankings.RANKED
        return -float(text(standing.error_ratio.item(), digits)) if is_ranked else -np.inf

    ranking = rankings.as_grid(ranking)
    rows = [[rankings.corner(ranking), *map(str, ranking.label.values)]]
    winners = []
    for row, name in enumerate(rankings.family_names(ranking)):
        standings = [ranking.isel(family=row, algorithm=i) for i in range(len(ranking.label))]
        rows.append([str(name), *map(cell_text, standings)])
        winners += _winners({(row + 1, i + 1): merit(each) for i, each in enumerate(standings)})
    return Table(rows, winners)
