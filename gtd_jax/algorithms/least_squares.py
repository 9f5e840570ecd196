"""Recursive least squares: LSTD, LSPE, the fixed-point Kalman filter and Kalman TD.

The survey is Dann, Neumann and Peters 2014. LSPE and FPKF follow `RecursiveLSPELambdaCO` and
`FPKF` in its code, tdlearn. Kalman TD follows a public implementation of Geist and Pietquin's
(2010) linear filter. What differs from those is derived here, and each update says so.
Below, d = φ − γφ′, and N is the inverse of ridge·I + Σ ρφφᵀ. The sources leave ρ out of that sum.
"""

from typing import Generic, NamedTuple, TypeAlias, TypeVar

import jax.numpy as jnp

from gtd_jax.algorithms import traces
from gtd_jax.learner.algorithm import Algorithm, LearnerState, td_error
from gtd_jax.learner.params import Hyper, Params, hyperparameters, non_negative
from gtd_jax.learner.sparse import densify
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.numerics.inverse import Inverse
from gtd_jax.numerics.pairs import Pair, as_column, negative, plus, product, single, times
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import as_floats, cast, dtypes_of
from gtd_jax.tracing.types import Array, Numbers, Tree, Weights

Kept = TypeVar("Kept")
FpkfMemory: TypeAlias = tuple[traces.TraceMemory, Array]  # the traces of φ and of φθᵀ


class LeastSquaresState(NamedTuple, Generic[Kept]):
    theta: Weights
    inverse: Inverse  # (ridge·I + Σ edᵀ)⁻¹ for LSTD, N for FPKF, and the covariance for Kalman TD
    trace: Kept | None


class LspeState(NamedTuple):
    theta: Weights
    inverse: Inverse  # N
    trace: Tree
    matrix: Pair  # ridge·I + Σ edᵀ
    vector: Pair  # ridge·θ₀ + Σ re


def _dense(state: LearnerState, t: Transition) -> Transition:
    t.check_single(state.theta)
    t = densify(t)
    dtype = state.theta.dtype
    return t.replace(phi=jnp.asarray(t.phi, dtype), next_phi=jnp.asarray(t.next_phi, dtype))


def _difference(t: Transition) -> Array:
    return t.phi - t.discount * t.next_phi


def _with_features(inverse: Inverse, t: Transition) -> tuple[Inverse, Array]:
    """Adds this step to N, and returns the new N and ρNφ.

    The products are exact, so features that are linearly dependent stay dependent.
    """
    return inverse.plus(t.phi, t.phi, weight=t.rho)


def _lstd_init(params: Params, initial_weights: Numbers) -> LeastSquaresState:
    theta = as_floats(initial_weights)
    inverse = Inverse.of_ridge(params.ridge, theta)
    return LeastSquaresState(theta, inverse, traces.standard.init(params, theta))


@flags.with_plain_arithmetic
def _lstd(params: Params, state: LeastSquaresState, t: Transition) -> LeastSquaresState:
    """Keeps θ the solution of (ridge·I + Σ edᵀ)θ = ridge·θ₀ + Σ re."""
    t = _dense(state, t)
    e, memory = traces.standard.advance(params, state, t)
    inverse, gain = state.inverse.plus(e.vector, _difference(t))
    theta = state.theta + td_error(state.theta, t) * gain
    return cast(LeastSquaresState(theta, inverse, memory), dtypes_of(state))


def _lspe_init(params: Params, initial_weights: Numbers) -> LspeState:
    start = _lstd_init(params, initial_weights)
    ridge = jnp.eye(len(start.theta), dtype=start.theta.dtype) * params.ridge
    matrix = single(ridge.astype(start.theta.dtype))
    return LspeState(*start, matrix, product(matrix, single(start.theta)))


@flags.with_plain_arithmetic
def _lspe(params: Params, state: LspeState, t: Transition) -> LspeState:
    """θ += αN(ridge·(θ₀ − θ) + Σ e(r − d·θ)), which rests at LSTD's solution.

    The ridge in that sum is ours. It holds in place the weights that no data reaches. At α = 1, the
    first few off-policy steps can give a map that expands, and the update iterates that map before
    more data arrives.
    """
    t = _dense(state, t)
    e, memory = traces.standard.advance(params, state, t)
    trace, difference, reward = (
        single(jnp.asarray(array, state.theta.dtype))
        for array in (e.vector, _difference(t), t.reward)
    )
    matrix = plus(state.matrix, times(as_column(trace), difference))
    vector = plus(state.vector, times(trace, reward))
    inverse = _with_features(state.inverse, t)[0]
    change = inverse.times(plus(vector, negative(product(matrix, single(state.theta)))))
    new = LspeState(state.theta + params.alpha * change, inverse, memory, matrix, vector)
    return cast(new, dtypes_of(state))


