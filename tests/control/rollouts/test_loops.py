"""The agents that learn from rollouts, in a loop of the caller's."""

import pickle

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import gtd_jax as gtd
from gtd_jax import deep, networks

KEY = jax.random.key(0)
NETWORK = networks.mlp([4])
SMALL = {"rollout": 8, "minibatches": 2}


def train(agent, params, envs, steps):
    """Returns the last state, and all transitions. Inactive ones have NaN for their numbers."""
    act, update = jax.jit(agent.act), jax.jit(agent.update)
    same_step = envs.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP
    x = envs.reset(seed=0)[0]
    state = agent.start(params, KEY, x, envs.single_action_space)
    active = np.ones(envs.num_envs, bool)
    history = []
    for key in jax.random.split(KEY, steps):
        actions, state = act(params, state, key, np.where(active[:, None], x, np.nan))
        observations, rewards, terminated, truncated, info = envs.step(np.nan_to_num(actions))
        ended = terminated | truncated
        next_x = observations.copy()
        if same_step and ended.any():
            next_x[ended] = np.stack(info["final_obs"][ended])
        t = gtd.Transition(
            phi=np.where(active[:, None], x, np.nan),
            action=actions,
            reward=np.where(active, rewards, np.nan),
            discount=np.where(terminated, 0.0, 0.99),
            next_phi=np.where(active[:, None], next_x, np.nan),
            truncated=truncated,
            active=active,
        )
        state = update(params, state, t)
        history.append(t)
        x = observations
        active = same_step | ~ended
    return state, jax.tree.map(lambda *rows: np.stack(rows), *history)


