"""Legends. They stand outside the axes, where they cannot cover data."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from gtd_jax.plot.looks import DIVERGED

_ROWS = 16


def beside(ax: Axes) -> None:
    """Puts a legend to the right of the axes, and narrows them if no layout engine will."""
    columns = 1 + (len(ax.get_legend_handles_labels()[1]) - 1) // _ROWS
    side_legend = ax.legend(
        loc="upper left",
        bbox_to_anchor=(1.02, 1),
        borderaxespad=0,
        ncols=columns,
        fontsize="small",
        handlelength=3,
        frameon=False,
    )
    figure = ax.get_figure(root=True)
    cell = ax.get_subplotspec()
    if figure and cell and figure.get_layout_engine() is None:
        box = cell.get_position(figure)
        legend_width = side_legend.get_window_extent().width / ax.figure.bbox.width
        ax.set_position((box.x0, box.y0, max(box.width - legend_width, box.width / 4), box.height))
        ax.set_in_layout(True)


def legend(figure: Figure, columns: int | None = None) -> Legend:
    """Replaces the legends of a figure's panels with one legend below them all.

    The figure gets a constrained layout, which makes room for it.

    Args:
        figure: A matplotlib figure whose panels have been drawn.
        columns: How many columns the legend has. Default: chosen to fit the figure's width.

    Returns:
        The matplotlib legend, which has one entry for each distinct label.

    Raises:
        ValueError: If the figure has no labelled lines.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> import matplotlib.pyplot as plt
        >>> figure, (left, right) = plt.subplots(1, 2)
        >>> _ = gtd.plot.learning_curves(result, left), gtd.plot.sensitivity(result, right)
        >>> [text.get_text() for text in gtd.plot.legend(figure).get_texts()]
        ['TDC']
    """
    entries = {}
    for ax in figure.axes:
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
            entries[label.removesuffix(DIVERGED)] = handle
        if panel_legend := ax.get_legend():
            panel_legend.remove()
    if not entries:
        raise ValueError("the figure has no labelled lines")
    figure.set_layout_engine("constrained")
    entry_inches = 0.7 + 0.075 * max(map(len, entries))
    rows = math.ceil(len(entries) / max(1, int(figure.get_figwidth() / entry_inches)))
    return figure.legend(
        entries.values(),
        entries,
        loc="outside lower center",
        ncols=columns or math.ceil(len(entries) / rows),
        handlelength=3.5,
        frameon=False,
        fontsize="small",
    )
