"""Makes a run's spec, and refuses a length or a metric that the run cannot have."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp

from gtd_jax.checks import inputs
from gtd_jax.checks.inputs import noting
from gtd_jax.checks.machine import fits_memory
from gtd_jax.learner.encoder import RawEncoder
from gtd_jax.learner.recurrence import has_carries
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.acting import Interactive
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.streams.stream import Stream
from gtd_jax.running import resolved_metrics
from gtd_jax.running.adapters import TracedParams
from gtd_jax.running.frozen_return import with_frozen_agent
from gtd_jax.running.options import Options
from gtd_jax.running.probing import Probe
from gtd_jax.running.resolved_metrics import ResolvedMetric, Snapshot, theta_of, value_function
from gtd_jax.running.spec import RunSpec
from gtd_jax.tracing.dtypes import dtypes_of
from gtd_jax.tracing.fingerprints import fingerprint_of_jaxpr
from gtd_jax.tracing.types import Array, Tree

_OF_STATES = "rmspbe", "rmsve", "rmsbe", "neu", "objective"


def make_spec(probe: Probe, problem: Problem, options: Options) -> RunSpec:
    """Joins what was probed with what is to be measured, and when."""
    ends = problem.time_limit is not None if probe.collector.acts else problem.episodic
    if options.episodes is not None and not ends:
        raise ValueError(
            f"episodes={options.episodes!r} could take forever, since an episode of "
            f"{problem.name} may never end. Pass steps, or give the problem a time_limit"
        )
    if isinstance(problem, Stream) and (options.steps or 0) > problem.steps:
        raise ValueError(
            f"steps={options.steps:,} is more than the {problem.steps:,} of this stream. Pass "
            f"steps={problem.steps} for one pass, or episodes= for several"
        )
    if (envs := probe.collector.envs) and options.steps and (rest := options.length % envs):
        raise ValueError(
            f"steps={options.length:,} counts the transitions of all {envs} environments of "
            f"{probe.adapter.name}, so {envs} must divide it. Pass "
            f"steps={options.length - rest + envs}"
        )
    requested = _default_metrics(probe, problem) if options.metrics is None else options.metrics
    metrics = resolved_metrics.resolve(requested)
    return RunSpec(
        probe.adapter,
        probe.collector,
        dtypes_of(probe.state),
        tuple(_completed(metric, probe, problem, options) for metric in metrics),
        by_episode=options.episodes is not None,
        curves=options.points > 0,
    )


def _default_metrics(probe: Probe, problem: Problem) -> tuple[str, ...]:
    names: tuple[str, ...]
    if probe.collector.acts:
        names = "episode_return", "episode_length"
    elif probe.collector.follows_target:
        names = problem.default_metrics
    elif _has_objective(probe, problem):
        names = ("objective",)
    else:
        names = ("value",) if probe.adapter.values else ()
    if has_carries(probe.state):
        names = tuple(dict.fromkeys("value" if name in _OF_STATES else name for name in names))
    if not probe.adapter.algorithm.differential:
        return names
    names = tuple(name for name in names if name not in dict(problem.missing_errors))
    return (*names, "average_reward") if hasattr(probe.state, "average_reward") else names


def _completed(
    metric: ResolvedMetric, probe: Probe, problem: Problem, options: Options
) -> ResolvedMetric:
    """Checks a metric, and adds its shape and when it is taken."""
    if metric.of_episodes and not probe.collector.acts:
        raise ValueError(
            f"the metric {metric.name!r} is for agents that act: the episodes that "
            f"{probe.adapter.name} learns from belong to the behaviour policy"
        )
    if metric.built_in in _OF_STATES and has_carries(probe.state):
        raise ValueError(
            f"the metric {metric.built_in!r} needs a value or policy for each state, but those of "
            f"{probe.adapter.name} depend on what its recurrent network has seen. Measure 'value', "
            "an agent's returns, or 'return_error' on a stream"
        )
    if metric.built_in == "frozen_return":
        return with_frozen_agent(metric, probe, problem)
    if metric.built_in == "average_reward" and not hasattr(probe.state, "average_reward"):
        raise ValueError(f"{probe.adapter.name} has no state.average_reward to measure")
    if metric.of_transition and metric.built_in:
        if not isinstance(problem, Stream):
            raise ValueError(f"the metric {metric.built_in!r} needs a problem from from_stream")
        problem.require(metric.built_in)
        for_each = metric.built_in in ("predictions", "return_errors")
        shape = problem.returns.shape[1:] if for_each else ()
        return dataclasses.replace(metric, shape=shape)
    costly = metric.of_values and _is_costly(metric.built_in, probe, problem)
    if metric.built_in == "objective":
        _check_objective(probe, problem)
        costly = True
    periodic = costly if options.errors_at == "auto" else options.errors_at == "curve_points"
    if metric.built_in in ("", "weights"):
        metric = _traced(metric, probe)
    return dataclasses.replace(metric, periodic=periodic and not metric.of_transition)


def _traced(metric: ResolvedMetric, probe: Probe) -> ResolvedMetric:
    """Adds the metric's shape, and the fingerprint of the caller's function."""
    adapter = probe.adapter

    def take(
        problem: Problem, state: Tree, step: Array, update: tuple[TracedParams, Transition] | None
    ) -> Array:
        arguments = None
        if update:
            arguments = adapter.params(update[0]), state, probe.collector.of_first_copy(update[1])
        return metric.take(Snapshot(problem, adapter, state, None, step, arguments))

    state = probe.state
    if not (metric.of_state or metric.of_transition):  # it has one fingerprint for every learner
        state = State(theta_of(adapter, state, f"the metric {metric.name!r}"))
    step = jax.ShapeDtypeStruct((), jnp.int32)
    update = (probe.traced_params, probe.transition) if metric.of_transition else None
    with noting(f"This happened in the metric {metric.name!r}, on {adapter.name}."):
        traced, value = jax.make_jaxpr(take, return_shape=True)(probe.problem, state, step, update)
    if value.ndim > 1:
        raise ValueError(
            f"the metric {metric.name!r} must return a scalar or a vector, got shape {value.shape}"
        )
    code = "" if metric.built_in else fingerprint_of_jaxpr(traced)
    return dataclasses.replace(metric, shape=value.shape, code=code)


def _is_costly(name: str, probe: Probe, problem: Problem) -> bool:
    """Whether an error or the start value is costly. Refuses one that the run cannot give."""
    adapter = probe.adapter
    if name != "value":
        problem.require(name)
        if probe.collector.acts and _has_no_policy(problem):
            raise ValueError(
                f"{name} compares an agent's values with those of the problem's target policy, "
                f"but {problem.name} was given none. Pass it target=, such as an optimal policy"
            )
    if isinstance(problem, FiniteProblem) and problem.predictions and not adapter.linear:
        raise ValueError(
            f"the {name} of many predictions is for values that are θ·φ, but {adapter.name} has a "
            "predict of its own. Sweep each prediction as a problem of its own"
        )
    raw = isinstance(problem.encoder, RawEncoder) and not probe.collector.follows_target
    if raw and isinstance(problem, Interactive) and (values := adapter.values):
        inputs.shaped(
            f"the result of the predict of {adapter.name}",
            jax.eval_shape(
                lambda state, x: values(state)(x), probe.state, probe.example.observation
            ),
            (cast(int, problem.actions) if problem.values == "action" else 1,),
            advice=". An agent that predicts the values of states needs values='state'",
        )
    return problem.evaluator().is_costly(name, value_function(adapter, probe.state).weights)


def _has_no_policy(problem: Problem) -> bool:
    """Whether its factory took both policies to be uniformly random, for lack of any."""
    given = problem.recipe.arguments if problem.recipe else {}
    return all(given.get(name, "") is None for name in ("behaviour", "target"))


def _has_objective(probe: Probe, problem: Problem) -> bool:
    finite = isinstance(problem, FiniteProblem) and not problem.differential
    return finite and probe.adapter.policy is not None


def _check_objective(probe: Probe, problem: Problem) -> None:
    """Refuses the metric "objective" where it has no meaning, or would not fit in memory."""
    if not (isinstance(problem, FiniteProblem) and _has_objective(probe, problem)):
        raise ValueError(
            "the metric 'objective' needs an actor-critic, on a finite problem that is discounted "
            "or ends"
        )
    states = len(problem.start)
    fits_memory(32 * states**2, f"the objective over {states:,} states", "Choose another metric")
