"""Whether a learner is unstable on each problem, at the setting that was chosen there.

Every rule takes the same test, which looks only at the errors of a few very long runs. Length
matters more than seeds: a slow mode needs time, and one run meets rare events as well as many do.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from threading import Event
from typing import NamedTuple, cast

import numpy as np

from gtd_jax.problems.problem import Problem
from gtd_jax.ranking.chosen_runs import ERROR, SKIP, numbered, run_chosen
from gtd_jax.running.options import Options
from gtd_jax.sweeping.study import Study

VERSION = 3  # Raise this with any change to the test. That also retires old checkpoints.
_SEEDS = 2
_POINTS = 256
_LONGER = 20
_FEWEST_STEPS = 2**18
_MOST_STEPS = 2**30
_RISE_ABOVE_START, _RISE_BELOW_START = 1.2, 4.0  # the least factors that count as growth
_ROUNDING = 1e-5  # An error below this share of the initial error counts as rounding.
_HIGHEST_RATIO = 3.0  # to the initial error. A rule that settles above it has failed too
_SMALLER_STEP, _LONGER_AT_SMALLER_STEP = 1 / 16, 4


class Verdicts(NamedTuple):
    """What the long runs show, with an entry for each problem.

    Attributes:
        unstable: Whether the error grows, or settles far above its start.
        unstable_at_small_step: Whether a far smaller step does not mend that.
        long_run: The error at the end over that at the start. NaN if the runs start at a solution.
    """

    unstable: np.ndarray
    unstable_at_small_step: np.ndarray
    long_run: np.ndarray


def verdicts(study: Study, chosen: np.ndarray, stop: Event) -> Verdicts:
    """Tests each problem for instability. `chosen` holds the index of its chosen setting.

    The problems must be encoded for the study's algorithm, since that decides their errors.
    """
    scales = np.array([np.max(problem.value_scale) for problem in _problems(study)])
    steps = min(max(_LONGER * study.options.length, _FEWEST_STEPS), _MOST_STEPS)
    curves = _curves(study, chosen, steps, stop)
    long_run = end_against_start(curves, scales)
    unstable = grows(curves) | (long_run > _HIGHEST_RATIO)
    still = unstable.copy()
    if unstable.any() and _has_step_size(study):
        steps = min(_LONGER_AT_SMALLER_STEP * steps, _MOST_STEPS)
        again = _curves(study, np.where(unstable, chosen, SKIP), steps, stop, _SMALLER_STEP)
        again = again[unstable]
        # Growth can be too slow to see at this step, so the rule must also show that it learns.
        still[unstable] = grows(again) | (end_against_start(again, scales[unstable]) > 1)
    return Verdicts(unstable, still, long_run)


def _problems(study: Study) -> Sequence[Problem]:
    return cast(Sequence[Problem], study.grid.problems)  # a ranking has drawn their members


def _has_step_size(study: Study) -> bool:
    return all("alpha" in group.traced_params for group in study.settings.groups())


def _curves(
    study: Study, chosen: np.ndarray, steps: int, stop: Event, alpha_factor: float = 1.0
) -> np.ndarray:
    """The errors of the long runs, [problems, seeds, points]. Divergence makes them infinite."""
    seeds = len(study.seeds) + np.arange(_SEEDS)
    problems = _problems(study)
    # RMSPBE is measured where there is one, as it stays small on the way to a distant solution.
    has_rmspbe = np.array(["rmspbe" in problem.errors for problem in problems])
    curves = np.full((len(chosen), _SEEDS, _POINTS + 1), np.nan)
    for cells, metrics in (has_rmspbe, {ERROR: "rmspbe"}), (~has_rmspbe, study.options.metrics):
        if (chosen[cells] != SKIP).any():
            grid = numbered(list(itertools.compress(problems, cells)))
            options = Options(steps, None, metrics, _POINTS + 1, "curve_points")
            long = dataclasses.replace(study, grid=grid, seeds=seeds, options=options)
            runs = run_chosen(long, chosen[cells, None], ERROR, stop, alpha_factor=alpha_factor)
            curves[cells] = runs[:, :, 0]
    return curves


def end_against_start(curves: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The median error over the last eighth of the runs, divided by the initial error."""
    start = curves[..., 0].mean(axis=1)
    end = np.median(curves[..., -_POINTS // 8 :], axis=-1).mean(axis=1)
    end[np.isinf(curves[..., -1]).any(axis=1)] = np.inf
    # Any noise is far above an error of 0. `scales` are the sizes of the problems' values.
    has_start = np.isfinite(start) & (start > _ROUNDING * scales)
    return end / np.where(has_start, start, np.nan)


def grows(curves: np.ndarray) -> np.ndarray:
    """Whether, on each problem, a run diverged or the errors [problems, seeds, points] rise."""
    floor = np.maximum(_ROUNDING * curves[..., :1], 1e-300)
    logarithms = np.log(np.minimum(np.maximum(curves, floor), 1e300))
    start = logarithms[..., 0].mean(axis=1)
    settled = logarithms[..., 1 + _POINTS // 8 :]
    # The upper quartile follows the envelope of an error that spirals outwards.
    early, late = (
        np.quantile(window, 0.75, axis=-1).mean(axis=1)
        for window in (settled[..., : _POINTS // 8], settled[..., -_POINTS // 2 :])
    )
    noise = np.sqrt(np.mean(np.diff(settled) ** 2, axis=(1, 2)) / 2)
    # Below its start, an error also rises while a stable mode slowly fills with noise.
    least = np.log(np.where(late > start, _RISE_ABOVE_START, _RISE_BELOW_START))
    return np.isinf(curves[..., -1]).any(axis=1) | (late - early > np.maximum(least, 2 * noise))
