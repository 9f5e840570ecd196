"""Hashes of arrays, and of what functions compute. Names and source positions play no part."""

import hashlib
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxprs_in_params

from gtd_jax.tracing.dtypes import is_key
from gtd_jax.tracing.jaxprs import callee, opened
from gtd_jax.tracing.types import Tree


def digest(arrays: Tree) -> str:
    """A short hash of the arrays in a pytree. Saved results hold these, so it cannot change."""
    state = hashlib.sha256()
    for leaf in map(np.asarray, jax.tree.leaves(arrays)):
        state.update(f"{leaf.dtype}{leaf.shape}".encode())
        state.update(leaf.tobytes())
    return state.hexdigest()[:16]


def fingerprint(function: Callable[..., Tree], *args: Tree) -> str:
    """A hash of the operations and constants that `function` applies to such arguments.

    It holds for one version of JAX and one precision.
    """
    closed = jax.make_jaxpr(lambda *own: function(*own))(*args)  # JAX would reuse an old trace
    return hashlib.sha256("\n".join(_describe(closed)).encode()).hexdigest()[:16]


def _describe(closed: Jaxpr | ClosedJaxpr) -> Iterator[str]:
    jaxpr, constants = opened(closed)
    numbers: dict[Var, int] = {}

    def name(var: Var | Literal) -> str:
        if isinstance(var, Literal):
            return digest(np.asarray(var.val))
        return f"{numbers.setdefault(var, len(numbers))}:{var.aval.str_short()}"

    yield " ".join(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    for constant in constants:
        if not isinstance(constant, jax.core.Tracer):  # those are inside the caller's own jit
            yield digest(
                jax.random.key_data(constant) if is_key(constant) else np.asarray(constant)
            )
    for equation in jaxpr.eqns:
        yield " ".join([equation.primitive.name, *map(name, [*equation.invars, *equation.outvars])])
        if equation.primitive.name.startswith("random_"):
            yield str(jax.threefry_partitionable.value)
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
