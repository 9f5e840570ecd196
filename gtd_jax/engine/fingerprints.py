"""Hashes of what functions compute. Names, comments and source positions play no part."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from gtd_jax.engine.jaxprs import callee
from gtd_jax.problems.base import digest
from gtd_jax.running.loop import Job
from gtd_jax.running.measures import Episode, Moment
from gtd_jax.running.probing import Findings


def fingerprint(function: Callable[..., Any], *args: Any) -> str:
    """A hash of the operations and constants that `function` applies to such arguments."""
    text = "\n".join(_describe(jax.make_jaxpr(function)(*args)))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _describe(closed: Any) -> Iterator[str]:
    jaxpr = getattr(closed, "jaxpr", closed)
    numbers: dict[Any, int] = {}

    def name(var: Any) -> str:
        if isinstance(var, Literal):
            return digest(np.asarray(var.val))
        return f"{numbers.setdefault(var, len(numbers))}:{var.aval.dtype}{var.aval.shape}"

    yield " ".join(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    for constant in getattr(closed, "consts", ()):
        is_key = jnp.issubdtype(constant.dtype, jax.dtypes.prng_key)
        yield digest(jax.random.key_data(constant) if is_key else np.asarray(constant))
    for equation in jaxpr.eqns:
        yield " ".join([equation.primitive.name, *map(name, [*equation.invars, *equation.outvars])])
        if (inner := callee(equation)) is not None:
            yield from _describe(inner)
            continue
        for key, value in sorted(equation.params.items()):
            if not any(True for _ in jaxprs_in_params({key: value})):
                yield f"{key}={'' if ' at 0x' in repr(value) else repr(value)}"
                continue
            for inner in value if isinstance(value, tuple) else [value]:
                yield from _describe(inner)
    yield " ".join(map(name, jaxpr.outvars))


@functools.lru_cache(maxsize=256)
def of_algorithm(findings: Findings) -> dict[str, str]:
    """The fingerprints of an algorithm's two functions, on the shapes of one problem."""
    job, weights = findings.job, findings.problem.initial_weights

    def bound(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda hyper, *rest: function(job.params(hyper), *rest)

    arguments = findings.hyper, findings.state, findings.transition
    return {
        "init function": fingerprint(bound(job.algorithm.init), findings.hyper, weights),
        "update function": fingerprint(bound(job.algorithm.update), *arguments),
    }


@functools.lru_cache(maxsize=256)
def of_surroundings(job: Job, findings: Findings) -> dict[str, str]:
    """The fingerprints of the environment's step, an agent's policies included, and the metrics."""

    def step(problem: Any, hyper: Any, theta: Any, words: Any) -> Any:
        return job.experience(
            problem, job.params(hyper), theta, words, job.first_position(problem, words)
        )

    def measure(problem: Any, theta: Any, position: Any, episode: Any) -> Any:
        return [m.take(Moment(problem, theta, position, episode)) for m in job.measures]

    problem, theta = findings.problem, findings.state.theta
    words = jax.ShapeDtypeStruct((problem.noise_width,), jnp.uint32)
    position = jax.eval_shape(job.first_position, problem, words)
    episode = Episode(np.zeros(2), np.zeros(2), False)
    return {
        "environment or policy": fingerprint(step, problem, findings.hyper, theta, words),
        "metric functions": fingerprint(measure, problem, theta, position, episode),
    }
