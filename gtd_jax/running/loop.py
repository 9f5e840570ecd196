"""The loop over time for one run: `begin`, `advance` through blocks of steps, then `finish`.

Everything here is pure and unbatched. `gtd.run` calls it as it is, and the engine maps it.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.agents import Agent
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.parts import with_dtypes_of
from gtd_jax.learner.sparse import densify
from gtd_jax.problems.problem import Step
from gtd_jax.problems.sampling import noise, pick
from gtd_jax.running import tallies
from gtd_jax.running.measures import Episode, Measure, Moment

_BLOCK_STEPS = 4096
_EPISODE_BLOCK_STEPS = 256  # shorter, since the last block overshoots


class Schedule(NamedTuple):
    """How long to run and where curves have their points, counted in steps or in episodes."""

    length: Any
    marks: Any


class Stream(NamedTuple):
    """The environment's side of a run. Under a fixed behaviour all settings can share it."""

    position: Any
    episode: Episode | None  # tracked for agents only
    episodes_done: Any


class Carry(NamedTuple):
    """All that a run needs to go on."""

    stream: Stream
    learner: Any
    tally: tallies.Tally


@dataclasses.dataclass(frozen=True)
class Job:
    """The static description of a run: equal jobs compile to the same program.

    Attributes:
        algorithm: What learns.
        constants: The hyper-parameters that are no numbers, as (name, value) pairs.
        measures: What is reported.
        watched: The errors that decide on divergence. If there are none, φ·θ does.
        by_episode: The schedule counts episodes.
        at_marks_only: Measure at the curve's points, and not after every step or episode.
        curves: Keep the curves.
        dense: The update cannot take sparse features.
        commit: An agent's update reads the next action, which must then be the one taken.
        dtypes: Of the learner's state, as its update returns it.
        fingerprints: Of the caller's functions. A notebook may change what one computes, through a
            global or a helper, and a program that was compiled before must not answer for it.
    """

    algorithm: Algorithm
    constants: tuple[tuple[str, Any], ...]
    measures: tuple[Measure, ...] = ()
    watched: tuple[Measure, ...] = ()
    by_episode: bool = False
    at_marks_only: bool = False
    curves: bool = False
    dense: bool = False
    commit: bool = False
    dtypes: tuple[Any, ...] = ()
    fingerprints: tuple[tuple[str, str], ...] = ()

    @property
    def closed_loop(self) -> bool:
        return isinstance(self.algorithm, Agent)

    @property
    def first_point(self) -> int:
        """Where curves begin: at the start, unless a measure has no value there."""
        return int(any(measure.of_episodes for measure in self.measures))

    def params(self, hyper: dict[str, Any]) -> Any:
        """The algorithm's params, from the numeric ones and the constants."""
        values = hyper | dict(self.constants)
        return self.algorithm.params._make(values[name] for name in self.algorithm.params._fields)

    def first_position(self, problem: Any, words: Any) -> Any:
        return problem.enter(words) if self.closed_loop else problem.begin(words)

    def experience(self, problem: Any, params: Any, theta: Any, words: Any, position: Any) -> Step:
        """One step of the environment, under its own behaviour or the agent's."""
        if isinstance(agent := self.algorithm, Agent):

            def policies(place: Any, features: Any) -> tuple[Any, Any]:
                values = features @ theta
                behaviour = agent.behaviour.probabilities(params, values)
                return behaviour, agent.target.probabilities(params, values)

            step = problem.follow(policies, words, position, commit=self.commit)
        else:
            step = problem.advance(words, position)
        return densify(step) if self.dense else step


