"""The problem is the environment that was handed over, or it is refused by name."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv

from gtd_jax.problems import from_gymnasium
from tests.helpers import near


def lake():
    return gym.make("FrozenLake-v1")


class Costly(FrozenLakeEnv):
    def step(self, action):
        state, reward, *flags_and_info = super().step(action)
        return state, reward - 0.1, *flags_and_info


class Tiring(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        state, reward, *flags_and_info = self.env.step(action)
        return state, reward - self.steps, *flags_and_info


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
