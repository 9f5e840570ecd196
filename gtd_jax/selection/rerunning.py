"""`gtd.rerun`."""

import dataclasses
from typing import Any, Unpack, overload

import jax
import numpy as np
import xarray as xr

from gtd_jax.control.agent import Agent
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.metrics import Metric, frozen_return
from gtd_jax.problems.grid import ProblemGrid, Problems, as_grid
from gtd_jax.results.bounds import BOUNDS, common_bounds
from gtd_jax.results.datasets import record_of
from gtd_jax.results.merging import agree
from gtd_jax.results.record import Record, Runs, state_names
from gtd_jax.running.options import Options
from gtd_jax.running.resolved_metrics import OneMetric
from gtd_jax.running.start import read_steps_done
from gtd_jax.selection.selections import (
    grid_for,
    holds_functions,
    selected_like,
    settings_of,
    swept_for,
)
from gtd_jax.sweeping import labels, several
from gtd_jax.sweeping.grid_sweep import Keywords, run_studies, run_study
from gtd_jax.sweeping.settings import Seeds, read_seeds
from gtd_jax.sweeping.several import Algorithms
from gtd_jax.sweeping.study import KeptOutputs, Study
from gtd_jax.tracing import flags


@overload
def rerun(
    chosen: xr.Dataset,
    algorithm: Algorithm,
    problem_or_grid: Problems,
    *,
    seeds: Seeds | None = None,
    **options: Unpack[Keywords],
) -> xr.Dataset: ...


@overload
def rerun(
    chosen: dict[str, xr.Dataset],
    algorithm: Algorithms,
    problem_or_grid: Problems,
    *,
    seeds: Seeds | None = None,
    **options: Unpack[Keywords],
) -> dict[str, xr.Dataset]: ...


def rerun(
    chosen: xr.Dataset | dict[str, xr.Dataset],
    algorithm: Algorithm | Algorithms,
    problem_or_grid: Problems,
    *,
    seeds: Seeds | None = None,
    **options: Unpack[Keywords],
) -> xr.Dataset | dict[str, xr.Dataset]:
    """Runs chosen settings again on fresh seeds, for a score that the choice has not flattered.

    The seeds that chose a setting give it an optimistic score. This repeats the same experiment on
    others, after checking that the algorithm and the problems are the ones that were swept.

    Args:
        chosen: A result, or a dict of results by name, usually from `gtd.stats.best`.
        algorithm: The algorithm that was swept, or the list or dict of them.
        problem_or_grid: The problem or the grid that was swept. For a selection of tasks, those
            tasks are enough.
        seeds: A count of seeds to follow the highest one used, or a sequence of unused seeds.
            Default: as many as before.
        **options: Keywords of `gtd.sweep` to change, such as `curve_points`. Metric functions that
            you wrote have to be passed again, and so does a `state`.

    Returns:
        A result with the problems and the settings of `chosen`, on the new seeds. For a dict of
        results, a dict with the same keys.

    Raises:
        ValueError: If the algorithm, the problems or the start state differ from those that were
            swept, or a seed was already used. If a metric function was not passed again. If
            `chosen` comes from `gtd.exact.sweep`, which has no seeds.

    Examples:
        >>> import gtd_jax as gtd
        >>> walk, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, walk, grid, seeds=4, steps=100, progress=False)
        >>> gtd.rerun(gtd.stats.best(result), gtd.tdc, walk, progress=False).seed.values.tolist()
        [4, 5, 6, 7]
    """
    changes: dict[str, Any] = dict(options)
    how = "progress", "checkpoint", "executor", "backend"
    execution = {name: changes.pop(name) for name in how if name in changes}
    named = several.by_name(algorithm)
    state = changes.pop("state", None)

    def study(name: str, result: xr.Dataset) -> Study:
        swept = swept_for(name, result, named)
        start_state = several.state_for(state, name, swept)
        return _study(result, swept, grid, seeds, start_state, dict(changes))

    with flags.plain_arithmetic():
        grid = as_grid(problem_or_grid)
        if not isinstance(chosen, dict):
            return selected_like(
                chosen, run_study(study(record_of(chosen).algorithm, chosen), **execution)
            )
        results = run_studies(
            {name: study(name, result) for name, result in chosen.items()}, **execution
        )
        return {name: selected_like(chosen[name], result) for name, result in results.items()}


