"""An agent that is written from scratch, in everything that takes a built-in one."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from experiments.workloads import CartPole
from tests.helpers import sweep

KEY = jax.random.key(0)
WALK = gtd.problems.random_walk("tabular")
Params = gtd.hyperparameters("alpha", epsilon=0.2)


def start(params, key, observation, actions):
    return {"q": jnp.ones((observation.size, actions)), "best": -jnp.inf}


def act(params, state, key, observation):
    explore, choice = jax.random.split(key)
    values = observation @ state["q"]
    random = jax.random.randint(choice, (), 0, len(values))
    greedy = values.argmax()
    return jnp.where(jax.random.uniform(explore) < params.epsilon, random, greedy), state


def update(params, state, t):
    q = state["q"]
    error = t.reward + 0.9 * t.discount * (t.next_phi @ q).max() - (t.phi @ q)[t.action]
    q = q.at[:, t.action].add(params.alpha * error * t.phi)
    return {"q": q, "best": jnp.maximum(state["best"], t.reward)}


TABULAR = gtd.Agent("tabular", Params, start=start, act=act, update=update)
PREDICTING = dataclasses.replace(TABULAR, predict=lambda state, x: x @ state["q"])


def run(agent, problem=WALK, alpha=0.5, **options):
    return gtd.run(agent, {"alpha": alpha}, problem, KEY, **{"steps": 100} | options)


def masked_problem():
    moves = np.full((2, 3, 2), 0.5)
    moves[0, 0] = 0
    policy = [[0, 0.5, 0.5], [0, 0.5, 0.5]]
    return gtd.problems.from_arrays(moves, np.ones((2, 3)), 0.9, policy, policy, np.eye(2), 0)


@pytest.mark.slow
def test_it_is_swept_natively_saved_continued_and_rerun(tmp_path):
    options = {"seeds": 3, "steps": 400, "keep_state": True}
    result = sweep(TABULAR, WALK, {"alpha": [0, 0.5]}, checkpoint=tmp_path / "work", **options)
    assert result.backend == sweep(gtd.td, WALK, {"alpha": 0.1}, seeds=1, steps=2).backend
    assert not result.diverged.any()
    assert gtd.stats.best(result).alpha == 0.5
    single = run(TABULAR, steps=400)
    gtd.save(result, tmp_path / "result.nc")
    loaded = gtd.load(tmp_path / "result.nc")
    state = gtd.state_of(loaded.sel(alpha=0.5, seed=0), TABULAR)
    np.testing.assert_allclose(state["q"], single.state["q"], rtol=1e-5)
    assert act(Params(0, 0), state, KEY, jnp.eye(5)[0])[0] == 1  # away from the penalty
    for earlier in loaded.sel(alpha=0.5), state:
        frozen = sweep(TABULAR, WALK, {"alpha": 0}, state=earlier, **options)
        np.testing.assert_array_equal(frozen["state['q']"][0], state["q"])
    again = gtd.rerun(gtd.stats.best(result), TABULAR, WALK, progress=False)
    assert again.seed.values.tolist() == [3, 4, 5]
    edited = dataclasses.replace(TABULAR, act=lambda params, *rest: act(Params(0, 1), *rest))
    with pytest.raises(ValueError, match="policy"):
        gtd.rerun(gtd.stats.best(result), edited, WALK, progress=False)
    with pytest.raises(ValueError, match="policy"):
        sweep(edited, WALK, {"alpha": [0, 0.5]}, checkpoint=tmp_path / "work", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "state", [(), jnp.zeros(2), jax.random.key(3)], ids=["empty", "array", "key"]
)
def test_any_pytree_is_a_state(state):
    agent = gtd.Agent(
        "right",
        gtd.hyperparameters(),
        start=lambda params, key, observation, count: state,
        act=lambda params, state, key, observation: (1, state),
        update=lambda params, state, t: state,
    )
    pole = gtd.problems.from_environment(CartPole(), discount=1, time_limit=5)
    result = sweep(agent, pole, {}, seeds=2, episodes=3, keep_state=True)
    assert (result.episode_length == 5).all()
    assert jax.tree.all(
        jax.tree.map(lambda a, b: (a == b).all(), gtd.state_of(result.sel(seed=0), agent), state)
    )


def test_weights_that_overflow_are_the_agents_divergence():
    pole = gtd.problems.from_environment(CartPole(), discount=0.99, time_limit=50)
    for agent in TABULAR, PREDICTING:
        result = sweep(agent, pole, {"alpha": [0.01, 1e12]}, seeds=1, steps=200)
        assert result.diverged.values.ravel().tolist() == [False, True]
        assert result.episode_return_mean[1] == -np.inf


@pytest.mark.slow
def test_with_predict_large_values_diverge_and_errors_are_measured():
    def growing(params, state, t):
        return state | {"q": state["q"] * 2 + 1}

    assert not run(dataclasses.replace(TABULAR, update=growing), steps=40).diverged
    assert run(dataclasses.replace(PREDICTING, update=growing), steps=40).diverged
    final = run(PREDICTING, metrics=["value", "rmsve"])
    assert final.final["value"] == pytest.approx(final.state["q"][2] @ WALK.target.probability[2])
    as_network = gtd.Network(lambda *_: None, lambda q, x: x @ q)
    assert final.final["rmsve"] == pytest.approx(
        gtd.metrics.rmsve(WALK, final.state["q"], as_network)
    )


def test_it_gets_the_mask_and_the_initial_weights_if_it_takes_them():
    class State(NamedTuple):
        theta: jax.Array
        allowed: jax.Array

    agent = gtd.Agent(
        "first",
        Params,
        start=lambda params, key, x, *, actions, weights: State(
            weights + actions, jnp.zeros(actions)
        ),
        act=lambda params, state, key, x, available: (available.argmax(), state),
        update=lambda params, state, t: state._replace(allowed=state.allowed + t.available),
    )
    state = run(agent, masked_problem()).state
    assert state.theta.tolist() == [3, 3]
    assert 0 < state.allowed[0] < state.allowed[1] == 100


def test_a_wrapped_agent_forgets_its_episode_when_it_goes_on():
    inner, problem = gtd.agents.expected_sarsa, gtd.problems.random_walk_with_actions("tabular")
    wrapped = gtd.Agent(
        "wrapped",
        inner.params,
        start=lambda *arguments: [inner.start(*arguments)],
        act=lambda params, state, *rest: (
            pair := inner.act(params, state[0], *rest),
            (pair[0], [pair[1]]),
        )[1],
        update=lambda params, state, t: [inner.update(params, state[0], t)],
    )
    params = inner.params(alpha=0.1, lam=1)
    (first,) = gtd.run(wrapped, params, problem, KEY, steps=201).state
    spoilt = first._replace(trace=jax.tree.map(jnp.ones_like, first.trace))
    (clean,), (other,) = (
        gtd.run(wrapped, params, problem, KEY, steps=20, state=[state]).state
        for state in (first, spoilt)
    )
    np.testing.assert_array_equal(clean.theta, other.theta)
    assert clean.steps == 221


def changed(**functions):
    return dataclasses.replace(TABULAR, **functions)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: changed(act=None), "act must be a function"),
        (lambda: TABULAR.init(Params(1), jnp.zeros(2)), "call start"),
        (lambda: run(TABULAR, masked_problem()), "must take the keyword `available`"),
        (lambda: run(changed(act=lambda p, s, k, x: 0)), "must return a pair"),
        (lambda: run(changed(act=lambda p, s, k, x: (0.5, s))), "one integer"),
        (lambda: run(changed(act=lambda p, s, k, x: (s, 0))), "one integer"),
        (
            lambda: run(changed(act=lambda p, s, k, x: (2, s))),
            "an action that the problem does not",
        ),
        (
            lambda: run(changed(act=lambda p, s, k, x, **_: (0, s)), masked_problem()),
            "not.*available",
        ),
        (lambda: run(changed(update=lambda p, s, t: s["q"])), "must return a state like"),
        (lambda: run(TABULAR, metrics="rmsve"), "needs state.theta"),
        (lambda: run(TABULAR, metrics=lambda problem, theta: 0), "of_state=True"),
        (lambda: run(PREDICTING, metrics="rmspbe"), "needs the gradients"),
        (lambda: run(changed(predict=lambda s, x: x.sum()), metrics="value"), "values='state'"),
        (lambda: sweep(TABULAR, WALK, {"alpha": 1}, seeds=1, steps=2, weights=True), "state.theta"),
    ],
)
def test_misuse_is_refused_by_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
