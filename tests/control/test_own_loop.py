"""Agents that are driven by a loop of the user's own."""

import pickle

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gtd_jax as gtd
from experiments.workloads import CartPole

KEY = jax.random.key(0)
NETWORK = gtd.networks.mlp([8])
ROWS = np.eye(6).reshape(2, 3, 6)  # two states with three actions each, tabular


def python_loop(agent, params, env, features, steps, discount):
    """The returns of the episodes, from nothing but `start`, `act` and `update`."""
    act, update = jax.jit(agent.act), jax.jit(agent.update)
    keys = jax.random.split(KEY, steps + 1)
    x = features(env.reset(seed=0)[0])
    state, returns = agent.start(params, keys[0], x, actions=env.action_space.n), [0.0]
    for key in keys[1:]:
        action, state = act(params, state, key, x)
        observation, reward, terminated, truncated, _ = env.step(int(action))
        transition = gtd.Transition(
            phi=x,
            action=action,
            reward=reward,
            discount=0.0 if terminated else discount,
            next_phi=features(observation),
            truncated=truncated,
        )
        state, x = update(params, state, transition), transition.next_phi
        returns[-1] += reward
        if terminated or truncated:
            x = features(env.reset()[0])
            returns.append(0.0)
    return returns[:-1], state


def scanned_loop(agent, params, env, features, steps, discount, time_limit=200):
    """The lengths of the episodes, from a hand-written `lax.scan`."""

    def step(carry, key):
        state, env_state, x, length = carry
        to_act, to_step, to_reset = jax.random.split(key, 3)
        action, state = agent.act(params, state, to_act, features(x))
        env_state, next_x, reward, terminated, _ = env.step(to_step, env_state, action)
        truncated = length + 1 == time_limit
        transition = gtd.Transition(
            phi=features(x),
            action=action,
            reward=reward,
            discount=jnp.where(terminated, 0, discount),
            next_phi=features(next_x),
            truncated=truncated,
        )
        ended, state = terminated | truncated, agent.update(params, state, transition)
        after = jax.tree.map(
            lambda fresh, old: jnp.where(ended, fresh, old),
            (*env.reset(to_reset), 0),
            (env_state, next_x, length + 1),
        )
        return (state, *after), ended * (length + 1)

    env_state, x = env.reset(KEY)
    state = agent.start(params, KEY, features(x), actions=env.num_actions)
    lengths = lax.scan(step, (state, env_state, x, 0), jax.random.split(KEY, steps))[1]
    return np.asarray(lengths)[np.asarray(lengths) > 0]


class Corridor:
    """Ten cells with the goal at the right end. A step costs 1."""

    num_actions = 2

    def reset(self, key):
        return jnp.int32(0), jnp.int32(0)

    def step(self, key, cell, action):
        cell = jnp.maximum(cell + 2 * action - 1, 0)
        return cell, cell, -1.0, cell == 9, False


@pytest.mark.slow
def test_q_learning_finds_the_shortest_path_in_gymnasiums_cliff_walking():
    agent, table = gtd.agents.q_learning, np.eye(48 * 4, dtype=np.float32).reshape(48, 4, -1)
    env = gymnasium.make("CliffWalking-v1")
    _, state = python_loop(agent, agent.params(alpha=0.5), env, table.__getitem__, 10_000, 1.0)
    assert agent.predict(state, table[36]).max() == pytest.approx(-13, abs=0.1)


@pytest.mark.release
def test_qrc_balances_gymnasiums_cartpole():
    agent = gtd.deep.qrc(gtd.networks.mlp([32, 32]))
    params, env = agent.params(alpha=3e-3), gymnasium.make("CartPole-v1")
    returns, _ = python_loop(agent, params, env, np.asarray, 40_000, 0.99)
    assert np.mean(returns[:20]) < 40
    assert np.mean(returns[-20:]) > 150


@pytest.mark.slow
def test_qrc_balances_a_pole_in_a_scan():
    agent = gtd.deep.qrc(gtd.networks.mlp([32, 32]))
    lengths = scanned_loop(agent, agent.params(alpha=3e-3), CartPole(), jnp.asarray, 40_000, 0.99)
    assert lengths[:20].mean() < 40
    assert lengths[-20:].mean() > 150


