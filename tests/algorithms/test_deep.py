"""The published rules with networks, against independent numbers and against theory."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import gtd_jax as gtd
from gtd_jax import deep, networks, problems
from gtd_jax.learner.encoder import NetworkEncoder
from gtd_jax.learner.replay import TargetNetwork
from tests.helpers import mdp_arrays, near, random_stream, reference, run, sweep

DATA = reference("updates_networks")
KEY = jax.random.key(0)
TINY = gtd.Network(
    lambda key, x, outputs: arrays(
        DATA["streams"]["control" if outputs > 1 else "on_policy"]["initial"]["theta"]
    ),
    lambda w, x: jnp.tanh(x @ w["W1"] + w["b1"]) @ w["W2"] + w["b2"],
    hidden=lambda w, x: jnp.tanh(x @ w["W1"] + w["b1"]),
)
RAW = {"scale_observations": False, "scale_rewards": False}
AS_LEARNER = {"q": "td", "gq2": "gtd2", "qc": "tdc", "qrc": "tdrc"}


def arrays(tree):
    return jax.tree.map(jnp.array, tree, is_leaf=lambda node: isinstance(node, list))


def stream(name):
    steps = DATA["streams"][name]["transitions"]
    column = {key: np.array([t[key] for t in steps]) for key in steps[0]}
    t = gtd.Transition(
        phi=column["observation"],
        next_phi=column["next_observation"],
        **{key: column[key] for key in ("reward", "discount", "rho", "truncated")},
    )
    if name in ("control", "batch"):
        uniform = np.full((len(steps), 3), 1 / 3)  # an agent puts its own in its place
        t = t.replace(action=column["action"], next_policy=uniform, trace_rho=column.get("greedy"))
    return t, arrays(DATA["streams"][name]["initial"])


def first(steps):
    return jax.tree.map(lambda column: column[0], steps)


def cases(*streams):
    chosen = [case for case in DATA["cases"] if case["stream"] in streams]
    names = [f"{case['algorithm']}-{case['stream']}-{case['hyper']}" for case in chosen]
    return pytest.mark.parametrize("case", chosen, ids=names)


def check(state, case):
    final = {name: getattr(state, name.replace("head", "w")) for name in case["final"]}
    chex.assert_trees_all_close(final, arrays(case["final"]), rtol=0, atol=1e-9)


def after(algorithm, case, greedy=False):
    steps, initial = stream(case["stream"])
    params = algorithm.params(**case["hyper"])
    if isinstance(algorithm, gtd.Agent):
        state = algorithm.start(params, KEY, steps.phi[0], 3, weights=initial["theta"])
    else:
        state = algorithm.init(params, initial["theta"], key=KEY, example=first(steps))

    def step(state, t):
        if greedy:
            best = TINY.apply(state.theta, t.next_phi).argmax()
            t = t.replace(next_policy=jax.nn.one_hot(best, 3))
        return algorithm.update(params, state, t), None

    return jax.lax.scan(step, state._replace(w=state.w and initial["w"]), steps)[0]


@cases("on_policy", "off_policy", "control")
def test_learners_match_the_reference(case, x64):
    name = AS_LEARNER.get(case["algorithm"], case["algorithm"])
    algorithm = deep.stream_q(TINY, **RAW) if name == "stream_q" else getattr(deep, name)(TINY)
    check(after(algorithm, case, greedy=name != case["algorithm"]), case)


@pytest.mark.parametrize("case", [c for c in DATA["cases"] if c["algorithm"] in ("q", "qrc")])
def test_the_streaming_agents_match_it_too(case, x64):
    make = deep.q_lambda if case["algorithm"] == "q" else deep.qrc
    check(after(make(TINY, **RAW), case), case)


@cases("batch")
def test_the_replay_agents_match_it_on_a_batch(case, x64):
    make = deep.dqn if case["algorithm"] == "dqn" else deep.replay_qrc
    agent, (batch, initial) = make(TINY, optimizer=None, **RAW), stream("batch")
    params = agent.params(**case["hyper"])
    state = agent.learner.init(params, initial["theta"], key=KEY, example=first(batch))
    if state.target:
        state = state._replace(target=TargetNetwork(initial["target"], 0))
    else:
        assert not state.w.any()
        state = state._replace(w=initial["head"])
    batch = jax.vmap(functools.partial(agent._retarget, params, state))(batch)
    check(jax.jit(agent.learner.parts.learn)(params, state, batch), case)


def test_scaling_matches_the_reference(x64):
    """That counts last observations, as after a truncation, and adds 10⁻⁸ to variances."""
    steps, initial = stream("control")
    steps = steps.replace(
        truncated=steps.truncated | (steps.discount == 0), discount=np.full(25, 0.9)
    )
    agent = deep.q_lambda(TINY)
    params = agent.params(alpha=0.1)

    def step(state, t):
        acted_on = agent.learner.predict(state, t.phi) / state.scaling.reward_unit
        state, scaled = agent.learner.parts.through_stages(params, state, t)
        observation_factor, reward_factor = (
            jnp.sqrt(1 + 1e-8 / statistics.deviation**2) for statistics in state.scaling[:2]
        )
        gap = acted_on - TINY.apply(state.theta, scaled.phi)
        return state, (scaled.next_phi / observation_factor, scaled.reward / reward_factor, gap)

    state = agent.learner.init(params, initial["theta"], example=first(steps))
    observations, rewards, gap = jax.lax.scan(step, state, steps)[1]
    np.testing.assert_allclose(observations, DATA["scaling"]["next_observations"], atol=1e-9)
    np.testing.assert_allclose(rewards[1:], DATA["scaling"]["rewards"][1:], atol=1e-9)
    np.testing.assert_allclose(gap, 0, atol=1e-12)


def test_a_reward_that_never_varies_is_its_own_unit():
    learner = gtd.with_scaling(deep.td(networks.linear()), centre=False)
    t = gtd.Transition(phi=[1.0], next_phi=[1.0], reward=3.0, discount=0.0)
    state = learner.init(params := learner.params(alpha=0.1), np.zeros((1, 1)), example=t)
    for _ in range(3):
        state, scaled = learner.parts.through_stages(params, state, t)
        assert scaled.reward == near(1)


@pytest.mark.parametrize("name", ["td", "gtd2", "tdc", "tdrc", "maei_gtd2", "maei_tdc"])
def test_on_a_linear_network_they_are_the_linear_rules(name, x64):
    """The rules with traces differ from the linear ones in where ρ stands."""
    steps = random_stream().replace(**{} if "maei" in name else {"rho": None})
    linear, lifted = (
        getattr(gtd, name.removeprefix("maei_")),
        getattr(deep, name)(networks.linear()),
    )

    def last(algorithm, theta):
        params = algorithm.params(alpha=0.05)
        state = algorithm.init(params, theta, key=KEY, example=first(steps))
        return jax.lax.scan(lambda s, t: (algorithm.update(params, s, t), None), state, steps)[
            0
        ].theta

    np.testing.assert_allclose(
        last(lifted, np.ones((4, 1)))[:, 0], last(linear, np.ones(4)), atol=1e-12
    )


def expected_change(algorithm, problem, theta, w):
    """Of θ in one step at α = 1, on a problem with state values."""
    params, outcomes = algorithm.params(alpha=1.0), problem.outcomes
    state = algorithm.init(params, theta, key=KEY)
    state = state if state.w is None else state._replace(w=w)

    def change(s, a, k):
        encoded = problem.with_encoder(NetworkEncoder, False)
        t = encoded.transition(s, a, encoded.outcome(s, a, k), None, False)
        return ravel_pytree(algorithm.update(params, state, t).theta)[0] - ravel_pytree(theta)[0]

    chances = (problem.visitation[:, None] * problem.behaviour.probability)[
        ..., None
    ] * outcomes.probability
    return chances.ravel() @ jax.jit(jax.vmap(change))(*np.indices(chances.shape).reshape(3, -1))


@pytest.mark.parametrize("point", DATA["spiral"], ids=lambda point: str(point["theta"]))
@pytest.mark.slow
def test_the_spiral_has_its_published_numbers(point, x64):
    problem, network, theta = problems.spiral(), networks.spiral(), jnp.array(point["theta"])
    values = [network.apply(theta, x)[0] for x in np.eye(3)]
    np.testing.assert_allclose(values, point["values"], atol=1e-9)
    assert gtd.metrics.rmspbe(problem, theta, network) ** 2 == near(point["mspbe"], abs=1e-9)
    for make, name in [(deep.td, "td"), (deep.maei_gtd2, "maei"), (deep.maei_tdc, "maei")]:
        change = expected_change(make(network), problem, theta, jnp.array(point["w"]))
        assert change[0] == near(point[name], abs=1e-7)  # w is given to 11 digits


@pytest.mark.slow
def test_on_the_spiral_td_diverges_and_maeis_rules_converge():
    options = {"seeds": 20, "metrics": "rmsve", "weights": True}
    problem, network = problems.spiral(), networks.spiral()
    td = sweep(deep.td(network), problem, {"alpha": 1e-5}, steps=500, **options)
    assert (td.diverged | (td.rmsve_final > 1.5 * td.rmsve.isel(step=0))).all()
    for make in (deep.maei_gtd2, deep.maei_tdc):
        result = sweep(make(network), problem, {"alpha": 1e-5, "eta": 10}, steps=10_000, **options)
        assert ((result.theta > -18) & (result.theta < -16)).all()


@pytest.mark.parametrize("make", [deep.maei_gtd2, deep.maei_tdc])
@pytest.mark.slow
def test_off_policy_maeis_rules_descend_the_mspbe(make, x64):
    problem = problems.from_arrays(**mdp_arrays(states=7, n=2))
    network = gtd.Network(lambda *_: None, lambda w, x: (w[2] * jnp.tanh(x @ w[:2] + 0.3))[None])
    theta = jnp.array([0.4, -0.7, 1.3])
    values = jax.vmap(network.apply, (None, 0))
    slopes = jax.jacobian(values)(theta, problem.features)[:, 0]
    gram = slopes.T @ (problem.visitation[:, None] * slopes)
    w = np.linalg.solve(gram, expected_change(deep.td(network), problem, theta, None))

    def mspbe(theta):
        return gtd.metrics.rmspbe(problem, theta, network) ** 2

    assert mspbe(theta) == near(w @ gram @ w, rel=1e-10)
    change = expected_change(make(network), problem, theta, w)
    np.testing.assert_allclose(change, -jax.grad(mspbe)(theta) / 2, atol=1e-10)


def test_a_second_network_needs_a_key():
    steps, initial = stream("control")
    learner = deep.tdrc(TINY)
    with pytest.raises(ValueError, match="pass key="):
        learner.init(learner.params(alpha=0.1), initial["theta"], example=first(steps))


def test_each_seed_draws_its_own_two_networks():
    learner, walk = deep.tdrc(networks.mlp([6])), problems.random_walk()
    one, other = (
        run(learner, {"alpha": 0}, walk, seed, steps=1, metrics=[]).state for seed in (0, 1)
    )
    drawn = [layers[0].matrix for layers in (one.theta, one.w, other.theta, other.w)]
    assert len(np.unique(drawn)) == np.size(drawn)
