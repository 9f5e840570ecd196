"""A frozen agent is the same agent, less what it would learn."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import sweep, walk


class Cue:
    """It pays for repeating, on the third step, what the first one showed."""

    num_actions = 2

    def reset(self, key):
        cue = jax.random.randint(key, (), 0, 2)
        return (cue, jnp.int32(0)), jnp.array([2.0 * cue - 1])

    def step(self, key, state, action):
        cue, time = state
        return (
            (cue, time + 1),
            jnp.zeros(1),
            1.0 * ((time == 2) & (action == cue)),
            time == 2,
            False,
        )


CUE = gtd.problems.from_environment(Cue(), discount=0.9, time_limit=9)


class State(NamedTuple):
    hidden: jax.Array
    calls: jax.Array
    updates: jax.Array


def predict(state, x):
    return (state.hidden + x[0]) * jnp.array([-1.0, 1.0])


def remember(params, state, key, x):
    action = (params.sign * predict(state, x)).argmax()
    return action, state._replace(hidden=state.hidden + x[0], calls=state.calls + 1)


def update(params, state, t):
    return State(jnp.where(t.discount == 0, 0, state.hidden), state.calls, state.updates + 1)


def agent(act=remember, **options):
    def start(params, key, x, actions):
        return State(*jnp.zeros(3))

    params = gtd.hyperparameters(sign=1.0)
    return gtd.Agent("mine", params, start=start, act=act, update=update, **options)


def field(name):
    return gtd.Metric(lambda problem, state, step: getattr(state, name), of_state=True)


def evaluated(agent, grid=None, **options):
    trained = sweep(agent, CUE, grid or {}, seeds=2, episodes=4, keep_state=True)
    metrics = {"return": "episode_return", "calls": field("calls"), "updates": field("updates")}
    return gtd.evaluate(
        agent, trained, CUE, episodes=20, metrics=metrics, progress=False, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "xla", "gpu"])
def test_memory_moves_by_its_own_hyperparameters_and_nothing_else_does(backend, gpu):
    result = evaluated(agent(memory=("hidden",)), {"sign": [1, -1]}, backend=backend)
    assert result.return_mean.values.tolist() == [[1, 1], [0, 0]]
    assert (result.calls_final == 12).all()
    assert (result.updates_final == 12).all()


@pytest.mark.slow
def test_an_act_is_told_to_be_greedy_or_else_overruled_by_predict():
    def told(params, state, key, x, greedy=False):
        action, state = remember(params, state, key, x)
        return jnp.where(greedy, action, 1 - action), state

    for wrong, grid in (
        (agent(told, memory=("hidden",)), {}),
        (
            agent(predict=predict, memory=("hidden",)),
            {"sign": -1},
        ),
    ):
        assert (evaluated(wrong, grid).return_mean == 1).all()
        assert (evaluated(wrong, grid, greedy=False).return_mean == 0).all()


def test_undeclared_memory_is_refused_and_can_be_declared_to_be_none():
    with pytest.raises(ValueError, match=r"memory=\('hidden',\)"):
        evaluated(agent())
    assert evaluated(agent(memory=())).return_mean.mean() < 0.8


def test_an_undeclared_counter_of_act_goes_on():
    def alternate(params, state, key, x):
        return state.calls % 2 > 0, state._replace(calls=state.calls + 1)

    result = evaluated(agent(alternate))
    assert (result.calls_final == 12 + 60).all()
    assert (result.updates_final == 12).all()


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"episodes": 3}, {"steps": 20}], ids=["episodes", "steps"])
def test_a_scaled_network_keeps_the_values_of_its_last_step(length):
    learner = gtd.deep.q_lambda(gtd.networks.mlp([4]))
    options = {"seeds": 3, "metrics": ["value", "rmsve"], "keep_state": True}
    problem = gtd.problems.from_arrays(
        np.full((2, 2, 2), 0.5), 1.0, 0.5, [0, 1], [0, 1], np.eye(2), 0, time_limit=3
    )
    trained = sweep(learner, problem, {"alpha": 0.1}, **options, **length)
    frozen = gtd.evaluate(learner, trained, problem, steps=7, metrics=["value", "rmsve"])
    for name in "value", "rmsve":
        expected = trained[f"{name}_final"].broadcast_like(frozen[name])
        np.testing.assert_allclose(frozen[name], expected, rtol=1e-5)


def test_an_off_policy_agent_of_ones_own_acts_when_it_is_frozen():
    watcher = gtd.Agent(
        "watcher",
        gtd.hyperparameters(),
        start=lambda params, key, x, actions: jnp.zeros(()),
        act=lambda params, state, key, x: (1, state),
        update=lambda params, state, t: state + 1 / t.behaviour_prob,
        off_policy=True,
    )
    trained = sweep(watcher, walk(), {}, seeds=1, steps=5, keep_state=True)
    assert gtd.evaluate(watcher, trained, walk(), steps=9).episode_length_final == 3