@pytest.mark.parametrize(
    ("agent", "hyper"),
    [
        (gtd.agents.q_learning, {"alpha": 0.5}),
        (gtd.agent(gtd.sarsa), {"alpha": 0.3}),
        (gtd.agent(gtd.with_replay(gtd.td, 200, 8), target=gtd.policies.greedy), {"alpha": 0.9}),
    ],
    ids=["q_learning", "sarsa", "replay"],
)
def test_linear_agents_learn_in_a_scan_from_sparse_features(agent, hyper):
    features = gtd.features.per_action(gtd.features.state_aggregation(np.arange(10)), 2)
    lengths = scanned_loop(agent, agent.params(**hyper), Corridor(), features, 4000, 1.0)
    assert 9 <= lengths[-30:].mean() < 12


def started(agent, observation=ROWS[0], **hyper):
    params = agent.params(**{"alpha": 0.5} | hyper)
    return params, agent.start(params, KEY, observation, actions=3)


def step_from(action, **fields):
    given = {"phi": ROWS[0], "next_phi": ROWS[1], "reward": 1.0, "discount": 0.5}
    return gtd.Transition(**given | fields, action=action)


def test_one_update_of_q_learning_by_hand():
    agent, weights = gtd.agents.q_learning, [0, 1, 0, 4, 8, 6]
    params = agent.params(alpha=0.5)
    state = agent.start(params, KEY, ROWS[0], actions=3, weights=weights)
    np.testing.assert_allclose(agent.update(params, state, step_from(1)).theta, [0, 3, 0, 4, 8, 6])
    masked = step_from(1, next_available=[1, 0, 1])
    np.testing.assert_allclose(agent.update(params, state, masked).theta, [0, 2.5, 0, 4, 8, 6])


def test_a_policy_that_is_given_is_not_replaced():
    agent = gtd.agents.q_learning
    params, state = started(agent)
    state = state._replace(theta=jnp.array([0.0, 1, 0, 4, 8, 6]))
    assert agent.update(params, state, step_from(1, next_policy=[1.0, 0, 0])).theta[1] == 2


def test_actions_follow_the_policy_even_from_consecutive_seeds_and_avoid_masked_ones():
    agent = gtd.agents.q_learning
    params, state = started(agent, epsilon=0.6)
    state, keys = state._replace(theta=jnp.eye(6)[2]), jax.vmap(jax.random.key)(jnp.arange(4000))

    def shares(**mask):
        actions = jax.vmap(lambda key: agent.act(params, state, key, ROWS[0], **mask)[0])(keys)
        return np.bincount(actions, minlength=3) / len(keys)

    np.testing.assert_allclose(shares(), [0.2, 0.2, 0.6], atol=0.03)
    assert shares(available=[True, True, False])[2] == 0


@pytest.mark.slow
def test_sarsa_takes_the_action_that_it_learned_from_but_not_in_a_new_episode():
    agent = gtd.agent(gtd.sarsa)
    params, state = started(agent, epsilon=1, alpha=1)
    state = state._replace(theta=jnp.array([0.0, 0, 0, 0, 2, 4]))  # so θ[0] becomes 1 + a′

    @jax.vmap
    def learned_and_taken(key, ending):
        first, second = jax.random.split(key)
        acted = agent.act(params, state, first, ROWS[0])[1]
        after = agent.update(params, acted, step_from(0, truncated=ending))
        return after.theta[0] - 1, agent.act(params, after, second, ROWS[1])[0]

    keys = jax.random.split(KEY, 300)
    learned, taken = learned_and_taken(keys, jnp.zeros(300, bool))
    np.testing.assert_array_equal(learned, taken)
    assert set(taken.tolist()) == {0, 1, 2}
    learned, taken = learned_and_taken(keys, jnp.ones(300, bool))
    assert 0.2 < np.mean(learned == taken) < 0.45


def test_q_learning_chooses_after_its_update():
    agent = gtd.agents.q_learning
    params, state = started(agent, epsilon=0)
    state = state._replace(theta=jnp.array([1.0, 0.5, 0, 0, 0, 0]))
    state = agent.update(params, state, step_from(0, next_phi=ROWS[0], reward=-9.0))
    assert agent.act(params, state, KEY, ROWS[0])[0] == 1


