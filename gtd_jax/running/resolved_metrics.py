"""What a run can measure."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax import metrics
from gtd_jax.checks import inputs
from gtd_jax.control.value_agent import is_custom_agent
from gtd_jax.errors.evaluator import Predict
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.params import Params
from gtd_jax.learner.trainable import flattened
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.sampling import Index
from gtd_jax.problems.streams.stream import Stream
from gtd_jax.results.bounds import UNBOUNDED, Bounds
from gtd_jax.results.record import Better
from gtd_jax.running.episodes import Episodes
from gtd_jax.tracing.closures import call_with_copies
from gtd_jax.tracing.trees import tree_index
from gtd_jax.tracing.types import Array, Scalar, Tree

OneMetric: TypeAlias = str | metrics.Function | metrics.Metric
Metrics: TypeAlias = OneMetric | Sequence[OneMetric] | Mapping[str, OneMetric]


class Snapshot(NamedTuple):
    """All that a metric may look at. `update` has the arguments of the latest update, if any."""

    problem: Problem
    algorithm: Algorithm
    state: Any
    problem_state: Tree
    episodes: Episodes | None
    step: Index
    update: tuple[Params, Any, Transition] | None = None


@dataclasses.dataclass(frozen=True)
class ResolvedMetric:
    """A metric as a run takes it.

    Attributes:
        name: Its name in results.
        take: `Snapshot -> scalar or vector`.
        better: Whether "lower" or "higher" is better, if either is.
        built_in: Its name in the library; empty for the caller's own function.
        of_episodes: It describes an agent's episodes.
        of_transition: It is taken at every update, from that update's arguments.
        counts: Says whether such a value counts. None if all do.
        squared: `take` gives a square, and the root is drawn after each mean.
        periodic: It is taken only at the schedule's evaluation times.
        code: The fingerprint of the caller's function.
        shape: The shape of its value.
        bounds: The lowest and the highest value, if the caller declared them.
    """

    name: str
    take: Callable[[Snapshot], Array]
    better: Better | None = None
    built_in: str = ""
    of_episodes: bool = False
    of_transition: bool = False
    counts: Callable[[Snapshot], Array] | None = None
    squared: bool = False
    periodic: bool = False
    code: str = ""
    shape: tuple[int, ...] = ()
    bounds: Bounds | None = None

    def bounds_on(self, problem: Problem) -> Bounds:
        """Its bounds as the caller declared them, or else as far as the problem shows them."""
        if self.bounds is not None:
            return self.bounds
        if self.built_in == "episode_return":
            return problem.return_bounds
        if self.built_in == "episode_length":
            return 1, problem.time_limit or np.inf
        return UNBOUNDED

    @property
    def of_state(self) -> bool:
        return isinstance(self.take, _OfState)

    @property
    def averaged(self) -> bool:
        """Whether a point of its curve is a mean since the previous one, so the start has none."""
        return self.of_episodes or self.of_transition

    @property
    def worst(self) -> float:
        """Its value for a diverged run."""
        return -np.inf if self.better == "higher" else np.inf

    @property
    def of_values(self) -> bool:
        """Whether the problem's evaluator takes it."""
        return self.built_in in (*_ERRORS, "value")


def theta_of(algorithm: Algorithm, state: Any, purpose: str) -> Any:
    """A state's weights. Only an agent of the caller's own may have none."""
    if not hasattr(state, "theta"):
        raise ValueError(
            f"{purpose} needs state.theta, which the state of {algorithm.name} lacks. A metric "
            "from gtd.Metric(..., of_state=True) can read any state, and keep_state=True keeps it"
        )
    return state.theta


def value_function(algorithm: Algorithm, state: Any) -> tuple[Predict, Tree]:
    """A state's values as a function of weights and an input, and those weights."""
    if is_custom_agent(algorithm) and algorithm.predict is not None:
        return lambda state, x: jnp.atleast_1d(algorithm.predict(state, x)), state
    theta = theta_of(algorithm, state, "without a predict function, an error or a value")
    return lambda theta, x: algorithm.predict(state, x, theta), theta


@dataclasses.dataclass(frozen=True)
class _Error:
    name: str

    def __call__(self, snapshot: Snapshot) -> Array:
        predict, theta = value_function(snapshot.algorithm, snapshot.state)
        return call_with_copies(snapshot.problem.evaluator().error, self.name, predict, theta)


@dataclasses.dataclass(frozen=True)
class _OfWeights:
    function: Callable[..., Scalar]

    def __call__(self, snapshot: Snapshot) -> Array:
        value = call_with_copies(
            lambda: jnp.asarray(self.function(snapshot.problem, snapshot.state.theta), float)
        )
        return value.mean() if value.shape == (snapshot.problem.predictions,) else value


@dataclasses.dataclass(frozen=True)
class _OfState:
    function: Callable[..., Scalar]

    def __call__(self, snapshot: Snapshot) -> Array:
        step = jnp.asarray(snapshot.step, jnp.int32)
        return call_with_copies(
            lambda: jnp.asarray(self.function(snapshot.problem, snapshot.state, step), float)
        )


