"""Hashes of what functions compute. Names, comments and source positions play no part."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from gtd_jax.problems.problem import digest
from gtd_jax.running.loop import Job
from gtd_jax.running.measures import Moment
from gtd_jax.tracing.jaxprs import callee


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
        if isinstance(constant, jax.core.Tracer):  # closed over inside the caller's own jit
            continue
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


def of_algorithm(job: Job, hyper: Any, state: Any, t: Any) -> dict[str, str]:
    """The fingerprints of an algorithm's two functions."""

    def bound(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda hyper, *rest: function(job.params(hyper), *rest)

    return {
        "init function": fingerprint(bound(job.algorithm.init), hyper, state.theta),
        "update function": fingerprint(bound(job.algorithm.update), hyper, state, t),
    }


def of_own_metrics(job: Job, problem: Any, theta: Any) -> dict[str, str]:
    """The fingerprint of the metrics that the caller wrote."""
    own = [measure for measure in job.measures if not measure.built_in]

    def measure(problem: Any, theta: Any) -> Any:
        return [measure.take(Moment(problem, theta, None, None)) for measure in own]

    return {"metric functions": fingerprint(measure, problem, theta) if own else ""}


def of_experience(job: Job, problem: Any, hyper: Any, theta: Any) -> dict[str, str]:
    """The fingerprint of the environment's step, an agent's policies included."""

    def step(problem: Any, hyper: Any, theta: Any, words: Any) -> Any:
        position = job.first_position(problem, words)
        return job.experience(problem, job.params(hyper), theta, words, position)

    words = jax.ShapeDtypeStruct((problem.noise_width,), jnp.uint32)
    return {"environment or policy": fingerprint(step, problem, hyper, theta, words)}
