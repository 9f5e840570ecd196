"""The check at first use sees small faults in the compiler, and passes mere rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gtd_jax.checks import machine
from gtd_jax.engine.backends import lanes, tiling
from gtd_jax.engine.backends.lanes import Lanes
from gtd_jax.engine.compiler import reading, scalars
from gtd_jax.engine.compiler.arrays import LazyArray, converted, full, pointwise
from gtd_jax.engine.compiler.terms import LANE
from gtd_jax.engine.driver import execute
from gtd_jax.engine.loop import Batch, Loop
from gtd_jax.numerics.sums import Sum

SETTINGS = 8
RATES = np.linspace(1, 2, SETTINGS, dtype="float32").reshape(1, 1, -1)
marked = jax.lax.optimization_barrier  # it does nothing, but for the faults that are planted in it


def batch(
    first=lambda rate: rate * jnp.ones(5),
    update=lambda x, rate: x + 5e-5 * rate,
    last=lambda x: x,
):
    def step(rate, carry, bits, live):
        return carry[0] + 1, update(carry[1], rate)

    loop = Loop(
        lambda rate, bits: (jnp.int32(0), first(rate)),
        step,
        lambda carry: carry[0],
        lambda rate, carry: last(carry[1]),
    )
    return Batch(loop, (1, 1, SETTINGS), RATES, np.zeros((1, 2), "uint32"), 2, 30, 30)


def backends(batch, backend):
    return {
        finished.backend.removesuffix(", on a GPU")
        for finished in execute([batch], backend=backend)
    }


@pytest.fixture
def plant(monkeypatch):
    def plant(fault):
        monkeypatch.setattr(reading, "_IDENTITIES", reading._IDENTITIES - {"optimization_barrier"})
        monkeypatch.setitem(reading.RULES, "optimization_barrier", lambda out, x: fault(x))

    return plant


def times(factor):
    return lambda x: pointwise(x.type, scalars.mul, x, full(x.type, factor))


def small_step(x, rate):
    return x + marked(5e-5 * rate)


def late_step(x, rate):
    return x + jnp.where(x > rate * 1.0005, marked(5e-5 * rate), 5e-5 * rate)


def compensated_step(total, rate):
    new = total.plus(1e-7 * rate)
    return new._replace(excess=marked(new.excess))


FAULTS = {
    "a skipped update": ({"update": small_step}, 0, "step 1"),
    "an update that is 5% off": ({"update": small_step}, 1.05, "step 1"),
    "a large update that is 0.03% off": ({"update": lambda x, r: x + marked(r)}, 1.0003, "step 1"),
    "a fault that comes late": ({"update": late_step}, 0, "step 20"),
    "a lost compensation": (
        {"first": lambda rate: Sum(rate, 0 * rate), "update": compensated_step},
        0,
        "step 1",
    ),
    "a wrong start": ({"first": marked}, 1.0003, "the start"),
    "a wrong finish": ({"last": marked}, 1.0003, "of the results"),
    "a wrong count": (
        {"first": lambda rate: jnp.int32(10**9), "update": lambda n, rate: n + marked(n // n)},
        0,
        "step 1",
    ),
}


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize(("parts", "factor", "where"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_found(parts, factor, where, backend, plant, gpu):
    assert backends(batch(**parts), backend) == {"native"}
    plant(times(factor))
    with pytest.raises(ValueError, match=f"failed to agree with JAX: .*{where}"):
        backends(batch(**parts), backend)
    assert not gpu.allocations


@pytest.mark.parametrize("lane", [0, SETTINGS - 1])
def test_a_fault_in_one_lane_is_found(lane, plant, monkeypatch):
    def in_other_lanes(x):
        flag = scalars.ne(LANE.as_term(), lane)
        factor = converted(LazyArray((), flag.dtype, element=lambda _: flag, batched=True), x.dtype)
        return pointwise(x.type, scalars.mul, x, factor)

    monkeypatch.setattr(lanes, "candidates", lambda *_: [Lanes(2, SETTINGS, True)])
    plant(in_other_lanes)
    with pytest.raises(ValueError, match="failed to agree"):
        backends(batch(update=small_step), "cpu")


def test_faulty_code_gives_way_to_xla_with_a_warning(plant):
    plant(times(0))
    with pytest.warns(RuntimeWarning, match="failed to agree with JAX: array 1"):
        finished = list(execute([batch(update=small_step)]))
    weights = np.concatenate(
        [tile.results[0, 0] for tile in sorted(finished, key=lambda f: f.tile[2][0])]
    )
    np.testing.assert_allclose(weights[:, 0], RATES.ravel() * (1 + 30 * 5e-5), rtol=1e-5)


def own_compensated_sum(state, rate):
    total, excess = state
    increment = 0.0123 * rate * rate - excess
    return total + increment, ((total + increment) - total) - increment


def cancelling(x, rate):
    """Its second array holds nothing but the rounding of two orders of one sum."""
    terms = x[0] * rate
    return terms, terms.sum() - jnp.cumsum(terms[::-1])[-1]


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "parts",
    [
        {"first": lambda rate: (1000 * rate, rate * 0), "update": own_compensated_sum},
        {"first": lambda rate: (jnp.linspace(0.1, 9, 100) / rate, rate), "update": cancelling},
        {"update": lambda x, rate: x * 1e30 * rate - x},
        {"update": lambda x, rate: x * 1e-13 * rate},
    ],
    ids=["an unmarked compensated sum", "cancellation", "overflow", "underflow"],
)
def test_rounding_is_no_fault(parts, backend, gpu):
    assert backends(batch(**parts), backend) == {"native"}


def test_a_fault_is_found_at_the_end_of_a_large_array(plant):
    def update(x, rate):
        return x.at[-1].add(marked(5e-5 * rate))

    plant(times(0))
    with pytest.raises(ValueError, match="failed to agree"):
        backends(batch(lambda rate: rate * jnp.ones(200_000), update), "cpu")


def test_a_run_that_is_too_large_to_check_is_left_to_xla(monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 2**20)
    with pytest.warns(RuntimeWarning, match="too large for its native code to be checked"):
        (backend,) = backends(batch(lambda rate: rate * jnp.ones(100_000)), "auto")
    assert backend.startswith("XLA")


def test_large_runs_do_not_go_in_lanes_that_would_fill_the_memory(plans):
    large = batch(lambda rate: rate * jnp.ones(tiling.CPU_BYTES // 8), last=jnp.sum)
    assert backends(large._replace(length=1, steps=1), "cpu") == {"native"}
    assert (plans[0].lanes.size, plans[0].shape) == (1, (1, 1, 1))
