"""What a JAX user would write in place of `gtd.sweep`: one scan, under a vmap per axis."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gtd_jax as gtd
from experiments.workloads import Workload

Run = Callable[[Any, jax.Array, dict[str, jax.Array]], jax.Array]


def predicting(work: Workload) -> Run:
    algorithm = gtd.horde(work.algorithm) if work.problems[0].predictions else work.algorithm

    def run(problem: Any, key: jax.Array, hyper: dict[str, jax.Array]) -> jax.Array:
        params, weights, seed = algorithm.params(**hyper), problem.initial_weights, {}
        if algorithm.network:
            weights = algorithm.network.init(key, weights, 1)
            seed = {"key": key, "example": problem.step(key, problem.reset(key)).transition}

        def step(carry: Any, key: jax.Array) -> tuple[Any, None]:
            problem_state, state, total = carry
            problem_state, transition, _ = problem.step(key, problem_state)
            state = algorithm.update(params, state, transition)
            if work.metric:
                total += getattr(gtd.metrics, work.metric)(problem, state.theta)
            return (problem_state, state, total), None

        start = problem.reset(key), algorithm.init(params, weights, **seed), jnp.zeros(())
        _, state, total = jax.lax.scan(step, start, jax.random.split(key, work.steps))[0]
        return (
            total / work.steps
            if work.metric
            else sum(map(jnp.sum, jax.tree.leaves(state.theta)), total)
        )

    return run


class WithResets:
    """An environment that resets itself and has a time limit, with gymnax's `reset` and `step`."""

    def __init__(self, env: Any) -> None:
        self.env, self.num_actions = env, env.num_actions

    def reset(self, key: jax.Array, limit: int) -> tuple[Any, Any]:
        state, observation = self.env.reset(key)
        return observation, (state, jnp.int32(0))

    def step(
        self, key: jax.Array, env_state: Any, action: jax.Array, limit: int
    ) -> tuple[Any, ...]:
        state, last, reward, ended, _ = self.env.step(key, env_state[0], action)
        cut, going_on = env_state[1] + 1 >= limit, (last, (state, env_state[1] + 1))
        observation, env_state = jax.tree.map(
            lambda fresh, old: jnp.where(ended | cut, fresh, old), self.reset(key, limit), going_on
        )
        return observation, env_state, reward, ended, cut, {"final_observation": last}


def acting(work: Workload) -> Run:
    agent: Any = work.algorithm
    if isinstance(work.environment, str):
        env, settings = importlib.import_module("gymnax").make(work.environment)
    else:
        env, settings = WithResets(work.environment), work.problems[0].time_limit
    features: Any = work.features or jnp.asarray

    def run(problem: Any, key: jax.Array, hyper: dict[str, jax.Array]) -> jax.Array:
        params = agent.params(**hyper)

        def step(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
            (observation, env_state, state), (for_agent, for_env) = carry, jax.random.split(key)
            action, state = agent.act(params, state, for_agent, phi := features(observation))
            observation, env_state, reward, terminated, truncated, info = env.step(
                for_env, env_state, action, settings
            )
            transition = gtd.Transition(
                phi=phi,
                action=action,
                reward=reward,
                discount=0.99 * ~terminated,
                next_phi=features(info["final_observation"]),
                truncated=truncated,
            )
            return (observation, env_state, agent.update(params, state, transition)), reward

        observation, env_state = env.reset(key, settings)
        state = agent.start(params, key, features(observation), env.num_actions)
        keys = jax.random.split(key, work.steps)
        (_, _, state), rewards = jax.lax.scan(step, (observation, env_state, state), keys)
        return sum(map(jnp.sum, jax.tree.leaves(state.theta)), rewards.mean())

    return run


def plain_program(work: Workload) -> tuple[Any, tuple[Any, ...]]:
    """The jitted function of the whole grid, and its arguments."""
    run = acting(work) if work.environment else predicting(work)
    grid = jax.jit(
        jax.vmap(jax.vmap(jax.vmap(run, (None, None, 0)), (None, 0, None)), (0, None, None))
    )
    problems = jax.tree.map(lambda *leaves: jnp.stack(leaves), *work.problems)
    keys = jax.random.split(jax.random.key(0), work.seeds)
    meshes = np.meshgrid(*work.hyper.values(), indexing="ij")
    hyper = {
        name: jnp.asarray(mesh.ravel(), float)
        for name, mesh in zip(work.hyper, meshes, strict=True)
    }
    return grid, (problems, keys, hyper)


def plain(work: Workload) -> Callable[[], np.ndarray]:
    grid, arguments = plain_program(work)
    return lambda: np.asarray(grid(*arguments))
