"""What a run has measured so far: an agent's episodes, and each metric's total and curve."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.learner.transition import Transition
from gtd_jax.numerics.sums import Mean, Sum
from gtd_jax.running.resolved_metrics import ResolvedMetric, Snapshot
from gtd_jax.running.spec import RunSpec, Schedule
from gtd_jax.tracing.batching import when
from gtd_jax.tracing.differentiation import root
from gtd_jax.tracing.trees import tree_index, tree_repeated, tree_where
from gtd_jax.tracing.types import Array, Flag, Scalar


class Episodes(NamedTuple):
    """Tracks an agent's episodes, each as a [2] array of its undiscounted return and its length."""

    running: Sum
    first: Array  # the first one that finished; 0 if none has
    finished: Array  # the last one that did
    longest: Array  # the length of the longest that finished; 0 if none has

    @classmethod
    def none(cls) -> "Episodes":
        return cls(Sum.zero(2), jnp.zeros(2), jnp.zeros(2), jnp.zeros(()))

    def after(self, reward: Scalar, ended: Flag) -> "Episodes":
        running = self.running.plus(jnp.array([reward, 1], self.finished.dtype))
        return Episodes(
            jax.tree.map(lambda leaf: jnp.where(ended, 0, leaf), running),
            jnp.where(ended & (self.longest == 0), running.total, self.first),
            jnp.where(ended, running.total, self.finished),
            jnp.where(ended, jnp.maximum(self.longest, running.total[1]), self.longest),
        )

    @property
    def reported(self) -> Array:
        """The last finished episode, unless the running one has outlasted every finished one.

        The agent may then be stuck, so it gets the length so far, and the lower of the two returns.
        """
        so_far, length = self.running.total
        lower = jnp.where(self.longest > 0, jnp.minimum(so_far, self.finished[0]), so_far)
        return jnp.where(length > self.longest, jnp.array([lower, length]), self.finished)


class Reading(NamedTuple):
    """The latest value of one metric, and the sum of its values so far."""

    latest: Array
    sum: Sum


class ByCopy(NamedTuple):
    """What each copy of the problem has for itself, so that it is scored as a run of one is."""

    sums: list[Sum]
    episodes: Episodes | None


