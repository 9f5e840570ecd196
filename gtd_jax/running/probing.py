"""Finds out what an algorithm needs and reads, by tracing it on a problem's shapes."""

import dataclasses
import functools
import threading
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from gtd_jax.checks.machine import fits_memory
from gtd_jax.learner.algorithm import Algorithm, DoesNotApply
from gtd_jax.learner.reads import asks_if_ended, fields_read, trace_update
from gtd_jax.learner.sparse import sparse_if_possible
from gtd_jax.learner.transition import FEATURE_FIELDS, Transition
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.sampling import as_key
from gtd_jax.running import collectors
from gtd_jax.running.adapters import Adapter, Example, TracedParams, adapt
from gtd_jax.running.collectors import Collector
from gtd_jax.running.freezing import frozen
from gtd_jax.running.options import Mode, Setting
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import abstract, bytes_of, settled, signature
from gtd_jax.tracing.fingerprints import fingerprint_of_jaxpr
from gtd_jax.tracing.jaxprs import working_bytes
from gtd_jax.tracing.types import Bits, Tree

POLICY_FIELDS = ("rho", "target_prob", "behaviour_prob")
_BITS = jax.ShapeDtypeStruct((4,), jnp.uint32)


class _Trace(NamedTuple):
    """A jaxpr, and the shapes of its result."""

    jaxpr: ClosedJaxpr
    result: Tree


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """An algorithm that was adapted to a problem, and the shapes that a run of it sees.

    Attributes:
        adapter: The algorithm.
        collector: Makes its experience.
        problem: Its shapes.
        traced_params: Their shapes.
        example: The shapes that the first state is made from.
        state: The shapes of the algorithm's state, with the dtypes that they settle at.
        transition: The shapes of what `update` gets.
        fields_read: The fields of the transition that the new state is computed from.
        code: Fingerprints of the algorithm's functions, by their names in messages.
    """

    adapter: Adapter
    collector: Collector
    problem: Problem
    traced_params: TracedParams
    example: Example
    state: Tree
    transition: Transition
    fields_read: frozenset[str]
    code: dict[str, str]

    def reads(self, *fields: str) -> bool:
        """Whether the update uses any of these fields of the transition."""
        return not self.fields_read.isdisjoint(fields)

    def was_edited(self) -> bool:
        """Whether a function computes something else by now, as it may through a global."""
        if self.adapter.algorithm.built_in and not any(
            map(callable, self.adapter.static_params.values())
        ):
            return False
        try:
            start = _trace_start(self.adapter, self.traced_params, self.example)
            step = _trace_step(self, self.state, self.transition)
        except Exception:  # it no longer takes what it took, so a new probe must find out why
            return True
        return _code(start, step) != self.code


def probe(
    algorithm: Algorithm, setting: Setting, collector: Collector, problem: Problem, mode: Mode
) -> Probe:
    """Traces an algorithm, or raises an error if it cannot run on the problem.

    Until the algorithm is edited, the same shapes give the same probe, and so the same program.
    """
    shapes = abstract((problem, setting.traced_params))
    static_params = tuple(sorted(setting.static_params.items()))
    latest = _latest(
        (algorithm, static_params, collector, mode, signature(shapes), flags.current())
    )

    def attempt(dense_because: str) -> Probe:
        chosen = dataclasses.replace(collector, dense=bool(dense_because))
        return _attempt(algorithm, setting, chosen, *shapes, mode, dense_because)

    with latest.lock:
        if latest.probe is None or latest.probe.was_edited():
            _, example = jax.eval_shape(collector.start, shapes[0], _bits(problem))
            try:
                latest.probe = sparse_if_possible(attempt, example)
            except Exception as error:
                _explain(error, algorithm, example)
                raise
        return latest.probe


@dataclasses.dataclass
class _Latest:
    """A place for a probe. Threads take turns, since two probes would mean two programs."""

    probe: Probe | None = None
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)


@functools.lru_cache(maxsize=128)
def _latest(key: Hashable) -> _Latest:
    return _Latest()


def _explain(error: Exception, algorithm: Algorithm, example: Example) -> None:
    if example.actions is not None and not algorithm.built_in:
        shape = jnp.shape(example.observation if example.stacked is None else example.stacked)
        error.add_note(f"The observations that {algorithm.name} gets here have shape {shape}.")
    if isinstance(error, TypeError | IndexError) and (
        "trace" in str(error).lower() or "integer" in str(error)
    ):
        error.add_note(
            "A hyper-parameter that serves as a size or an index must be declared: annotate it "
            "as int, or pass gtd.Hyper(default, integer=True)."
        )


