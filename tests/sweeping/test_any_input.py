"""Whatever `run` takes, `sweep` takes, with the same numbers."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gtd_jax as gtd
from tests.helpers import (
    near,
    needs_gymnax,
    python,
    run,
    sweep,
    user_algorithm,
    walk,
)

WALK = gtd.problems.random_walk()
ALPHAS = {"alpha": [0.05, 0.1, 0.15, 0.2]}


def assert_same(algorithm, problem, steps=30, **options):
    swept = sweep(algorithm, problem, ALPHAS, seeds=2, steps=steps, weights=True, **options)
    alone = run(algorithm, {"alpha": 0.2}, problem, 1, steps=steps, **options)
    np.testing.assert_allclose(swept.theta[-1, 1], alone.state.theta, atol=1e-5)
    assert np.any(alone.state.theta != problem.initial_weights)
    return swept


class Gamble:
    """Draws numbers, and keeps a key in its state."""

    num_actions = 2

    def reset(self, key):
        return key, jnp.zeros(2)

    def step(self, key, env_key, action):
        env_key, fresh = jax.random.split(env_key)
        return (
            env_key,
            jax.random.uniform(fresh, (2,)),
            jax.random.normal(key, (3,))[2],
            False,
            False,
        )


@pytest.mark.release
def test_generated_updates_and_constants():
    assert "all agree" in python("-m", "tests.sweeping.random_sweeps", "4", "43")


@pytest.mark.slow
def test_a_few_generated_updates_and_constants():
    assert "all agree" in python("-m", "tests.sweeping.random_sweeps", "0", "2")


@pytest.mark.parametrize(
    "settings",
    [
        {"numpy_dtype_promotion": "strict", "numpy_rank_promotion": "raise", "debug_nans": True},
        {"default_prng_impl": "rbg", "legacy_prng_key": "error", "threefry_partitionable": False},
        {"enable_checks": True, "check_tracer_leaks": True, "enable_x64": True},
    ],
    ids=lambda settings: "-".join(settings),
)
@pytest.mark.release
def test_jax_flags(settings):
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(getattr(jax, name)(value))
        features = gtd.features.tile_coding([0, 0], [1, 1], tiles=2, tilings=2)
        problem = gtd.problems.from_environment(
            Gamble(), discount=0.5, features=features, time_limit=5
        )
        assert_same(gtd.tdc, problem, metrics="value")


@pytest.mark.slow
def test_without_jit_an_update_sees_values():
    deltas = []
    algorithm = user_algorithm(lambda delta: deltas.append(delta) or delta)
    with jax.disable_jit():
        assert_same(algorithm, gtd.problems.boyan_chain(), steps=2)
    assert any(not isinstance(delta, jax.core.Tracer) for delta in deltas)


def test_divergence_is_a_result_under_debug_nans():
    with jax.debug_nans(True):
        result = sweep(gtd.td, WALK, {"alpha": [0.1, 50, 60, 70]}, seeds=2, steps=300)
    assert result.diverged.sum() == 6


class Keyed(NamedTuple):
    theta: jax.Array
    key: jax.Array


def skip_at_random(params, state, t):
    key, coin = jax.random.split(state.key)
    step = params.alpha * jax.random.bernoulli(coin) * t.rho * gtd.td_error(state.theta, t)
    return Keyed(state.theta + step * t.phi, key)


def spend_the_ratio(params, state, t):
    def spend(carry):
        left, theta = carry
        return left - 1, theta + params.alpha * jnp.minimum(left, 1) * gtd.td_error(
            theta, t
        ) * t.phi

    return state._replace(
        theta=jax.lax.while_loop(lambda carry: carry[0] > 0, spend, (t.rho, state.theta))[1]
    )


@pytest.mark.parametrize("update", [skip_at_random, spend_the_ratio])
def test_keys_and_loops_in_a_horde(update):
    def init(params, theta):
        return Keyed(theta, jax.random.key(7))

    members = [gtd.problems.random_walk(target=target) for target in (0.3, 0.9)]
    algorithm = gtd.Algorithm("own", gtd.hyperparameters("alpha"), init, update)
    assert_same(algorithm, gtd.problems.many_predictions(members))


@needs_gymnax
@pytest.mark.slow
def test_a_wrapped_environment_reaches_an_executor():
    import gymnax.wrappers

    features = gtd.features.per_action(gtd.features.state_aggregation(range(16)), 4)
    env = gymnax.wrappers.LogWrapper(gymnax.make("FrozenLake-misc")[0])
    lake = gtd.problems.from_gymnax(env, discount=0.9, features=features)
    with ThreadPoolExecutor(1) as pool:
        remote = sweep(
            gtd.agents.q_learning, lake, {"alpha": 0.1}, seeds=1, steps=99, executor=pool
        )
    alone = run(gtd.agents.q_learning, {"alpha": 0.1}, lake, steps=99)
    assert remote.episode_length_mean == near(alone.mean["episode_length"])


@pytest.mark.parametrize("module", [gtd, jax], ids=["gtd_jax", "jax"])
@pytest.mark.parametrize("first", [0, 4], ids=["every worker", "a later worker"])
def test_workers_of_another_version_are_refused(module, first, monkeypatch):
    class Elsewhere(ThreadPoolExecutor):
        calls = 0

        def submit(self, *arguments):
            self.calls += 1
            with monkeypatch.context() as patch:
                if self.calls > first:
                    patch.setattr(module, "__version__", "0.0.1")
                (future := super().submit(*arguments)).exception()
            return future

    with Elsewhere(1) as pool, pytest.raises(ValueError, match=f"0.0.1 of {module.__name__},"):
        sweep(gtd.td, WALK, ALPHAS, seeds=1, steps=5, executor=pool)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda delta: jnp.sort(jnp.stack([delta, -0.5, 0.5]))[1],
        lambda delta: jnp.linalg.solve(jnp.eye(2) * (1 + delta**2), jnp.ones(2))[0] * delta,
        lambda delta: lax.cond(delta > 0, jnp.tanh, lambda x: x, delta),
        lambda delta: delta.astype(jnp.bfloat16).astype(delta.dtype),
        lambda delta: jnp.mean(delta * jnp.linspace(0, 2, 50_000)),
        lambda delta: delta + 0.01 * jax.random.normal(jax.random.key(0)),
        lambda delta: jax.pure_callback(
            np.sin, jax.ShapeDtypeStruct((), delta.dtype), delta, vmap_method="expand_dims"
        ),
    ],
    ids=["sort", "solve", "cond", "bfloat16", "long sum", "random", "callback"],
)
def test_any_update_runs_correctly(change):
    algorithm, hyper = user_algorithm(change), {"alpha": [0.05, 0.1, 0.2, 0.3]}
    result = sweep(algorithm, walk(), hyper, seeds=2, steps=20)
    plain = gtd.run_grid(algorithm, walk(), hyper, seeds=2, steps=20)
    np.testing.assert_allclose(result.rmspbe, plain.metrics["rmspbe"], rtol=1e-4)
