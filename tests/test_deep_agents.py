"""Networks in runs and sweeps, as a user meets them."""

import dataclasses
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from jax.flatten_util import ravel_pytree

import gtd_jax as gtd
from gtd_jax import deep, networks, problems
from tests.helpers import needs_gymnax, python, run, sweep

KEY = jax.random.key(0)
NET = networks.mlp([16])
AGENTS = [deep.q_lambda, deep.qrc, deep.stream_q, deep.dqn, deep.replay_qrc]


class Cue:
    """The observation, far from 0, says which action pays. An episode has five steps."""

    num_actions = 2

    def reset(self, key):
        cue = jax.random.bernoulli(key).astype(jnp.int32)
        return cue, 500 + 100 * jax.nn.one_hot(cue, 2)

    def step(self, key, state, action):
        return *self.reset(key), 1000.0 * (action == state), False, False


CUE = problems.from_environment(Cue(), discount=0.5, time_limit=5)


@pytest.mark.parametrize("make", AGENTS)
@pytest.mark.release
def test_agents_learn_in_any_units_and_report_raw_returns(make):
    hyper = {"epsilon_steps": 1000, "epsilon": 0} | (
        {} if make is deep.stream_q else {"alpha": 3e-3}
    )
    result = sweep(make(NET), CUE, hyper, seeds=3, steps=2500, metrics=["episode_return", "value"])
    assert result.backend == "native"
    assert (result.episode_return_final == 5000).all()
    assert result.episode_return.sel(step=slice(200)).mean() < 3500
    np.testing.assert_allclose(
        result.value_final, 1500, rtol=0.35
    )  # a random action, then the best


ON_OPTIMISED_XLA = """
import jax, xarray as xr
from tests.test_deep_agents import *
jax.config.update("jax_enable_x64", True)
chain, critic = problems.random_walk(), gtd.with_replay(deep.tdrc(NET), 20, 4)
for algorithm in deep.dqn(NET), deep.replay_qrc(NET), deep.qrc(NET), deep.stream_ac(NET), critic:
    hyper = {"alpha": [1e-3, 1e-2]} if "alpha" in algorithm.hyper else {}
    options = {"seeds": 2, "steps": 100, "metrics": "value", "weights": True}
    pair = (sweep(algorithm, chain, hyper, **options, backend=name) for name in ("cpu", "xla"))
    xr.testing.assert_allclose(*pair, rtol=1e-7, atol=1e-9)
    print("agree")
"""


@pytest.mark.release
def test_replay_and_the_agents_run_natively_and_agree_with_xlas_optimiser():
    assert python("-c", ON_OPTIMISED_XLA, XLA_FLAGS="").count("agree") == 5


@pytest.mark.slow
@pytest.mark.parametrize("make", [deep.dqn, deep.qrc, deep.replay_qrc])
def test_dqn_qrc_and_replay_stay_on_the_native_back_end(make):
    assert sweep(make(NET), CUE, {"alpha": 1e-3}, seeds=1, steps=40).backend == "native"


def test_epsilon_falls_in_a_line():
    def counted(params, state, t):
        return gtd.State(state.theta, state.w.at[state.v].set(t.behaviour_prob), state.v + 1)

    def init(params, theta):
        return gtd.State(theta, jnp.zeros(8), 0)

    bandit = problems.from_arrays(
        np.ones((1, 2, 1)), 1, 0.5, [0], [0], np.eye(2)[None], 0, initial_weights=[1, 0]
    )
    recorder = gtd.Algorithm("recorder", gtd.hyperparameters(), init, counted)
    agent = gtd.agent(recorder, gtd.policies.decaying_epsilon_greedy)
    chances = run(
        agent, {"epsilon_start": 0.9, "epsilon": 0.1, "epsilon_steps": 4}, bandit, steps=8
    ).state.w
    epsilon = 2 * np.minimum(chances, 1 - chances)
    np.testing.assert_allclose(epsilon, [0.9, 0.7, 0.5, 0.3, 0.1, 0.1, 0.1, 0.1], atol=1e-6)


def test_an_action_that_is_not_available_is_never_bootstrapped_from():
    transitions = np.array([[[0, 1], [0, 1]], [[1, 0], [0, 0]]], float)
    problem = problems.from_arrays(transitions, -1, 0.5, [0, 0], [0, 0], np.eye(2), 0)
    agent = deep.control(
        gtd.with_replay(deep.td(networks.linear())), scale_observations=False, scale_rewards=False
    )
    state = run(agent, {"alpha": 0.5}, problem, steps=500).state
    np.testing.assert_allclose(agent.predict(state, jnp.array([1.0, 0])), -2, rtol=1e-3)


def test_the_first_gradient_is_of_ordinary_size_with_a_layer_norm_on_every_layer():
    network, zero = (
        networks.mlp([32, 32], layer_norm=True),
        jnp.zeros(4),
    )  # as every first observation is, scaled
    weights = network.init(KEY, zero, 2)
    unbiased = [layer._replace(bias=0 * layer.bias) for layer in weights]
    slope = jax.jit(
        lambda theta: abs(
            ravel_pytree(jax.grad(lambda w: network.apply(w, zero)[0])(theta))[0]
        ).max()
    )
    assert slope(weights) < 10
    assert slope(unbiased) > 3000


