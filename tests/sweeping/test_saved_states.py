import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import deep, networks
from gtd_jax.tracing.dtypes import with_raw_keys

X = jnp.array([0.5, -1.0])
AGENTS = [
    deep.stream_ac(networks.rtu(2)),
    deep.dqn(networks.mlp([3])).with_defaults(alpha=0.1),
    deep.ppo(networks.mlp([3]), envs=None).with_defaults(rollout=3, minibatches=1),
]


def assert_same(found, expected):
    found, expected = map(with_raw_keys, (found, expected))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: agent.name)
def test_a_loaded_agent_is_the_saved_one(agent, tmp_path):
    params = agent.params()

    @jax.jit
    def step(state, x):
        action, state = agent.act(params, state, jax.random.key(2), x)
        t = gtd.Transition(phi=x, action=action, reward=1.0, discount=0.9, next_phi=-x)
        return agent.update(params, state, t)

    start = jax.jit(lambda seed: agent.start(params, jax.random.key(seed), X, 3))
    state = step(step(start(0), X), -X)
    gtd.save_state(state, tmp_path / "agent.nc")
    loaded = gtd.load_state(tmp_path / "agent.nc", like=start(1))
    assert_same(loaded, state)
    assert_same(step(loaded, X), step(state, X))


def test_any_pytree_of_arrays_keeps_its_dtypes(tmp_path):
    state = {
        "a/b c": jnp.ones(2, jnp.bfloat16),
        "key": jax.random.key(3),
        "none": jnp.zeros((0, 2)),
    }
    state |= {"mean": jnp.float32(0.5), "flags": jnp.array([True, False])}
    gtd.save_state(state, tmp_path / "state.nc")
    assert_same(gtd.load_state(tmp_path / "state.nc", like=state | {"mean": 0}), state)


def test_what_does_not_fit_is_refused(tmp_path, td):
    path = tmp_path / "state.nc"
    params = gtd.tdc.params(alpha=0.1)
    gtd.save_state(gtd.tdc.init(params, X), path)
    with pytest.raises(ValueError, match=r"state.theta of shape \(2,\).*Make `like` with"):
        gtd.load_state(path, like=gtd.tdc.init(params, jnp.ones(3)))
    with pytest.raises(ValueError, match=r"has no state\.w"):
        gtd.load_state(path, like=gtd.State(X))
    with pytest.raises(ValueError, match=r"use gtd\.save"):
        gtd.save_state(td, path)
    gtd.save(td, path)
    with pytest.raises(ValueError, match=r"not written by gtd\.save_state"):
        gtd.load_state(path, like=gtd.State(X))
