"""Each layout is chosen where it should be, and gives the numbers of plain vmap."""

import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import problems
from tests.helpers import (
    ALGORITHMS,
    mdp_arrays,
    some_params,
    sweep,
    walk,
)


def assert_sweep_equals_vmap(algorithm, problem, hyper, **options):
    result = sweep(algorithm, problem, hyper, weights=True, **options)
    plain = gtd.run_grid(algorithm, problem, hyper, **options)
    for name in plain.mean:
        np.testing.assert_allclose(result[f"{name}_mean"], plain.mean[name], rtol=1e-9)
        np.testing.assert_allclose(result[name], plain.metrics[name], rtol=1e-9)
    np.testing.assert_allclose(result.theta, plain.state.theta, atol=1e-9)
    return result


DISTINCT = {algorithm.update: algorithm for algorithm in ALGORITHMS.values()}.values()


@pytest.mark.parametrize("algorithm", DISTINCT, ids=lambda algorithm: algorithm.name)
def test_the_fast_path_equals_plain_vmap(algorithm, plans, x64):
    problem = problems.from_arrays(
        **mdp_arrays(action_values=algorithm.values == "action"), time_limit=7
    )
    hyper = some_params(algorithm)._asdict()
    hyper[algorithm.params._fields[0]] = [0.01, 0.02, 0.04, 0.08, 0.1]
    assert_sweep_equals_vmap(algorithm, problem, hyper, seeds=2, steps=60, curve_points=7)
    assert plans[0].lanes == 16


@pytest.mark.parametrize(
    ("settings", "seeds", "length", "layout"),
    [
        (1, 1, {"steps": 5000}, (1, False)),
        (2, 70, {"steps": 30}, (80, True)),
        (300, 3, {"steps": 30}, (112, False)),
        (5, 3, {"episodes": 150}, (16, False)),
        (1, 40, {"episodes": 5}, (1, False)),
    ],
)
def test_awkward_grids(settings, seeds, length, layout, plans, x64):
    grid = gtd.problem_grid(walk, features="dependent", behaviour=[0.3, 0.5, 0.6])
    hyper = {"alpha": np.linspace(0.05, 0.3, settings)}
    assert_sweep_equals_vmap(
        gtd.gq, grid, hyper, seeds=seeds, metrics=["rmsve", "neu", "value"], **length
    )
    assert (plans[0].lanes, plans[0].of_seeds) == layout


@pytest.mark.parametrize("length", [{"steps": 300}, {"episodes": 20}])
def test_agents_on_the_fast_path_equal_plain_vmap(length, plans, x64):
    code = gtd.features.per_action(gtd.features.tile_coding([0], [3], tiles=5, tilings=4), 2)
    problem = problems.from_arrays(
        **mdp_arrays(features=gtd.features.table(code, np.arange(4))), time_limit=9
    )
    agent = gtd.agent(gtd.tdrc, gtd.policies.softmax)
    assert_sweep_equals_vmap(agent, problem, {"alpha": [0.02, 0.05]}, seeds=3, **length)
    assert plans[0].lanes == 1


WALK = gtd.problems.random_walk()


ALPHAS = {"alpha": [0.05, 0.1, 0.15, 0.2]}


def test_one_switch_turns_the_cpu_tricks_off(plans, monkeypatch):
    fast = sweep(gtd.td, WALK, ALPHAS, seeds=2, steps=300)
    monkeypatch.setenv("GTD_JAX_CPU_TRICKS", "0")
    xr.testing.assert_allclose(sweep(gtd.td, WALK, ALPHAS, seeds=2, steps=300), fast, rtol=1e-4)
    assert [bool(plan.lanes) for plan in plans] == [True, False]
    monkeypatch.setenv("GTD_JAX_CPU_TRICKS", "off")
    with pytest.raises(ValueError, match="0 or 1"):
        sweep(gtd.td, WALK, ALPHAS, seeds=2, steps=300)
