"""The verdict depends on the weights and on rewards that matter, and on nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import mdp_arrays, one_state, run, sweep, user_algorithm

WALK = gtd.problems.random_walk()


def test_infinity_in_other_state_or_in_a_metric_is_no_divergence():
    def update(params, state, t):
        return state._replace(theta=state.theta + jnp.minimum(t.reward, state.w))

    bounded = gtd.Algorithm(
        "bounded", gtd.hyperparameters(), lambda p, x: gtd.State(x, jnp.inf), update
    )
    logarithm = gtd.Metric(lambda problem, theta: jnp.log(abs(theta[0] - 2)), better="lower")
    outcome = run(bounded, {}, one_state(), steps=3, metrics=logarithm)
    assert not outcome.diverged
    assert outcome.metrics["metric"].tolist() == [0, -np.inf, 0]
    assert outcome.mean["metric"] == -np.inf


def test_the_verdict_is_the_same_whatever_is_measured():
    arguments = gtd.td, gtd.problems.baird(), {"alpha": np.linspace(0.02, 0.12, 30)}
    verdicts = [
        sweep(*arguments, seeds=1, steps=800, **options).diverged.values.ravel().tolist()
        for options in ({}, {"metrics": ["neu", "value"], "errors_at": "curve_points"})
    ]
    assert verdicts[0] == verdicts[1]
    assert 0 < sum(verdicts[0]) < 30


@pytest.mark.parametrize(
    "behaviour", [[0.5, 0.5, 0], [0.49, 0.5, 0.01]], ids=["never taken", "ratio 0"]
)
def test_a_penalty_that_reaches_no_value_hides_nothing(behaviour):
    moves = np.tile(np.eye(2)[[0, 1, 0]], (2, 1, 1))
    problem = gtd.problems.from_arrays(
        moves,
        [[0, 0, -1e12]] * 2,
        0.99,
        [behaviour] * 2,
        [1, 1],
        [[1.0], [2.0]],
        0,
        initial_weights=[1],
    )
    assert run(gtd.td, {"alpha": 0.1}, problem, steps=500).diverged


def test_the_verdict_does_not_depend_on_units():
    arrays = mdp_arrays(initial_weights=np.ones(3))
    for rewards, features in [(1e-9, 1), (1, 1e9), (1e9, 1e-9)]:
        scaled = {"rewards": arrays["rewards"] * rewards, "features": arrays["features"] * features}
        problem = gtd.problems.from_arrays(**arrays | scaled)
        verdicts = [
            run(gtd.td, {"alpha": a / features**2}, problem, steps=100).diverged for a in (0.1, 9)
        ]
        assert verdicts == [False, True]


def test_one_predictions_large_rewards_do_not_hide_anothers_divergence():
    members = [one_state(1e12, 0), one_state(1.0, 0)]
    push = gtd.from_parts("push", theta=lambda p, s, t, e: 1e8 * e.vector)
    assert not run(push, {"alpha": 1}, members[0], steps=1).diverged
    assert run(push, {"alpha": 1}, gtd.problems.many_predictions(members), steps=1).diverged


@pytest.mark.parametrize("length", [{"steps": 60}, {"episodes": 8}])
@pytest.mark.slow
def test_a_cell_that_overflows_leaves_the_gradients_of_the_others(length):
    def error(shared, alphas):
        algorithm = user_algorithm(lambda delta: shared[1] * delta)
        grid = gtd.run_grid(algorithm, WALK, {"alpha": alphas, "eta": shared[0]}, seeds=1, **length)
        return grid.mean["rmspbe"][0, 0]

    gradient = jax.jit(jax.grad(error))
    beside = [gradient(jnp.ones(2), jnp.array([0.1, other])) for other in (0.2, 1e30)]
    assert beside[0].all()
    np.testing.assert_allclose(*beside, rtol=1e-6)


def test_bad_experience_is_not_blamed_on_the_learner():
    class Counter:
        num_actions = 1

        def reset(self, key):
            return 0, 0

        def step(self, key, count, action):
            return count + 1, count + 1, 1.0, count == last, False

    last, features = 3, gtd.features.state_aggregation([0, 0, 1, 1])
    problem = gtd.problems.from_environment(Counter(), discount=0.9, features=features)
    assert not run(gtd.td, {"alpha": 0.1}, problem, steps=9, metrics="value").diverged
    last = 4
    with pytest.raises(ValueError, match="outside its groups"):
        sweep(gtd.td, problem, {"alpha": 0.1}, seeds=1, steps=9, metrics="value")
