"""Sweeps of the kinds that users make, which the benchmark runs on both back ends."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import gtd_jax as gtd
from experiments.workloads import CartPole, Drift, alphas

Sweep = Callable[..., Any]


def _sweep(algorithm: Any, problem: Any, hyper: Any, **options: Any) -> Sweep:
    return functools.partial(gtd.sweep, algorithm, problem, hyper, progress=False, **options)


def _pole(**options: Any) -> Any:
    return gtd.problems.from_environment(CartPole(), discount=0.99, time_limit=500, **options)


def fourier_basis() -> Sweep:
    waves = gtd.features.fourier([-2.4, -3, -0.21, -3], [2.4, 3, 0.21, 3], order=2)
    problem, hyper = (
        _pole(features=gtd.features.per_action(waves, 2)),
        alphas(3, 1e-3) | {"lam": 0.7},
    )
    return _sweep(gtd.agents.expected_sarsa, problem, hyper, seeds=10, steps=50_000)


def adam() -> Sweep:
    learner, problem = gtd.with_optimizer(gtd.tdc, optax.adam), gtd.problems.random_mdp(features=23)
    return _sweep(learner, problem, alphas(7, 0.01), seeds=30, steps=30_000)


def flax_gelu() -> Sweep:
    from flax import linen

    module = linen.Sequential(
        [linen.Dense(48), linen.gelu, linen.Dense(24), linen.gelu, linen.Dense(2)]
    )
    network = gtd.Network(lambda key, x, outputs: module.init(key, x), module.apply)
    return _sweep(gtd.deep.q_lambda(network), _pole(), alphas(2, 1e-3), seeds=6, steps=50_000)


def odd_dqn() -> Sweep:
    agent = gtd.deep.dqn(gtd.networks.mlp([37, 21]))
    return _sweep(agent, _pole(), {"alpha": 1e-3, "batch_size": 20}, seeds=6, steps=20_000)


def wide_dqn(seeds: int) -> Sweep:
    agent = gtd.deep.dqn(gtd.networks.mlp([256, 256]))
    return _sweep(agent, _pole(), {"alpha": 1e-3, "batch_size": 256}, seeds=seeds, steps=500)


def minatar_dqn(seeds: int) -> Sweep:
    game = gtd.problems.from_gymnax("Breakout-MinAtar", discount=0.99)
    agent = gtd.deep.dqn(gtd.networks.minatar())
    return _sweep(agent, game, {"alpha": 1e-4}, seeds=seeds, steps=1000)


def _stream(rows: int, sensors: int, **options: Any) -> Any:
    table = np.random.RandomState(0).rand(rows, sensors)
    return gtd.problems.from_stream(table, table[:, 0], 0.9, **options)


def kanerva_coding() -> Sweep:
    prototypes = np.float32(np.random.RandomState(1).rand(2000, 4))

    def nearest(x: jax.Array) -> gtd.Sparse:
        _, indices = lax.top_k(-((prototypes - x) ** 2).sum(1), 20)
        return gtd.Sparse(indices, jnp.ones(20), len(prototypes))

    stream = _stream(10_000, 4, features=nearest)
    return _sweep(gtd.td, stream, {"alpha": 0.01}, seeds=1, steps=stream.steps)


def pooled_convolution() -> Sweep:
    def init(key: jax.Array, x: jax.Array, outputs: int) -> list[jax.Array]:
        first, second = jax.random.split(key)
        return [jax.random.normal(first, (5, 5, 1, 16)) / 5, jax.random.normal(second, (16, 1)) / 4]

    def apply(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        image = x.reshape(1, 20, 20, 1)
        axes = "NHWC", "HWIO", "NHWC"
        maps = lax.conv_general_dilated(image, weights[0], (1, 1), "SAME", dimension_numbers=axes)
        pooled = lax.reduce_window(maps, -np.inf, lax.max, (1, 20, 20, 1), (1, 1, 1, 1), "VALID")
        return pooled.ravel() @ weights[1]

    learner = gtd.deep.td(gtd.Network(init, apply))
    return _sweep(learner, _stream(3000, 400), {"alpha": 1e-4}, seeds=2, steps=2999)


class _Memory(NamedTuple):
    theta: jax.Array
    written: jax.Array
    rows: jax.Array


def episodic_memory() -> Sweep:
    """TD that writes down the features of rewarded steps, and shuffles them now and then."""

    def init(params: Any, theta: jax.Array) -> _Memory:
        return _Memory(theta, jnp.int32(0), jnp.zeros((8192, theta.size)))

    def update(params: Any, state: _Memory, t: gtd.Transition) -> _Memory:
        place = state.written % len(state.rows)
        branches = [
            lambda rows: rows,
            lambda rows: rows.at[place].set(t.phi),
            lambda rows: jax.random.permutation(jax.random.key(state.written), rows),
        ]
        rewarded = jnp.int32(t.reward != 0)
        rows = lax.switch(rewarded * (1 + (place % 512 == 511)), branches, state.rows)
        step = params.alpha * t.rho * gtd.td_error(state.theta, t) / (1 + rows[place // 2].sum())
        return _Memory(state.theta + step * t.phi, state.written + rewarded, rows)

    rule = gtd.Algorithm("memory", gtd.hyperparameters("alpha"), init, update)
    return _sweep(rule, gtd.problems.random_walk(), {"alpha": 0.1}, seeds=1, steps=200_000)


def many_seeds() -> Sweep:
    hyper = {"alpha": 0.05, "lam": 0.8}
    return _sweep(gtd.tdrc, gtd.problems.random_walk("dependent"), hyper, seeds=300, steps=50_000)


def horde() -> Sweep:
    random = np.random.RandomState(0)
    moves, features = random.dirichlet(np.ones(12), (12, 2)), random.normal(size=(12, 7)) / 3
    members = [
        gtd.problems.from_arrays(
            moves,
            random.normal(size=(12, 2)),
            0.9,
            [[0.5, 0.5]] * 12,
            [[p, 1 - p]] * 12,
            features,
            0,
        )
        for p in np.linspace(0.2, 0.8, 25)
    ]
    return _sweep(
        gtd.gtd2, gtd.problems.many_predictions(members), alphas(5), seeds=10, steps=20_000
    )


def log() -> Sweep:
    drift = gtd.problems.from_environment(Drift(), discount=0.9, time_limit=40)
    t, ended = gtd.experience(drift, jax.random.key(0), steps=20_000)
    problem = gtd.problems.from_log(
        observations=t.phi,
        actions=0 * ended,
        rewards=t.reward,
        next_observations=t.next_phi,
        terminated=0 * ended,
        truncated=ended,
        features=gtd.features.radial_basis([0, 0], [1, 1], centres=6),
        discount=0.9,
    )
    return _sweep(gtd.tdc, problem, alphas(3, 0.03), seeds=40, steps=30_000)


def by_episodes() -> Sweep:
    hyper = alphas(6, 0.5) | {"lam": [0, 0.9]}
    return _sweep(gtd.td, gtd.problems.boyan_chain(), hyper, seeds=100, episodes=2000)


SWEEPS: dict[str, Callable[[], Sweep]] = {
    "Expected Sarsa(λ) on CartPole, Fourier basis": fourier_basis,
    "TDC with Adam, 23 features": adam,
    "DQN with 37-21 units": odd_dqn,
    "TDRC(λ), 1 setting × 300 seeds": many_seeds,
    "A horde of 25 predictions": horde,
    "TDC on a log, radial basis": log,
    "TD(λ) by episodes": by_episodes,
    "DQN with 256-256 units and batches of 256, 1 run": functools.partial(wide_dqn, 1),
    "The same with 8 runs": functools.partial(wide_dqn, 8),
    "TD with the 20 nearest of 2,000 prototypes": kanerva_coding,
    "TD with a convolution and global pooling": pooled_convolution,
    "TD that writes to a memory in a branch, and shuffles it": episodic_memory,
}
if importlib.util.find_spec("gymnax"):
    SWEEPS["DQN on MinAtar Breakout, 1 run"] = functools.partial(minatar_dqn, 1)
    SWEEPS["DQN on MinAtar Breakout, 8 runs"] = functools.partial(minatar_dqn, 8)
if importlib.util.find_spec("flax"):
    SWEEPS["Q(λ) with a Flax module and GELU"] = flax_gelu
