"""Simulates how often intervals hold the truth, and prints the table in docs/statistics.md."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.stats
import xarray as xr

from gtd_jax import stats

STUDIES = 2000
SEEDS = 3, 5, 10, 20, 100
TRIMMED_SHARES = {"mean": 0, "iqm": 0.25}


class Scores(NamedTuple):
    draw: Callable  # (generator, shape) -> scores
    bounds: tuple[float, float] | None = None
    compared: bool = False  # whether the interval is of the difference of two such scores


def capped(rng, shape):
    return np.where(rng.random(shape) < 0.85, 500, rng.uniform(10, 300, shape))


def failing(rng, shape):
    return np.where(rng.random(shape) < 0.85, rng.normal(450, 10, shape).clip(0, 500), 20)


DISTRIBUTIONS = {
    "Normal": Scores(lambda rng, shape: rng.normal(size=shape)),
    "Uniform": Scores(lambda rng, shape: rng.uniform(size=shape)),
    "Exponential": Scores(lambda rng, shape: rng.exponential(size=shape)),
    "Log-normal": Scores(lambda rng, shape: rng.lognormal(size=shape)),
    "1 in 30% of runs, else 0, with bounds": Scores(
        lambda rng, shape: 1.0 * (rng.random(shape) < 0.3), (0, 1)
    ),
    "85% at a cap of 500, else 10 to 300": Scores(capped),
    "The same, with bounds": Scores(capped, (0, 500)),
    "The difference of two of those, with bounds": Scores(capped, (0, 500), compared=True),
    "85% near 450, else 20, with bounds": Scores(failing, (0, 500)),
}


def coverage(scores, seeds, statistic, studies=STUDIES):
    rng = np.random.default_rng(2025)
    truth = scipy.stats.trim_mean(scores.draw(rng, 10**6), TRIMMED_SHARES[statistic])
    first, second = (
        xr.DataArray(scores.draw(rng, (studies, seeds)), dims=["study", "seed"]) for _ in range(2)
    )
    options = {"statistic": statistic, "bounds": scores.bounds}
    if scores.compared:
        truth, interval = 0, stats.compare(first, second, **options)
    else:
        interval = stats.interval(first, **options)
    return ((interval.low <= truth) & (truth <= interval.high)).mean().item()


if __name__ == "__main__":
    for name, scores in DISTRIBUTIONS.items():
        cells = (
            " / ".join(f"{100 * coverage(scores, seeds, kind):.0f}" for kind in TRIMMED_SHARES)
            for seeds in SEEDS
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
