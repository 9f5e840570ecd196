"""Algorithms made of parts: an optional trace, and one direction per weight vector."""

import dataclasses
import typing
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypedDict, Unpack

import jax.numpy as jnp

from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.eligibility import Eligibility, Trace, Values, one_step
from gtd_jax.learner.params import Declaration, Params, extended, hyperparameters, non_negative
from gtd_jax.learner.sparse import Features, as_array
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing import flags
from gtd_jax.tracing.differentiation import call_with_safe_roots
from gtd_jax.tracing.dtypes import cast, dtypes_of
from gtd_jax.tracing.types import Array, Numbers, Scalar, Weights

if TYPE_CHECKING:
    import optax

_UNUSED = typing.cast(Weights, None)  # a rule reads only the weights that it has


class State(NamedTuple):
    """The state of every algorithm made of parts. What a rule does not use is None.

    Attributes:
        theta: [n] value weights.
        w: [n] secondary weights.
        v: [n] further secondary weights.
        trace: What the trace remembers of earlier steps.
        optimizer: An optax state per weight vector.
        inner: The state of a learner that runs inside this one.
    """

    theta: Weights
    w: Weights = _UNUSED
    v: Weights = _UNUSED
    trace: Any = None
    optimizer: Any = None
    inner: Any = None


Direction: TypeAlias = Callable[[Any, State, Transition, Eligibility], Features]

_STEP_SIZES: dict[str, Callable[[Params], Array]] = {
    "theta": lambda params: params.alpha,
    "w": lambda params: params.alpha * params.eta,
    "v": lambda params: params.alpha * params.eta,
}


def _secondary_weights(state: State) -> Weights:
    return state.w


@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """The pieces from which `init` and `update` are derived.

    Attributes:
        directions: By weight vector, `(params, state, transition, eligibility) -> [n]`.
        trace: Gives the eligibility.
        other_traces: Which kinds of trace may replace it: "none", "any", or "decaying" for those
            that differ from the standard trace only in λ.
        correction: The combination of weights that estimates C⁻¹E[δφ], and so is 0 at the solution.
        step_factors: By weight vector, a hyper-parameter that multiplies its step size.
        inner: A learner that steps first, on the same transition.
        look_ahead: Take the directions at the end of a trial step.
        recompute: Take the secondary directions at the new θ.
        optimizer: `step size -> optax transformation`, or None for plain steps.
    """

    directions: Mapping[str, Direction]
    trace: Trace = one_step
    other_traces: Literal["none", "decaying", "any"] = "none"
    correction: Callable[[State], Weights] = _secondary_weights
    step_factors: Mapping[str, str] = dataclasses.field(default_factory=dict)
    inner: "Parts | None" = None
    look_ahead: bool = False
    recompute: bool = False
    optimizer: "Callable[[Scalar], optax.GradientTransformation] | None" = None

    @property
    def secondary(self) -> list[str]:
        return [name for name in self.directions if name != "theta"]

    def init(self, params: Params, initial_weights: Numbers) -> State:
        """Start θ at `initial_weights` [n], and the secondary weights at 0."""
        theta = as_weights(initial_weights)
        weights = {"theta": theta} | {name: jnp.zeros_like(theta) for name in self.secondary}
        state = State(**weights, trace=self.trace.init(params, theta))
        if self.inner:
            state = state._replace(inner=self.inner.init(params, theta))
        if make := self.optimizer:
            states = {k: make(self._step_size(k, params)).init(v) for k, v in weights.items()}
            state = state._replace(optimizer=states)
        return state

    def update(self, params: Params, state: State, t: Transition) -> State:
        """Learn from one transition."""
        t.check_single(state.theta)
        with flags.plain_arithmetic():
            eligibility, memory = self.trace.advance(params, state, t)
            start = state._replace(trace=memory)
            if self.inner:
                start = start._replace(inner=self.inner.update(params, state.inner, t))
            new = self._step(params, start, start, t, eligibility)
            if self.look_ahead:
                new = self._step(params, start, new, t, eligibility)
        return cast(new, dtypes_of(state))  # as `lax.scan` insists, whatever the transition has

    def _step_size(self, name: str, params: Params) -> Array:
        size = _STEP_SIZES[name](params)
        return (
            size * getattr(params, self.step_factors[name]) if name in self.step_factors else size
        )

    def _step(
        self, params: Params, state: State, at: State, t: Transition, e: Eligibility
    ) -> State:
        """Move `state` along the directions taken `at` a possibly different state."""
        for name, direction in self.directions.items():
            state = self._move(name, params, state, direction(params, at, t, e))
            if self.recompute:
                at = at._replace(theta=state.theta)
        return state

    def _move(self, name: str, params: Params, state: State, direction: Features) -> State:
        weights, step_size = getattr(state, name), self._step_size(name, params)
        if (make := self.optimizer) is None:
            return state._replace(**{name: weights + step_size * direction})
        gradient = -jnp.asarray(as_array(direction), weights.dtype)
        change, moments = call_with_safe_roots(
            lambda: make(step_size).update(gradient, state.optimizer[name], weights)
        )
        return state._replace(
            **{name: weights + change}, optimizer=state.optimizer | {name: moments}
        )


