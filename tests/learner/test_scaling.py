"""Scaling, alone and with a buffer."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from gtd_jax import deep, networks
from tests.algorithms import test_deep
from tests.helpers import DATA, mdp_arrays, one_state, random_stream, rows, run, sweep
from tests.running.format_2_sources import SCALED, WALK

KEY = jax.random.key(0)
TD = deep.td(networks.linear())


def trained(learner, stream, alpha=0.05):
    params, theta = learner.params(alpha=alpha), np.zeros((stream.phi.shape[1], 1))
    state = learner.init(params, theta, key=KEY, example=rows(stream)[0])
    return jax.lax.scan(lambda s, t: (learner.update(params, s, t), None), state, stream)[0]


@pytest.mark.parametrize("unit", [2.0**-30, 2.0**30])
def test_other_units_give_the_same_weights(unit):
    learner, stream = gtd.with_scaling(TD), random_stream().replace(next_phi_sampled=None)
    converted = stream.replace(
        phi=stream.phi / unit, next_phi=stream.next_phi / unit, reward=stream.reward * unit
    )
    usual, other = trained(learner, stream), trained(learner, converted)
    np.testing.assert_array_equal(other.theta, usual.theta)
    expected = unit * learner.predict(usual, stream.phi[0])
    np.testing.assert_array_equal(learner.predict(other, converted.phi[0]), expected)


def test_what_stands_after_a_termination_is_not_counted():
    learner, stream = gtd.with_scaling(gtd.with_replay(TD, 8, 4)), random_stream()
    filled = stream.replace(next_phi=np.where(stream.discount[:, None] == 0, 1e30, stream.next_phi))
    chex.assert_trees_all_equal(trained(learner, filled), trained(learner, stream))


def test_a_buffer_holds_raw_rows_and_the_rule_sees_them_in_the_present_units():
    learner, stream = gtd.with_scaling(gtd.with_replay(TD, 64, 1), centre=False), random_stream()
    stream = stream.replace(reward=np.append(np.ones(39), 500))
    state = trained(learner, stream)
    np.testing.assert_allclose(state.replay.rows.transitions.phi[:40], stream.phi, rtol=1e-6)
    params = learner.params(alpha=0)
    state, batch = learner.parts.through_stages(params, state, rows(stream)[0])
    assert state.scaling.reward_unit > 50
    np.testing.assert_allclose(batch.reward * state.scaling.reward_unit, 1, rtol=1e-6)


def test_pixels_stay_bytes_in_a_buffer_and_floats_are_not_rounded_to_them():
    learner, pixels = gtd.with_replay(TD, 4, 2), np.uint8([3, 200])
    t = gtd.Transition(phi=pixels, next_phi=pixels[::-1], reward=1, discount=0)
    params = learner.params(alpha=1e-3)
    state = learner.update(params, learner.init(params, np.zeros((2, 1)), key=KEY, example=t), t)
    assert state.replay.rows.transitions.phi.dtype == np.uint8
    np.testing.assert_allclose(state.theta[:, 0], [0.003, 0.2], rtol=1e-6)
    with pytest.raises(ValueError, match="made for uint8"):
        learner.update(params, state, t.replace(phi=pixels / 2))


def test_a_run_that_goes_on_begins_a_new_discounted_sum():
    learner, options = gtd.with_scaling(TD, centre=False), {"metrics": [], "curve_points": 0}
    first = run(learner, {"alpha": 0.01}, one_state(1.0), steps=30, **options).state
    later = run(learner, {"alpha": 0.01}, one_state(2.0), steps=1, state=first, **options).state
    assert (first.scaling.discounted > 9, later.scaling.discounted) == (True, 2)
    assert later.scaling.returns.count == 31


def test_predict_takes_one_observation_in_any_spelling():
    learner, stream = gtd.with_scaling(TD), random_stream()
    state, x = trained(learner, stream), np.float32(stream.phi[0])
    assert learner.predict(state, x.tolist()) == learner.predict(state, x)
    for wrong in (x[:1], np.stack([x, x])):
        with pytest.raises(ValueError, match=r"must have shape \(4,\)"):
            learner.predict(state, wrong)


CODED = gtd.Transition(phi=[2], next_phi=[1], reward=1.0, discount=0.0)


def after_one_step(apply, observations=True, **declared):
    network = gtd.Network(lambda *_: jnp.zeros(3), apply, **declared)
    learner = gtd.with_scaling(deep.td(network), observations=observations, centre=False)
    params = learner.params(alpha=0.5)
    state = learner.update(params, learner.init(params, jnp.zeros(3), example=CODED), CODED)
    return learner.predict(state, [2]), state


@pytest.mark.parametrize(
    "apply",
    [
        lambda table, x: table[x.astype(int)],
        lambda table, x: (jnp.arange(3) == x[0]) @ table[:, None],
        jax.checkpoint(lambda table, x: jnp.where(x > 0, table[:1], -jnp.inf)),
    ],
)
def test_an_input_that_is_an_index_or_a_flag_is_not_standardised(apply):
    with pytest.raises(ValueError, match=r"input_dtype=int.*scale_observations=False"):
        after_one_step(apply)
    assert after_one_step(apply, observations=False)[0] == 0.5
    assert after_one_step(apply, input_dtype=int)[0] == 0.5


@pytest.mark.parametrize("observations", [True, False])
def test_a_lookup_must_declare_its_integers(observations):
    with pytest.raises(ValueError, match=r"got as floats.*input_dtype=int"):
        after_one_step(lambda table, x: table[x], observations)
    assert after_one_step(lambda table, x: table[x], observations, input_dtype=int)[0] == 0.5


def test_measurements_are_standardised_though_they_are_guarded_or_compared():
    def guarded(weights, x):
        return jax.nn.leaky_relu(jnp.where(~jnp.isnan(x), jnp.nan_to_num(x), 0) * weights[0])

    def rectified(weights, x):
        return jax.nn.leaky_relu(x) * weights[0]

    assert after_one_step(guarded)[1].scaling.observations.count == 1
    assert after_one_step(rectified, input_dtype=float)[1].scaling.observations.count == 1


def test_with_terminations_it_matches_the_reference_but_for_what_follows_them(x64):
    """The reference counts the observation after a termination, and adds 10⁻⁸ to variances."""
    steps, initial = test_deep.stream("control")
    agent = deep.q_lambda(test_deep.TINY)
    params = agent.params(alpha=0.1)
    state = agent.learner.init(params, initial["theta"], example=rows(steps)[0])
    seen, starting, expected_rewards = [], True, test_deep.DATA["scaling"]["rewards"]
    assert (steps.discount == 0).any()
    for number, t in enumerate(rows(steps)):
        state, scaled = agent.learner.parts.through_stages(params, state, t)
        seen += [t.phi] * starting + [t.next_phi] * bool(t.discount)
        starting = bool(t.truncated or not t.discount)
        if t.discount:
            standardised = (t.next_phi - np.mean(seen, 0)) / np.std(seen, 0, ddof=1)
            np.testing.assert_allclose(scaled.next_phi, standardised, atol=1e-9)
        if number:
            factor = np.sqrt(1 + 1e-8 / state.scaling.returns.deviation**2)
            np.testing.assert_allclose(scaled.reward / factor, expected_rewards[number], atol=1e-9)


PHASE = np.arange(600) / 5
SENSORS = np.column_stack([np.sin(PHASE), np.cos(PHASE)])


@pytest.mark.parametrize(
    ("learner", "hyper"),
    [
        (gtd.tdc, {"alpha": 0.02, "lam": 0.5}),
        pytest.param(deep.stream_td(networks.mlp([8])), {}, marks=pytest.mark.slow),
    ],
)
def test_units_and_offsets_of_each_sensor_do_not_matter(learner, hyper, x64):
    options = {"seeds": 1, "steps": 500, "metrics": "predictions", "curve_points": "all"}
    units, offsets, discounts = np.array([1, 1000]), np.array([273.15, 0]), np.array([0.9, 0.5])
    streams = [
        gtd.problems.from_stream(x, x, discounts) for x in (SENSORS, SENSORS * units + offsets)
    ]
    usual, other = (
        sweep(gtd.with_scaling(learner), stream, hyper, **options).predictions[0].values[2:]
        for stream in streams
    )
    np.testing.assert_allclose((other - offsets / (1 - discounts)) / units, usual, atol=1e-6)
    returns = streams[0].returns[400:500]
    assert ((usual[-100:] - returns).std(axis=0) < 0.5 * returns.std(axis=0)).all()


def test_with_terminations_a_scaled_linear_rule_finds_the_true_values():
    """An offset in the rewards then adds more to some states than to others."""
    arrays = mdp_arrays(terminal=np.arange(4) == 3) | {"start": 0, "features": np.eye(4)}
    problem = gtd.problems.from_arrays(**arrays | {"rewards": arrays["rewards"] + 273})
    result = sweep(
        gtd.with_scaling(gtd.td), problem, {"alpha": 3e-4}, seeds=3, steps=200_000, metrics="rmsve"
    )
    assert (result.rmsve_final < 0.25 * np.std(problem.true_values[:3])).all()


@pytest.mark.slow
def test_a_state_from_before_centring_goes_on_as_it_would_have():
    stored = gtd.load(DATA / "format_2_states.nc")["scaled_replay"].isel(alpha=0, seed=0)
    uncentred = gtd.with_scaling(gtd.with_replay(deep.td(networks.mlp([4])), 40, 4), centre=False)
    centred, plain = (
        run(learner, {"alpha": 0.01}, WALK, steps=20, state=stored, metrics="rmsve")
        for learner in (SCALED, uncentred)
    )
    np.testing.assert_allclose(centred.metrics["rmsve"], plain.metrics["rmsve"], rtol=1e-6)
