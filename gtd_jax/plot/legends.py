"""Legends. They stand outside the axes, where they cannot cover data."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from gtd_jax.plot.looks import DIVERGED

_ROWS = 16


def beside(ax: Axes) -> None:
    """To the right of the axes, which make room if the figure has no layout engine to do that."""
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
    figure, cell = ax.get_figure(root=True), ax.get_subplotspec()
    if figure and cell and figure.get_layout_engine() is None:
        box, legend_width = (
            cell.get_position(figure),
            side_legend.get_window_extent().width / ax.figure.bbox.width,
        )
        ax.set_position((box.x0, box.y0, max(box.width - legend_width, box.width / 4), box.height))
        ax.set_in_layout(True)


def legend(figure: Figure, columns: int | None = None) -> Legend:
    """One legend below all panels, in place of their own. The figure gets a constrained layout."""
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
