"""The problem is the environment that was handed over, or it is refused by name."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv

import gtd_jax as gtd
from gtd_jax.problems import from_gymnasium, from_gymnax
from tests.helpers import near, needs_gymnax


def lake():
    return gym.make("FrozenLake-v1")


class Costly(FrozenLakeEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward - 0.1, *rest


class Tiring(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        state, reward, *rest = self.env.step(action)
        return state, reward - self.steps, *rest


class StartsElsewhere(FrozenLakeEnv):
    def reset(self, **options):
        super().reset(**options)
        self.s = 1
        return 1, {}


def test_rewards_and_actions_are_those_of_the_wrappers_and_subclasses():
    target = np.random.default_rng(0).dirichlet(np.ones(4), 16)
    plain = from_gymnasium(lake(), discount=0.9, target=target)
    scaled = gym.wrappers.TransformReward(lake(), lambda reward: 10 * reward)
    turned = gym.wrappers.TransformAction(scaled, lambda action: 3 - action, None)
    problem = from_gymnasium(turned, discount=0.9, target=target[:, ::-1])
    np.testing.assert_allclose(problem.true_values, 10 * plain.true_values)
    assert problem.time_limit == 100
    short = Costly(desc=["SFG"], is_slippery=False)
    assert from_gymnasium(short, discount=0.9, target=[2] * 3).start_value == near(-0.1 + 0.9 * 0.9)
    assert (
        from_gymnasium(gym.Wrapper(lake()), discount=0.9, target=target).identity == plain.identity
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Tiring(lake()), "Tiring.*more than the state"),
        (lambda: gym.wrappers.NormalizeReward(lake()), "NormalizeReward"),
        (lambda: gym.wrappers.StickyAction(lake(), 0.25), "StickyAction"),
        (lambda: gym.wrappers.TransformObservation(lake(), lambda s: s // 2, None), "observations"),
        (StartsElsewhere, "StartsElsewhere.*reset"),
    ],
)
def test_what_no_table_describes_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        from_gymnasium(make(), discount=0.9)


def test_spaces_may_start_anywhere():
    class Shifted(gym.Env):
        observation_space = gym.spaces.Discrete(2, start=5)
        action_space = gym.spaces.Discrete(3, start=-1)
        initial_state_distrib = (1.0, 0.0)

        def __init__(self):
            self.P = {
                s: {a: [(1.0, 6, (a + 1) * (s == 5), True)] for a in (-1, 0, 1)} for s in (5, 6)
            }

    assert from_gymnasium(Shifted(), discount=0.9, target=[2, 2]).start_value == 2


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
