"""Errors depend neither on the features' units nor on whether they are sparse."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax.errors import estimates
from tests.helpers import mdp_arrays, near, random_stream

UNITS = np.array([1e-8, 1, 1e8])


def test_exact_errors_and_the_fixed_point_keep_their_rank(x64):
    arrays = mdp_arrays()
    plain = gtd.problems.from_arrays(**arrays)
    scaled = gtd.problems.from_arrays(**arrays | {"features": arrays["features"] * UNITS})
    for problem in (scaled, gtd.problems.many_predictions([scaled])):
        theta = np.broadcast_to(1 / UNITS, problem.initial_weights.shape)
        assert gtd.metrics.rmspbe(problem, theta) == near(gtd.metrics.rmspbe(plain, np.ones(3)))
        np.testing.assert_allclose((problem.td_fixed_point * UNITS).ravel(), plain.td_fixed_point)


def test_dependent_features_give_the_shortest_fixed_point():
    arrays = mdp_arrays()
    arrays["features"][:, 2] = 1000 * arrays["features"][:, 0]
    theta = gtd.problems.from_arrays(**arrays).td_fixed_point
    assert theta[2] == near(1000 * theta[0])


@pytest.mark.parametrize("features", [3, 60], ids=["more samples", "more features"])
def test_estimates_match_their_definition_in_any_units_and_when_sparse(features, x64):
    rng, t = np.random.default_rng(0), random_stream()
    units, theta = rng.choice([1e-6, 1, 1e6], features), rng.normal(size=features)
    phi, following = (
        gtd.Sparse(rng.integers(features, size=(40, 4)), rng.normal(size=(40, 4)), features)
        for _ in "ab"
    )
    x = np.asarray(phi.dense())
    update = x.T @ (t.rho * (t.reward + t.discount * (following @ theta) - phi @ theta)) / 40
    expected = update @ np.linalg.pinv(x.T @ x / 40, rtol=1e-10) @ update
    scaled = [
        gtd.Sparse(sparse.indices, sparse.values * units[sparse.indices], features)
        for sparse in (phi, following)
    ]
    for pair in (scaled, [sparse.dense() for sparse in scaled]):
        errors = estimates.projected_estimates(t.replace(phi=pair[0], next_phi=pair[1]))
        assert errors["rmspbe"](theta / units) == near(expected)
        assert errors["neu"](theta / units) == near(np.sum((update * units) ** 2))


def test_sparse_features_never_become_dense():
    rng, size = np.random.default_rng(0), 2**20
    phi = gtd.Sparse(rng.integers(size, size=(400, 8)), np.ones((400, 8)), size)
    t = gtd.Transition(phi=phi, next_phi=phi, reward=np.ones(400), discount=0.5)
    table = jax.tree.map(lambda leaf: leaf[:40], phi)
    tracemalloc.start()
    errors = estimates.projected_estimates(t) | {
        "rmsve": estimates.value_estimate(phi, np.full(400, 2))
    }
    problem = gtd.problems.from_arrays(
        **mdp_arrays(states=40, features=table, rewards=1, discount=0.5)
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 8 * size  # a dense row for each of the 40 states would be twice this
    for name, at_zero in {"rmspbe": 1, "rmsve": 4}.items():
        for error in (errors[name], problem.error(name)):
            assert [error(jnp.zeros(size)), error(jnp.full(size, 0.25))] == pytest.approx(
                [at_zero, 0], abs=1e-5
            )
    np.testing.assert_allclose(table @ problem.td_fixed_point, 2, rtol=1e-5)
