"""Exact answers over a grid of problems and settings."""

import collections
from typing import Any

import numpy as np
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.exact.affine import Linearizer
from gtd_jax.exact.analysis import Stability
from gtd_jax.exact.moments import expected_errors
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.grid import as_grid
from gtd_jax.sweeping.labels import grid_attributes
from gtd_jax.sweeping.study import read_settings

_SQUARES = {"mspbe": "rmspbe", "msve": "rmsve"}


def sweep(
    algorithm: Algorithm,
    problem_or_grid: Any,
    hyper: Any,
    *,
    steps: int | None = None,
    metrics: Any = ("mspbe",),
    mean_square: bool = True,
) -> xr.Dataset:
    """The exact counterpart of `gtd.sweep`, with the same axes but no seeds.

    Args:
        algorithm: One whose update is affine.
        problem_or_grid: Finite problems.
        hyper: As in `gtd.sweep`.
        steps: If given, add the expected errors over this many updates.
        metrics: Which: "mspbe", "msve" or both.
        mean_square: Set to False to skip the radius, which takes nearly all of the time.

    Returns:
        A Dataset of `mean_stable`, `growth_rate`, `mean_square_radius` and `mean_square_stable`;
        with `steps`, also the curve `<metric>`, `<metric>_mean` and `<metric>_final`.
    """
    grid, settings = as_grid(problem_or_grid), read_settings(algorithm, hyper)
    if shared := set(grid.axes) & set(settings.axes):
        raise ValueError(f"{shared.pop()!r} is an axis of both the problems and the settings")
    metrics = [] if steps is None else [metrics] if isinstance(metrics, str) else list(metrics)
    roots = [inputs.one_of("metric", metric, _SQUARES) for metric in metrics]
    steps = 0 if steps is None else inputs.count("steps", steps)
    values = settings.take(np.arange(settings.count))
    each = [{name: own[i] for name, own in values.items()} for i in range(settings.count)]
    params = each[0] | settings.constants
    second_moments, fitted = mean_square or steps > 0, dict[Any, Any]()
    linearizers = [Linearizer(algorithm, params, p, second_moments, fitted) for p in grid.problems]
    errors = [[linearizer.problem.error(root) for root in roots] for linearizer in linearizers]

    names = ["mean_stable", "growth_rate"] + [
        "mean_square_radius",
        "mean_square_stable",
    ] * mean_square
    found: dict[str, list[Any]] = collections.defaultdict(list)
    for linearizer, own_errors in zip(linearizers, errors, strict=True):
        for setting in each:
            system = linearizer.system(**setting)
            verdict = Stability(system)
            for name in names:
                found[name].append(getattr(verdict, name))
            curves: Any = expected_errors(system, own_errors, steps) if metrics else []
            for metric, curve in zip(metrics, curves, strict=True):
                found[metric].append(curve)

    coords, shape = grid.axes | settings.axes, (*grid.shape, *settings.shape)
    variables: dict[str, Any] = {
        name: (tuple(coords), np.reshape(found[name], shape)) for name in names
    }
    for metric in metrics:
        curve, attrs = (
            np.reshape(found[metric], (*shape, steps)),
            {"metric": metric, "better": "lower"},
        )
        variables[f"{metric}_mean"] = tuple(coords), (curve / steps).sum(axis=-1), attrs
        variables[f"{metric}_final"] = tuple(coords), curve[..., -1], attrs
        variables[metric] = (*coords, "step"), curve, attrs
    coords |= {"step": np.arange(1, steps + 1)} if metrics else {}
    return xr.Dataset(variables, coords, grid_attributes(algorithm, grid, settings))
