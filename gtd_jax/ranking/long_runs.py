"""Runs in which each problem has a setting of its own, where a sweep would try them all."""

import contextlib
import functools
from concurrent.futures import CancelledError
from threading import Event

import jax
import numpy as np

from gtd_jax.problems.problem import Problem
from gtd_jax.problems.sampling import Index, noise
from gtd_jax.running import fitting, loop
from gtd_jax.running.divergence import refuse_unsound
from gtd_jax.running.job import Job, Numeric, Schedule
from gtd_jax.running.options import Options
from gtd_jax.sweeping.legs import ALONE
from gtd_jax.sweeping.planning import plan
from gtd_jax.sweeping.study import Group, stack
from gtd_jax.tracing.flags import BRIEF
from gtd_jax.tracing.types import Words

_BLOCK_STEPS = 512  # few, since a compiled call cannot be interrupted


def paired_curves(
    group: Group,
    members: np.ndarray,
    settings: np.ndarray,
    keys: Words,
    options: Options,
    stop: Event,
) -> np.ndarray:
    """[pairs, seeds, points] of the one metric, which is infinite once a run has diverged.

    Pair i is the group's problem `members[i]` at its setting `settings[i]`.
    """
    job = fitting.make_job(group.findings, group.problems[0], options)
    problems = stack([group.problems[member] for member in members])
    hyper = {name: values[settings] for name, values in group.settings.numeric.items()}
    arguments = jax.device_put((options.schedule(job), problems, hyper, keys))
    turn = ALONE if plan(group, 1, "cpu").alone else contextlib.nullcontext()
    with turn:
        carry = jax.block_until_ready(_begin(job, *arguments))
    for done in range(0, options.length, _BLOCK_STEPS):
        if stop.is_set():
            raise CancelledError
        count = min(_BLOCK_STEPS, options.length - done)
        with turn:
            carry, summary = jax.block_until_ready(_advance(job, *arguments, carry, done, count))
    refuse_unsound(summary.unsound)
    (curves,) = summary.curve.values()
    return np.asarray(curves, float)


@functools.partial(jax.jit, static_argnums=0, compiler_options=BRIEF)
def _begin(
    job: Job, schedule: Schedule, problems: Problem, hyper: Numeric, keys: Words
) -> loop.Carry:
    def one(problem: Problem, setting: Numeric, key: Words) -> loop.Carry:
        words = noise(key, 0, 1, problem.noise_width)[:, 0]
        return loop.begin(job, problem, setting, schedule, words)

    return jax.vmap(jax.vmap(one, (None, None, 0)), (0, 0, None))(problems, hyper, keys)


@functools.partial(jax.jit, static_argnums=0)
def _advance(
    job: Job,
    schedule: Schedule,
    problems: Problem,
    hyper: Numeric,
    keys: Words,
    carries: loop.Carry,
    done: Index,
    count: Index,
) -> tuple[loop.Carry, loop.Summary]:
    """Also the results so far, which spares a third program."""

    def one(
        problem: Problem, setting: Numeric, key: Words, carry: loop.Carry
    ) -> tuple[loop.Carry, loop.Summary]:
        block = noise(key, done + 1, _BLOCK_STEPS, problem.noise_width)
        carry = loop.advance(job, problem, setting, schedule, carry, block, done, count)
        return carry, loop.finish(job, schedule, carry)._replace(state=None)

    over_seeds = jax.vmap(one, (None, None, 0, 0))
    return jax.vmap(over_seeds, (0, 0, None, 0))(problems, hyper, keys, carries)
