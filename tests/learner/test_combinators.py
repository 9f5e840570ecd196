import dataclasses

import jax
import numpy as np
import optax
import pytest

import gtd_jax as gtd
from tests.helpers import (
    ALGORITHMS,
    mdp_arrays,
    near,
    random_stream,
    replay,
    rows,
    some_params,
    sweep,
    user_algorithm,
)

THETA = np.array([0.3, -0.2, 0.5, 0.1])
WITH_DIRECTIONS = {
    k: v for k, v in ALGORITHMS.items() if v.parts and not v.parts.trace.holds_step_size
}


def theta_after(algorithm, stream=None, **hyper):
    stream = random_stream() if stream is None else stream
    return replay(algorithm, some_params(algorithm, **hyper), THETA, stream).theta


@pytest.mark.parametrize("algorithm", WITH_DIRECTIONS.values(), ids=WITH_DIRECTIONS)
def test_sgd_changes_nothing(algorithm, x64):
    with_sgd = gtd.with_optimizer(algorithm, optax.sgd)
    np.testing.assert_allclose(theta_after(with_sgd), theta_after(algorithm), atol=1e-13)


def test_adagrad_keeps_an_accumulator_per_weight_vector(x64):
    theta, w, sums = THETA, np.zeros(4), np.zeros((2, 4))
    for t in rows(random_stream()):
        delta = t.reward + theta @ (t.discount * t.next_phi - t.phi)
        main = t.rho * (delta * t.phi - t.discount * (t.phi @ w) * t.next_phi)
        directions = np.stack([main, (t.rho * delta - t.phi @ w) * t.phi])
        sums += directions**2
        steps = directions / np.sqrt(sums + 1e-7)
        theta, w = theta + 0.05 * steps[0], w + 0.05 * 0.7 * steps[1]
    algorithm = gtd.with_optimizer(gtd.tdc, optax.adagrad, initial_accumulator_value=0.0)
    np.testing.assert_allclose(theta_after(algorithm, lam=None), theta, atol=1e-12)


def test_a_schedule_multiplies_the_step_sizes(x64):
    stops = optax.piecewise_constant_schedule(1.0, {20: 0.0})
    first_half = jax.tree.map(lambda x: x[:20], random_stream())
    scheduled = gtd.with_optimizer(gtd.tdc, optax.sgd, schedule=stops)
    np.testing.assert_allclose(theta_after(scheduled), theta_after(gtd.tdc, first_half), atol=1e-13)


def test_an_optimised_algorithm_sweeps_like_any_other():
    algorithm, problem = gtd.with_optimizer(gtd.tdrc, optax.adam), gtd.problems.random_walk()
    result = sweep(algorithm, problem, {"alpha": [0.01, 0.03], "eta": [1, 2]}, seeds=2, steps=200)
    run = gtd.run(
        algorithm, algorithm.params(alpha=0.03, eta=2), problem, jax.random.key(1), steps=200
    )
    assert result.rmspbe_mean.sel(alpha=0.03, eta=2, seed=1) == near(run.mean["rmspbe"], rel=1e-4)


@pytest.mark.parametrize(
    "name", ["gtd", "hybrid_gq", "tdgq", "double_factored_gq", "true_online_tdc"]
)
def test_regularize_acts_through_reg_alone(name, x64):
    algorithm, regularized = ALGORITHMS[name], gtd.regularize(ALGORITHMS[name])
    np.testing.assert_allclose(
        theta_after(regularized, reg=0.0), theta_after(algorithm), atol=1e-13
    )
    assert np.abs(theta_after(regularized) - theta_after(algorithm)).max() > 1e-5


@pytest.mark.parametrize("name", ["gq", "hybrid_gq", "factored_gq", "double_factored_gq", "tdgq"])
def test_regularize_leaves_the_solution_where_it_is(name):
    problem = gtd.problems.from_arrays(**mdp_arrays(action_values=True))
    verdict = gtd.exact.stability(gtd.regularize(ALGORITHMS[name]), {"alpha": 0.1}, problem)
    np.testing.assert_allclose(verdict.fixed_point, problem.td_fixed_point, atol=1e-9)


def test_combinators_commute(x64):
    composed = gtd.regularize(gtd.recompute_td_error(gtd.with_optimizer(gtd.tdgq, optax.rmsprop)))
    other = gtd.with_optimizer(gtd.recompute_td_error(gtd.regularize(gtd.tdgq)), optax.rmsprop)
    np.testing.assert_array_equal(theta_after(composed), theta_after(other))


def test_a_users_parts_compose(x64):
    def theta(params, state, t, e):
        return (
            gtd.td_error(state.theta, t) * e.vector - (e.vector @ state.w) * t.discount * t.next_phi
        )

    def w(params, state, t, e):
        return gtd.td_error(state.theta, t) * e.vector - (t.phi @ state.w) * t.phi

    mine = gtd.regularize(gtd.from_parts("mine", theta=theta, w=w))
    np.testing.assert_allclose(theta_after(mine), theta_after(gtd.tdrc, lam=None), atol=1e-13)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: gtd.recompute_td_error(gtd.td), "no secondary"),
        (lambda: gtd.regularize(gtd.etd), "no secondary"),
        (lambda: gtd.regularize(gtd.tdrc), "already"),
        (lambda: gtd.recompute_td_error(gtd.recompute_td_error(gtd.gq)), "already"),
        (lambda: gtd.recompute_td_error(gtd.proximal_gtd2), "already"),
        (lambda: gtd.recompute_td_error(user_algorithm()), "opaque"),
        (lambda: gtd.regularize(dataclasses.replace(gtd.gq, update=gtd.gq2.update)), "opaque"),
        (lambda: gtd.regularize(gtd.horde(gtd.gq)), "opaque"),
        (lambda: gtd.with_optimizer(gtd.lstd, optax.sgd), "lstd"),
        (lambda: gtd.with_optimizer(gtd.true_online_tdc, optax.sgd), "no separate direction"),
        (lambda: gtd.with_optimizer(gtd.td, optax.adam(0.1)), "learning_rate"),
        (lambda: gtd.with_optimizer(gtd.td, optax.lbfgs), "lbfgs"),
        (lambda: gtd.horde(gtd.horde(gtd.td)), "already"),
        (lambda: gtd.agent(gtd.etd), "action values"),
    ],
)
def test_senseless_combinations_are_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


@pytest.mark.parametrize("optimizer", [optax.adam, optax.amsgrad, optax.lamb])
def test_a_gradient_passes_through_an_optimiser_while_nothing_has_been_learned(optimizer, x64):
    algorithm = gtd.with_optimizer(gtd.tdc, optimizer)
    stream, _ = gtd.experience(gtd.problems.random_walk(), jax.random.key(0), steps=40)
    assert not stream.reward[:5].any()

    @jax.jit
    @jax.value_and_grad
    def total(alpha):
        return replay(algorithm, algorithm.params(alpha=alpha), np.zeros(5), stream).theta.sum()

    assert total(0.02)[1] == near((total(0.02 + 1e-7)[0] - total(0.02 - 1e-7)[0]) / 2e-7, rel=1e-4)
