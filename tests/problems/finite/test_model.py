import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import problems
from tests.helpers import mdp_arrays, near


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
    transitions, policy = np.eye(5)[[0, 2, 1, 4, 3], None], np.ones((5, 1))
    transitions[0, 0] = [0, 0.25, 0, 0.75, 0]
    problem = problems.from_arrays(transitions, 0, 1, policy, policy, np.eye(5), start=0)
    np.testing.assert_allclose(problem.visitation, [0, 0.125, 0.125, 0.375, 0.375])
    np.testing.assert_array_equal(problem.true_values, 0)
