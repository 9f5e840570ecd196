import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import deep, networks, problems
from gtd_jax.metrics import frozen_return
from tests.helpers import one_state, run, sweep

MAZE = problems.t_maze(2)


@pytest.mark.slow
def test_it_is_the_return_of_the_greedy_policy_at_each_point():
    features = gtd.features.one_hot(48, 4)
    cliff = problems.from_gymnasium("CliffWalking-v1", discount=1, features=features, time_limit=50)
    agent = gtd.agents.q_learning
    metrics = {"greedy": frozen_return(2), "exploring": frozen_return(30, greedy=False)}
    result = sweep(agent, cliff, {"alpha": 1}, seeds=2, steps=9000, metrics=metrics, curve_points=4)
    assert result.backend == "native"
    assert (result.greedy.isel(step=0) < -13).all()
    assert (result.greedy_final == -13).all()
    assert (result.exploring_final < -13).all()
    assert (
        float(run(agent, {"alpha": 1}, cliff, steps=9000, metrics=metrics).final["greedy"]) == -13
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "hyper"),
    [
        (deep.qrc(networks.rtu(4, [8])), {"alpha": 0.01}),
        (deep.stream_ac(networks.mlp([8])), {}),
        (deep.dqn(networks.mlp([8])), {"alpha": 0.01, "buffer_size": 50}),
        (deep.ppo(networks.mlp([8]), envs=4), {"rollout": 16, "minibatches": 2}),
    ],
)
def test_the_trainings_numbers_are_unchanged(agent, hyper):
    options = {"seeds": 2, "steps": 2000, "keep_state": True, "curve_points": 5}
    plain = sweep(agent, MAZE, hyper, metrics="episode_return", **options)
    watched = sweep(agent, MAZE, hyper, metrics=["episode_return", frozen_return(2)], **options)
    assert watched.backend == "native"
    xr.testing.assert_equal(watched[list(plain)], plain)


def test_each_trial_starts_with_fresh_memory_and_is_rerun_and_merged_as_it_was_asked():
    """The agent goes east twice, and then turns as the sign said, if it has counted from 0."""

    def act(params, state, key, observation):
        turn = jnp.where(state["step"] == 0, 2 * observation[0].astype(int), state["turn"])
        return jnp.where(state["step"] < 2, 1, turn), state | {"turn": turn}

    agent = gtd.Agent(
        "counter",
        gtd.hyperparameters(),
        start=lambda params, key, observation, actions: {"step": 0, "turn": 0},
        act=act,
        update=lambda params, state, t: state | {"step": jnp.where(t.ended, 0, state["step"] + 1)},
        memory=("step", "turn"),
    )
    result = sweep(agent, MAZE, {}, seeds=2, steps=20, metrics=frozen_return(3))
    np.testing.assert_array_equal(result.frozen_return, 4)
    again = gtd.rerun(result, agent, MAZE, progress=False)
    assert gtd.merge(result, again).sizes["seed"] == 4
    with pytest.raises(ValueError, match="the metric frozen_return"):
        gtd.merge(result, sweep(agent, MAZE, {}, seeds=[9], steps=20, metrics="frozen_return"))


def test_it_needs_an_agent_and_episodes_that_end():
    with pytest.raises(ValueError, match="td cannot act"):
        run(gtd.td, {"alpha": 0.1}, one_state(), steps=1, metrics=frozen_return())
    with pytest.raises(ValueError, match="Give the problem a time_limit"):
        run(deep.stream_q(networks.linear()), {}, one_state(), steps=1, metrics=frozen_return())
