"""Whether a learner is unstable on each problem, at the setting that was chosen there.

Every rule takes the same test, which looks only at the errors of a few very long runs. Length
matters more than seeds: a slow mode needs time, and one run meets rare events as well as many do.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from threading import Event
from typing import cast

import numpy as np

from gtd_jax.problems.problem import Problem
from gtd_jax.ranking.chosen_runs import ERROR, numbered, run_chosen
from gtd_jax.running.options import Options
from gtd_jax.sweeping.study import Study

VERSION = 2  # Raise this with any change to the test. That also retires old checkpoints.
_SEEDS = 2
_POINTS = 256
_LONGER = 20
_FEWEST_STEPS = 2**18
_MOST_STEPS = 2**30
_RISE_ABOVE_START, _RISE_BELOW_START = 1.2, 4.0  # the least factors that count as growth
_ROUNDING = 1e-5  # An error below this share of the initial error counts as rounding.


def unstable(study: Study, chosen: np.ndarray, stop: Event) -> np.ndarray:
    """Tests each problem for instability. `chosen` holds the index of its chosen setting.

    The problems must be encoded for the study's algorithm, since that decides their errors.
    """
    return grows(_curves(study, chosen, stop))


def _curves(study: Study, chosen: np.ndarray, stop: Event) -> np.ndarray:
    """The errors of the long runs, [problems, seeds, points]. Divergence makes them infinite."""
    seeds = len(study.seeds) + np.arange(_SEEDS)
    steps = min(max(_LONGER * study.options.length, _FEWEST_STEPS), _MOST_STEPS)
    problems = cast(Sequence[Problem], study.grid.problems)  # a ranking has drawn their members
    # RMSPBE is measured where there is one, as it stays small on the way to a distant solution.
    has_rmspbe = np.array(["rmspbe" in problem.errors for problem in problems])
    curves = np.empty((len(chosen), _SEEDS, _POINTS + 1))
    for cells, metrics in (has_rmspbe, {ERROR: "rmspbe"}), (~has_rmspbe, study.options.metrics):
        if cells.any():
            grid = numbered(list(itertools.compress(problems, cells)))
            options = Options(steps, None, metrics, _POINTS + 1, "curve_points")
            long = dataclasses.replace(study, grid=grid, seeds=seeds, options=options)
            curves[cells] = run_chosen(long, chosen[cells, None], ERROR, stop)[:, :, 0]
    return curves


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