def test_the_minatar_network_is_a_convolution_with_a_sparse_start():
    network, image = networks.minatar(), jax.random.normal(KEY, (6, 5, 4))
    (filters, bias), hidden, last = weights = jax.jit(network.init, static_argnums=2)(KEY, image, 3)
    assert ((filters == 0).sum(axis=0) == 33).all()

    def layer(x):
        return jax.nn.leaky_relu((x - x.mean()) / jnp.sqrt(x.var() + 1e-5)).ravel()

    numbers = "NHWC", "HWIO", "NHWC"
    x = jax.lax.conv_general_dilated(
        image[None], filters.reshape(3, 3, 4, 16), (1, 1), "VALID", dimension_numbers=numbers
    )
    expected = layer(layer(x + bias) @ hidden.matrix + hidden.bias) @ last.matrix + last.bias
    np.testing.assert_allclose(network.apply(weights, image), expected, atol=1e-5)


def test_a_sparse_start_leaves_every_unit_an_input():
    first = networks.mlp([8], sparsity=0.9).init(KEY, np.ones(4), 2)[0]
    assert ((first.matrix != 0).sum(axis=0) == 1).all()


def from_flax():
    from flax import linen

    module = linen.Sequential([linen.Dense(16), linen.relu, linen.Dense(2)])
    return networks.from_linen(module, hidden=lambda module, x: linen.relu(module.layers[0](x)))


def from_equinox():
    import equinox as eqx

    return networks.from_equinox(
        lambda key: eqx.nn.MLP(2, 2, 16, 1, key=key),
        hidden=lambda module, x: jax.nn.relu(module.layers[0](x)),
    )


@pytest.mark.parametrize("make", [from_flax, from_equinox])
@pytest.mark.slow
def test_other_libraries_plug_in_even_with_a_head(make):
    if not importlib.util.find_spec(make.__name__.removeprefix("from_")):
        pytest.skip("an optional package")
    hyper = {"alpha": 3e-3, "epsilon_steps": 1000, "epsilon": 0}
    done = run(deep.replay_qrc(make()), hyper, CUE, steps=1500)
    assert done.final["episode_return"] == 5000
    assert done.state.w.shape == (16, 2)


@pytest.mark.slow
def test_a_diverged_network_has_the_worst_score():
    learner = deep.td(networks.mlp([4], layer_norm=False))
    result = sweep(learner, problems.boyan_chain(), {"alpha": [1e-3, 50]}, seeds=2, steps=200)
    assert result.diverged.values.tolist() == [[False] * 2, [True] * 2]
    assert np.isposinf(result.rmspbe_final.values).tolist() == result.diverged.values.tolist()


def test_an_edit_to_a_network_is_noticed(tmp_path):
    scale = [1.0]
    network = gtd.Network(
        lambda key, x, outputs: scale[0] * jnp.ones((x.size, outputs)), lambda w, x: x @ w
    )

    def start(**options):
        arguments = deep.td(network), problems.random_walk(), {"alpha": 0}
        return sweep(*arguments, seeds=1, steps=1, metrics="value", **options).value_final.item()

    assert start(checkpoint=tmp_path) == pytest.approx(1)
    scale[0] = 2.0
    assert start() == pytest.approx(2)
    with pytest.raises(ValueError, match="init function"):
        start(checkpoint=tmp_path)


@pytest.mark.slow
def test_results_are_chosen_rerun_saved_and_tuned_like_any_other(tmp_path):
    learner, walk = gtd.with_optimizer(deep.tdrc(NET), optax.adam), problems.random_walk()
    result = sweep(learner, walk, {"alpha": [1e-5, 3e-3]}, seeds=4, steps=500, weights=True)
    gtd.save(result, tmp_path / "deep.nc")
    xr.testing.assert_identical(loaded := gtd.load(tmp_path / "deep.nc"), result)
    again = gtd.rerun(gtd.stats.best(loaded), learner, walk, progress=False)
    assert again.alpha == 3e-3
    tuned = gtd.tune(deep.td(NET), walk, {"alpha": 1e-5}, seeds=2, steps=200, iterations=30)
    assert tuned.setting["alpha"] > 1e-4


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda: run(
                deep.qrc(dataclasses.replace(NET, init=lambda k, x, n: NET.init(k, x, 3))),
                {"alpha": 1},
                CUE,
                steps=1,
            ),
            r"outputs of mlp have shape \(3,\).* 2 actions",
        ),
        (lambda: gtd.exact.stability(deep.td(NET), {"alpha": 1}, problems.baird()), "a network's"),
        (
            lambda: gtd.exact.sweep(gtd.with_replay(gtd.td), problems.baird(), {"alpha": 1}),
            "random",
        ),
        (lambda: run(deep.td(NET), {"alpha": 1}, problems.rooms(), steps=1), "on a stream"),
        (lambda: run(deep.qrc(networks.minatar()), {"alpha": 1}, CUE, steps=1), "needs an image"),
        (
            lambda: run(
                deep.td(networks.mlp([10**6] * 2)), {"alpha": 1}, problems.baird(), steps=1
            ),
            "Lower the network",
        ),
        (lambda: deep.qrc(networks.mlp), "network must come from"),
        (lambda: deep.qrc([32, 32]), "network must come from"),
        (lambda: networks.mlp([32, 0]), "hidden must be at least"),
        (lambda: deep.stream_q(NET, optimizer=optax.adam), "step size is part"),
        (lambda: gtd.with_scaling(gtd.sarsa), "has no network"),
        (lambda: deep.control(gtd.td), "has no network"),
        (lambda: gtd.with_replay(gtd.td, buffer_size=8), "larger than buffer_size"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@needs_gymnax
@pytest.mark.slow
def test_qrc_with_its_defaults_holds_cartpole():
    cartpole = problems.from_gymnax("CartPole-v1", discount=0.99)
    agent = deep.qrc(networks.mlp([32, 32]))
    result = sweep(agent, cartpole, {"alpha": 3e-3}, seeds=20, steps=100_000)
    assert (result.episode_return.sel(step=slice(50_000, None)).mean("step") >= 450).sum() >= 18
