"""One network with an output for each prediction."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import gtd_jax as gtd
from gtd_jax import deep, networks
from gtd_jax.problems import from_stream
from tests.helpers import rows, run, sweep

RANDOM = np.random.RandomState(0)
X = RANDOM.normal(size=(60, 3)) / 2
BY_ROW = {
    "row_discounts": RANDOM.choice([0, 0.6, 0.9], (60, 2), p=[0.2, 0.4, 0.4]),
    "ratios": RANDOM.uniform(0.5, 1.5, (60, 2)),
    "ends": np.arange(60) == 29,
}
BY_ROW["row_discounts"][31] = 0  # a scaling's discounted sum then restarts, as in a new run
HYPER = {"alpha": 0.05, "lam": 0.7}
NET = networks.mlp([4], activation=jnp.tanh, layer_norm=False)
KEY = jax.random.key(0)
slow = pytest.mark.slow


def stream(observations=X, **options):
    return from_stream(observations, X[:, :2], **BY_ROW, **options)


@pytest.mark.parametrize(
    ("linear", "joint"),
    [
        (gtd.td, deep.td),
        pytest.param(gtd.tdrc, lambda net: gtd.with_network(gtd.tdrc, net, "head"), marks=slow),
        pytest.param(gtd.etd, lambda net: gtd.with_network(gtd.etd, net), marks=slow),
    ],
)
def test_a_linear_network_learns_what_a_horde_does(linear, joint, x64):
    problem = stream(initial_weights=X[:2])
    options = {"seeds": 1, "episodes": 1, "keep_state": True, "metrics": "return_errors"}
    expected = sweep(linear, problem, HYPER, **options)
    result = sweep(joint(networks.linear()), problem, HYPER, **options)
    assert result.backend == "native"
    np.testing.assert_allclose(result["state.theta"][0].T, expected["state.theta"][0], atol=1e-12)
    np.testing.assert_allclose(result.return_errors_mean, expected.return_errors_mean)


def test_shared_layers_follow_the_sum_of_the_predictions_own_directions(x64):
    """TDRC(λ), with a row of traces for each prediction, and the penalty taken once."""
    steps, _ = gtd.experience(stream(), KEY, steps=35)
    learner = gtd.horde(deep.tdrc(NET))
    params = learner.params(**HYPER)
    state = learner.init(params, NET.init(KEY, X[0], 2), key=KEY, example=rows(steps)[0])
    (theta, unravel), (w, _) = ravel_pytree(state.theta), ravel_pytree(state.w)

    @jax.jit
    def read(flat, x):
        return NET.apply(unravel(flat), x), jax.jacrev(lambda v: NET.apply(unravel(v), x))(flat)

    e = e_w = z = decay = 0
    for t in rows(jax.device_get(steps)):
        inputs = (theta, t.phi), (theta, t.next_phi), (w, t.phi)
        (v, x), (ahead, p), (h, x_w) = jax.device_get([read(*pair) for pair in inputs])
        rho, gamma, h = t.rho[:, None], t.discount[:, None], h[:, None]
        delta = (t.reward + t.discount * ahead - v)[:, None]
        e, e_w, z = (rho * (new + decay * old) for new, old in [(x, e), (x_w, e_w), (h, z)])
        theta = np.array(theta) + 0.05 * (delta * e - h * x + z * (x - gamma * p)).sum(0)
        w = 0.95 * np.array(w) + 0.05 * (delta * e_w - h * x_w).sum(0)
        decay = 0.7 * gamma * (not t.truncated)
    state = jax.lax.scan(lambda s, t: (learner.update(params, s, t), None), state, steps)[0]
    np.testing.assert_allclose(ravel_pytree(state.theta)[0], theta, atol=1e-12)
    np.testing.assert_allclose(ravel_pytree(state.w)[0], w, atol=1e-12)


def test_bounded_steps_together_do_not_overshoot():
    """Twenty outputs that are all one weight."""
    shared = gtd.Network(lambda key, x, outputs: jnp.zeros(1), lambda w, x: jnp.tile(w, 20))
    learner = gtd.horde(deep.stream_td(shared))
    t = gtd.Transition(phi=[1.0], next_phi=[1.0], reward=np.ones(20), discount=0.0)
    state = learner.init(params := learner.params(), jnp.zeros(1), example=t)
    assert learner.update(params, state, t).theta == pytest.approx(0.5)


@slow
def test_a_recurrent_network_carries_nothing_into_the_next_recording(x64):
    learner, changed = deep.tdrc(networks.rtu(2, [4])), np.where(np.arange(60)[:, None] == 27, 5, X)
    options = {"seeds": 1, "steps": 58, "metrics": "predictions", "curve_points": "all"}
    usual, other = (
        sweep(learner, stream(x), {"alpha": [0, 0.05], "lam": 0.7}, **options) for x in (X, changed)
    )
    assert usual.backend == "native"
    differs = (usual.predictions != other.predictions).sel(alpha=0).squeeze().any(axis=1)
    assert np.flatnonzero(differs).tolist() == [27, 28]


@slow
def test_with_memory_an_output_learns_as_if_the_others_had_ratios_of_0(x64):
    network = networks.rtu(2, [4])
    steps, _ = gtd.experience(stream(), KEY, steps=35)
    one = {name: steps.given[name][:, 1] for name in ("reward", "discount", "rho")}
    alone = steps.replace(**one, action=np.ones(35, int), next_policy=np.tile([0.0, 1], (35, 1)))

    def learned(learner, steps):
        params = learner.params(**HYPER)
        state = learner.init(params, network.init(KEY, X[0], 2), key=KEY, example=rows(steps)[0])
        state = jax.lax.scan(lambda s, t: (learner.update(params, s, t), None), state, steps)[0]
        return ravel_pytree(state.theta)[0]

    joint = learned(gtd.horde(deep.td(network)), steps.replace(rho=steps.rho * np.array([0, 1])))
    np.testing.assert_allclose(joint, learned(deep.td(network), alone), atol=1e-12)


@slow
@pytest.mark.parametrize(
    "learner",
    [
        gtd.with_scaling(gtd.with_optimizer(gtd.with_replay(deep.maei_tdc(NET), 8, 2), optax.adam)),
        gtd.with_scaling(gtd.with_step_bound(gtd.td)),
    ],
)
def test_a_scaled_horde_is_saved_goes_on_and_predicts(learner, tmp_path, x64):
    problem = stream(features=jnp.tanh)
    options = {"seeds": 1, "keep_state": True, "metrics": "predictions", "curve_points": "all"}
    gtd.save(sweep(learner, problem, {"alpha": 0.05}, steps=29, **options), tmp_path / "first.nc")
    first = gtd.load(tmp_path / "first.nc")
    second = sweep(learner, problem, {"alpha": 0.05}, steps=29, state=first, **options)
    whole = sweep(learner, problem, {"alpha": 0.05}, steps=58, **options)
    assert whole.backend == "native"
    np.testing.assert_allclose(second.predictions, whole.predictions[:, 29:], atol=1e-12)
    predicted = gtd.horde(learner).predict(gtd.state_of(first, learner), np.tanh(X[30]))
    np.testing.assert_allclose(predicted, whole.predictions[0, 29], atol=1e-12)


@pytest.mark.parametrize(
    ("make", "alpha", "message"),
    [
        (lambda: deep.damped_td(NET), 0.1, "deep_damped_td: its statistics"),
        (
            lambda: dataclasses.replace(deep.td(NET), values="action"),
            0.1,
            "deep_td: it learns action",
        ),
        (lambda: deep.td(NET), [0.1, 0.2], "alpha must be one number"),
        (lambda: gtd.with_replay(gtd.td), 0.1, "without replay"),
        pytest.param(lambda: gtd.with_network(gtd.gtd, NET, "tangent"), 0.1, "decay", marks=slow),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(make, alpha, message):
    with pytest.raises(ValueError, match=message):
        run(make(), {"alpha": alpha}, stream(), steps=9)
