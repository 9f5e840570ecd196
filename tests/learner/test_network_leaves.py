"""Networks whose pytrees, outputs and optimisers are more than plain float32 arrays."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gtd_jax as gtd
from gtd_jax import deep, networks, problems
from tests.helpers import needs_gymnax, run, sweep

KEY, WALK = jax.random.key(0), problems.random_walk()
CONSTANTS = {
    "order": jnp.array([1, 0, 4, 3, 2]),
    "mask": jnp.array([True, True, False, True, True]),
    "batch_stats": {"scale": jnp.full(5, 2.0)},
}


def draw(key, x, outputs):
    return {"params": {"w": jax.random.normal(key, (5, 1)) / 9}}


def apply(tree, x):
    x = jnp.where(tree["mask"], x[tree["order"]], 0) * tree["batch_stats"]["scale"]
    return jnp.tanh(x @ tree["params"]["w"])


OUTSIDE = gtd.Network(draw, lambda tree, x: apply(tree | CONSTANTS, x))
INSIDE = gtd.Network(lambda *arguments: draw(*arguments) | CONSTANTS | {"key": KEY}, apply)
RULES = {
    "penalty and traces": (lambda network: deep.tdrc(network), {"lam": 0.5}),
    "curvature": (lambda network: deep.maei_tdc(network), {}),
    "decay": (lambda network: gtd.with_optimizer(deep.td(network), optax.adamw), {}),
    "replay": (lambda network: gtd.with_replay(gtd.with_network(gtd.tdrc, network), 9, 3), {}),
}


@pytest.mark.parametrize(("make", "hyper"), RULES.values(), ids=RULES)
@pytest.mark.slow
def test_leaves_that_are_not_weights_act_as_constants(make, hyper):
    inside, outside = (
        run(make(network), {"alpha": 0.05, **hyper}, WALK, steps=30, curve_points=0)
        for network in (INSIDE, OUTSIDE)
    )
    chex.assert_trees_all_close(
        inside.state.theta["params"], outside.state.theta["params"], atol=1e-6
    )
    chex.assert_trees_all_equal({name: inside.state.theta[name] for name in CONSTANTS}, CONSTANTS)
    np.testing.assert_allclose(inside.final["rmspbe"], outside.final["rmspbe"], rtol=1e-4)


def test_they_are_kept_and_go_on_like_any_other_state():
    options = {"seeds": 2, "steps": 9, "metrics": "weights", "weights": True, "keep_state": True}
    first = sweep(deep.td(INSIDE), WALK, {"alpha": 0.05}, **options)
    later = sweep(deep.td(INSIDE), WALK, {"alpha": 0}, state=first, **options)
    np.testing.assert_array_equal(later.theta, first.weights_final)


@needs_gymnax  # which brings Flax
def test_only_the_params_of_an_nnx_module_are_learned():
    from flax import nnx

    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(5, use_running_average=True, rngs=rngs)
    graph, state = nnx.split(nnx.Sequential(norm, nnx.Linear(5, 1, rngs=rngs)))
    network = gtd.Network(lambda *_: state, lambda tree, x: nnx.merge(graph, tree)(x))
    theta = run(deep.td(network), {"alpha": 0.1}, WALK, steps=30, metrics=[]).state.theta
    learned = nnx.merge(graph, theta).layers[0]
    assert not learned.mean[...].any()
    assert learned.bias[...].any()


def test_weights_in_16_bits_take_small_steps():
    learner = deep.td(networks.linear())
    params, t = (
        learner.params(alpha=1e-4),
        gtd.Transition(phi=[1], next_phi=[0], reward=2, discount=0),
    )
    state = learner.update(params, learner.init(params, jnp.ones((1, 1), jnp.bfloat16)), t)
    assert state.theta.item() == pytest.approx(1.0001)


def test_an_action_that_a_network_masks_is_never_taken_or_bootstrapped_from():
    policy = [[1, 0]]
    bandit = problems.from_arrays(np.ones((1, 2, 1)), [[1, 9]], 0.5, policy, policy, [[1.0]], 0)
    masked = gtd.Network(networks.linear().init, lambda w, x: x @ w + jnp.array([0, -jnp.inf]))
    uniform = gtd.policies.Policy("uniform", lambda params, values: jnp.full(2, 0.5))
    agent = gtd.agent(deep.tdc(masked), uniform, gtd.policies.softmax)
    done = run(agent, {"alpha": 0.2, "lam": 0.5}, bandit, steps=400)
    assert not done.diverged
    np.testing.assert_allclose(done.state.theta, [[2, 0]], atol=1e-3)


TREE = {"kernel": jnp.ones(2), "bias": jnp.ones(1)}
AFFINE = gtd.Network(lambda *_: TREE, lambda w, x: w["kernel"] @ x + w["bias"])


def frozen_bias(rate):
    choices = {"kernel": optax.sgd(rate), "bias": optax.set_to_zero()}
    return optax.partition(choices, lambda weights: {name: name for name in weights})


@pytest.mark.parametrize(
    ("optimizer", "settings", "reward", "kernel"),
    [
        (optax.adamw, {"weight_decay": 2, "mask": {"kernel": True, "bias": False}}, 3, 0.8),
        (frozen_bias, {}, 5, 1.2),
    ],
)
def test_masks_and_partitions_reach_the_optimiser(optimizer, settings, reward, kernel):
    learner = gtd.with_optimizer(deep.td(AFFINE), optimizer, **settings)
    t = gtd.Transition(phi=[1.0, 1.0], next_phi=[0.0, 0.0], reward=reward, discount=0)
    params = learner.params(alpha=0.1)
    theta = learner.update(params, learner.init(params, TREE), t).theta
    chex.assert_trees_all_close(theta, {"kernel": jnp.full(2, kernel), "bias": jnp.ones(1)})


def climbing(rate):
    return optax.masked(optax.scale(rate), {"kernel": True, "bias": True})


def warming(rate):
    return optax.sgd(optax.warmup_cosine_decay_schedule(0, rate, 3, 9))


RECURRENT = gtd.Network(networks.linear().init, lambda w, x: (x, x @ w))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: gtd.with_optimizer(deep.td(AFFINE), climbing), "does not descend"),
        (lambda: gtd.with_optimizer(gtd.td, warming), "schedule="),
        (lambda: deep.td(RECURRENT), "one array of outputs, but returned a tuple"),
        (
            lambda: gtd.with_replay(deep.td(networks.mlp([999] * 2)), 10**6, 10**6),
            "Lower batch_size",
        ),
    ],
)
def test_what_cannot_run_is_refused_by_its_cause(make, cause):
    problem = problems.from_arrays(np.ones((1, 1, 1)), 1, 0.9, [0], [0], [[1.0, 2.0]], 0)
    with pytest.raises(ValueError, match=cause):
        run(make(), {"alpha": 0.1}, problem, steps=1)


def test_a_network_is_built_in_only_if_it_calls_no_function_of_the_users():
    mlp = gtd.networks.mlp
    ours = [mlp([4]), mlp([4], activation=jax.nn.relu), mlp([4], activation=jnp.tanh)]
    ours += [getattr(gtd.networks, name)() for name in ("minatar", "linear", "spiral", "aliased")]
    assert all(network.built_in for network in ours)
    assert not mlp([4], activation=lambda x: jnp.tanh(x)).built_in
    assert not gtd.Network(ours[0].init, ours[0].apply).built_in
    assert not dataclasses.replace(ours[0], apply=ours[1].apply).built_in
