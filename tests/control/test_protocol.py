"""What every built-in agent does with `active`, masks and `greedy`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax.tracing.dtypes import with_raw_keys

KEY, NET = jax.random.key(0), gtd.networks.mlp([4])
ROWS, VECTOR = np.eye(3), np.array([1.0, -1.0])
AGENTS = {
    "q_learning": (gtd.agents.q_learning, ROWS, {"lam": 0.5}),
    "sarsa": (gtd.agent(gtd.sarsa), ROWS, {}),
    "replay": (gtd.agent(gtd.with_replay(gtd.td, 2, 2)), ROWS, {}),
    "qrc": (gtd.deep.qrc(NET), VECTOR, {}),
    "stream_ac": (gtd.deep.stream_ac(NET), VECTOR, {}),
}
each_agent = pytest.mark.parametrize("name", AGENTS)
MASK = np.array([True, False, True])


def started(name, **keywords):
    agent, x, hyper = AGENTS[name]
    params = agent.params(alpha=0.5, **hyper)
    t = gtd.Transition(phi=x, action=0, reward=1.0, discount=0.9, next_phi=-x)
    return agent, params, agent.start(params, KEY, x, 3, **keywords), t


@pytest.mark.slow
@each_agent
def test_an_inactive_step_is_as_if_it_had_not_been(name):
    agent, params, first, t = started(name)
    rewards = jnp.array([1.0, 2, 3, jnp.nan, 4])

    def after(rewards):
        def step(state, reward):
            active = ~jnp.isnan(reward)
            return agent.update(params, state, t.replace(reward=reward, active=active)), None

        return with_raw_keys(jax.lax.scan(step, first, rewards)[0])

    skipped = after(rewards)
    chex.assert_trees_all_close(skipped, after(jnp.delete(rewards, 3)), rtol=1e-5)
    with pytest.raises(AssertionError):
        chex.assert_trees_all_close(skipped.theta, first.theta)


@pytest.mark.parametrize("learner", [gtd.td, gtd.lstd], ids=["parts", "opaque"])
def test_a_learner_learns_nothing_from_an_inactive_step(learner):
    params = learner.params(**{"alpha": 0.5} if learner is gtd.td else {})
    state = learner.init(params, jnp.zeros(2))
    t = gtd.Transition(phi=[1.0, 0], reward=1.0, discount=0.9, next_phi=[0.0, 1])
    assert not learner.update(params, state, t.replace(active=False)).theta.any()
    assert learner.update(params, state, t.replace(active=True)).theta.any()


@pytest.mark.slow
@each_agent
def test_a_mask_in_act_or_a_promised_one_must_be_in_the_transition(name):
    agent, params, state, t = started(name)
    act, update = jax.jit(agent.act), jax.jit(agent.update)
    update(params, act(params, state, KEY, t.phi)[1], t)  # an earlier trace must not answer
    _, acted = act(params, state, KEY, t.phi, available=MASK)
    for masked in acted, started(name, masks=True)[2]:
        with pytest.raises(ValueError, match=r"Transition\.available is absent"):
            update(params, masked, t)
    whole = t.replace(available=MASK, next_available=MASK, active=True)
    assert jax.tree.structure(update(params, acted, whole)) == jax.tree.structure(state)


@each_agent
def test_with_promised_masks_act_alone_can_be_scanned(name):
    agent, params, state, t = started(name, masks=True)

    def step(state, key):
        return agent.act(params, state, key, t.phi, available=MASK)[::-1]

    assert MASK[jax.lax.scan(step, state, jax.random.split(KEY, 20))[1]].all()


@pytest.mark.slow
@each_agent
def test_a_greedy_act_takes_the_best_available_action_even_if_the_flag_is_traced(name):
    agent, params, state, t = started(name)
    state = agent.update(params, state, t.replace(truncated=True))  # or Sarsa would be committed
    is_actor = name == "stream_ac"
    scores = agent.policy(state, t.phi).probabilities if is_actor else agent.predict(state, t.phi)
    keys, best = jax.random.split(KEY, 200), int(scores.argmax())

    def actions(greedy, **mask):
        act = functools.partial(agent.act, params, state, greedy=greedy, **mask)
        return jax.vmap(lambda key: act(key, t.phi)[0])(keys)

    assert set(actions(True).tolist()) == set(jax.jit(actions)(True).tolist()) == {best}
    np.testing.assert_array_equal(jax.jit(actions)(False), actions(False))
    assert len(set(actions(False).tolist())) == 3
    assert best not in actions(True, available=np.arange(3) != best)
