"""Finds out what an algorithm needs and reads, by tracing it on a problem's shapes."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from gtd_jax.checks.machine import fits_memory
from gtd_jax.learner.algorithm import DoesNotApply, LearnerState
from gtd_jax.learner.replay import without_rows
from gtd_jax.learner.transition import FEATURE_FIELDS, Transition
from gtd_jax.problems.acting import Interactive
from gtd_jax.problems.problem import Problem
from gtd_jax.running.spec import RunSpec, TracedParams
from gtd_jax.tracing import dependence, flags
from gtd_jax.tracing.dtypes import abstract, bytes_of, dtypes_of, settled, signature
from gtd_jax.tracing.fingerprints import fingerprint
from gtd_jax.tracing.jaxprs import working_bytes
from gtd_jax.tracing.types import Array, Bits, Tree, Weights

_POLICY_FIELDS = ("rho", "target_prob", "behaviour_prob")


@dataclasses.dataclass(frozen=True, eq=False)
class Compatibility:
    """The job completed by what was found, with the shapes that a run of it sees."""

    spec: RunSpec
    problem: Problem
    hyper: TracedParams
    state: LearnerState
    transition: Transition
    fields_read: frozenset[str]
    reads_policy: bool = True
    reads_interest: bool = False

    def reads(self, *fields: str) -> bool:
        """Whether the update uses any of these fields of the transition."""
        return not self.fields_read.isdisjoint(fields)

    def code(self, init: str) -> tuple[tuple[str, str], ...]:
        """The fingerprints of the algorithm's functions, as they compute now. `init` is known."""
        spec, hyper = self.spec, self.hyper
        code = {
            "init function": init,
            "update function": _code(
                spec, spec.algorithm.update, hyper, self.state, self.transition
            ),
        }
        if spec.closed_loop:
            code["policy"] = fingerprint(functools.partial(_policies, spec), self.problem, hyper)
        return tuple(code.items())


@dataclasses.dataclass(frozen=True)
class _Shapes:
    """Arguments without their data, as the key of a cache."""

    key: Hashable
    init: str  # the fingerprint of `init`
    problem: Problem = dataclasses.field(compare=False)
    hyper: TracedParams = dataclasses.field(compare=False)


def probe(spec: RunSpec, problem: Problem, hyper: TracedParams) -> Compatibility:
    """Complete `spec`, or raise a ValueError if its algorithm cannot run on the problem."""
    problem, hyper = abstract((problem, hyper))
    try:
        # An edit to `init` may change the state's shapes, so it is looked at before anything else.
        init = _init_code(spec, problem, hyper)
        key = signature((problem, hyper)), flags.current()
        known = _probe(spec, _Shapes(key, init, problem, hyper))
        just_made = known.problem is problem
        if just_made or (code := known.code(init)) == known.spec.code:
            return known
        return _probe(spec, _Shapes((key, code), init, problem, hyper))
    except (TypeError, IndexError) as error:
        if "trace" in str(error).lower() or "integer" in str(error):
            error.add_note(
                "A hyper-parameter that serves as a size or an index must be declared: annotate it "
                "as int, or pass gtd.Hyper(default, integer=True)."
            )
        raise


@functools.lru_cache(maxsize=128)
def _probe(spec: RunSpec, shapes: _Shapes) -> Compatibility:
    problem, hyper, name = shapes.problem, shapes.hyper, spec.algorithm.name
    for attempt in (spec, dataclasses.replace(spec, dense=True)):
        start = jax.eval_shape(functools.partial(attempt.init), hyper, *_start(attempt, problem))
        if not hasattr(start, "theta"):
            raise ValueError(f"the state of {name} must keep its value weights in `.theta`")
        remedy = "Lower the network" if spec.algorithm.network else "Lower the features"
        fits_memory(4 * bytes_of(start), f"the state of {name}, with copies,", remedy)
        t = jax.eval_shape(functools.partial(_first_transition, attempt), problem, hyper, start)
        try:
            state = settled(functools.partial(_next_state, attempt, hyper, t), start)
            break
        except Exception as error:
            if attempt.dense:
                _blame_absent_fields(attempt, hyper, start, t, error)
                raise

    found = Compatibility(attempt, problem, hyper, state, t, _fields_read(attempt, hyper, state, t))
    commit = spec.closed_loop and found.reads("next_phi_sampled", "next_action")
    return dataclasses.replace(
        found,
        spec=dataclasses.replace(
            attempt, code=found.code(shapes.init), dtypes=dtypes_of(state), commit=commit
        ),
        reads_policy=problem.values == "action" or found.reads(*_POLICY_FIELDS),
        reads_interest=found.reads("interest"),
    )