class Measurements(NamedTuple):
    """The readings and curves of a run. Each list has an entry per metric.

    With several copies of the problem, the fields of `ByCopy` have a leading axis.
    """

    readings: list[Reading]
    # A curve has a row for the start, one per evaluation time, and a spare one. The list is empty
    # if no curves are kept.
    curves: list[Array]
    # For each curve of an averaged metric, the values since its last point.
    recent: list[Mean | None]
    # For each metric of the transition, how many of its values have counted.
    counted: list[Sum | None]
    episodes: Episodes | None  # if they are the agent's own
    next_eval: Array  # the number of the next evaluation time

    @classmethod
    def start(cls, spec: RunSpec, schedule: Schedule, snapshot: Snapshot) -> "Measurements":
        """Takes the metrics before any step."""
        first = [
            jnp.full(metric.shape, metric.worst if metric.counts else 0.0)  # until one counts
            if metric.averaged
            else _without_nan(metric, metric.take(snapshot))
            for metric in spec.metrics
        ]
        curves, recent = [], []
        if spec.curves:
            rows = len(schedule.eval_times) + 2
            curves = [jnp.full((rows, *value.shape), value) for value in first]
            recent = [Mean.empty(*m.shape) if m.averaged else None for m in spec.metrics]
        one = cls(
            readings=[Reading(value, Sum.zero(*value.shape)) for value in first],
            curves=curves,
            recent=recent,
            counted=[Sum.zero() if metric.of_transition else None for metric in spec.metrics],
            episodes=Episodes.none() if spec.collector.acts else None,
            next_eval=jnp.int32(0),
        )
        return one._with(tree_repeated(one._by_copy, spec.collector.envs))

    @property
    def _by_copy(self) -> ByCopy:
        return ByCopy([reading.sum for reading in self.readings], self.episodes)

    def _with(self, own: ByCopy) -> "Measurements":
        readings = [old._replace(sum=new) for old, new in zip(self.readings, own.sums, strict=True)]
        return self._replace(readings=readings, episodes=own.episodes)

    def after(
        self,
        spec: RunSpec,
        schedule: Schedule,
        snapshot: Snapshot,
        elapsed: Array,
        ended: Flag,
        live: Flag,
        diverged: Array,
    ) -> tuple["Measurements", Array]:
        """Takes the metrics that are due after a step, and returns `elapsed` with that step too.

        The transitions of several copies count one after another. So no time is missed, however
        many of them one step passes.
        """
        if spec.collector.envs is None:
            return self._after_transition(spec, schedule, snapshot, elapsed, ended, live, diverged)
        assert snapshot.update is not None
        params, state, transitions = snapshot.update

        def take_turn(
            so_far: tuple[Measurements, Array], copy: tuple[ByCopy, Transition, Flag]
        ) -> tuple[tuple[Measurements, Array], ByCopy]:
            measurements, elapsed = so_far
            own, t, ended = copy
            seen = snapshot._replace(update=(params, state, t))
            counts = live & (elapsed < schedule.length) if spec.by_episode else True
            measurements, elapsed = measurements._with(own)._after_transition(
                spec, schedule, seen, elapsed, ended, counts, diverged
            )
            return (measurements, elapsed), measurements._by_copy

        first = self._with(tree_index(self._by_copy, 0)), elapsed
        (last, elapsed), by_copy = lax.scan(take_turn, first, (self._by_copy, transitions, ended))
        return last._with(by_copy), elapsed

    def _after_transition(
        self,
        spec: RunSpec,
        schedule: Schedule,
        snapshot: Snapshot,
        elapsed: Array,
        ended: Flag,
        live: Flag,
        diverged: Array,
    ) -> tuple["Measurements", Array]:
        """Counts one transition. `ended` says whether its episode has."""
        assert snapshot.update is not None
        elapsed += jnp.asarray(ended & live, jnp.int32) if spec.by_episode else 1
        metrics = spec.metrics
        new = self
        if self.episodes is not None:
            if not spec.by_episode:  # `scores` rates the steps so far by this episode's whole
                new = new._without_episodes(metrics, ended & (self.episodes.longest == 0))
            episodes = self.episodes.after(snapshot.update[2].reward, ended)
            new = new._replace(episodes=episodes)
            snapshot = snapshot._replace(episode=episodes.reported)

        new = new._add_transition(metrics, snapshot, live)
        steady = [i for i, m in enumerate(metrics) if not (m.periodic or m.of_transition)]
        new = new._add(metrics, steady, snapshot, ended & live if spec.by_episode else None)

        times = schedule.eval_times
        passed = (elapsed >= tree_index(times, self.next_eval)) & (self.next_eval < len(times))
        at_point = passed
        if schedule.counted is not None:
            periodic = [i for i, metric in enumerate(metrics) if metric.periodic]
            counts = tree_index(schedule.counted, self.next_eval)
            new = new._add(metrics, periodic, snapshot, passed, counts)
            at_point &= tree_index(schedule.on_curve, self.next_eval)
        new = new._write_curves(metrics, snapshot, ended, at_point, diverged)
        return new._replace(next_eval=self.next_eval + passed.astype(jnp.int32)), elapsed

    def _add(
        self,
        metrics: Sequence[ResolvedMetric],
        indices: Sequence[int],
        snapshot: Snapshot,
        due: Flag | None,
        counts: Flag = True,
    ) -> "Measurements":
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
        new = take(old) if due is None else when(jnp.asarray(due), take, old)
        readings = dict(enumerate(self.readings)) | dict(zip(indices, new, strict=True))
        return self._replace(readings=list(readings.values()))

    def _add_transition(
        self, metrics: Sequence[ResolvedMetric], snapshot: Snapshot, live: Flag
    ) -> "Measurements":
        """Takes the metrics of the transition, unless the run is over."""
        readings = list(self.readings)
        counted = list(self.counted)
        for i, (metric, count) in enumerate(zip(metrics, self.counted, strict=True)):
            if count is not None:
                counts = live & _counts(metric, snapshot)
                readings[i] = tree_where(
                    counts, _read(metric, readings[i], snapshot, True), readings[i]
                )
                counted[i] = count.plus(jnp.asarray(counts, float))
        return self._replace(readings=readings, counted=counted)

    def _without_episodes(self, metrics: Sequence[ResolvedMetric], cleared: Flag) -> "Measurements":
        """Sets the sums of episodes' returns and lengths back to 0, if `cleared` is true."""

        def reading(metric: ResolvedMetric, old: Reading) -> Reading:
            total = jax.tree.map(lambda part: jnp.where(cleared, 0, part), old.sum)
            return old._replace(sum=total) if metric.of_episodes else old

        return self._replace(readings=list(map(reading, metrics, self.readings)))

    def _write_curves(
        self,
        metrics: Sequence[ResolvedMetric],
        snapshot: Snapshot,
        ended: Flag,
        at_point: Array,
        diverged: Array,
    ) -> "Measurements":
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
                    default = tree_index(curve, self.next_eval) if metric.counts else value
                value = mean.value(default)
                mean = tree_where(at_point, mean.empty(*metric.shape), mean)
            value = jnp.where(diverged, metric.worst, value)
            curves.append(
                lax.dynamic_update_index_in_dim(
                    curve, value, self.next_eval + 1, axis=0, allow_negative_indices=False
                )
            )
            recent.append(mean)
        return self._replace(curves=curves, recent=recent)

    def nothing_scored(self, spec: RunSpec) -> Array | None:
        """Whether no value of some metric has counted. None if all values always do."""
        pairs = zip(spec.metrics, self.counted, strict=True)
        totals = [count.total for metric, count in pairs if count and metric.counts]
        return (jnp.stack(totals) == 0).any() if totals else None

    def scores(
        self, spec: RunSpec, schedule: Schedule, diverged: Array
    ) -> tuple[dict[str, Array], dict[str, Array], dict[str, Array]]:
        """The means, the last values and the curves, each by metric."""
        means, finals, curves = {}, {}, {}
        for number, metric in enumerate(spec.metrics):
            latest, (total, _) = self.readings[number]
            total = total.sum(axis=0) if spec.collector.envs else total
            counted = schedule.counted if metric.periodic else None
            taken = schedule.length if counted is None else counted.sum()
            if count := self.counted[number]:
                taken = jnp.maximum(count.total, 1)
            curve = self.curves[number][:-1] if spec.curves else None
            if metric.of_episodes and not spec.by_episode:
                total, curve = self._with_first_episode(metric, schedule, counted, total, curve)
            mean = total / taken
            if count and metric.counts:
                mean = jnp.where(count.total > 0, mean, metric.worst)
            if metric.squared:
                mean, latest, curve = jax.tree.map(root, (mean, latest, curve))
            means[metric.name] = _scored(metric, mean, diverged)
            finals[metric.name] = _scored(metric, latest, diverged)
            if curve is not None:
                curve = jnp.concatenate([curve[:-1], _scored(metric, curve[-1:], diverged)])
                curve = curve if schedule.shown is None else curve[schedule.shown]
                curves[metric.name] = _without_nan(metric, curve)
        return means, finals, curves

    def _with_first_episode(
        self,
        metric: ResolvedMetric,
        schedule: Schedule,
        counted: Array | None,
        total: Array,
        curve: Array | None,
    ) -> tuple[Array, Array | None]:
        """The total and the curve, with a first episode's score for the steps before its end."""
        assert self.episodes is not None  # only agents get such metrics
        returns, lengths = jnp.atleast_2d(self.episodes.first).T
        values = lengths if metric.built_in == "episode_length" else returns
        earlier_steps, copy = jnp.divmod(jnp.append(0, schedule.eval_times) - 1, len(values))
        early = earlier_steps + 1 < lengths[copy]
        if counted is None:
            total += jnp.sum(values * jnp.maximum(lengths - 1, 0))
        else:
            turns = copy[1:] == jnp.arange(len(values))[:, None]
            total += jnp.sum(values * jnp.sum(turns & counted & early[1:], axis=1))
        if curve is not None:
            curve = jnp.where(early & jnp.isfinite(curve), values[copy], curve)
        return total, curve


def _counts(metric: ResolvedMetric, snapshot: Snapshot) -> Flag:
    return metric.counts(snapshot) if metric.counts else True


def _read(metric: ResolvedMetric, old: Reading, snapshot: Snapshot, counts: Flag) -> Reading:
    value = metric.take(snapshot)
    # An infinite score is no divergence, unless it is a built-in scalar's.
    plus = old.sum.plus_unbounded if metric.shape or not metric.built_in else old.sum.plus
    return Reading(value, plus(value if counts is True else jnp.where(counts, value, 0)))


def _without_nan(metric: ResolvedMetric, values: Array) -> Array:
    return jnp.where(jnp.isnan(values), metric.worst, values)


def _scored(metric: ResolvedMetric, values: Array, diverged: Flag) -> Array:
    """Replaces NaN by the metric's worst score, and all values of a run that diverged too."""
    return jnp.where(diverged, metric.worst, _without_nan(metric, values))
