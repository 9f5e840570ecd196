"""Gradient TD with gradient eligibility traces, for networks (Elelimy et al. 2025).

x = ∇q(s, a) and p = γ∇v(s′). A second network gives h, with the gradient x_w. With k = γ₋λc and
`trace_rho` for c, the traces are e = ρ(x + ke), e_w = ρ(x_w + ke_w) and the scalar z = ρ(h + kz).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gtd_jax.algorithms import traces
from gtd_jax.learner.algorithm import Algorithm, cached
from gtd_jax.learner.building import from_parts
from gtd_jax.learner.combinators import regularize
from gtd_jax.learner.eligibility import Eligibility, Trace
from gtd_jax.learner.lifting import secondary_start
from gtd_jax.learner.network import Network, check_is_network
from gtd_jax.learner.params import Params
from gtd_jax.learner.parts import Parts, Seed
from gtd_jax.learner.state import State
from gtd_jax.learner.step_bound import with_step_bound
from gtd_jax.learner.trainable import trainable, zeros_like_weights
from gtd_jax.learner.transition import Transition
from gtd_jax.learner.vectors import Vector, gradient
from gtd_jax.tracing.types import Array, Scalar, Tree, Weights


class GradientMemory(NamedTuple):
    """Last step's traces, and the factor that carries them into this one."""

    traces: dict[str, Tree]
    decay: Scalar


class Terms(NamedTuple):
    """The terms that every rule has."""

    delta: Callable[[Tree], Array]  # δ as a function of θ, since a "+" form uses the new θ
    x: Vector
    p: Vector
    e: Vector


class SecondTerms(NamedTuple):
    """The terms of a second network."""

    h: Array
    x_w: Vector
    e_w: Vector
    z: Array


def _td(theta: Tree, terms: Terms, second: SecondTerms) -> Vector:
    """δe"""
    return terms.e * terms.delta(theta)


def _gtd2(theta: Tree, terms: Terms, second: SecondTerms) -> Vector:
    """z(x − p)"""
    return (terms.x - terms.p) * second.z


def _tdc(theta: Tree, terms: Terms, second: SecondTerms) -> Vector:
    """δe − hx + z(x − p)"""
    return terms.e * terms.delta(theta) + terms.x * (second.z - second.h) - terms.p * second.z


def _regress_td_error(theta: Tree, terms: Terms, second: SecondTerms) -> Vector:
    """δe_w − hx_w"""
    return second.e_w * terms.delta(theta) - second.x_w * second.h


def _step(
    network: Network, params: Params, state: State, t: Transition
) -> tuple[Eligibility, GradientMemory | None]:
    value_of = functools.partial(network.value, t=t)
    _, x = gradient(value_of, state.theta, network)
    _, p = gradient(lambda theta: network.ahead(theta, t), state.theta, network)
    untraced: dict[str, Tree] = {"e": x}
    if state.w is not None:
        h, x_w = gradient(value_of, state.w, network)
        untraced |= {"e_w": x_w, "z": h}
    if params.lam is not None:
        k = state.trace.decay * params.lam * t.trace_rho
        untraced = jax.tree.map(lambda new, old: new + k * old, untraced, state.trace.traces)
    traced = jax.tree.map(lambda leaf: t.rho * leaf, untraced)
    memory = state.trace and GradientMemory(traced, traces.unless_truncated(t.discount, t))
    terms = Terms(lambda theta: network.td_error(theta, t), x, p, traced["e"])
    second = None if state.w is None else SecondTerms(h, x_w, traced["e_w"], traced["z"])
    return Eligibility(traced["e"], extra=(terms, second)), memory


def _start(network: Network, parts: Parts, params: Params, theta: Weights, seed: Seed) -> State:
    zero = jnp.zeros((), jnp.result_type(*jax.tree.leaves(trainable(theta, network))))
    zeros = Vector(zeros_like_weights(theta, network))
    state = State(theta)
    empty: dict[str, Tree] = {"e": zeros}
    if parts.secondary:
        state = state._replace(w=secondary_start("network", network, "w", theta, seed))
        empty |= {"e_w": zeros, "z": zero}
    return state if params.lam is None else state._replace(trace=GradientMemory(empty, zero))


_Rule = Callable[[Tree, Terms, SecondTerms], Vector]


