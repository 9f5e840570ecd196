"""The stored files are never written again: every later release must pass these tests."""

import jax
import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import DATA
from tests.results.format_4_sources import METRICS, ONE_RUN, OPTIONS, SWEEPS


@pytest.fixture(scope="module")
def stored():
    return gtd.load(DATA / "format_4_kinds.nc")


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_a_result_goes_on(name, stored):
    later = gtd.sweep(*SWEEPS[name], metrics=METRICS.get(name), state=stored[name], **OPTIONS)
    assert set(later) == set(stored[name])
    assert (later.steps_done == 40).all()
    assert not later.diverged.any()


def test_a_saved_state_is_that_of_its_run_in_the_suite(stored):
    agent = SWEEPS["suite"][0]
    like = jax.eval_shape(lambda: agent.start(agent.params(), jax.random.key(0), np.zeros(5), 2))
    state = gtd.load_state(DATA / "format_4_state.nc", like=like)
    expected = gtd.state_of(stored["suite"].sel(ONE_RUN), agent)
    jax.tree.map(np.testing.assert_array_equal, state, expected)
    assert state.actor.units["B"].shape == (2, 2, 5)


def test_a_ranking_names_its_suite(stored):
    assert "suite version 3" in gtd.stats.table(stored["ranking"])
