"""The text on a plot."""

import xarray as xr

from gtd_jax.results import naming


def literal(text: object) -> str:
    """Escapes text for matplotlib, so that `$` starts no formula and `_` hides no legend entry."""
    shown = str(text).replace("$", r"\$")
    return "\u200b" + shown if shown.startswith("_") else shown


def axis_label(name: str) -> str:
    return naming.SYMBOLS.get(name, literal(name))


def metric_label(values: xr.DataArray, statistic: str = "mean") -> str:
    return literal(naming.metric_label(values, statistic))
