"""Arrays as people have them give the problem that clean ones do."""

import jax
import numpy as np
import pytest
import scipy.sparse

import gtd_jax as gtd
from gtd_jax.problems import from_arrays
from tests.helpers import mdp_arrays, near, run


def per_action(table):
    return [scipy.sparse.csr_matrix(table[:, action]) for action in range(table.shape[1])]


@pytest.mark.parametrize("states", [2, 3])
def test_forms_of_the_same_mdp(states):
    by_pair = np.arange(2.0 * states).reshape(states, 2)
    clean = mdp_arrays(states=states, target=np.eye(2)[[1] * states], start=np.eye(states)[1])
    clean["rewards"] = np.repeat(by_pair[..., None], states, 2)
    for changes in [
        {"rewards": by_pair, "discount": np.full((states, 2), 0.8)},
        {"transitions": per_action(clean["transitions"]), "rewards": per_action(clean["rewards"])},
        {"rewards": scipy.sparse.csr_array(by_pair), "target": [1] * states, "start": 1},
    ]:
        assert from_arrays(**clean | changes).identity == from_arrays(**clean).identity
    sparse = from_arrays(**clean | {"features": scipy.sparse.csr_array(clean["features"])})
    np.testing.assert_allclose(sparse.td_fixed_point, from_arrays(**clean).td_fixed_point)


def test_dense_matrices_per_action_are_read_unless_they_could_be_per_state():
    def from_lists(arrays):
        lists = {k: list(arrays[k].swapaxes(0, 1)) for k in ("transitions", "rewards")}
        return from_arrays(**arrays | lists)

    assert from_lists(mdp_arrays(states=3)).identity == from_arrays(**mdp_arrays(states=3)).identity
    with pytest.raises(ValueError, match=r"np.stack\(transitions, axis=1\)"):
        from_lists(mdp_arrays(states=2))


def with_a_missing_action(how, **changes):
    moves, rewards = np.tile(np.eye(2), (2, 1, 1)), np.ones((2, 2, 2))
    (moves if how == "empty" else rewards)[1, 1] = 0 if how == "empty" else -np.inf
    rewards[moves == 0] = np.nan
    policy = [[0.5, 0.5], [1, 0]]
    arrays = {"behaviour": policy, "target": policy, "features": np.eye(2), "start": 0} | changes
    return from_arrays(moves, rewards, 0.5, **arrays)


@pytest.mark.parametrize("how", ["empty", "-inf"])
def test_an_action_that_is_not_available(how):
    np.testing.assert_allclose(with_a_missing_action(how).true_values, 2)
    with pytest.raises(ValueError, match=r"no transitions.*behaviour\[1, 1\]"):
        with_a_missing_action(how, behaviour=np.full((2, 2), 0.5))
    problem = with_a_missing_action(
        how, features=gtd.features.one_hot(2, 2), initial_weights=[0, 0, 0, 9]
    )
    theta = run(
        gtd.agents.q_learning, {"alpha": 0.5, "epsilon": 0.5}, problem, steps=300
    ).state.theta
    np.testing.assert_allclose(theta, [2, 2, 2, 9], atol=1e-3)


def chain(last_reward=0.0, last_row=1, **options):
    moves = np.eye(3)[[1, 2, 2], None] * np.array([1, 1, last_row])[:, None, None]
    return from_arrays(
        moves, [[0], [1], [last_reward]], 0.9, [0] * 3, [0] * 3, np.eye(3), 0, **options
    )


def test_an_absorbing_state_ends_the_episode_unless_it_pays():
    marked = chain(terminal=[0, 0, 1])
    assert chain().identity == chain(last_row=0).identity == marked.identity
    assert gtd.metrics.rmsve(chain(), [5, -5, 0]) == near(np.hypot(5 - 0.9, 6) / 2**0.5, rel=1e-6)
    assert (
        gtd.experience(chain(time_limit=9), jax.random.key(0), steps=4)[1].tolist()
        == [False, True] * 2
    )
    with pytest.raises(ValueError, match="state 2 is absorbing"):
        chain(1.0)
    np.testing.assert_allclose(chain(1.0, time_limit=4).visitation, [0.25, 0.25, 0.5])


@pytest.mark.parametrize("metric", ["rmspbe", "value"])
def test_no_learner_is_scored_where_values_do_not_exist(metric):
    problem = from_arrays(**mdp_arrays(discount=1), time_limit=5)
    with pytest.raises(ValueError, match="discount 1"):
        run(gtd.td, {"alpha": 0.1}, problem, steps=5, metrics=metric)
