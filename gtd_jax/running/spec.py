"""The static description of a run, and its schedule."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from gtd_jax.control.agent import Agent
from gtd_jax.control.value_agent import is_custom_agent
from gtd_jax.learner.algorithm import Algorithm, LearnerState
from gtd_jax.learner.params import Params, build
from gtd_jax.learner.trainable import flattened
from gtd_jax.learner.transition import Transition
from gtd_jax.running.resolved_metrics import ResolvedMetric, theta_of
from gtd_jax.tracing.closures import call_with_copies
from gtd_jax.tracing.types import Array, Weights

TracedParams = Mapping[str, Array]  # the hyper-parameters that are traced


class Schedule(NamedTuple):
    """How long to run and when to measure, counted in steps or in episodes.

    Attributes:
        length: Of the run.
        eval_times: The times after 0 at which curves have a point, or periodic metrics are taken.
        counted: Which of them are in the means of periodic metrics. None if there are none.
        shown: The points of the curves, among the start and those times. None for all.
        on_curve: Which of those times are points of the curves. None for all.
    """

    length: Array | int
    eval_times: Array
    counted: Array | None = None
    shown: Array | None = None
    on_curve: Array | None = None


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """Equal specs compile to the same program.

    Attributes:
        algorithm: What learns.
        static_params: The hyper-parameters that are not traced, as (name, value) pairs.
        code: Fingerprints of the algorithm's functions. A notebook may change what one computes,
            through a global or a helper, and a program from before must not answer for it.
        dense: The update cannot take sparse features.
        dtypes: Of the learner's state, once they have settled.
        metrics: What is reported.
        by_episode: The schedule counts episodes.
        curves: Keep the curves.
    """

    algorithm: Algorithm
    static_params: tuple[tuple[str, object], ...]
    code: tuple[tuple[str, str], ...] = ()
    dense: bool = False
    dtypes: tuple[DTypeLike, ...] = ()
    metrics: tuple[ResolvedMetric, ...] = ()
    by_episode: bool = False
    curves: bool = False

    @property
    def acts(self) -> bool:
        """Whether the algorithm chooses the actions."""
        return isinstance(self.algorithm, Agent) and not self.algorithm.off_policy

    @property
    def is_agent(self) -> bool:
        """Whether the algorithm has `start`, and learns from raw observations."""
        return isinstance(self.algorithm, Agent)

    @property
    def custom_agent(self) -> bool:
        """Whether it is an agent of whose state nothing is known, such as the caller's own."""
        return is_custom_agent(self.algorithm)

    @property
    def first_point(self) -> int:
        """Where curves begin: at the start, unless a metric has no value there."""
        return int(any(metric.averaged for metric in self.metrics))

    @property
    def entries(self) -> int:
        """How many numbers the metrics give together."""
        return sum(math.prod(metric.shape) for metric in self.metrics)

    def params(self, traced_params: TracedParams) -> Params:
        """The algorithm's params, from the traced ones and the static ones."""
        return build(self.algorithm.params, {**traced_params, **dict(self.static_params)})

    def init(self, traced_params: TracedParams, weights: Weights) -> LearnerState:
        """The first state of a linear learner that is not seeded."""
        params = self.params(traced_params)
        return call_with_copies(self.algorithm.init, params, jnp.asarray(weights))

    def update(self, traced_params: TracedParams, state: Any, t: Transition) -> Any:
        """The algorithm's update."""
        return call_with_copies(self.algorithm.update, self.params(traced_params), state, t)

    def weights(self, state: LearnerState) -> Array:
        """θ as a result keeps it. Any but linear weights are flattened into one vector."""
        theta = theta_of(self.algorithm, state, "weights=True")
        return flattened(theta) if self.algorithm.network or self.custom_agent else theta
