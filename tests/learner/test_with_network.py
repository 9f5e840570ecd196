import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gtd_jax as gtd
from gtd_jax import networks, problems
from tests.helpers import ALGORITHMS, mdp_arrays, run, some_params, user_algorithm

KEY = jax.random.key(0)
REFUSED = {name: "opaque" for name, rule in ALGORITHMS.items() if not rule.parts} | {
    "true_online_tdc": "more with features",
    "faded_gq_plus": "more with features",
    "damped_td": "gtd.deep.damped_td",
}
ALIASES = {"expected_sarsa", "gq", "gq2", "gq_neu"}
NET = networks.mlp([5, 4], activation=jnp.tanh)


@functools.cache
def mdp(values):
    arrays = mdp_arrays(action_values=values == "action", initial_weights=[0.3, -1, 0.5])
    return problems.from_arrays(**arrays, time_limit=9)


def mine(params, state, t, e):
    """With NumPy's spelling, a bend in δ, a product of θ with the trace, and a decay."""
    delta = jnp.tanh(t.reward + jnp.dot(state.theta, t.discount * t.next_phi - t.phi))
    return (delta - 0.1 * e.vector @ state.theta) * e.vector - params.decay * state.theta


RULES = {name: rule for name, rule in ALGORITHMS.items() if name not in {*REFUSED, *ALIASES}} | {
    "mine": gtd.from_parts("mine", theta=mine, trace=gtd.traces.standard, hyper={"decay": 0.1}),
    "tdgq+": gtd.recompute_td_error(gtd.tdgq),
    "regularised factors": gtd.regularize(gtd.factored_gq),
    "adam": gtd.with_optimizer(gtd.tdc, optax.adam),
}


def check_gives_back(rule, secondary, values):
    lifted = gtd.with_network(rule, networks.linear(), secondary)
    actual, expected = (
        run(learner, some_params(learner), mdp(values), steps=40, metrics=[])
        for learner in (lifted, rule)
    )
    np.testing.assert_allclose(actual.state.theta[:, 0], expected.state.theta, atol=1e-11)


@pytest.mark.release
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_a_linear_network_gives_each_rule_back(rule, x64):
    for values in ("state", "action") if rule.values == "both" else (rule.values,):
        check_gives_back(rule, "tangent", values)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "secondary", "values"),
    [("mine", "network", "state"), ("gq_plus", "head", "action"), ("tdgq", "network", "action")],
)
def test_so_does_it_with_any_secondary(name, secondary, values, x64):
    check_gives_back(RULES[name], secondary, values)


def step_of_actions():
    random = np.random.default_rng(0)
    (x, ahead), (pi, mu) = random.normal(size=(2, 3)), random.dirichlet([1, 1], 2)
    fields = {"action": 1, "next_policy": pi, "next_behaviour": mu}
    return gtd.Transition(phi=x, next_phi=ahead, reward=0.7, discount=0.9, **fields)


def moved(weights, size, function):
    return jax.tree.map(
        lambda leaf, slope: leaf + size * slope, weights, jax.grad(function)(weights)
    )


@pytest.mark.parametrize("name", ["gq_plus", "hybrid_gq"])
@pytest.mark.slow
def test_the_unpublished_rules_by_hand(name, x64):
    learner, t = gtd.with_network(getattr(gtd, name), NET), step_of_actions()
    params = learner.params(alpha=0.1, eta=0.5)
    old = learner.init(params, NET.init(KEY, t.phi, 2), key=KEY, example=t)
    hybrid = name == "hybrid_gq"

    def q(weights):
        return NET.apply(weights, t.phi)[1]

    def ahead(weights, policy):
        return 0.9 * policy @ NET.apply(weights, t.next_phi)

    def delta(theta):
        return 0.7 + ahead(theta, t.next_policy) - q(theta)

    h, gap = q(old.w), t.next_policy - hybrid * t.next_behaviour
    theta = moved(
        old.theta, 0.1, lambda weights: delta(old.theta) * q(weights) - h * ahead(weights, gap)
    )
    error = delta(old.theta if hybrid else theta) - h
    w = moved(
        old.w,
        0.05,
        lambda weights: error * q(weights) + hybrid * h * ahead(weights, t.next_behaviour),
    )
    new = jax.jit(learner.update)(params, old, t)
    chex.assert_trees_all_close((new.theta, new.w), (theta, w), atol=1e-13)


