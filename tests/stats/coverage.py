"""Simulates how often intervals over tasks hold the truth, for the table in docs/statistics.md."""

import numpy as np
import scipy.stats
import xarray as xr

from gtd_jax import stats
from gtd_jax.stats import stratified

STUDIES = 1000
SEEDS = 3, 5, 10
LEVELS = np.array([0.1, 0.3, 0.4, 0.6, 1.0])[:, None]  # of the five tasks
LEAD = 0.05  # of the first algorithm over the second, on every task


def noise(rng, shape, shared=0.0):
    """Normal, with this share of its variance common to all the tasks of a seed."""
    common = rng.normal(size=(shape[0], 1, shape[2]))
    return shared**0.5 * common + (1 - shared) ** 0.5 * rng.normal(size=shape)


def one_capped(rng, shape):
    scores = LEVELS + 0.02 * noise(rng, shape)
    scores[:, -1] = np.where(rng.random(shape) < 0.85, 1, rng.uniform(0, 0.6, shape))[:, -1]
    return scores


SUITES = {
    "Normal": lambda rng, shape: LEVELS + 0.15 * noise(rng, shape),
    "Normal, with little noise": lambda rng, shape: LEVELS + 0.01 * noise(rng, shape),
    "Normal, with half of a seed's luck shared": lambda rng, shape: (
        LEVELS + 0.15 * noise(rng, shape, 0.5)
    ),
    "Log-normal": lambda rng, shape: LEVELS * rng.lognormal(size=shape),
    "One task at its cap in 85% of runs": one_capped,
    "85% near the task's level, else 0": lambda rng, shape: (
        (LEVELS + 0.02 * noise(rng, shape)) * (rng.random(shape) < 0.85)
    ),
}


def coverage(draw, seeds, statistic, studies=STUDIES, **options):
    rng = np.random.default_rng(2025)
    many, rivals = (draw(rng, (1, len(LEVELS), 10**5))[0] for _ in range(2))
    first, second = (
        xr.DataArray(draw(rng, (studies, len(LEVELS), seeds)), dims=["study", "problem", "seed"])
        for _ in range(2)
    )
    if statistic == "improvement":
        truth = (many + LEAD > rivals).mean()
        _, low, high = stats.improvement(first + LEAD, second, better="higher").values()
    elif statistic == "profile":
        truth = (many > 0.4).mean()
        _, low, high = np.transpose([stratified.of_share_above(x, 0.4, 0.025) for x in first.data])
    else:
        truth = scipy.stats.trim_mean(many.ravel(), 0.25 if statistic == "iqm" else 0)
        interval = stats.aggregate(first, (0, 1), statistic=statistic, **options)
        low, high = interval.low, interval.high
    return float(((low <= truth) & (truth <= high)).mean())


if __name__ == "__main__":
    for name, draw in SUITES.items():
        cells = (
            " / ".join(f"{100 * coverage(draw, seeds, statistic):.0f}" for seeds in SEEDS)
            for statistic in ("iqm", "mean", "improvement", "profile")
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
