"""Average reward: its problems, its errors and its two learners."""

import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import exact, problems
from tests.helpers import mdp_arrays, near, run, sweep

LEARNERS = gtd.differential_td, gtd.differential_gq
both_forms = pytest.mark.parametrize("by_action", [False, True])


def tabular(by_action, **changes):
    features = gtd.features.one_hot(4, 2) if by_action else np.eye(4)
    arrays = mdp_arrays(1, discount=1, features=features) | changes
    return problems.from_arrays(**arrays), arrays


@both_forms
def test_the_rate_and_the_values_are_the_limits_of_discounted_ones(by_action):
    problem, gamma = tabular(by_action)[0], 1 - 1e-6
    values = tabular(by_action, discount=gamma)[0].true_values
    np.testing.assert_allclose((1 - gamma) * values, problem.average_reward, atol=1e-5)
    differential_values = values - problem.average_reward / (1 - gamma)
    np.testing.assert_allclose(differential_values, problem.true_values, atol=1e-4)


@both_forms
def test_errors_ignore_an_offset(by_action, x64):
    problem = tabular(by_action)[0]
    table = np.asarray(problem.features).reshape(problem.true_values.size, -1)
    best = np.linalg.solve(table, problem.true_values.ravel())
    other = best + np.arange(len(best))
    for error in (gtd.metrics.rmspbe, gtd.metrics.rmsve, gtd.metrics.rmsbe, gtd.metrics.neu):
        assert error(problem, best + 7) == near(0, abs=1e-10)
        assert error(problem, other + 7) == near(error(problem, other))
    gaps, d = table @ (other - best), problem.visitation.ravel()
    assert gtd.metrics.rmsve(problem, other) == near(np.sqrt(d @ (gaps - d @ gaps) ** 2))


def test_the_projected_error_is_0_where_the_learners_rest_also_with_a_constant_feature(x64):
    features = np.column_stack([mdp_arrays(n=2)["features"], np.ones(4)])
    problem = tabular(False, features=features)[0]
    for learner in LEARNERS:
        fixed_point = exact.stability(learner, {"alpha": 0.1}, problem).fixed_point
        assert gtd.metrics.rmspbe(problem, fixed_point) == near(0, abs=1e-9)
        np.testing.assert_allclose(problem.td_fixed_point, [*fixed_point[:2], 0], atol=1e-8)


def test_one_step_by_hand():
    t = gtd.Transition(phi=[1, 0], reward=3, discount=1, next_phi=[0, 1], rho=2)
    params = gtd.differential_td.params(alpha=0.5, eta=0.25)
    td, gq = (
        learner.init(params, [1, 2])._replace(average_reward=jnp.ones(())) for learner in LEARNERS
    )
    new = gtd.differential_td.update(params, td, t)  # ρδ = 6
    np.testing.assert_array_equal(np.hstack(new), [4, 2, 1.75])
    gq = gq._replace(w=jnp.array([1.0, 5]), w_bias=jnp.ones(()))  # h = 2
    new = gtd.differential_gq.update(params, gq, t)
    np.testing.assert_array_equal(np.hstack(new), [3, 0, 3, 1.5, 5, 1.5])


@both_forms
@pytest.mark.parametrize("learner", LEARNERS, ids=lambda learner: learner.name)
@pytest.mark.slow
def test_off_policy_both_find_the_targets_rate(learner, by_action):
    arrays = tabular(by_action)[1]
    rewards = 2.0 * (arrays["target"] > arrays["behaviour"])
    problem = tabular(by_action, rewards=rewards)[0]
    behaviours = tabular(by_action, rewards=rewards, target=arrays["behaviour"])[0].average_reward
    assert abs(behaviours - problem.average_reward) > 0.1
    result = sweep(learner, problem, {"alpha": 0.002}, seeds=20, steps=100_000)
    late = result.average_reward.sel(step=slice(50_000, None))
    assert late.mean() == near(problem.average_reward, abs=0.01)


@pytest.mark.slow
@both_forms
def test_on_the_counterexample_only_td_diverges(by_action):
    problem = problems.differential_counterexample(by_action)
    assert problem.average_reward == near(1)
    grid = {"alpha": 1, "eta": [0.01, 1, 100]}
    td, gq = (exact.sweep(learner, problem, grid, mean_square=False) for learner in LEARNERS)
    assert not td.mean_stable.any()
    assert gq.mean_stable.all()
    np.testing.assert_allclose(gq.fixed_point, 1)
    td, gq = sweep(LEARNERS, problem, {"alpha": 0.002}, seeds=10, steps=50_000).values()
    assert td.diverged.all()
    assert gq.average_reward_final.mean() == near(1, abs=0.1)
    assert gq.rmspbe_final.mean() < 0.1 * gq.rmspbe[:, 0].mean()


class Seesaw:
    """It never ends, and pays its action."""

    num_actions = 2

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, state, action):
        return 1 - state, 1 - state, action * 1.0, False, False


@pytest.mark.slow
def test_an_environment_that_never_ends_and_an_agent_in_it():
    options = {
        "discount": 1,
        "features": lambda observation: jnp.append(observation, 1 - observation),
    }
    problem = problems.from_environment(
        Seesaw(), target=lambda observation: jnp.array([0.2, 0.8]), **options
    )
    result = run(gtd.differential_td, {"alpha": 0.003}, problem, steps=20_000)
    assert result.metrics["average_reward"][5000:].mean() == near(0.8, abs=0.02)
    with pytest.raises(ValueError, match="differential_td"):
        run(gtd.td, {"alpha": 0.1}, problem, steps=5)
    problem = problems.from_environment(
        Seesaw(), discount=1, features=lambda observation: jnp.eye(2)
    )
    agent = gtd.agent(gtd.differential_td, target=gtd.policies.greedy)
    assert run(agent, {"alpha": 0.05}, problem, steps=5000).final["average_reward"] == near(
        1, abs=0.01
    )


def test_each_kind_of_learner_is_refused_on_the_other_kind_of_problem():
    with pytest.raises(ValueError, match=r"average-reward.*differential_td.*differential_gq"):
        run(gtd.tdc, {"alpha": 0.1}, tabular(False)[0], steps=5)
    with pytest.raises(ValueError, match="is for average-reward problems"):
        run(gtd.differential_gq, {"alpha": 0.1}, problems.random_walk(), steps=5)
    with pytest.raises(ValueError, match="no average_reward"):
        _ = problems.random_walk().average_reward
    apart = tabular(False, transitions=np.tile(np.eye(4)[[1, 0, 3, 2], None], (1, 2, 1)))[0]
    with pytest.raises(ValueError, match="several closed sets"):
        run(gtd.differential_td, {"alpha": 0.1}, apart, steps=5)


@pytest.mark.release
def test_they_are_ranked_on_problems_of_their_own():
    ranking = gtd.rank(gtd.differential_gq, progress=False)
    assert ranking.algorithm.values.tolist() == ["differential_gq", "differential_td"]
    assert ranking.unstable.sel(family="differential_counterexample").values.tolist() == [0, 1]
    assert ranking.status[0].values.tolist() == ["ranked"] * 3
