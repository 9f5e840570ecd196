"""`gtd.sweep`."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any

import jax
import xarray as xr

from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.sweeping import labels
from gtd_jax.sweeping.checkpoints import open_checkpoint
from gtd_jax.sweeping.driver import drive, sizes_of
from gtd_jax.sweeping.planning import plan
from gtd_jax.sweeping.study import Study, read_study
from gtd_jax.sweeping.workers import open_workers


def sweep(
    algorithm: Algorithm,
    problem_or_grid: Any,
    hyper: Any,
    *,
    seeds: Any,
    steps: int | None = None,
    episodes: int | None = None,
    metrics: Any = None,
    curve_points: int | str = 100,
    errors_at: str = "auto",
    weights: bool = False,
    progress: bool = True,
    checkpoint: Any = None,
    executor: Executor | None = None,
) -> xr.Dataset:
    """Run an algorithm on every problem, setting and seed.

    Args:
        algorithm: Built in, composed, your own, or an agent.
        problem_or_grid: A problem, a family, a dict of named ones, or a `problem_grid`.
        hyper: By hyper-parameter, a sequence or a dict of labelled values to sweep, or one value.
        seeds: A count, or a sequence of integers. Seed s is `run` with `jax.random.key(s)`.
        steps: The length of a run. Pass this or `episodes`.
        episodes: The length of a run, with metrics taken at each episode's end.
        metrics: Names or `(problem, theta) -> scalar` functions, or a dict that names those.
            Default `("rmspbe",)`; a log adds "value"; agents have "episode_return" and
            "episode_length".
        curve_points: How many points a curve keeps, from 0 to the end; "all", or 0 for no curve.
        errors_at: Take metrics after all "updates", or at the "curve_points" only. "auto" picks
            the latter where an error costs far more than an update; the result says which.
        weights: Also return the final weights, as `theta`.
        progress: Show a progress bar.
        checkpoint: A folder. The same call goes on from there after any interruption.
        executor: Runs the tiles, for example on a cluster. Default: all local cores or devices.

    Returns:
        A Dataset over the problem axes, the swept hyper-parameters and `seed`. It holds `diverged`
        and, per metric, `<metric>_mean`, `<metric>_final` and the curve `<metric>` along `step`
        or `episode`. A run that diverged has the worst score, never NaN.

    Example:
        >>> import gtd_jax as gtd
        >>> problem, hyper = gtd.problems.boyan_chain(), {"alpha": [0.1, 0.5], "eta": 1}
        >>> result = gtd.sweep(gtd.tdc, problem, hyper, seeds=5, steps=200, progress=False)
        >>> dict(result.rmspbe.sizes)
        {'alpha': 2, 'seed': 5, 'step': 100}
    """
    options = {"metrics": metrics, "curve_points": curve_points, "errors_at": errors_at}
    study = read_study(
        algorithm, problem_or_grid, hyper, seeds, steps=steps, episodes=episodes, **options
    )
    if any(isinstance(value, jax.core.Tracer) for value in study.settings.values.values()):
        raise ValueError("sweep cannot run inside jit, vmap or grad; gtd.run_grid can")
    study.check_fits(weights)
    groups = study.groups()
    labels.check_names(study, groups, weights)

    with contextlib.ExitStack() as opened:
        workers = opened.enter_context(open_workers(executor))
        plans = [plan(g, sizes_of(study, g), workers.parallel, workers.platform) for g in groups]
        folder = None
        if checkpoint is not None:
            identity = labels.identity(study, groups, bool(weights), workers.platform)
            folder = opened.enter_context(open_checkpoint(checkpoint, identity, plans))
            plans = folder.plans
        report = opened.enter_context(_progress_bar(study)) if progress else lambda runs: None
        summary = drive(study, groups, plans, bool(weights), workers, folder, report)
    return labels.label(study, groups, summary)


@contextlib.contextmanager
def _progress_bar(study: Study) -> Iterator[Callable[[float], Any]]:
    with warnings.catch_warnings(action="ignore"):  # it falls back to text without ipywidgets
        from tqdm.auto import tqdm

    total = math.prod(study.shape)
    layout = "{l_bar}{bar}| {total:,} runs [{elapsed}<{remaining}]"
    with tqdm(desc=study.algorithm.label, total=total, bar_format=layout, leave=False) as bar:
        yield lambda runs: bar.update(min(runs, total - bar.n))