def test_epsilon_falls_with_the_number_of_updates():
    agent = gtd.agent(gtd.td, gtd.policies.decaying_epsilon_greedy)
    params, state = started(agent, epsilon=0, epsilon_steps=2)
    actions = jax.vmap(lambda state, key: agent.act(params, state, key, ROWS[0])[0], (None, 0))
    keys, shares = jax.random.split(KEY, 1000), []
    for _ in range(3):
        state = state._replace(theta=jnp.eye(6)[2])
        shares.append(np.mean(actions(state, keys) == 2))
        state = agent.update(params, state, step_from(0))
    np.testing.assert_allclose(shares, [1 / 3, 2 / 3, 1], atol=0.05)


EVERY_KIND = {
    "linear": (gtd.agents.hybrid_greedy_gq, ROWS),
    "linear with replay": (gtd.agent(gtd.with_replay(gtd.tdc, 8, 2)), ROWS),
    "least squares on sparse features": (gtd.agent(gtd.lstd), None),
    "traces": (gtd.deep.qrc(NETWORK), np.eye(2)),
    "replay of images": (gtd.deep.dqn(NETWORK), np.arange(8, dtype=np.uint8).reshape(2, 2, 2)),
    "a network on action features": (gtd.deep.replay_qrc(NETWORK), [*map(gtd.PerAction, ROWS)]),
    "parts of a dict": (
        gtd.deep.stream_q(NETWORK),
        [{"a": 1.0, "b": [2, 3]}, {"a": 0.0, "b": [1, 1]}],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "observations"), EVERY_KIND.values(), ids=EVERY_KIND)
def test_the_state_keeps_its_form_and_nothing_after_a_termination_counts(agent, observations):
    if observations is None:
        observations = [gtd.Sparse(np.arange(3)[:, None] + k, np.ones((3, 1)), 6) for k in (0, 3)]
    params = agent.params(**{"alpha": 0.1} if "alpha" in agent.hyper else {})
    state = agent.start(params, KEY, observations[0], actions=3)

    @jax.jit
    def step(next_phi, next_available):
        action, acted = agent.act(params, state, KEY, observations[0], available=[0, 1, 1])
        fields = {"phi": observations[0], "next_phi": next_phi, "discount": 0}
        t = step_from(action, **fields, available=[0, 1, 1], next_available=next_available)
        return agent.update(params, acted, t)

    def spoilt(leaf):
        return leaf * np.nan if np.asarray(leaf).dtype.kind == "f" else leaf

    plain = step(observations[1], np.ones(3, bool))
    assert [*map(jax.typeof, jax.tree.leaves(plain))] == [*map(jax.typeof, jax.tree.leaves(state))]
    assert jax.tree.structure(plain) == jax.tree.structure(state)
    other = step(jax.tree.map(spoilt, observations[1]), np.zeros(3, bool))
    jax.tree.map(np.testing.assert_array_equal, plain.theta, other.theta)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(other.theta))


def test_predict_leaves_out_masked_actions():
    state = started(gtd.agents.q_learning)[1]._replace(theta=-jnp.arange(6.0))
    assert gtd.agents.q_learning.predict(state, ROWS[0], available=[0, 1, 1]).argmax() == 1


def test_params_and_state_can_be_pickled():
    agent = gtd.deep.dqn(NETWORK)
    pair = started(agent, np.ones(2), buffer_size=40)
    params, state = pickle.loads(pickle.dumps(pair))
    assert params == pair[0]
    assert jax.tree.structure((params, state)) == jax.tree.structure(pair)


@pytest.mark.slow
def test_a_run_goes_on_counting_the_steps_of_an_agents_state_also_under_jit():
    agent, problem = gtd.agents.q_learning, gtd.problems.random_walk_with_actions("tabular")

    def run(state, **options):
        return gtd.run(agent, {"alpha": 0.1}, problem, KEY, steps=7, state=state, **options).state

    first = run(None)
    assert (run(first).steps, jax.jit(run)(first).steps, run(first, steps_done=0).steps) == (
        14,
        14,
        7,
    )
    several = {"one": agent, "two": gtd.agents.expected_sarsa}
    states = {"one": first, "two": run(first)}
    options = {"seeds": 1, "steps": 7, "keep_state": True, "progress": False}
    results = gtd.sweep(several, problem, {"alpha": 0.1}, state=states, **options)
    assert [result.steps_done.item() for result in results.values()] == [14, 21]


