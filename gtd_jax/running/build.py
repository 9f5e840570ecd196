"""A run as the engine's `Loop`. A step collects experience, updates, and measures."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gtd_jax.control.state import MOST_STEPS, undecided, with_stored_part
from gtd_jax.engine.loop import Loop
from gtd_jax.learner.state import select_state
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.sampling import as_key
from gtd_jax.running.adapters import TracedParams
from gtd_jax.running.divergence import DivergenceCheck, Faults
from gtd_jax.running.measuring import Measurements
from gtd_jax.running.resolved_metrics import Snapshot
from gtd_jax.running.spec import RunSpec, Schedule
from gtd_jax.running.start import StartState
from gtd_jax.tracing.closures import call_with_copies
from gtd_jax.tracing.dtypes import cast, dtypes_of, is_float, with_raw_keys, with_typed_keys
from gtd_jax.tracing.types import Array, Bits, Flag, Tree


class Inputs(NamedTuple):
    """All that differs between runs of one loop, but for their random bits."""

    problem: Problem
    traced_params: TracedParams
    schedule: Schedule
    start: StartState | None = None


class Carry(NamedTuple):
    """All that a run needs to go on, in plain arrays."""

    problem_state: Tree
    state: Tree  # the algorithm's
    measurements: Measurements
    divergence: DivergenceCheck
    elapsed: Array  # the steps or the episodes of this run, whichever its schedule counts
    steps_done: Array  # behind the algorithm, earlier runs' included


class Summary(NamedTuple):
    """A finished run. The dicts are by metric, and a curve begins with the initial value."""

    mean: dict[str, Array]
    final: dict[str, Array]
    curve: dict[str, Array]
    diverged: Array
    state: Tree
    faults: Faults


def build(spec: RunSpec) -> Loop:
    def init(inputs: Inputs, bits: Bits) -> Carry:
        return call_with_copies(_init, spec, inputs, bits)

    def step(inputs: Inputs, carry: Carry, bits: Bits, live: Flag) -> Carry:
        return call_with_copies(_step, spec, inputs, carry, bits, live)

    return Loop(init, step, lambda carry: carry.elapsed, functools.partial(_finish, spec))


def _init(spec: RunSpec, inputs: Inputs, bits: Bits) -> Carry:
    problem, traced_params, schedule, start = inputs
    adapter = spec.adapter
    problem_state, example = spec.collector.start(problem, bits)

    def first_state(earlier: Tree = None) -> Tree:
        state = adapter.start(adapter.params(traced_params), as_key(bits[:2]), example, earlier)
        return cast(state, spec.dtypes)

    fresh = state = first_state()
    steps_done = jnp.int32(0)
    if start:
        steps_done = jnp.asarray(start.steps_done, jnp.int32)
        given = cast(with_stored_part(fresh, with_typed_keys(start.state), steps_done), spec.dtypes)
        state = adapter.with_memory_of(first_state(given), given)
    divergence = DivergenceCheck.start(spec, problem, problem_state, example, fresh, state)
    if start:
        divergence = divergence._replace(excess=jnp.where(start.diverged, jnp.inf, 0.0))
        problem_state = problem.resumed(bits, problem_state, steps_done, start.position)

    snapshot = Snapshot(
        problem, adapter, state, problem_state, steps_done, traced_params=traced_params, bits=bits
    )
    measurements = Measurements.start(spec, schedule, snapshot)
    carry = Carry(problem_state, state, measurements, divergence, jnp.int32(0), steps_done)
    # A weakly typed leaf would make the same carry compile anew once it has been saved.
    return cast(with_raw_keys(carry), dtypes_of(with_raw_keys(carry)))


def _step(spec: RunSpec, inputs: Inputs, carry: Carry, bits: Bits, live: Flag) -> Carry:
    problem, traced_params, schedule, _ = inputs
    adapter = spec.adapter
    params = adapter.params(traced_params)
    carry = with_typed_keys(carry)
    problem = problem.as_of(carry.steps_done)

    (problem_state, t, ended), acted = spec.collector.collect(
        problem, carry.problem_state, bits, adapter, params, carry.state
    )
    state = cast(adapter.kept(carry.state, adapter.update(params, acted, t)), spec.dtypes)

    taken = spec.collector.transitions
    if spec.by_episode:
        state = select_state(live, state, carry.state)
        counts = live & (carry.steps_done <= MOST_STEPS - taken)
        steps_done = carry.steps_done + taken * counts.astype(jnp.int32)
    else:
        live = True  # the engine takes no step beyond the last
        steps_done = carry.steps_done + taken

    divergence = carry.divergence.after(spec, problem, carry.state, state, t, live)
    snapshot = Snapshot(
        problem,
        adapter,
        state,
        problem_state,
        steps_done,
        (params, acted, t),
        traced_params=traced_params,
        bits=bits,
    )
    measurements, elapsed = carry.measurements.after(
        spec, schedule, snapshot, carry.elapsed, ended, live, divergence.diverged
    )
    return with_raw_keys(Carry(problem_state, state, measurements, divergence, elapsed, steps_done))


def _finish(spec: RunSpec, inputs: Inputs, carry: Carry) -> Summary:
    """The run's results. Its scores hold no NaN."""
    diverged, faults = carry.divergence.verdict(spec, carry.state)
    if (unscored := carry.measurements.nothing_scored(spec)) is not None:
        over = carry.elapsed >= inputs.schedule.length
        faults = faults._replace(nothing_scored=over & unscored)
    state = jax.tree.map(  # in a healthy state, NaN may be meant
        lambda x: jnp.where(jnp.isnan(x) & diverged, jnp.inf, x) if is_float(x) else x, carry.state
    )
    scores = carry.measurements.scores(spec, inputs.schedule, diverged)
    return Summary(*scores, diverged, undecided(with_typed_keys(state)), faults)
