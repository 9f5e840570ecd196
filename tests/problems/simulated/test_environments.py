import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from jax.experimental import io_callback

import gtd_jax as gtd
from gtd_jax import features
from gtd_jax.problems import from_environment, from_gymnax
from tests.helpers import near, needs_gymnax, sweep, user_algorithm

CAR = [-1.2, -0.07], [0.6, 0.07]


class Walk:
    """`gtd.problems.random_walk`, whose exact answers the estimates must come close to."""

    num_actions = 2

    def reset(self, key):
        return 2, 2

    def step(self, key, state, action):
        moved = state + 2 * action - 1
        reward = (moved > 4).astype(float) - (moved < 0)
        return moved, jnp.clip(moved, 0, 4), reward, reward != 0, False


def simulated_walk(phi, **options):
    return from_environment(
        Walk(), discount=1, features=phi, target=lambda s: jnp.array([0.4, 0.6]), **options
    )


def pump(observation):
    """Push the car the way it is going."""
    return 0.9 * jax.nn.one_hot(2 * (observation[1] >= 0), 3) + 0.1 / 3


@pytest.mark.release
def test_estimates_come_close_to_the_exact_errors():
    exact = gtd.problems.random_walk("dependent")
    problem = simulated_walk(lambda s: jnp.asarray(exact.features)[s], rollouts_per_state=256)
    for metric in (gtd.metrics.rmspbe, gtd.metrics.rmsve, gtd.metrics.neu):
        assert metric(problem, np.ones(3)) == near(metric(exact, np.ones(3)), rel=0.06)
    result = sweep(gtd.td, problem, {"alpha": [0.01, 0.005]}, seeds=20, steps=10_000, weights=True)
    np.testing.assert_allclose(
        result.theta.mean(["seed", "alpha"]), exact.td_fixed_point, atol=0.05
    )
    assert "estimated" in result.rmspbe_mean.attrs
    assert "estimated" in gtd.plot.learning_curves(result).get_ylabel()


@pytest.mark.release
def test_action_values_are_estimated_past_the_time_limit():
    problem = simulated_walk(
        features.per_action(features.state_aggregation(range(5)), 2),
        time_limit=3,
        rollouts_per_state=256,
    )
    v = np.concatenate([[-1], gtd.problems.random_walk().true_values, [1]])
    assert gtd.metrics.rmsve(problem, np.concatenate([v[:-2], v[2:]])) < 0.08


def test_what_cannot_be_estimated_is_refused():
    phi = features.state_aggregation(range(5))
    with pytest.raises(ValueError, match="horizon=2"):
        gtd.metrics.rmsve(simulated_walk(phi, horizon=2, samples=100), np.zeros(5))
    with pytest.raises(ValueError, match="never does"):
        simulated_walk(phi, behaviour=lambda s: jnp.array([0.0, 1]), samples=100)
    with pytest.raises(ValueError, match=r"never end.*time_limit"):
        sweep(
            gtd.td,
            from_environment(Walk(), discount=1, features=phi),
            {"alpha": 0.1},
            seeds=1,
            episodes=2,
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm", [gtd.hybrid_gq, user_algorithm()], ids=["built in", "dense only"]
)
def test_sparse_tables_equal_dense_ones(algorithm):
    code = features.per_action(features.tile_coding([0], [15], tiles=8, tilings=4), 4)
    sparse = features.table(code, np.arange(16))
    lakes = [
        gtd.problems.from_gymnasium(
            "FrozenLake-v1", discount=0.9, features=phi, initial_weights=np.ones(128)
        )
        for phi in (sparse, sparse.dense())
    ]
    xr.testing.assert_allclose(
        *(sweep(algorithm, p, {"alpha": [0.02, 0.05]}, seeds=2, steps=300) for p in lakes),
        rtol=1e-4,
    )


@pytest.mark.release
@needs_gymnax
def test_td_on_a_large_tile_coding_learns_and_equals_dense():
    code = features.tile_coding(*CAR, tiles=[16, 32], tilings=8)
    options = {"discount": 0.99, "behaviour": pump, "samples": 500, "rollouts_per_state": 4}
    cars = [
        from_gymnax("MountainCar-v0", features=f, **options) for f in (code, features.dense(code))
    ]
    run = {"hyper": {"alpha": 0.05}, "seeds": 2, "metrics": "rmsve"}
    xr.testing.assert_allclose(*(sweep(gtd.td, car, steps=3000, **run) for car in cars), rtol=1e-4)
    result = sweep(gtd.td, cars[0], steps=300_000, **run)
    assert result.attrs["errors_at"] == "curve_points"
    assert (result.rmsve_final < 0.3 * result.rmsve[:, 0]).all()


@needs_gymnax
def test_a_time_limit_bootstraps_from_the_final_observation_and_cuts_traces():
    import gymnax

    env, params = gymnax.make("MountainCar-v0")
    problem = from_gymnax(
        env, params.replace(max_steps_in_episode=5), discount=0.9, features=lambda x: x
    )
    t, ended = gtd.experience(problem, jax.random.key(0), steps=10)
    assert t.truncated.tolist() == ended.tolist() == ([False] * 4 + [True]) * 2
    assert t.next_phi[4, 0] == near(t.phi[4, 0] + t.next_phi[4, 1])
    assert (t.discount[4], t.phi[5, 1]) == (near(0.9), 0)
    run = gtd.run(
        gtd.td, {"alpha": 0.1, "lam": 0.9}, problem, jax.random.key(0), steps=6, metrics=()
    )
    np.testing.assert_allclose(run.state.trace.vector, t.phi[5])
    with jax.enable_x64(True):
        np.testing.assert_allclose(
            gtd.experience(problem, jax.random.key(0), steps=10)[0].phi, t.phi
        )


@pytest.mark.release
@needs_gymnax
@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Acrobot-v1", "Catch-bsuite", "DeepSea-bsuite", "FourRooms-misc"]
)
def test_any_discrete_gymnax_environment_runs(name):
    problem = from_gymnax(name, discount=0.9, features=lambda x: jnp.append(jnp.tanh(x), 1))
    result = sweep(
        gtd.td, problem, {"alpha": 0.01}, seeds=2, episodes=3, metrics="value", weights=True
    )
    assert not result.diverged.any()
    assert result.theta.any()


@needs_gymnax
def test_continuous_actions_are_a_box_and_have_no_fixed_policy():
    assert from_gymnax("Pendulum-v1", discount=0.9).actions == gtd.Box(-2, 2)
    with pytest.raises(ValueError, match="continuous"):
        from_gymnax("Pendulum-v1", discount=0.9, behaviour=lambda x: x)


def test_an_environment_with_side_effects_is_refused_before_it_is_ever_stepped():
    steps = []

    class Outside:
        num_actions = 2

        def reset(self, key):
            return 0.0, jnp.zeros(1)

        def step(self, key, state, action):
            io_callback(steps.append, None, action)
            return state, jnp.zeros(1), 0.0, False, False

    with pytest.raises(ValueError, match="start, act and update"):
        from_environment(Outside(), discount=0.9)
    assert not steps
