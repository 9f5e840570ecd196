import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import problems
from tests.helpers import near, walk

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
