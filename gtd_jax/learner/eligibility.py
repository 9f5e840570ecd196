"""What a kind of trace is. The kinds themselves are in `gtd.traces`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.learner.params import Declaration, Params
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array, Scalar, Tree, Weights

ValueKind: TypeAlias = Literal["state", "action", "both"]
NO_TRACE = "this state has no trace, since it was made from params without lam"


class Eligibility(NamedTuple):
    """Holds what a trace passes to the directions of a rule on one step.

    Attributes:
        vector: [n]. The trace e, with this step's importance ratio in it.
        next_lam: The λ with which e will be carried to the next step.
        extra: Further traces, for rules that keep several.

    Examples:
        >>> import gtd_jax as gtd, jax.numpy as jnp
        >>> e = gtd.traces.Eligibility(jnp.ones(3), next_lam=0.9)
        >>> e.vector.shape, e.next_lam
        ((3,), 0.9)
    """

    vector: Array
    next_lam: Scalar = 0.0
    extra: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """Defines a kind of eligibility trace, for `gtd.from_parts` and `gtd.with_trace`.

    Attributes:
        name: Names the trace in errors, and in the algorithms that `gtd.with_trace` makes.
        init: `(params, theta) -> memory`.
        step: `(params, state, transition) -> (Eligibility, memory)`; `state.trace` is the memory.
        hyper: Its hyper-parameters, each a `Hyper` or a plain default.
        values: The values that it is right for: "state", "action" or "both".
        only_decays: Whether it is the standard trace with some λ for each step. Gradient
            corrections then hold for it.
        reads_interest: Whether it uses `Transition.interest`.
        holds_step_size: Whether the step size is part of the trace. The rule then has no direction
            that an optimiser could follow.
        doc: What `help` and the reference say of it.

    Examples:
        >>> import gtd_jax as gtd
        >>> def step(params, state, t):
        ...     return gtd.traces.Eligibility(t.rho * t.phi), None
        >>> present = gtd.traces.Trace("present", lambda params, theta: None, step)
        >>> gtd.with_trace(gtd.td, present)
        <Algorithm td_present(alpha): state or action values>
    """

    name: str
    init: Callable[[Params, Weights], Tree]
    step: Callable[..., tuple[Eligibility, Tree]]
    hyper: Mapping[str, Declaration] = dataclasses.field(default_factory=dict)
    values: ValueKind = "both"
    only_decays: bool = False
    reads_interest: bool = False
    holds_step_size: bool = False
    doc: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "__doc__", self.doc or type(self).__doc__)

    def __repr__(self) -> str:
        return f"<Trace {self.name}({', '.join(self.hyper)})>"

    def advance(self, params: Params, state: Tree, t: Transition) -> tuple[Eligibility, Tree]:
        """Calls `step`, but first refuses an interest that the trace would ignore."""
        self.check_interest(t)
        return self.step(params, state, t)

    def check_interest(self, t: Transition) -> None:
        known = not isinstance(t.interest, jax.core.Tracer)
        if known and not self.reads_interest and np.any(np.asarray(t.interest) != 1):
            raise ValueError(f"interest={t.interest} would be ignored: only emphatic traces use it")


def untraced(params: Params, state: Tree, t: Transition) -> tuple[Eligibility, None]:
    """e = ρφ"""
    return Eligibility(t.rho * t.phi), None


one_step = Trace(
    "one_step",
    lambda params, theta: None,
    untraced,
    only_decays=True,
    doc="No trace: the present step alone.",
)
no_trace = Trace(
    "none",
    lambda params, theta: None,
    lambda params, state, t: (Eligibility(jnp.zeros(())), None),
    doc="For a rule that takes its gradients itself.",
)
