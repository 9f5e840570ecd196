"""Recursive least-squares TD(λ) (Bradtke and Barto 1996; Boyan 2002)."""

from typing import NamedTuple

from gtd_jax.algorithms import traces
from gtd_jax.learner.algorithm import Algorithm, td_error
from gtd_jax.learner.params import Hyper, Params, hyperparameters
from gtd_jax.learner.sparse import as_array, densify
from gtd_jax.learner.transition import Transition
from gtd_jax.numerics.inverse import Inverse
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import as_floats, cast, dtypes_of
from gtd_jax.tracing.types import Numbers, Tree, Weights


class LeastSquaresState(NamedTuple):
    theta: Weights
    inverse: Inverse  # of ridge·I + Σ e(φ − γφ′)ᵀ
    trace: Tree


def _init(params: Params, initial_weights: Numbers) -> LeastSquaresState:
    theta = as_floats(initial_weights)
    inverse = Inverse.of_ridge(params.ridge, theta)
    return LeastSquaresState(theta, inverse, traces.standard.init(params, theta))


@flags.with_plain_arithmetic
def _update(params: Params, state: LeastSquaresState, t: Transition) -> LeastSquaresState:
    """Keep θ the solution of (ridge·I + Σ e(φ − γφ′)ᵀ)θ = ridge·θ₀ + Σ re."""
    t.check_single(state.theta)
    t = densify(t)
    e, memory = traces.standard.advance(params, state, t)
    inverse, gain = state.inverse.plus(
        as_array(e.vector), as_array(t.phi - t.discount * t.next_phi)
    )
    theta = state.theta + td_error(state.theta, t) * gain
    return cast(LeastSquaresState(theta, inverse, memory), dtypes_of(state))


_PARAMS = hyperparameters(ridge=Hyper(1.0, above=0), **traces.LAM)
lstd = Algorithm(
    "lstd",
    _PARAMS,
    _init,
    _update,
    label="LSTD",
    family="lstd",
    doc="Solves for the TD fixed point of all the data so far, in O(n²) a step.",
)
