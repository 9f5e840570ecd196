import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gtd_jax as gtd
from tests.helpers import random_stream, replay, rows, run, sweep

ETA, KEPT = 0.25, 1 - 2**-14
BAIRD = gtd.problems.baird()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("values", ["state", "action"])
@pytest.mark.parametrize("lam", [None, 0.7])
def test_the_energy_identity_holds_sample_by_sample(lam, values):
    """It holds around any θ*, so one is drawn at random."""
    alpha, (solution, theta) = 0.3, np.random.default_rng(1).normal(size=(2, 4))
    params = gtd.damped_td.params(alpha=alpha, lam=lam)
    state, update = gtd.damped_td.init(params, theta), jax.jit(gtd.damped_td.update)
    e, decay, dampings = np.zeros(4), 0, []

    def energy(state):
        u = state.theta - solution - state.w / ETA
        return (ETA * u @ u + state.w @ state.w) / 2

    for t in rows(random_stream(values=values)):
        z = t.phi + decay * (lam or 0) * t.trace_rho * e
        e, decay = t.rho * z, t.discount * ~t.truncated
        new, h = update(params, state, t), z @ state.w
        made = new.statistics.made - KEPT * state.statistics.made
        taken_out = alpha * ETA * new.statistics.damping * h**2
        noise = alpha * ETA * t.rho * gtd.td_error(solution, t) * h
        np.testing.assert_allclose(
            energy(new) - energy(state), (1 + ETA) * made - taken_out + noise, atol=1e-12
        )
        state = new
        dampings.append(new.statistics.damping)
    assert max(dampings) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("hyper", [{"alpha": 0.05}, {"alpha": 0.05, "lam": 0.8}])
@pytest.mark.parametrize("problem", [gtd.problems.boyan_chain(), gtd.problems.random_walk()])
def test_it_is_td_bit_for_bit_while_it_does_not_damp(problem, hyper):
    for seed in range(2):  # one at a time, since runs that go together add in another order
        results = sweep(
            [gtd.td, gtd.damped_td], problem, hyper, seeds=[seed], steps=2000, weights=True
        )
        np.testing.assert_array_equal(results["td"].theta, results["damped_td"].theta)


@pytest.mark.slow
@pytest.mark.parametrize("by_action", [False, True])
def test_it_converges_where_td_diverges(by_action):
    baird, options = gtd.problems.baird(by_action), {"seeds": 3, "steps": 20_000}
    results = sweep([gtd.td, gtd.damped_td], baird, {"alpha": 0.01}, **options)
    assert (results["td"].rmspbe_final > 100).all()
    damped = results["damped_td"]
    assert (damped.rmspbe_final < damped.rmspbe.sel(step=0) / 20).all()


@pytest.mark.parametrize(("reward", "feature"), [(2.0**20, 1), (2.0**-20, 2.0**10), (1, 2.0**-10)])
def test_units_make_no_difference(reward, feature):
    stream, theta = gtd.experience(BAIRD, jax.random.key(0), steps=200)[0], BAIRD.initial_weights
    stream = gtd.Transition(
        phi=stream.phi,
        reward=np.sin(np.arange(200)),
        discount=stream.discount,
        next_phi=stream.next_phi,
        rho=stream.rho,
    )

    def final(reward, feature):
        scaled = stream.replace(
            reward=reward * stream.reward,
            phi=feature * stream.phi,
            next_phi=feature * stream.next_phi,
        )
        params = gtd.damped_td.params(alpha=0.01 / feature**2)
        return replay(gtd.damped_td, params, theta * reward / feature, scaled)

    usual, scaled = final(1.0, 1.0), final(reward, feature)
    assert usual.statistics.damping > 0
    np.testing.assert_allclose(scaled.theta * feature / reward, usual.theta, rtol=1e-5)


