"""Turns a caller's arguments into a job, refusing whatever makes no sense before any work."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gtd_jax.agents import Agent
from gtd_jax.checks import inputs
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.horde import Horde, gated, horde
from gtd_jax.learner.params import check_names, check_value
from gtd_jax.problems.acting import Interactive
from gtd_jax.problems.grid import Family
from gtd_jax.problems.problem import Problem
from gtd_jax.running import fingerprints, measures
from gtd_jax.running.loop import Job, Schedule
from gtd_jax.running.probing import Findings, probe
from gtd_jax.tracing import flags

_ERRORS_AT = {"auto": None, "updates": False, "curve_points": True}
_POINTS_WITHOUT_CURVE = 100


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments that `run`, `run_grid` and `sweep` share."""

    steps: Any
    episodes: Any
    metrics: Any
    curve_points: Any
    errors_at: str

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.episodes is None):
            raise ValueError(
                "pass either steps or episodes, "
                f"got steps={self.steps!r} and episodes={self.episodes!r}"
            )
        inputs.one_of("errors_at", self.errors_at, _ERRORS_AT)
        inputs.count(self.unit + "s", self.episodes if self.steps is None else self.steps)
        if self.curves and not self.every_point:
            inputs.count("curve_points", self.curve_points, least=2)

    @property
    def unit(self) -> str:
        return "episode" if self.steps is None else "step"

    @property
    def length(self) -> int:
        return int(self.episodes if self.steps is None else self.steps)

    @property
    def every_point(self) -> bool:
        return isinstance(self.curve_points, str) and self.curve_points == "all"

    @property
    def curves(self) -> bool:
        return self.every_point or inputs.count("curve_points", self.curve_points, least=0) > 0

    @property
    def points(self) -> int:
        """How many points a curve has, the start included."""
        return self.length + 1 if self.every_point else min(self.length + 1, int(self.curve_points))

    def check_fits(self, runs: int, weights: int = 0) -> None:
        """Refuse a result of so many runs, each with so many weights, that could not be held."""
        metrics = 1 if self.metrics is None else len(measures.resolve(self.metrics))
        inputs.fits_memory(
            runs * (8 if flags.x64() else 4) * (metrics * (self.points + 2) + weights),
            f"the result, of {runs:,} runs with curve_points={self.curve_points!r},",
            "Lower curve_points or seeds, or thin the grid",
        )

    def schedule(self, job: Job) -> Schedule:
        """The length, and the marks after 0, evenly spread up to the end."""
        points = self.points or (_POINTS_WITHOUT_CURVE if job.at_marks_only else 2)
        marks = np.linspace(0, self.length, min(points, self.length + 1))[1:]
        return Schedule(self.length, np.rint(marks).astype(np.int32))


def check_algorithm(algorithm: Any) -> Algorithm:
    if not isinstance(algorithm, Algorithm):
        raise ValueError(f"algorithm must be a gtd.Algorithm, got {algorithm!r}")
    return algorithm


def check_single(problem: Any) -> Problem:
    if isinstance(problem, Family):
        raise ValueError(f"{problem!r} needs a sweep's seeds; choose one, as in .member(0)")
    if not isinstance(problem, Problem):
        raise ValueError(f"problem must be one problem from gtd.problems, got {problem!r}")
    return problem


