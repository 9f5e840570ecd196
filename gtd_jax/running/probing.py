"""Finds out what an algorithm needs and reads, by tracing it on a problem's shapes."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from gtd_jax.checks.inputs import noting
from gtd_jax.checks.machine import fits_memory
from gtd_jax.control.actor_critic import ActorCritic
from gtd_jax.control.agent import Agent
from gtd_jax.learner.algorithm import DoesNotApply
from gtd_jax.learner.observations import ROWS_OR_IMAGE
from gtd_jax.learner.reads import fields_read, trace_update
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.transition import FEATURE_FIELDS, Transition
from gtd_jax.problems.logged.replay import LoggedProblem
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.simulated.simulator import SimulatedProblem
from gtd_jax.running import interaction
from gtd_jax.running.spec import RunSpec, TracedParams
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import abstract, bytes_of, dtypes_of, settled, signature
from gtd_jax.tracing.fingerprints import fingerprint, fingerprint_of_jaxpr
from gtd_jax.tracing.jaxprs import working_bytes
from gtd_jax.tracing.types import Bits, Tree

_POLICY_FIELDS = ("rho", "target_prob", "behaviour_prob")


@dataclasses.dataclass(frozen=True, eq=False)
class Compatibility:
    """A run's spec, completed by what tracing found, and the shapes that such a run sees.

    Attributes:
        spec: With the state's dtypes and the fingerprints of the algorithm's functions.
        problem: Its shapes.
        traced_params: Their shapes.
        state: The shapes of the algorithm's state.
        example: The shapes of the observation or the transition that the algorithm starts with.
        transition: The shapes of what `update` gets.
        fields_read: The fields of the transition that the new state is computed from.
    """

    spec: RunSpec
    problem: Problem
    traced_params: TracedParams
    state: Any
    example: Any
    transition: Transition
    fields_read: frozenset[str]

    def reads(self, *fields: str) -> bool:
        """Whether the update uses any of these fields of the transition."""
        return not self.fields_read.isdisjoint(fields)

    @property
    def reads_policy(self) -> bool:
        """Whether what it learns depends on the target policy."""
        return self.spec.is_agent or self.problem.values == "action" or self.reads(*_POLICY_FIELDS)


@dataclasses.dataclass(frozen=True)
class _Shapes:
    """Arguments without their data, as the key of a cache."""

    key: Hashable
    problem: Problem = dataclasses.field(compare=False)
    traced_params: TracedParams = dataclasses.field(compare=False)


class _Update(NamedTuple):
    """One trace of the update, with the shapes of the state that it gives."""

    jaxpr: ClosedJaxpr
    new_state: Any


def probe(spec: RunSpec, problem: Problem, traced_params: TracedParams) -> Compatibility:
    """Completes `spec`, or raises a ValueError if its algorithm cannot run on the problem."""
    _refuse_guess(spec, problem)
    problem, traced_params = abstract((problem, traced_params))
    key: Hashable = signature((problem, traced_params)), flags.current()
    try:
        while True:
            found = _probe(spec, _Shapes(key, problem, traced_params))
            if found.problem is problem or not (edit := _first_edit(found)):
                return found
            key = key, edit
    except (TypeError, IndexError) as error:
        if "trace" in str(error).lower() or "integer" in str(error):
            error.add_note(
                "A hyper-parameter that serves as a size or an index must be declared: annotate it "
                "as int, or pass gtd.Hyper(default, integer=True)."
            )
        raise


def _refuse_guess(spec: RunSpec, problem: Problem) -> None:
    """Refuses features that have two meanings for this algorithm. A custom agent has its own."""
    if not isinstance(problem, LoggedProblem | SimulatedProblem):
        return
    algorithm, doubt = spec.algorithm, problem.meaning.doubt
    needs_rows = algorithm.network is None and algorithm.values == "action"
    if doubt == "rows" and not (needs_rows or spec.custom_agent):
        raise ValueError(f"for {algorithm.name}, the result of features {ROWS_OR_IMAGE}")
    if isinstance(algorithm, ActorCritic):
        linear = algorithm.is_linear_in_observation
    else:
        linear = algorithm.is_linear and not spec.custom_agent
    if doubt == "number" and linear:
        raise ValueError(
            f"each observation is one whole number, and {algorithm.name} would be linear in it. If "
            "it numbers one of S states, pass features=gtd.features.state_aggregation(range(S)). "
            "If it is a quantity, pass features=lambda x: jnp.ravel(1.0 * x)"
        )


def _first_edit(found: Compatibility) -> Hashable:
    """What tells apart the algorithm as it is now, if it was edited after it was probed."""
    spec, known = found.spec, [code for _, code in found.spec.code]
    try:
        # An edit to `init` may change the state's shapes, so it is looked at first.
        if (init := _init_code(spec, found.problem, found.traced_params, found.example)) != known[
            0
        ]:
            return init
        update = _trace(
            spec,
            found.traced_params,
            found.state,
            found.transition,
            interaction.actions_of(found.problem),
        )
    except Exception:  # it no longer takes what it took, so a new probe must find out why
        return object()
    now = [init, fingerprint_of_jaxpr(update.jaxpr)]
    return None if now == known else now[1]


@functools.lru_cache(maxsize=128)
def _probe(spec: RunSpec, shapes: _Shapes) -> Compatibility:
    problem, traced_params = shapes.problem, shapes.traced_params
    try:
        return _attempt(spec, problem, traced_params)
    except Exception:
        pass  # `Sparse` stands in for an array in only some operations
    dense = dataclasses.replace(spec, dense=True)
    if not spec.custom_agent:
        return _attempt(dense, problem, traced_params)
    start = functools.partial(interaction.start_problem, dense)
    shape = jax.eval_shape(start, problem, _bits(problem.bits_width))[1].shape
    with noting(f"The observations that {spec.algorithm.name} gets here have shape {shape}."):
        return _attempt(dense, problem, traced_params)


def _attempt(spec: RunSpec, problem: Problem, traced_params: TracedParams) -> Compatibility:
    algorithm, bits = spec.algorithm, _bits(problem.bits_width)
    problem_state, example = jax.eval_shape(
        functools.partial(interaction.start_problem, spec), problem, bits
    )
    start = jax.eval_shape(*_start_call(spec, problem, traced_params, example))
    if not (spec.custom_agent or hasattr(start, "theta")):
        raise ValueError(f"the state of {algorithm.name} must keep its value weights in `.theta`")
    remedy = "Lower the network" if algorithm.network else "Lower the features"
    fits_memory(4 * bytes_of(start), f"the state of {algorithm.name}, with copies,", remedy)
    if isinstance(algorithm, Agent):
        spec = dataclasses.replace(spec, algorithm=algorithm.fitted(problem.encoder, start))
    step, _ = jax.eval_shape(
        functools.partial(interaction.sample, spec),
        problem,
        traced_params,
        start,
        bits,
        problem_state,
    )
    t, traces = step.transition, dict[Hashable, _Update]()

    def traced(state: Tree) -> _Update:
        if (key := tuple(jax.tree.leaves(state))) not in traces:
            traces[key] = _trace(spec, traced_params, state, t, interaction.actions_of(problem))
            _check_update(spec, state, traces[key])
        return traces[key]

    try:
        state = settled(lambda state: traced(state).new_state, start)
    except Exception as error:
        if spec.dense and not spec.is_agent:
            _blame_absent_fields(spec, traced_params, start, t, error)
        raise
    jaxpr, new_state = traced(state)
    code = {
        "init function": _init_code(spec, problem, traced_params, example),
        "update function" + " or policy" * spec.is_agent: fingerprint_of_jaxpr(jaxpr),
    }
    spec = dataclasses.replace(spec, code=tuple(code.items()), dtypes=dtypes_of(state))
    read = fields_read(jaxpr, t, new_state)
    return Compatibility(spec, problem, traced_params, state, example, t, read)


def _bits(width: int) -> Any:
    return jax.ShapeDtypeStruct((width,), jnp.uint32)


def _start_call(
    spec: RunSpec, problem: Problem, traced_params: TracedParams, example: Tree
) -> tuple[Any, ...]:
    """The function that gives the first state, followed by the shapes of its arguments."""
    actions = interaction.actions_of(problem)
    start = functools.partial(interaction.start_algorithm, spec, actions=actions)
    return start, traced_params, _bits(2), example, problem.initial_weights


def _init_code(spec: RunSpec, problem: Problem, traced_params: TracedParams, example: Tree) -> str:
    return fingerprint(*_start_call(spec, problem, traced_params, example))


def _trace(
    spec: RunSpec,
    traced_params: TracedParams,
    state: Tree,
    t: Transition,
    actions: int | Box | None = None,
) -> _Update:
    """Traces the update, and before it the `act` of an agent that may do more than its policy."""

    def update(t: Transition, traced_params: TracedParams, state: Tree, bits: Bits) -> Tree:
        if spec.custom_agent and spec.acts:
            acted = interaction.act(spec, traced_params, state, bits, t.phi, t.available, actions)[
                1
            ]
            _check_like(spec, "act", state, acted)
            state = acted
        return spec.algorithm.update(spec.params(traced_params), state, t)

    return _Update(*trace_update(update, t, traced_params, state, _bits(4)))


def _check_update(spec: RunSpec, state: Tree, update: _Update) -> None:
    algorithm = spec.algorithm
    remedy = "Lower batch_size" if "batch_size" in algorithm.hyper else "Lower the features"
    remedy += " or the network" * bool(algorithm.network)
    fits_memory(working_bytes(update.jaxpr), f"one update of {algorithm.name}", remedy)
    _check_like(spec, "update", state, update.new_state)


def _check_like(spec: RunSpec, function: str, old_state: Tree, new_state: Tree) -> None:
    before, after = (jax.tree.map(jnp.shape, state) for state in (old_state, new_state))
    if jax.tree.flatten(before) != jax.tree.flatten(after):
        raise ValueError(
            f"the {function} of {spec.algorithm.name} must return a state like the one it gets, "
            f"but it turned {before} into {after}"
        )


def _blame_absent_fields(
    spec: RunSpec, traced_params: TracedParams, state: Tree, t: Transition, error: Exception
) -> None:
    """If the update works once the absent fields are filled in, names those that it needs."""
    absent = {name: t.given["phi"] for name in FEATURE_FIELDS if name not in t.given}
    absent |= {name: t.reward for name in _POLICY_FIELDS if getattr(t, name) is None}
    try:
        update = _trace(spec, traced_params, state, filled := t.replace(**absent))
        _check_update(spec, state, update)
    except Exception:
        return
    read = fields_read(update.jaxpr, filled, update.new_state)
    needed = [name for name in absent if name in read]
    raise DoesNotApply(
        f"{spec.algorithm.name} does not apply to this problem: it needs "
        f"Transition.{' and '.join(needed)}, which the problem does not provide"
    ) from error
