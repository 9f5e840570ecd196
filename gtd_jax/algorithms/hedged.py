"""Hedged TD: TD and an implicit GTD2 side by side, mixed so that the measured residual is least.

The trace is e = ρz, where z is φ if there is no λ. Let d = φ − γφ′, and δ(v) = r − d·v. The fast
half has the weights x, and the safe half y. `docs/own_rules.md` has the evidence and the failures.
"""

from typing import NamedTuple

import jax.numpy as jnp

from gtd_jax.algorithms import traces
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.averaging import lag_after, no_steps, share_of_latest
from gtd_jax.learner.params import Params, hyperparameters, non_negative
from gtd_jax.learner.sparse import Features
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing import flags
from gtd_jax.tracing.differentiation import root
from gtd_jax.tracing.dtypes import as_floats, cast, dtypes_of
from gtd_jax.tracing.trees import tree_where
from gtd_jax.tracing.types import Array, Numbers, Scalar


class Half(NamedTuple):
    """One of the two learners.

    Attributes:
        weights: i, which is x or y.
        lag: ī − i, where ī is the mean of the weights.
        residual: R, the mean of δ(i)e. It estimates b − Aī.
    """

    weights: Array
    lag: Array
    residual: Array


class Products(NamedTuple):
    """A symmetric matrix over the two halves."""

    xx: Array
    xy: Array
    yy: Array


class HedgedState(NamedTuple):
    """The state of Hedged TD.

    Attributes:
        theta: The mixture of the two means.
        fast: TD.
        safe: The implicit GTD2.
        w: Its secondary weights.
        noise: S, the covariance of the two residuals.
        kappa: κ, the safe half's share in `theta`.
        trace: What the trace remembers, or None without λ.
        steps: t, the number of steps that it has learned from.
    """

    theta: Array
    fast: Half
    safe: Half
    w: Array
    noise: Products
    kappa: Array
    trace: traces.TraceMemory | None
    steps: Array


def _falling(alpha: Scalar, steps: Array) -> Array:
    """a = α/√(1 + t/100)"""
    return alpha * (1 / jnp.sqrt(1 + steps / 100))  # all settings share that division


def _fast_step(x: Array, delta: Array, a: Array, rho: Scalar, z: Features, d: Features) -> Array:
    """x⁺ = x + aδ(x)e / (1 + aρ‖z‖(‖z‖ + ‖d‖)/4)"""
    zz = z @ z
    return x + (a * delta / (1 + a * (rho * (zz + root(zz * (d @ d))) / 4))) * (rho * z)


def _safe_step(
    y: Array,
    w: Array,
    delta: Array,
    sizes: tuple[Array, Array],
    t: Transition,
    z: Features,
    d: Features,
) -> tuple[Array, Array]:
    """y⁺ = y + a_y(e·w⁺)d and w⁺ = w + a_w(δ(y⁺)e − (φ·w⁺)φ)

    Multiplying the second by e and by φ gives two equations in e·w⁺ and φ·w⁺, since
    δ(y⁺) = δ(y) − a_y‖d‖²(e·w⁺).
    """
    a_y, a_w = sizes
    phi = t.phi
    damping = 1 + a_w * (phi @ phi)
    fall = a_y * (d @ d)
    if z is phi:  # e·w⁺ = ρφ·w⁺, so one equation is left
        gain = a_w * (t.rho * (phi @ phi))
        phi_w = (phi @ w + gain * delta) / (damping + gain * fall * t.rho)
        e_w = t.rho * phi_w
        return y + (a_y * e_w) * d, w + (a_w * (t.rho * (delta - fall * e_w) - phi_w)) * phi
    e = t.rho * z
    overlap = e @ phi
    gain = a_w * (e @ e + a_w * jnp.maximum((e @ e) * (phi @ phi) - overlap**2, 0))
    e_w = (damping * (e @ w) - a_w * overlap * (phi @ w) + gain * delta) / (damping + gain * fall)
    push = a_w * (delta - fall * e_w)
    phi_w = (phi @ w + push * overlap) / damping
    return y + (a_y * e_w) * d, w + push * e - (a_w * phi_w) * phi


