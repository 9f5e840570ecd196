"""The loop over time for one run: `begin`, `advance` through blocks of steps, then `finish`.

Everything here is pure and unbatched. `gtd.run` calls it as it is, and a sweep maps it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.learner.algorithm import LearnerState, linear_values
from gtd_jax.learner.replay import either
from gtd_jax.learner.trainable import flattened, trainable
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.sampling import Index, noise, pick
from gtd_jax.running.divergence import Watch
from gtd_jax.running.episodes import Episodes
from gtd_jax.running.job import Job, Numeric, Schedule
from gtd_jax.running.measures import Measure, Moment
from gtd_jax.running.origin import MOST_STEPS, Origin
from gtd_jax.running.tallies import Tally, scored
from gtd_jax.tracing.dtypes import cast, dtypes_of, is_float, with_raw_keys, with_typed_keys
from gtd_jax.tracing.types import Array, Flag, Tree, Words

_BLOCK_STEPS = 4096
_EPISODE_BLOCK_STEPS = 256  # shorter, since the last block overshoots


class Stream(NamedTuple):
    """The environment's side of a run. Under a fixed behaviour all settings can share it."""

    position: Tree
    episodes: Episodes | None  # tracked for agents only
    episodes_done: Array


class Carry(NamedTuple):
    """All that a run needs to go on, in plain arrays."""

    stream: Stream
    learner: LearnerState
    tally: Tally
    watch: Watch
    age: Array | None  # the steps behind the learner, if the job counts them


class Summary(NamedTuple):
    """A finished run. The dicts are by metric, and a curve begins with the initial value."""

    mean: dict[str, Array]
    final: dict[str, Array]
    curve: dict[str, Array]
    diverged: Array
    state: Any
    unsound: Array | None = None


def begin(
    job: Job,
    problem: Problem,
    hyper: Numeric,
    schedule: Schedule,
    words: Words,
    origin: Origin | None = None,
) -> Carry:
    """The carry before the first step. `words` are the random words of step 0."""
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
    stream = Stream(position, episodes, jnp.int32(0))
    carry = with_raw_keys(Carry(stream, learner, tally, watch, age if job.ages else None))
    # A weakly typed leaf would make the same carry compile anew once it has been saved.
    return cast(carry, dtypes_of(carry))


def _next_unread_episode(problem: Problem, words: Words, position: Tree, steps: Array) -> Tree:
    """Where a log goes on after so many steps, so that short stages still get through it."""

    def skip(state: tuple[Array, Tree, Array]) -> tuple[Array, Tree, Array]:
        position, _, ended = problem.advance(words, state[1])
        return state[0] - 1, position, jnp.asarray(ended)

    return lax.while_loop(lambda s: (s[0] > 0) | ~s[2], skip, (steps, position, jnp.bool_(True)))[1]


def advance(
    job: Job,
    problem: Problem,
    hyper: Numeric,
    schedule: Schedule,
    carry: Carry,
    block: Words,
    steps_done: Index,
    count: Index,
    *,
    lockstep: bool = True,
) -> Carry:
    """Take `count` steps, one per column of the random words in `block`.

    Without `lockstep`, a run by episodes stops after its last one. With it, the run idles to the
    end of the block, which suits a batch of runs that finish at different times.
    """
    sparing = [i for i, measure in enumerate(job.measures) if measure.sparing]
    steady = [i for i, measure in enumerate(job.measures) if not measure.sparing]

    def step(index: Index, carry: Carry, slot: Array) -> tuple[Carry, Array]:
        (position, episodes, episodes_done), old, tally, watch, age = with_typed_keys(carry)
        words = lax.dynamic_index_in_dim(block, index, 1, False, allow_negative_indices=False)
        behind = steps_done + index if age is None else age
        present = job.scheduled(hyper, behind)
        position, t, ended = job.experience(problem, present, old, words, position)
        learner = cast(job.update(present, old, t), job.dtypes)

        elapsed, due = steps_done + index + 1, None
        live: Flag = True
        if job.by_episode:
            live = episodes_done < schedule.length
            if lockstep:
                learner = either(live, learner, old)
            due = ended & live
            elapsed = episodes_done = episodes_done + due.astype(jnp.int32)
        if episodes is not None:
            if not job.by_episode:  # `finish` scores the steps so far by this episode's whole
                tally = tally.without_episodes(job.measures, ended & (episodes.longest == 0))
            episodes = episodes.after(t.reward, ended)
        at_mark = (elapsed == pick(schedule.marks, slot)) & (slot < len(schedule.marks))

        # Otherwise the problem's scale already allows for every reward that can be learned.
        if job.closed_loop or job.algorithm.ignores_policy or not problem.vetted:
            watch = watch.raised_by(t, weighted=not job.algorithm.ignores_policy)
        watch = watch.after(t, _watched(job, old, learner, t), live)
        now = Moment(
            problem,
            job.algorithm,
            learner,
            position,
            episodes,
            jnp.minimum(behind, MOST_STEPS - 1) + 1,
        )
        tally = tally.add(job.measures, steady, now, due)
        if schedule.counted is not None:
            tally = tally.add(job.measures, sparing, now, at_mark, pick(schedule.counted, slot))
        tally = tally.write_curves(job.measures, slot, watch.diverged)
        age = None if age is None else age + jnp.asarray(live & (age < MOST_STEPS), jnp.int32)
        carry = Carry(Stream(position, episodes, episodes_done), learner, tally, watch, age)
        return with_raw_keys(carry), slot + at_mark.astype(jnp.int32)

    elapsed = carry.stream.episodes_done if job.by_episode else steps_done
    start = carry, _marks_up_to(schedule.marks, elapsed)
    if lockstep or not job.by_episode:
        return lax.fori_loop(0, count, lambda index, state: step(index, *state), start)[0]
    return lax.while_loop(
        lambda state: (state[0] < count) & (state[1].stream.episodes_done < schedule.length),
        lambda state: (state[0] + 1, *step(*state)),
        (0, *start),
    )[1]


