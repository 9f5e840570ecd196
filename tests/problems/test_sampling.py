import jax
import numpy as np
from jax.extend.random import threefry_2x32

from gtd_jax import problems
from gtd_jax.numerics.random_bits import threefry
from gtd_jax.problems import sampling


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
    ours = np.concatenate(threefry(jax.numpy.asarray(key), counter[:10], counter[10:]))
    np.testing.assert_array_equal(ours, threefry_2x32(key, counter))


def test_impossible_outcomes_are_never_drawn():
    chances = np.array([0, 0.3, 0, 0.7, 0])
    for word in np.uint32([0, 2**31, 2**32 - 1]):
        assert sampling.draw(sampling.tails(chances), word) in (1, 3)
        assert sampling.draw_from(chances, word) in (1, 3)
