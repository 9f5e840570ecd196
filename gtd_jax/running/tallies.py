"""The running totals and curves of a run's measures."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.numerics.sums import Sum
from gtd_jax.running.measures import Measure, Moment
from gtd_jax.tracing.batching import when
from gtd_jax.tracing.types import Array, Flag


class Reading(NamedTuple):
    """Of one measure."""

    latest: Array
    sum: Sum


class Tally(NamedTuple):
    """The lists have an entry per measure."""

    readings: list[Reading]
    curves: list[Array]  # the start, a row per mark, and a spare row; empty without curves

    @classmethod
    def start(cls, measures: Sequence[Measure], now: Moment, marks: int | None) -> "Tally":
        """Before any step, with room for curves of so many further points."""
        first = [_without_nan(measure, measure.take(now)) for measure in measures]
        curves = [] if marks is None else [jnp.full((marks + 2, *own.shape), own) for own in first]
        return cls([Reading(value, Sum.zero(*value.shape)) for value in first], curves)

    def add(
        self,
        measures: Sequence[Measure],
        chosen: Sequence[int],
        now: Moment,
        due: Array | None,
        counts: Flag = True,
    ) -> "Tally":
        """Take the `chosen` measures if `due`, or always. It enters their means if it `counts`."""

        def take(old: list[Reading]) -> list[Reading]:
            return [
                _read(measures[i], own, now, counts) for i, own in zip(chosen, old, strict=True)
            ]

        if not chosen:
            return self
        old = [self.readings[i] for i in chosen]
        new = take(old) if due is None else when(due, take, old)
        readings = dict(enumerate(self.readings)) | dict(zip(chosen, new, strict=True))
        return self._replace(readings=list(readings.values()))

    def without_episodes(self, measures: Sequence[Measure], cleared: Array) -> "Tally":
        """With the sums of episodes' returns and lengths back at 0, if they are `cleared`."""

        def reading(measure: Measure, old: Reading) -> Reading:
            total = jax.tree.map(lambda part: jnp.where(cleared, 0, part), old.sum)
            return old._replace(sum=total) if measure.of_episodes else old

        return self._replace(readings=list(map(reading, measures, self.readings)))

    def write_curves(self, measures: Sequence[Measure], slot: Array, diverged: Array) -> "Tally":
        """Put the latest values in the coming mark's row. The last to do so is the mark's own."""
        curves = [
            lax.dynamic_update_index_in_dim(
                curve,
                jnp.where(diverged, measure.worst, reading.latest),
                slot + 1,
                axis=0,
                allow_negative_indices=False,
            )
            for curve, reading, measure in zip(self.curves, self.readings, measures, strict=False)
        ]
        return self._replace(curves=curves)


def _read(measure: Measure, old: Reading, now: Moment, counts: Flag) -> Reading:
    value = measure.take(now)
    total = old.sum.plus(value if counts is True else jnp.where(counts, value, 0))
    # An infinite score is no divergence, and must not turn into NaN.
    if measure.shape or not measure.built_in:
        total = total._replace(excess=jnp.where(jnp.isfinite(total.excess), total.excess, 0))
    return Reading(value, total)


def _without_nan(measure: Measure, values: Array) -> Array:
    return jnp.where(jnp.isnan(values), measure.worst, values)


def scored(measure: Measure, values: Array, diverged: Flag) -> Array:
    """Values without NaN. A run that diverged has the worst score."""
    return jnp.where(diverged, measure.worst, _without_nan(measure, values))