def split_params(algorithm: Algorithm, given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Check params, or a dict of them, and fill in defaults. Returns the numbers and the rest."""
    given = given._asdict() if hasattr(given, "_asdict") else given
    if not isinstance(given, Mapping):
        raise ValueError(f"expected the params of {algorithm.name} or a dict, got {given!r}")
    check_names(check_algorithm(algorithm).params, given, algorithm.name)
    defaults = algorithm.params._field_defaults
    numbers: dict[str, Any] = {}
    constants = {}
    for name, value in (defaults | dict(given)).items():
        check_value(name, value)
        if value is None and defaults.get(name, 0) is not None:
            raise ValueError(f"the hyper-parameter {name} needs a value, got None")
        if value is None or isinstance(value, str | bool) or callable(value):
            constants[name] = value
        elif isinstance(value, jax.core.Tracer):
            numbers[name] = value if value.dtype == bool else value.astype(float)
        else:
            numbers[name] = np.asarray(value, bool if np.asarray(value).dtype == bool else float)
    return numbers, constants


def fit(
    algorithm: Algorithm, problem: Problem, hyper: Any, constants: Mapping[str, Any]
) -> Findings:
    """Adapt an algorithm to a problem's structure, or say why it does not apply."""
    refusal = f"{algorithm.name} does not apply to {problem.name}"
    if algorithm.values not in ("both", problem.values):
        raise ValueError(
            f"{refusal}: it learns {algorithm.values} values, "
            f"and the problem's features are for {problem.values} values"
        )
    if isinstance(algorithm, Agent):
        if problem.predictions or not isinstance(problem, Interactive):
            raise ValueError(f"{refusal}: an agent needs an environment with one reward to act in")
    elif isinstance(algorithm, Horde):
        if not problem.predictions:
            raise ValueError(f"{refusal}: a horde needs a problem with many predictions")
    elif problem.predictions:
        algorithm = horde(algorithm)
    elif getattr(problem, "active", None) is not None:
        algorithm = gated(algorithm)
    return probe(Job(algorithm, tuple(sorted(constants.items()))), problem, hyper)


def check_meaning(findings: Findings, problem: Problem) -> None:
    """Refuse a pairing that would run, but silently learn something else."""
    algorithm = findings.job.algorithm
    refusal = f"{algorithm.name} does not apply to {problem.name}"
    if _holds(problem.off_policy) and not (findings.reads_policy or algorithm.ignores_policy):
        raise ValueError(
            f"{refusal}, which is off-policy: its update reads none of rho, target_prob and "
            "behaviour_prob, so it would learn the behaviour's values. If that is intended, "
            "build it with ignores_policy=True"
        )
    if _holds(problem.varied_interest) and not findings.reads_interest:
        raise ValueError(f"{refusal}: it would ignore the problem's interest, which gtd.etd uses")


def _holds(fact: Any) -> bool:
    return not isinstance(fact, jax.core.Tracer) and bool(fact)


def make_job(findings: Findings, problem: Problem, options: Options) -> Job:
    """Add to a fitted job what is measured, and when."""
    job = findings.job
    ends = problem.time_limit is not None if job.closed_loop else problem.episodic
    if options.episodes is not None and not ends:
        raise ValueError(
            f"episodes={options.episodes!r} could take forever, since an episode of "
            f"{problem.name} may never end. Pass steps, or give the problem a time_limit"
        )
    default = ("episode_return", "episode_length") if job.closed_loop else problem.default_metrics
    chosen = measures.resolve(default if options.metrics is None else options.metrics)
    for measure in chosen:
        if measure.of_episodes and not job.closed_loop:
            raise ValueError(
                f"the metric {measure.name!r} is for agents: the episodes that "
                f"{job.algorithm.name} learns from belong to the behaviour policy"
            )
    watched = tuple(measure for measure in chosen if measure.error_power)
    costly = [error for error in watched if measures.is_costly(error, problem)]
    if not watched and not job.closed_loop and "rmspbe" in problem.errors:
        error = measures.BUILT_IN["rmspbe"]
        watched = () if measures.is_costly(error, problem) else (error,)
    at_marks_only = _ERRORS_AT[options.errors_at]
    job = dataclasses.replace(
        job,
        measures=chosen,
        watched=watched,
        by_episode=options.episodes is not None,
        at_marks_only=bool(costly) if at_marks_only is None else at_marks_only,
        curves=options.curves,
    )
    own = fingerprints.of_own_metrics(job, findings.problem, findings.state.theta)
    return dataclasses.replace(job, fingerprints=(*job.fingerprints, *own.items()))
