"""The static description of a run, and its schedule."""

import dataclasses
import math
from typing import NamedTuple

from jax.typing import DTypeLike

from gtd_jax.learner.trainable import flattened
from gtd_jax.running.adapters import Adapter
from gtd_jax.running.collectors import Collector
from gtd_jax.running.resolved_metrics import ResolvedMetric, theta_of
from gtd_jax.tracing.types import Array, Tree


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
        adapter: What learns. It is made anew whenever the algorithm's code has been edited.
        collector: Makes the experience.
        dtypes: Of the algorithm's state, once they have settled.
        metrics: What is reported.
        by_episode: The schedule counts episodes.
        curves: Keep the curves.
    """

    adapter: Adapter
    collector: Collector
    dtypes: tuple[DTypeLike, ...]
    metrics: tuple[ResolvedMetric, ...]
    by_episode: bool
    curves: bool

    @property
    def first_point(self) -> int:
        """Where curves begin: at the start, unless a metric has no value there."""
        return int(any(metric.averaged for metric in self.metrics))

    @property
    def entries(self) -> int:
        """How many numbers the metrics give together."""
        return sum(math.prod(metric.shape) for metric in self.metrics)

    def loop_steps(self, length: int) -> int | None:
        """How many steps of the Loop a run of that length takes, if that is known ahead."""
        return None if self.by_episode else length // self.collector.transitions

    def weights(self, state: Tree) -> Array:
        """θ as a result keeps it. Any but linear weights are flattened into one vector."""
        theta = theta_of(self.adapter, state, "weights=True")
        return theta if self.adapter.linear else flattened(theta)
