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


class PaysMoreAtTheGoal(FrozenLakeEnv):
    def step(self, action):
        state, reward, *flags_and_info = super().step(action)
        return state, 2 * reward, *flags_and_info


class Shaped(gym.RewardWrapper):
    def reward(self, reward):
        return reward + (self.unwrapped.s == 14)


class Penalty(gym.RewardWrapper):
    def reward(self, reward):
        return reward - 0.1


class Corridor(gym.Env):
    """Its own code follows its table, but for the terminal state, which no step leaves."""

    observation_space = gym.spaces.Discrete(3)
    action_space = gym.spaces.Discrete(1)
    initial_state_distrib = (1.0, 0.0, 0.0)

    def __init__(self):
        self.P = [[[(1.0, 1, 1, False)]], [[(1.0, 2, 1, True)]], [[(1.0, 2, 0, True)]]]

    def reset(self, seed=None):
        self.s = 0
        return 0, {}

    def step(self, action):
        self.s += 1
        return self.s, 1, self.s == 2, False, {}


def rarely_noisy(env):
    generator = np.random.default_rng(0)
    return gym.wrappers.TransformReward(env, lambda reward: reward + (generator.random() < 0.01))


class StartsElsewhere(FrozenLakeEnv):
    def reset(self, **options):
        super().reset(**options)
        self.s = 1
        return 1, {}


def test_rewards_and_actions_are_those_of_the_wrappers():
    target = np.random.default_rng(0).dirichlet(np.ones(4), 16)
    plain = from_gymnasium(lake(), discount=0.9, target=target)
    scaled = gym.wrappers.TransformReward(lake(), lambda reward: 10 * reward)
    turned = gym.wrappers.TransformAction(scaled, lambda action: 3 - action, None)
    problem = from_gymnasium(turned, discount=0.9, target=target[:, ::-1])
    np.testing.assert_allclose(problem.true_values, 10 * plain.true_values)
    assert problem.time_limit == 100
    assert from_gymnasium(Corridor(), discount=0.5).start_value == near(1.5)
    assert (
        from_gymnasium(gym.Wrapper(lake()), discount=0.9, target=target).identity == plain.identity
    )


def test_wrappers_apply_in_their_order():
    def right(env):
        return gym.wrappers.TransformAction(env, lambda action: action + 1, gym.spaces.Discrete(2))

    short = FrozenLakeEnv(desc=["SFG"], is_slippery=False)
    env = gym.wrappers.TransformReward(right(Penalty(short)), lambda reward: 10 * reward)
    env = gym.wrappers.TransformAction(env, lambda action: 1 - action, None)
    assert from_gymnasium(env, discount=0.9, target=[0] * 3).start_value == near(-1 + 0.9 * 9)


def test_changes_that_are_written_into_the_table_count():
    env = FrozenLakeEnv(desc=["SFG"], is_slippery=False)
    for row in env.unwrapped.P.values():
        for action, outcomes in row.items():
            row[action] = [(p, state, reward - 0.1, end) for p, state, reward, end in outcomes]
    assert from_gymnasium(env, discount=0.9, target=[2] * 3).start_value == near(-0.1 + 0.9 * 0.9)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Tiring(lake()), "Tiring.*env.unwrapped.P"),
        (lambda: Shaped(lake()), "Shaped: its reward depends on more"),
        (lambda: rarely_noisy(lake()), "its reward depends on more"),
        (Costly, "Costly.*which P does not list"),
        (lambda: PaysMoreAtTheGoal(desc=["S" + 40 * "F" + "G", 42 * "H"]), "state 40 gave"),
        (lambda: gym.wrappers.NormalizeReward(lake()), "NormalizeReward"),
        (lambda: gym.wrappers.StickyAction(lake(), 0.25), "StickyAction"),
        (lambda: gym.wrappers.TransformObservation(lake(), lambda s: s // 2, None), "Observation"),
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
