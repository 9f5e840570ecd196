"""`gtd.rerun`."""

import dataclasses
import os
from concurrent.futures import Executor
from typing import Any, TypedDict, Unpack

import numpy as np
import xarray as xr

from gtd_jax.agents import Agent
from gtd_jax.checks.axes import fixed
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.metrics import Metric
from gtd_jax.problems.grid import Problems, as_grid
from gtd_jax.results.datasets import record_of
from gtd_jax.results.merging import agree
from gtd_jax.results.record import Record, Runs
from gtd_jax.running.measures import Metrics, OneMetric
from gtd_jax.running.options import CurvePoints, ErrorsAt, Options
from gtd_jax.sweeping import labels
from gtd_jax.sweeping.grid_sweep import carry_out
from gtd_jax.sweeping.settings import Seeds, read_seeds, read_settings
from gtd_jax.sweeping.study import Study
from gtd_jax.tracing import flags


class _Changes(TypedDict, total=False):
    steps: int | None
    episodes: int | None
    metrics: Metrics | None
    curve_points: CurvePoints
    errors_at: ErrorsAt
    weights: bool
    progress: bool
    checkpoint: str | os.PathLike[str] | None
    executor: Executor | None


@flags.with_plain_arithmetic
def rerun(
    chosen: xr.Dataset,
    algorithm: Algorithm,
    problem_or_grid: Problems,
    *,
    seeds: Seeds | None = None,
    **options: Unpack[_Changes],
) -> xr.Dataset:
    """Run chosen settings again on fresh seeds, for a score that choosing has not flattered.

    Args:
        chosen: A result, usually from `gtd.stats.best`.
        algorithm: The one that was swept.
        problem_or_grid: The one that was swept.
        seeds: A count of seeds to follow the highest one used, or a sequence of unused ones.
            Default: as many as before.
        **options: Keywords of `sweep` to change, such as `curve_points`. Your own metric
            functions have to be passed again.

    Returns:
        A result like `chosen`, on the new seeds.
    """
    record, grid = record_of(chosen), as_grid(problem_or_grid)
    if record.runs is None:
        raise ValueError("an exact result has no seeds to rerun; pass its setting to gtd.sweep")
    if record.algorithm != algorithm.name:
        raise ValueError(f"the result is of {record.algorithm}, and not of {algorithm.name}")
    changes: dict[str, Any] = dict(options)
    how = {
        name: changes.pop(name)
        for name in ("progress", "checkpoint", "executor")
        if name in changes
    }
    weights, same = bool(changes.pop("weights", False)), _options(record.runs, changes)
    if changes.keys() & {"steps", "episodes"}:
        changes = {"steps": None, "episodes": None} | changes
    settings, fresh = read_settings(algorithm, _hyper(chosen, record)), _fresh_seeds(chosen, seeds)
    study = Study(algorithm, grid, settings, fresh, dataclasses.replace(same, **changes), weights)

    now = labels.record(study)
    if found := record.differences(now, "problems", "code"):
        raise ValueError(
            "this is not the algorithm and the problem that the result was swept on. They differ "
            f"in: {'; '.join(found)}"
        )
    if not record.proves_same_algorithm(now):
        _check_by_repeating(chosen, dataclasses.replace(study, options=same))
    kept = {k: chosen[k].variable for k in ("on_edge", "all_diverged") if k in chosen.coords}
    return _like(chosen, carry_out(study, **how)).assign_coords(kept)


def _hyper(chosen: xr.Dataset, record: Record) -> dict[str, object]:
    """The chosen settings. A function is only named in the record, so it must be the default."""
    hyper: dict[str, object] = {
        k: fixed(v) for k, v in record.fixed.items() if not isinstance(v, dict)
    }
    for name, axis in record.swept.items():
        wanted = np.unique(chosen[name].values).tolist()
        hyper[name] = {label: axis.values[axis.labels.index(label)] for label in wanted}
    return hyper


def _options(runs: Runs, changes: dict[str, Any]) -> Options:
    """Those of the sweep, with the metrics that can be made again."""
    metrics: dict[str, OneMetric] = {}
    for name, own in runs.metrics.items():
        if own.built_in:
            metrics[name] = Metric(own.built_in, own.better) if own.better else own.built_in
        elif "metrics" not in changes:
            raise ValueError(f"the metric {name!r} is your own function; pass it again in metrics=")
    length = {"steps": None, "episodes": None, f"{runs.unit}s": runs.length}
    given: dict[str, Any] = {
        "curve_points": runs.curve_points,
        "errors_at": runs.errors_at,
        **length,
    }
    return Options(metrics=metrics or changes.get("metrics", {}), **given)


def _fresh_seeds(chosen: xr.Dataset, seeds: Seeds | None) -> np.ndarray:
    used = np.atleast_1d(chosen.seed.values)
    fresh = read_seeds(len(used) if seeds is None else seeds)
    if seeds is None or not np.ndim(seeds):
        return read_seeds(fresh + used.max() + 1)
    if (stale := np.intersect1d(fresh, used)).size:
        raise ValueError(f"seeds must be fresh, but {stale[0]} helped to choose the setting")
    return fresh


def _like(chosen: xr.Dataset, result: xr.Dataset) -> xr.Dataset:
    """The problems and settings of `result` that `chosen` has."""
    record = record_of(result)
    result = result.sel({k: chosen[k].values for k in record.problem_axes if k in chosen.coords})
    return result.sel({name: chosen[name].reset_coords(drop=True) for name in record.swept})


def _check_by_repeating(chosen: xr.Dataset, study: Study) -> None:
    """Fingerprints hold for one version only, so across versions an old seed must repeat itself.

    An agent's need not, since rounding can change an action.
    """
    if isinstance(study.algorithm, Agent):
        return
    old = chosen.isel(seed=0) if "seed" in chosen.dims else chosen
    again = carry_out(dataclasses.replace(study, seeds=old.seed.values[None]), progress=False)
    again = _like(chosen, again).isel(seed=0)
    for name in (name for name in again.data_vars if str(name).endswith("_final") and name in old):
        if not agree(*(own.values for own in xr.broadcast(old[name], again[name]))):
            raise ValueError(
                f"this {study.algorithm.name} is not the algorithm that was swept: with seed "
                f"{old.seed.item()} it does not repeat the result's {name}"
            )
