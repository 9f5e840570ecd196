"""Tunes, scores and tests one learner on one family, or reads the result from a checkpoint."""

import contextlib
import dataclasses
import json
import threading
import uuid
from pathlib import Path

import numpy as np
import xarray as xr

from gtd_jax import stats
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.grid import ProblemGrid
from gtd_jax.ranking import instability, suite
from gtd_jax.ranking.suite import ProblemSet
from gtd_jax.results import naming
from gtd_jax.results.record import SETTING
from gtd_jax.results.storage import load, save
from gtd_jax.running.options import Options
from gtd_jax.running.resolved_metrics import OneMetric
from gtd_jax.stats.choosing import lies_on_edge
from gtd_jax.sweeping import labels
from gtd_jax.sweeping.grid_sweep import run_study
from gtd_jax.sweeping.settings import Settings
from gtd_jax.sweeping.study import Study
from gtd_jax.tracing.fingerprints import digest

_FILES = threading.Lock()  # HDF5 is not safe in threads


def score(
    algorithm: Algorithm,
    settings: Settings,
    family: ProblemSet,
    metric: OneMetric,
    edge_gain: float,
    folder: Path | None,
    stop: threading.Event,
) -> xr.Dataset:
    """Scores a learner on each problem of a family, at the setting that is chosen there.

    The result has `error` over `problem` and the scoring seeds, and `on_edge` and `unstable` over
    `problem`. A setting on the edge is flagged only if those inside have over `edge_gain` times its
    error. Soon after `stop` is set, the call ends with a `CancelledError`.
    """
    grid = ProblemGrid({"problem": np.arange(len(family.problems))}, tuple(family.problems))
    options = Options(family.steps, None, {"error": metric}, 0, family.errors_at)
    study = Study(algorithm, grid, settings, np.arange(2 * family.seeds), options)
    if folder is None:
        return _measured(study, edge_gain, stop)
    path = folder / f"{_identity(study, edge_gain)}.nc"
    # A file that is missing or damaged is computed again.
    with _FILES, contextlib.suppress(FileNotFoundError, ValueError):
        return load(path)
    scores = _measured(study, edge_gain, stop)
    with _FILES:
        save(scores, path)
    return scores


def _identity(study: Study, edge_gain: float) -> str:
    """Hashes everything that decides the scores. The algorithm's names are left out."""
    record = dataclasses.replace(labels.record(study), algorithm="", label="", family="", variant=0)
    versions: list[object] = [suite.VERSION, instability.VERSION, edge_gain]
    if record.runs and record.runs.calls_back:  # an edit would not show, so no score is reused
        versions.append(uuid.uuid4().hex)
    return digest(np.bytes_(json.dumps([versions, len(study.seeds), record.attributes()])))


def _measured(study: Study, edge_gain: float, stop: threading.Event) -> xr.Dataset:
    held_out = stats.held_out(result := run_study(study, progress=False, stop=stop))
    per_problem = held_out.error_mean.isel(seed=0, drop=True)
    chosen, on_edge = (
        held_out[name].broadcast_like(per_problem).values for name in (SETTING, "on_edge")
    )
    inside = np.flatnonzero(~lies_on_edge(result, result, [SETTING]).values)
    if on_edge.any() and inside.size:
        errors = stats.held_out(result.isel({SETTING: inside})).error_mean.mean("seed")
        on_edge = on_edge & (errors > edge_gain * held_out.error_mean.mean("seed")).values
    tuned = {
        name: np.sort(coordinate.values)[coordinate.size // 2].item()
        for name, coordinate in held_out.coords.items()
        if name in study.algorithm.hyper and coordinate.dims == ("problem",)
    }
    variables = {
        "error": (("problem", "seed"), held_out.error_mean.transpose("problem", "seed").values),
        "on_edge": ("problem", on_edge),
        "unstable": ("problem", instability.unstable(study, chosen, stop)),
    }
    return xr.Dataset(variables, attrs={"stability": "sampled", "setting": naming.setting(tuned)})
