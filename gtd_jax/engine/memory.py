"""Refuses a result that could not be held."""

import math
import os

import numpy as np

from gtd_jax import precision
from gtd_jax.engine.study import Study
from gtd_jax.running.measures import resolve


def physical_memory() -> float:
    """In bytes; infinite where the system does not say."""
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_result_fits(study: Study, weights: bool = False) -> None:
    """A result may take half of the memory: working with it takes the rest."""
    runs = math.prod(study.shape)
    number = 8 if precision.x64() else 4
    metrics = 1 if study.options.metrics is None else len(resolve(study.options.metrics))
    sizes = (np.size(getattr(p, "initial_weights", 0)) for p in study.grid.problems)
    size = runs * number * (metrics * (study.options.points + 2) + (max(sizes) if weights else 0))
    if size > physical_memory() / 2:
        raise ValueError(
            f"the result would take {size / 1e9:,.1f} GB of memory, and this machine has "
            f"{physical_memory() / 1e9:.1f} GB: it holds {runs:,} runs with "
            f"curve_points={study.options.curve_points!r}. Lower curve_points or seeds, "
            "or thin the grid"
        )
