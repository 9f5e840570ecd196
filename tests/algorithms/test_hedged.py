"""Hedged TD and averaging: their numbers, and how they meet the rest of the library."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gtd_jax as gtd
from tests.helpers import near, random_stream, reference, replay, rows, sweep

EXPECTED = reference("hedged_td")
AVERAGED_TD = gtd.with_averaging(gtd.td)
RULES = {rule.name: rule for rule in (gtd.hedged_td, AVERAGED_TD, gtd.with_averaging(gtd.tdc))}
both = pytest.mark.parametrize("rule", [gtd.hedged_td, AVERAGED_TD], ids=lambda rule: rule.name)
KEY = jax.random.key(0)
THETA = np.array([0.3, -0.2, 0.5, 0.1])


def history(rule, params, state, stream):
    return jax.lax.scan(lambda state, t: (rule.update(params, state, t),) * 2, state, stream)[1]


@pytest.mark.parametrize(
    "case", EXPECTED["cases"], ids=lambda case: f"{case['rule']}{case['hyper']}"
)
def test_the_weights_are_those_of_a_separate_implementation(case, x64):
    columns = {name: np.array(15 * values) for name, values in EXPECTED["stream"].items()}
    columns[case["ratio"]] = columns.pop("ratio")
    columns["next_phi"] += case["growth"] * columns["phi"]
    rule = RULES[case["rule"]]
    params = rule.params(**case["hyper"])
    states = history(rule, params, rule.init(params, EXPECTED["start"]), gtd.Transition(**columns))
    found = states.theta[np.array(EXPECTED["after_steps"]) - 1]
    np.testing.assert_allclose(found, case["theta"], rtol=0, atol=1e-9)
    if case["growth"]:  # TD diverges, so the fast half must have started again
        assert (states.fast.weights == states.safe.weights).all(axis=1).any()


@pytest.mark.parametrize(("alpha", "lam"), [(0.1, None), (1000.0, None), (1000.0, 0.9)])
def test_without_noise_no_step_raises_the_safe_halfs_energy(alpha, lam, x64):
    stream = random_stream()
    reward = (stream.phi - stream.discount[:, None] * stream.next_phi) @ THETA
    params = gtd.hedged_td.params(alpha=alpha, lam=lam)
    first = gtd.hedged_td.init(params, np.ones(4))
    states = history(gtd.hedged_td, params, first, stream.replace(reward=reward))
    gaps = ((states.safe.weights - THETA) ** 2).sum(axis=1) / (4 * alpha)
    secondary = (states.w**2).sum(axis=1)
    step = alpha / np.sqrt(1 + np.arange(1, 40) / 100) / 4
    assert (gaps[1:] + secondary[1:] / step <= (gaps[:-1] + secondary[:-1] / step) + 1e-15).all()
    assert gaps[-1] < gaps[0]


@both
def test_the_mean_keeps_moving_in_float32(rule):
    """A change of β times the gap is below the rounding of these weights."""
    params = rule.params(alpha=1.0)
    state = rule.init(params, [1000.0])._replace(steps=jnp.float32(4e5))
    ones = np.ones(200_000, np.float32)
    t = gtd.Transition(
        phi=ones[:, None], reward=1001 * ones, discount=0 * ones, next_phi=ones[:, None]
    )
    assert history(rule, params, state, t).theta[-1, 0] - 1000 == near(1 - (4 / 6) ** 4, abs=0.01)


@both
def test_in_a_horde_each_prediction_counts_its_own_steps(rule, x64):
    stream, params = random_stream(), rule.params(alpha=0.1, lam=0.5)
    active = np.stack([np.ones(40, bool), np.arange(40) % 3 > 0], axis=1)
    pair = replay(gtd.horde(rule), params, np.stack([THETA] * 2), stream.replace(active=active))
    assert pair.steps.tolist() == [40, 26]
    for number in range(2):
        alone = replay(rule, params, THETA, stream.replace(active=active[:, number]))
        np.testing.assert_allclose(pair.theta[number], alone.theta, atol=1e-12)
    resting = rule.update(params, alone, rows(stream)[0].replace(active=False))
    changed = jax.tree.map(lambda a, b: bool((a != b).any()), resting, alone)
    paths = [jax.tree_util.keystr(path) for path, x in jax.tree.leaves_with_path(changed) if x]
    assert paths
    assert all(".trace." in path for path in paths)


@both
def test_on_a_stream_a_saved_run_goes_on_as_if_unbroken(rule, tmp_path):
    signal = np.sin(np.arange(300) / 3)
    table = np.column_stack([signal, np.roll(signal, 1), np.ones(300)])
    stream = gtd.problems.from_stream(table, signal, 0.5)
    options = {"seeds": 1, "keep_state": True}
    whole = sweep(rule, stream, {"alpha": 0.1}, steps=200, **options)
    gtd.save(sweep(rule, stream, {"alpha": 0.1}, steps=100, **options), tmp_path / "half.nc")
    half = gtd.load(tmp_path / "half.nc")
    rest = sweep(rule, stream, {"alpha": 0.1}, steps=100, state=half, **options)
    np.testing.assert_allclose(rest["state.theta"], whole["state.theta"], atol=1e-6)
    assert gtd.state_of(rest.isel(seed=0), rule).steps == 200
    assert rest.return_error_mean < half.return_error_mean


@both
@pytest.mark.slow
def test_on_a_log_the_weights_reach_tds_fixed_point(rule):
    actions = np.random.RandomState(0).randint(2, size=4000)  # action a leads to state a
    log = gtd.problems.from_log(
        observations=np.roll(actions, 1),
        actions=actions,
        rewards=1.0 * actions,
        next_observations=actions,
        terminated=np.arange(4000) % 10 == 9,
        behaviour_prob=np.full(4000, 0.5),
        target=np.array([[0.2, 0.8]] * 2),
        features=np.eye(2),
        discount=0.5,
    )
    errors = sweep(rule, log, {"alpha": 0.1}, seeds=4, steps=20_000).rmspbe.mean("seed")
    assert errors[-1] < 0.1 * errors[0]


def test_hedged_td_neither_diverges_nor_stalls_where_td_diverges_and_rewards_are_large():
    phi, moves = np.array([[1.0], [2.0]]), np.tile(np.eye(2), (2, 1, 1))
    arrays = moves, 10 * (phi - 0.99 * phi.T), 0.99, [[0.8, 0.2]] * 2, [1, 1], phi, 0
    problem = gtd.problems.from_arrays(*arrays, initial_weights=[11.0])
    result = sweep(gtd.hedged_td, problem, {"alpha": [0.01, 1, 100]}, seeds=4, steps=50_000)
    assert result.rmspbe_final.max() < 1e-2 * result.rmspbe[..., 0].min()


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [
        gtd.with_optimizer(gtd.deep.tdrc(gtd.networks.mlp([4])), optax.adam),
        gtd.with_replay(gtd.deep.td(gtd.networks.mlp([4])), buffer_size=8, batch_size=2),
        gtd.with_scaling(gtd.deep.td(gtd.networks.rtu(2))),
    ],
    ids=["adam", "replay", "scaled recurrent"],
)
def test_a_network_learns_as_ever_and_the_mean_predicts(learner, x64):
    averaged, params, stream = (
        gtd.with_averaging(learner),
        learner.params(alpha=0.05),
        random_stream(),
    )
    example = rows(stream)[0]
    theta = learner.network.init(KEY, example.phi, 1)
    first = averaged.init(params, theta, key=KEY, example=example)
    states = history(averaged, params, first, stream)
    plain = history(learner, params, first.inner, stream)
    shares = np.cumprod(np.append(1, np.arange(39, 0, -1) / np.arange(43, 4, -1)))[::-1]
    shares *= 4 / (np.arange(40) + 4)
    for mean, iterates in zip(*map(jax.tree.leaves, (states.theta, plain.theta)), strict=True):
        np.testing.assert_allclose(mean[-1], np.tensordot(shares, iterates, 1), atol=1e-12)

    # A learner that does not learn, and is handed the mean before each step, has the mean's carry.
    def follow(state, step):
        t, theta = step
        return learner.update(params._replace(alpha=0.0), state, t)._replace(theta=theta), None

    follower = jax.lax.scan(follow, first.inner, (stream, states.theta))[0]
    last = jax.tree.map(lambda leaf: leaf[-1], states)
    (value,) = averaged.predict(last, example.phi)
    assert value == near(learner.predict(follower, example.phi)[0], abs=1e-12)
    assert abs(value - learner.predict(last.inner, example.phi)) > 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learner", "problem"),
    [
        (gtd.deep.td(gtd.networks.mlp([8])), gtd.problems.random_walk),
        (gtd.deep.td(gtd.networks.rtu(2)), gtd.problems.trace_conditioning),
        (gtd.differential_gq, gtd.problems.differential_counterexample),
    ],
    ids=["network", "recurrent", "differential"],
)
def test_a_sweep_with_averaging_holds_the_plain_run_and_goes_on(learner, problem):
    averaged, task = gtd.with_averaging(learner), problem()
    options = {"seeds": 1, "steps": 300, "keep_state": True}
    plain, result = (sweep(rule, task, {"alpha": 0.01}, **options) for rule in (learner, averaged))
    assert {name for name in plain if "state" not in name} <= set(result)
    inner, expected = gtd.state_of(result, averaged).inner, gtd.state_of(plain, learner)
    for found, weights in zip(*map(jax.tree.leaves, (inner.theta, expected.theta)), strict=True):
        np.testing.assert_allclose(found, weights, atol=1e-5)
    more = sweep(averaged, task, {"alpha": 0.01}, state=result, **options)
    assert more["state.steps"] == 600


@both
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (gtd.agent, "is not for control"),
        (lambda rule: gtd.actor_critic(rule, gtd.networks.linear()), "is not for control"),
        (lambda rule: gtd.with_network(rule, gtd.networks.linear()), "with_averaging, horde"),
        (lambda rule: gtd.with_averaging(gtd.horde(rule)), "it is a horde"),
        (lambda rule: gtd.exact.stability(rule, {"alpha": 0.1}, gtd.problems.baird()), "affine"),
        (
            lambda rule: gtd.exact.expected_mspbe(
                rule, {"alpha": 0.1}, gtd.problems.baird(), steps=5
            ),
            "affine",
        ),
    ],
)
def test_what_does_not_suit_is_refused(rule, use, message):
    with pytest.raises(ValueError, match=message):
        use(rule)


def test_averaging_refuses_agents_and_values_that_it_cannot_average():
    own = gtd.from_parts("own", theta=abs, predict=lambda state, x: x @ state.w)
    for algorithm, message in (gtd.agents.qrc, "it is an agent"), (own, "predict of its own"):
        with pytest.raises(ValueError, match=message):
            gtd.with_averaging(algorithm)
