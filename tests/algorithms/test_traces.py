"""Traced learners against a plain transcription of their equations, and known mistakes."""

import itertools

import jax
import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import mdp_arrays, random_stream, replay, rows, some_params, sweep

THETA = np.array([0.3, -0.2, 0.5, 0.1])
NAMES = [
    "td",
    "tdc",
    "tdrc",
    "gtd2",
    "proximal_gtd2",
    "htd",
    "etd",
    "tree_backup",
    "vtrace",
    "abtd",
    "true_online_tdc",
    "lstd",
]
traced = pytest.mark.parametrize("name", NAMES)


def by_the_book(name, stream, alpha=0.05, eta=0.7, lam=0.6, followon_decay=None):
    beta, theta, old_theta = alpha * eta, THETA, THETA
    w = e = e_b = e_g = e_w = np.zeros(4)
    g_old = rho_old = pi_old = mu_old = followon = 0.0
    A, b = np.eye(4), THETA
    for t in rows(stream):
        x, p, rho, k = t.phi, t.discount * t.next_phi, t.rho, g_old * lam
        one_minus_lam = 1 if t.truncated else 1 - lam
        delta, before = t.reward + theta @ (p - x), theta
        if name == "etd":
            c = g_old if followon_decay is None else followon_decay * (g_old > 0)
            followon = t.interest + c * rho_old * followon
            e = rho * (k * e + (lam * t.interest + (1 - lam) * followon) * x)
        elif name in ("tree_backup", "vtrace", "abtd"):
            nu = min(2 * lam + max(0, 2 * lam - 1) * (2 - 2), 1 / max(pi_old, mu_old, 1e-9))
            kept = {
                "tree_backup": lam * pi_old,
                "vtrace": lam * min(rho_old, 1),
                "abtd": nu * pi_old,
            }
            e_b = g_old * kept[name] * e_b + x
            e = (min(rho, 1) if name == "vtrace" else rho) * e_b
        elif name == "true_online_tdc":
            e = rho * (k * e + alpha * (1 - rho * k * e @ x) * x)
            e_g = rho * (k * e_g + x)
            e_w = rho_old * k * e_w + beta * (1 - rho_old * k * e_w @ x) * x
        else:
            e, e_b = rho * (x + k * t.trace_rho * e), k * e_b + x

        if name in ("tdc", "tdrc"):
            theta = theta + alpha * (delta * e - one_minus_lam * (e @ w) * p)
            w = w + beta * (delta * e - (x @ w) * x - (name == "tdrc") * w)
        elif name in ("gtd2", "proximal_gtd2"):
            at_theta, at_w = theta, w
            for _ in range(1 + (name == "proximal_gtd2")):
                at_theta, at_w = (
                    theta + alpha * ((x @ at_w) * x - one_minus_lam * (e @ at_w) * p),
                    w + beta * ((t.reward + at_theta @ (p - x)) * e - (x @ at_w) * x),
                )
            theta, w = at_theta, at_w
        elif name == "htd":
            theta = theta + alpha * (delta * e + (x - p) * ((e - e_b) @ w))
            w = w + beta * (delta * e - (x - p) * (e_b @ w))
        elif name == "true_online_tdc":
            online = (e - alpha * rho * x) * ((theta - old_theta) @ x)
            theta = theta + delta * e + online - alpha * one_minus_lam * (w @ e_g) * p
            w = w + rho * delta * e_w - beta * (x @ w) * x
        elif name == "lstd":
            A, b = A + np.outer(e, x - p), b + t.reward * e
            theta = np.linalg.solve(A, b)
        else:
            theta = theta + alpha * delta * e
        g_old = 0 if t.truncated else t.discount
        old_theta, rho_old, pi_old, mu_old = before, rho, t.target_prob, t.behaviour_prob
    return theta


def learned(name, stream, **hyper):
    algorithm = getattr(gtd, name)
    return replay(algorithm, some_params(algorithm, **hyper), THETA, stream).theta


@traced
def test_varying_ratio_and_discount_across_terminations_and_truncations(name, x64):
    """Any flipped sign, dropped ratio, or current value in place of the previous one shows here."""
    stream = random_stream()
    np.testing.assert_allclose(learned(name, stream), by_the_book(name, stream), atol=1e-11)


@pytest.mark.parametrize("name", ["td", "tdc", "gtd2", "lstd"])
def test_action_values_put_the_ratio_in_the_trace_only(name, x64):
    stream = random_stream(values="action")
    np.testing.assert_allclose(learned(name, stream), by_the_book(name, stream), atol=1e-11)


@pytest.mark.parametrize("decay", [None, 0.0, 0.4])
def test_emphasis_with_interest(decay, x64):
    stream = random_stream().replace(interest=np.linspace(0, 2, 40))
    expected = by_the_book("etd", stream, followon_decay=decay)
    np.testing.assert_allclose(learned("etd", stream, followon_decay=decay), expected, atol=1e-11)


