"""The engine on a toy loop, which only counts and adds up its random bits."""

import gc
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gtd_jax.engine.backends import cpu, lanes, tiling
from gtd_jax.engine.backends.lanes import Lanes
from gtd_jax.engine.driver import execute
from gtd_jax.engine.loop import Batch, Loop
from gtd_jax.engine.program import program_of
from gtd_jax.numerics.random_bits import random_bits_on_host
from gtd_jax.tracing.programs import KEPT

SHAPE, LENGTH = (3, 5, 19), 90
KEYS = np.uint32([[0, seed] for seed in range(SHAPE[1])])
STRIDES = np.arange(1, 4, dtype="int32").reshape(3, 1, 1)
WEIGHTS = np.arange(19, dtype="float32").reshape(1, 1, 19)


class Count(NamedTuple):
    done: jax.Array
    total: jax.Array


def counting(change=lambda total: total):
    """A step is done `stride` times if its first bit is set, and adds `weight` to the total."""

    def step(inputs, count, bits, live):
        done = count.done + live * inputs["stride"] * (bits[0] & 1).astype("int32")
        return Count(done, change(count.total + live * inputs["weight"]))

    def init(inputs, bits):
        return Count(jnp.int32(0), jnp.float32(0))

    loop = Loop(init, step, lambda count: count.done, lambda inputs, count: count.total)
    return Batch(loop, SHAPE, {"stride": STRIDES, "weight": WEIGHTS}, KEYS, 2, LENGTH, None)


def totals(batch, **options):
    found, backends = np.full(SHAPE, np.nan), set()
    for _, tile, results, backend in execute([batch], **options):
        found[np.ix_(*tile)] = results
        backends.add(backend)
    return found, *backends


def expected():
    bits = [[random_bits_on_host(key, step, 2)[0] & 1 for step in range(1, 300)] for key in KEYS]
    steps = 1 + (STRIDES * np.cumsum(bits, axis=1) < LENGTH).sum(axis=2)
    return steps[..., None] * WEIGHTS


EXPECTED = expected()


@pytest.mark.parametrize(
    "together", [Lanes(), Lanes(0, 2), Lanes(1, 4), Lanes(1, 16, True), Lanes(2, 16, True)], ids=str
)
def test_each_run_ends_at_its_own_time_in_any_lanes(together, monkeypatch):
    monkeypatch.setattr(lanes, "candidates", lambda *_: [together])
    monkeypatch.setattr(cpu, "FIRST_INSTRUCTIONS", 1)  # several calls
    found, backend = totals(counting())
    np.testing.assert_array_equal(found, EXPECTED)
    assert backend == "native"


def test_a_leaf_is_stored_along_the_axes_that_it_depends_on():
    batch = counting()
    leaves, structure = jax.tree.flatten(batch.inputs)
    varies = program_of(batch.loop, structure, leaves, 2).variation((0b001, 0b100), 0b010)
    assert (varies.carry, varies.done) == ((0b011, 0b111), 0b011)


def test_a_tile_is_sized_by_its_working_memory(plans):
    def hungry(total):
        return (total + jnp.zeros(tiling.CPU_BYTES // 16)).max()

    batch = counting(hungry)._replace(length=1)
    assert np.isfinite(totals(batch)[0]).all()
    assert np.prod(plans[0].shape) <= max(4, plans[0].lanes[1])


def test_a_tile_that_is_halved_on_one_axis_may_be_longer_on_another():
    """Each tile costs some Python, and four of these do the same work as ten of (32, 10, 45)."""
    shape = tiling._tile_shape((63, 50, 45), (1, 1, 48), [10**6] * 3, runs=46_000, workers=2)
    assert shape == (32, 25, 45)


def traced():
    leaves, structure = jax.tree.flatten((batch := counting()).inputs)
    return program_of(batch.loop, structure, leaves, 2)


def forget_programs():
    for _ in range(KEPT):
        traced()
    gc.collect()


def test_only_recent_programs_are_kept():
    first = weakref.ref(traced())
    forget_programs()
    assert first() is None
