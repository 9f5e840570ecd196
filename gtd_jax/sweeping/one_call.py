"""A whole grid as one pure, compiled call."""

import dataclasses
import functools

import jax

from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.grid import Problems, as_grid
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.sampling import seed_keys
from gtd_jax.running.adapters import TracedParams
from gtd_jax.running.build import Summary
from gtd_jax.running.options import CurvePoints, ErrorsAt, Options
from gtd_jax.running.resolved_metrics import Metrics
from gtd_jax.running.single import Run, summarised_run
from gtd_jax.running.spec import RunSpec, Schedule
from gtd_jax.sweeping.settings import Grid, Seeds, read_seeds, read_settings
from gtd_jax.sweeping.study import Study, stack
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import bytes_of, signature
from gtd_jax.tracing.programs import jit_recent
from gtd_jax.tracing.types import Bits


@flags.with_plain_arithmetic
def run_grid(
    algorithm: Algorithm,
    problems: Problems,
    hyper: Grid,
    *,
    seeds: Seeds,
    steps: int | None = None,
    episodes: int | None = None,
    metrics: Metrics | None = None,
    curve_points: CurvePoints = 100,
    errors_at: ErrorsAt = "auto",
) -> Run:
    """Runs a whole grid as one compiled call, for use inside your own `jit` or `grad`.

    It does the work of `gtd.sweep` with `vmap` and `lax.scan`. Outside `jit`, `sweep` is faster.

    Args:
        algorithm: One learner or agent.
        problems: A problem, a family, a dict of named ones, or a `problem_grid`. All must have one
            shape.
        hyper: A dict of hyper-parameters or a list of settings, as in `gtd.sweep`. The values may
            be traced. A swept integer is always traced, so it cannot be a size.
        seeds: A count, or a sequence of integers. Seed s is `run` with `jax.random.key(s)`.
        steps: The length of a run. Pass this or `episodes`.
        episodes: The length of a run, with metrics taken at each episode's end.
        metrics: Names, functions or `Metric`s, or a dict of them, as in `gtd.sweep`.
        curve_points: How many points a curve keeps, from 0 to the end; "all", or 0 for no curve.
        errors_at: "auto", "updates" or "curve_points", as in `gtd.sweep`.

    Returns:
        The named tuple that `gtd.run` gives: `state`, `metrics`, `diverged`, `mean` and `final`.
        Each array has shape [*problem axes, *swept axes, seeds, ...]. The curves in `metrics` have
        the points of a sweep's curves along the next axis.

    Raises:
        ValueError: If the problems differ in shape, or listed settings differ in more than real
            numbers. Also for the causes that `gtd.run` lists.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, hyper = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> runs = gtd.run_grid(gtd.tdc, problem, hyper, seeds=4, steps=100, curve_points=11)
        >>> runs.mean["rmspbe"].shape, runs.metrics["rmspbe"].shape
        ((2, 4), (2, 4, 11))
    """
    options = Options(steps, episodes, metrics, curve_points, errors_at)
    settings = dataclasses.replace(read_settings(algorithm, hyper), integers=())
    study = Study(algorithm, as_grid(problems), settings, read_seeds(seeds), options)
    first = study.groups[0]
    options.check_fits(study.runs, 2 * bytes_of(first.probe.state))
    if len({(group.per_seed, signature(group.problems[0])) for group in study.groups}) > 1:
        raise ValueError("run_grid needs problems of one shape; gtd.sweep takes any mixture")
    if len({tuple(sorted(group.settings.static_params.items())) for group in study.groups}) > 1:
        raise ValueError("run_grid needs listed settings that differ in real numbers only")
    stacks = [stack(group.problems) for group in study.groups]
    layout = first.spec, options.length, first.per_seed, study.shape
    all_problems = stack(stacks) if first.per_seed else stacks[0]
    summary = _grid(
        *layout, first.schedule, all_problems, first.settings.traced_params, seed_keys(study.seeds)
    )
    summary.faults.refuse()
    return Run(summary.state, summary.curve, summary.diverged, summary.mean, summary.final)


@jit_recent(0, 1, 2, 3)
def _grid(
    spec: RunSpec,
    length: int,
    per_seed: bool,
    shape: tuple[int, ...],
    schedule: Schedule,
    problems: Problem,
    traced_params: TracedParams,
    keys: Bits,
) -> Summary:
    single_run = functools.partial(summarised_run, spec, length, schedule)
    settings = len(next(iter(traced_params.values()), [None]))
    over_seeds = jax.vmap(single_run, (0 if per_seed else None, None, 0))
    over_settings = jax.vmap(over_seeds, (None, 0, None), axis_size=settings)
    summary = jax.vmap(over_settings, (0, None, None))(problems, traced_params, keys)
    summary = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[3:]), summary)
    shown = (slice(None),) * len(shape) + (slice(spec.first_point, None),)
    return summary._replace(curve={name: curve[shown] for name, curve in summary.curve.items()})
