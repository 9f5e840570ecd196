"""Helpers for the axes of a plot, and for the dimensions of the values that it shows."""

from typing import TYPE_CHECKING, cast

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

if TYPE_CHECKING:

    class Panel(Axes):
        """Axes whose `figure` can be saved. matplotlib's type also allows a subfigure."""

        figure: Figure

else:
    Panel = Axes


def plain_numbers(axis: Axis) -> None:
    """Labels a log axis with plain numbers such as 0.02, 0.05, 0.1, more densely if it is short."""

    def minor(value: float, _: int) -> str:
        low, high = sorted(axis.get_view_interval())
        digit = round(value / 10 ** np.floor(np.log10(value) + 1e-9))
        dense = high < 3 * low or (high < 8 * low and digit in (3, 4, 7))
        return f"{value:g}" if dense or (high < 60 * low and digit in (2, 5)) else ""

    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(LogLocator(subs="auto"))
    axis.set_minor_formatter(FuncFormatter(minor))


def short_counts(axis: Axis) -> None:
    """Labels a long axis of steps as 20k or 1.5M, so that its labels do not touch."""

    def label(value: float, _: int) -> str:
        largest = max(np.abs(axis.get_view_interval()))
        unit, suffix = (1e6, "M") if largest >= 1e6 else (1e3, "k") if largest >= 1e4 else (1, "")
        return f"{value / unit:.10g}{suffix}" if value else "0"

    axis.set_major_formatter(FuncFormatter(label))


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (6.6, 3.8)) -> Panel:
    return cast(Panel, ax or plt.subplots(figsize=size, layout="constrained")[1])


def check_axes(values: xr.DataArray, *shown: str) -> xr.DataArray:
    """Drops the dimensions of length 1 that the plot does not show, other than `seed`.

    Raises ValueError if a `shown` dimension is missing, or one that is not shown is longer.
    """
    for name in shown:
        if name not in values.dims:
            raise ValueError(f"the result has no axis {name!r}; it has {values.dims}")
    others = [name for name in values.dims if name not in (*shown, "seed")]
    if extra := [name for name in others if values.sizes[name] > 1]:
        raise ValueError(f"the result still has the axis {extra[0]!r}; choose a value with .sel")
    return values.squeeze(others)
