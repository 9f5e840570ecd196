"""Damped TD: TD, until its own steps make energy. `docs/damped_td.md` derives it.

x is φ, or with a network the gradient of the value, and d = x − γx′. The trace is e = ρz, where z
is x if there is no λ. The secondary weights w follow the steps of θ, and h = z·w.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gtd_jax.algorithms import traces
from gtd_jax.learner.algorithm import Algorithm, cached, td_error
from gtd_jax.learner.building import from_parts
from gtd_jax.learner.eligibility import Eligibility, Trace
from gtd_jax.learner.network import Network, check_is_network
from gtd_jax.learner.params import Params, non_negative
from gtd_jax.learner.parts import Parts, Seed
from gtd_jax.learner.state import State
from gtd_jax.learner.trainable import zeros_like_weights
from gtd_jax.learner.transition import Transition
from gtd_jax.learner.vectors import Vector, gradient
from gtd_jax.tracing.types import Array, Weights

ETA = 0.25  # the share of each step that w takes
GAIN = 9.0  # (1 + √η)²/η. Below (1 + η)/η, the damping could not outgrow the energy
KEPT = 1 - 2**-14  # of both sums on each step, so that float32 holds them and old tasks fade


class Energy(NamedTuple):
    """What decides the damping.

    Attributes:
        made: y, the energy that TD's own steps have made, less an allowance for noise.
        exposure: c, the sum of αh². A damping of g takes out g times that.
        damping: The g of the latest step. While it is 0, the rule is TD.
    """

    made: Array
    exposure: Array
    damping: Array


class _Terms(NamedTuple):
    value: Array
    delta: Array
    x: Any
    ahead: Any  # γx′
    w: Any
    z: Any = None
    h: Any = None
    damping: Any = None


def _linear(state: State, t: Transition) -> _Terms:
    delta, ahead = td_error(state.theta, t), t.discount * t.next_phi
    return _Terms(t.phi @ state.theta, delta, t.phi, ahead, state.w)


def _with_gradients(network: Network, state: State, t: Transition) -> _Terms:
    value, x = gradient(functools.partial(network.value, t=t), state.theta)
    ahead = gradient(lambda theta: network.ahead(theta, t), state.theta)[1]
    return _Terms(value, network.td_error(state.theta, t), x, ahead, Vector.of(state.w))


def _trace(
    terms_of: Callable[[State, Transition], _Terms], params: Params, state: State, t: Transition
) -> tuple[Eligibility, traces.Memory | None]:
    terms = terms_of(state, t)
    z = terms.x if params.lam is None else traces.accumulated(params, state.trace, terms.x, t)
    e = t.rho * z
    memory = state.trace and traces.Memory(e, traces.unless_truncated(t.discount, t))
    return Eligibility(e, extra=terms._replace(z=z, h=z @ terms.w)), memory


def _observe(
    params: Params, state: State, t: Transition, e: Eligibility
) -> tuple[Eligibility, Energy]:
    """Chooses the damping g, and adds this step's energy. Here Δu = αρhd and Δw = η(Δθ − Δu)."""
    (value, delta, x, ahead, w, z, h, _), (made, exposure, _) = e.extra, state.statistics
    alpha, d = params.alpha, x - ahead
    zz, zd, dd = z @ z, z @ d, d @ d

    # g = k·max(0, y)/c, and then g/(1 + αg‖z‖²), so that the damping cannot overshoot.
    wanted = GAIN * jnp.maximum(made, 0) + params.min_damping * exposure
    damping = wanted / jnp.where(exposure > 0, exposure + alpha * wanted * zz, jnp.inf)

    along_z, along_d = alpha * (t.rho * delta - damping * h), alpha * t.rho * h  # Δθ and Δu
    du_du = along_d**2 * dd
    dw_dw = ETA**2 * (along_z * (along_z * zz - 2 * along_d * zd) + du_du)
    # On-policy, the TD error at the solution has a mean square of at most r² + 2rv.
    noise = 2 * (alpha * ETA * t.rho) ** 2 * zz * (t.reward**2 + 2 * abs(t.reward * value))
    change = (ETA * du_du + dw_dw - noise) / (2 * (1 + ETA)) - along_d * (d @ w)
    energy = Energy(KEPT * made + change, KEPT * exposure + alpha * h**2, damping)
    return e._replace(extra=e.extra._replace(damping=damping)), energy


def _theta(params: Params, state: State, t: Transition, e: Eligibility) -> Any:
    """δe − ghz"""
    return e.extra.delta * e.vector - (e.extra.damping * e.extra.h) * e.extra.z


def _w(params: Params, state: State, t: Transition, e: Eligibility) -> Any:
    """η(δe − ghz − ρhd)"""
    _, delta, x, ahead, _, z, h, damping = e.extra
    along_z, along_d = ETA * (t.rho * delta - damping * h), ETA * t.rho * h
    return along_z * z - along_d * x + along_d * ahead


def _start(parts: Parts, params: Params, theta: Weights, seed: Seed) -> State:
    zeros = zeros_like_weights(theta) if parts.network else jnp.zeros_like(theta)
    zero = jnp.zeros((), jnp.result_type(*jax.tree.leaves(zeros)))
    vector: Any = Vector(zeros) if parts.network else zeros
    trace = None if params.lam is None else traces.Memory(vector, zero)
    return State(theta, zeros, trace=trace, statistics=Energy(zero, zero, zero))


def _rule(name: str, terms_of: Callable[[State, Transition], _Terms], **options: Any) -> Algorithm:
    step = functools.partial(_trace, terms_of)
    return from_parts(
        name,
        theta=_theta,
        w=_w,
        trace=Trace("damped", lambda params, theta: None, step, traces.LAM, holds_step_size=True),
        hyper={"min_damping": non_negative(0.0)},
        has_eta=False,
        observe=_observe,
        start=_start,
        family="damped",
        **options,
    )


damped_td = _rule(
    "damped_td",
    _linear,
    label="Damped TD",
    doc="TD(λ) until TD starts to diverge, and then damped. Only α needs tuning.",
)


@cached
def deep_damped_td(network: Network) -> Algorithm:
    """Builds Damped TD(λ) for a network, with the gradients of its values as the features.

    The energy identity then holds only to first order, around the present weights.

    Args:
        network: The network that gives the values.

    Returns:
        An algorithm with the hyper-parameters `alpha`, `lam` and `min_damping`.

    Raises:
        ValueError: If `network` is no `Network`.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.deep.damped_td(gtd.networks.mlp([16])).params(alpha=0.01)
        Params(alpha=0.01, lam=None, min_damping=0.0)
    """
    check_is_network(network)
    terms_of = functools.partial(_with_gradients, network)
    return _rule("deep_damped_td", terms_of, network=network, label="Deep Damped TD")
