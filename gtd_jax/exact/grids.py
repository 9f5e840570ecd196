"""Exact answers over a grid of problems and settings."""

from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr

from gtd_jax.checks import inputs
from gtd_jax.checks.machine import fits_memory
from gtd_jax.exact.affine import Linearizer
from gtd_jax.exact.analysis import Stability
from gtd_jax.exact.moments import expected_errors
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.grid import Problems, as_grid
from gtd_jax.running.probing import Probe
from gtd_jax.sweeping.labels import grid_record
from gtd_jax.sweeping.settings import Grid, read_settings

_SQUARES = {"mspbe": "rmspbe", "msve": "rmsve"}
_VERDICTS = {"mean_stable", "trace_variance_finite", "mean_square_stable"}


def sweep(
    algorithm: Algorithm,
    problem_or_grid: Problems,
    hyper: Grid,
    *,
    steps: int | None = None,
    metrics: str | Sequence[str] = ("mspbe",),
    mean_square: bool = True,
) -> xr.Dataset:
    """Computes stability, and optionally expected errors, over a grid of problems and settings.

    This is the exact counterpart of `gtd.sweep`. Its result has the same axes, but no seeds.

    Args:
        algorithm: A linear learner whose update is affine in its weights and in its traces.
        problem_or_grid: A finite problem, or a grid of them.
        hyper: The settings, as in `gtd.sweep`.
        steps: If given, the result also has the expected errors over this many updates.
        metrics: Which expected errors to compute with `steps`: "mspbe", "msve" or both.
        mean_square: Set to False to skip the mean-square radius, which takes nearly all the time.

    Returns:
        A Dataset over the axes of the problems and the settings. It has `mean_stable`,
        `growth_rate`, `trace_radius` and `trace_variance_finite`, as in `Stability`, and with
        `mean_square` also `mean_square_radius` and `mean_square_stable`. With traces that radius is
        NaN, that verdict is left out, and the attribute `unknown` names both. If all problems have
        the same number of features, it has `fixed_point` over `feature`, which is NaN where there
        is none. With `steps`, it has `<metric>` over `step`, `<metric>_mean` and `<metric>_final`.
        If rounding leaves a verdict unknown in some cells, its variable holds 1 for True, 0 for
        False and NaN for unknown. `unknown` then names it, as it does an unknown `fixed_point`.

    Raises:
        ValueError: If the problems and the settings share the name of an axis, a metric is unknown
            or missing from a problem, `steps` is not a positive integer or is given for a learner
            with traces, or the result would not fit in memory. Also if `gtd.exact.stability`
            refuses the learner, one of the settings or one of the problems.

    Examples:
        >>> import gtd_jax as gtd
        >>> result = gtd.exact.sweep(gtd.td, gtd.problems.random_walk(), {"alpha": [0.1, 3]})
        >>> result.mean_stable.values.tolist(), result.mean_square_stable.values.tolist()
        ([True, True], [True, False])
    """
    grid = as_grid(problem_or_grid)
    settings = read_settings(algorithm, hyper)
    if shared := set(grid.axes) & set(settings.axes):
        raise ValueError(f"{shared.pop()!r} is an axis of both the problems and the settings")
    metrics = [] if steps is None else [metrics] if isinstance(metrics, str) else list(metrics)
    roots = [inputs.one_of("metric", metric, _SQUARES) for metric in metrics]
    steps = 0 if steps is None else inputs.count("steps", steps)
    shape = (*grid.shape, *settings.shape)
    second_moments = mean_square or steps > 0
    size = 16 * len(grid) * settings.count * (8 + len(metrics) * steps)
    fits_memory(size, "the result", "Lower steps, or thin the grid")
    analyses = []
    for batch in settings.groups():
        probes: dict[Hashable, Probe] = {}
        for cell, problem in enumerate(grid.problems):
            linearizer = Linearizer(algorithm, batch.one(), problem, second_moments, probes)
            analyses.append(
                (batch, cell, linearizer, [linearizer.problem.error(root) for root in roots])
            )

    names = ["mean_stable", "growth_rate", "trace_radius", "trace_variance_finite"]
    names += ["mean_square_radius", "mean_square_stable"] if mean_square else []
    tables = {name: np.empty((len(grid), settings.count)) for name in names}
    unknown: set[str] = set()
    sizes = {len(linearizer.problem.initial_weights) for _, _, linearizer, _ in analyses}
    fixed_points = np.full(
        (len(grid), settings.count, sizes.pop() if len(sizes) == 1 else 0), np.nan
    )
    curves = np.empty((len(metrics), len(grid), settings.count, steps))
    for batch, cell, linearizer, errors in analyses:
        for index, number in enumerate(batch.numbers):
            verdict = Stability(system := linearizer.system(**batch.one(index).traced_params))
            for name, table in tables.items():
                table[cell, number] = getattr(verdict, name)  # None becomes NaN.
            if fixed_points.size and verdict.fixed_point is not None:
                fixed_points[cell, number] = verdict.fixed_point
                if np.isnan(verdict.fixed_point).any():
                    unknown.add("fixed_point")
            if metrics:
                curves[:, cell, number] = expected_errors(system, errors, steps)

    unknown |= {name for name, table in tables.items() if np.isnan(table).any()}
    for name in _VERDICTS.intersection(names) - unknown:
        tables[name] = tables[name].astype(bool)
    coords = grid.axes | settings.axes
    variables = {
        name: xr.Variable(tuple(coords), table.reshape(shape)) for name, table in tables.items()
    }
    if fixed_points.size:
        variables["fixed_point"] = xr.Variable(
            (*coords, "feature"), fixed_points.reshape(*shape, -1)
        )
    attributes = grid_record(algorithm, grid, settings).attributes()
    if "mean_square_radius" in unknown:
        del variables["mean_square_stable"]
    if unknown:
        attributes["unknown"] = ", ".join(sorted(unknown))
    for metric, curve in zip(metrics, curves.reshape(len(metrics), *shape, steps), strict=True):
        attrs = {"metric": metric, "built_in": metric, "better": "lower"}
        variables[f"{metric}_mean"] = xr.Variable(
            tuple(coords), (curve / steps).sum(axis=-1), attrs
        )
        variables[f"{metric}_final"] = xr.Variable(tuple(coords), curve[..., -1], attrs)
        variables[metric] = xr.Variable((*coords, "step"), curve, attrs)
    coords |= {"step": np.arange(1, steps + 1)} if metrics else {}
    return xr.Dataset(variables, {**coords, **settings.coordinates}, attributes)
