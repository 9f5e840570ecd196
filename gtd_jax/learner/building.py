"""`from_parts`: an algorithm from an optional trace, and one direction per weight vector."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict, Unpack

from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.eligibility import Trace, ValueKind, one_step
from gtd_jax.learner.network import Network
from gtd_jax.learner.params import Declaration, Params, extended, hyperparameters, non_negative
from gtd_jax.learner.parts import Direction, Observer, Parts, Seed
from gtd_jax.learner.state import State
from gtd_jax.tracing.types import Array, Weights


class Description(TypedDict, total=False):
    """The fields of `Algorithm` that say what it is for, and how it is shown."""

    values: ValueKind
    label: str
    ignores_policy: bool
    differential: bool
    prediction_only: bool
    memory: tuple[str, ...]
    family: str
    variant: int
    doc: str
    predict: Callable[..., Array]


class RuleOptions(Description, total=False):
    """The fields of `Description`, and those of `Parts` that few rules need."""

    other_traces: Literal["none", "decaying", "any"]
    correction: Callable[[State], Weights]
    step_factors: Mapping[str, str]
    observe: Observer
    inner: Parts
    look_ahead: bool
    recompute: bool
    network: Network
    start: Callable[[Parts, Params, Weights, Seed], State]


def from_parts(
    name: str,
    *,
    theta: Direction,
    w: Direction | None = None,
    v: Direction | None = None,
    trace: Trace = one_step,
    hyper: Mapping[str, Declaration] | None = None,
    has_eta: bool = True,
    **options: Unpack[RuleOptions],
) -> Algorithm:
    """Builds an algorithm from a trace, and a direction for each weight vector.

    The combinators transform these parts, so they apply to the result. A direction is a function
    `(params, state, t, e) -> [n]`, where `t` is the transition and `e.vector` is the eligibility
    trace, which is ρφ without λ. An update is:

    θ ← θ + α · theta(params, state, t, e)
    w ← w + α η · w(params, state, t, e), and likewise v

    Args:
        name: Names the algorithm in results and errors.
        theta: The direction of the value weights.
        w: The direction of the secondary weights, if there are any.
        v: The direction of further secondary weights.
        trace: A kind of trace from `gtd.traces`. It brings its own hyper-parameters.
        hyper: Further hyper-parameters, each a `Hyper` or a plain default; or other defaults for
            `alpha`, `eta` and the trace's.
        has_eta: If false, `w` steps by α too, and there is no hyper-parameter `eta`.
        **options: Further fields of `Algorithm`, such as `label` and `values`, or of `Parts`, such
            as `other_traces`.

    Returns:
        An `Algorithm` whose state is a `gtd.State`. Its hyper-parameters are `alpha`, `eta` if
        there are secondary weights, the trace's, and those in `hyper`.

    Raises:
        ValueError: If a default in `hyper` breaks its declaration, or `values` is unknown.
        TypeError: If an option is a field of neither `Algorithm` nor `Parts`.

    Examples:
        >>> import gtd_jax as gtd
        >>> def direction(params, state, t, e):
        ...     return gtd.td_error(state.theta, t) * e.vector
        >>> gtd.from_parts("my_td", theta=direction, trace=gtd.traces.standard)
        <Algorithm my_td(alpha, lam=None): state or action values>
    """
    directions = {k: d for k, d in {"theta": theta, "w": w, "v": v}.items() if d is not None}
    algorithm_options: dict[str, Any] = {"values": trace.values, **options}
    parts_options = {
        f.name: algorithm_options.pop(f.name)
        for f in dataclasses.fields(Parts)
        if f.name in algorithm_options
    }
    parts = Parts(directions, trace, **parts_options)
    if parts.inner:
        algorithm_options.setdefault("memory", ("trace", "inner.trace"))
    params = hyperparameters(alpha=non_negative())
    if has_eta and (parts.secondary or (parts.inner and parts.inner.secondary)):
        params = extended(params, {"eta": non_negative(1.0)})
    params = extended(extended(params, trace.hyper), hyper or {})
    return Algorithm(name, params, **parts.algorithm_fields, **algorithm_options)
