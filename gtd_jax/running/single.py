"""One run, as a pure function."""

import functools
from typing import Any, NamedTuple

import jax
from jax import lax

from gtd_jax.checks import inputs
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.sampling import noise
from gtd_jax.running import loop, preparing
from gtd_jax.running.tallies import Summary
from gtd_jax.tracing.differentiation import call_with_forward_jacobian


class Run(NamedTuple):
    """What `run` returns, and with leading axes `run_grid`.

    Attributes:
        state: The learner's last state.
        metrics: By name, [steps] or [episodes]: the value after each update or episode.
        diverged: Whether the run did. From then on its metrics have their worst value.
        mean: By name, the mean over the run.
        final: By name, the last value.
    """

    state: Any
    metrics: dict[str, Any]
    diverged: Any
    mean: dict[str, Any]
    final: dict[str, Any]


def run(
    algorithm: Algorithm,
    params: Any,
    problem: Problem,
    key: jax.Array,
    *,
    steps: int | None = None,
    episodes: int | None = None,
    metrics: Any = None,
    curve_points: int | str = "all",
    errors_at: str = "auto",
) -> Run:
    """Run an algorithm on a problem. Pure: it works under `jit`, `vmap` and `grad`.

    Seed s of a sweep is this function with `jax.random.key(s)`. The keywords are those of `sweep`,
    but curves leave out the value before the first step.

    Example:
        >>> import gtd_jax as gtd, jax
        >>> problem, params = gtd.problems.random_walk(), gtd.tdc.params(alpha=0.05)
        >>> gtd.run(gtd.tdc, params, problem, jax.random.key(0), steps=300).metrics["rmspbe"].shape
        (300,)
    """
    options = preparing.Options(steps, episodes, metrics, curve_points, errors_at)
    options.check_fits(runs=1)
    hyper, constants = preparing.split_params(preparing.check_algorithm(algorithm), params)
    findings = preparing.fit(algorithm, preparing.check_single(problem), hyper, constants)
    preparing.check_meaning(findings, problem)
    job = preparing.make_job(findings, problem, options)
    length, marks = options.schedule(job)
    summary = summarised_run(job, length, marks, problem, hyper, _key_data(key))
    curves = {name: curve[1:] for name, curve in summary.curve.items()}
    return Run(summary.state, curves, summary.diverged, summary.mean, summary.final)


@functools.partial(jax.jit, static_argnums=(0, 1))
def summarised_run(
    job: loop.Job, length: int, marks: Any, problem: Any, hyper: Any, key: Any
) -> Summary:
    """A checked job from start to finish."""

    def whole(marks: Any, problem: Any, hyper: Any, key: Any) -> Summary:
        schedule = loop.Schedule(length, marks)
        return loop.finish(job, schedule, loop.whole_run(job, problem, hyper, schedule, key))

    if job.by_episode:
        return call_with_forward_jacobian(whole, marks, problem, hyper, key)
    return whole(marks, problem, hyper, key)


def experience(problem: Problem, key: jax.Array, *, steps: int) -> tuple[Transition, jax.Array]:
    """What `run` learns from with this key: stacked transitions, and [steps] episode-end flags."""
    return _experience(
        preparing.check_single(problem), _key_data(key), inputs.count("steps", steps)
    )


@functools.partial(jax.jit, static_argnums=2)
def _experience(problem: Problem, key: Any, steps: int) -> Any:
    def step(position: Any, words: Any) -> Any:
        position, transition, ended = problem.advance(words, position)
        return position, (transition, ended)

    words = noise(key, 0, steps + 1, problem.noise_width).T
    return lax.scan(step, problem.begin(words[0]), words[1:])[1]


def _key_data(key: Any) -> jax.Array:
    try:
        data = jax.random.key_data(key)
    except TypeError:
        raise ValueError(f"key must come from jax.random.key(seed), got {key!r}") from None
    if data.ndim != 1:
        raise ValueError(f"key must be a single key, got {len(data)}; map over them with jax.vmap")
    return data