def vector(name, mode, copies=3, **options):
    keywords = {"autoreset_mode": mode}
    return gymnasium.make_vec(name, copies, "sync", vector_kwargs=keywords, **options)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize(
    ("agent", "hyper", "name"),
    [
        (deep.pqn(NETWORK, envs=3), SMALL, "CartPole-v1"),
        pytest.param(
            deep.gradient_ppo(NETWORK, envs=3),
            SMALL | {"sequence": 4},
            "Pendulum-v1",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_only_real_steps_of_a_gymnasium_vector_environment_count(agent, hyper, name, mode):
    params = agent.params(**hyper)
    state, t = train(agent, params, vector(name, mode, max_episode_steps=15), 64)
    assert t.truncated.any()
    assert (t.discount == 0).any() == (name == "CartPole-v1")
    assert t.active.all() == (mode == AutoresetMode.SAME_STEP)
    assert state.steps == state.scaling.returns.count == t.active.sum()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    assert state.optimizer["theta"][0].count == 8 * 4 * 2

    seen = np.concatenate([t.phi[t.active], t.next_phi[t.active & (t.discount > 0)]])
    seen = np.unique(seen, axis=0)
    moments = state.scaling.observations
    assert moments.count == len(seen)
    np.testing.assert_allclose(moments.deviation, seen.std(0, ddof=1), rtol=1e-4)


@pytest.mark.slow
def test_ppo_learns_in_a_gymnasium_vector_environment():
    agent = deep.ppo(networks.mlp([32]), envs=8)
    params = agent.params(alpha=3e-3, actor_alpha=3e-3, rollout=64, minibatches=8)
    t = train(agent, params, vector("CartPole-v1", AutoresetMode.NEXT_STEP, 8), 1500)[1]
    falls = (t.discount == 0).reshape(3, -1).sum(1)
    assert falls[-1] < 500 * 8 / 120 < falls[0]


@pytest.mark.parametrize("make", [deep.ppo, deep.pqn])
def test_actions_are_available_and_greedy_on_request(make):
    agent = make(NETWORK, envs=60)
    params = agent.params(**SMALL)
    x = {"b": np.ones((60, 2)), "a": np.zeros(60)}
    state = agent.start(params, KEY, x, 3)
    one = {"a": 0.0, "b": [1.0, 1.0]}
    scores = agent.predict(state, one) if make is deep.pqn else agent.policy(state, one).preferences
    worst, second, best = np.argsort(scores).tolist()
    mask = np.tile(np.arange(3) != best, (60, 1))
    act = jax.jit(lambda greedy: agent.act(params, state, KEY, x, available=mask, greedy=greedy))
    assert set(act(False)[0].tolist()) == {worst, second}
    actions, acted = act(True)
    assert set(actions.tolist()) == {second}
    t = gtd.Transition(phi=x, action=actions, reward=1, discount=0.9, next_phi=x)
    with pytest.raises(ValueError, match=r"Transition\.available is absent"):
        agent.update(params, acted, t)
    assert pickle.loads(pickle.dumps(state)).rollout.counts == state.rollout.counts


def test_epsilon_falls_with_the_steps_of_all_copies():
    agent = deep.pqn(NETWORK, envs=50)
    params = agent.params(epsilon=0, epsilon_steps=100, **SMALL)
    x = np.ones((50, 2))
    state = agent.start(params, KEY, x, 4)
    t = gtd.Transition(phi=x, action=np.zeros(50, int), reward=1, discount=0.9, next_phi=x)

    def step(state, _):
        return agent.update(params, state, t), agent.act(params, state, KEY, x)[0]

    actions = jax.lax.scan(step, state, length=3)[1]
    assert [len(set(row)) for row in actions.tolist()] == [4, 4, 1]


def test_learning_stays_a_branch_under_vmap():
    calls = []

    def schedule(count):
        jax.debug.callback(lambda: calls.append(1))
        return 1.0

    agent = deep.pqn(NETWORK, envs=None, schedule=schedule)
    params = agent.params(rollout=3, minibatches=1, epochs=1)
    x = jnp.ones(2)
    t = gtd.Transition(phi=x, action=0, reward=1, discount=0.9, next_phi=x)
    states = jax.vmap(lambda key: agent.start(params, key, x, 2))(jax.random.split(KEY))
    update = jax.jit(jax.vmap(lambda state, on: agent.update(params, state, t.replace(active=on))))
    for active in [True, False], [True, True]:
        states = update(states, np.array(active))
    jax.effects_barrier()
    assert not calls
    states = update(states, np.array([True, True]))
    jax.effects_barrier()
    assert calls
    assert states.optimizer["theta"][0].count.tolist() == [1, 0]


PPO = deep.ppo(NETWORK, envs=2)
X = np.ones((2, 3))
STEP = gtd.Transition(phi=X, action=np.zeros(2, int), reward=1, discount=1, next_phi=X)


def start(agent=PPO, x=X, actions=2, **hyper):
    return agent.start(agent.params(**hyper), KEY, x, actions)


def update(**changes):
    return PPO.update(PPO.params(), start(), STEP.replace(**changes))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: deep.ppo(networks.rtu(2)), "ppo does not apply to the recurrent network"),
        (lambda: deep.pqn(networks.frame_stack(2)), "pqn does not apply to the recurrent"),
        (lambda: deep.ppo([8]), "network must come from"),
        (lambda: deep.ppo(NETWORK, schedule=0.5), "schedule must be a function"),
        (lambda: deep.gradient_ppo(NETWORK, rule="td"), "unknown rule 'td'"),
        (lambda: start(minibatches=3), "minibatches=3 must divide the 512 transitions"),
        (lambda: start(deep.gradient_ppo(NETWORK), sequence=5), "sequence=5 must divide rollout"),
        (lambda: start(deep.gradient_ppo(NETWORK), minibatches=128), "the 64 sequences of 32"),
        (lambda: start(rollout=2**30), "Lower rollout"),
        (lambda: start(x=np.ones(3)), "made with envs=2"),
        (lambda: start(deep.pqn(NETWORK, envs=2), actions=gtd.Box(0, 1)), "Use gtd.deep.ppo"),
        (lambda: start(deep.pqn(NETWORK, envs=2), np.ones((2, 2, 3))), "no row of features"),
        (lambda: start(deep.ppo(networks.linear(), envs=2), np.arange(2)), "one whole number"),
        (lambda: jax.jit(PPO.start, static_argnums=3)(PPO.params(), KEY, X, 2), "sets shapes"),
        (lambda: PPO.update(PPO.params(epochs=1), start(), STEP), "started with epochs=4"),
        (lambda: PPO.predict(start(), X), "one observation at a time"),
        (lambda: update(reward=np.ones(3)), r"Transition.reward has shape \(3,\)"),
        (lambda: update(action=np.array([0, 2])), r"must lie in \[0, 1\]"),
        (lambda: update(action=np.zeros(2)), "must be an integer"),
        (lambda: update(action=None), "needs Transition.action"),
        (lambda: update(behaviour_prob=np.ones(2)), "only from the actions of its own act"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
