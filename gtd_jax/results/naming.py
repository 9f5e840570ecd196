"""What results and their hyper-parameters are called in tables and plots."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import xarray as xr

from gtd_jax.results.datasets import find_record

SYMBOLS = {"alpha": "α", "eta": "η", "lam": "λ", "zeta": "ζ", "epsilon": "ε"}
_ACRONYMS = "rmspbe", "rmsve", "rmsbe", "neu", "mspbe", "msve"
_OF_RETURNS = "return_error", "return_errors", "relative_return_error"
_ERRORS = *_ACRONYMS, *_OF_RETURNS
_IN_WORDS = (
    "value",
    "weights",
    "average_reward",
    "objective",
    "predictions",
    "frozen_return",
    *_OF_RETURNS,
)
ResultType = TypeVar("ResultType", bound=xr.Dataset | xr.DataArray)


def labelled(
    results: ResultType | Sequence[ResultType] | Mapping[str, ResultType],
) -> list[tuple[str, ResultType]]:
    """Pairs each result with a label.

    That is its algorithm's label. A result in a dict gets its key instead, if the key is not just
    the algorithm's name, or if several results would share the label.
    """
    pairs: list[tuple[object, ResultType]]
    if isinstance(results, xr.Dataset | xr.DataArray):
        pairs = [(None, results)]
    elif isinstance(results, Mapping):
        pairs = list(results.items())
    else:
        pairs = [
            (None, result) for result in (results if isinstance(results, Iterable) else [results])
        ]
    if not pairs:
        raise ValueError("there are no results to show")

    def label(key: object, result: ResultType) -> str:
        if not isinstance(result, xr.Dataset | xr.DataArray):
            raise ValueError(f"expected a result of gtd.sweep, got {type(result)}")
        record = find_record(result)
        names = record.attributes() if record else result.attrs  # an aggregate has no record
        if "label" in names and key in (None, names.get("algorithm")):
            return str(names["label"])
        return "" if key is None else str(key)

    labels = [label(key, result) for key, result in pairs]
    return [
        (name if key is None or labels.count(name) == 1 else str(key), result)
        for name, (key, result) in zip(labels, pairs, strict=True)
    ]


def metric_label(values: xr.DataArray, statistic: str = "mean") -> str:
    """Names a variable for an axis or a heading, such as "Mean RMSPBE (estimated)"."""
    metric = values.attrs.get("metric", str(values.name or "Score"))
    is_built_in = metric.startswith("episode_") or metric in _IN_WORDS
    words = metric.replace("_", " ") if is_built_in else metric
    display_name = metric.upper() if metric in _ACRONYMS else words
    prefix = {f"{metric}_mean": "Mean ", f"{metric}_final": "Final "}.get(str(values.name), "")
    label = prefix + display_name if prefix or not is_built_in else display_name.capitalize()
    notes = ["estimated"] if "estimated" in values.attrs else []
    is_of_episodes = values.attrs.get("built_in") in ("episode_return", "episode_length")
    if is_of_episodes and values.attrs.get("mean_over") == "updates":
        notes.append("weighted by steps")
    notes += ["IQM"] if statistic == "iqm" else []
    return f"{label} ({', '.join(notes)})" if notes else label


def metric_phrase(values: xr.DataArray) -> str:
    """Names a variable in the middle of a heading, such as "mean RMSPBE"."""
    label = metric_label(values)
    return label[0].lower() + label[1:] if label[1:2].islower() else label


def is_error(values: xr.DataArray) -> bool:
    """Whether a variable is a built-in error. Those are never negative, and get a log scale."""
    return values.attrs.get("built_in") in _ERRORS


def number(value: float, digits: int = 3) -> str:
    """Formats a number to `digits` significant digits, without an exponent for ordinary sizes."""
    return f"{float(f'{value:.{digits}g}'):g}"


def setting(values: Mapping[str, object]) -> str:
    """Formats hyper-parameters as text, such as "α = 0.25, η = 1"."""
    shown = {k: number(v) if isinstance(v, float) else v for k, v in values.items()}
    return ", ".join(f"{SYMBOLS.get(name, name)} = {value}" for name, value in shown.items())
