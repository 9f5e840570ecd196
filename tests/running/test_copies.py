"""Runs of an agent that acts in several copies of a problem."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import run, sweep

PARAMS = gtd.hyperparameters(size=1.0)
STOPS = np.array([5, 2, 3])


class Line:
    """Action 1 goes on and pays 2, and action 0 stops. It shows the steps so far, and noise."""

    num_actions = 2

    def reset(self, key):
        return 0, jnp.array([0, jax.random.uniform(key)])

    def step(self, key, steps, action):
        observation = jnp.array([steps + 1, jax.random.uniform(key)])
        return steps + 1, observation, 2.0 * action, action == 0, False


LINE = gtd.problems.from_environment(Line(), discount=0.9, time_limit=9)


class Seen(NamedTuple):
    theta: jax.Array  # how many transitions
    first: jax.Array
    latest: jax.Array
    clock: jax.Array  # the steps of the running episodes


def stopping(stops):
    """In copy i, every episode has stops[i] steps."""

    def start(params, key, observations, actions):
        return Seen(jnp.zeros(()), observations, observations, jnp.zeros(3))

    def act(params, state, key, observations):
        return (state.clock + 1 < stops).astype(int), state

    def update(params, state, t):
        clock = jnp.where(t.ended, 0, state.clock + 1)
        return Seen(state.theta + params.size * t.reward.size, state.first, t.next_phi, clock)

    def predict(state, observation):
        return state.theta + observation[0]

    functions = {"start": start, "act": act, "update": update, "predict": predict}
    return gtd.Agent("stopping", PARAMS, **functions, values="state", memory=("clock",), envs=3)


AGENT = stopping(STOPS)
RETURNS = 2 * (STOPS - 1)


def test_each_copy_has_its_own_random_numbers_and_is_scored_as_a_run_of_one_is():
    done = run(AGENT, {}, LINE, steps=3 * 12)
    assert done.state.theta == 36
    assert len({*done.state.first[:, 1].tolist(), *done.state.latest[:, 1].tolist()}) == 6
    for name, scores in {"episode_return": RETURNS, "episode_length": STOPS}.items():
        np.testing.assert_array_equal(done.metrics[name], np.tile(scores, 12))
        np.testing.assert_allclose(done.mean[name], scores.mean(), rtol=1e-6)


def test_a_copy_that_never_finishes_reports_its_return_so_far():
    done = run(AGENT, {}, LINE, steps=3 * 4)
    np.testing.assert_array_equal(done.metrics["episode_return"][::3], [2, 4, 6, 8])
    np.testing.assert_allclose(done.mean["episode_return"], (5 + 2 + 4) / 3, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("errors_at", ["updates", "curve_points"])
def test_a_sweep_measures_once_a_time_has_been_passed(errors_at):
    metrics = {
        "return": "episode_return",
        "seen": lambda problem, theta: theta,
        "done": gtd.Metric(lambda problem, state, step: step, of_state=True),
        "reward": gtd.Metric(lambda params, state, t: t.reward, of_transition=True),
    }
    options = {"metrics": metrics, "curve_points": 5, "errors_at": errors_at}
    result = sweep(AGENT, LINE, {}, seeds=1, steps=90, **options).squeeze()
    assert result.backend == "native"
    assert result.step.values.tolist() == [22, 45, 68, 90]
    assert result.seen.values.tolist() == result.done.values.tolist() == [24, 45, 69, 90]
    # From step 46 to 68, the copies end 1, 4 and 2 episodes.
    np.testing.assert_allclose(result["return"][2], RETURNS @ [1, 4, 2] / 7, rtol=1e-6)
    np.testing.assert_allclose(result.return_mean, RETURNS.mean(), rtol=1e-6)
    np.testing.assert_allclose(result.reward_mean, (RETURNS / STOPS).mean(), rtol=1e-6)


def test_episodes_count_in_the_order_in_which_they_end():
    """At step 6 two of them end, and the run is over after the first."""
    options = {"episodes": 5, "curve_points": "all"}
    result = sweep(AGENT, LINE, {}, seeds=2, keep_state=True, **options)
    done = run(AGENT, {}, LINE, **options)
    for lengths in *result.episode_length.values, done.metrics["episode_length"]:
        assert lengths.tolist() == [2, 3, 2, 5, 2]
    np.testing.assert_allclose(result.episode_length_mean, 14 / 5)
    assert result.steps_done.values.tolist() == result["state.theta"].values.tolist() == [18, 18]


@pytest.mark.slow
def test_runs_in_lockstep_end_at_their_own_times():
    def act(params, state, key, observations):
        return jax.random.bernoulli(key, 0.7, (3,)), state

    agent = dataclasses.replace(AGENT, act=act)
    together = gtd.run_grid(agent, LINE, {}, seeds=3, episodes=7, curve_points=0)
    alone = sweep(agent, LINE, {}, seeds=3, episodes=7, weights=True)
    assert len(set(together.state.theta.tolist())) > 1
    np.testing.assert_array_equal(together.state.theta, alone.theta.squeeze())
    np.testing.assert_allclose(together.mean["episode_return"], alone.episode_return_mean)


@pytest.mark.slow
def test_a_run_goes_on_in_new_episodes_and_is_evaluated_in_one_copy():
    trained = sweep(AGENT, LINE, {}, seeds=1, steps=21, keep_state=True)
    assert gtd.state_of(trained, AGENT).clock.tolist() == [2, 1, 1]
    later = sweep(AGENT, LINE, {}, seeds=1, steps=3, state=trained, keep_state=True)
    assert later["state.clock"].values.tolist() == [[1, 1, 1]]
    assert later.steps_done == later["state.theta"] == 24
    scores = gtd.evaluate(AGENT, trained, LINE, steps=10, curve_points="all", progress=False)
    assert scores.episode_length.values.tolist() == [[5] * 10]


def test_any_copy_can_diverge_or_take_an_action_that_does_not_exist():
    def predict(state, observation):  # only one copy gets so far
        return jnp.where(observation[0] == 4, 1e9, 0.0)

    for order in STOPS, STOPS[::-1]:
        agent = dataclasses.replace(stopping(order), predict=predict)
        returns = run(agent, {}, LINE, steps=18).metrics["episode_return"]
        assert np.isinf(returns).tolist() == [False] * 12 + [True] * 6
    wild = dataclasses.replace(AGENT, act=lambda params, state, key, x: (jnp.arange(3), state))
    with pytest.raises(ValueError, match="an action that the problem does not have"):
        run(wild, {}, LINE, steps=3)


def test_an_update_must_read_which_copies_are_active():
    x = jnp.zeros((3, 2))
    state = AGENT.start(PARAMS(), None, x, 2)
    t = gtd.Transition(phi=x, reward=jnp.ones(3), discount=jnp.ones(3), next_phi=x)
    assert AGENT.update(PARAMS(), state, t.replace(active=False)).theta == 0
    t = t.replace(active=jnp.array([True, False, True]))
    with pytest.raises(ValueError, match="does not read it"):
        AGENT.update(PARAMS(), state, t)
    counting = dataclasses.replace(AGENT, update=lambda params, count, t: count + t.active.sum())
    assert counting.update(PARAMS(), 0, t) == 2


def one_action(params, state, key, observations):
    return 0, state


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run(AGENT, {}, LINE, steps=10), "so 3 must divide it. Pass steps=12"),
        (lambda: dataclasses.replace(AGENT, envs=0), "envs must be at least 1"),
        (lambda: dataclasses.replace(AGENT, off_policy=True), "cannot have envs"),
        (
            lambda: run(dataclasses.replace(AGENT, act=one_action), {}, LINE, steps=3),
            "in each of its 3 environments",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
