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
            observation, state, _, *other_results = super().step_env(key, state, action, params)
            return observation, state, 1.0 * action, *other_results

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
            observation, *other_results = self._env.step(*arguments)
            return 2 * observation, *other_results

    with pytest.raises(ValueError, match=r"Doubled.*final_observation"):
        from_gymnax(Doubled(gymnax.make("CartPole-v1")[0]), discount=0.9, features=lambda x: x)


def stream(problem, steps=30):
    return gtd.experience(problem, jax.random.key(0), steps=steps)[0]


def short_pole():
    import gymnax

    env, params = gymnax.make("CartPole-v1")
    return env, params.replace(max_steps_in_episode=12)


class Forwarding:
    """A wrapper that has a `step` and nothing else."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self, *arguments):
        return self.inner.step(*arguments)


@needs_gymnax
def test_no_time_limit_lifts_the_one_inside_wrappers_and_leaves_the_environment_alone():
    import gymnax

    car, params = gymnax.make("MountainCar-v0")
    wrapped, params = Forwarding(Forwarding(car)), params.replace(max_steps_in_episode=10)
    t = stream(from_gymnax(wrapped, params, discount=0.9, time_limit=None))
    assert not t.truncated.any()
    np.testing.assert_array_equal(t.next_phi[:-1], t.phi[1:])
    assert stream(from_gymnax(wrapped, params, discount=0.9)).truncated.sum() == 3


@needs_gymnax
def test_a_wrapper_that_hides_the_time_limit_is_refused_where_returns_must_pass_it():
    env, params = short_pole()

    class Hiding(Forwarding):
        def step(self, *arguments):
            return env.step(*arguments)

    with pytest.raises(ValueError, match="time limit of Hiding"):
        from_gymnax(Hiding(env), params, discount=0.9, target=lambda x: [0.5, 0.5])


@needs_gymnax
def test_a_step_with_one_flag_needs_both_in_its_info():
    from gymnax.wrappers.compat import LegacyStepAPIWrapper

    class Uninformative(Forwarding):
        def step(self, *arguments):
            return *self.inner.step(*arguments)[:4], {}

    env, params = short_pole()
    legacy = LegacyStepAPIWrapper(env)
    actual, expected = (stream(from_gymnax(e, params, discount=0.9), 200) for e in (legacy, env))
    assert expected.truncated.any()
    assert not expected.discount.all()
    jax.tree.map(np.testing.assert_allclose, actual, expected)
    with pytest.raises(ValueError, match="terminated from truncated"):
        from_gymnax(Uninformative(legacy), params, discount=0.9)


@needs_gymnax
def test_discrete_observations_are_tabular_alone_and_in_a_dict():
    import gymnax
    from gymnax.environments import spaces

    class Labelled(Forwarding):
        def observation_space(self, params):
            return spaces.Dict({"cell": spaces.Discrete(16), "wind": spaces.Box(0, 1, (1,))})

        def reset(self, key, params):
            cell, state = self.inner.reset(key, params)
            return {"cell": cell, "wind": 0.5}, state

        def step(self, *arguments):
            cell, *other_results, info = self.inner.step(*arguments)
            final = {"cell": info["final_observation"], "wind": 0.5}
            return {"cell": cell, "wind": 0.5}, *other_results, {"final_observation": final}

    lake = gymnax.make("FrozenLake-misc")[0]
    cells = stream(from_gymnax(lake, discount=0.9, features=jnp.atleast_1d)).phi[:, 0].astype(int)
    one_hot = np.eye(16)[cells]
    np.testing.assert_array_equal(stream(from_gymnax(lake, discount=0.9)).phi.dense(), one_hot)
    labelled = stream(from_gymnax(Labelled(lake), discount=0.9)).phi
    np.testing.assert_array_equal(labelled, np.c_[one_hot, np.full(30, 0.5)])


@needs_gymnax
def test_an_environment_that_draws_its_layout_is_the_same_in_64_bits():
    single = stream(from_gymnax("DeepSea-bsuite", discount=0.9))
    with jax.enable_x64(True):
        double = stream(from_gymnax("DeepSea-bsuite", discount=0.9))
    np.testing.assert_array_equal(single.phi, double.phi)


@needs_gymnax
def test_a_discrete_observation_that_became_a_float_needs_features():
    import gymnax

    class AsFloat(Forwarding):
        def reset(self, key, params):
            cell, state = self.inner.reset(key, params)
            return 1.0 * cell, state

    with pytest.raises(ValueError, match=r"state_aggregation\(range\(16\)\)"):
        from_gymnax(AsFloat(gymnax.make("FrozenLake-misc")[0]), discount=0.9)
