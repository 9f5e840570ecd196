"""Gradient TD (Sutton et al. 2008, 2009) and its bootstrapped forms (Meyer, Knopp and Shen)."""

import functools

from gtd_jax.algorithms import traces
from gtd_jax.learner.algorithm import td_error
from gtd_jax.learner.building import from_parts
from gtd_jax.learner.combinators import recompute_td_error, regularize
from gtd_jax.learner.eligibility import Eligibility
from gtd_jax.learner.params import Params
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array


def _average_update(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """ρδφ − w, so that w tends to E[ρδφ]"""
    return td_error(state.theta, t) * e.vector - state.w


def _regress_td_error(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """δe − (φ·w)φ, so that w tends to C⁻¹E[δe]"""
    return td_error(state.theta, t) * e.vector - (t.phi @ state.w) * t.phi


def gradient_correction(state: State, t: Transition, e: Eligibility) -> Array:
    """(1 − λ)(e·w)γφ′"""
    return (1 - e.next_lam) * (e.vector @ state.w) * (t.discount * t.next_phi)


def gtd_direction(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """ρ(φ − γφ′)(φ·w)"""
    return t.rho * (t.phi @ state.w) * (t.phi - t.discount * t.next_phi)


def _gtd2(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """(φ·w)φ − (1 − λ)(e·w)γφ′"""
    return (t.phi @ state.w) * t.phi - gradient_correction(state, t, e)


def _tdc(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """δe − (1 − λ)(e·w)γφ′"""
    return td_error(state.theta, t) * e.vector - gradient_correction(state, t, e)


def _bootstrapped(params: Params, state: State, t: Transition, e: Eligibility) -> Array:
    """(φ·w)φ"""
    return (t.phi @ state.w) * t.phi


_projected = functools.partial(
    from_parts, w=_regress_td_error, trace=traces.standard, other_traces="decaying"
)

gtd = from_parts(
    "gtd",
    theta=gtd_direction,
    w=_average_update,
    label="GTD",
    family="neu",
    doc="Descends the norm of the expected TD update.",
)
gtd2 = _projected(
    "gtd2",
    theta=_gtd2,
    label="GTD2",
    family="gtd2",
    doc="Descends the MSPBE. Stable at any η, and slow.",
)
tdc = _projected(
    "tdc",
    theta=_tdc,
    label="TDC",
    family="tdc",
    doc="TD with a correction, so that it descends the MSPBE.",
)
tdrc = regularize(tdc).alias(
    "tdrc", "TDRC", doc="TDC with a penalty of `reg` on the secondary weights."
)
proximal_gtd2 = _projected(
    "proximal_gtd2",
    theta=_gtd2,
    look_ahead=True,
    label="Proximal GTD2",
    family="gtd2",
    variant=2,
    doc="GTD2 with its directions taken at the end of a trial step.",
)
bs_gtd = from_parts(
    "bs_gtd",
    theta=_bootstrapped,
    w=_average_update,
    label="BS-GTD",
    family="neu",
    variant=4,
    doc="GTD without the next features in θ's direction.",
)
bs_gtd2 = from_parts(
    "bs_gtd2",
    theta=_bootstrapped,
    w=_regress_td_error,
    label="BS-GTD2",
    family="gtd2",
    variant=4,
    doc="GTD2 without the next features in θ's direction.",
)

gq_neu = gtd.alias("gq_neu", "GQ-NEU", doc="GTD, under its name for action values.")
gq2 = gtd2.alias("gq2", "GQ2", doc="GTD2, under its name for action values.")
gq = tdc.alias("gq", "GQ", doc="TDC, under its name for action values.")
gq_plus = recompute_td_error(gq).alias(
    "gq+", "GQ+", doc="GQ whose secondary weights see the TD error of the new θ."
)