def _code(
    spec: RunSpec, function: Callable[..., Tree], hyper: TracedParams, *arguments: Tree
) -> str:
    return fingerprint(lambda hyper, *rest: function(spec.params(hyper), *rest), hyper, *arguments)


def _start(spec: RunSpec, problem: Problem) -> tuple[Weights, Bits, Transition | None]:
    """The shapes of what `RunSpec.init` takes."""
    bits = jax.ShapeDtypeStruct((problem.bits_width,), jnp.uint32)
    example = jax.eval_shape(functools.partial(spec.example), problem, bits)
    return problem.initial_weights, bits, example


def _init_code(spec: RunSpec, problem: Problem, hyper: TracedParams) -> str:
    if spec.algorithm.seeded:
        return fingerprint(spec.init, hyper, *_start(spec, problem))
    return _code(spec, spec.algorithm.init, hyper, problem.initial_weights)


def _first_transition(
    spec: RunSpec, problem: Problem, hyper: TracedParams, state: LearnerState
) -> Transition:
    bits = jnp.zeros(problem.bits_width, jnp.uint32)
    problem_state = spec.first_problem_state(problem, bits)
    return spec.experience(problem, hyper, state, bits, problem_state).transition


def _policies(spec: RunSpec, problem: Interactive, hyper: TracedParams) -> tuple[Array, Array]:
    return spec.policies(spec.scheduled(hyper, 0), jnp.zeros(problem.actions), None)


def _next_state(
    spec: RunSpec, hyper: TracedParams, t: Transition, state: LearnerState
) -> LearnerState:
    update, new = jax.make_jaxpr(lambda *own: spec.update(*own), return_shape=True)(hyper, state, t)
    remedy = "Lower batch_size" if "batch_size" in spec.algorithm.hyper else "Lower the features"
    remedy += " or the network" * bool(spec.algorithm.network)
    fits_memory(working_bytes(update), f"one update of {spec.algorithm.name}", remedy)
    before, after = (jax.tree.map(jnp.shape, own) for own in (state, new))
    if jax.tree.flatten(before) != jax.tree.flatten(after):
        raise ValueError(
            f"the update of {spec.algorithm.name} must return a state like the one it gets, but it "
            f"turned {before} into {after}"
        )
    return new


def _fields_read(
    spec: RunSpec, hyper: TracedParams, state: LearnerState, t: Transition
) -> frozenset[str]:
    """Those of the transition that the new state is computed from, but for a replay buffer."""
    names = sorted(t.given)

    def update(fields: list[Tree], hyper: TracedParams, state: LearnerState) -> Tree:
        given: dict[str, Any] = dict(zip(names, fields, strict=True))
        return without_rows(spec.update(hyper, state, Transition(**given)))

    traced = jax.make_jaxpr(update)(fields := [t.given[name] for name in names], hyper, state)
    marks = [1 << n for n, field in enumerate(fields) for _ in jax.tree.leaves(field)]
    marks += [0] * (len(traced.in_avals) - len(marks))
    reached = dependence.union(dependence.of_outputs(traced, marks))
    return frozenset(name for n, name in enumerate(names) if reached >> n & 1)


def _blame_absent_fields(
    spec: RunSpec, hyper: TracedParams, state: LearnerState, t: Transition, error: Exception
) -> None:
    """If the update works once the absent fields are filled in, name those that it needs."""
    absent = {name: t.given["phi"] for name in FEATURE_FIELDS if name not in t.given}
    absent |= {name: t.reward for name in _POLICY_FIELDS if getattr(t, name) is None}
    try:
        _next_state(spec, hyper, t.replace(**absent), state)
    except Exception:
        return
    read = _fields_read(spec, hyper, state, t.replace(**absent))
    needed = [name for name in absent if name in read]
    raise DoesNotApply(
        f"{spec.algorithm.name} does not apply to this problem: it needs "
        f"Transition.{' and '.join(needed)}, which the problem does not provide"
    ) from error