@traced
def test_no_lam_is_lam_zero_without_the_trace(name, x64):
    stream, algorithm = random_stream(), getattr(gtd, name)
    without = some_params(algorithm, lam=None, zeta=None)
    assert all(leaf.ndim == 0 for leaf in jax.tree.leaves(algorithm.init(without, THETA).trace))
    np.testing.assert_allclose(
        learned(name, stream, lam=None, zeta=None),
        learned(name, stream, lam=0.0, zeta=0.0),
        atol=1e-12,
    )


def two_steps(**first):
    """From state 0 to state 1 without reward, then to the end with reward 1."""
    x = np.eye(2)
    fields = {"discount": np.array([0.9, 0]), "rho": np.array([2.0, 0.5])} | first
    stream = gtd.Transition(phi=x, reward=np.array([0.0, 1]), next_phi=x[::-1], **fields)
    return replay(gtd.td, gtd.td.params(alpha=1.0, lam=0.5), np.zeros(2), stream).theta


def test_the_last_reward_reaches_back_with_both_ratios_and_the_previous_discount():
    np.testing.assert_allclose(two_steps(), [2 * 0.9 * 0.5 * 0.5, 0.5])


def test_traces_are_cut_after_termination_and_truncation():
    np.testing.assert_allclose(two_steps(discount=np.zeros(2)), [0, 0.5])
    np.testing.assert_allclose(two_steps(truncated=np.array([True, False])), [0, 0.5])


@traced
def test_a_non_finite_update_is_not_skipped(name):
    stream = random_stream(10)
    assert not np.isfinite(learned(name, stream.replace(reward=np.full(10, np.inf)))).all()


def test_an_interest_that_would_be_ignored_is_refused():
    params, t = gtd.td.params(alpha=0.1), rows(random_stream())[0]
    with pytest.raises(ValueError, match="interest"):
        gtd.td.update(params, gtd.td.init(params, THETA), t.replace(interest=0.5))
    problem = gtd.problems.from_arrays(**mdp_arrays(), interest=[1, 0, 2, 1])
    with pytest.raises(ValueError, match=r"tdc.*interest"):
        sweep(gtd.tdc, problem, {"alpha": 0.1}, seeds=1, steps=5)
    assert not sweep(gtd.etd, problem, {"alpha": 0.01}, seeds=1, steps=5).diverged.any()


@pytest.mark.release
@traced
def test_tabular_learners_reach_the_values_that_theory_gives(name):
    arrays = mdp_arrays(5, features=np.eye(4), discount=0.6)
    problem, algorithm = gtd.problems.from_arrays(**arrays), getattr(gtd, name)
    expected = problem.true_values
    if name == "vtrace":  # clipping ρ evaluates a policy between the target and the behaviour
        clipped = np.minimum(arrays["target"], arrays["behaviour"])
        between = arrays | {"target": clipped / clipped.sum(axis=1, keepdims=True)}
        expected = gtd.problems.from_arrays(**between).true_values
        assert np.abs(expected - problem.true_values).max() > 0.1
    params = some_params(algorithm, alpha=0.002, eta=2.0)
    result = sweep(
        algorithm, problem, params, seeds=32, steps=100_000, curve_points=0, weights=True
    )
    np.testing.assert_allclose(result.theta.mean("seed"), expected, atol=0.025)


@pytest.mark.parametrize("trace", [gtd.traces.tree_backup, gtd.traces.action_dependent])
def test_corrections_hold_for_traces_that_only_vary_lambda(trace, x64):
    """TDC's and GTD2's directions must agree in expectation, whatever w is."""
    problem = gtd.problems.from_arrays(**mdp_arrays(2))
    stream, _ = gtd.experience(problem, jax.random.key(0), steps=200_000)
    w, means = np.array([1.0, -2, 0.5]), []
    for base in (gtd.gtd2, gtd.td):
        algorithm = gtd.with_trace(base, trace)
        parts, params = algorithm.parts, some_params(algorithm, lam=0.9, zeta=0.4)
        state = algorithm.init(params, np.zeros(3))._replace(w=w)

        def step(state, t, base=base, parts=parts, params=params):
            e, memory = parts.trace.step(params, state, t)
            exact = (t.phi - t.discount * t.next_phi) * (e.vector @ w)  # a sample of Aᵀw
            direction = parts.directions["theta"](params, state, t, e)
            return state._replace(trace=memory), direction if base is gtd.gtd2 else exact

        means.append(jax.lax.scan(step, state, stream)[1].mean(axis=0))
    np.testing.assert_allclose(*means, atol=0.01)
    assert np.abs(means[0]).max() > 0.1


def test_traces_that_break_a_rule_are_refused():
    pairs = [*itertools.product([gtd.tdc, gtd.gtd2], [gtd.traces.emphatic, gtd.traces.vtrace])]
    for algorithm, trace in [*pairs, (gtd.hybrid_gq, gtd.traces.standard)]:
        with pytest.raises(ValueError, match=algorithm.name):
            gtd.with_trace(algorithm, trace)
