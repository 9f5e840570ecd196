import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gtd_jax as gtd
from tests.helpers import one_state, sweep, user_algorithm, walk

WALK = gtd.problems.random_walk()


@pytest.mark.slow
def test_tune_works_through_adam():
    adam = gtd.with_optimizer(gtd.td, optax.adam)
    tuned = gtd.tune(adam, WALK, {"alpha": 0.001}, seeds=4, steps=200, iterations=30)
    swept = sweep(adam, WALK, {"alpha": [0.001, 0.01, 0.03, 0.1]}, seeds=range(4, 8), steps=200)
    assert tuned.score < 1.1 * swept.rmspbe_mean.mean("seed").min()


@pytest.mark.slow
def test_tune_does_not_return_a_start_that_no_gradient_moved():
    rooted = user_algorithm(lambda delta: delta + jnp.sqrt(delta - delta))
    with pytest.raises(ValueError, match="every gradient"):
        gtd.tune(rooted, WALK, {"alpha": 0.01}, seeds=1, steps=20, iterations=2)


def test_tune_follows_a_metrics_direction_within_the_declared_range():
    run = {"seeds": 1, "steps": 3, "fixed": {"alpha": 0.01}, "iterations": 20}
    with pytest.raises(ValueError, match="no direction"):
        gtd.tune(gtd.td, one_state(), {"lam": 0.5}, metric="value", **run)
    tuned = gtd.tune(gtd.td, one_state(), {"lam": 0.5}, metric=gtd.Metric("value", "higher"), **run)
    assert tuned.setting["lam"] == 1


@pytest.mark.slow
def test_tune_matches_the_best_cell_of_the_thesis_grid_and_survives_divergence():
    problem, run = walk("inverted", 0.5, 0.2), {"seeds": 30, "steps": 500}
    tuned = gtd.tune(gtd.gq, problem, {"alpha": [0.01, 50], "eta": 1}, iterations=60, **run)
    assert np.isinf(tuned.history.score[0, 1])
    assert np.isfinite(tuned.history.score[-10:, 1]).any()
    assert tuned.result.seed.min() == 30
    grid = {"alpha": [0.001, 0.01, 0.1, 0.25, 0.5, 0.9, 1, 1.5, 2], "eta": [0.25, 0.5, 1, 2, 4]}
    cells = sweep(gtd.gq, problem, grid, seeds=tuned.result.seed.values, steps=500).rmspbe_mean
    assert tuned.interval[0] < tuned.score <= cells.mean("seed").min()
