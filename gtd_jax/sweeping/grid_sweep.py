"""`gtd.sweep`."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from threading import Event
from typing import TypeAlias, TypedDict, Unpack, overload

import jax
import numpy as np
import xarray as xr

from gtd_jax.engine.backends.processors import Backend
from gtd_jax.engine.driver import Finished, execute
from gtd_jax.engine.loop import Tile
from gtd_jax.learner.algorithm import Algorithm, LearnerState
from gtd_jax.problems.grid import Problems, as_grid
from gtd_jax.results.datasets import with_backends, with_record
from gtd_jax.running.options import CurvePoints, ErrorsAt, Options
from gtd_jax.running.resolved_metrics import Metrics
from gtd_jax.running.start import read_steps_done
from gtd_jax.sweeping import labels, several
from gtd_jax.sweeping.batches import batch_of
from gtd_jax.sweeping.identity import checkpoint_request
from gtd_jax.sweeping.settings import Grid, Seeds, read_seeds, read_settings
from gtd_jax.sweeping.several import Algorithms, Folder
from gtd_jax.sweeping.study import KeptOutputs, Study
from gtd_jax.tracing import flags

Earlier: TypeAlias = LearnerState | xr.Dataset | Mapping[str, LearnerState | xr.Dataset] | None


class Keywords(TypedDict, total=False):
    """The keywords of `sweep`, but for `seeds`."""

    steps: int | None
    episodes: int | None
    metrics: Metrics | None
    curve_points: CurvePoints
    errors_at: ErrorsAt
    weights: bool
    keep_state: bool
    state: Earlier
    steps_done: int | None
    progress: bool
    checkpoint: Folder
    version: str | None
    executor: Executor | None
    backend: Backend


@overload
def sweep(
    algorithm: Algorithm,
    problem_or_grid: Problems,
    hyper: Grid,
    *,
    seeds: Seeds,
    **keywords: Unpack[Keywords],
) -> xr.Dataset: ...


@overload
def sweep(
    algorithm: Algorithms,
    problem_or_grid: Problems,
    hyper: Grid,
    *,
    seeds: Seeds,
    **keywords: Unpack[Keywords],
) -> dict[str, xr.Dataset]: ...


def sweep(
    algorithm: Algorithm | Algorithms,
    problem_or_grid: Problems,
    hyper: Grid,
    *,
    seeds: Seeds,
    steps: int | None = None,
    episodes: int | None = None,
    metrics: Metrics | None = None,
    curve_points: CurvePoints = 100,
    errors_at: ErrorsAt = "auto",
    weights: bool = False,
    keep_state: bool = False,
    state: Earlier = None,
    steps_done: int | None = None,
    progress: bool = True,
    checkpoint: Folder = None,
    version: str | None = None,
    executor: Executor | None = None,
    backend: Backend = "auto",
) -> xr.Dataset | dict[str, xr.Dataset]:
    """Runs an algorithm on every problem, setting and seed.

    Args:
        algorithm: A learner or an agent: built in, composed or your own. A list or a dict of them
            gives a dict of results by name, and each ignores the hyper-parameters that it lacks.
        problem_or_grid: A problem, a family, a dict of named ones, or a `problem_grid`. They may
            differ in their observations and actions.
        hyper: A dict that gives each hyper-parameter one value, or values to sweep: a sequence, or
            a dict of labelled values. A list of settings instead makes the one axis `setting`.
            Several algorithms may have a grid each, in a dict by their names.
        seeds: A count, or a sequence of integers. Seed s is `run` with `jax.random.key(s)`.
        steps: The length of a run. Pass this or `episodes`.
        episodes: The length of a run, with metrics taken at each episode's end.
        metrics: Names, `(problem, theta) -> numbers` functions or `Metric`s, or a dict of them.
            The default is "rmspbe", to which a log adds "value". For an agent it is
            "episode_return" and "episode_length".
        curve_points: How many points a curve keeps, from 0 to the end; "all", or 0 for no curve.
        errors_at: Take a metric's mean over all "updates", or over the "curve_points" of a default
            curve. "auto" picks the latter for an error that costs far more than an update.
        weights: Also return the final weights, as `theta`.
        keep_state: Also return each run's whole state, so that a later sweep can go on from it.
        state: What to go on from, in a new episode: a learner's state for all runs, or a result
            with `keep_state`, in which each run finds its own; or a dict of those by name.
        steps_done: The steps behind a learner's state, for an agent's schedule and for metrics.
            Default: the count in an agent's state, and otherwise 0.
        progress: Show a progress bar, in a terminal or a notebook.
        checkpoint: A folder. The same call goes on from there after any interruption, and
            `gtd.load_checkpoint` reads what is finished so far.
        version: Names the state of your host callbacks, whose edits a checkpoint cannot see.
        executor: Runs the tiles, for example on a cluster. Default: all local cores or devices.
        backend: "auto" is native code on JAX's default device, or else XLA there. "cpu" and "gpu"
            are native code on that kind of processor, and "xla" is XLA on the default device.

    Returns:
        A Dataset over the problem axes, the swept hyper-parameters and `seed`. It holds `diverged`
        and, per metric, `<metric>_mean`, `<metric>_final` and the curve `<metric>` along `step`
        or `episode`. A run that diverged has the worst score, never NaN. The attribute `backend`
        says whether it ran as native code, or else why it ran on XLA. If sparse features had to be
        made dense, the attribute `dense_because` says why.

    Raises:
        ValueError: If an argument is invalid, the algorithm does not apply to a problem, a metric
            cannot be taken there, `state` does not fit, or the result would not fit in memory.
            If `checkpoint` holds another sweep. If `hyper` is traced, which needs `gtd.run_grid`.
            If a problem gives NaN or infinity, or an agent takes an action that it may not.
            If `backend` is "cpu" or "gpu", and native code cannot run the sweep there.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, hyper = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, hyper, seeds=4, steps=100, progress=False)
        >>> dict(result.rmspbe.sizes)
        {'alpha': 2, 'seed': 4, 'step': 100}
    """
    options = Options(steps, episodes, metrics, curve_points, errors_at)
    keeps = KeptOutputs(bool(weights), bool(keep_state))
    is_single = isinstance(algorithm, Algorithm)
    algorithms = several.by_name(algorithm)
    with flags.plain_arithmetic():
        grids = dict.fromkeys(algorithms, hyper)
        if not is_single:
            grids = several.grids_by_name(algorithms, hyper)
        settings = {name: read_settings(each, grids[name]) for name, each in algorithms.items()}
        grid = as_grid(problem_or_grid)
        seeds = read_seeds(seeds)
        studies = {}
        for name, each in algorithms.items():
            if any(isinstance(v, jax.core.Tracer) for v in jax.tree.leaves(grids[name])):
                raise ValueError("sweep cannot run inside jit, vmap or grad; gtd.run_grid can")
            earlier = several.state_for(state, name, each)
            earlier_steps = read_steps_done(earlier, steps_done)
            studies[name] = Study(
                each, grid, settings[name], seeds, options, keeps, earlier, earlier_steps, version
            )
        if is_single:
            return run_study(studies.popitem()[1], progress, checkpoint, executor, backend)
        return run_studies(studies, progress, checkpoint, executor, backend)


def run_studies(
    studies: Mapping[str, Study],
    progress: bool = True,
    checkpoint: Folder = None,
    executor: Executor | None = None,
    backend: Backend = "auto",
) -> dict[str, xr.Dataset]:
    """Runs sweeps by name. All are checked before the first begins."""
    with flags.quiet_overflow():
        for study in studies.values():
            labels.check_names(study)
            labels.record(study)
            study.starts  # noqa: B018
    folders = several.note_folders(checkpoint, studies)
    return {
        name: run_study(study, progress, folders[name], executor, backend)
        for name, study in studies.items()
    }


@flags.quiet_overflow()
def run_study(
    study: Study,
    progress: bool = True,
    checkpoint: Folder = None,
    executor: Executor | None = None,
    backend: Backend = "auto",
    stop: Event | None = None,
) -> xr.Dataset:
    """Runs a checked sweep. Another thread can end it, with a `CancelledError`, through `stop`."""
    labels.check_names(study)
    record = labels.record(study)
    layout = labels.layout(study)
    backends: set[str] = set()
    request = None if checkpoint is None else checkpoint_request(checkpoint, study, record, layout)
    batches = [batch_of(study, *pair) for pair in zip(study.groups, study.starts, strict=True)]

    def checked(finished: Finished) -> tuple[int, Tile, dict[str, np.ndarray]]:
        finished.results.faults.refuse()
        backends.add(finished.backend)
        return finished.batch, finished.tile, finished.results.variables

    with progress_bar(study.algorithm.label, study.runs, progress) as report:
        tiles = execute(
            batches,
            executor=executor,
            backend=backend,
            checkpoint=request,
            progress=report,
            stop=stop,
        )
        with contextlib.closing(tiles):
            result = layout.gather(map(checked, tiles))
    for group in study.groups:
        if cause := group.spec.adapter.dense_because:
            result.attrs["dense_because"] = cause
    return with_backends(with_record(result, record), backends)


@contextlib.contextmanager
def progress_bar(
    title: str, total: int, shown: bool, unit: str = "runs"
) -> Iterator[Callable[[float], object]]:
    """Shows a progress bar, and yields a function that adds an amount of finished work to it."""
    # Elsewhere a bar cannot be drawn again in its place, and would fill a log.
    if not (shown and (sys.stderr.isatty() or "ipykernel" in sys.modules)):
        yield lambda done: None
        return
    with warnings.catch_warnings(action="ignore"):  # it falls back to text without ipywidgets
        from tqdm.auto import tqdm

    layout = "{l_bar}{bar}| {total:,} " + unit + " [{elapsed}<{remaining}]"
    with tqdm(desc=title, total=total, bar_format=layout, leave=False) as bar:
        yield lambda done: bar.update(min(done, total - bar.n))
