"""Gradient TD for any smooth values, with a tangent vector for w (Maei et al. 2009).

x = ∇v(s), p = γ∇v(s′), and K = (ρδ − x·w)Hw with the Hessian H = ∇²v(s).
"""

from collections.abc import Callable

import jax

from gtd_jax.learner.algorithm import Algorithm, cached
from gtd_jax.learner.building import from_parts
from gtd_jax.learner.eligibility import Eligibility, no_trace
from gtd_jax.learner.network import Network, check_is_network, refuse_recurrent
from gtd_jax.learner.params import Params
from gtd_jax.learner.parts import Parts, Seed
from gtd_jax.learner.recurrence import NO_CURVATURE
from gtd_jax.learner.state import State
from gtd_jax.learner.trainable import trainable, zeros_like_weights
from gtd_jax.learner.transition import Transition
from gtd_jax.learner.vectors import Vector, gradient, of_trainable
from gtd_jax.tracing.types import Array, Scalar, Tree, Weights

_Rule = Callable[[Scalar, Array, Array, Vector, Vector, Vector], Vector]


def _gtd2(rho: Scalar, delta: Array, h: Array, x: Vector, p: Vector, k: Vector) -> Vector:
    """(x − ρp)(x·w) − K"""
    return (x - p * rho) * h - k


def _tdc(rho: Scalar, delta: Array, h: Array, x: Vector, p: Vector, k: Vector) -> Vector:
    """ρ(δx − p(x·w)) − K"""
    return (x * delta - p * h) * rho - k


def _regress(rho: Scalar, delta: Array, h: Array, x: Vector, p: Vector, k: Vector) -> Vector:
    """(ρδ − x·w)x"""
    return x * (rho * delta - h)


def _start(parts: Parts, params: Params, theta: Weights, seed: Seed) -> State:
    return State(theta, zeros_like_weights(theta, parts.network))


def _maei(name: str, network: Network, theta: _Rule, label: str, family: str) -> Algorithm:
    def direction(rule: _Rule) -> Callable[[Params, State, Transition, Eligibility], Vector]:
        def compute(params: Params, state: State, t: Transition, e: Eligibility) -> Vector:
            def value_gradient(theta: Tree) -> Vector:
                return gradient(lambda weights: network.value(weights, t), theta, network)[1]

            trainable_theta = trainable(state.theta, network)
            x, curvature = jax.jvp(
                of_trainable(value_gradient, state.theta), (trainable_theta,), (state.w,)
            )
            p = gradient(lambda weights: network.ahead(weights, t), state.theta, network)[1]
            delta = network.td_error(state.theta, t)
            h = x @ Vector(state.w)
            return rule(t.rho, delta, h, x, p, curvature * (t.rho * delta - h))

        return compute

    check_is_network(network)
    refuse_recurrent(network, name, NO_CURVATURE)
    return from_parts(
        name,
        theta=direction(theta),
        w=direction(_regress),
        trace=no_trace,
        network=network,
        start=_start,
        variant=3,
        label=label,
        family=family,
    )


@cached
def maei_gtd2(network: Network) -> Algorithm:
    """Builds the GTD2 that descends a network's MSPBE: θ ← θ + α((x − ρp)(x·w) − K).

    Here x = ∇v(s), p = γ∇v(s′), and K = (ρδ − x·w)Hw with the Hessian H = ∇²v(s). The secondary
    weights follow w ← w + αη(ρδ − x·w)x (Maei et al. 2009).

    Args:
        network: A `gtd.Network`, such as one from `gtd.networks`.

    Returns:
        An `Algorithm` for state or action values. It has no trace, and its `state.w` is shaped
        like the weights that it learns.

    Raises:
        ValueError: If `network` is not a `gtd.Network`.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.maei_gtd2(gtd.networks.mlp([32, 32]))
        <Algorithm maei_gtd2(alpha, eta=1.0): state or action values>
    """
    return _maei("maei_gtd2", network, _gtd2, label="Maei's GTD2", family="gtd2")


@cached
def maei_tdc(network: Network) -> Algorithm:
    """Builds the TDC that descends a network's MSPBE: θ ← θ + α(ρ(δx − p(x·w)) − K).

    Here x = ∇v(s), p = γ∇v(s′), and K = (ρδ − x·w)Hw with the Hessian H = ∇²v(s). The secondary
    weights follow w ← w + αη(ρδ − x·w)x (Maei et al. 2009).

    Args:
        network: A `gtd.Network`, such as one from `gtd.networks`.

    Returns:
        An `Algorithm` for state or action values. It has no trace, and its `state.w` is shaped
        like the weights that it learns.

    Raises:
        ValueError: If `network` is not a `gtd.Network`.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.maei_tdc(gtd.networks.mlp([32, 32]))
        <Algorithm maei_tdc(alpha, eta=1.0): state or action values>
    """
    return _maei("maei_tdc", network, _tdc, label="Maei's TDC", family="tdc")
