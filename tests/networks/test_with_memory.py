"""Recurrent networks: their gradients and updates against independent arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import gtd_jax as gtd
from gtd_jax import deep, networks
from gtd_jax.learner.recurrence import RecurrentWeights
from gtd_jax.networks.feedforward import Layer
from tests.helpers import near, reference, rows

pytestmark = pytest.mark.usefixtures("x64")
EXPECTED = reference("recurrent")
KEY = jax.random.key(0)
STARTS = [0] * 8 + [8] * 8 + [16] * 8  # of each step's episode


def stream(values="state"):
    """It terminates at step 7, is truncated at step 15, and has ρ = 0 at step 11."""
    columns = {name: np.array(values) for name, values in EXPECTED["stream"].items()}
    if values == "action":
        columns |= dict.fromkeys(["next_policy", "next_behaviour"], np.ones((24, 1)))
        columns["action"] = np.zeros(24, int)
    return gtd.Transition(phi=columns.pop("x"), next_phi=columns.pop("next_x"), **columns)


def rtu_weights(given):
    given = {name: np.array(values) for name, values in given.items()}
    head = Layer(given.pop("head")[:, None], given.pop("bias")[None])
    return RecurrentWeights(given, [head])


def first_state(learner, params, theta=None):
    example = rows(stream(learner.values))[0]
    theta = theta or learner.network.init(KEY, example.phi, 1)
    return learner.init(params, theta, key=jax.random.key(1), example=example)


def history(learner, params, state):
    """The last state, each step's prediction from before it, and the state after each step."""

    def step(state, t):
        new = learner.update(params, state, t)
        return new, (learner.predict(state, t.phi)[0], new)

    last, (predictions, states) = jax.jit(
        lambda: jax.lax.scan(step, state, stream(learner.values))
    )()
    return last, predictions, states


def assert_close(found, expected):
    np.testing.assert_allclose(ravel_pytree(found)[0], ravel_pytree(expected)[0], 0, 1e-9)


@pytest.mark.parametrize("kind", ["linear", "nonlinear"])
@pytest.mark.parametrize(
    ("make", "rule"),
    [(deep.td, "td"), (deep.tdrc, "tdrc"), (lambda net: gtd.with_network(gtd.td, net), "td")],
)
def test_an_rtu_learns_as_the_reference_does(make, rule, kind):
    learner = make(networks.rtu(3, nonlinear=kind == "nonlinear"))
    params = learner.params(**{k: v for k, v in EXPECTED["hyper"].items() if k in learner.hyper})
    state = first_state(learner, params, rtu_weights(EXPECTED["theta"]))
    state = state._replace(w=state.w and rtu_weights(EXPECTED["w"]))
    last, predictions, _ = history(learner, params, state)
    expected = EXPECTED[kind][rule]
    assert_close(predictions, expected["predictions"])
    assert_close(last.theta, rtu_weights(expected["theta"]))
    if rule == "tdrc":
        assert_close(last.w, rtu_weights(expected["w"]))


def lru_step(units, m, x):
    """In complex numbers, as the LRU is usually written."""
    eigenvalues = jnp.exp(-jnp.exp(units["nu"]) + 1j * jnp.exp(units["phi"]))
    drive = (units["B"][:, 0] + 1j * units["B"][:, 1]) @ x
    new = eigenvalues * (m[:, 0] + 1j * m[:, 1]) + jnp.exp(units["log_c"]) * drive
    return jnp.stack([new.real, new.imag], 1)


def gru_step(units, m, x):
    from_input = (x @ units["input"][0] + units["bias"][0]).reshape(3, 1, -1)
    from_hidden = (m[0] @ units["hidden"][0]).reshape(3, 1, -1)
    reset, update = 1 / (1 + jnp.exp(-from_input[:2] - from_hidden[:2]))
    return m + (1 - update) * (jnp.tanh(from_input[2] + reset * from_hidden[2]) - m)


def value(step, theta, m, observations):
    """By plain unrolling from m, with a linear head."""
    for x in observations:
        m = step(theta.units, m, x)
    (head,) = theta.head
    return (jnp.concatenate([m.ravel(), x]) @ head.matrix + head.bias)[0]


@pytest.mark.parametrize(
    ("network", "step", "shape", "window"),
    [
        (networks.lru(3), lru_step, (3, 2), 99),
        (networks.gru(3), gru_step, (1, 3), 99),
        (networks.gru(3, window=1), gru_step, (1, 3), 1),
        (networks.gru(3, window=4), gru_step, (1, 3), 4),
    ],
)
@pytest.mark.slow
def test_the_gradient_is_that_of_autodiff_through_the_episode(network, step, shape, window):
    learner = deep.td(network)
    params = learner.params(alpha=0.0, lam=0.0)
    state = first_state(learner, params)
    _, predictions, states = history(learner, params, state)
    t = stream()
    for now in 0, 2, 3, 7, 8, 13, 15, 16, 23:
        cut = max(STARTS[now], now + 1 - window)
        m = jnp.zeros(shape)
        for x in t.phi[STARTS[now] : cut]:
            m = step(state.theta.units, m, x)
        expected, slope = jax.value_and_grad(value, 1)(step, state.theta, m, t.phi[cut : now + 1])
        assert_close(predictions[now], expected)
        trace = jax.tree.map(lambda leaf, now=now: leaf[now] / t.rho[now], states.trace.traces["e"])
        assert_close(trace, slope)


