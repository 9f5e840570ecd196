"""Whether a learner is unstable on each problem, at the setting that was chosen there.

Every rule takes the same test, which looks only at the errors of a few very long runs. Length
matters more than seeds: a slow mode needs time, and one run meets rare events as well as many do.
"""

from threading import Event

import numpy as np

from gtd_jax.engine.driver import execute
from gtd_jax.problems.sampling import seed_keys
from gtd_jax.running.options import Options
from gtd_jax.running.specifying import make_spec
from gtd_jax.sweeping.batches import along, make_batch
from gtd_jax.sweeping.study import Group, KeptOutputs, Study, stack

VERSION = 2  # Raise this with any change to the test. That also retires old checkpoints.
_SEEDS = 2
_POINTS = 256
_LONGER = 20
_FEWEST_STEPS = 2**18
_MOST_STEPS = 2**30
_RISE_ABOVE_START, _RISE_BELOW_START = 1.2, 4.0  # the least factors that count as growth
_ROUNDING = 1e-5  # An error below this share of the initial error counts as rounding.


def unstable(study: Study, chosen: np.ndarray, stop: Event) -> np.ndarray:
    """Tests each problem for instability. `chosen` holds the index of its chosen setting."""
    flags = np.zeros(len(chosen), bool)
    keys = seed_keys(len(study.seeds) + np.arange(_SEEDS))
    for group in study.groups:
        members, settings = np.nonzero(chosen[group.cells, None] == group.settings.numbers)
        if members.size:
            curves = _paired_curves(group, members, settings, keys, _options(study, group), stop)
            flags[np.take(group.cells, members)] = grows(curves)
    return flags


def _paired_curves(
    group: Group,
    members: np.ndarray,
    settings: np.ndarray,
    keys: np.ndarray,
    options: Options,
    stop: Event,
) -> np.ndarray:
    """Runs pairs of a problem and a setting, and returns their errors, [pairs, seeds, points].

    Pair i is the group's problem `members[i]` at its setting `settings[i]`. The error is infinite
    once a run has diverged.
    """
    spec = make_spec(group.probe, group.problems[0], options)
    problems = stack([group.problems[member] for member in members])
    traced_params = {
        name: values[settings] for name, values in group.settings.traced_params.items()
    }
    shape = len(members), len(keys), 1
    schedule = options.schedule(spec)
    batch = make_batch(
        spec, KeptOutputs(), shape, along(0, problems), along(0, traced_params), schedule, keys
    )
    curves = np.empty((*shape, options.points))
    for _, tile, outputs, _ in execute([batch], stop=stop):
        outputs.faults.refuse()
        curves[np.ix_(*tile)] = outputs.variables[spec.metrics[0].name]
    return curves[:, :, 0]


def _options(study: Study, group: Group) -> Options:
    """Sets up the long runs.

    They measure RMSPBE if the problem has one, as it stays small on the way to a distant solution.
    """
    problem = group.problems[0]
    steps = _LONGER * study.options.length
    metrics = "rmspbe" if "rmspbe" in problem.errors else study.options.metrics
    steps = min(max(steps, _FEWEST_STEPS), _MOST_STEPS)
    return Options(steps, None, metrics, _POINTS + 1, "curve_points")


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
