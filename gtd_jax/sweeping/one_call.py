"""A whole grid as one pure, compiled call."""

import functools
from typing import Any

import jax
import numpy as np

from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.sampling import seed_keys
from gtd_jax.running.loop import Job
from gtd_jax.running.single import Run, summarised_run
from gtd_jax.sweeping.study import read_study, stack


def run_grid(
    algorithm: Algorithm,
    problems: Any,
    hyper: Any,
    *,
    seeds: Any,
    steps: int | None = None,
    episodes: int | None = None,
    metrics: Any = None,
    curve_points: int | str = 100,
    errors_at: str = "auto",
) -> Run:
    """`sweep` as one call of `vmap` and `lax.scan`, for use inside your own `jit` or `grad`.

    The values in `hyper` may be traced, and all problems must have one shape. It returns arrays of
    shape [*problem axes, *swept axes, seeds, ...], with a sweep's curves along a last
    axis. Outside `jit`, `sweep` is faster.
    """
    options = {"metrics": metrics, "curve_points": curve_points, "errors_at": errors_at}
    study = read_study(algorithm, problems, hyper, seeds, steps=steps, episodes=episodes, **options)
    study.check_fits(weights=True)
    groups = study.groups()
    first = groups[0]
    if any(not group.per_seed for group in groups) and len(groups) > 1:
        raise ValueError("run_grid needs problems of one shape; gtd.sweep takes any mixture")
    if first.per_seed:
        stacked = stack([stack(group.problems) for group in groups])
    else:
        stacked = stack(first.problems)
    settings = study.settings.take(np.arange(study.settings.count))
    length, marks = first.schedule
    keys = seed_keys(study.seeds)
    return _grid(first.job, length, first.per_seed, study.shape, marks, stacked, settings, keys)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _grid(
    job: Job, length: int, per_seed: bool, shape: tuple[int, ...], marks: Any, *arguments: Any
) -> Run:
    one = functools.partial(summarised_run, job, length, marks)
    settings = len(next(iter(arguments[1].values()), [None]))
    over_seeds = jax.vmap(one, (0 if per_seed else None, None, 0))
    over_settings = jax.vmap(over_seeds, (None, 0, None), axis_size=settings)
    summary = jax.vmap(over_settings, (0, None, None))(*arguments)
    summary = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[3:]), summary)
    curves = {name: curve[..., job.first_point :] for name, curve in summary.curve.items()}
    return Run(summary.state, curves, summary.diverged, summary.mean, summary.final)