@dataclasses.dataclass(frozen=True)
class _OfTransition:
    function: Callable[..., Scalar]

    def __call__(self, snapshot: Snapshot) -> Array:
        assert snapshot.update is not None  # it is not taken at the start
        return jnp.asarray(call_with_copies(self.function, *snapshot.update), float)


def _average_reward(snapshot: Snapshot) -> Array:
    return jnp.asarray(snapshot.state.average_reward, float).mean()


def _weights(snapshot: Snapshot) -> Array:
    return jnp.asarray(flattened(snapshot.state.theta), float)


def _start_value(snapshot: Snapshot) -> Array:
    predict, theta = value_function(snapshot.algorithm, snapshot.state)
    value = call_with_copies(
        snapshot.problem.evaluator().start_value, predict, theta, snapshot.problem_state
    )
    return jnp.asarray(value, float)


def _objective(snapshot: Snapshot) -> Array:
    problem: Any = snapshot.problem
    agent: Any = snapshot.algorithm

    def probabilities(features: Tree, available: Array | None) -> Array:
        return agent.policy(snapshot.state, features, available).probabilities

    policy = call_with_copies(jax.vmap(probabilities), problem.features, problem.available)
    return jnp.asarray(problem.objective(policy), float)


def _predictions(snapshot: Snapshot) -> Array:
    """On a stream, the values of a step's first row, before the learner has seen what follows."""
    assert snapshot.update is not None  # it is not taken at the start
    _, state, t = snapshot.update
    values = call_with_copies(snapshot.algorithm.predict, state, t.phi)
    return jnp.asarray(values, float).reshape(cast(Stream, snapshot.problem).returns.shape[1:])


def _has_return(snapshot: Snapshot) -> Array:
    stream = cast(Stream, snapshot.problem)
    return stream.row_before(snapshot.problem_state) < len(stream.returns)


def _squared_return_error(snapshot: Snapshot) -> Array:
    stream = cast(Stream, snapshot.problem)
    row = jnp.minimum(stream.row_before(snapshot.problem_state), len(stream.returns) - 1)
    return jnp.mean((_predictions(snapshot) - tree_index(stream.returns, row)) ** 2)


def _of_episodes(name: str, index: int, better: Better | None) -> ResolvedMetric:
    def take(snapshot: Snapshot) -> Array:
        assert snapshot.episodes is not None  # only agents get such metrics
        return snapshot.episodes.reported[index]

    return ResolvedMetric(name, take, better, name, of_episodes=True)


_ERRORS = {
    error.__name__: error for error in (metrics.rmspbe, metrics.rmsve, metrics.rmsbe, metrics.neu)
}
BUILT_IN = {
    metric.name: metric
    for metric in [
        *(ResolvedMetric(name, _Error(name), "lower", name) for name in _ERRORS),
        ResolvedMetric("value", _start_value, built_in="value"),
        ResolvedMetric("objective", _objective, "higher", "objective"),
        ResolvedMetric("average_reward", _average_reward, built_in="average_reward"),
        ResolvedMetric("weights", _weights, built_in="weights"),
        ResolvedMetric("predictions", _predictions, built_in="predictions", of_transition=True),
        ResolvedMetric(
            "return_error",
            _squared_return_error,
            "lower",
            "return_error",
            of_transition=True,
            counts=_has_return,
            squared=True,
        ),
        _of_episodes("episode_return", 0, "higher"),
        _of_episodes("episode_length", 1, None),  # short is good in a maze, and bad for a pole
    ]
}


def resolve(requested: Metrics) -> tuple[ResolvedMetric, ...]:
    """Resolves names, functions and `Metric`s, or a dict that names those."""
    if isinstance(requested, str | metrics.Metric) or callable(requested):
        requested = [requested]
    if isinstance(requested, Mapping):
        if not all(isinstance(name, str) and name for name in requested):
            raise ValueError(f"the names of metrics must be text, got {list(requested)}")
        resolved = [_resolve(metric, name) for name, metric in requested.items()]
    else:
        resolved = [_resolve(metric, "") for metric in requested]
    names = [metric.name for metric in resolved]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"metrics has the repeated name {repeated[0]!r}; name them with a dict")
    return tuple(resolved)


def _resolve(metric: str | Callable[..., Scalar] | metrics.Metric, name: str) -> ResolvedMetric:
    if isinstance(metric, metrics.Metric):
        plain = _resolve(metric.function, name)
        if metric.of_state and callable(metric.function):
            plain = dataclasses.replace(plain, take=_OfState(metric.function))
        if metric.of_transition and callable(metric.function):
            plain = dataclasses.replace(
                plain, take=_OfTransition(metric.function), of_transition=True
            )
        return dataclasses.replace(
            plain, better=metric.better or plain.better, bounds=metric.bounds
        )
    if callable(metric) and metric not in _ERRORS.values():
        function_name = getattr(getattr(metric, "func", metric), "__name__", "metric")
        return ResolvedMetric(
            name or function_name.replace("<lambda>", "metric"), _OfWeights(metric)
        )
    resolved = inputs.one_of("metric", metric.__name__ if callable(metric) else metric, BUILT_IN)
    return dataclasses.replace(resolved, name=name or resolved.name)
