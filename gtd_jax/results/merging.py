"""Joins results for further seeds or settings."""

import json
from typing import Any

import numpy as np
import xarray as xr

from gtd_jax.stats import swept

_MUST_AGREE = ("algorithm", "steps", "episodes", "errors_at", "precision")
_ROUNDING = 1e-3


def merge(*results: Any) -> xr.Dataset:
    """One result from several sweeps that differ only in their seeds or swept values.

    Together they must fill a whole grid, since a missing cell has no honest value. Where they
    overlap, they must agree. Axes keep the order in which their values first appear.
    """
    parts = list(
        results[0] if len(results) == 1 and isinstance(results[0], list | tuple) else results
    )
    if not parts:
        raise ValueError("there are no results to merge")
    first = parts[0]
    axes = [*swept(first), "seed"]
    for other in parts[1:]:
        swept(other)
        for what, own in _description(first, axes).items():
            if own != (theirs := _description(other, axes).get(what)):
                raise ValueError(
                    f"cannot merge results that differ in {what}: {own!r:.200} and {theirs!r:.200}"
                )

    labels = {a: list(dict.fromkeys(x for p in parts for x in p[a].values.tolist())) for a in axes}
    merged = first.reindex(labels, fill_value=dict.fromkeys(first.data_vars, False)).copy(deep=True)
    filled = np.zeros([len(own) for own in labels.values()], bool)
    for part in parts:
        cells = np.ix_(*(merged.indexes[a].get_indexer(part.indexes[a]) for a in axes))
        for name, variable in merged.data_vars.items():
            whole = variable.transpose(*axes, ...)
            new, seen = part[name].transpose(*whole.dims).values, filled[cells]
            if not np.allclose(whole.values[cells][seen], new[seen], rtol=_ROUNDING, atol=1e-6):
                raise ValueError(f"cannot merge results that overlap but disagree on {name}")
            whole.values[cells] = new
        filled[cells] = True
    if not filled.all():
        hole = ", ".join(
            f"{a}={labels[a][i]!r}" for a, i in zip(axes, np.argwhere(~filled)[0], strict=True)
        )
        raise ValueError(f"the results leave {(~filled).sum()} cells missing, such as {hole}")
    return merged.assign_attrs(swept=json.dumps(_joined_axes(parts)))


def _description(result: xr.Dataset, axes: list[str]) -> dict[str, Any]:
    """All that has to be the same, by the name under which a difference is reported."""
    record = result.attrs
    return {
        **{key: record.get(key) for key in _MUST_AGREE},
        "problems": [problem["digest"] for problem in json.loads(record["problems"])],
        "fixed hyper-parameters": json.loads(record["fixed"]),
        "axes": set(result.dims),
        "variables": set(result.data_vars),
        **json.loads(record.get("fingerprints", "{}")),
        **{str(k): own.values.tolist() for k, own in result.coords.items() if k not in axes},
    }


def _joined_axes(parts: list[xr.Dataset]) -> dict[str, Any]:
    joined: dict[str, dict[Any, Any]] = {}
    for part in parts:
        for name, axis in json.loads(part.attrs["swept"]).items():
            for label, value in zip(axis["labels"], axis["values"], strict=True):
                if joined.setdefault(name, {}).setdefault(label, value) != value:
                    raise ValueError(
                        f"cannot merge results in which {name}={label!r} has two values"
                    )
    return {
        name: {"labels": list(own), "values": list(own.values())} for name, own in joined.items()
    }
