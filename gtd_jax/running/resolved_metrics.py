"""What a run can measure."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax import metrics
from gtd_jax.checks import inputs
from gtd_jax.control.distributions import Softmax
from gtd_jax.learner.functions import linear_values
from gtd_jax.learner.params import Params
from gtd_jax.learner.recurrence import forgetting
from gtd_jax.learner.trainable import flattened
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.streams.stream import Stream
from gtd_jax.results.bounds import UNBOUNDED, Bounds
from gtd_jax.results.record import Better
from gtd_jax.running.adapters import Adapter, TracedParams, ValueFunction
from gtd_jax.tracing.types import Array, Bits, Scalar, Tree, Weights

OneMetric: TypeAlias = str | metrics.Function | metrics.Metric
Metrics: TypeAlias = OneMetric | Sequence[OneMetric] | Mapping[str, OneMetric]


class Snapshot(NamedTuple):
    """All that a metric may look at."""

    problem: Problem
    adapter: Adapter
    state: Tree
    problem_state: Tree
    step: Array
    update: tuple[Params, Tree, Transition] | None = None  # the arguments of the latest one
    episode: Array | None = None  # the return and the length that an agent is credited with
    traced_params: TracedParams | None = None
    bits: Bits | None = None  # those of the latest step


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
        arguments: Those of the function in `gtd.metrics` that made it.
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
    arguments: tuple[tuple[str, int], ...] = ()

    def bounds_on(self, problem: Problem) -> Bounds:
        """Its bounds as the caller declared them, or else as far as the problem shows them."""
        if self.bounds is not None:
            return self.bounds
        if self.built_in in ("episode_return", "frozen_return"):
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


def theta_of(adapter: Adapter, state: Tree, purpose: str) -> Weights:
    """A state's weights. Only an agent of the caller's own may have none."""
    if not hasattr(state, "theta"):
        raise ValueError(
            f"{purpose} needs state.theta, which the state of {adapter.name} lacks. A metric "
            "from gtd.Metric(..., of_state=True) can read any state, and keep_state=True keeps it"
        )
    return state.theta


def value_function(adapter: Adapter, state: Tree) -> ValueFunction:
    """A state's values. An agent that does not say what they are is taken to be linear."""
    if adapter.values:
        return adapter.values(state)
    theta = theta_of(adapter, state, "without a predict function, an error or a value")
    return ValueFunction(linear_values, theta)


@dataclasses.dataclass(frozen=True)
class _Error:
    name: str

    def __call__(self, snapshot: Snapshot) -> Array:
        values = value_function(snapshot.adapter, snapshot.state)
        return snapshot.problem.evaluator().error(self.name, *values)


@dataclasses.dataclass(frozen=True)
class _OfWeights:
    function: Callable[..., Scalar]

    def __call__(self, snapshot: Snapshot) -> Array:
        theta = theta_of(snapshot.adapter, snapshot.state, "a function of the weights")
        value = jnp.asarray(self.function(snapshot.problem, theta), float)
        return value.mean() if value.shape == (snapshot.problem.predictions,) else value


@dataclasses.dataclass(frozen=True)
class _OfState:
    function: Callable[..., Scalar]

    def __call__(self, snapshot: Snapshot) -> Array:
        step = jnp.asarray(snapshot.step, jnp.int32)
        return jnp.asarray(self.function(snapshot.problem, snapshot.state, step), float)


@dataclasses.dataclass(frozen=True)
class _OfTransition:
    function: Callable[..., Scalar]

    def __call__(self, snapshot: Snapshot) -> Array:
        assert snapshot.update is not None  # it is not taken at the start
        return jnp.asarray(self.function(*snapshot.update), float)


def _average_reward(snapshot: Snapshot) -> Array:
    assert hasattr(snapshot.state, "average_reward")
    return jnp.asarray(snapshot.state.average_reward, float).mean()


def _weights(snapshot: Snapshot) -> Array:
    return jnp.asarray(flattened(theta_of(snapshot.adapter, snapshot.state, "weights")), float)


def _start_value(snapshot: Snapshot) -> Array:
    values = value_function(snapshot.adapter, forgetting(snapshot.state))
    value = snapshot.problem.evaluator().start_value(*values, snapshot.problem_state)
    return jnp.asarray(value, float)


def _not_yet_known(snapshot: Snapshot) -> Array:
    raise AssertionError("make_spec completes this metric")


def _objective(snapshot: Snapshot) -> Array:
    problem = cast(FiniteProblem, snapshot.problem)
    assert snapshot.adapter.policy
    policy = functools.partial(snapshot.adapter.policy, snapshot.state)
    softmax = cast(Softmax, jax.vmap(policy)(problem.features, problem.available))
    return jnp.asarray(problem.objective(softmax.probabilities), float)


def _predictions(snapshot: Snapshot) -> Array:
    """On a stream, the values of a step's first row, before the learner has seen what follows."""
    assert snapshot.update is not None  # it is not taken at the start
    _, state, t = snapshot.update
    values = value_function(snapshot.adapter, state)(t.phi)
    return jnp.asarray(values, float).reshape(cast(Stream, snapshot.problem).returns.shape[1:])


def _return(snapshot: Snapshot) -> tuple[Array, Array]:
    """What followed a step's first row, and whether that is known."""
    stream = cast(Stream, snapshot.problem)
    return stream.return_at(stream.row_before(snapshot.problem_state))


def _of_returns(name: str, pool: Callable[[Stream, Array], Array]) -> ResolvedMetric:
    """An error against a stream's returns. `pool` gets the squared error of each prediction."""

    def take(snapshot: Snapshot) -> Array:
        squares = (_predictions(snapshot) - _return(snapshot)[0]) ** 2
        return pool(cast(Stream, snapshot.problem), squares)

    def counts(snapshot: Snapshot) -> Array:
        return _return(snapshot)[1]

    return ResolvedMetric(
        name, take, "lower", name, of_transition=True, counts=counts, squared=True
    )


def _of_episodes(name: str, index: int, better: Better | None) -> ResolvedMetric:
    def take(snapshot: Snapshot) -> Array:
        assert snapshot.episode is not None  # only agents get such metrics
        return snapshot.episode[index]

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
        _of_returns("return_error", lambda stream, squares: squares.mean()),
        _of_returns("return_errors", lambda stream, squares: squares),
        _of_returns(
            "relative_return_error",
            lambda stream, squares: (squares / stream.return_variances).mean(),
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
    if isinstance(metric, metrics.FrozenReturn):
        return ResolvedMetric(
            name or "frozen_return",
            _not_yet_known,
            metric.better,
            "frozen_return",
            bounds=metric.bounds,
            arguments=(("episodes", metric.episodes), ("greedy", metric.greedy)),
        )
    if metric == "frozen_return":
        return _resolve(metrics.frozen_return(), name)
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