@pytest.mark.slow
def test_a_window_unrolls_with_the_present_weights_and_one_step_further_for_the_next_value():
    learner = gtd.with_network(gtd.brm, networks.gru(3, window=3))
    params = learner.params(alpha=0.05)
    state = first_state(learner, params)

    def half_squared_error(theta, m, window, t):
        ahead = value(gru_step, theta, m, [*window, t.next_phi])
        return t.rho * (t.reward + t.discount * ahead - value(gru_step, theta, m, window)) ** 2 / 2

    theta = state.theta
    for now, t in enumerate(rows(stream())):
        if now == STARTS[now]:
            m = jnp.zeros((1, 3))
            window = []
        window.append(t.phi)
        slope = jax.grad(half_squared_error)(theta, m, window, t)
        if len(window) == 3:
            m = gru_step(theta.units, m, window.pop(0))
        theta = jax.tree.map(lambda weights, part: weights - 0.05 * part, theta, slope)
    assert_close(history(learner, params, state)[0].theta, theta)


def stacked(observations):
    return np.concatenate([np.zeros((2, 2)), observations])[-3:].ravel()


def traced(observations):
    ages = np.arange(len(observations))[::-1]
    means = [(1 - decay) * decay**ages @ observations for decay in (0.5, 0.9)]
    return np.concatenate([*means, observations[-1]])


STACK = networks.frame_stack(3, [4]), stacked
TRACES = networks.observation_traces([0.5, 0.9], [4]), traced


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "network", "features"),
    [
        (deep.tdrc, *STACK),
        (deep.damped_td, *TRACES),
        (deep.stream_td, *STACK),
        (lambda network: gtd.with_network(gtd.tdrc, network, "head"), *TRACES),
        (lambda network: gtd.with_network(gtd.gq_plus, network, "tangent"), *STACK),
        (lambda network: gtd.with_network(gtd.proximal_gtd2, network), *TRACES),
        (lambda network: gtd.with_network(gtd.tdgq, network), *STACK),
    ],
)
def test_memory_without_weights_is_an_mlp_on_features_of_the_history(make, network, features):
    learner = make(network)
    t = stream(learner.values)
    seen = [t.phi[start : now + 1] for now, start in enumerate(STARTS)]
    following = [np.vstack(pair) for pair in zip(seen, t.next_phi, strict=True)]
    t = t.replace(
        phi=np.array([*map(features, seen)]), next_phi=np.array([*map(features, following)])
    )
    plain = make(networks.mlp([4]))
    params = learner.params(alpha=0.02, **({"lam": 0.7} if "lam" in learner.hyper else {}))
    state = first_state(learner, params)

    def heads(tree):
        def is_recurrent(node):
            return isinstance(node, RecurrentWeights)

        return jax.tree.map(lambda x: x.head if is_recurrent(x) else x, tree, is_leaf=is_recurrent)

    inner = state.inner and state.inner._replace(carry=None)
    start = heads(state._replace(carry=None, inner=inner))
    expected, _ = jax.lax.scan(lambda s, t: (plain.update(params, s, t), None), start, t)
    last = history(learner, params, state)[0]
    assert_close((last.theta, last.w), (expected.theta, expected.w))


@pytest.mark.release
def test_a_whole_run_has_the_derivative_of_finite_differences():
    learner = gtd.recompute_td_error(deep.tdc(networks.rtu(2, nonlinear=True)))

    @jax.jit
    def score(alpha):
        params = learner.params(alpha=alpha, lam=0.5)
        return history(learner, params, first_state(learner, params))[1].sum()

    assert float(jax.grad(score)(0.03)) == near(
        (score(0.030001) - score(0.029999)) / 2e-6, rel=1e-6
    )


@pytest.mark.slow
def test_an_inactive_step_moves_the_carry_and_a_discount_of_zero_need_not_end_anything():
    learner = deep.td(networks.rtu(2))
    params = learner.params(alpha=0.1)
    state = first_state(learner, params)
    t = rows(stream())[0]
    expected = learner.update(params, state, t).carry
    assert expected["theta"].hidden.all()
    idle = learner.update(params, state, t.replace(active=False))
    assert_close((idle.theta, idle.carry), (state.theta, expected))
    assert_close(
        learner.update(params, state, t.replace(discount=0.0, ended=False)).carry, expected
    )
    assert_close(learner.update(params, state, t.replace(discount=0.0)).carry, state.carry)


def test_the_draw_spreads_the_memories_up_to_the_horizon():
    units = networks.lru(2000, horizon=50).init(KEY, jnp.ones(3), 1).units
    assert np.exp(-units["nu"]).min() == pytest.approx(1, 0.01)
    assert np.exp(-units["nu"]).max() == pytest.approx(50, 0.02)
    assert_close(np.exp(2 * units["log_c"]), 1 - np.exp(-2 * np.exp(units["nu"])))
    published = networks.rtu(2000, horizon=None).init(KEY, jnp.ones(3), 1).units
    assert np.exp(-2 * np.exp(published["nu"])).mean() == pytest.approx(0.5, 0.05)
    assert np.exp(published["phi"]).mean() == pytest.approx(np.pi, 0.05)
