"""Rules for the search, which all cost O(n) a step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import gtd_jax as gtd

ALPHA = gtd.hyperparameters("alpha")


class Corrected(NamedTuple):
    theta: jax.Array
    w: jax.Array
    descent: jax.Array | None  # a running mean of w·Aw, which is above 0 while TD lowers the MSPBE


def corrected(
    eta: float, hybrid: bool = False, gated: bool = False, faded: bool = False
) -> gtd.Algorithm:
    """GQ+ at a fixed η, with a secondary step that is normalised so that it never overshoots.

    `hybrid` corrects only for the gap between the policies, as Hybrid-GQ and HTD do. `gated`
    corrects only while TD's own direction seems to raise the MSPBE. `faded` lets the correction
    fade on steps whose importance ratio is within a quarter of 1.
    """

    def update(params: Any, state: Corrected, t: gtd.Transition) -> Corrected:
        guess, difference, back = t.phi @ state.w, t.phi - t.discount * t.next_phi, t.rho * t.phi
        if hybrid:
            by_action = t.next_phi_behaviour is not None
            back = t.phi - t.discount * (t.need("next_phi_behaviour") if by_action else t.next_phi)
        step = params.alpha * eta / (1 + params.alpha * eta * jnp.abs(t.phi @ back))
        correction, descent = guess * (t.rho * difference - back), state.descent
        if faded:
            correction *= jnp.minimum(1, 4 * abs(t.rho * t.trace_rho - 1))
        if descent is not None:
            correction *= descent < 0
            descent += (
                params.alpha
                / (10 + params.alpha)
                * (t.rho * guess * difference @ state.w - descent)
            )
        theta = state.theta + params.alpha * (
            t.rho * gtd.td_error(state.theta, t) * t.phi + correction
        )
        w = state.w + step * (t.rho * gtd.td_error(theta, t) * t.phi - guess * back)
        return Corrected(theta, w, descent)

    def init(params: Any, theta: jax.Array) -> Corrected:
        return Corrected(theta, jnp.zeros_like(theta), jnp.zeros(()) if gated else None)

    kind = "Gated" if gated else "Faded" if faded else "Normalised"
    name = f"{kind} {'hybrid' if hybrid else 'GQ'}+, η = {eta:g}"
    return gtd.Algorithm(name, ALPHA, init, update)


class Averaged(NamedTuple):
    theta: jax.Array
    inner: Any


def averaged(rule: gtd.Algorithm) -> gtd.Algorithm:
    """It reports a running mean of the rule's weights, over about 1 / α steps."""

    def update(params: Any, state: Averaged, t: gtd.Transition) -> Averaged:
        inner, rate = rule.update(params, state.inner, t), params.alpha / (1 + params.alpha)
        return Averaged(state.theta + rate * (inner.theta - state.theta), inner)

    def init(params: Any, theta: jax.Array) -> Averaged:
        return Averaged(theta, rule.init(params, theta))

    return gtd.Algorithm(f"{rule.label}, averaged", rule.params, init, update)
