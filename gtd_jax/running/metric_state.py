"""The running totals and curves of a run's metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.numerics.sums import Mean, Sum
from gtd_jax.running.resolved_metrics import ResolvedMetric, Snapshot
from gtd_jax.tracing.batching import when
from gtd_jax.tracing.trees import tree_index, tree_where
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
    # For each curve of an averaged metric, the values since its last point.
    recent: list[Mean | None]
    # For each metric of the transition, how many of its values have counted.
    counted: list[Sum | None]

    @classmethod
    def start(
        cls,
        metrics: Sequence[ResolvedMetric],
        snapshot: Snapshot,
        eval_times: int | None,
    ) -> "MetricState":
        """Takes the metrics before any step. Curves get room for `eval_times` further points."""
        first = [
            jnp.full(metric.shape, metric.worst if metric.counts else 0.0)  # until one counts
            if metric.averaged
            else _without_nan(metric, metric.take(snapshot))
            for metric in metrics
        ]
        readings = [Reading(value, Sum.zero(*value.shape)) for value in first]
        counted = [Sum.zero() if metric.of_transition else None for metric in metrics]
        if eval_times is None:
            return cls(readings, [], [], counted)
        curves = [jnp.full((eval_times + 2, *value.shape), value) for value in first]
        recent = [Mean.empty(*metric.shape) if metric.averaged else None for metric in metrics]
        return cls(readings, curves, recent, counted)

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

    def add_transition(
        self, metrics: Sequence[ResolvedMetric], snapshot: Snapshot, live: Flag
    ) -> "MetricState":
        """Takes the metrics of the transition, unless the run is over."""
        readings, counted = list(self.readings), list(self.counted)
        for i, (metric, count) in enumerate(zip(metrics, self.counted, strict=True)):
            if count is not None:
                counts = live & _counts(metric, snapshot)
                readings[i] = tree_where(
                    counts, _read(metric, readings[i], snapshot, True), readings[i]
                )
                counted[i] = count.plus(jnp.asarray(counts, float))
        return self._replace(readings=readings, counted=counted)

    def without_episodes(self, metrics: Sequence[ResolvedMetric], cleared: Array) -> "MetricState":
        """Sets the sums of episodes' returns and lengths back to 0, if `cleared` is true."""

        def reading(metric: ResolvedMetric, old: Reading) -> Reading:
            total = jax.tree.map(lambda part: jnp.where(cleared, 0, part), old.sum)
            return old._replace(sum=total) if metric.of_episodes else old

        return self._replace(readings=list(map(reading, metrics, self.readings)))

    def write_curves(
        self,
        metrics: Sequence[ResolvedMetric],
        snapshot: Snapshot,
        ended: Flag,
        next_eval: Array,
        at_point: Array,
        diverged: Array,
    ) -> "MetricState":
        """Writes the latest values, or the recent means, to the row of the next evaluation time.

        Every step overwrites that row, and the last one to do so is the step at that time.
        `ended` says whether an episode has just ended, and `at_point` whether this step is a point
        of the curves, after which the means begin anew.
        """
        curves, recent = [], []
        per_metric = zip(self.curves, self.recent, self.readings, metrics, strict=False)
        for curve, mean, (value, _), metric in per_metric:
            if mean is not None:
                if metric.of_episodes:
                    mean = mean.plus(default := metric.take(snapshot), ended)
                else:  # where no value counts, the previous point is repeated
                    mean = mean.plus(value, _counts(metric, snapshot))
                    default = tree_index(curve, next_eval) if metric.counts else value
                value = mean.value(default)
                mean = tree_where(at_point, mean.empty(*metric.shape), mean)
            value = jnp.where(diverged, metric.worst, value)
            curves.append(
                lax.dynamic_update_index_in_dim(
                    curve, value, next_eval + 1, axis=0, allow_negative_indices=False
                )
            )
            recent.append(mean)
        return self._replace(curves=curves, recent=recent)


def _counts(metric: ResolvedMetric, snapshot: Snapshot) -> Flag:
    return metric.counts(snapshot) if metric.counts else True


def _read(metric: ResolvedMetric, old: Reading, snapshot: Snapshot, counts: Flag) -> Reading:
    value = metric.take(snapshot)
    # An infinite score is no divergence, unless it is a built-in scalar's.
    plus = old.sum.plus_unbounded if metric.shape or not metric.built_in else old.sum.plus
    return Reading(value, plus(value if counts is True else jnp.where(counts, value, 0)))


def _without_nan(metric: ResolvedMetric, values: Array) -> Array:
    return jnp.where(jnp.isnan(values), metric.worst, values)


def scored(metric: ResolvedMetric, values: Array, diverged: Flag) -> Array:
    """Replaces NaN by the metric's worst score, and all values of a run that diverged too."""
    return jnp.where(diverged, metric.worst, _without_nan(metric, values))
