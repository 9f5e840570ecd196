"""No old program or estimate answers for code or data that a notebook has changed."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gtd_jax as gtd
from tests.helpers import (
    near,
    needs_gymnax,
    one_state,
    run,
    sweep,
    user_algorithm,
    walk,
)


class OneStep:
    num_actions = 2

    def __init__(self, prizes):
        self.prizes = prizes

    def reset(self, key):
        return 0.0, 0.0

    def step(self, key, state, action):
        return state, state, jnp.asarray(self.prizes)[action], True, False


def test_an_environment_and_its_estimates_follow_an_edit_in_place():
    prizes = np.ones(2)
    problem = gtd.problems.from_environment(
        OneStep(prizes),
        discount=0.9,
        features=lambda x: jnp.ones(1),
        target=lambda x: [0.5, 0.5],
        samples=100,
    )
    before = sweep(gtd.td, problem, {"alpha": 1.0}, seeds=1, steps=3, metrics=["value", "rmsve"])
    prizes[:] = 7
    after = sweep(gtd.td, problem, {"alpha": 1.0}, seeds=1, steps=3, metrics=["value", "rmsve"])
    assert (before.value_final, after.value_final) == (1, 7)
    assert after.rmsve[0, 0] == gtd.metrics.rmsve(problem, [0.0]) == near(7)
    assert gtd.experience(problem, jax.random.key(0), steps=1)[0].reward == 7
    with pytest.raises(ValueError, match="differ in problems"):
        gtd.stats.compare(before, after)


def test_a_policy_follows_an_edit():
    notebook = {"right": 1.0}
    policy = gtd.policies.Policy(
        "mine", lambda p, q: jnp.array([1 - notebook["right"], notebook["right"]])
    )
    arguments = gtd.agent(gtd.td, policy), {"alpha": 0.1}, walk()
    assert run(*arguments, steps=9).final["episode_return"] == 1
    notebook["right"] = 0.0
    assert run(*arguments, steps=9).final["episode_return"] == 0


def test_an_update_follows_its_arrays_the_precision_and_the_shape_of_its_state():
    gains, notebook = np.array([1.0, 2.0]), {"size": 1}

    def update(params, state, t):
        return state._replace(theta=state.theta + (gains * t.reward).sum() * len(state.w))

    def init(params, theta):
        return gtd.State(theta, jnp.zeros(notebook["size"]))

    def weight():
        return run(algorithm, {}, one_state(), steps=1).state.theta

    algorithm = gtd.Algorithm("adder", gtd.hyperparameters(), init, update)
    assert weight() == 3
    gains[0], notebook["size"] = 3, 2
    assert weight() == 10
    with jax.enable_x64(True):
        assert (weight().item(), weight().dtype) == (10, np.float64)


@pytest.mark.parametrize("on_host", [False, True])
def test_a_logs_features_follow_an_edit_and_the_precision(on_host):
    waves, gain, stage = gtd.features.fourier([0], [3], order=1), np.ones(2), np.tile([0, 1], 5)
    log = gtd.problems.from_log(
        observations=stage + 0.5,
        next_observations=stage + 1.5,
        actions=0 * stage,
        rewards=stage,
        terminated=stage,
        features=lambda x: gain * (np.asarray(waves(x)) if on_host else waves(x)),
        discount=0.5,
    )
    first = gtd.experience(log, jax.random.key(0), steps=2)[0].phi
    gain *= 2
    with jax.enable_x64(True):
        second = gtd.experience(log, jax.random.key(0), steps=2)[0].phi
    assert second.dtype == np.float64
    np.testing.assert_allclose(second, 2 * np.asarray(first), atol=1e-6)


@needs_gymnax
def test_gymnax_own_jit_does_not_hide_an_edit():
    from gymnax.environments import CartPole

    notebook = {"bonus": 0.0}

    class Paid(CartPole):
        def step_env(self, *arguments):
            observation, state, reward, *rest = super().step_env(*arguments)
            return observation, state, reward + notebook["bonus"], *rest

    problem = gtd.problems.from_gymnax(Paid(), discount=0.9, features=lambda x: x)
    for notebook["bonus"] in (0.0, 2.0):
        assert (
            gtd.experience(problem, jax.random.key(0), steps=1)[0].reward == 1 + notebook["bonus"]
        )


def test_a_changed_global_is_not_answered_by_the_old_program():
    notebook = {"gain": 1.0, "scale": 1.0}
    algorithm = user_algorithm(lambda delta: notebook["gain"] * delta)

    def size(problem, theta):
        return notebook["scale"] * theta.sum()

    def final():
        arguments = algorithm, walk(), {"alpha": 0.1}
        return sweep(*arguments, seeds=1, steps=30, metrics=size).size_final.item()

    assert final() != 5
    notebook["gain"] = 0.0
    assert final() == 5
    notebook["scale"] = 2.0
    assert final() == 10


def test_an_act_that_returns_a_bare_number_follows_an_edit():
    notebook = {"action": 1}
    agent = gtd.Agent(
        "constant",
        gtd.hyperparameters(),
        start=lambda params, key, x, actions: (),
        act=lambda params, state, key, x: (notebook["action"], state),
        update=lambda params, state, t: state,
    )
    assert run(agent, {}, walk(), steps=9).final["episode_return"] == 1
    notebook["action"] = 0
    assert run(agent, {}, walk(), steps=9).final["episode_return"] == 0


def test_only_what_is_made_of_the_librarys_code_alone_is_built_in():
    network = gtd.networks.mlp([4])
    ours = gtd.deep.dqn(network), gtd.with_optimizer(gtd.td, optax.adam), gtd.agents.qrc.alias("q")
    assert all(algorithm.built_in for algorithm in ours)
    yours = [
        gtd.deep.qrc(gtd.networks.mlp([4], activation=lambda x: x)),
        gtd.deep.qrc(dataclasses.replace(network, name="copy")),
        gtd.deep.dqn(network, optimizer=lambda size: optax.sgd(size)),
        gtd.agent(gtd.td, dataclasses.replace(gtd.policies.softmax, name="copy")),
        gtd.actor_critic(gtd.td, network, actor_features=lambda x: x),
        gtd.with_trace(gtd.td, dataclasses.replace(gtd.traces.standard, name="copy")),
        gtd.horde(user_algorithm()),
        dataclasses.replace(gtd.td, update=gtd.etd.update),
    ]
    assert not any(algorithm.built_in or algorithm.id for algorithm in yours)
    assert gtd.regularize(gtd.gtd2).id == "regularized_gtd2"
    assert gtd.td.alias("tdc").id == "td"


def test_a_result_says_why_sparse_features_were_made_dense():
    tiles = gtd.Sparse(np.zeros((1, 1), int), np.ones((1, 1)), 4)
    problem = gtd.problems.from_arrays(np.ones((1, 1, 1)), 1.0, 0.5, [0], [0], tiles, 0)
    rule = gtd.from_parts("squaring", theta=lambda params, state, t, e: jnp.square(t.phi))
    options = {"seeds": 1, "steps": 2}
    assert "square" in sweep(rule, problem, {"alpha": 0.1}, **options).dense_because
    assert "dense_because" not in sweep(gtd.td, problem, {"alpha": 0.1}, **options).attrs