def _rule(
    name: str,
    network: Network,
    theta: _Rule,
    w: _Rule | None,
    label: str,
) -> Algorithm:
    def direction(rule: _Rule) -> Callable[[Params, State, Transition, Eligibility], Vector]:
        return lambda params, state, t, e: rule(state.theta, *e.extra)

    check_is_network(network)
    step = functools.partial(_step, network)
    return from_parts(
        f"deep_{name}",
        theta=direction(theta),
        w=w and direction(w),
        trace=Trace("gradient", lambda params, theta: None, step, traces.LAM),
        network=network,
        start=functools.partial(_start, network),
        label=label,
        family=name,
    )


@cached
def td(network: Network) -> Algorithm:
    """Builds semi-gradient TD(λ) for a network: θ ← θ + αδe.

    Here e is the eligibility trace of the gradient ∇q(s, a).

    Args:
        network: A `gtd.Network`, such as one from `gtd.networks`.

    Returns:
        An `Algorithm` for state or action values. Without `lam` it keeps no trace.

    Raises:
        ValueError: If `network` is not a `gtd.Network`.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.td(gtd.networks.mlp([32, 32]))
        <Algorithm deep_td(alpha, lam=None): state or action values>
    """
    return _rule("td", network, _td, None, label="Deep TD")


@cached
def gtd2(network: Network) -> Algorithm:
    """Builds GTD2(λ) for a network, with a second network that predicts the TD error.

    The update is θ ← θ + αz(x − p) and w ← w + αη(δe_w − hx_w) (Elelimy et al. 2025).

    Here x = ∇q(s, a) and p = γ∇v(s′). The second network has the weights w and the output h,
    with the gradient x_w. The traces of h and x_w are z and e_w.

    Args:
        network: A `gtd.Network`, such as one from `gtd.networks`.

    Returns:
        An `Algorithm` for state or action values. `state.w` holds the second network.

    Raises:
        ValueError: If `network` is not a `gtd.Network`.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.gtd2(gtd.networks.mlp([32, 32]))
        <Algorithm deep_gtd2(alpha, eta=1.0, lam=None): state or action values>
    """
    return _rule("gtd2", network, _gtd2, _regress_td_error, label="Deep GTD2")


@cached
def tdc(network: Network) -> Algorithm:
    """Builds TDC(λ) for a network, with a second network that predicts the TD error.

    The update is θ ← θ + α(δe − hx + z(x − p)), and w learns as in `gtd.deep.gtd2` (Elelimy et al.
    2025). Here x = ∇q(s, a), p = γ∇v(s′), and h is the output of the second network. The traces of
    x and h are e and z.

    Args:
        network: A `gtd.Network`, such as one from `gtd.networks`.

    Returns:
        An `Algorithm` for state or action values. `state.w` holds the second network.

    Raises:
        ValueError: If `network` is not a `gtd.Network`.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.tdc(gtd.networks.mlp([32, 32]))
        <Algorithm deep_tdc(alpha, eta=1.0, lam=None): state or action values>
    """
    return _rule("tdc", network, _tdc, _regress_td_error, label="Deep TDC")


@cached
def tdrc(network: Network) -> Algorithm:
    """Builds TDRC(λ) for a network: `gtd.deep.tdc` with a penalty on the second network.

    The hyper-parameter `reg` pulls all of the second network's weights towards 0.

    Args:
        network: A `gtd.Network`, such as one from `gtd.networks`.

    Returns:
        An `Algorithm` for state or action values. `state.w` holds the second network.

    Raises:
        ValueError: If `network` is not a `gtd.Network`.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.tdrc(gtd.networks.mlp([32, 32]))
        <Algorithm deep_tdrc(alpha, eta=1.0, lam=None, reg=1.0): state or action values>
    """
    return regularize(tdc(network)).alias("deep_tdrc", "Deep TDRC")


@cached
def stream_td(network: Network) -> Algorithm:
    """Builds Stream TD(λ), whose step is shortened where it would overshoot (Elsayed et al. 2024).

    It is `gtd.with_step_bound(gtd.deep.td(network))`, with the published α = 1, λ = 0.8 and κ = 2.
    The published learner also scales its observations and rewards, which `gtd.with_scaling` adds.
    It does not centre them, as with `centre=False`.

    Args:
        network: Gives the values.

    Returns:
        A learner of state or action values.

    Raises:
        ValueError: If `network` is no `gtd.Network`.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.stream_td(gtd.networks.mlp([32, 32])).params()
        Params(alpha=1.0, lam=0.8, kappa=2.0)
    """
    bounded = with_step_bound(td(network)).with_defaults(alpha=1.0, lam=0.8)
    published = dataclasses.replace(bounded, family="stream", variant=0)
    return published.alias("deep_stream_td", "Stream TD(λ)")
