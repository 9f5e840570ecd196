"""A ranking, with a cell per rule and family."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.patches import Rectangle

from gtd_jax.plot import frames, wording
from gtd_jax.plot.frames import Panel
from gtd_jax.results import rankings

_TICKS = [1 / 3, 0.5, 1, 2, 3]
_WARNING = "#B2182B"


def ranking(result: xr.Dataset, ax: Axes | None = None) -> Panel:
    """Plots each rule's error relative to the baseline's, with its interval, on each family.

    Blue is better than the baseline, and orange is worse. A red frame means that the rule is
    unstable on some of the problems, and † that its setting is on the edge of its range. The red
    text also says on how many it is unstable at a small step, and where a typical long run ends if
    that is above its start.

    Args:
        result: A result of `gtd.rank`, or a selection from it.
        ax: The axes to draw on. Default: those of a new figure, sized to fit the ranking.

    Returns:
        The matplotlib axes, with a row for each family and a column for each rule.

    Raises:
        ValueError: If `result` is not from `gtd.rank`.

    Examples:
        >>> import gtd_jax as gtd
        >>> walks = {"walk": gtd.problems.random_walk()}
        >>> result = gtd.rank(gtd.tdc, problems=walks, rivals=gtd.td, steps=50, progress=False)
        >>> gtd.plot.ranking(result).images[0].get_array().shape
        (1, 2)
    """
    result = rankings.as_grid(result).transpose("family", "algorithm")
    rows, columns = result.status.shape
    ax = frames.axes_or_new(ax, (3 + 1.15 * columns, 1 + 0.8 * rows))
    colours = LinearSegmentedColormap.from_list("ranking", ["#6BAED6", "white", "#F5A046"])
    ratios = np.ma.masked_invalid(result.error_ratio.values.clip(_TICKS[0], _TICKS[-1]))
    norm = LogNorm(_TICKS[0], _TICKS[-1])
    image = ax.imshow(ratios, colours.with_extremes(bad="0.92"), norm, aspect="auto")
    for row, column in np.ndindex(rows, columns):
        _annotate(ax, row, column, result.isel(family=row, algorithm=column))
    label = (
        "Error against TD's"
        if result.attrs.get("baseline") == "td"
        else "Error against the baseline's"
    )
    bar = ax.figure.colorbar(image, ax=ax, label=label, extend="both", aspect=30)
    bar.set_ticks(_TICKS, labels=["1/3", "1/2", "1", "2", "3"])
    bar.minorticks_off()
    names = [
        wording.literal(label).replace(" ", "\n", len(label) > 14) for label in result.label.values
    ]
    ax.set_xticks(range(columns), names, fontsize="small")
    families = [wording.literal(k).replace(" (", "\n(") for k in rankings.family_names(result)]
    ax.set_yticks(range(rows), families, fontsize="small")
    ax.set_ylabel(rankings.corner(result), fontsize="small")
    ax.tick_params(top=False, labeltop=True, bottom=False, labelbottom=False, left=False)
    return ax


def _annotate(ax: Axes, row: int, column: int, cell: xr.Dataset) -> None:
    def write(shift: float, text: str, size: float, colour: str = "black") -> None:
        ax.text(column, row + shift, text, ha="center", va="center", size=size, color=colour)

    status = cell.status.item()
    ratio = cell.error_ratio.item()
    edge = rankings.edge_mark(cell)
    if status == rankings.DOES_NOT_APPLY:
        write(0, status, 7, "0.35")
    elif status == rankings.NO_BASELINE:
        write(-0.3, f"error {cell.error.item():#.3g}{edge}", 8)
        write(-0.1, status, 6.5, "0.25")
    elif np.isinf(ratio):
        write(-0.2, "diverged", 8)
    else:
        write(-0.3, f"{ratio:#.3g}{edge}", 9)
        write(-0.1, f"{cell.low.item():#.3g} to {cell.high.item():#.3g}", 6.5, "0.25")
    for line, text in enumerate(rankings.warnings(cell)):
        write(0.08 + 0.145 * line, text, 7 if len(text) < 16 else 5.5, _WARNING)
    if cell.unstable > 0:
        corner = column - 0.48, row - 0.47
        ax.add_patch(Rectangle(corner, 0.96, 0.94, fill=False, edgecolor=_WARNING, linewidth=1.2))
