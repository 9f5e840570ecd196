"""What results and their hyper-parameters are called in tables and plots."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import xarray as xr

from gtd_jax.results.datasets import find_record

SYMBOLS = {"alpha": "α", "eta": "η", "lam": "λ", "zeta": "ζ", "epsilon": "ε"}
_ERRORS = ("rmspbe", "rmsve", "rmsbe", "neu", "mspbe", "msve")
One = TypeVar("One", bound=xr.Dataset | xr.DataArray)


def labelled(results: One | Sequence[One] | Mapping[str, One]) -> list[tuple[str, One]]:
    """Each with its algorithm's label, or with its key in a dict if that is not the mere name."""
    pairs: list[tuple[object, One]]
    if isinstance(results, xr.Dataset | xr.DataArray):
        pairs = [(None, results)]
    elif isinstance(results, Mapping):
        pairs = list(results.items())
    else:
        pairs = [(None, own) for own in (results if isinstance(results, Iterable) else [results])]
    if not pairs:
        raise ValueError("there are no results to show")

    def label(key: object, result: One) -> str:
        if not isinstance(result, xr.Dataset | xr.DataArray):
            raise ValueError(f"expected a result of gtd.sweep, got {type(result)}")
        record = find_record(result)
        if record and key in (None, record.algorithm):
            return record.label
        return "" if key is None else str(key)

    labels = [label(key, result) for key, result in pairs]
    return [
        (own if key is None or labels.count(own) == 1 else str(key), result)
        for own, (key, result) in zip(labels, pairs, strict=True)
    ]


def metric_label(values: xr.DataArray) -> str:
    """Such as "Mean RMSPBE (estimated)"."""
    metric = values.attrs.get("metric", str(values.name or "Score"))
    known = metric.startswith("episode_") or metric in ("value", "weights", "average_reward")
    word = metric.upper() if metric in _ERRORS else metric.replace("_", " ") if known else metric
    prefix = {f"{metric}_mean": "Mean ", f"{metric}_final": "Final "}.get(str(values.name), "")
    label = prefix + word if prefix or not known else word.capitalize()
    return label + (" (estimated)" if "estimated" in values.attrs else "")


def is_error(values: xr.DataArray) -> bool:
    """Errors span orders of magnitude, and get a log scale."""
    return values.attrs.get("built_in") in _ERRORS


def number(value: float, digits: int = 3) -> str:
    """To so many significant digits, without an exponent for ordinary sizes."""
    return f"{float(f'{value:.{digits}g}'):g}"


def setting(values: Mapping[str, object]) -> str:
    """Such as "α = 0.25, η = 1"."""
    shown = {k: number(v) if isinstance(v, float) else v for k, v in values.items()}
    return ", ".join(f"{SYMBOLS.get(name, name)} = {value}" for name, value in shown.items())
