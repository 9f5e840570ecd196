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
from gtd_jax.running import compatibility
from gtd_jax.running.adapters import TracedParams
from gtd_jax.running.build import Inputs, Summary, build
from gtd_jax.running.kept import check_columns, is_result
from gtd_jax.running.options import CurvePoints, ErrorsAt, GivenParams, Options, read_setting
from gtd_jax.running.resolved_metrics import Metrics
from gtd_jax.running.spec import RunSpec, Schedule
from gtd_jax.running.specifying import make_spec
from gtd_jax.running.start import StartState, check_countable, read_steps_done, single_start
from gtd_jax.tracing import flags
from gtd_jax.tracing.differentiation import call_isolated
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.programs import jit_recent
from gtd_jax.tracing.types import Array, Bits, Key, Tree

if TYPE_CHECKING:
    import xarray as xr


class Run(NamedTuple):
    """Holds what `gtd.run` returns. From `gtd.run_grid`, each array has further leading axes.

    Attributes:
        state: The last state of the learner or the agent.
        metrics: The curves by name. By default, `run` gives the value after each update or episode,
            of shape [steps] or [episodes].
        diverged: Whether the run diverged. From then on its metrics have their worst value.
        mean: Each metric's mean over the run, by name.
        final: Each metric's last value, by name.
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
    steps_done: int | None = None,
) -> Run:
    """Runs an algorithm or an agent once on a problem.

    It is pure, so it works under `jit`, `vmap` and `grad`. Seed s of a sweep is this function with
    `jax.random.key(s)`.

    Args:
        algorithm: A learner or an agent: built in, composed or your own.
        params: One setting, from `algorithm.params(...)` or as a dict.
        problem: One problem from `gtd.problems`.
        key: A JAX random key. Use a new one to go on from an earlier run.
        steps: The length of the run. Pass this or `episodes`.
        episodes: The length of the run, with metrics taken at each episode's end.
        metrics: Names, `(problem, theta) -> numbers` functions or `Metric`s, or a dict of them. The
            defaults are those of `gtd.sweep`.
        curve_points: At how many evenly spread times, from the start to the end, a curve is taken;
            "all", or 0 for no curves. The value before the first step is then left out.
        errors_at: Take a metric's mean over all "updates", or over the "curve_points" of a default
            curve. "auto" picks the latter for an error that costs far more than an update.
        state: What to go on from, in a new episode: the `state` of an earlier run, on this problem
            or another, or one cell of a sweep that had `keep_state=True`.
        steps_done: The steps behind a learner's `state`, for an agent's schedule and for metrics.
            Default: the count in an agent's state, and otherwise 0.

    Returns:
        A named tuple of `state`, `metrics`, `diverged`, `mean` and `final`. `metrics` has the
        curves by name, which by default have shape [steps] or [episodes]. `mean` and `final` have
        each metric's mean and last value. A run that diverged has the worst scores, never NaN.

    Raises:
        ValueError: If an argument is invalid, the algorithm does not apply to the problem, a metric
            cannot be taken there, `state` does not fit, or the curves would not fit in memory. Also
            if the problem gives NaN or infinity, or the agent takes an action that it may not.
            Those two go unreported where the run is traced, as under `jit`.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> problem, params = gtd.problems.random_walk(), gtd.tdc.params(alpha=0.05)
        >>> gtd.run(gtd.tdc, params, problem, jax.random.key(0), steps=300).metrics["rmspbe"].shape
        (300,)
    """
    options = Options(steps, episodes, metrics, curve_points, errors_at)
    options.check_fits(runs=1)
    setting = read_setting(algorithm, params)
    problem = compatibility.encoded_for(algorithm, compatibility.read_problem(problem))
    probe = compatibility.pair(algorithm, setting, problem)
    compatibility.check_meaning(probe, problem)
    spec = make_spec(probe, problem, options)
    options.check_fits(runs=1, entries=spec.entries)
    earlier_steps = read_steps_done(state, steps_done)
    start = None
    if state is not None:
        if is_result(state):
            check_columns(state, problem)
        start = single_start(state, earlier_steps, probe.state)
        check_countable(start.steps_done, options.steps)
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
    """Runs a checked spec from start to finish."""

    def run_loop() -> Summary:
        inputs = Inputs(problem, traced_params, schedule._replace(length=length), start)
        steps = spec.loop_steps(length)
        return whole_run(build(spec), inputs, key, problem.bits_width, length, steps)

    if flags.eager():
        with flags.quiet_overflow():
            return run_loop()
    return call_isolated(run_loop, lambda summary: summary.diverged, by_columns=spec.by_episode)


@flags.with_plain_arithmetic
def experience(problem: Problem, key: Key, *, steps: int) -> tuple[Transition, Array]:
    """Samples the transitions that `gtd.run` would learn from with the same key.

    Args:
        problem: One problem from `gtd.problems`. Its behaviour policy chooses the actions.
        key: A JAX random key. Seed s of a sweep is `jax.random.key(s)`.
        steps: How many transitions to sample. A new episode starts whenever one ends.

    Returns:
        A pair `(transitions, ended)`. `transitions` is a `Transition` whose arrays have a leading
        axis of length `steps`, ready for `jax.lax.scan`. `ended` is a boolean array of shape
        [steps], true on the last step of each episode.

    Raises:
        ValueError: If `problem` is not one problem, `key` is not one key, `steps` is not a positive
            integer, or the transitions would not fit in memory.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> problem = gtd.problems.random_walk()
        >>> transitions, ended = gtd.experience(problem, jax.random.key(0), steps=100)
        >>> transitions.phi.shape, ended.shape
        ((100, 5), (100,))
    """
    problem = compatibility.read_problem(problem)
    bits = key_bits(key)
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
