"""Helpers for the axes of a plot, and for the dimensions of the values that it shows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, Locator, LogLocator, MaxNLocator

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
    """Labels a long axis of steps as 20k or 1.5M, and with so few ticks that no labels touch."""
    axis.set_major_locator(_RoomyTicks())
    axis.set_major_formatter(FuncFormatter(lambda value, _: _count(value, axis)))


def _count(value: float, axis: Axis) -> str:
    view = axis.get_view_interval()
    largest = max(np.abs(view))
    unit, suffix = (1e6, "M") if largest >= 1e6 else (1e3, "k") if largest >= 1e4 else (1, "")
    if 1 < unit > 2 * np.ptp(view):  # so near, 59,525 is easier to read than 59.525k
        return f"{value:,.10g}"
    return f"{value / unit:.10g}{suffix}" if value else "0"


class _RoomyTicks(Locator):
    """matplotlib's own ticks leave room for four digits. These do for the labels of `_count`."""

    def __call__(self) -> Sequence[float]:
        assert isinstance(self.axis, Axis)
        low, high = sorted(self.axis.get_view_interval())
        room = self.axis.get_tick_space()  # in units of 3 em, and a digit is 0.64 em wide
        for bins in range(min(9, max(1, room)), 0, -1):
            ticks = MaxNLocator(bins, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high)
            longest = max(len(_count(tick, self.axis)) for tick in ticks)
            if 3 * room * (ticks[1] - ticks[0]) >= (0.64 * longest + 0.5) * (high - low):
                break
        return ticks


def places(axis: Axis, names: Sequence[str]) -> np.ndarray:
    """Puts names on an axis, after any that it has, and gives their positions."""
    axis.update_units(names)
    positions = np.asarray(axis.convert_units(names), float)
    low, high = axis.get_data_interval()
    axis.set_data_interval(min(low, positions.min() - 0.4), max(high, positions.max() + 0.4))
    return positions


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
