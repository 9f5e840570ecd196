"""One run, as a pure function."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.checks import inputs
from gtd_jax.checks.machine import fits_memory
from gtd_jax.engine.loop import whole_run
from gtd_jax.learner.algorithm import Algorithm, LearnerState
from gtd_jax.learner.transition import Transition
from gtd_jax.numerics.random_bits import random_bits
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.sampling import key_bits
from gtd_jax.running import fitting
from gtd_jax.running.build import Inputs, Summary, build
from gtd_jax.running.options import CurvePoints, ErrorsAt, GivenParams, Options, read_setting
from gtd_jax.running.resolved_metrics import Metrics
from gtd_jax.running.spec import RunSpec, Schedule, TracedParams
from gtd_jax.running.start import StartState, check_countable, read_steps_done, single_start
from gtd_jax.tracing import flags
from gtd_jax.tracing.differentiation import call_isolated
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.programs import jit_recent
from gtd_jax.tracing.types import Array, Bits, Key, Tree

if TYPE_CHECKING:
    import xarray as xr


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
    metrics: dict[str, Array]
    diverged: Array
    mean: dict[str, Array]
    final: dict[str, Array]


@flags.with_plain_arithmetic
def run(
    algorithm: Algorithm,
    params: GivenParams,
    problem: Problem,
    key: Key,
    *,
    steps: int | None = None,
    episodes: int | None = None,
    metrics: Metrics | None = None,
    curve_points: CurvePoints = "all",
    errors_at: ErrorsAt = "auto",
    state: "LearnerState | xr.Dataset | None" = None,
    steps_done: int = 0,
) -> Run:
    """Run an algorithm on a problem. Pure: it works under `jit`, `vmap` and `grad`.

    Seed s of a sweep is this function with `jax.random.key(s)`. The keywords are those of `sweep`,
    but curves leave out the value before the first step. To go on from an earlier run, on this
    problem or another, pass its `state` and a new key. One cell of a sweep with `keep_state`
    is such a state too.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> problem, params = gtd.problems.random_walk(), gtd.tdc.params(alpha=0.05)
        >>> gtd.run(gtd.tdc, params, problem, jax.random.key(0), steps=300).metrics["rmspbe"].shape
        (300,)
    """
    options = Options(steps, episodes, metrics, curve_points, errors_at)
    options.check_fits(runs=1)
    setting, problem = read_setting(algorithm, params), fitting.read_problem(problem)
    problem = fitting.encoded_for(algorithm, problem)
    compatibility = fitting.fit(algorithm, setting, problem)
    fitting.check_meaning(compatibility, problem)
    spec = fitting.make_spec(compatibility, problem, options)
    options.check_fits(runs=1, entries=spec.entries)
    start, steps_done = None, read_steps_done(state, steps_done)
    if state is not None:
        start = single_start(state, steps_done, compatibility)
        check_countable(int(start.steps_done), options.steps)
    summary = summarised_run(
        spec,
        options.length,
        options.schedule(spec),
        problem,
        setting.traced_params,
        key_bits(key),
        start,
    )
    summary.faults.refuse()
    curves = {name: curve[1:] for name, curve in summary.curve.items()}
    return Run(summary.state, curves, summary.diverged, summary.mean, summary.final)


@jit_recent(0, 1)
def summarised_run(
    spec: RunSpec,
    length: int,
    schedule: Schedule,
    problem: Problem,
    traced_params: TracedParams,
    key: Bits,
    start: StartState | None = None,
) -> Summary:
    """A checked job from start to finish."""

    def run_loop() -> Summary:
        inputs = Inputs(problem, traced_params, schedule._replace(length=length), start)
        steps = None if spec.by_episode else length
        return whole_run(build(spec), inputs, key, problem.bits_width, length, steps)

    if flags.eager():
        with flags.quiet_overflow():
            return run_loop()
    return call_isolated(run_loop, lambda summary: summary.diverged, by_columns=spec.by_episode)


@flags.with_plain_arithmetic
def experience(problem: Problem, key: Key, *, steps: int) -> tuple[Transition, Array]:
    """What `run` learns from with this key: stacked transitions, and [steps] episode-end flags."""
    problem, bits = fitting.read_problem(problem), key_bits(key)
    steps = inputs.count("steps", steps)
    size = (
        bytes_of(jax.eval_shape(lambda: _experience(problem, bits, steps)))
        + 4 * problem.bits_width * steps
    )
    fits_memory(size, f"{steps:,} transitions", "Lower steps")
    return _experience(problem, bits, steps)


@jit_recent(2)
def _experience(problem: Problem, key: Bits, steps: int) -> tuple[Transition, Array]:
    def step(problem_state: Tree, bits: Bits) -> tuple[Tree, tuple[Transition, Array]]:
        problem_state, transition, ended = problem.behaviour_step(bits, problem_state)
        return problem_state, (transition, jnp.asarray(ended))

    bits = random_bits(key, 0, steps + 1, problem.bits_width).T
    return lax.scan(step, problem.init_state(bits[0]), bits[1:])[1]
