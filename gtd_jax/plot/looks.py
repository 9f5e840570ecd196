"""One look per algorithm, and the wording of labels."""

import zlib
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator

# From the colour-blind-safe palettes of Okabe and Ito, and of Tol.
_FAMILY_COLOURS = {
    "td": "#000000",
    "tdc": "#0072B2",
    "gtd2": "#E69F00",
    "neu": "#D55E00",
    "hybrid": "#009E73",
    "factored": "#CC79A7",
    "residual": "#56B4E9",
    "emphatic": "#882255",
    "cut": "#999933",
    "lstd": "#888888",
}
_SPARE_COLOURS = ("#AA4499", "#332288", "#CC6677", "#117733", "#663300")
_DASHES: tuple[tuple[float, ...], ...] = (
    (),
    (4, 1.5),
    (1, 1.2),
    (3, 3),
    (5, 1.2, 1, 1.2),
    (8, 3),
    (4, 1, 1, 1, 1, 1),
    (1, 3),
    (7, 1.2),
    (2, 1.2),
    (7, 1.2, 3, 1.2),
)
_MARKERS = "os^vDP<>p*h"
_WORDS = {"alpha": "α", "eta": "η", "lam": "λ", "zeta": "ζ", "epsilon": "ε"}
_ERRORS = ("rmspbe", "rmsve", "rmsbe", "neu", "mspbe", "msve")


def look(result_or_algorithm: Any) -> dict[str, Any]:
    """Matplotlib keywords for an algorithm: its family's colour, its variant's line and marker."""
    given = result_or_algorithm
    about = given.attrs if isinstance(given, xr.Dataset) else vars(given)
    family, variant = str(about["family"]), int(about["variant"])
    colour = _FAMILY_COLOURS.get(family)
    if colour is None:
        shift, spare = divmod(zlib.crc32(family.encode()), len(_SPARE_COLOURS))
        colour, variant = _SPARE_COLOURS[spare], variant + shift
    dashes = _DASHES[variant % len(_DASHES)]
    marker = _MARKERS[variant % len(_MARKERS)]
    return {"color": colour, "linestyle": (0, dashes) if dashes else "-", "marker": marker}


def distinct_looks(results: list[xr.Dataset]) -> list[dict[str, Any]]:
    """Their looks; where one would appear twice, the later takes its family's next free line."""
    chosen: list[dict[str, Any]] = []
    for result in results:
        variants = result.attrs["variant"] + np.arange(len(_DASHES))
        options = [look(result.assign_attrs(variant=variant)) for variant in variants]
        chosen.append(next((option for option in options if option not in chosen), options[0]))
    return chosen


def literal(text: Any) -> str:
    """Text as matplotlib will show it: `$` starts no formula, and `_` hides no legend entry."""
    text = str(text).replace("$", r"\$")
    return "\u200b" + text if text.startswith("_") else text


def axis_label(name: str) -> str:
    return _WORDS.get(name, literal(name))


def metric_label(values: xr.DataArray) -> str:
    """Such as "Mean RMSPBE (estimated)"."""
    metric = values.attrs.get("metric", str(values.name))
    known = metric.startswith("episode_") or metric == "value"
    word = (
        metric.upper()
        if metric in _ERRORS
        else metric.replace("_", " ")
        if known
        else literal(metric)
    )
    prefix = {f"{metric}_mean": "Mean ", f"{metric}_final": "Final "}.get(str(values.name), "")
    label = prefix + word if prefix or not known else word.capitalize()
    return label + (" (estimated)" if "estimated" in values.attrs else "")


def is_error(values: xr.DataArray) -> bool:
    """Errors span orders of magnitude, and get a log scale."""
    return values.attrs.get("built_in") in _ERRORS


def plain_numbers(axis: Any) -> None:
    """Label a log axis as 0.02, 0.05, 0.1, and more densely the less it spans."""

    def minor(value: float, _: Any) -> str:
        low, high = sorted(axis.get_view_interval())
        digit = round(value / 10 ** np.floor(np.log10(value) + 1e-9))
        dense = high < 3 * low or (high < 8 * low and digit in (3, 4, 7))
        return f"{value:g}" if dense or (high < 60 * low and digit in (2, 5)) else ""

    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(LogLocator(subs="auto"))
    axis.set_minor_formatter(FuncFormatter(minor))


def axes_or_new(ax: Axes | None) -> Axes:
    return plt.subplots(figsize=(5.5, 3.8), layout="constrained")[1] if ax is None else ax


def check_axes(values: xr.DataArray, *shown: str) -> xr.DataArray:
    """`values` without its axes of length 1; any other must be one that the plot shows."""
    for name in shown:
        if name not in values.dims:
            raise ValueError(f"the result has no axis {name!r}; it has {values.dims}")
    others = [name for name in values.dims if name not in (*shown, "seed")]
    if extra := [name for name in others if values.sizes[name] > 1]:
        raise ValueError(f"the result still has the axis {extra[0]!r}; choose a value with .sel")
    return values.squeeze(others)
