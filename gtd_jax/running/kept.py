"""The states that a result kept, as today's learners hold them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeGuard

import jax
import numpy as np

from gtd_jax.learner.algorithm import LearnerState
from gtd_jax.learner.scaling import Moments, Scaling
from gtd_jax.learner.trainable import trainable
from gtd_jax.numerics.sums import Sum

if TYPE_CHECKING:
    import xarray as xr

STEPS_DONE = "steps_done"
_ROWS = "state.replay.rows.transitions."


def is_result(state: object) -> "TypeGuard[xr.Dataset]":
    return hasattr(state, "data_vars")  # xarray is slow to import


def kept_states(result: "xr.Dataset", like: LearnerState) -> "xr.Dataset":
    """The arrays of each run's state, with `steps_done` and `diverged`.

    `like` has the shapes and dtypes of the state that is to go on from them.
    """
    if STEPS_DONE not in result:
        raise ValueError("this result holds no states to go on from; sweep it with keep_state=True")
    kept = result[[*state_names(result), STEPS_DONE, "diverged"]]
    return _from_0_2_0(kept, like) if result.attrs.get("gtd_jax_version") == "0.2.0" else kept


def state_names(result: "xr.Dataset") -> list[str]:
    return [name for name in map(str, result.data_vars) if name.startswith(("state.", "state["))]


def _from_0_2_0(kept: "xr.Dataset", like: LearnerState) -> "xr.Dataset":
    """That release learned every leaf of a network, and its buffers held scaled rows."""
    every, weights = (_paths(tree) for tree in (like.theta, trainable(like.theta)))
    if frozen := tuple(every - weights):
        needed = {f"state{path}" for path in _paths(like)}
        kept = kept.drop_vars(
            k for k in state_names(kept) if k.endswith(frozen) and k not in needed
        )
    if f"{_ROWS}reward" not in kept or getattr(like, "scaling", None) is None:
        return kept
    kept = kept.transpose(*kept.diverged.dims, ...).copy(deep=True)
    rows = like.replay.rows.transitions  # type: ignore[attr-defined]
    for run in np.ndindex(kept.diverged.shape):
        arrays = {name: kept[name].values[(*run, ...)] for name in state_names(kept)}
        scaling = Scaling(_moments(arrays, "observations"), _moments(arrays, "returns"), 0, False)
        arrays[f"{_ROWS}reward"] *= np.asarray(scaling.reward_unit)
        for field in "phi", "next_phi", "next_phi_sampled":
            if (seen := scaling.observations) and (scaled := arrays.get(_ROWS + field)) is not None:
                raw = scaled * np.asarray(seen.deviation) + seen.mean.total
                scaled[...] = _representable(raw, getattr(rows, field).dtype)
    return kept


def _paths(tree: object) -> set[str]:
    return {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)}


def _moments(arrays: Mapping[str, np.ndarray], name: str) -> Moments | None:
    prefix = f"state.scaling.{name}"
    if f"{prefix}.count" not in arrays:
        return None
    mean, squares = (Sum(arrays[f"{prefix}.{k}.total"], 0) for k in ("mean", "squares"))
    return Moments(arrays[f"{prefix}.count"], mean, squares)


def _representable(raw: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return raw
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.clip(np.rint(raw), low, high)
