"""The text on a plot."""

import xarray as xr

from gtd_jax.results import naming

_LONG = 32  # characters


def literal(text: object) -> str:
    """Escapes text for matplotlib, so that `$` starts no formula and `_` hides no legend entry."""
    shown = str(text).replace("$", r"\$")
    return "\u200b" + shown if shown.startswith("_") else shown


def axis_label(name: str) -> str:
    return naming.SYMBOLS.get(name, literal(name))


def metric_label(values: xr.DataArray, statistic: str = "mean") -> str:
    """A long label has its notes on a second line, so that it fits beside a small panel."""
    label = literal(naming.metric_label(values, statistic))
    return "\n(".join(label.rsplit(" (", 1)) if len(label) > _LONG else label
