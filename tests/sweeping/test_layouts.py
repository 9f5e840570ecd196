"""A sweep computes the rule, whatever the rule does with its arrays."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gtd_jax as gtd
from gtd_jax import problems
from gtd_jax.engine import chunks
from gtd_jax.engine.backends import lanes
from gtd_jax.engine.backends.lanes import Lanes
from tests.helpers import ALGORITHMS, mdp_arrays, needs_gymnax, run, some_params, sweep, walk


def assert_native_equals_vmap(algorithm, problem, hyper, **options):
    result = sweep(algorithm, problem, hyper, weights=True, **options)
    assert result.backend == "native"
    plain = gtd.run_grid(algorithm, problem, hyper, **options)
    for name in plain.mean:
        np.testing.assert_allclose(result[f"{name}_mean"], plain.mean[name], rtol=1e-9)
        np.testing.assert_allclose(result[name], plain.metrics[name], rtol=1e-9)
    np.testing.assert_allclose(result.theta, plain.state.theta, atol=1e-9)


@pytest.fixture
def force(monkeypatch):
    return lambda together: monkeypatch.setattr(lanes, "candidates", lambda *_: [together])


DISTINCT = {algorithm.update: algorithm for algorithm in ALGORITHMS.values()}.values()
QUICK = "tdrc", "etd", "abtd", "tdgq", "lstd", "differential_gq"


@pytest.mark.parametrize(
    "algorithm",
    [
        algorithm if algorithm.name in QUICK else pytest.param(algorithm, marks=pytest.mark.release)
        for algorithm in DISTINCT
    ],
    ids=lambda algorithm: algorithm.name,
)
def test_every_rule_runs_natively_and_equals_plain_vmap(algorithm, force, x64):
    arrays = mdp_arrays(
        action_values=algorithm.values == "action", discount=1 if algorithm.differential else 0.8
    )
    hyper = some_params(algorithm)._asdict()
    hyper[algorithm.params._fields[0]] = [0.01, 0.02, 0.04, 0.08, 0.1]
    force([Lanes(2, 8, True), Lanes(2, 4), Lanes(1, 8, True)][len(algorithm.name) % 3])
    problem = problems.from_arrays(**arrays, time_limit=7)
    assert_native_equals_vmap(algorithm, problem, hyper, seeds=2, steps=60, curve_points=7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "seeds", "length", "together"),
    [
        (1, 1, {"steps": 5000}, Lanes()),
        (2, 70, {"steps": 30}, Lanes(1, 16, True)),
        (300, 3, {"steps": 30}, Lanes(2, 48, True)),
        (5, 3, {"episodes": 150}, Lanes(2, 8, True)),
        (1, 40, {"episodes": 5}, Lanes(1, 8, True)),
        (7, 3, {"episodes": 20}, Lanes(0, 2)),
    ],
)
def test_awkward_grids(settings, seeds, length, together, force, x64):
    grid = gtd.problem_grid(walk, features="dependent", behaviour=[0.3, 0.5, 0.6])
    hyper, metrics = (
        {"alpha": np.linspace(0.05, 0.3, settings)},
        ["rmsve", "neu", "value", "weights"],
    )
    force(together)
    assert_native_equals_vmap(gtd.gq, grid, hyper, seeds=seeds, metrics=metrics, **length)


@pytest.mark.parametrize(
    ("features", "settings", "seeds", "axis", "last"),
    [(10, 45, 50, 2, True), (10, 1, 1000, 1, True), (1000, 16, 16, 2, False)],
)
def test_the_planner_chooses(features, settings, seeds, axis, last, plans, monkeypatch):
    monkeypatch.setattr(chunks.Task, "run", lambda *_: 1 / 0)
    problem, hyper = (
        problems.random_mdp(features=features),
        {"alpha": np.linspace(0.01, 0.1, settings)},
    )
    with pytest.raises(ZeroDivisionError):
        sweep(gtd.tdc, problem, hyper, seeds=seeds, steps=100)
    assert plans[0].lanes[::2] == (axis, last)


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"steps": 300}, {"episodes": 20}])
def test_agents_equal_plain_vmap_and_never_share_lanes(length, plans, x64):
    code = gtd.features.per_action(gtd.features.tile_coding([0], [3], tiles=5, tilings=4), 2)
    problem = problems.from_arrays(
        **mdp_arrays(features=gtd.features.table(code, np.arange(4))), time_limit=9
    )
    agent = gtd.agent(gtd.tdrc, gtd.policies.softmax)
    assert_native_equals_vmap(agent, problem, {"alpha": [0.02, 0.05]}, seeds=9, **length)
    assert plans[0].lanes == Lanes()


@pytest.mark.release
@pytest.mark.parametrize(
    "optimizer",
    [
        *("adam", "adamw", "adagrad", "adadelta", "rmsprop", "amsgrad"),
        *("lion", "radam", "adabelief", "lamb", "yogi"),
    ],
)
def test_the_usual_optimisers_run_natively(optimizer, x64):
    learner = gtd.with_optimizer(gtd.tdc, getattr(optax, optimizer))
    assert_native_equals_vmap(learner, walk(), {"alpha": [0.01, 0.02]}, seeds=2, steps=20)


@needs_gymnax
@pytest.mark.release
@pytest.mark.parametrize(
    "name",
    [
        *("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Catch-bsuite", "FourRooms-misc"),
        *(f"{game}-MinAtar" for game in ("Asterix", "Breakout", "Freeway", "SpaceInvaders")),
    ],
)
def test_gymnax_runs_natively(name):
    problem = problems.from_gymnax(name, discount=0.9)
    options = {"steps": 60, "metrics": "weights", "curve_points": 0}
    result = sweep(gtd.td, problem, {"alpha": 1e-3}, seeds=[4], **options)
    expected = run(gtd.td, {"alpha": 1e-3}, problem, 4, **options).state.theta
    assert result.backend == "native"
    np.testing.assert_allclose(result.weights_final[0], expected, rtol=1e-3, atol=1e-6)


@needs_gymnax  # which brings Flax
@pytest.mark.slow
def test_the_usual_flax_layers_run_natively():
    from flax import linen

    class Layers(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.gelu(linen.Conv(4, (2, 2))(jnp.outer(x, x + 1)[..., None]))
            x = linen.max_pool(x, (2, 2)) + linen.avg_pool(linen.swish(x), (2, 2))
            x = linen.MultiHeadDotProductAttention(1)(linen.GroupNorm(2)(x).reshape(-1, 4))
            x = linen.Dense(6, kernel_init=linen.initializers.orthogonal())(x.ravel())
            return linen.Dense(1)(linen.softplus(linen.LayerNorm()(linen.elu(x))))

    learner = gtd.deep.td(gtd.Network(lambda key, x, _: Layers().init(key, x), Layers().apply))
    options, problem = {"steps": 20, "metrics": "value"}, problems.random_walk("inverted")
    result = sweep(learner, problem, {"alpha": 1e-3}, seeds=2, **options)
    expected = run(learner, {"alpha": 1e-3}, problem, 1, **options).final["value"]
    assert result.backend == "native"
    np.testing.assert_allclose(result.value_final[1], expected, rtol=1e-3)


@pytest.mark.parametrize("length", [3, 12])
def test_a_rule_may_shift_an_array_of_its_state(length):
    def update(params, state, t):
        errors = state.w.at[1:].set(state.w[:-1]).at[0].set(t.rho * gtd.td_error(state.theta, t))
        return gtd.State(state.theta + params.alpha * errors[-1] * t.phi, errors)

    def init(params, theta):
        return gtd.State(theta, jnp.zeros(length))

    delayed = gtd.Algorithm("delayed", gtd.hyperparameters("alpha"), init, update)
    problem, options = gtd.problems.random_walk(), {"steps": 60, "metrics": "weights"}
    expected = run(delayed, {"alpha": 0.1}, problem, 1, **options).state.theta
    actual = sweep(delayed, problem, {"alpha": 0.1}, seeds=[1], **options).weights_final[0]
    assert expected.any()
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_replay_credits_the_action_that_was_taken():
    policy = [[0.5, 0.5]]
    bandit = gtd.problems.from_arrays(np.ones((1, 2, 1)), [[2, -1]], 0, policy, policy, [[1.0]], 0)
    learner = gtd.with_replay(gtd.deep.td(gtd.networks.linear()), buffer_size=50, batch_size=8)
    learner = dataclasses.replace(learner, values="action")
    result = sweep(learner, bandit, {"alpha": 0.2}, seeds=2, steps=300, metrics=[], weights=True)
    np.testing.assert_allclose(result.theta, [[2, -1]] * 2, atol=1e-3)
