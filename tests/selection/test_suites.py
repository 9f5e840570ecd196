"""A dict of tasks of different shapes, through a whole study."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import deep, networks, problems, stats
from tests.helpers import sweep


@dataclasses.dataclass(frozen=True)
class Lamps:
    """Shows an image of bytes, and pays for choosing the number that its lamps spell."""

    num_actions = 2

    def reset(self, key):
        lit = jax.random.bernoulli(key)
        return lit, jnp.full((3, 2, 2), lit, jnp.uint8)

    def step(self, key, lit, action):
        return *self.reset(key), 1.0 * (action == lit), False, False


TASKS = {
    "maze": problems.t_maze(1),
    "lamps": problems.from_environment(Lamps(), discount=0.5, time_limit=4),
}
AGENT = deep.dqn(networks.mlp([4])).with_defaults(buffer_size=8, batch_size=2)
GRID = {"alpha": [0.01, 0.1]}
OPTIONS = {"seeds": 2, "steps": 40, "curve_points": 3, "keep_state": True}


@pytest.fixture(scope="module")
def whole():
    return sweep(AGENT, TASKS, GRID, **OPTIONS)


@pytest.fixture(scope="module")
def alone():
    return {name: sweep(AGENT, {name: task}, GRID, **OPTIONS) for name, task in TASKS.items()}


def arrays(state):
    return [
        (x.dtype, np.asarray(x).tolist()) for x in jax.tree.leaves(state) if x.dtype.name[0] != "k"
    ]


@pytest.mark.slow
def test_each_task_keeps_the_state_that_it_has_alone(whole, alone, tmp_path):
    gtd.save(whole, tmp_path / "suite.nc")
    xr.testing.assert_identical(loaded := gtd.load(tmp_path / "suite.nc"), whole)
    for name, result in alone.items():
        cell = {"problem": name, "alpha": 0.1, "seed": 1}
        found, expected = (gtd.state_of(each.sel(cell), AGENT) for each in (loaded, result))
        assert arrays(found) == arrays(expected)
    with pytest.raises(ValueError, match="without drop=True"):
        gtd.state_of(whole.sel(cell, drop=True), AGENT)


def test_tasks_that_were_swept_apart_merge_into_the_whole(whole, alone):
    merged = gtd.merge(list(alone.values()))
    xr.testing.assert_equal(merged, whole)
    assert merged.attrs == whole.attrs
    assert merged.episode_return.attrs == whole.episode_return.attrs
    parts = (
        whole.sel(problem="maze"),
        alone["lamps"].sel(seed=[0]),
        whole.sel(problem=["lamps"], seed=[1]),
    )
    xr.testing.assert_equal(gtd.merge(*parts), whole)


@pytest.mark.slow
def test_a_checkpoint_of_a_suite_can_be_read_and_a_suite_goes_on(whole, alone, tmp_path):
    sweep(AGENT, TASKS, GRID, checkpoint=tmp_path, **OPTIONS)
    xr.testing.assert_equal(gtd.load_checkpoint(tmp_path).drop_vars("finished"), whole)
    further = sweep(AGENT, TASKS, GRID, state=whole, **OPTIONS)
    parts = [sweep(AGENT, {k: TASKS[k]}, GRID, state=v, **OPTIONS) for k, v in alone.items()]
    xr.testing.assert_equal(gtd.merge(parts), further)


@pytest.mark.slow
def test_rerun_and_evaluate_take_the_whole_or_one_task(whole):
    def scores(chosen, tasks):
        fresh = gtd.rerun(chosen, AGENT, tasks, keep_state=True, progress=False)
        return gtd.evaluate(AGENT, fresh, tasks, episodes=3, progress=False)

    chosen = stats.best(whole)
    together = scores(chosen, TASKS)
    assert together.episode_return_mean.dims == ("problem", "seed")
    apart = [
        scores(chosen.sel(problem="maze"), TASKS["maze"]),
        scores(chosen.sel(problem="lamps"), dict(reversed(TASKS.items()))),
    ]
    merged = gtd.merge(apart)
    np.testing.assert_array_equal(merged.episode_return, together.episode_return)
    np.testing.assert_array_equal(merged.alpha + 0 * together.alpha, together.alpha)


@pytest.mark.slow
def test_each_algorithm_may_have_a_grid_and_evaluate_takes_a_list():
    agents = [deep.q_lambda(networks.mlp([4])), deep.stream_q(networks.mlp([4]))]
    grids = {"q_lambda": GRID, "stream_q": {"kappa": [1, 2, 3]}}
    trained = sweep(agents, TASKS["maze"], grids, **OPTIONS)
    scores = gtd.evaluate(agents, trained, TASKS["maze"], episodes=2, progress=False)
    assert [result.diverged.shape for result in scores.values()] == [(2, 2), (3, 2)]
    with pytest.raises(ValueError, match="'stream_q' is missing"):
        sweep(agents, TASKS, {"q_lambda": GRID}, **OPTIONS)


def test_a_refusal_is_a_sentence_with_a_remedy(whole, alone):
    one = whole.sel(problem="maze", alpha=0.1)
    wider = deep.dqn(networks.mlp([5])).with_defaults(buffer_size=8, batch_size=2)
    for call, remedy in [
        (lambda: gtd.rerun(one, AGENT, TASKS["lamps"]), "Pass the ones that were swept"),
        (lambda: gtd.rerun(one, wider, TASKS), "Pass the ones that were swept"),
        (lambda: gtd.evaluate(AGENT, one, TASKS["lamps"], episodes=1), "same observations"),
        (lambda: gtd.evaluate(AGENT, whole, {"maze": TASKS["maze"]}, episodes=1), "Pass that one"),
        (lambda: gtd.merge(alone["maze"], alone["lamps"].sel(seed=[0])), "Sweep them alike"),
        (lambda: sweep(AGENT, TASKS, GRID, weights=True, **OPTIONS), "keep_state=True instead"),
        (lambda: sweep(AGENT, TASKS, {"alpha": 1, "buffer_size": [4, 8]}, **OPTIONS), "its own"),
    ]:
        with pytest.raises(ValueError, match=remedy) as refusal:
            call()
        assert len(str(refusal.value)) < 400
        assert not re.search("[0-9a-f]{8}", str(refusal.value))