def as_weights(initial_weights: Numbers) -> Weights:
    """Weights as a float array, however they were written."""
    weights = jnp.asarray(initial_weights)
    return weights if jnp.issubdtype(weights.dtype, jnp.floating) else weights.astype(float)


class Description(TypedDict, total=False):
    """The fields of `Algorithm` that say what it is for, and how it is shown."""

    values: Values
    label: str
    ignores_policy: bool
    memory: tuple[str, ...]
    family: str
    variant: int
    doc: str


class Options(Description, total=False):
    """Those, and the fields of `Parts` that few rules need."""

    other_traces: Literal["none", "decaying", "any"]
    correction: Callable[[State], Weights]
    step_factors: Mapping[str, str]
    inner: Parts
    look_ahead: bool
    recompute: bool


def from_parts(
    name: str,
    *,
    theta: Direction,
    w: Direction | None = None,
    v: Direction | None = None,
    trace: Trace = one_step,
    hyper: Mapping[str, Declaration] | None = None,
    **options: Unpack[Options],
) -> Algorithm:
    """An algorithm that every combinator accepts.

    θ ← θ + α · theta(params, state, t, e)
    w ← w + α η · w(params, state, t, e), and likewise v

    Args:
        name: The algorithm's name.
        theta: The direction of the value weights, of shape [n]. `e.vector` is the eligibility
            trace, which is ρφ without λ.
        w: The direction of the secondary weights, if there are any.
        v: The direction of further secondary weights.
        trace: A kind of trace from `gtd.traces`. It brings its own hyper-parameters.
        hyper: Further hyper-parameters, each a `Hyper` or a plain default; or other defaults for
            `alpha`, `eta` and the trace's.
        **options: Further fields of `Algorithm` (`label`, `values`, ...) or of `Parts`.

    Examples:
        >>> import gtd_jax as gtd
        >>> def direction(params, state, t, e):
        ...     return gtd.td_error(state.theta, t) * e.vector
        >>> gtd.from_parts("my_td", theta=direction, trace=gtd.traces.standard)
        <Algorithm my_td(alpha, lam=None): state or action values>
    """
    directions = {k: d for k, d in {"theta": theta, "w": w, "v": v}.items() if d is not None}
    rest: dict[str, Any] = {"values": trace.values, **options}
    own = {f.name: rest.pop(f.name) for f in dataclasses.fields(Parts) if f.name in rest}
    parts = Parts(directions, trace, **own)
    params = hyperparameters(alpha=non_negative())
    if parts.secondary or (parts.inner and parts.inner.secondary):
        params = extended(params, {"eta": non_negative(1.0)})
    params = extended(extended(params, trace.hyper), hyper or {})
    return Algorithm(name, params, parts.init, parts.update, parts=parts, **rest)