def _attempt(
    algorithm: Algorithm,
    setting: Setting,
    collector: Collector,
    problem: Problem,
    traced_params: TracedParams,
    mode: Mode,
    dense_because: str,
) -> Probe:
    bits = _bits(problem)
    problem_state, example = jax.eval_shape(collector.start, problem, bits)
    adapter = adapt(algorithm, setting.static_params, traced_params, example)
    if dense_because:
        adapter = dataclasses.replace(adapter, dense_because=dense_because)
    if mode != "learning":
        adapter = frozen(adapter, mode == "greedy", traced_params, example)
    start = _trace_start(adapter, traced_params, example)
    remedy = "Lower the network" if algorithm.network else "Lower the features"
    fits_memory(4 * bytes_of(start.result), f"the state of {adapter.name}, with copies,", remedy)

    def collect(problem: Problem, at: Tree, bits: Bits, traced: TracedParams, state: Tree) -> Tree:
        step, _ = collector.collect(problem, at, bits, adapter, adapter.params(traced), state)
        return step.transition

    t = jax.eval_shape(collect, problem, problem_state, bits, traced_params, start.result)
    shapes = Probe(adapter, collector, problem, traced_params, example, None, t, frozenset(), {})
    steps: dict[Hashable, _Trace] = {}

    def step_from(state: Tree) -> _Trace:
        if (key := tuple(jax.tree.leaves(state))) not in steps:
            steps[key] = _checked_step(shapes, state, t)
        return steps[key]

    try:
        state = settled(lambda state: step_from(state).result, start.result)
    except Exception as error:
        if collector.follows_target:
            _blame_absent_fields(shapes, start.result, error)
        raise
    step = step_from(state)
    # Others do not get the field, since a further array would not fit a buffer of the caller's.
    if not collector.marks_ends and asks_if_ended(step.jaxpr):
        marking = dataclasses.replace(collector, marks_ends=True)
        return _attempt(algorithm, setting, marking, problem, traced_params, mode, dense_because)
    read = fields_read(step.jaxpr, t, step.result)
    return dataclasses.replace(shapes, state=state, fields_read=read, code=_code(start, step))


def _bits(problem: Problem) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((problem.bits_width,), jnp.uint32)


def _code(start: _Trace, step: _Trace) -> dict[str, str]:
    return {
        "init function": fingerprint_of_jaxpr(start.jaxpr),
        "update function or policy": fingerprint_of_jaxpr(step.jaxpr),
    }


def _trace_start(adapter: Adapter, traced_params: TracedParams, example: Example) -> _Trace:
    def start(traced_params: TracedParams, bits: Bits, example: Example) -> Tree:
        return adapter.start(adapter.params(traced_params), as_key(bits[:2]), example, None)

    return _Trace(*jax.make_jaxpr(start, return_shape=True)(traced_params, _BITS, example))


def _trace_step(shapes: Probe, state: Tree, t: Transition) -> _Trace:
    """Traces the algorithm's part of a step. It learns from its own action, if it takes one."""
    adapter = shapes.adapter

    def step(t: Transition, traced_params: TracedParams, state: Tree, bits: Bits) -> Tree:
        params = adapter.params(traced_params)
        acted = state
        if shapes.collector.acts:
            actions = shapes.example.actions
            action, acted = collectors.act(
                adapter, params, state, bits, t.phi, t.available, actions, shapes.collector.envs
            )
            t = t.replace(action=action)
        new = adapter.update(params, acted, t)
        collectors.check_alike(f"the update of {adapter.name}", state, new, jax.tree.flatten)
        return adapter.kept(state, new)

    return _Trace(*trace_update(step, t, shapes.traced_params, state, _BITS))


def _checked_step(shapes: Probe, state: Tree, t: Transition) -> _Trace:
    step = _trace_step(shapes, state, t)
    algorithm = shapes.adapter.algorithm
    remedy = "Lower batch_size" if "batch_size" in algorithm.hyper else "Lower the features"
    remedy += " or the network" if algorithm.network else ""
    fits_memory(working_bytes(step.jaxpr), f"one update of {algorithm.name}", remedy)
    return step


def _blame_absent_fields(shapes: Probe, state: Tree, error: Exception) -> None:
    """If the update works once the absent fields are filled in, names those that it needs."""
    t = shapes.transition
    absent = {name: t.given["phi"] for name in FEATURE_FIELDS if name not in t.given}
    absent |= {name: t.reward for name in POLICY_FIELDS if getattr(t, name) is None}
    filled = t.replace(**absent)
    try:
        step = _checked_step(shapes, state, filled)
    except Exception:
        return
    read = fields_read(step.jaxpr, filled, step.result)
    needed = [name for name in absent if name in read]
    raise DoesNotApply(
        f"{shapes.adapter.name} does not apply to this problem: it needs "
        f"Transition.{' and '.join(needed)}, which the problem does not provide"
    ) from error
