import jax
import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import run, sweep

COSTLY = gtd.problems.from_arrays(
    np.ones((1, 1, 1)), -2, 0.9, [0], [0], [[[1.0]]], 0, time_limit=30
)


@pytest.mark.parametrize("errors_at", ["updates", "curve_points"])
def test_the_steps_of_the_first_episode_get_its_whole_score(errors_at):
    options = {"seeds": 1, "steps": 250, "errors_at": errors_at}
    result = sweep(gtd.agents.q_learning, COSTLY, {"alpha": 0.1}, **options)
    for name, score in {"episode_return": -60, "episode_length": 30}.items():
        np.testing.assert_allclose(result[name], score)
        np.testing.assert_allclose(result[f"{name}_mean"], score)


def test_a_run_in_which_no_episode_ends_reports_its_return_so_far():
    done = run(gtd.agents.q_learning, {"alpha": 0.1}, COSTLY, steps=3)
    np.testing.assert_array_equal(done.metrics["episode_return"], [-2, -4, -6])


def test_a_batch_of_runs_measures_only_where_an_episode_ends():
    calls = []

    def counted(problem, theta):
        jax.debug.callback(calls.append, theta[0])
        return theta[0]

    sweep(gtd.td, gtd.problems.boyan_chain(), {"alpha": 0.1}, seeds=2, episodes=10, metrics=counted)
    jax.effects_barrier()
    assert 20 <= len(calls) <= 50  # there are some 180 steps