def _study(
    chosen: xr.Dataset,
    algorithm: Algorithm,
    grid: ProblemGrid,
    seeds: Seeds | None,
    state: object,
    changes: dict[str, Any],
) -> Study:
    """Builds the sweep of the chosen settings, and checks that it is the same experiment."""
    record = record_of(chosen)
    if record.runs is None:
        raise ValueError("an exact result has no seeds to rerun; pass its setting to gtd.sweep")
    if state is None and record.problems[0].algorithm_code:  # which an older result lacks
        grid = grid_for(chosen, grid)
        if list(grid.axes) == list(record.problem_axes):
            record = record.restricted({name: own.tolist() for name, own in grid.axes.items()})
    assert record.runs
    keeps = KeptOutputs(*(bool(changes.pop(name, False)) for name in ("weights", "keep_state")))
    steps_done = read_steps_done(state, changes.pop("steps_done", None))
    version = changes.pop("version", None)
    original_options = _options(chosen, record.runs, changes)
    if changes.keys() & {"steps", "episodes"}:
        changes = {"steps": None, "episodes": None} | changes
    settings = settings_of(algorithm, chosen)
    fresh_seeds = _fresh_seeds(chosen, seeds)
    options = dataclasses.replace(original_options, **changes)
    study = Study(
        algorithm, grid, settings, fresh_seeds, options, keeps, state, steps_done, version
    )

    new_record = labels.record(study)
    differences = record.differences(new_record, "problems", "code", "start_state")
    proven = record.proves_same_algorithm(new_record)
    if not (differences or proven) and isinstance(algorithm, Agent):
        # Rounding can change an action, so an agent need not repeat its numbers.
        differences, proven = _agent_differences(chosen, record, new_record, study)
    if differences:
        raise ValueError(
            "this is not the algorithm and the problem that the result was swept on. They differ "
            f"in: {'; '.join(differences)}. Pass the ones that were swept. To try a setting on "
            "others, give it to gtd.sweep"
        )
    if not proven:
        _check_by_repeating(chosen, dataclasses.replace(study, options=original_options))
    return study


def _agent_differences(
    chosen: xr.Dataset, old: Record, new: Record, study: Study
) -> tuple[list[str], bool]:
    """How an agent has changed across precisions or versions, and whether anything was compared."""
    assert old.runs is not None
    assert new.runs is not None
    if old.versions == new.versions:
        with jax.enable_x64(old.runs.precision == "float64"):
            at_old_precision = labels.record(dataclasses.replace(study, state=None))
        return old.differences(at_old_precision, "code"), old.proves_same_algorithm(
            at_old_precision
        )
    # Another release of this library may lay out the rest of the state differently.
    same_release = old.versions[0] == new.versions[0]
    kinds = (labels.WEIGHT_SHAPES, labels.STATE_SHAPES) if same_release else labels.WEIGHT_SHAPES
    known = dict(old.runs.code)
    if weights := [chosen[name] for name in state_names(chosen) if name.startswith("state.theta")]:
        cell = dict.fromkeys(chosen.diverged.dims, 0)  # release 0.2.0 recorded no shapes
        known.setdefault(labels.WEIGHT_SHAPES, str(sorted(x.isel(cell).shape for x in weights)))
    names = [name for name in known if name.startswith(kinds) and name in new.runs.code]
    changed = [name for name in names if known[name] != new.runs.code[name]]
    return changed, bool(names) and not (holds_functions(old) or new.runs.calls_back)


def _options(chosen: xr.Dataset, runs: Runs, changes: dict[str, Any]) -> Options:
    """Rebuilds the sweep's options, with its built-in metrics. Others must be in `changes`."""
    metrics: dict[str, OneMetric] = {}
    for name, metric in runs.metrics.items():
        if metric.built_in == "frozen_return":
            metrics[name] = frozen_return(
                metric.arguments["episodes"], greedy=bool(metric.arguments["greedy"])
            )
        elif metric.built_in:
            bounds = common_bounds(chosen.get(f"{name}_mean", xr.DataArray()).attrs.get(BOUNDS))
            metrics[name] = Metric(metric.built_in, metric.better, bounds=bounds)
        elif "metrics" not in changes:
            raise ValueError(f"the metric {name!r} is your own function; pass it again in metrics=")
    length = {"steps": None, "episodes": None, f"{runs.unit}s": runs.length}
    keywords: dict[str, Any] = {
        "curve_points": runs.curve_points,
        "errors_at": runs.errors_at,
        **length,
    }
    return Options(metrics=metrics or changes.get("metrics", {}), **keywords)


def _fresh_seeds(chosen: xr.Dataset, seeds: Seeds | None) -> np.ndarray:
    used = np.atleast_1d(chosen.seed.values)
    fresh = read_seeds(len(used) if seeds is None else seeds)
    if seeds is None or not np.ndim(seeds):
        return read_seeds(fresh + used.max() + 1)
    if (stale := np.intersect1d(fresh, used)).size:
        raise ValueError(f"seeds must be fresh, but {stale[0]} helped to choose the setting")
    return fresh


def _check_by_repeating(chosen: xr.Dataset, study: Study) -> None:
    """Checks that an old seed repeats its final metrics.

    Fingerprints hold for one version only, so across versions this is what identifies an algorithm.
    """
    old = chosen.isel(seed=0) if "seed" in chosen.dims else chosen
    repeated = run_study(dataclasses.replace(study, seeds=old.seed.values[None]), progress=False)
    repeated = selected_like(chosen, repeated).isel(seed=0)
    names = [name for name in repeated.data_vars if str(name).endswith("_final") and name in old]
    for name in names:
        if not agree(*(final.values for final in xr.broadcast(old[name], repeated[name]))):
            raise ValueError(
                f"this {study.algorithm.name} is not the algorithm that was swept: with seed "
                f"{old.seed.item()} it does not repeat the result's {name}"
            )