def test_a_network_can_start_from_given_weights():
    agent, weights = gtd.deep.qrc(NETWORK), NETWORK.init(jax.random.key(5), jnp.ones(2), 3)
    state = agent.start(agent.params(alpha=0.1), KEY, np.ones(2), actions=3, weights=weights)
    jax.tree.map(np.testing.assert_array_equal, state.theta, weights)


def test_combinators_apply_to_the_learner_and_not_to_the_agent():
    with pytest.raises(ValueError, match="horde or agent last"):
        gtd.with_replay(gtd.deep.q_lambda(NETWORK), 8, 2)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda a, p, s: a.act(p, s, KEY, ROWS), "one observation at a time"),
        (lambda a, p, s: a.start(p, KEY, ROWS, 3), "one observation at a time"),
        (lambda a, p, s: a.act(p, s, KEY, np.ones((3, 5))), r"\(3, 5\).*started with.*\(3, 6\)"),
        (lambda a, p, s: a.start(p, KEY, np.ones(6), 3), r"each action, of shape \(3, n\)"),
        (lambda a, p, s: a.start(p, KEY, 36, 3), "per_action"),
        (lambda a, p, s: a.start(p, KEY, ROWS[0], gtd.Box(-1, 1)), "discrete actions.*Box"),
        (lambda a, p, s: a.start(p, KEY, ROWS[0], 0), "actions must be at least 1"),
        (lambda a, p, s: jax.jit(a.start)(p, KEY, ROWS[0], 3), "static_argnames"),
        (lambda a, p, s: a.start(p, KEY, ROWS[0], 3, weights=[1, 2]), "weights has shape"),
        (lambda a, p, s: a.act(p, s, KEY, ROWS[0], available=[1, 1]), "available has shape"),
        (lambda a, p, s: a.act(p, s, KEY, ROWS[0], available=[0, 0, 0]), "at least one action"),
        (lambda a, p, s: a.act(p, s, KEY, ROWS[0], available=[0, 1, 2]), "True and False"),
        (lambda a, p, s: a.start(p, KEY, ROWS[0], gymnasium.spaces.MultiBinary(3)), "their number"),
        (lambda a, p, s: a.predict(p, s, ROWS[0]), r"takes \(state, observation\)"),
        (lambda a, p, s: a.update(p._replace(lam=0.5), s, step_from(0)), "has no trace"),
        (lambda a, p, s: gtd.td_error(s.theta, step_from(0)), "a row for each action"),
        (lambda a, p, s: a.act(p, s, 0, ROWS[0]), "jax.random.key"),
        (lambda a, p, s: a.act({"alpha": 1}, s, KEY, ROWS[0]), r"q_learning.params\("),
        (lambda a, p, s: a.update(p, a.act(p, s, KEY, ROWS[0]), step_from(0)), "returns a pair"),
        (lambda a, p, s: a.update(p, s, step_from(None)), "needs Transition.action"),
        (lambda a, p, s: a.update(p, s, step_from(3)), "action must be at most 2"),
        (lambda a, p, s: a.update(p, s, step_from(1.0)), "must be an integer"),
        (lambda a, p, s: a.update(p, s, step_from(0, reward=[1, 2])), "one transition"),
        (lambda a, p, s: a.update(p, s, step_from(0, next_phi=ROWS)), "next_phi has shape"),
    ],
)
def test_misuse_is_refused_by_its_cause(misuse, cause):
    with pytest.raises(ValueError, match=cause):
        misuse(gtd.agents.q_learning, *started(gtd.agents.q_learning))


def test_a_network_refuses_a_batch_that_it_could_have_flattened():
    agent = gtd.deep.qrc(NETWORK, scale_observations=False)
    params, state = started(agent, np.ones(4))
    with pytest.raises(ValueError, match="one observation at a time"):
        agent.act(params, state, KEY, np.ones((1, 4)))


def test_a_box_is_checked_and_can_be_an_argument_of_jit():
    box = gtd.Box(-1, [1, np.inf])
    assert (box.shape, box.low.tolist()) == ((2,), [-1, -1])
    assert jax.jit(lambda box: jnp.zeros(box.shape))(box).shape == (2,)
    assert {box} == {gtd.Box([-1, -1], [1, np.inf])}
    for low, high, cause in ([0, 2], [1, 1], r"low\[1\]"), ([0, 0], [1, 1, 1], "low has shape"):
        with pytest.raises(ValueError, match=cause):
            gtd.Box(low, high)
