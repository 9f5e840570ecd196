"""States that release 0.2.0 kept go on today."""

import jax
import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import DATA, run
from tests.running.format_2_sources import OPTIONS, SWEEPS

ROWS = "state.replay.rows.transitions."


@pytest.fixture(scope="module")
def old():
    return gtd.load(DATA / "format_2_states.nc")


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_each_goes_on_from_where_it_ended(name, old):
    learner, problem, hyper = SWEEPS[name]
    still = hyper if name == "scaled_replay" else hyper | {"alpha": 0}
    later = gtd.sweep(learner, problem, still, steps=2, state=old[name], **OPTIONS)
    assert (later.steps_done == 402).all()
    for array in (variable for variable in later if variable.startswith("state.theta")):
        np.testing.assert_allclose(later[array], old[name][array], atol=0.05 * (still is hyper))


def test_a_buffer_of_scaled_rows_opens_whole_but_no_run_learns_from_it(old):
    learner, problem, _ = SWEEPS["scaled_replay"]
    cell = old["scaled_replay"].sel(alpha=0.01, seed=1)
    buffer = run(learner, {"alpha": 0}, problem, steps=1, state=cell).state.replay
    assert buffer.count == 1
    assert set(np.unique(buffer.rows.transitions.phi)) == {0, 0.5}  # the features themselves
    assert cell["state.replay.count"] > 1
    assert abs(cell[ROWS + "phi"]).max() > 1.5


def test_a_stored_dqn_keeps_the_target_period_that_it_ran_with(old):
    agent, problem, _ = SWEEPS["dqn"]
    assert agent.params(alpha=1).target_period > 1
    again = gtd.rerun(old["dqn"], agent, problem, keep_state=True, progress=False)
    assert (again["state.target.age"] == 0).all()
    assert '"target_period": 1.0' in again.attrs["fixed"]


@pytest.mark.parametrize("name", SWEEPS)
def test_state_of_gives_the_weights_that_a_run_goes_on_from(name, old):
    algorithm, problem, hyper = SWEEPS[name]
    cell = old[name].isel(dict.fromkeys(old[name].diverged.dims, 0))
    frozen = {k: v[0] if isinstance(v, list) else v for k, v in hyper.items()} | {"alpha": 0}
    expected = run(algorithm, frozen, problem, steps=1, state=cell).state
    state = gtd.state_of(cell, algorithm)
    jax.tree.map(np.testing.assert_array_equal, state.theta, expected.theta)