def _fpkf_init(params: Params, initial_weights: Numbers) -> LeastSquaresState:
    start = _lstd_init(params, initial_weights)
    matrix_trace = jnp.zeros_like(start.theta, shape=2 * start.theta.shape)
    return start._replace(trace=start.trace and (start.trace, matrix_trace))


@flags.with_plain_arithmetic
def _fpkf(params: Params, state: LeastSquaresState[FpkfMemory], t: Transition) -> LeastSquaresState:
    """θ += kN(re − Zd), where Z = ρ(φθᵀ + γ₋λρ̃Z) is the trace of φθᵀ.

    At k = 1 the error falls only as fast as t^(γ − 1). tdlearn has a schedule for k; ours is
    g / (1 + (g − 1)ρφᵀNφ), with g = `gain`, so that no step overshoots its own target.
    Our ρ weights the whole TD error, and theirs only its target.
    """
    t = _dense(state, t)
    inverse, change = _with_features(state.inverse, t)
    scale = params.gain / (1 + (params.gain - 1) * (t.phi @ change))
    change = td_error(state.theta, t) * change
    trace = None
    if state.trace:
        memory, matrix_trace = state.trace
        decay = t.rho * memory.decay * t.trace_rho * params.lam
        past_errors = t.reward * memory.vector - matrix_trace @ _difference(t)
        change += inverse.times(single(jnp.asarray(decay * past_errors, t.phi.dtype)))
        _, new_memory = traces.standard.advance(params, State(state.theta, trace=memory), t)
        trace = new_memory, t.rho * jnp.outer(t.phi, state.theta) + decay * matrix_trace
    return cast(LeastSquaresState(state.theta + scale * change, inverse, trace), dtypes_of(state))


def _kalman_init(params: Params, initial_weights: Numbers) -> LeastSquaresState:
    theta = as_floats(initial_weights)
    return LeastSquaresState(theta, Inverse.of_ridge(params.ridge, theta), None)


@flags.with_plain_arithmetic
def _kalman(params: Params, state: LeastSquaresState, t: Transition) -> LeastSquaresState:
    """A Kalman filter for r = d·θ + noise, with all variances in units of that noise's.

    θ has the prior variance 1 / `ridge`, which grows by `drift` a step. The ρ is ours: it weights
    a step, as if its noise had the variance 1 / ρ.
    """
    t = _dense(state, t)
    traces.one_step.advance(params, state, t)  # This call only refuses an interest.
    inverse = state.inverse if params.drift is None else state.inverse.widened(params.drift)
    inverse, gain = inverse.plus(_difference(t), _difference(t), weight=t.rho)
    theta = state.theta + td_error(state.theta, t) * gain
    return cast(LeastSquaresState(theta, inverse, None), dtypes_of(state))


_RIDGE = Hyper(1.0, above=0)
lstd = Algorithm(
    "lstd",
    hyperparameters(ridge=_RIDGE, **traces.LAM),
    _lstd_init,
    _lstd,
    label="LSTD",
    family="lstd",
    doc="Solves for the TD fixed point of the data so far (Bradtke and Barto 1996; Boyan 2002).",
)
lspe = Algorithm(
    "lspe",
    hyperparameters(ridge=_RIDGE, alpha=non_negative(0.1), **traces.LAM),
    _lspe_init,
    _lspe,
    label="LSPE",
    family="lstd",
    variant=1,
    doc="Fits θ to the targets that it gives on all the data so far. As in Dann et al.'s tdlearn.",
)
fpkf = Algorithm(
    "fpkf",
    hyperparameters(ridge=_RIDGE, gain=Hyper(10.0, at_least=1), **traces.LAM),
    _fpkf_init,
    _fpkf,
    label="FPKF",
    family="lstd",
    variant=2,
    doc="Fits θ to each target as it was when it came. As in Dann et al.'s tdlearn, with a `gain`.",
)
kalman_td = Algorithm(
    "kalman_td",
    hyperparameters(ridge=_RIDGE, drift=non_negative(None)),
    _kalman_init,
    _kalman,
    label="Kalman TD",
    family="lstd",
    variant=4,
    doc="Geist and Pietquin's filter. Like BRM, it is biased where transitions are random.",
)
