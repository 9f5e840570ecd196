"""A run as the engine's `Loop`. A step interacts, checks for divergence, and then measures."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.engine.loop import Loop
from gtd_jax.learner.algorithm import LearnerState, linear_values
from gtd_jax.learner.replay import tree_select
from gtd_jax.learner.trainable import flattened, trainable
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.sampling import tree_index
from gtd_jax.running.divergence import DivergenceCheck
from gtd_jax.running.episodes import Episodes
from gtd_jax.running.metric_state import MetricState, scored
from gtd_jax.running.resolved_metrics import ResolvedMetric, Snapshot
from gtd_jax.running.spec import RunSpec, Schedule, TracedParams
from gtd_jax.running.start import MOST_STEPS, StartState
from gtd_jax.tracing.dtypes import cast, dtypes_of, is_float, with_raw_keys, with_typed_keys
from gtd_jax.tracing.types import Array, Bits, Flag, Tree


class Inputs(NamedTuple):
    """All that differs between runs of one loop, but for their random bits."""

    problem: Problem
    hyper: TracedParams
    schedule: Schedule
    start: StartState | None = None


class Carry(NamedTuple):
    """All that a run needs to go on, in plain arrays."""

    problem_state: Tree
    episodes: Episodes | None  # tracked for agents only
    learner: LearnerState
    metric_state: MetricState
    divergence: DivergenceCheck
    elapsed: Array  # the steps or the episodes of this run, whichever its schedule counts
    next_eval: Array
    steps_done: Array  # behind the learner, earlier runs' included


class Summary(NamedTuple):
    """A finished run. The dicts are by metric, and a curve begins with the initial value."""

    mean: dict[str, Array]
    final: dict[str, Array]
    curve: dict[str, Array]
    diverged: Array
    state: Any
    bad_experience: Array | None = None


def build(spec: RunSpec) -> Loop:
    init, step, finish = (functools.partial(part, spec) for part in (_init, _step, _finish))
    return Loop(init, step, _elapsed, finish)


def _elapsed(carry: Carry) -> Array:
    return carry.elapsed


def _init(spec: RunSpec, inputs: Inputs, bits: Bits) -> Carry:
    problem, hyper, schedule, start = inputs
    example = spec.example(problem, bits)
    learner = cast(spec.init(hyper, problem.initial_weights, bits, example), spec.dtypes)
    problem_state, steps_done = spec.first_problem_state(problem, bits), jnp.int32(0)

    def start_values(learner: LearnerState) -> Array:
        if example is not None and problem.for_networks:  # they start at about 1 in any units
            return jnp.abs(_unmasked_values(spec, learner, example)).max(initial=1)
        return jnp.einsum("...i,...i->...", problem.start_features(problem_state), learner.theta)

    divergence = DivergenceCheck.start(problem, first := start_values(learner))
    if start:
        theta = cast(with_typed_keys(start.learner), spec.dtypes).theta
        fresh = spec.init(hyper, problem.initial_weights, bits, example, theta)
        learner = start.learner_in_place_of(fresh, spec.algorithm.memory)
        learner = cast(with_typed_keys(learner), spec.dtypes)
        steps_done, divergence = (
            jnp.asarray(start.steps_done, jnp.int32),
            DivergenceCheck.start(problem, first, start_values(learner)),
        )
        divergence = divergence._replace(
            excess=jnp.where(start.diverged, jnp.inf, divergence.excess)
        )
        if problem.resampled:
            problem_state = _next_unread_episode(problem, bits, problem_state, steps_done)
    episodes = Episodes.none() if spec.closed_loop else None
    now = Snapshot(problem, spec.algorithm, learner, problem_state, episodes, steps_done)
    metric_state = MetricState.start(
        spec.metrics, now, len(schedule.eval_times) if spec.curves else None
    )
    zero = jnp.int32(0)
    carry = with_raw_keys(
        Carry(problem_state, episodes, learner, metric_state, divergence, zero, zero, steps_done)
    )
    # A weakly typed leaf would make the same carry compile anew once it has been saved.
    return cast(carry, dtypes_of(carry))


def _next_unread_episode(problem: Problem, bits: Bits, problem_state: Tree, steps: Array) -> Tree:
    """Where a log goes on after so many steps, so that short stages still get through it."""

    def skip(state: tuple[Array, Tree, Array]) -> tuple[Array, Tree, Array]:
        problem_state, _, ended = problem.behaviour_step(bits, state[1])
        return state[0] - 1, problem_state, jnp.asarray(ended)

    return lax.while_loop(
        lambda s: (s[0] > 0) | ~s[2], skip, (steps, problem_state, jnp.bool_(True))
    )[1]


def _step(spec: RunSpec, inputs: Inputs, carry: Carry, bits: Bits, live: Flag) -> Carry:
    problem, hyper, schedule, _ = inputs
    problem_state, episodes, old, metric_state, divergence, elapsed, slot, steps_done = (
        with_typed_keys(carry)
    )
    present = spec.scheduled(hyper, steps_done)
    problem_state, t, ended = spec.experience(problem, present, old, bits, problem_state)
    learner, due = cast(spec.update(present, old, t), spec.dtypes), None
    if spec.by_episode:
        learner, due = tree_select(live, learner, old), ended & live
        elapsed += jnp.asarray(due, jnp.int32)
        steps_done += (live & (steps_done < MOST_STEPS)).astype(jnp.int32)
    else:  # the engine takes no step beyond the last
        live, elapsed, steps_done = True, elapsed + 1, steps_done + 1
    if episodes is not None:
        if not spec.by_episode:  # `_finish` scores the steps so far by this episode's whole
            metric_state = metric_state.without_episodes(
                spec.metrics, ended & (episodes.longest == 0)
            )
        episodes = episodes.after(t.reward, ended)

    # Otherwise the problem's scale already allows for every reward that can be learned.
    if spec.closed_loop or spec.algorithm.ignores_policy or not problem.known_finite:
        divergence = divergence.raised_by(t, weighted=not spec.algorithm.ignores_policy)
    divergence = divergence.after(t, _checked_values(spec, old, learner, t), live)

    now = Snapshot(problem, spec.algorithm, learner, problem_state, episodes, steps_done)
    at_eval_time = (elapsed == tree_index(schedule.eval_times, slot)) & (
        slot < len(schedule.eval_times)
    )
    periodic = [i for i, metric in enumerate(spec.metrics) if metric.periodic]
    steady = [i for i, metric in enumerate(spec.metrics) if not metric.periodic]
    metric_state = metric_state.add(spec.metrics, steady, now, due)
    if schedule.counted is not None:
        metric_state = metric_state.add(
            spec.metrics, periodic, now, at_eval_time, tree_index(schedule.counted, slot)
        )
    metric_state = metric_state.write_curves(spec.metrics, slot, divergence.diverged)
    slot += at_eval_time.astype(jnp.int32)
    return with_raw_keys(
        Carry(problem_state, episodes, learner, metric_state, divergence, elapsed, slot, steps_done)
    )


def _checked_values(spec: RunSpec, old: LearnerState, new: LearnerState, t: Transition) -> Array:
    """The values at a step's state. A network's are those from before it, which cost nothing."""
    if spec.algorithm.network:
        return _unmasked_values(spec, old, t)
    return linear_values(lax.stop_gradient(new.theta), t.phi)


def _unmasked_values(spec: RunSpec, learner: LearnerState, t: Transition) -> Array:
    values = spec.predict(learner, t.phi)
    return jnp.where(values == -jnp.inf, 0, values) if len(values) > 1 else values


def _finish(spec: RunSpec, inputs: Inputs, carry: Carry) -> Summary:
    """The run's results, without NaN."""
    schedule = inputs.schedule
    diverged = (
        carry.divergence.diverged | ~jnp.isfinite(flattened(trainable(carry.learner.theta))).all()
    )
    state = jax.tree.map(
        lambda x: jnp.where(jnp.isnan(x), jnp.inf, x) if is_float(x) else x, carry.learner
    )
    summary = Summary({}, {}, {}, diverged, with_typed_keys(state), carry.divergence.bad_experience)
    for number, metric in enumerate(spec.metrics):
        name, (latest, (total, _)) = metric.name, carry.metric_state.readings[number]
        counted = schedule.counted if metric.periodic else None
        taken = schedule.length if counted is None else counted.sum()
        curve = carry.metric_state.curves[number][:-2] if spec.curves else None
        if metric.of_episodes and not spec.by_episode:
            total, curve = _with_first_episode(
                metric, carry, schedule.eval_times, counted, total, curve
            )
        summary.mean[name] = scored(metric, total / taken, diverged)
        summary.final[name] = scored(metric, latest, diverged)
        if curve is not None:
            curve = jnp.concatenate([curve, summary.final[name][None]])
            curve = curve if schedule.shown is None else curve[schedule.shown]
            summary.curve[name] = scored(metric, curve, False)
    return summary


def _with_first_episode(
    metric: ResolvedMetric,
    carry: Carry,
    eval_times: Array,
    counted: Array | None,
    total: Array,
    curve: Array | None,
) -> tuple[Array, Array | None]:
    """The total and the curve, with the first episode's score for the steps before it ended."""
    episodes = carry.episodes
    assert episodes is not None  # only agents get such measures
    value, length = episodes.first[int(metric.built_in == "episode_length")], episodes.first[1]
    total += value * (
        jnp.maximum(length - 1, 0) if counted is None else jnp.sum(counted & (eval_times < length))
    )
    if curve is not None:
        early = jnp.append(0, eval_times[:-1]) < length
        curve = jnp.where(early & jnp.isfinite(curve), value, curve)
    return total, curve