def test_sparse_features_with_repeats_give_the_dense_result():
    rng, stream = np.random.default_rng(0), random_stream()
    phi, next_phi = (
        gtd.Sparse(rng.integers(6, size=(40, 4)), x, 6) for x in (stream.phi, stream.next_phi)
    )
    sparse = gtd.Transition(
        phi=phi, reward=stream.reward, discount=0.9 * np.ones(40), next_phi=next_phi, rho=stream.rho
    )
    dense = sparse.replace(phi=phi.dense(), next_phi=next_phi.dense())
    params = gtd.damped_td.params(alpha=0.2, min_damping=1)
    one, other = (replay(gtd.damped_td, params, 5 * jnp.arange(6.0), t) for t in (sparse, dense))
    np.testing.assert_allclose(one.statistics, other.statistics, rtol=1e-4)
    np.testing.assert_allclose(one.theta, other.theta, atol=1e-4)


def test_the_damping_outlasts_a_stage():
    first = run(gtd.damped_td, {"alpha": 0.005}, BAIRD, steps=1000).state
    second = run(gtd.damped_td, {"alpha": 0.005}, BAIRD, steps=1, state=first).state
    assert second.statistics.damping == pytest.approx(float(first.statistics.damping), rel=0.3)
    assert second.statistics.damping > 0


def test_a_linear_network_gives_the_linear_rule():
    hyper, options = {"alpha": 0.002, "lam": 0.3}, {"steps": 300}
    linear = run(gtd.damped_td, hyper, BAIRD, **options).state
    for curvature in False, True:
        learner = gtd.deep.damped_td(gtd.networks.linear(), curvature=curvature)
        deep = run(learner, hyper, BAIRD, **options).state
        np.testing.assert_allclose(deep.theta.ravel(), linear.theta, rtol=1e-3)


def test_curvature_tames_the_spiral():
    learners = [gtd.deep.damped_td(gtd.networks.spiral(), curvature=flag) for flag in (False, True)]
    options = {"seeds": 1, "steps": 10**6, "metrics": "rmsve"}
    flat, curved = sweep(learners, gtd.problems.spiral(), {"alpha": 2e-7}, **options).values()
    assert flat.rmsve.max() > 3 * flat.rmsve[0, 0]
    assert curved.rmsve_final < 0.6 * curved.rmsve[0, 0]


@pytest.mark.parametrize(
    "combine",
    [
        gtd.with_replay,
        gtd.regularize,
        gtd.recompute_td_error,
        gtd.with_step_bound,
        lambda rule: gtd.with_optimizer(rule, optax.adam),
        lambda rule: gtd.with_network(rule, gtd.networks.linear()),
    ],
)
def test_what_would_break_the_identity_is_refused(combine):
    with pytest.raises(ValueError, match="does not apply to damped_td"):
        combine(gtd.damped_td)
    with pytest.raises(ValueError, match="does not apply to deep_damped_td"):
        combine(gtd.deep.damped_td(gtd.networks.linear()))


@pytest.mark.usefixtures("x64")
def test_its_two_newer_rivals_follow_their_equations():
    alpha, stream = 0.1, random_stream()

    def saddle(theta, w, t):
        ahead, h = t.discount * t.next_phi, t.phi @ w
        metric = (np.outer(t.phi, t.phi - ahead) + np.outer(t.phi - ahead, t.phi)) / 2
        delta = t.reward + (ahead - t.phi) @ theta
        return np.array([t.rho * h * (t.phi - ahead), t.rho * delta * t.phi - metric @ w])

    mirrored = np.zeros((2, 4))
    theta, w = np.zeros((2, 4))
    for t in rows(stream):
        mirrored += alpha * saddle(*(mirrored + alpha * saddle(*mirrored, t)), t)
        ahead, h, share = t.discount * t.next_phi, t.phi @ w, min(1, 4 * abs(t.rho - 1))
        theta = theta + alpha * t.rho * (
            (t.reward + (ahead - t.phi) @ theta) * t.phi - share * h * ahead
        )
        step = alpha * t.rho / (1 + alpha * t.rho * t.phi @ t.phi)
        w = w + step * (t.reward + (ahead - t.phi) @ theta - h) * t.phi
    for rule, expected in (gtd.sthtd_mp, mirrored), (gtd.faded_gq_plus, (theta, w)):
        state = replay(rule, rule.params(alpha=alpha), jnp.zeros(4), stream)
        np.testing.assert_allclose([state.theta, state.w], expected, atol=1e-12)