def _marks_up_to(marks: Array, elapsed: Index) -> Array:
    """By bisection. From jax 0.12, `searchsorted` would keep the loop from being one kernel."""

    def narrow(_: Index, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        (low, high), middle = ends, ends[0] + lax.div(ends[1] - ends[0], jnp.int32(2))
        passed = (low < high) & (pick(marks, middle) <= elapsed)
        return jnp.where(passed, middle + 1, low), jnp.where(passed, high, middle)

    ends = jnp.int32(0), jnp.int32(len(marks))
    return lax.fori_loop(0, len(marks).bit_length(), narrow, ends)[0]


def _watched(job: Job, old: LearnerState, new: LearnerState, t: Transition) -> Array:
    """The values at a step's state. A network's are those from before it, which cost nothing."""
    if job.algorithm.network:
        return _unmasked_values(job, old, t)
    return linear_values(lax.stop_gradient(new.theta), t.phi)


def _unmasked_values(job: Job, learner: LearnerState, t: Transition) -> Array:
    values = job.predict(learner, t.phi)
    return jnp.where(values == -jnp.inf, 0, values) if len(values) > 1 else values


def finish(job: Job, schedule: Schedule, carry: Carry) -> Summary:
    """The run's results, without NaN."""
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
    episodes = carry.stream.episodes
    assert episodes is not None  # only agents get such measures
    value, length = episodes.first[int(measure.built_in == "episode_length")], episodes.first[1]
    total += value * (
        jnp.maximum(length - 1, 0) if counted is None else jnp.sum(counted & (marks < length))
    )
    if curve is not None:
        early = jnp.append(0, marks[:-1]) < length
        curve = jnp.where(early & jnp.isfinite(curve), value, curve)
    return total, curve


def whole_run(
    job: Job,
    problem: Problem,
    hyper: Numeric,
    schedule: Schedule,
    key: Words,
    origin: Origin | None,
) -> Summary:
    """From the start to the end of a schedule whose length is a Python int."""
    width = problem.noise_width

    def take(count: int, steps_done: Index, carry: Carry) -> Carry:
        block = noise(key, steps_done + 1, count, width)
        return advance(job, problem, hyper, schedule, carry, block, steps_done, count)

    carry = begin(job, problem, hyper, schedule, noise(key, 0, 1, width)[:, 0], origin)
    if job.by_episode:
        carry = lax.while_loop(
            lambda state: state[1].stream.episodes_done < schedule.length,
            lambda state: (state[0] + _EPISODE_BLOCK_STEPS, take(_EPISODE_BLOCK_STEPS, *state)),
            (0, carry),
        )[1]
        return finish(job, schedule, carry)
    blocks, rest = divmod(int(schedule.length), _BLOCK_STEPS)
    if blocks:
        carry = lax.fori_loop(
            0, blocks, lambda i, c: take(_BLOCK_STEPS, i * _BLOCK_STEPS, c), carry
        )
    return finish(job, schedule, take(rest, blocks * _BLOCK_STEPS, carry) if rest else carry)
