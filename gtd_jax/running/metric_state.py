"""The running totals and curves of a run's metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.numerics.sums import Sum
from gtd_jax.running.resolved_metrics import ResolvedMetric, Snapshot
from gtd_jax.tracing.batching import when
from gtd_jax.tracing.types import Array, Flag


class Reading(NamedTuple):
    """The latest value of one metric, and the sum of its values so far."""

    latest: Array
    sum: Sum


class MetricState(NamedTuple):
    """The readings and curves of a run. Each list has an entry per metric."""

    readings: list[Reading]
    # A curve has a row for the start, one per evaluation time, and a spare one. The list is empty
    # if no curves are kept.
    curves: list[Array]

    @classmethod
    def start(
        cls, metrics: Sequence[ResolvedMetric], snapshot: Snapshot, eval_times: int | None
    ) -> "MetricState":
        """Takes the metrics before any step. Curves get room for `eval_times` further points."""
        first = [_without_nan(metric, metric.take(snapshot)) for metric in metrics]
        curves = (
            []
            if eval_times is None
            else [jnp.full((eval_times + 2, *value.shape), value) for value in first]
        )
        return cls([Reading(value, Sum.zero(*value.shape)) for value in first], curves)

    def add(
        self,
        metrics: Sequence[ResolvedMetric],
        indices: Sequence[int],
        snapshot: Snapshot,
        due: Array | None,
        counts: Flag = True,
    ) -> "MetricState":
        """Takes the metrics at `indices` if `due` is true or None.

        The new values enter the means only if `counts` is true.
        """

        def take(old: list[Reading]) -> list[Reading]:
            return [
                _read(metrics[i], reading, snapshot, counts)
                for i, reading in zip(indices, old, strict=True)
            ]

        if not indices:
            return self
        old = [self.readings[i] for i in indices]
        new = take(old) if due is None else when(due, take, old)
        readings = dict(enumerate(self.readings)) | dict(zip(indices, new, strict=True))
        return self._replace(readings=list(readings.values()))

    def without_episodes(self, metrics: Sequence[ResolvedMetric], cleared: Array) -> "MetricState":
        """Sets the sums of episodes' returns and lengths back to 0, if `cleared` is true."""

        def reading(metric: ResolvedMetric, old: Reading) -> Reading:
            total = jax.tree.map(lambda part: jnp.where(cleared, 0, part), old.sum)
            return old._replace(sum=total) if metric.of_episodes else old

        return self._replace(readings=list(map(reading, metrics, self.readings)))

    def write_curves(
        self, metrics: Sequence[ResolvedMetric], next_eval: Array, diverged: Array
    ) -> "MetricState":
        """Writes the latest values to the row of the next evaluation time.

        Every step overwrites that row, and the last one to do so is the step at that time.
        """
        curves = [
            lax.dynamic_update_index_in_dim(
                curve,
                jnp.where(diverged, metric.worst, reading.latest),
                next_eval + 1,
                axis=0,
                allow_negative_indices=False,
            )
            for curve, reading, metric in zip(self.curves, self.readings, metrics, strict=False)
        ]
        return self._replace(curves=curves)


def _read(metric: ResolvedMetric, old: Reading, snapshot: Snapshot, counts: Flag) -> Reading:
    value = metric.take(snapshot)
    total = old.sum.plus(value if counts is True else jnp.where(counts, value, 0))
    # An infinite score is no divergence, and must not turn into NaN.
    if metric.shape or not metric.built_in:
        total = total._replace(excess=jnp.where(jnp.isfinite(total.excess), total.excess, 0))
    return Reading(value, total)


def _without_nan(metric: ResolvedMetric, values: Array) -> Array:
    return jnp.where(jnp.isnan(values), metric.worst, values)


def scored(metric: ResolvedMetric, values: Array, diverged: Flag) -> Array:
    """Replaces NaN by the metric's worst score, and all values of a run that diverged too."""
    return jnp.where(diverged, metric.worst, _without_nan(metric, values))
