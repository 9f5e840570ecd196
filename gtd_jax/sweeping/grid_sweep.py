"""`gtd.sweep`."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor

import jax
import numpy as np
import xarray as xr

from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.grid import Problems, as_grid
from gtd_jax.results.record import Json
from gtd_jax.running.measures import Metrics
from gtd_jax.running.options import CurvePoints, ErrorsAt, GivenParams, Options
from gtd_jax.sweeping import labels, planning
from gtd_jax.sweeping.checkpoints import open_checkpoint
from gtd_jax.sweeping.driver import drive
from gtd_jax.sweeping.settings import Seeds, read_seeds, read_settings
from gtd_jax.sweeping.study import Study
from gtd_jax.sweeping.workers import open_workers
from gtd_jax.tracing import flags
from gtd_jax.tracing.fingerprints import digest


@flags.with_plain_arithmetic
def sweep(
    algorithm: Algorithm,
    problem_or_grid: Problems,
    hyper: GivenParams,
    *,
    seeds: Seeds,
    steps: int | None = None,
    episodes: int | None = None,
    metrics: Metrics | None = None,
    curve_points: CurvePoints = 100,
    errors_at: ErrorsAt = "auto",
    weights: bool = False,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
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
        metrics: Names, `(problem, theta) -> scalar` functions or `Metric`s, or a dict of them.
            Default `("rmspbe",)`; a log adds "value"; agents have "episode_return" and
            "episode_length".
        curve_points: How many points a curve keeps, from 0 to the end; "all", or 0 for no curve.
        errors_at: Take a metric's mean over all "updates", or over the "curve_points" of a default
            curve. "auto" picks the latter for an error that costs far more than an update.
        weights: Also return the final weights, as `theta`.
        progress: Show a progress bar.
        checkpoint: A folder. The same call goes on from there after any interruption.
        executor: Runs the tiles, for example on a cluster. Default: all local cores or devices.

    Returns:
        A Dataset over the problem axes, the swept hyper-parameters and `seed`. It holds `diverged`
        and, per metric, `<metric>_mean`, `<metric>_final` and the curve `<metric>` along `step`
        or `episode`. A run that diverged has the worst score, never NaN.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, hyper = gtd.problems.boyan_chain(), {"alpha": [0.1, 0.5], "eta": 1}
        >>> result = gtd.sweep(gtd.tdc, problem, hyper, seeds=5, steps=200, progress=False)
        >>> dict(result.rmspbe.sizes)
        {'alpha': 2, 'seed': 5, 'step': 100}
    """
    options = Options(steps, episodes, metrics, curve_points, errors_at)
    settings, grid = read_settings(algorithm, hyper), as_grid(problem_or_grid)
    if any(isinstance(value, jax.core.Tracer) for value in settings.values.values()):
        raise ValueError("sweep cannot run inside jit, vmap or grad; gtd.run_grid can")
    study = Study(algorithm, grid, settings, read_seeds(seeds), options, bool(weights))
    return carry_out(study, progress, checkpoint, executor)


@flags.quiet_overflow()
def carry_out(
    study: Study,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
) -> xr.Dataset:
    """Run a checked sweep."""
    labels.check_names(study)
    record = labels.record(study)
    with contextlib.ExitStack() as opened:
        workers = opened.enter_context(open_workers(executor))
        plans = [planning.plan(group, workers.parallel, workers.platform) for group in study.groups]
        folder = None
        if checkpoint is not None:
            more = _beyond_the_record(study, workers.platform)
            folder = opened.enter_context(open_checkpoint(checkpoint, record, more, plans))
            plans = folder.plans
        report = opened.enter_context(_progress_bar(study)) if progress else lambda runs: None
        summary = drive(study, plans, workers, folder, report)
    return labels.label(study, record, summary)


def _beyond_the_record(study: Study, platform: str) -> dict[str, Json]:
    members = [own for group in study.groups if group.per_seed for own in group.problems]
    return {
        "seeds": study.seeds.tolist(),
        "a family's problems": digest([np.bytes_(own.identity) for own in members]),
        "weights": study.weights,
        "platform": platform,
        "GTD_JAX_CPU_TRICKS": planning.cpu_tricks(),
    }


@contextlib.contextmanager
def _progress_bar(study: Study) -> Iterator[Callable[[float], object]]:
    with warnings.catch_warnings(action="ignore"):  # it falls back to text without ipywidgets
        from tqdm.auto import tqdm

    total = study.runs
    layout = "{l_bar}{bar}| {total:,} runs [{elapsed}<{remaining}]"
    with tqdm(desc=study.algorithm.label, total=total, bar_format=layout, leave=False) as bar:
        yield lambda runs: bar.update(min(runs, total - bar.n))
