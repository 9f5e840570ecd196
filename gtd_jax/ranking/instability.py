"""Whether a learner is unstable on each problem, at the setting that was chosen there."""

import contextlib
import functools
from collections.abc import Callable, Hashable

import jax
import numpy as np

from gtd_jax.exact.affine import Linearizer
from gtd_jax.exact.analysis import Stability
from gtd_jax.problems.sampling import seed_keys
from gtd_jax.running import fitting
from gtd_jax.running.options import Options
from gtd_jax.running.probing import Findings
from gtd_jax.running.single import summarised_run
from gtd_jax.sweeping.legs import ALONE
from gtd_jax.sweeping.planning import plan
from gtd_jax.sweeping.study import Group, Study, stack

_LONGER, _SEEDS, _POINTS = 20, 4, 50


def unstable(study: Study, chosen: np.ndarray) -> tuple[np.ndarray, str]:
    """A flag per problem, and how they were found. `chosen` holds the numbers of the settings."""
    try:
        return _by_group(study, chosen, _exactly), "exact"
    except ValueError:  # exact analysis does not apply
        return _by_group(study, chosen, _by_sampling), "sampled"


def _by_group(
    study: Study,
    chosen: np.ndarray,
    judge: Callable[[Study, Group, np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    flags = np.zeros(len(chosen), bool)
    for group in study.groups:
        members, settings = np.nonzero(chosen[group.cells, None] == group.settings.numbers)
        if members.size:
            flags[np.take(group.cells, members)] = judge(study, group, members, settings)
    return flags


def _exactly(study: Study, group: Group, members: np.ndarray, settings: np.ndarray) -> np.ndarray:
    fitted: dict[Hashable, Findings] = {}
    linearizers = (
        Linearizer(study.algorithm, group.settings.one(own), group.problems[member], False, fitted)
        for member, own in zip(members, settings, strict=True)
    )
    return np.array([not Stability(own.system()).mean_stable for own in linearizers])


def _by_sampling(
    study: Study, group: Group, members: np.ndarray, settings: np.ndarray
) -> np.ndarray:
    """In far longer runs, one diverges, or the error has tripled and is still growing."""
    length = _LONGER * max(1000, study.options.length)
    options = Options(length, None, study.options.metrics, _POINTS + 1, "curve_points")
    job = fitting.make_job(group.findings, group.problems[0], options)
    run = functools.partial(summarised_run, job, length, options.schedule(job))
    arguments = (
        stack([group.problems[member] for member in members]),
        {name: own[settings] for name, own in group.settings.numeric.items()},
        seed_keys(len(study.seeds) + np.arange(_SEEDS)),
    )
    with ALONE if plan(group, 1, "cpu").alone else contextlib.nullcontext():
        summary = jax.device_get(jax.vmap(jax.vmap(run, (None, None, 0)), (0, 0, None))(*arguments))
    (curves,) = summary.curve.values()
    logarithms = np.log(np.clip(np.asarray(curves, float), 1e-300, 1e300)).mean(axis=1)
    fifths = logarithms[:, 1:].reshape(len(members), 5, -1).mean(axis=2)
    growing = fifths[:, 4] > np.maximum(logarithms[:, 0] + np.log(3), fifths[:, 2] + np.log(1.5))
    return growing | np.asarray(summary.diverged).any(axis=1)
