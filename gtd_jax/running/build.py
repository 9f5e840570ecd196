"""A run as the engine's `Loop`. A step interacts, checks for divergence, and then measures."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.engine.loop import Loop
from gtd_jax.learner.algorithm import LearnerState, linear_values
from gtd_jax.learner.replay import either
from gtd_jax.learner.trainable import flattened, trainable
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.sampling import pick
from gtd_jax.running.divergence import Watch
from gtd_jax.running.episodes import Episodes
from gtd_jax.running.job import Job, Numeric, Schedule
from gtd_jax.running.measures import Measure, Moment
from gtd_jax.running.origin import MOST_STEPS, Origin
from gtd_jax.running.tallies import Tally, scored
from gtd_jax.tracing.dtypes import cast, dtypes_of, is_float, with_raw_keys, with_typed_keys
from gtd_jax.tracing.types import Array, Flag, Tree, Words


class Inputs(NamedTuple):
    """All that differs between runs of one loop, but for their random bits."""

    problem: Problem
    hyper: Numeric
    schedule: Schedule
    origin: Origin | None = None


class Carry(NamedTuple):
    """All that a run needs to go on, in plain arrays."""

    position: Tree
    episodes: Episodes | None  # tracked for agents only
    learner: LearnerState
    tally: Tally
    watch: Watch
    elapsed: Array  # the steps or the episodes of this run, whichever its schedule counts
    next_mark: Array
    steps_done: Array  # behind the learner, earlier runs' included


class Summary(NamedTuple):
    """A finished run. The dicts are by metric, and a curve begins with the initial value."""

    mean: dict[str, Array]
    final: dict[str, Array]
    curve: dict[str, Array]
    diverged: Array
    state: Any
    unsound: Array | None = None


def build(job: Job) -> Loop:
    init, step, finish = (functools.partial(part, job) for part in (_init, _step, _finish))
    return Loop(init, step, _elapsed, finish)


def _elapsed(carry: Carry) -> Array:
    return carry.elapsed


def _init(job: Job, inputs: Inputs, words: Words) -> Carry:
    problem, hyper, schedule, origin = inputs
    example = job.example(problem, words)
    learner = cast(job.init(hyper, problem.initial_weights, words, example), job.dtypes)
    position, age = job.first_position(problem, words), jnp.int32(0)

    def start_values(learner: LearnerState) -> Array:
        if example is not None and problem.for_networks:  # they start at about 1 in any units
            return jnp.abs(_unmasked_values(job, learner, example)).max(initial=1)
        return jnp.einsum("...i,...i->...", problem.start_features(position), learner.theta)

    watch = Watch.start(problem, first := start_values(learner))
    if origin:
        theta = cast(with_typed_keys(origin.learner), job.dtypes).theta
        fresh = job.init(hyper, problem.initial_weights, words, example, theta)
        learner = origin.learner_in_place_of(fresh, job.algorithm.memory)
        learner = cast(with_typed_keys(learner), job.dtypes)
        age, watch = (
            jnp.asarray(origin.age, jnp.int32),
            Watch.start(problem, first, start_values(learner)),
        )
        watch = watch._replace(excess=jnp.where(origin.diverged, jnp.inf, watch.excess))
        if problem.resampled:
            position = _next_unread_episode(problem, words, position, age)
    episodes = Episodes.none() if job.closed_loop else None
    now = Moment(problem, job.algorithm, learner, position, episodes, age)
    tally = Tally.start(job.measures, now, len(schedule.marks) if job.curves else None)
    zero = jnp.int32(0)
    carry = with_raw_keys(Carry(position, episodes, learner, tally, watch, zero, zero, age))
    # A weakly typed leaf would make the same carry compile anew once it has been saved.
    return cast(carry, dtypes_of(carry))


def _next_unread_episode(problem: Problem, words: Words, position: Tree, steps: Array) -> Tree:
    """Where a log goes on after so many steps, so that short stages still get through it."""

    def skip(state: tuple[Array, Tree, Array]) -> tuple[Array, Tree, Array]:
        position, _, ended = problem.advance(words, state[1])
        return state[0] - 1, position, jnp.asarray(ended)

    return lax.while_loop(lambda s: (s[0] > 0) | ~s[2], skip, (steps, position, jnp.bool_(True)))[1]


def _step(job: Job, inputs: Inputs, carry: Carry, words: Words, live: Flag) -> Carry:
    problem, hyper, schedule, _ = inputs
    position, episodes, old, tally, watch, elapsed, slot, steps_done = with_typed_keys(carry)
    present = job.scheduled(hyper, steps_done)
    position, t, ended = job.experience(problem, present, old, words, position)
    learner, due = cast(job.update(present, old, t), job.dtypes), None
    if job.by_episode:
        learner, due = either(live, learner, old), ended & live
        elapsed += jnp.asarray(due, jnp.int32)
        steps_done += (live & (steps_done < MOST_STEPS)).astype(jnp.int32)
    else:  # the engine takes no step beyond the last
        live, elapsed, steps_done = True, elapsed + 1, steps_done + 1
    if episodes is not None:
        if not job.by_episode:  # `_finish` scores the steps so far by this episode's whole
            tally = tally.without_episodes(job.measures, ended & (episodes.longest == 0))
        episodes = episodes.after(t.reward, ended)

    # Otherwise the problem's scale already allows for every reward that can be learned.
    if job.closed_loop or job.algorithm.ignores_policy or not problem.vetted:
        watch = watch.raised_by(t, weighted=not job.algorithm.ignores_policy)
    watch = watch.after(t, _watched(job, old, learner, t), live)

    now = Moment(problem, job.algorithm, learner, position, episodes, steps_done)
    at_mark = (elapsed == pick(schedule.marks, slot)) & (slot < len(schedule.marks))
    sparing = [i for i, measure in enumerate(job.measures) if measure.sparing]
    steady = [i for i, measure in enumerate(job.measures) if not measure.sparing]
    tally = tally.add(job.measures, steady, now, due)
    if schedule.counted is not None:
        tally = tally.add(job.measures, sparing, now, at_mark, pick(schedule.counted, slot))
    tally = tally.write_curves(job.measures, slot, watch.diverged)
    slot += at_mark.astype(jnp.int32)
    return with_raw_keys(
        Carry(position, episodes, learner, tally, watch, elapsed, slot, steps_done)
    )


def _watched(job: Job, old: LearnerState, new: LearnerState, t: Transition) -> Array:
    """The values at a step's state. A network's are those from before it, which cost nothing."""
    if job.algorithm.network:
        return _unmasked_values(job, old, t)
    return linear_values(lax.stop_gradient(new.theta), t.phi)


def _unmasked_values(job: Job, learner: LearnerState, t: Transition) -> Array:
    values = job.predict(learner, t.phi)
    return jnp.where(values == -jnp.inf, 0, values) if len(values) > 1 else values


def _finish(job: Job, inputs: Inputs, carry: Carry) -> Summary:
    """The run's results, without NaN."""
    schedule = inputs.schedule
    diverged = carry.watch.diverged | ~jnp.isfinite(flattened(trainable(carry.learner.theta))).all()
    state = jax.tree.map(
        lambda x: jnp.where(jnp.isnan(x), jnp.inf, x) if is_float(x) else x, carry.learner
    )
    summary = Summary({}, {}, {}, diverged, with_typed_keys(state), carry.watch.unsound)
    for number, measure in enumerate(job.measures):
        name, (latest, (total, _)) = measure.name, carry.tally.readings[number]
        counted = schedule.counted if measure.sparing else None
        taken = schedule.length if counted is None else counted.sum()
        curve = carry.tally.curves[number][:-2] if job.curves else None
        if measure.of_episodes and not job.by_episode:
            total, curve = _with_first_episode(
                measure, carry, schedule.marks, counted, total, curve
            )
        summary.mean[name] = scored(measure, total / taken, diverged)
        summary.final[name] = scored(measure, latest, diverged)
        if curve is not None:
            curve = jnp.concatenate([curve, summary.final[name][None]])
            curve = curve if schedule.shown is None else curve[schedule.shown]
            summary.curve[name] = scored(measure, curve, False)
    return summary


def _with_first_episode(
    measure: Measure,
    carry: Carry,
    marks: Array,
    counted: Array | None,
    total: Array,
    curve: Array | None,
) -> tuple[Array, Array | None]:
    """The total and the curve, with the first episode's score for the steps before it ended."""
    episodes = carry.episodes
    assert episodes is not None  # only agents get such measures
    value, length = episodes.first[int(measure.built_in == "episode_length")], episodes.first[1]
    total += value * (
        jnp.maximum(length - 1, 0) if counted is None else jnp.sum(counted & (marks < length))
    )
    if curve is not None:
        early = jnp.append(0, marks[:-1]) < length
        curve = jnp.where(early & jnp.isfinite(curve), value, curve)
    return total, curve
