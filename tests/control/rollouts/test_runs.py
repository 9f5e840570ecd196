"""The agents that learn from rollouts, with everything that a run or a result can do."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from jax.flatten_util import ravel_pytree

import gtd_jax as gtd
from gtd_jax import deep, networks, problems
from gtd_jax.engine import chunks, driver
from tests.helpers import mdp_arrays, run, sweep

NETWORK = networks.mlp([4], activation=jnp.tanh, layer_norm=False)
SMALL = {"rollout": 4, "minibatches": 2, "epochs": 2}
AVAILABLE = ~np.eye(4, 3, dtype=bool)
EVENLY = AVAILABLE / AVAILABLE.sum(1, keepdims=True)
REWARDS = np.where(AVAILABLE, np.cos(np.arange(12.0)).reshape(4, 3), -np.inf)
MASKED = problems.from_arrays(
    **mdp_arrays(actions=3, rewards=REWARDS, behaviour=EVENLY, target=EVENLY, start=0),
    terminal=np.arange(4) == 3,
    time_limit=5,
)


class Slide:
    """A point that is pushed along a line, and pays for its distance from 0."""

    action_space = gtd.Box([-1], [1])

    def reset(self, key):
        place = jax.random.uniform(key, (1,), minval=-1)
        return place, place

    def step(self, key, place, action):
        place = place + action / 2
        return place, place, -abs(place[0]), abs(place[0]) > 1.2, False


SLIDE = problems.from_environment(Slide(), discount=0.9, time_limit=5)
AGENTS = {
    "ppo": (deep.ppo(NETWORK, envs=2), MASKED, SMALL),
    "gradient_ppo": (deep.gradient_ppo(NETWORK, envs=2), SLIDE, SMALL | {"sequence": 2}),
    "pqn": (deep.pqn(NETWORK, envs=2, schedule=optax.linear_schedule(1, 0, 40)), MASKED, SMALL),
}
KEPT = {"steps": 42, "keep_state": True, "weights": True}


def flat(state):
    return ravel_pytree((state.theta, state.actor, state.w))[0]


@pytest.mark.slow
def test_a_sweep_is_native_and_equals_a_run(x64):
    agent, problem, hyper = AGENTS["ppo"]
    result = sweep(agent, problem, hyper | {"alpha": [0, 0.01]}, seeds=1, **KEPT)
    assert result.backend == "native"
    done = run(agent, hyper | {"alpha": 0.01}, problem, steps=42)
    np.testing.assert_allclose(
        flat(gtd.state_of(result.isel(alpha=1), agent)), flat(done.state), 0, 1e-9
    )
    np.testing.assert_allclose(result.episode_return[1, 0], done.metrics["episode_return"])
    assert (result.theta[0] != result.theta[1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gradient_ppo", "pqn"])
def test_an_agent_is_kept_saved_merged_rerun_resumed_and_evaluated(name, tmp_path):
    agent, problem, hyper = AGENTS[name]
    grid = hyper | {"alpha": [0.01, 0.03]}
    whole = sweep(agent, problem, grid, seeds=3, **KEPT)
    assert whole.backend == "native"
    parts = [sweep(agent, problem, grid, seeds=seeds, **KEPT) for seeds in ([0], [1, 2])]
    xr.testing.assert_equal(gtd.merge(parts), whole)
    gtd.save(whole, tmp_path / "result.nc")
    xr.testing.assert_identical(loaded := gtd.load(tmp_path / "result.nc"), whole)
    fresh = gtd.rerun(
        loaded.sel(seed=[0], alpha=0.03), agent, problem, seeds=[1, 2], progress=False
    )
    np.testing.assert_array_equal(fresh.episode_return, whole.episode_return[1, 1:])

    cell = loaded.sel(seed=1, alpha=0.03)
    state, params = gtd.state_of(cell, agent), gtd.params_of(cell, agent)
    assert (state.steps, state.rollout.filled) == (42, 1)
    np.testing.assert_allclose(
        flat(state), flat(run(agent, params, problem, 1, steps=42).state), 0, 1e-4
    )
    # The unfinished rollout is dropped, so three more steps of each copy fill none.
    later = run(agent, params, problem, steps=6, state=state).state
    assert (later.steps, later.rollout.filled) == (48, 3)
    np.testing.assert_array_equal(flat(later), flat(state))

    def value(problem, state, step):
        return agent.predict(state, np.ones(state.setup.spaces.shape)).max()

    metrics = ["episode_return", gtd.Metric(value, of_state=True)]
    scores = gtd.evaluate(agent, cell, problem, steps=9, metrics=metrics, progress=False)
    assert scores.backend == "native"
    np.testing.assert_allclose(scores.value, value(problem, state, 0), rtol=1e-5)
    with pytest.raises(ValueError, match="the given state has"):
        gtd.state_of(cell, getattr(deep, name)(NETWORK, envs=4))


@pytest.mark.slow
def test_a_checkpoint_goes_on_within_a_rollout_and_another_process_agrees(tmp_path, monkeypatch):
    agent, problem, hyper = AGENTS["ppo"]
    whole = sweep(agent, problem, hyper, seeds=1, **KEPT)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        xr.testing.assert_equal(sweep(agent, problem, hyper, seeds=1, executor=pool, **KEPT), whole)

    take_turn = chunks.Task.run
    begun = []

    def interrupted(task, progress, seconds, processor):
        begun.append(progress.steps)
        if begun == [0, 7]:
            raise InterruptedError
        return take_turn(task, progress._replace(steps_per_call=7), 0, processor)

    monkeypatch.setattr(driver, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(chunks.Task, "run", interrupted)
    with pytest.raises(InterruptedError):
        sweep(agent, problem, hyper, seeds=1, checkpoint=tmp_path, **KEPT)
    so_far = gtd.load_checkpoint(tmp_path).episode_return
    assert so_far.dropna("step").step[-1] == 14
    resumed = sweep(agent, problem, hyper, seeds=1, checkpoint=tmp_path, **KEPT)
    assert begun == [0, 7, 7, 14]
    xr.testing.assert_equal(resumed, whole)


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "problem", "hyper"), AGENTS.values(), ids=AGENTS)
def test_a_gpu_computes_what_a_run_does(agent, problem, hyper, gpu):
    result = sweep(agent, problem, hyper, seeds=1, backend="gpu", **KEPT)
    assert result.backend == "native, on a GPU"
    done = run(agent, hyper, problem, steps=42)
    np.testing.assert_allclose(flat(gtd.state_of(result, agent)), flat(done.state), atol=1e-5)
    np.testing.assert_allclose(result.episode_return[0], done.metrics["episode_return"], atol=1e-4)


@pytest.mark.slow
def test_ppo_raises_the_exact_objective_by_episodes_and_a_huge_step_diverges():
    agent = deep.ppo(networks.linear(), envs=4)
    grid = {"alpha": [0.03, 1e30], "actor_alpha": 0.03, "rollout": 16, "minibatches": 2}
    result = sweep(agent, MASKED, grid, seeds=2, episodes=1000, metrics=["objective", "rmsve"])
    assert result.backend == "native"
    assert result.diverged.values.tolist() == [[False, False], [True, True]]
    assert (result.objective_final[0] > result.objective[0, :, 0] + 0.2).all()


def test_logs_and_streams_are_refused():
    rows = np.cos(np.arange(30.0)).reshape(10, 3)
    log = problems.from_log(
        observations=rows[:-1],
        next_observations=rows[1:],
        actions=np.arange(9) % 2,
        rewards=np.ones(9),
        terminated=np.arange(9) % 3 == 2,
        behaviour_prob=0.5,
        discount=0.9,
        held_out=0,
    )
    for problem in log, problems.from_stream(rows, rows[:, 0], 0.1):
        for name, (agent, _, hyper) in AGENTS.items():
            with pytest.raises(ValueError, match=f"{name} does not apply to .* an environment"):
                run(agent, hyper, problem, steps=2)
