"""The text on a plot."""

import xarray as xr

_WORDS = {"alpha": "α", "eta": "η", "lam": "λ", "zeta": "ζ", "epsilon": "ε"}
_ERRORS = ("rmspbe", "rmsve", "rmsbe", "neu", "mspbe", "msve")


def literal(text: object) -> str:
    """Text as matplotlib will show it: `$` starts no formula, and `_` hides no legend entry."""
    shown = str(text).replace("$", r"\$")
    return "\u200b" + shown if shown.startswith("_") else shown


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
