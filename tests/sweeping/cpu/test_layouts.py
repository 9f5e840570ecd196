"""Each layout is chosen where it should be, and gives the numbers of plain vmap."""

import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import problems
from gtd_jax.sweeping import legs
from gtd_jax.sweeping.cpu import choice, fusing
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


@pytest.fixture
def force(monkeypatch):
    return lambda *layout: monkeypatch.setattr(choice, "choose", lambda *_: layout)


DISTINCT = {algorithm.update: algorithm for algorithm in ALGORITHMS.values()}.values()
QUICK = "tdrc", "etd", "abtd", "tdgq", "lstd", "differential_gq"


@pytest.mark.parametrize(
    "algorithm",
    [own if own.name in QUICK else pytest.param(own, marks=pytest.mark.slow) for own in DISTINCT],
    ids=lambda algorithm: algorithm.name,
)
@pytest.mark.parametrize(
    "layout", [("settings", 16), pytest.param(("turns", 3), marks=pytest.mark.slow)], ids=str
)
def test_the_fast_path_equals_plain_vmap(algorithm, layout, force, x64):
    arrays = mdp_arrays(
        action_values=algorithm.values == "action", discount=1 if algorithm.differential else 0.8
    )
    hyper = some_params(algorithm)._asdict()
    hyper[algorithm.params._fields[0]] = [0.01, 0.02, 0.04, 0.08, 0.1]
    force(*layout)
    problem = problems.from_arrays(**arrays, time_limit=7)
    assert_sweep_equals_vmap(algorithm, problem, hyper, seeds=2, steps=60, curve_points=7)


@pytest.mark.parametrize(
    ("settings", "seeds", "length", "layout"),
    [
        (1, 1, {"steps": 5000}, ("settings", 1)),
        (2, 70, {"steps": 30}, ("seeds", 80)),
        (300, 3, {"steps": 30}, ("settings", 112)),
        (5, 3, {"episodes": 150}, ("settings", 16)),
        (1, 40, {"episodes": 5}, ("turns", 1)),
        (7, 3, {"episodes": 20}, ("turns", 4)),
    ],
)
def test_awkward_grids(settings, seeds, length, layout, force, x64):
    grid = gtd.problem_grid(walk, features="dependent", behaviour=[0.3, 0.5, 0.6])
    hyper, metrics = (
        {"alpha": np.linspace(0.05, 0.3, settings)},
        ["rmsve", "neu", "value", "weights"],
    )
    force(*layout)
    assert_sweep_equals_vmap(gtd.gq, grid, hyper, seeds=seeds, metrics=metrics, **length)


def test_arrays_so_large_that_their_factors_are_stored(force, x64):
    force("turns", 4)
    problem, hyper = problems.random_mdp(features=6000), {"alpha": [0.1, 0.2, 0.3, 0.4], "lam": 0.5}
    assert_sweep_equals_vmap(gtd.tdrc, problem, hyper, seeds=2, steps=30)


@pytest.mark.parametrize(
    ("features", "settings", "seeds", "kind"),
    [
        (10, 45, 50, "settings"),
        (10, 1, 1000, "seeds"),
        (1000, 16, 16, "turns"),
        (1000, 1, 99, "turns"),
        (None, 32, 50, "settings"),  # a horde, whose rows are short
    ],
)
def test_the_cost_model_chooses(features, settings, seeds, kind, plans, monkeypatch):
    monkeypatch.setattr(legs.Leg, "run", lambda *_: 1 / 0)
    problem, hyper = (
        problems.random_mdp(features=features) if features else problems.rooms(),
        {"alpha": np.linspace(0.01, 0.1, settings)},
    )
    with pytest.raises(ZeroDivisionError):
        sweep(gtd.tdc, problem, hyper, seeds=seeds, steps=100)
    assert plans[0].kind == kind


@pytest.mark.parametrize("length", [{"steps": 300}, {"episodes": 20}])
def test_agents_on_the_fast_path_equal_plain_vmap(length, plans, x64):
    code = gtd.features.per_action(gtd.features.tile_coding([0], [3], tiles=5, tilings=4), 2)
    problem = problems.from_arrays(
        **mdp_arrays(features=gtd.features.table(code, np.arange(4))), time_limit=9
    )
    agent = gtd.agent(gtd.tdrc, gtd.policies.softmax)
    assert_sweep_equals_vmap(agent, problem, {"alpha": [0.02, 0.05]}, seeds=3, **length)
    assert plans[0].kind != "wide"


@pytest.mark.parametrize(
    "algorithm", [gtd.tdc, gtd.deep.replay_qrc(gtd.networks.mlp([20]))], ids=["linear", "deep"]
)
def test_the_whole_loop_is_one_kernel_in_this_jax(algorithm, monkeypatch):
    verdicts, can_fuse = [], fusing.can_fuse
    monkeypatch.setattr(
        fusing, "can_fuse", lambda own: verdicts.append(can_fuse(own)) or verdicts[-1]
    )
    sweep(algorithm, problems.random_mdp(states=7, features=9), {"alpha": 0.01}, seeds=1, steps=3)
    assert set(verdicts) == {True}


WALK = gtd.problems.random_walk()


ALPHAS = {"alpha": [0.05, 0.1, 0.15, 0.2]}


def test_one_switch_turns_the_cpu_tricks_off(plans, monkeypatch):
    fast = sweep(gtd.td, WALK, ALPHAS, seeds=2, steps=300)
    monkeypatch.setenv("GTD_JAX_CPU_TRICKS", "0")
    xr.testing.assert_allclose(sweep(gtd.td, WALK, ALPHAS, seeds=2, steps=300), fast, rtol=1e-4)
    assert [plan.kind != "wide" for plan in plans] == [True, False]
    monkeypatch.setenv("GTD_JAX_CPU_TRICKS", "off")
    with pytest.raises(ValueError, match="0 or 1"):
        sweep(gtd.td, WALK, ALPHAS, seeds=2, steps=300)
