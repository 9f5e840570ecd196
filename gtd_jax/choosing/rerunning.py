"""`gtd.rerun`."""

import json
from typing import Any

import numpy as np
import xarray as xr

from gtd_jax.checks.axes import fixed
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.grid import as_grid
from gtd_jax.sweeping.grid_sweep import sweep
from gtd_jax.sweeping.study import read_seeds


def rerun(
    chosen: xr.Dataset,
    algorithm: Algorithm,
    problem_or_grid: Any,
    *,
    seeds: Any = None,
    **options: Any,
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
    record, used = chosen.attrs, np.atleast_1d(chosen.seed.values)
    if record.get("algorithm") != algorithm.name:
        raise ValueError(f"the result is of {record.get('algorithm')}, and not of {algorithm.name}")
    grid = as_grid(problem_or_grid)
    digests = [json.loads(problem.record)["digest"] for problem in grid.problems]
    if digests != [problem["digest"] for problem in json.loads(record["problems"])]:
        raise ValueError("problem_or_grid is not what the result was swept on")
    fresh = read_seeds(len(used) if seeds is None else seeds)
    if seeds is None or not np.ndim(seeds):
        fresh = fresh + used.max() + 1
    elif (stale := np.intersect1d(fresh, used)).size:
        raise ValueError(f"seeds must be fresh, but {stale[0]} helped to choose the setting")

    hyper = {name: fixed(value) for name, value in json.loads(record["fixed"]).items()}
    wanted: dict[str, Any] = {}
    for name, axis in json.loads(record["swept"]).items():
        labels = np.unique(chosen[name].values).tolist()
        wanted[name] = {label: axis["values"][axis["labels"].index(label)] for label in labels}
    same = {
        key: record[key]
        for key in ("steps", "episodes", "curve_points", "errors_at")
        if key in record
    }
    if options.keys() & {"steps", "episodes"}:
        same = {key: value for key, value in same.items() if key not in ("steps", "episodes")}
    same["metrics"] = json.loads(record["metrics"])
    result = sweep(algorithm, grid, hyper | wanted, seeds=fresh, **same | options)

    result = result.sel({name: chosen[name].values for name in grid.axes if name in chosen.coords})
    result = result.sel({name: chosen[name].reset_coords(drop=True) for name in wanted})
    flags = {
        name: chosen[name].variable for name in ("on_edge", "all_diverged") if name in chosen.coords
    }
    return result.assign_coords(flags)