@pytest.mark.parametrize(
    "learner",
    [
        gtd.with_network(gtd.tdrc, NET),
        gtd.with_network(gtd.tdrc, NET, "head"),
        gtd.with_network(gtd.tdgq, NET),
        gtd.deep.tdrc(NET),
        gtd.with_scaling(gtd.deep.td(NET)),
        gtd.with_replay(gtd.deep.td(NET), 4, 2),
    ],
    ids=lambda learner: learner.name,
)
def test_what_needs_an_example_is_refused_without_one_and_complete_with_it(learner):
    t = step_of_actions()
    params = learner.params(alpha=0.1)
    weights = NET.init(KEY, t.phi, 2)
    with pytest.raises(ValueError, match=r"init\(params, weights, key=key, example=t\)"):
        learner.init(params, weights, key=KEY)
    state = learner.init(params, weights, key=KEY, example=t)
    chex.assert_trees_all_equal_shapes(state, jax.eval_shape(learner.update, params, state, t))


@pytest.mark.parametrize(
    ("network", "shape", "last"),
    [
        (NET, (3,), lambda layers: layers[-1]),
        (gtd.networks.minatar(), (4, 4, 2), lambda layers: layers[-1]),
        (gtd.networks.linear(), (2, 2), lambda matrix: (matrix, 0)),
        (gtd.networks.aliased(), (3,), lambda matrix: (matrix, 0)),
    ],
    ids=["mlp", "minatar", "linear", "aliased"],
)
def test_a_head_that_equals_the_last_layer_gives_the_values(network, shape, last):
    x = np.random.default_rng(0).normal(size=shape)
    weights = jax.tree.map(lambda leaf: leaf + 0.1, network.draw(KEY, x, 2))
    matrix, bias = last(weights)
    np.testing.assert_allclose(
        network.head(weights, matrix, x) + bias, network.values(weights, x), rtol=1e-6
    )


def test_a_head_needs_declared_features():
    t = step_of_actions()
    learner = gtd.with_network(gtd.tdrc, gtd.Network(NET.init, NET.apply), "head")
    with pytest.raises(ValueError, match="hidden=lambda weights, x"):
        learner.init(learner.params(alpha=0.1), NET.init(KEY, t.phi, 2), example=t)


def normalised(params, state, t, e):
    return gtd.td_error(state.theta, t) * t.phi / (1 + params.shrink * t.phi @ t.phi)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "secondary", "cause"),
    [
        *((ALGORITHMS[name], "tangent", cause) for name, cause in REFUSED.items()),
        (user_algorithm(), "network", "opaque"),
        (gtd.agents.qrc, "network", "agent last"),
        (gtd.gtd, "network", "secondary='tangent'"),
        (gtd.deep.td(NET), "network", "has a network already"),
        (gtd.from_parts("nlms", theta=normalised, hyper={"shrink": 0.0}), "network", "more with"),
        (gtd.from_parts("fixed", theta=lambda p, s, t, e: np.ones(2) * t.phi), "head", "length"),
    ],
    ids=lambda argument: getattr(argument, "name", ""),
)
def test_a_rule_that_means_nothing_with_a_network_is_refused_by_name(rule, secondary, cause):
    with pytest.raises(ValueError, match=f"{rule.name}.*{cause}"):
        gtd.with_network(rule, NET, secondary)


def clipped(params, state, t, e):
    return (gtd.td_error(state.theta, t) * e.vector).clip(-1e4, 1e4)


def shortened(params, state, t, e):
    return gtd.td_error(state.theta, t) * e.vector / jnp.maximum(1, t.phi @ t.phi / 1e4)


@pytest.mark.parametrize("direction", [clipped, shortened])
def test_a_rule_that_differs_only_for_large_numbers_is_refused(direction):
    with pytest.raises(ValueError, match="more with features"):
        gtd.with_network(gtd.from_parts("large", theta=direction), NET)


def test_a_flag_that_makes_it_another_rule_is_refused_once_it_is_set():
    def direction(params, state, t, e):
        return gtd.td_error(state.theta, t) * e.vector / (t.phi @ t.phi if params.unit else 1)

    learner = gtd.with_network(gtd.from_parts("flag", theta=direction, hyper={"unit": False}), NET)
    weights = NET.init(KEY, np.ones(3), 1)
    learner.init(learner.params(alpha=0.1), weights)
    with pytest.raises(ValueError, match="more with features"):
        learner.init(learner.params(alpha=0.1, unit=True), weights)


def test_an_agent_is_told_to_give_its_learner_the_network():
    with pytest.raises(ValueError, match="horde or agent last"):
        gtd.with_network(gtd.agent(gtd.with_replay(gtd.td)), NET)
