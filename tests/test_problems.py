import jax
import numpy as np
import pytest
from jax.extend.random import threefry_2x32

import gtd_jax as gtd
from gtd_jax import problems
from gtd_jax.problems import sampling
from tests.helpers import mdp_arrays, near, walk

FEATURES = ("tabular", "inverted", "dependent")


def initial(problem, metric="rmspbe"):
    return float(getattr(gtd.metrics, metric)(problem, problem.initial_weights))


def test_random_walk_with_actions():
    np.testing.assert_allclose(
        [initial(walk(f)) for f in FEATURES], [0.166667, 0.235702, 0.190810], atol=1e-6
    )
    np.testing.assert_allclose(walk().visitation, np.outer([1, 2, 3, 2, 1], [1, 1]) / 18)


def test_random_walk():
    errors = [initial(problems.random_walk(f)) for f in FEATURES]
    np.testing.assert_allclose(errors, [0.240370, 0.240370, 0.171594], atol=1e-6)
    values = [-0.269173, 0.218045, 0.542857, 0.759398, 0.903759]
    np.testing.assert_allclose(problems.random_walk().true_values, values, atol=1e-6)


@pytest.mark.parametrize(("states", "first", "error"), [(14, -26, 2.9324), (13, -24, 2.9273)])
def test_boyan_chain(states, first, error):
    problem = problems.boyan_chain(states)
    np.testing.assert_allclose(problem.td_fixed_point, np.linspace(first, 0, 4), atol=1e-9)
    assert initial(problem) == near(error, abs=1e-4)


def test_baird():
    assert initial(problems.baird()) == near(8.221408, abs=1e-5)
    assert problems.baird(action_values=True).features.shape == (7, 2, 16)
    np.testing.assert_array_equal(problems.baird().td_fixed_point, 0)


def test_collision():
    problem = problems.collision(feature_seed=3)
    np.testing.assert_allclose(problem.visitation, np.array([2, 4, 6, 8, 8, 4, 2, 1]) / 35)
    np.testing.assert_allclose(problem.true_values, 0.9 ** np.arange(7, -1, -1))
    assert initial(problem, "rmsve") == near(0.6891, abs=1e-4)
    np.testing.assert_array_equal(problem.features.sum(axis=1), 3)
    np.testing.assert_array_equal(problems.collision().member(3).features, problem.features)
    assert (problems.collision(4).features != problem.features).any()


@pytest.mark.parametrize(("high_variance", "error"), [(False, 0.722944), (True, 0.709272)])
def test_rooms(high_variance, error):
    problem = problems.rooms(high_variance)
    assert problem.initial_weights.shape == (8, 12)
    assert initial(problem, "rmsve") == near(error, abs=1e-6)


def test_random_mdp_follows_its_arguments():
    on, off = (problems.random_mdp(7, states=6, branching=3, policy_distance=d) for d in (0, 1))
    assert not on.off_policy
    assert set(off.target.probability.ravel()) == {0, 1}
    np.testing.assert_array_equal((on.outcomes.probability > 0).sum(axis=-1), 3)
    np.testing.assert_array_equal(on.features, off.features)
    assert (on.visitation > 0).all()


@pytest.mark.parametrize("seed", range(8))
def test_errors_on_random_mdps_match_their_definitions(seed, x64):
    by_action, rng = seed % 2, np.random.default_rng(seed)
    terminal = rng.uniform(size=(5, 3, 5)) < 0.1 * (seed % 3)
    arrays = mdp_arrays(seed, 5, 3, 4, by_action, discount=rng.uniform(0.5, 1, (5, 3, 5)))
    if seed > 3:
        arrays["features"][..., 3] = arrays["features"][..., :2].sum(axis=-1)
    problem = problems.from_arrays(**arrays, terminal=terminal)
    P, R, gamma, mu, pi, phi, start = arrays.values()

    chain = np.einsum(
        "sa,sat->st", mu, P * ~terminal + (P * terminal).sum(-1, keepdims=True) * start
    )
    d, r, G = np.linalg.matrix_power(chain, 500)[0], (P * R).sum(-1), P * gamma * ~terminal
    if by_action:
        d, r, G = (
            (d[:, None] * mu).ravel(),
            r.ravel(),
            np.einsum("sat,tb->satb", G, pi).reshape(15, 15),
        )
    else:
        r, G = (pi * r).sum(-1), np.einsum("sa,sat->st", pi, G)
    phi, theta, v = (
        phi.reshape(len(d), -1),
        rng.normal(size=4),
        np.linalg.solve(np.eye(len(d)) - G, r),
    )
    residual = r + G @ phi @ theta - phi @ theta
    u = phi.T @ (d * residual)
    expected = {
        "rmspbe": np.sqrt(u @ np.linalg.pinv(phi.T * d @ phi, rtol=1e-10) @ u),
        "neu": u @ u,
        "rmsbe": np.sqrt(d @ residual**2),
        "rmsve": np.sqrt(d @ (phi @ theta - v) ** 2),
    }
    for name, value in expected.items():
        assert getattr(gtd.metrics, name)(problem, theta) == near(value, rel=1e-9)
    np.testing.assert_allclose(problem.true_values.ravel(), v, rtol=1e-9)
    assert gtd.metrics.rmspbe(problem, problem.td_fixed_point) < 1e-9


def test_visits_skip_transient_states_and_weigh_closed_classes():
    transitions, one = np.eye(5)[[0, 2, 1, 4, 3], None], np.ones((5, 1))
    transitions[0, 0] = [0, 0.25, 0, 0.75, 0]
    problem = problems.from_arrays(transitions, 0, 1, one, one, np.eye(5), start=0)
    np.testing.assert_allclose(problem.visitation, [0, 0.125, 0.125, 0.375, 0.375])
    np.testing.assert_array_equal(problem.true_values, 0)


def test_reset_and_step_are_jittable():
    problem, keys = problems.boyan_chain(), jax.random.split(jax.random.key(0), 200)

    @jax.jit
    def rollout(problem):
        def step(state, key):
            state, t, ended = problem.step(key, state)
            return state, (t.discount, ended)

        return jax.lax.scan(step, problem.reset(keys[0]), keys[1:])[1]

    discount, ended = rollout(problem)
    assert 15 < ended.sum() < 29
    np.testing.assert_array_equal(discount == 0, ended)


def test_the_generator_is_threefry():
    key, counter = np.uint32([7, 2**31 + 5]), np.arange(20, dtype=np.uint32)
    ours = np.concatenate(sampling.threefry(jax.numpy.asarray(key), counter[:10], counter[10:]))
    np.testing.assert_array_equal(ours, threefry_2x32(key, counter))


def test_impossible_outcomes_are_never_drawn():
    chances = np.array([0, 0.3, 0, 0.7, 0])
    for word in np.uint32([0, 2**31, 2**32 - 1]):
        assert sampling.draw(sampling.tails(chances), word) in (1, 3)
        assert sampling.draw_from(chances, word) in (1, 3)
