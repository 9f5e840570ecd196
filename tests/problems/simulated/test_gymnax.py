import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax.problems import from_gymnax
from tests.helpers import near, needs_gymnax


@needs_gymnax
def test_a_time_limit_above_gymnax_own():
    car = from_gymnax("MountainCar-v0", discount=0.9, features=lambda x: x, time_limit=300)
    assert np.flatnonzero(gtd.experience(car, jax.random.key(0), steps=650)[1]).tolist() == [
        299,
        599,
    ]


@needs_gymnax
def test_returns_past_the_time_limit_see_the_same_observations():
    from gymnax.environments.bsuite.discounting_chain import DiscountingChain

    class PaysAction(DiscountingChain):
        def step_env(self, key, state, action, params):
            observation, state, _, *rest = super().step_env(key, state, action, params)
            return observation, state, 1.0 * action, *rest

    def late(observation):  # its second entry is the time, as a share of the limit
        return jax.nn.one_hot((observation[1] >= 0.5).astype(int), 2)

    problem = from_gymnax(
        PaysAction(2), discount=0.5, features=lambda x: jnp.ones(1), target=late, samples=2000
    )
    values = 2 * 0.5 ** np.maximum(50 - np.arange(100), 0)
    assert gtd.metrics.rmsve(problem, [0]) == near(np.sqrt(np.mean(values**2)), rel=0.05)


@needs_gymnax
@pytest.mark.parametrize("name", ["FourRooms-misc", "MetaMaze-misc"])
def test_an_environment_that_was_made_in_64_bits(name, x64):
    problem = from_gymnax(name, discount=0.9, features=lambda x: x.ravel())
    assert np.ptp(gtd.experience(problem, jax.random.key(0), steps=20)[0].phi, axis=0).any()


@needs_gymnax
def test_a_wrapper_that_forgets_the_final_observation_is_refused():
    import gymnax.wrappers

    class Doubled(gymnax.wrappers.purerl.GymnaxWrapper):
        def step(self, *arguments):
            observation, *rest = self._env.step(*arguments)
            return 2 * observation, *rest

    with pytest.raises(ValueError, match=r"Doubled.*final_observation"):
        from_gymnax(Doubled(gymnax.make("CartPole-v1")[0]), discount=0.9, features=lambda x: x)
