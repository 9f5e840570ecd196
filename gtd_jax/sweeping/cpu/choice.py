"""Whether a group's runs go in vector lanes, and how many of them."""

import math

from jax.extend.core import Jaxpr

from gtd_jax.sweeping.cpu.fusing import can_fuse
from gtd_jax.sweeping.cpu.lane_rules import is_long_product
from gtd_jax.sweeping.planning import Kind, even
from gtd_jax.sweeping.study import Group
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.jaxprs import equations

_REGISTER = 16  # float32 lanes in an AVX-512 register
_MOST_LANES = 128
_FEW_SETTINGS = 3  # up to here, the lanes are better filled with seeds
_SETTINGS_FOR_LONG_PRODUCTS = 48  # with fewer, the features make the better vectors
_LARGEST_BATCH_BYTES = 2**26


def choose(group: Group, step: Jaxpr) -> tuple[Kind, int]:
    """How many lanes, or 0 for a wide batch, and whether they hold seeds."""
    job, (_, seeds, settings) = group.job, group.sizes
    if job.algorithm.seeded:
        return "turns", 1
    every_step = list(equations(step, branches=False))
    fusable = can_fuse(step)
    long_products = any(map(is_long_product, every_step))
    sparse = any(equation.primitive.name.startswith("scatter") for equation in every_step)
    if job.closed_loop:  # every run of an agent takes its own path
        return "turns", 1
    if not fusable or (long_products and settings < _SETTINGS_FOR_LONG_PRODUCTS):
        return "wide", 1
    room = _LARGEST_BATCH_BYTES // bytes_of(group.findings.state) // _REGISTER * _REGISTER
    few = settings <= _FEW_SETTINGS
    of_seeds = few and seeds >= 2 * _REGISTER and not (group.per_seed or job.by_episode or sparse)
    if not room or (few and not of_seeds):
        return "turns", 1
    runs = seeds if of_seeds else settings
    return "seeds" if of_seeds else "settings", even(
        runs, math.ceil(runs / min(room, _MOST_LANES)), _REGISTER
    )