def _full_precision(function: Any) -> Any:
    """On a GPU, a vmapped `@` would otherwise become a TF32 matrix product."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


@_full_precision
def begin(job: Job, problem: Any, hyper: Any, schedule: Schedule, words: Any) -> Carry:
    """The carry before the first step. `words` are the random words of step 0."""
    learner = job.algorithm.init(job.params(hyper), jnp.asarray(problem.initial_weights))
    leaves, structure = jax.tree.flatten(learner)
    learner = jax.tree.unflatten(structure, map(jnp.asarray, leaves, job.dtypes))
    episode = Episode(jnp.zeros(2), jnp.zeros(2), jnp.bool_(False)) if job.closed_loop else None
    position = job.first_position(problem, words)
    now = Moment(problem, learner.theta, position, episode)
    points = len(schedule.marks) if job.curves else None
    tally = tallies.start(job.measures, job.watched, now, points)
    carry = Carry(Stream(position, episode, jnp.int32(0)), learner, tally)
    # A weakly typed leaf would make the same carry compile anew once it has been saved.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), carry)


@_full_precision
def advance(
    job: Job,
    problem: Any,
    hyper: Any,
    schedule: Schedule,
    carry: Carry,
    block: Any,
    steps_done: Any,
    count: Any,
    *,
    lockstep: bool = True,
) -> Carry:
    """Take `count` steps, one per column of the random words in `block`.

    Without `lockstep`, a run by episodes stops after its last one. With it, the run idles to the
    end of the block, which suits a batch of runs that finish at different times.
    """
    params = job.params(hyper)

    def step(index: Any, carry: Carry, slot: Any) -> tuple[Carry, Any]:
        (position, episode, episodes_done), old, tally = carry
        words = lax.dynamic_index_in_dim(block, index, 1, False, allow_negative_indices=False)
        position, t, ended = job.experience(problem, params, old.theta, words, position)
        learner = with_dtypes_of(old, job.algorithm.update(params, old, t))

        elapsed, due = steps_done + index + 1, None
        if job.by_episode:
            live = episodes_done < schedule.length
            if lockstep:
                learner = jax.tree.map(functools.partial(jnp.where, live), learner, old)
            due = ended & live
            elapsed = episodes_done = episodes_done + due.astype(jnp.int32)
        if episode is not None:
            episode = _track(episode, t.reward, ended)
        at_mark = (elapsed == pick(schedule.marks, slot)) & (slot < len(schedule.marks))

        if not job.watched:
            tally = tallies.watch_prediction(
                tally, t, learner.theta, live if job.by_episode else True
            )
        now = Moment(problem, learner.theta, position, episode)
        due = at_mark if job.at_marks_only else due
        tally = tallies.add(job.measures, job.watched, tally, now, due)
        tally = tallies.write_curves(job.measures, tally, slot)
        stream = Stream(position, episode, episodes_done)
        return Carry(stream, learner, tally), slot + at_mark.astype(jnp.int32)

    elapsed = carry.stream.episodes_done if job.by_episode else steps_done
    start = carry, jnp.searchsorted(schedule.marks, elapsed, side="right").astype(jnp.int32)
    if lockstep or not job.by_episode:
        return lax.fori_loop(0, count, lambda index, state: step(index, *state), start)[0]
    return lax.while_loop(
        lambda state: (state[0] < count) & (state[1].stream.episodes_done < schedule.length),
        lambda state: (state[0] + 1, *step(*state)),
        (0, *start),
    )[1]


def _track(episode: Episode, reward: Any, ended: Any) -> Episode:
    so_far = episode.so_far + jnp.array([reward, 1], episode.so_far.dtype)
    latest = jnp.where(ended | ~episode.any_finished, so_far, episode.latest)
    return Episode(jnp.where(ended, 0, so_far), latest, episode.any_finished | ended)


def finish(job: Job, schedule: Schedule, carry: Carry) -> tallies.Summary:
    """The run's results."""
    taken = len(schedule.marks) if job.at_marks_only else schedule.length
    return tallies.summarise(job.measures, carry.tally, carry.learner, taken)


def whole_run(job: Job, problem: Any, hyper: Any, schedule: Schedule, key: Any) -> Carry:
    """From the start to the end of a schedule whose length is a Python int."""
    width = problem.noise_width

    def take(count: int, steps_done: Any, carry: Carry) -> Carry:
        block = noise(key, steps_done + 1, count, width)
        return advance(job, problem, hyper, schedule, carry, block, steps_done, count)

    carry = begin(job, problem, hyper, schedule, noise(key, 0, 1, width)[:, 0])
    if job.by_episode:
        return lax.while_loop(
            lambda state: state[1].stream.episodes_done < schedule.length,
            lambda state: (state[0] + _EPISODE_BLOCK_STEPS, take(_EPISODE_BLOCK_STEPS, *state)),
            (0, carry),
        )[1]
    blocks, rest = divmod(schedule.length, _BLOCK_STEPS)
    if blocks:
        carry = lax.fori_loop(
            0, blocks, lambda i, c: take(_BLOCK_STEPS, i * _BLOCK_STEPS, c), carry
        )
    return take(rest, blocks * _BLOCK_STEPS, carry) if rest else carry
