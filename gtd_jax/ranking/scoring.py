"""Tunes, scores and tests one learner on one family, or reads the result from a checkpoint."""

import contextlib
import dataclasses
import functools
import json
import threading
import uuid
from pathlib import Path

import numpy as np
import xarray as xr

from gtd_jax import stats
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.ranking import instability, suite
from gtd_jax.ranking.chosen_runs import ERROR, numbered, run_chosen
from gtd_jax.ranking.sharing import Padded
from gtd_jax.ranking.suite import ProblemSet
from gtd_jax.results import naming
from gtd_jax.results.record import SETTING
from gtd_jax.results.storage import load, save
from gtd_jax.running.compatibility import encoded_for
from gtd_jax.running.options import Options
from gtd_jax.running.resolved_metrics import OneMetric
from gtd_jax.stats.choosing import lies_on_edge
from gtd_jax.sweeping import labels
from gtd_jax.sweeping.grid_sweep import run_study
from gtd_jax.sweeping.settings import Settings
from gtd_jax.sweeping.study import Study
from gtd_jax.tracing.fingerprints import digest

_FILES = threading.Lock()  # HDF5 is not safe in threads


def study_of(
    algorithm: Algorithm, settings: Settings, family: ProblemSet, metric: OneMetric
) -> Study:
    """The runs that tune and score a learner on a family."""
    options = Options(family.steps, None, {ERROR: metric}, 0, family.errors_at)
    grid = numbered(family.as_scored(family.problems))
    return Study(algorithm, grid, settings, np.arange(2 * family.seeds), options)


def score(
    study: Study, padded: Padded, edge_gain: float, folder: Path | None, stop: threading.Event
) -> xr.Dataset:
    """Scores a learner on each problem of a family, at the setting that is chosen there.

    The result has `error` over `problem` and the scoring seeds, and `on_edge` and the `Verdicts`
    over `problem`. A setting on the edge is flagged only if those inside have over `edge_gain`
    times its error. Soon after `stop` is set, the call ends with a `CancelledError`.
    """
    if folder is None:
        return _measured(study, padded, edge_gain, stop)
    path = folder / f"{_identity(study, edge_gain)}.nc"
    # A file that is missing or damaged is computed again.
    with _FILES, contextlib.suppress(FileNotFoundError, ValueError):
        return load(path)
    scores = _measured(study, padded, edge_gain, stop)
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


def _measured(study: Study, padded: Padded, edge_gain: float, stop: threading.Event) -> xr.Dataset:
    # For a network, encoding may draw samples, which each study would otherwise do anew.
    encoded = functools.cache(functools.partial(encoded_for, study.algorithm))
    grids = (numbered(list(map(encoded, problems))) for problems in padded)
    scored, tested = (dataclasses.replace(study, grid=grid) for grid in grids)
    tuning, scoring = (dataclasses.replace(scored, seeds=half) for half in np.split(study.seeds, 2))
    result = run_study(tuning, progress=False, stop=stop)
    best = best_inside = stats.best(result, allow_diverged=True)
    per_problem = best.error_mean.isel(seed=0, drop=True)
    on_edge = best.on_edge.broadcast_like(per_problem).values
    inside = np.flatnonzero(~lies_on_edge(result, result, [SETTING]).values)
    if compared := on_edge.any() and inside.size:
        best_inside = stats.best(result.isel({SETTING: inside}), allow_diverged=True)
    chosen = np.column_stack(
        [choice[SETTING].broadcast_like(per_problem) for choice in (best, best_inside)]
    )
    both = run_chosen(scoring, chosen, f"{ERROR}_mean", stop, was_swept=True)
    errors, errors_inside = np.moveaxis(both, 2, 0)
    if compared:
        with np.errstate(invalid="ignore", over="ignore"):  # a run that diverged scores infinity
            on_edge = on_edge & (errors_inside.mean(axis=1) > edge_gain * errors.mean(axis=1))
    tuned = {
        name: np.sort(coordinate.values)[coordinate.size // 2].item()
        for name, coordinate in best.coords.items()
        if name in study.algorithm.hyper and coordinate.dims == ("problem",)
    }
    verdicts = instability.verdicts(tested, chosen[:, 0], stop)
    variables = {
        "error": (("problem", "seed"), errors),
        "on_edge": ("problem", on_edge),
        **{name: ("problem", values) for name, values in verdicts._asdict().items()},
    }
    return xr.Dataset(variables, attrs={"stability": "sampled", "setting": naming.setting(tuned)})
