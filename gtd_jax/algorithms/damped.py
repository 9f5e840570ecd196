"""Damped TD: TD, until its own steps make energy. `docs/own_rules.md` derives it.

x is φ, or with a network the gradient of the value, and d = x − γx′. The trace is e = ρz, where z
is x if there is no λ. The secondary weights w follow the steps of θ, and h = z·w.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gtd_jax.algorithms import traces
from gtd_jax.learner.algorithm import Algorithm, td_error
from gtd_jax.learner.building import from_parts
from gtd_jax.learner.eligibility import Eligibility, Trace
from gtd_jax.learner.network import Network, check_is_network, refuse_recurrent
from gtd_jax.learner.params import Params, non_negative
from gtd_jax.learner.parts import Parts, Seed
from gtd_jax.learner.recurrence import NO_CURVATURE
from gtd_jax.learner.state import State
from gtd_jax.learner.trainable import zeros_like_weights
from gtd_jax.learner.transition import Transition
from gtd_jax.learner.vectors import Vector, gradient
from gtd_jax.tracing.types import Array, Scalar, Weights

ETA = 0.25  # the share of each step that w takes
GAIN = 9.0  # (1 + √η)²/η. Below (1 + η)/η, the damping could not outgrow the energy
KEPT = 1 - 2**-14  # of the sums on each step, so that float32 holds them and old tasks fade


class Energy(NamedTuple):
    """The sums that decide the damping.

    Attributes:
        made: The energy that TD's own steps have made.
        possible_noise: The part of that which noise could have made, by the rewards and the values.
        seen_noise: The same by the TD errors. It is far lower where large values fit well.
        exposure: c, the sum of αh². A damping of g takes out g times that.
        damping: The g of the latest step. While it is 0, the rule is TD.
    """

    made: Array
    possible_noise: Array
    seen_noise: Array
    exposure: Array
    damping: Array


class _Terms(NamedTuple):
    """What a step needs. `pull` times `d` is Δu/α."""

    value: Array
    delta: Array
    w: Array | Vector
    z: Array | Vector
    h: Array
    pull: Array
    d: Array | Vector
    damping: Scalar = 0.0


Accumulate: TypeAlias = Callable[..., Any]  # from x to z, as arrays or as `Vector`s


def _linear(state: State, t: Transition, accumulate: Accumulate) -> _Terms:
    """Δu = αρhd"""
    z = accumulate(t.phi)
    h = z @ state.w
    d = t.phi - t.discount * t.next_phi
    return _Terms(t.phi @ state.theta, td_error(state.theta, t), state.w, z, h, t.rho * h, d)


def _with_network(
    network: Network, curvature: bool, state: State, t: Transition, accumulate: Accumulate
) -> _Terms:
    """Δu = αρhd, or with `curvature` αρ(hd − δ∇²v·w)"""
    value_of = functools.partial(network.value, t=t)
    value, x = gradient(value_of, state.theta, network)
    delta = network.td_error(state.theta, t)
    z = accumulate(x)
    w = Vector(state.w)
    h = z @ w
    d = x - gradient(lambda theta: network.ahead(theta, t), state.theta, network)[1]
    if not curvature:
        return _Terms(value, delta, w, z, h, t.rho * h, d)
    bend = gradient(lambda theta: gradient(value_of, theta, network)[1] @ w, state.theta, network)[
        1
    ]
    return _Terms(value, delta, w, z, h, jnp.asarray(t.rho), h * d - delta * bend)


TermsOf: TypeAlias = Callable[[State, Transition, Accumulate], _Terms]


def _trace(
    terms_of: TermsOf, params: Params, state: State, t: Transition
) -> tuple[Eligibility, traces.TraceMemory | None]:
    def accumulate(x: Array) -> Array:
        return x if params.lam is None else traces.accumulated(params, state.trace, x, t)

    terms = terms_of(state, t, accumulate)
    e = t.rho * terms.z
    memory = state.trace and traces.TraceMemory(e, traces.unless_truncated(t.discount, t))
    return Eligibility(e, extra=terms), memory


def _observe(
    params: Params, state: State, t: Transition, e: Eligibility
) -> tuple[Eligibility, Energy]:
    """Chooses the damping g, and adds this step to the sums."""
    value, delta, w, z, h, pull, d, _ = e.extra
    sums = state.statistics
    alpha = params.alpha
    zz = z @ z
    c = sums.exposure

    # g = k·max(0, y)/c, and then g/(1 + αg‖z‖²), so that the damping cannot overshoot.
    y = sums.made - jnp.minimum(sums.possible_noise, sums.seen_noise)
    wanted = GAIN * jnp.maximum(y, 0) + params.min_damping * c
    damping = wanted / jnp.where(c > 0, c + alpha * wanted * zz, jnp.inf)

    along_z = alpha * (t.rho * delta - damping * h)  # Δθ
    along_d = alpha * pull  # Δu
    du_du = along_d**2 * (d @ d)
    dw_dw = ETA**2 * (along_z * (along_z * zz - 2 * along_d * (z @ d)) + du_du)
    made = (ETA * du_du + dw_dw) * (0.5 / (1 + ETA)) - along_d * (d @ w)
    # On-policy, the TD error at the solution has a mean square of at most r² + 2rv.
    weight = (alpha * t.rho) ** 2 * zz * (ETA**2 / (1 + ETA))
    r = t.reward
    changes = made, weight * (r**2 + 2 * abs(r * value)), weight * (3 * r**2 + 2 * delta**2)
    new = (KEPT * old + x for old, x in zip(sums[:-1], (*changes, alpha * h**2), strict=True))
    return e._replace(extra=e.extra._replace(damping=damping)), Energy._make([*new, damping])


def _theta(params: Params, state: State, t: Transition, e: Eligibility) -> Array | Vector:
    """δe − ghz"""
    return e.extra.delta * e.vector - (e.extra.damping * e.extra.h) * e.extra.z


def _w(params: Params, state: State, t: Transition, e: Eligibility) -> Array | Vector:
    """η(Δθ − Δu)/α"""
    _, delta, _, z, h, pull, d, damping = e.extra
    return (ETA * (t.rho * delta - damping * h)) * z - (ETA * pull) * d


def _start(parts: Parts, params: Params, theta: Weights, seed: Seed) -> State:
    zeros = zeros_like_weights(theta, parts.network) if parts.network else jnp.zeros_like(theta)
    zero = jnp.zeros((), jnp.result_type(*jax.tree.leaves(zeros)))
    vector: Any = Vector(zeros) if parts.network else zeros
    trace = None if params.lam is None else traces.TraceMemory(vector, zero)
    return State(theta, zeros, trace=trace, statistics=Energy(*[zero] * 5))


def _damped(terms_of: TermsOf) -> Trace:
    step = functools.partial(_trace, terms_of)
    return Trace("damped", lambda params, theta: None, step, traces.LAM, holds_step_size=True)


_rule = functools.partial(
    from_parts,
    theta=_theta,
    w=_w,
    hyper={"min_damping": non_negative(0.0)},
    has_eta=False,
    observe=_observe,
    start=_start,
    family="damped",
)

damped_td = _rule(
    "damped_td",
    trace=_damped(_linear),
    label="Damped TD",
    doc="TD(λ) until TD starts to diverge, and then damped. With rewards, it then stalls.",
)


def for_network(network: Network, curvature: bool) -> Algorithm:
    """Builds `gtd.deep.damped_td`."""
    check_is_network(network)
    if curvature:
        refuse_recurrent(network, "curvature=True", NO_CURVATURE)
    terms_of = functools.partial(_with_network, network, curvature)
    name = "deep_damped_td_curvature" if curvature else "deep_damped_td"
    label = "Deep Damped TD with curvature" if curvature else "Deep Damped TD"
    return _rule(name, trace=_damped(terms_of), network=network, label=label)
