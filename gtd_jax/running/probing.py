"""Finds out what an algorithm needs and reads, by tracing it once on a problem's shapes."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from gtd_jax.learner.transition import FEATURE_FIELDS, Transition
from gtd_jax.running import fingerprints
from gtd_jax.running.loop import Job
from gtd_jax.tracing import flags

_POLICY_FIELDS = ("rho", "target_prob", "behaviour_prob")


@dataclasses.dataclass(frozen=True, eq=False)
class Findings:
    """The job completed by what was found, with the shapes that a run of it sees."""

    job: Job
    problem: Any
    hyper: Any
    state: Any
    transition: Transition
    reads_policy: bool
    reads_interest: bool


def signature(tree: Any) -> tuple[Any, ...]:
    """A hashable stand-in for a pytree: its structure, shapes and dtypes."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def abstract(described: tuple[Any, ...]) -> Any:
    """The pytree of a `signature`, in JAX's present precision and without data."""
    structure, leaves = described
    canonical = jax.dtypes.canonicalize_dtype
    return structure.unflatten(
        jax.ShapeDtypeStruct(shape, canonical(dtype)) for shape, dtype in leaves
    )


def depends_on(function: Callable[..., Any], argument: Any, *others: Any) -> bool:
    """Whether any result of `function` is computed from its first argument."""

    def batched(argument: Any, *others: Any) -> Any:
        twice = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), argument)
        return jax.vmap(lambda one: function(one, *others), out_axes=None)(twice)

    if not jax.tree.leaves(argument):
        return False
    try:
        jax.eval_shape(batched, argument, *others)
    except ValueError:  # vmap found a batched result
        return True
    return False


def reads(job: Job, hyper: Any, state: Any, t: Transition, fields: Iterable[str]) -> bool:
    """Whether the update uses any of these fields of the transition."""

    def update(chosen: Any, hyper: Any, state: Any, t: Transition) -> Any:
        return job.algorithm.update(job.params(hyper), state, t.replace(**chosen))

    return depends_on(update, {k: t.given[k] for k in fields if k in t.given}, hyper, state, t)


def probe(job: Job, problem: Any, hyper: Any) -> Findings:
    """Complete `job`, or raise a ValueError if its algorithm cannot run on the problem."""
    shapes = signature((problem, hyper)), flags.x64()
    known = _probe(job, *shapes)
    now = fingerprints.of_algorithm(known.job, known.hyper, known.state, known.transition)
    if now.items() <= dict(known.job.fingerprints).items():
        return known
    return _probe(dataclasses.replace(job, fingerprints=tuple(now.items())), *shapes)


@functools.lru_cache(maxsize=512)
def _probe(job: Job, described: tuple[Any, ...], x64: bool) -> Findings:
    problem, hyper = abstract(described)
    algorithm = job.algorithm
    state = jax.eval_shape(
        lambda h, w: algorithm.init(job.params(h), w), hyper, problem.initial_weights
    )
    if not hasattr(state, "theta"):
        raise ValueError(f"the state of {algorithm.name} must keep its value weights in `.theta`")

    def first_transition(job: Job, problem: Any, hyper: Any, theta: Any) -> Transition:
        words = jnp.zeros(problem.noise_width, jnp.uint32)
        position = job.first_position(problem, words)
        return job.experience(problem, job.params(hyper), theta, words, position).transition

    def update(t: Transition) -> Any:
        return jax.eval_shape(lambda h, *a: algorithm.update(job.params(h), *a), hyper, state, t)

    for attempt in (job, dataclasses.replace(job, dense=True)):
        t = jax.eval_shape(
            functools.partial(first_transition, attempt), problem, hyper, state.theta
        )
        try:
            new_state, job = update(t), attempt
            break
        except Exception as error:
            if attempt.dense:
                _blame_absent_fields(job, hyper, state, t, update, error)
                raise

    if jax.tree.map(jnp.shape, new_state) != jax.tree.map(jnp.shape, state):
        raise ValueError(
            f"the update of {algorithm.name} must return a state like the one it gets, but it "
            f"turned {jax.tree.map(jnp.shape, state)} into {jax.tree.map(jnp.shape, new_state)}"
        )
    uses = functools.partial(reads, job, hyper, state, t)
    job = dataclasses.replace(
        job,
        dtypes=tuple(leaf.dtype for leaf in jax.tree.leaves(new_state)),
        fingerprints=tuple(fingerprints.of_algorithm(job, hyper, new_state, t).items()),
        commit=job.closed_loop and uses(["next_phi_sampled"]),
    )
    reads_policy = problem.values == "action" or uses(_POLICY_FIELDS)
    return Findings(job, problem, hyper, new_state, t, reads_policy, uses(["interest"]))


def _blame_absent_fields(
    job: Job, hyper: Any, state: Any, t: Transition, update: Callable[..., Any], error: Exception
) -> None:
    """If the update works once the absent fields are filled in, name those that it needs."""
    absent = {name: t.phi for name in FEATURE_FIELDS if name not in t.given}
    absent |= {name: t.reward for name in _POLICY_FIELDS if getattr(t, name) is None}
    try:
        update(t.replace(**absent))
    except Exception:
        return
    needed = [name for name in absent if reads(job, hyper, state, t.replace(**absent), [name])]
    raise ValueError(
        f"{job.algorithm.name} does not apply to this problem: it needs "
        f"Transition.{' and '.join(needed)}, which the problem does not provide"
    ) from error