def _averaged(half: Half, weights: Array, delta: Array, e: Features, beta: Array) -> Half:
    """ī += β(i⁺ − ī) and R += β(δ(i)e − R)"""
    lag = lag_after(half.lag, half.weights, weights, beta)
    return Half(weights, lag, (1 - beta) * half.residual + delta * (beta * e))


def _noise(old: Products, delta_x: Array, delta_y: Array, ee: Array, beta: Array) -> Products:
    """S_ij = (1 − β)²S_ij + β²‖e‖²δ(i)δ(j)"""
    new = delta_x * delta_x, delta_x * delta_y, delta_y * delta_y
    return Products._make(
        (1 - beta) ** 2 * s + beta**2 * ee * p for s, p in zip(old, new, strict=True)
    )


def _costs(fast: Half, safe: Half, noise: Products) -> Products:
    """J_ij = R_i·R_j + S_ij"""
    x, y = fast.residual, safe.residual
    return Products(x @ x + noise.xx, x @ y + noise.xy, y @ y + noise.yy)


def _share(costs: Products) -> Array:
    """κ = clip((J_xx − J_xy)/(J_xx + J_yy − 2J_xy), 0, 1)"""
    spread = 1.0001 * (costs.xx + costs.yy) - 2 * costs.xy  # or rounding would decide a tie
    return jnp.clip((costs.xx - costs.xy) / jnp.where(spread > 0, spread, 1), 0, 1)


def _init(params: Params, initial_weights: Numbers) -> HedgedState:
    theta = as_floats(initial_weights)
    zeros = jnp.zeros_like(theta)
    zero = jnp.zeros((), theta.dtype)
    half = Half(theta, zeros, zeros)
    trace = traces.empty_memory(params.lam, theta)
    noise = Products(zero, zero, zero)
    return HedgedState(theta, half, half, zeros, noise, zero, trace, no_steps(theta))


@flags.with_plain_arithmetic
def _update(params: Params, state: HedgedState, t: Transition) -> HedgedState:
    t = t.with_joined_features()
    t.check_single(state.theta)
    traces.standard.check_interest(t)
    t = t.with_float_features()
    z, trace = traces.before_ratio(params, state.trace, t.phi, t)
    e = t.rho * z
    d = t.phi - t.discount * t.next_phi
    a = _falling(params.alpha, state.steps)
    beta = share_of_latest(state.steps)

    delta_x, delta_y = (t.reward - d @ half.weights for half in (state.fast, state.safe))
    x = _fast_step(state.fast.weights, delta_x, a, t.rho, z, d)
    y, w = _safe_step(state.safe.weights, state.w, delta_y, (4 * params.alpha, a / 4), t, z, d)
    fast = _averaged(state.fast, x, delta_x, e, beta)
    safe = _averaged(state.safe, y, delta_y, e, beta)
    noise = _noise(state.noise, delta_x, delta_y, t.rho**2 * (z @ z), beta)

    # θ = x̄ + κ(ȳ − x̄)
    costs = _costs(fast, safe, noise)
    kappa = _share(costs)
    theta = x + fast.lag + kappa * (y + safe.lag - (x + fast.lag))

    # If J_xx > 100J_yy, the fast half starts again from the safe one.
    again = safe, Products(noise.yy, noise.yy, noise.yy)
    fast, noise = tree_where(costs.xx > 100 * costs.yy, again, (fast, noise))
    new = HedgedState(theta, fast, safe, w, noise, kappa, trace, state.steps + 1)
    return cast(new, dtypes_of(state))


hedged_td = Algorithm(
    "hedged_td",
    hyperparameters(alpha=non_negative(), **traces.LAM),
    _init,
    _update,
    label="Hedged TD",
    family="hedged",
    prediction_only=True,
    doc="A mixture of averaged TD and an averaged, implicit GTD2, for a fixed prediction problem.",
)
