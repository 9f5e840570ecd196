"""A run as the engine's `Loop`. A step interacts, checks for divergence, and then measures."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.control.state import MOST_STEPS, in_new_episode, undecided, with_stored_part
from gtd_jax.engine.loop import Loop
from gtd_jax.learner.algorithm import linear_values
from gtd_jax.learner.sparse import as_array, as_features
from gtd_jax.learner.state import select_state
from gtd_jax.learner.trainable import flattened, trainable
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.problem import Problem
from gtd_jax.running import interaction
from gtd_jax.running.divergence import DivergenceCheck, Faults, finite_leaves
from gtd_jax.running.episodes import Episodes
from gtd_jax.running.metric_state import MetricState, scored
from gtd_jax.running.resolved_metrics import ResolvedMetric, Snapshot
from gtd_jax.running.spec import RunSpec, Schedule, TracedParams
from gtd_jax.running.start import StartState
from gtd_jax.tracing.closures import call_with_copies
from gtd_jax.tracing.differentiation import root
from gtd_jax.tracing.dtypes import cast, dtypes_of, is_float, with_raw_keys, with_typed_keys
from gtd_jax.tracing.trees import tree_index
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
    episodes: Episodes | None  # tracked for agents only
    state: Any  # the algorithm's
    metric_state: MetricState
    divergence: DivergenceCheck
    elapsed: Array  # the steps or the episodes of this run, whichever its schedule counts
    next_eval: Array
    steps_done: Array  # behind the algorithm, earlier runs' included
    began_finite: list[Array] | None  # by array, for a state whose weights are not known


class Summary(NamedTuple):
    """A finished run. The dicts are by metric, and a curve begins with the initial value."""

    mean: dict[str, Array]
    final: dict[str, Array]
    curve: dict[str, Array]
    diverged: Array
    state: Any
    faults: Faults = Faults()


def build(spec: RunSpec) -> Loop:
    init, step, finish = (functools.partial(part, spec) for part in (_init, _step, _finish))
    return Loop(init, step, _elapsed, finish)


def _elapsed(carry: Carry) -> Array:
    return carry.elapsed


def _init(spec: RunSpec, inputs: Inputs, bits: Bits) -> Carry:
    problem, traced_params, schedule, start = inputs
    problem_state, example = interaction.start_problem(spec, problem, bits)

    def fresh_state(theta: Tree = None) -> Any:
        arguments = example, problem.initial_weights, interaction.actions_of(problem), theta
        return cast(interaction.start_algorithm(spec, traced_params, bits, *arguments), spec.dtypes)

    def start_values(state: Any) -> Array:
        if spec.algorithm.network or spec.custom_agent:  # they start at about 1 in any units
            observation = example if spec.is_agent else example and example.phi
            return jnp.abs(_values_in_use(spec, problem, state, observation)).max(initial=1)
        phi = as_array(problem.start_features(problem_state))
        return jnp.einsum("...i,...i->...", phi, state.theta)

    state, steps_done = fresh_state(), jnp.int32(0)
    began_finite = finite_leaves(state) if spec.custom_agent else None
    divergence = DivergenceCheck.start(problem, spec.acts, first_values := start_values(state))
    if start:
        steps_done = jnp.asarray(start.steps_done, jnp.int32)
        given = cast(with_stored_part(state, with_typed_keys(start.state), steps_done), spec.dtypes)
        fresh = state if spec.custom_agent else fresh_state(given.theta)
        state = in_new_episode(given, fresh, spec.algorithm.memory)
        divergence = DivergenceCheck.start(problem, spec.acts, first_values, start_values(state))
        excess = jnp.where(start.diverged, jnp.inf, divergence.excess)
        divergence = divergence._replace(excess=excess)
        problem_state = problem.resumed(bits, problem_state, steps_done, start.position)
    episodes = Episodes.none() if spec.acts else None
    snapshot = Snapshot(problem, spec.algorithm, state, problem_state, episodes, steps_done)
    points = len(schedule.eval_times) if spec.curves else None
    carry = Carry(
        problem_state=problem_state,
        episodes=episodes,
        state=state,
        metric_state=MetricState.start(spec.metrics, snapshot, points),
        divergence=divergence,
        elapsed=jnp.int32(0),
        next_eval=jnp.int32(0),
        steps_done=steps_done,
        began_finite=began_finite,
    )
    # A weakly typed leaf would make the same carry compile anew once it has been saved.
    return cast(with_raw_keys(carry), dtypes_of(with_raw_keys(carry)))


def _step(spec: RunSpec, inputs: Inputs, carry: Carry, bits: Bits, live: Flag) -> Carry:
    problem, traced_params, schedule, _ = inputs
    carry = with_typed_keys(carry)
    (problem_state, t, ended), state = interaction.sample(
        spec, problem, traced_params, carry.state, bits, carry.problem_state
    )
    update = spec.params(traced_params), state, t
    state = cast(spec.update(traced_params, state, t), spec.dtypes)
    if spec.by_episode:
        state, due = select_state(live, state, carry.state), ended & live
        elapsed = carry.elapsed + jnp.asarray(due, jnp.int32)
        steps_done = carry.steps_done + (live & (carry.steps_done < MOST_STEPS)).astype(jnp.int32)
    else:  # the engine takes no step beyond the last
        live, due, elapsed, steps_done = True, None, carry.elapsed + 1, carry.steps_done + 1

    episodes, metric_state, divergence = carry.episodes, carry.metric_state, carry.divergence
    if episodes is not None:
        if not spec.by_episode:  # `_finish` scores the steps so far by this episode's whole
            first_ended = ended & (episodes.longest == 0)
            metric_state = metric_state.without_episodes(spec.metrics, first_ended)
        episodes = episodes.after(t.reward, ended)

    # Otherwise the problem's scale already allows for every reward that can be learned.
    if spec.is_agent or spec.algorithm.ignores_policy or not problem.known_finite:
        divergence = divergence.raised_by(t, weighted=not spec.algorithm.ignores_policy)
    values = _checked_values(spec, problem, carry.state, state, t)
    divergence = divergence.after(t, values, interaction.actions_of(problem), live)

    snapshot = Snapshot(problem, spec.algorithm, state, problem_state, episodes, steps_done, update)
    next_eval, times = carry.next_eval, schedule.eval_times
    at_eval_time = (elapsed == tree_index(times, next_eval)) & (next_eval < len(times))
    periodic = [i for i, metric in enumerate(spec.metrics) if metric.periodic]
    steady = [i for i, m in enumerate(spec.metrics) if not (m.periodic or m.of_transition)]
    metric_state = metric_state.add_transition(spec.metrics, snapshot, live)
    metric_state = metric_state.add(spec.metrics, steady, snapshot, due)
    at_point = at_eval_time
    if schedule.counted is not None:
        counts = tree_index(schedule.counted, next_eval)
        metric_state = metric_state.add(spec.metrics, periodic, snapshot, at_eval_time, counts)
        at_point &= tree_index(schedule.on_curve, next_eval)
    metric_state = metric_state.write_curves(
        spec.metrics, snapshot, ended, next_eval, at_point, divergence.diverged
    )
    carry = carry._replace(
        problem_state=problem_state,
        episodes=episodes,
        state=state,
        metric_state=metric_state,
        divergence=divergence,
        elapsed=elapsed,
        next_eval=next_eval + at_eval_time.astype(jnp.int32),
        steps_done=steps_done,
    )
    return with_raw_keys(carry)


def _checked_values(spec: RunSpec, problem: Problem, old: Any, new: Any, t: Transition) -> Array:
    """The values at a step's state. A network's are those from before it, which cost nothing."""
    if spec.algorithm.network or spec.custom_agent:
        return _values_in_use(spec, problem, old, t.phi, t.action)
    phi = as_features(tree_index(t.phi, t.need("action"))) if spec.acts else t.phi
    return linear_values(lax.stop_gradient(new.theta), phi)


def _values_in_use(
    spec: RunSpec, problem: Problem, state: Any, observation: Tree, action: Array | None = None
) -> Array:
    """Of action values, the highest and that of the action taken. Any other may be a mask."""
    if spec.algorithm.predict is None or observation is None:
        return jnp.zeros(1)
    values = jnp.ravel(call_with_copies(spec.algorithm.predict, state, observation))
    if len(values) == 1:
        return values
    if len(values) == interaction.actions_of(problem):
        taken = [] if action is None else [tree_index(values, action)]
        values = jnp.stack([values.max(), *taken])
    return jnp.where(values == -jnp.inf, 0, values)


def _weights_diverged(carry: Carry) -> Array:
    """Whether the weights are no longer finite. Where they are not known, any array may be one."""
    if carry.began_finite is None:
        return ~jnp.isfinite(flattened(trainable(carry.state.theta))).all()
    pairs = zip(carry.began_finite, finite_leaves(carry.state), strict=True)
    return jnp.array([began & ~still for began, still in pairs], bool).any()


def _finish(spec: RunSpec, inputs: Inputs, carry: Carry) -> Summary:
    """The run's results. Its scores hold no NaN."""
    schedule, faults = inputs.schedule, carry.divergence.faults
    diverged = carry.divergence.diverged | _weights_diverged(carry)
    if faults.bad_action is not None:  # under `jit` nothing can raise, so it counts as divergence
        faults, diverged = (
            faults._replace(bad_action=faults.bad_action & ~diverged),
            diverged | faults.bad_action,
        )
    state = jax.tree.map(  # in a healthy state, NaN may be meant
        lambda x: jnp.where(jnp.isnan(x) & diverged, jnp.inf, x) if is_float(x) else x, carry.state
    )
    # Only a built-in metric says which of its values count.
    pairs = zip(spec.metrics, carry.metric_state.counted, strict=True)
    if totals := [count.total for metric, count in pairs if count and metric.counts]:
        over = carry.elapsed >= schedule.length
        faults = faults._replace(nothing_scored=over & (jnp.stack(totals) == 0).any())
    summary = Summary({}, {}, {}, diverged, undecided(with_typed_keys(state)), faults)
    for number, metric in enumerate(spec.metrics):
        name, (latest, (total, _)) = metric.name, carry.metric_state.readings[number]
        counted = schedule.counted if metric.periodic else None
        taken = schedule.length if counted is None else counted.sum()
        if count := carry.metric_state.counted[number]:
            taken = jnp.maximum(count.total, 1)
        curve = carry.metric_state.curves[number][:-1] if spec.curves else None
        if metric.of_episodes and not spec.by_episode:
            total, curve = _with_first_episode(
                metric, carry, schedule.eval_times, counted, total, curve
            )
        mean = total / taken
        if count and metric.counts:
            mean = jnp.where(count.total > 0, mean, metric.worst)
        if metric.squared:
            mean, latest, curve = jax.tree.map(root, (mean, latest, curve))
        summary.mean[name] = scored(metric, mean, diverged)
        summary.final[name] = scored(metric, latest, diverged)
        if curve is not None:
            curve = jnp.concatenate([curve[:-1], scored(metric, curve[-1:], diverged)])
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
    assert episodes is not None  # only agents get such metrics
    value, length = episodes.first[int(metric.built_in == "episode_length")], episodes.first[1]
    total += value * (
        jnp.maximum(length - 1, 0) if counted is None else jnp.sum(counted & (eval_times < length))
    )
    if curve is not None:
        early = jnp.append(0, eval_times) < length
        curve = jnp.where(early & jnp.isfinite(curve), value, curve)
    return total, curve
