import jax
import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import (
    near,
    user_algorithm,
    walk,
)


def test_episodes_are_measured_at_their_ends():
    params, key = gtd.gq.params(alpha=0.2), jax.random.key(1)
    ends = np.flatnonzero(gtd.experience(walk(), key, steps=1000)[1])[:50]
    by_steps = gtd.run(gtd.gq, params, walk(), key, steps=int(ends[-1]) + 1)
    by_episodes = gtd.run(gtd.gq, params, walk(), key, episodes=50)
    np.testing.assert_allclose(
        by_episodes.metrics["rmspbe"], by_steps.metrics["rmspbe"][ends], atol=1e-6
    )
    np.testing.assert_allclose(by_episodes.state.theta, by_steps.state.theta, atol=1e-6)
    assert by_episodes.mean["rmspbe"] == near(by_episodes.metrics["rmspbe"].mean(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"steps": 80}, {"episodes": 8}])
def test_run_works_under_jit_vmap_and_grad(length, x64):
    def error(params, problem, key):
        return gtd.run(gtd.gq, params, problem, key, **length).metrics["rmspbe"].mean()

    keys, problem = jax.random.split(jax.random.key(0), 2), walk("dependent", target=0.2)
    both = jax.jit(jax.vmap(jax.value_and_grad(error), (None, None, 0)))
    _, gradient = both(gtd.gq.params(alpha=0.1), problem, keys)
    higher, lower = (both(gtd.gq.params(alpha=0.1 + h), problem, keys)[0] for h in (1e-6, -1e-6))
    np.testing.assert_allclose(gradient.alpha, (higher - lower) / 2e-6, rtol=1e-6)


def test_a_gradient_reaches_what_an_update_closes_over():
    def error(gain):
        algorithm = user_algorithm(lambda delta: gain * delta)
        return gtd.run(algorithm, {"alpha": 0.1}, walk(), jax.random.key(0), steps=30).mean[
            "rmspbe"
        ]

    assert jax.grad(error)(1.0) == near((error(1.01) - error(0.99)) / 0.02, rel=0.01)
