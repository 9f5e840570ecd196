"""What a JAX user would write in place of a sweep of `gtd.deep.ppo`, in the style of PureJaxRL.

It is one scan over rollouts, under a vmap for the seeds and one for the step sizes. It has the same
networks, scaling, losses and optimisers as the library's agent. Like that agent, it bootstraps at a
time limit. It measures only the mean return of the episodes in each rollout.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gtd_jax as gtd

ENVIRONMENT = "CartPole-v1"
DISCOUNT = 0.99
ENVS = 8
NETWORK = gtd.networks.mlp([64, 64])
AGENT = gtd.deep.ppo(NETWORK, envs=ENVS)
PARAMS = AGENT.params()


class Moments(NamedTuple):
    """A running mean and variance, which take in a batch at a time."""

    size: jax.Array
    mean: jax.Array
    variance: jax.Array

    @classmethod
    def of(cls, batch: jax.Array) -> "Moments":
        return cls(jnp.float32(len(batch)), batch.mean(0), batch.var(0))

    def plus(self, batch: jax.Array) -> "Moments":
        size = self.size + len(batch)
        share = len(batch) / size
        gap = batch.mean(0) - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * batch.var(0)
        return Moments(size, self.mean + share * gap, variance)

    def standardised(self, x: jax.Array) -> jax.Array:
        return (x - self.mean) * jax.lax.rsqrt(self.variance + 1e-8)


class Acting(NamedTuple):
    env_state: Any
    observation: jax.Array
    observed: Moments
    discounted: jax.Array
    returns: Moments
    episode_return: jax.Array


def outputs(weights: Any, x: jax.Array) -> jax.Array:
    return jax.vmap(NETWORK.apply, (None, 0))(weights, x)


def of_action(logs: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.sum(logs * jax.nn.one_hot(action, logs.shape[-1]), axis=-1)


def loss(weights: Any, minibatch: Any) -> jax.Array:
    actor, critic = weights
    x, action, first_log_prob, first_value, advantage = minibatch
    logs = jax.nn.log_softmax(outputs(actor, x))
    ratio = jnp.exp(of_action(logs, action) - first_log_prob)
    standardised = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    clipped = jnp.clip(ratio, 1 - PARAMS.clip, 1 + PARAMS.clip)
    gain = jnp.minimum(ratio * standardised, clipped * standardised)
    entropy = -jnp.sum(jnp.exp(logs) * logs, axis=-1)
    change = outputs(critic, x)[:, 0] - first_value
    small = jnp.clip(change, -PARAMS.value_clip, PARAMS.value_clip)
    error = jnp.maximum((change - advantage) ** 2, (small - advantage) ** 2)
    return jnp.mean(error / 4 - gain - PARAMS.entropy * entropy)


def train(rollouts: int, key: jax.Array, alpha: jax.Array) -> jax.Array:
    """Returns the mean return of the episodes that ended in each rollout, or 0 if none did."""
    env, settings = importlib.import_module("gymnax").make(ENVIRONMENT)
    optimizers = [
        optax.chain(optax.clip_by_global_norm(PARAMS.max_norm), optax.adam(rate, eps=1e-5))
        for rate in (PARAMS.actor_alpha, alpha)
    ]

    def collect(actor: Any, acting: Acting, key: jax.Array) -> tuple[Acting, Any]:
        def step(old: Acting, key: jax.Array) -> tuple[Acting, Any]:
            keys = jax.random.split(key, ENVS + 1)
            x = old.observed.standardised(old.observation)
            logs = jax.nn.log_softmax(outputs(actor, x))
            action = jax.random.categorical(keys[0], logs)
            observation, env_state, reward, terminated, truncated, info = jax.vmap(
                env.step, (0, 0, 0, None)
            )(keys[1:], old.env_state, action, settings)
            ended = terminated | truncated
            observed = old.observed.plus(observation)
            discounted = reward + DISCOUNT * ~ended * old.discounted
            total = old.episode_return + reward
            returns = old.returns.plus(discounted)
            new = Acting(env_state, observation, observed, discounted, returns, total * ~ended)
            next_x = observed.standardised(info["final_observation"])
            return new, (
                x,
                action,
                of_action(logs, action),
                reward,
                terminated,
                ended,
                next_x,
                total,
            )

        return jax.lax.scan(step, acting, jax.random.split(key, PARAMS.rollout))

    def add(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        delta, ended = step
        advantage = delta + DISCOUNT * PARAMS.lam * ~ended * later
        return advantage, advantage

    def descend(learning: Any, minibatch: Any) -> tuple[Any, None]:
        weights, moments = learning
        parts = zip(optimizers, jax.grad(loss)(weights, minibatch), moments, strict=True)
        changes, moments = zip(*(o.update(g, m) for o, g, m in parts), strict=True)
        return (optax.apply_updates(weights, changes), moments), None

    def rollout(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        acting, learning = carry
        actor, critic = learning[0]
        for_acting, for_shuffling = jax.random.split(key)
        acting, steps = collect(actor, acting, for_acting)
        x, action, log_prob, reward, terminated, ended, next_x, total = steps
        value, next_value = (
            outputs(critic, inputs.reshape(reward.size, -1)).reshape(reward.shape)
            for inputs in (x, next_x)
        )
        scaled = reward * jax.lax.rsqrt(acting.returns.variance + 1e-8)
        delta = scaled + DISCOUNT * ~terminated * next_value - value
        advantage = jax.lax.scan(add, jnp.zeros(ENVS), (delta, ended), reverse=True)[1]
        batch = [c.reshape(-1, *c.shape[2:]) for c in (x, action, log_prob, value, advantage)]

        def epoch(learning: Any, key: jax.Array) -> tuple[Any, None]:
            order = jax.random.permutation(key, reward.size).reshape(PARAMS.minibatches, -1)
            return jax.lax.scan(descend, learning, [column[order] for column in batch])

        learning = jax.lax.scan(epoch, learning, jax.random.split(for_shuffling, PARAMS.epochs))[0]
        return (acting, learning), jnp.sum(total * ended) / jnp.maximum(ended.sum(), 1)

    for_actor, for_critic, for_envs, for_steps = jax.random.split(key, 4)
    x, env_state = jax.vmap(env.reset, (0, None))(jax.random.split(for_envs, ENVS), settings)
    zeros = jnp.zeros(ENVS)
    acting = Acting(env_state, x, Moments.of(x), zeros, Moments.of(zeros), zeros)
    weights = NETWORK.init(for_actor, x[0], env.num_actions), NETWORK.init(for_critic, x[0], 1)
    moments = tuple(o.init(w) for o, w in zip(optimizers, weights, strict=True))
    keys = jax.random.split(for_steps, rollouts)
    return jax.lax.scan(rollout, (acting, (weights, moments)), keys)[1]


def rivals(
    alphas: Sequence[float] = (3e-4, 1e-3), seeds: int = 4, rollouts: int = 64
) -> tuple[Callable[[], np.ndarray], Callable[..., np.ndarray]]:
    """Returns the plain program and the sweep, as functions. The sweep may be given a back end.

    Each gives the mean return in each rollout, [step sizes, seeds, rollouts]. A run takes 2,048
    steps for each rollout.
    """
    over_seeds = jax.vmap(lambda key, alpha: train(rollouts, key, alpha), (0, None))
    grid = jax.jit(jax.vmap(over_seeds, (None, 0)))
    keys = jax.random.split(jax.random.key(0), seeds)
    problem = gtd.problems.from_gymnax(ENVIRONMENT, discount=DISCOUNT)

    def plain() -> np.ndarray:
        return np.asarray(grid(keys, jnp.asarray(alphas)))

    def swept(backend: Literal["auto", "cpu", "gpu"] = "auto") -> np.ndarray:
        return gtd.sweep(
            AGENT,
            problem,
            {"alpha": list(alphas)},
            seeds=seeds,
            steps=rollouts * ENVS * PARAMS.rollout,
            curve_points=rollouts + 1,
            backend=backend,
            progress=False,
        ).episode_return.values

    return plain, swept
