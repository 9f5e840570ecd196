"""Results as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.results import naming, rankings, typesetting
from gtd_jax.results.bounds import Bounds
from gtd_jax.results.datasets import Result, find_record
from gtd_jax.results.record import SETTING
from gtd_jax.stats.choosing import Statistic, scores
from gtd_jax.stats.uncertainty import interval

_FORMATS = {"markdown": typesetting.markdown, "latex": typesetting.latex}
_MAX_CELLS = 10_000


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
    """Typesets a ranking, or chosen results, as a table with 95% intervals.

    Args:
        result: A ranking from `gtd.rank`, which gets a row for each family. Or one result or
            variable, a list of them, or a dict by name, which get a row for each algorithm and each
            value of the axes that are left.
        metric: The score to show; see `scores`. A ranking ignores this, `columns` and `settings`.
        format: "markdown" or "latex". Either way, special characters in names are escaped.
        columns: An axis whose values go side by side.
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
        return typeset(_ranking_rows(result, digits))
    rows: dict[tuple[object, ...], dict[str, str]] = {}
    leading_columns: dict[str, None] = {"Algorithm": None}
    for number, (label, named_result) in enumerate(naming.labelled(result)):
        values = scores(named_result, metric)
        if columns is not None and columns not in values.dims:
            raise ValueError(f"columns={columns!r} is no axis of {label}; it has {values.dims}")
        for coordinates, setting, score in _cells(values, digits, statistic, bounds):
            heading = (
                coordinates.pop(columns) if columns else naming.metric_label(values, statistic)
            )
            coordinates = {
                naming.SYMBOLS.get(name, name): value for name, value in coordinates.items()
            }
            leading_columns |= dict.fromkeys(coordinates)
            row = rows.setdefault(
                (number, *coordinates.values()), {"Algorithm": label, **coordinates}
            )
            if settings and setting and not columns:
                row["Setting"] = setting
                leading_columns["Setting"] = None
            row[f" {heading}"] = (
                f"{score}; {setting}" if settings and setting and columns else score
            )
    names = list(leading_columns | {name: None for row in rows.values() for name in row})
    return typeset([names, *([row.get(name, "") for name in names] for row in rows.values())])


def _cells(
    values: xr.DataArray, digits: int, statistic: Statistic, bounds: Bounds | None
) -> Iterator[tuple[dict[str, str], str, str]]:
    """Yields the coordinates, the setting and the score of each cell, as text."""
    axes = [str(name) for name in values.dims if name != "seed"]
    shape = [values.sizes[name] for name in axes]
    if np.prod(shape) > _MAX_CELLS:
        raise ValueError(
            f"a table of {np.prod(shape):,} cells is more than {_MAX_CELLS:,}; choose first, "
            "with gtd.stats.best or .sel"
        )
    intervals = (
        interval(values, statistic=statistic, bounds=bounds) if "seed" in values.dims else None
    )
    chosen_names = [
        name for name in _hyperparameter_names(values) if name not in axes and name != SETTING
    ]
    for index in np.ndindex(*shape):
        cell = values.isel(indexers := dict(zip(axes, index, strict=True)))
        score = text(cell.item() if intervals is None else intervals.isel(indexers), digits)
        if intervals is not None and (num_diverged := np.isinf(cell.values).sum()):
            count = f"{num_diverged} of {cell.size} diverged"
            survives = statistic == "iqm" and score != "diverged"
            score = f"{score}; {count}" if survives else count
        coordinates = {name: str(cell[name].item()) for name in axes}
        yield coordinates, _setting(cell, chosen_names), score + _edge_flag(cell)


def _ranking_rows(ranking: xr.Dataset, digits: int) -> list[list[str]]:
    def cell_text(standing: xr.Dataset) -> str:
        if (status := standing.status.item()) == rankings.DOES_NOT_APPLY:
            return status
        if status == rankings.RANKED:
            ends = {"estimate": standing.error_ratio, "low": standing.low, "high": standing.high}
            status = text(xr.Dataset(ends), digits)
        else:
            status += f"; error {text(standing.error.item(), digits)}"
        unstable = rankings.instability(standing)
        return status + rankings.edge_mark(standing) + (f"; {unstable}" if unstable else "")

    ranking = rankings.as_grid(ranking)
    return [[rankings.corner(ranking), *map(str, ranking.label.values)]] + [
        [
            str(name),
            *(cell_text(ranking.isel(family=row, algorithm=i)) for i in range(len(ranking.label))),
        ]
        for row, name in enumerate(rankings.family_names(ranking))
    ]
