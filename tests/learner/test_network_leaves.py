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
DECLARED = gtd.Network(
    lambda *arguments: (
        draw(*arguments) | CONSTANTS | {"batch_stats": None, "fixed": {"scale": 2.0}}
    ),
    lambda tree, x: apply(tree | {"batch_stats": tree["fixed"]}, x),
    trainable=lambda path: path == "params/w",
)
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


def hidden(tree, x):
    return jnp.tanh(x * tree["params"]["w"][:, 0])


LEARNERS = {
    "penalty and traces": deep.tdrc,
    "curvature": deep.maei_tdc,
    "damping": lambda network: deep.damped_td(network, curvature=True),
    "decay": lambda network: gtd.with_optimizer(deep.tdc(network), optax.adamw, weight_decay=1),
    "replay": lambda network: gtd.with_replay(deep.tdrc(network), 9, 3),
    "tangent": lambda network: gtd.with_network(gtd.tdrc, network, "tangent"),
    "head": lambda network: gtd.with_network(
        gtd.tdrc, dataclasses.replace(network, hidden=hidden), "head"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("make", LEARNERS.values(), ids=LEARNERS)
def test_what_is_not_declared_trainable_acts_as_a_constant(make):
    t = gtd.Transition(phi=jnp.arange(5.0) / 5, next_phi=jnp.ones(5), reward=1.0, discount=0.9)

    def learned(network):
        learner = make(network)
        traced = "lam" in learner.hyper and "batch_size" not in learner.hyper
        params = learner.params(alpha=0.1, **({"lam": 0.5} if traced else {}))
        state = learner.init(params, network.init(KEY, t.phi, 1), key=KEY, example=t)
        return jax.lax.fori_loop(0, 3, lambda _, s: learner.update(params, s, t), state).theta

    theta = learned(DECLARED)
    assert theta["fixed"]["scale"] == 2
    chex.assert_trees_all_close(theta["params"], learned(OUTSIDE)["params"], atol=1e-6)


@pytest.mark.slow
def test_an_error_takes_no_gradient_of_what_is_not_declared_trainable():
    def errors(network):
        done = run(deep.td(network), {"alpha": 0.05}, WALK, steps=9, metrics="neu")
        return done.final["neu"], gtd.metrics.neu(WALK, done.state.theta, network)

    np.testing.assert_allclose(errors(DECLARED), errors(OUTSIDE), rtol=1e-4)


def test_an_actor_learns_only_what_is_declared_trainable():
    network = gtd.Network(
        lambda key, x, outputs: {"w": jnp.full((x.size, outputs), 0.1), "scale": jnp.ones(outputs)},
        lambda tree, x: x @ tree["w"] * tree["scale"],
        trainable=lambda path: path == "w",
    )
    actor = run(deep.stream_ac(network), {}, WALK, steps=30, metrics=[]).state.actor
    assert (actor["scale"] == 1).all()
    assert (actor["w"] != 0.1).any()


def test_what_lies_beside_params_is_learned_only_if_that_is_declared():
    def one_step(tree, **declared):
        network = gtd.Network(lambda *_: tree, lambda w, x: x * sum(jax.tree.leaves(w)), **declared)
        learner = deep.td(network)
        params = learner.params(alpha=1)
        t = gtd.Transition(phi=[1.0], next_phi=[0.0], reward=1.0, discount=0)
        return jax.tree.leaves(learner.update(params, learner.init(params, tree), t).theta)

    tree = {"net": {"cache": {"b": 0.0}, "params": {"w": 0.0}}}
    with pytest.raises(ValueError, match=r"net/cache/b.*path.startswith\('net/params/'\)"):
        one_step(tree)
    assert one_step(tree, trainable=lambda path: path.startswith("net/params/")) == [0, 1]
    assert one_step(tree, trainable=lambda path: True) == [1, 1]
    assert one_step({"batch_stats": {"b": 0.0}, "params": {"w": 0.0}, "scale": 0.0}) == [0, 1, 1]
    with pytest.raises(ValueError, match="nothing to learn"):
        one_step(tree, trainable=lambda path: path.startswith("params/"))


@pytest.mark.parametrize("declared", [{"input_dtype": "int"}, {"hidden": 3}, {"trainable": {}}])
def test_a_declaration_of_the_wrong_kind_is_refused(declared):
    with pytest.raises(ValueError, match=f"{next(iter(declared))} must be"):
        gtd.Network(draw, apply, **declared)


def of_linen():
    linen = pytest.importorskip("flax.linen")

    class Module(linen.Module):
        def setup(self):
            self.embed = linen.Embed(3, 4)
            self.last = linen.Dense(2)
            self.shift = self.variable("constants", "shift", jnp.ones, 4)

        def features(self, x):
            return self.embed(x[0]) + self.shift.value

        def __call__(self, x):
            return self.last(self.features(x))

    network = networks.from_linen(Module(), input_dtype=int, hidden=Module.features)
    return network, lambda tree: tree["constants"]["shift"]


def of_nnx():
    nnx = pytest.importorskip("flax.nnx")

    class Module(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(3, 4, rngs=rngs)
            self.last = nnx.Linear(4, 2, rngs=rngs)
            self.shift = nnx.BatchStat(jnp.ones(4))

        def features(self, x):
            return self.embed(x[0]) + self.shift[...]

        def __call__(self, x):
            return self.last(self.features(x))

    network = networks.from_nnx(Module, input_dtype=int, hidden=Module.features)
    return network, lambda tree: tree["shift"][...]


def of_equinox():
    eqx = pytest.importorskip("equinox")

    class Module(eqx.Module):
        embed: eqx.nn.Embedding
        last: eqx.nn.Linear
        shift: jax.Array

        def __init__(self, key):
            self.embed = eqx.nn.Embedding(3, 4, key=key)
            self.last = eqx.nn.Linear(4, 2, key=key)
            self.shift = jnp.ones(4)

        def features(self, x):
            return self.embed(x[0]) + self.shift

        def __call__(self, x):
            return self.last(self.features(x))

    network = networks.from_equinox(
        Module, input_dtype=int, hidden=Module.features, trainable=lambda path: path != "shift"
    )
    return network, lambda tree: tree.shift


@pytest.mark.slow
@pytest.mark.parametrize("adapted", [of_linen, of_nnx, of_equinox])
def test_an_adapter_declares_indices_hidden_features_and_constants(adapted):
    network, constant = adapted()
    t = gtd.Transition(
        phi=[2], next_phi=[1], reward=1.0, discount=0.9, action=1, next_policy=[0.5, 0.5]
    )
    learner = gtd.with_scaling(gtd.with_replay(gtd.with_network(gtd.tdrc, network, "head"), 4, 2))
    params = learner.params(alpha=0.1)
    weights = network.draw(KEY, t.phi, 2)
    state = learner.init(params, weights, key=KEY, example=t)
    state = jax.jit(learner.update)(params, state, t)

    features = network.last_hidden(weights, [2])
    np.testing.assert_allclose(state.w[:, 1], 0.1 * network.td_error(weights, t) * features, 1e-5)
    moved = [
        (network.last_hidden(state.theta, [i]) != network.last_hidden(weights, [i])).any()
        for i in range(3)
    ]
    assert moved == [False, False, True]
    assert (constant(state.theta) == 1).all()
    assert (network.last_hidden(network.draw(jax.random.key(1), t.phi, 2), [2]) != features).all()


def test_an_adapter_refuses_what_it_cannot_draw_weights_from():
    nnx, eqx = pytest.importorskip("flax.nnx"), pytest.importorskip("equinox")
    module = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"flax\.linen"):
        networks.from_linen(module)
    with pytest.raises(ValueError, match="lambda rngs"):
        networks.from_nnx(module)
    with pytest.raises(ValueError, match="lambda key"):
        networks.from_equinox(eqx.nn.Linear(1, 1, key=KEY))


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
