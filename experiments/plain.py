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
            weights, seed = algorithm.network.init(key, weights, 1), {"key": key}

        def step(carry: Any, key: jax.Array) -> tuple[Any, None]:
            position, state, total = carry
            position, transition, _ = problem.step(key, position)
            state = algorithm.update(params, state, transition)
            if work.metric:
                total += getattr(gtd.metrics, work.metric)(problem, state.theta)
            return (position, state, total), None

        start = problem.reset(key), algorithm.init(params, weights, **seed), jnp.zeros(())
        _, state, total = jax.lax.scan(step, start, jax.random.split(key, work.steps))[0]
        return (
            total / work.steps
            if work.metric
            else sum(map(jnp.sum, jax.tree.leaves(state.theta)), total)
        )

    return run


def scheduled(agent: gtd.Agent, params: Any, steps_done: jax.Array) -> Any:
    """The hyper-parameters after so many steps, such as a falling ε."""
    changes: dict[str, jax.Array] = {}
    for policy in (agent.behaviour, agent.target):
        changes |= policy.schedule(params, steps_done) if policy.schedule else {}
    return params._replace(**changes)


class WithResets:
    """An environment that resets itself and has a time limit, with gymnax's `reset` and `step`."""

    def __init__(self, env: Any) -> None:
        self.env, self.num_actions = env, env.num_actions

    def reset(self, key: jax.Array, limit: int) -> tuple[Any, Any]:
        state, seen = self.env.reset(key)
        return seen, (state, jnp.int32(0))

    def step(self, key: jax.Array, place: Any, action: jax.Array, limit: int) -> tuple[Any, ...]:
        state, last, reward, ended, _ = self.env.step(key, place[0], action)
        cut, going_on = place[1] + 1 >= limit, (last, (state, place[1] + 1))
        seen, place = jax.tree.map(
            lambda fresh, old: jnp.where(ended | cut, fresh, old), self.reset(key, limit), going_on
        )
        return seen, place, reward, ended, cut, {"final_observation": last}


def acting(work: Workload) -> Run:
    agent: Any = work.algorithm
    if isinstance(work.environment, str):
        env, settings = importlib.import_module("gymnax").make(work.environment)
    else:
        env, settings = WithResets(work.environment), work.problems[0].time_limit
    features: Any = work.features or jnp.asarray

    def run(problem: Any, key: jax.Array, hyper: dict[str, jax.Array]) -> jax.Array:
        initial = agent.params(**hyper)

        def transition(x: Any, action: Any, ahead: Any, policy: Any, **rest: Any) -> gtd.Transition:
            if agent.network:
                return gtd.Transition(
                    phi=x, action=action, next_phi=ahead, next_policy=policy, **rest
                )
            taken = jax.tree.map(lambda rows: rows[action], x)
            return gtd.Transition(phi=taken, next_phi=policy @ ahead, **rest)

        def step(carry: Any, moment: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
            (seen, place, state), (key, steps_done) = carry, moment
            choice, key = jax.random.split(key)
            params = scheduled(agent, initial, steps_done)
            values = agent.predict(state, x := features(seen))
            mu, pi = (own.probabilities(params, values) for own in (agent.behaviour, agent.target))
            action = jax.random.choice(choice, len(mu), p=mu)
            seen, place, reward, ended, cut, info = env.step(key, place, action, settings)
            ahead = features(info["final_observation"])
            policy = agent.target.probabilities(params, agent.predict(state, ahead))
            rest = {"reward": reward, "discount": 0.99 * ~ended, "truncated": cut}
            t = transition(x, action, ahead, policy, trace_rho=pi[action] / mu[action], **rest)
            return (seen, place, agent.update(params, state, t)), reward

        seen, place = env.reset(key, settings)
        if agent.network:
            rest = {"reward": 0.0, "discount": 0.0, "truncated": False, "trace_rho": 0.0}
            example = transition(seen, 0, seen, jnp.zeros(env.num_actions), **rest)
            weights = agent.network.init(key, seen, env.num_actions)
            state = agent.init(initial, weights, key=key, example=example)
        else:
            state = agent.init(initial, problem.initial_weights)
        moments = jax.random.split(key, work.steps), jnp.arange(work.steps)
        (_, _, state), rewards = jax.lax.scan(step, (seen, place, state), moments)
        return sum(map(jnp.sum, jax.tree.leaves(state.theta)), rewards.mean())

    return run


def plain(work: Workload) -> Callable[[], np.ndarray]:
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
    return lambda: np.asarray(grid(problems, keys, hyper))
