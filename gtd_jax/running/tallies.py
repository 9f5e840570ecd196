"""The running totals and curves of a run, and the rule for divergence."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.learner.transition import Transition
from gtd_jax.running.measures import Measure, Moment

DIVERGENCE_FACTOR = 1e6


class Sums(NamedTuple):
    """The lists have an entry per measure."""

    latest: list[Any]
    total: list[Any]
    excess: list[Any]  # what rounding has added to `total` (Kahan), so long means stay accurate
    alarm: Any  # the highest share of a limit so far; above 1, or NaN, the run has diverged


class Tally(NamedTuple):
    sums: Sums
    inverse_limits: list[Any]  # per watched error, or one for φ·θ
    curves: list[Any]  # per measure: the start, a row per mark, and a spare row


class Summary(NamedTuple):
    """A finished run. The dicts are by metric, and a curve begins with the initial value."""

    mean: dict[str, Any]
    final: dict[str, Any]
    curve: dict[str, Any]
    diverged: Any
    state: Any


def start(
    measures: Sequence[Measure], watched: Sequence[Measure], now: Moment, points: int | None
) -> Tally:
    """The tally before any step, with room for curves of `points` further points."""

    def inverse_limit(size: Any, power: int) -> Any:
        scale = jnp.maximum(size, now.problem.reward_scale)
        return (DIVERGENCE_FACTOR * jnp.where(scale > 0, scale, 1.0)) ** -power

    powers = [(error.take(now), error.error_power or 1) for error in watched]
    limits = [inverse_limit(value ** (1 / power), power) for value, power in powers]
    limits = lax.stop_gradient(limits or [inverse_limit(jnp.abs(now.theta).max(), 1)])
    first = [measure.take(now) for measure in measures]
    first = [jnp.where(jnp.isnan(v), m.worst, v) for m, v in zip(measures, first, strict=True)]
    zeros = [jnp.zeros(()) for _ in measures]
    curves = [] if points is None else [jnp.full(points + 2, value) for value in first]
    return Tally(Sums(first, zeros, zeros, jnp.zeros(())), limits, curves)


def add(
    measures: Sequence[Measure], watched: Sequence[Measure], tally: Tally, now: Moment, due: Any
) -> Tally:
    """Take every measure, if that is `due`. None means always."""

    def take(sums: Sums) -> Sums:
        values = {measure: measure.take(now) for measure in dict.fromkeys([*measures, *watched])}
        alarm = sums.alarm
        for error, inverse_limit in zip(watched, tally.inverse_limits, strict=False):
            alarm = jnp.maximum(alarm, values[error] * inverse_limit)
        for measure in measures:
            if measure not in watched:
                alarm = jnp.where(jnp.isfinite(values[measure]), alarm, jnp.inf)
        latest = [values[measure] for measure in measures]
        gains = list(map(jnp.subtract, latest, sums.excess))
        total = list(map(jnp.add, sums.total, gains))
        excess = [
            (new - old) - gain for new, old, gain in zip(total, sums.total, gains, strict=True)
        ]
        return Sums(latest, total, excess, alarm)

    sums = take(tally.sums) if due is None else lax.cond(due, take, lambda same: same, tally.sums)
    return tally._replace(sums=sums)


def watch_prediction(tally: Tally, t: Transition, theta: Any, live: Any) -> Tally:
    """Where no error is at hand, hold φ·θ against the largest reward so far."""
    prediction = jax.vmap(lambda row: t.phi @ row)(theta) if theta.ndim > 1 else t.phi @ theta
    reward = lax.stop_gradient(jnp.max(jnp.abs(t.reward)))
    inverse_limit = jnp.minimum(tally.inverse_limits[0], 1 / (DIVERGENCE_FACTOR * reward))
    share = jnp.where(live, jnp.max(jnp.abs(prediction)) * inverse_limit, 0)
    sums = tally.sums._replace(alarm=jnp.maximum(tally.sums.alarm, share))
    return Tally(sums, [inverse_limit], tally.curves)


def write_curves(measures: Sequence[Measure], tally: Tally, slot: Any) -> Tally:
    """Put the latest values in the row of the coming mark. The last to do so is the mark's own."""
    curves = [
        lax.dynamic_update_index_in_dim(
            curve,
            jnp.where(tally.sums.alarm <= 1, value, measure.worst),
            slot + 1,
            axis=0,
            allow_negative_indices=False,
        )
        for curve, value, measure in zip(tally.curves, tally.sums.latest, measures, strict=False)
    ]
    return tally._replace(curves=curves)


def summarise(measures: Sequence[Measure], tally: Tally, state: Any, taken: Any) -> Summary:
    """Results without NaN: whatever diverged has the worst score."""
    sums = tally.sums
    diverged = ~(sums.alarm <= 1)
    for leaf in jax.tree.leaves((state, sums.total)):
        diverged |= _is_float(leaf) and ~jnp.isfinite(leaf).all()

    def by_name(values: Sequence[Any]) -> dict[str, Any]:
        pairs = zip(measures, values, strict=True)
        return {m.name: jnp.where(diverged, m.worst, value) for m, value in pairs}

    final = by_name(sums.latest)
    curves = {
        name: jnp.append(curve[:-2], value)
        for (name, value), curve in zip(final.items(), tally.curves, strict=False)
    }
    state = jax.tree.map(
        lambda x: jnp.where(jnp.isnan(x), jnp.inf, x) if _is_float(x) else x, state
    )
    return Summary(by_name([total / taken for total in sums.total]), final, curves, diverged, state)


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
