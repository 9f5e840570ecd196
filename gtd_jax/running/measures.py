"""What a run can measure, and when it does."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax import metrics
from gtd_jax.checks import inputs
from gtd_jax.problems.problem import Problem

# An error whose factor has more entries than this would dwarf the update that it follows.
COSTLY_ENTRIES = 2**15


class Episode(NamedTuple):
    """Undiscounted return and length, as [2] arrays."""

    so_far: Any
    latest: Any  # of the last finished episode; until there is one, the same as `so_far`
    any_finished: Any


class Moment(NamedTuple):
    """All that a measure may look at."""

    problem: Problem
    theta: Any
    position: Any
    episode: Any


@dataclasses.dataclass(frozen=True)
class Measure:
    """A metric as a run takes it.

    Attributes:
        name: Its name in results.
        take: `Moment -> scalar`.
        error_power: For an error, its degree in the weights; errors decide on divergence.
        worst: Its value for a diverged run.
        of_episodes: It describes an agent's episodes, and so has no value at the start.
        built_in: It is not the caller's own function.
    """

    name: str
    take: Callable[[Moment], Any]
    error_power: int | None = None
    worst: float = np.inf
    of_episodes: bool = False
    built_in: bool = True


@functools.lru_cache(maxsize=256)
def _of_weights(name: str, function: Callable[..., Any], power: int | None = None) -> Measure:
    def take(now: Moment) -> jax.Array:
        value = jnp.asarray(function(now.problem, now.theta), float)
        if value.shape not in ((), (now.problem.predictions,)):
            raise ValueError(f"the metric {name!r} must return a scalar, got shape {value.shape}")
        return value.mean() if value.shape else value

    return Measure(name, take, power, built_in=power is not None)


def _start_value(now: Moment) -> jax.Array:
    return jnp.einsum("...i,...i->...", now.problem.start_features(now.position), now.theta).mean()


_ERRORS = {metrics.rmspbe: 1, metrics.rmsve: 1, metrics.rmsbe: 1, metrics.neu: 2}
BUILT_IN = {
    measure.name: measure
    for measure in [
        *(_of_weights(error.__name__, error, power) for error, power in _ERRORS.items()),
        Measure("value", _start_value),
        Measure("episode_return", lambda now: now.episode.latest[0], None, -np.inf, True),
        Measure("episode_length", lambda now: now.episode.latest[1], None, np.inf, True),
    ]
}


def resolve(requested: Any) -> tuple[Measure, ...]:
    """Measures from names, `(problem, theta) -> scalar` functions, or a dict that names those."""
    if isinstance(requested, str) or callable(requested):
        requested = [requested]
    if isinstance(requested, Mapping):
        found = [_resolve(metric, name) for name, metric in requested.items()]
    else:
        found = [_resolve(metric, None) for metric in requested]
    names = [measure.name for measure in found]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"metrics has the repeated name {repeated[0]!r}; name them with a dict")
    return tuple(found)


def _resolve(metric: Any, name: str | None) -> Measure:
    if callable(metric) and metric not in _ERRORS:
        own_name = getattr(getattr(metric, "func", metric), "__name__", "metric")
        return _of_weights(name or own_name.replace("<lambda>", "metric"), metric)
    measure = inputs.one_of("metric", metric.__name__ if callable(metric) else metric, BUILT_IN)
    return dataclasses.replace(measure, name=name or measure.name)


def error_name(measure: Measure) -> str:
    """The built-in name of an error, which the caller may have renamed."""
    return next(name for name, known in BUILT_IN.items() if known.take is measure.take)


def is_costly(measure: Measure, problem: Problem) -> bool:
    """Whether taking it after every update would cost far more than learning."""
    if measure.error_power is None:
        return False
    return problem.error(error_name(measure)).factor.size > COSTLY_ENTRIES
