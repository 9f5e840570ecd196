"""What an agent in a loop of one's own makes of an observation's parts, shape and dtype."""

import collections
import types

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd

KEY = jax.random.key(0)
MLP = gtd.networks.mlp([4])
AGENTS = {"values": gtd.deep.dqn(MLP), "actor": gtd.deep.stream_ac(MLP)}
A, B = np.float32([0.1, 0.2]), np.float32([0.3, -0.4])
Pair = collections.namedtuple("Pair", "a b")
FORMS = {
    "tuple": lambda a, b: (a, b),
    "ragged tuple": lambda a, b: (a[0], np.append(a[1], b)),
    "tuple of numbers": lambda a, b: (*a.tolist(), *b.tolist()),
    "named tuple": Pair,
    "dict of lists": lambda a, b: {"b": b.tolist(), "a": a.tolist()},
    "OrderedDict": lambda a, b: collections.OrderedDict(b=b, a=a),
    "UserDict": lambda a, b: collections.UserDict(b=b, a=a),
    "nested proxy": lambda a, b: ({"x": types.MappingProxyType({"b": b, "a": a})},),
}


def learned(agent, first, x, next_x):
    params = agent.params(alpha=0.1)
    action, state = agent.act(params, agent.start(params, KEY, first, actions=2), KEY, x)
    t = gtd.Transition(phi=x, action=action, reward=1.0, discount=0.9, next_phi=next_x)
    state = jax.jit(agent.update)(params, state, t)
    return jax.tree.leaves((state.theta, agent.predict(state, x)))


def assert_same(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS)
def test_parts_in_any_container_teach_what_their_vector_does(agent):
    x, next_x = np.append(A, B), np.append(B, -A)
    expected = learned(agent, x, x, next_x)
    forms = FORMS.values() if agent is AGENTS["actor"] else [FORMS["tuple"], FORMS["UserDict"]]
    for form in forms:
        assert_same(learned(agent, form(A, B), form(A, B), form(B, -A)), expected)


@pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS)
@pytest.mark.slow
def test_parts_are_matched_by_name_to_those_that_start_got(agent):
    params = agent.params(alpha=0.1)
    state = agent.start(params, KEY, collections.namedtuple("Turned", "b a")(B, A), actions=2)
    t = gtd.Transition(phi=Pair(A, B), next_phi={"a": B, "b": -A}, action=0, reward=1, discount=0.9)
    in_order = t.replace(phi=np.append(B, A), next_phi=np.append(-A, B))
    update = jax.jit(agent.update)
    state, expected = update(params, state, t), update(params, state, in_order)
    assert_same(state.theta, expected.theta)
    assert_same(agent.predict(state, Pair(A, B)), agent.predict(state, np.append(B, A)))
    for other in {"a": A, "c": B}, {"a": A[:1], "b": np.append(A[1], B)}, (A, B):
        with pytest.raises(ValueError, match="observation has the parts"):
            agent.act(params, state, KEY, other)
        with pytest.raises(ValueError, match="observation has the parts"):
            agent.predict(state, other)
        with pytest.raises(ValueError, match="next_phi has the parts"):
            agent.update(params, state, t.replace(next_phi=other))


@pytest.mark.parametrize("learner", [gtd.td, gtd.deep.td(gtd.networks.linear())])
def test_a_learner_joins_parts_too(learner):
    params, theta = learner.params(alpha=0.5), jnp.ones((4, 1) if learner.network else 4)
    t = gtd.Transition(phi=(A, B), next_phi=(B, -A), reward=1, discount=0.9)
    whole = t.replace(phi=np.append(A, B), next_phi=np.append(B, -A))
    state = learner.update(params, learner.init(params, theta, example=t), t)
    assert_same(state.theta, learner.update(params, learner.init(params, theta), whole).theta)
    assert_same(learner.predict(state, {"b": B, "a": A}), learner.predict(state, whole.phi))
    with pytest.raises(ValueError, match="next_phi has the parts"):
        learner.update(params, state, t.replace(next_phi={"a": A, "b": B}))


def test_a_tuple_stays_one_for_an_agent_unless_it_spells_out_an_array():
    t = gtd.Transition(phi=(1, 2), next_phi=(0, 1), action=0, reward=1, discount=1)
    assert jax.jit(lambda t: jnp.arange(9).reshape(3, 3)[t.phi])(t) == 5
    assert gtd.Transition(phi=(1, 2), next_phi=(0, 1), reward=1, discount=1).phi.shape == (2,)
    phi, reward, action = zip((A, 1.0, 0), (B, 2.0, 1), strict=True)
    steps = gtd.Transition(phi=phi, next_phi=phi, reward=reward, action=action, discount=(1, 1))
    np.testing.assert_array_equal(steps.phi, [A, B])
    with pytest.raises(ValueError, match="one for each reward, or the parts"):
        steps.replace(phi=phi)


def test_a_network_takes_rows_for_actions_only_if_they_are_marked():
    agent, x = gtd.deep.q_lambda(gtd.networks.linear(), scale_observations=False), np.eye(2, 5)
    params = agent.params(alpha=0.1)
    with pytest.raises(ValueError, match=r"gtd\.PerAction\(rows\).*image\[\.\.\., None\]"):
        agent.start(params, KEY, x, actions=2)
    with pytest.raises(ValueError, match="rows of PerAction"):
        agent.start(params, KEY, gtd.PerAction(x), actions=3)
    assert agent.start(params, KEY, x[..., None], actions=2).theta.shape == (10, 2)
    rows = gtd.PerAction(x)
    assert learned(agent, rows, rows, rows)[0].shape == (5, 1)
    linear = gtd.agents.q_learning
    assert_same(learned(linear, rows, rows, rows), learned(linear, x, x, x))


def test_an_actor_critic_is_not_linear_in_the_number_of_a_state():
    def start(x, critic=gtd.td, actor=MLP, **features):
        agent = gtd.actor_critic(critic, actor, **features)
        return agent.start(agent.params(alpha=0.1, actor_alpha=0.1), KEY, x, actions=2)

    for options in {}, {"critic": gtd.deep.td(MLP), "actor": gtd.networks.linear()}:
        with pytest.raises(ValueError, match="one whole number"):
            start(3, **options)
    assert start(3.0).theta.shape == (1,)
    assert start(3, critic_features=gtd.features.state_aggregation(range(5))).theta.shape == (5,)


def test_actions_may_be_gymnasiums_space():
    def start(actions, agent=AGENTS["actor"]):
        return agent.start(agent.params(alpha=0.1), KEY, A, actions=actions)

    spaces = gymnasium.spaces
    assert start(spaces.Box(-2, 2, (3,))).spaces.actions == gtd.Box([-2] * 3, 2)
    assert start(spaces.Discrete(3)).spaces.actions == 3
    with pytest.raises(ValueError, match="continuous"):
        start(spaces.Box(-2, 2, (3,)), AGENTS["values"])
    others = spaces.Discrete(3, start=-1), spaces.MultiBinary(3), spaces.MultiDiscrete([2, 2])
    for space in *others, spaces.Box(0, 3, (2,), int), spaces.Box(0, 1, (2, 2)):
        with pytest.raises(ValueError, match=r"gtd\.Box"):
            start(space)
