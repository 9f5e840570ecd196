"""Reading jaxprs in a way that holds across JAX versions."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.types import Array

T = TypeVar("T")
_CALLS = {
    *("jit", "closed_call", "checkpoint", "remat2"),
    *("call", "eval_jaxpr", "composite", "xla_metadata_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
}


def opened(closed: Jaxpr | ClosedJaxpr) -> tuple[Jaxpr, Sequence[Array]]:
    """A jaxpr and its constants."""
    return (closed.jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else (closed, ())


def shape_of(var: Var | Literal) -> jax.ShapeDtypeStruct:
    """The shape and dtype of a variable."""
    return var.aval  # type: ignore[return-value]


def callee(equation: JaxprEqn) -> Jaxpr | ClosedJaxpr | None:
    """The jaxpr that an equation merely calls, or None."""
    if equation.primitive.name not in _CALLS:
        return None
    params = equation.params
    return params.get("jaxpr") or params.get("call_jaxpr") or params["call"]


def evaluate(equation: JaxprEqn, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of one equation."""
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


Rewrite: TypeAlias = Callable[[JaxprEqn, Sequence[Array]], list[Array] | None]


def rewritten(closed: Jaxpr | ClosedJaxpr, rule: Rewrite, *inputs: Array) -> list[Array]:
    """Evaluate a jaxpr, loops and branches included, with `rule`'s outputs where it gives any."""

    def inside(value: object) -> object:
        if isinstance(value, tuple) and value and isinstance(value[0], ClosedJaxpr):
            return tuple(map(inside, value))
        if not isinstance(value, ClosedJaxpr):
            return value
        return jax.make_jaxpr(functools.partial(rewritten, value, rule))(*value.in_avals)

    def apply(equation: JaxprEqn, arguments: list[Array]) -> list[Array]:
        if (outputs := rule(equation, arguments)) is not None:
            return outputs
        if equation.primitive.name in ("cond", "scan", "while"):
            params = {key: inside(value) for key, value in equation.params.items()}
            equation = equation.replace(params=params)
        return evaluate(equation, arguments)

    def follow(closed: Jaxpr | ClosedJaxpr, inputs: Sequence[Array]) -> list[Array]:
        jaxpr, constants = opened(closed)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(variables: Sequence[Var | Literal]) -> list[Array]:
            return [var.val if isinstance(var, Literal) else known[var] for var in variables]

        for equation in jaxpr.eqns:
            arguments = read(equation.invars)
            inner = callee(equation)
            if inner is not None and equation.primitive.name == "jit":
                outputs = follow(inner, arguments)
            else:
                outputs = apply(equation, arguments)
            known.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    return follow(closed, inputs)


def call_rewritten(function: Callable[[], T], rule: Rewrite) -> T:
    """`function()`, with `rule`'s outputs for an equation where it gives any."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), rewritten(closed, rule))


def equations(jaxpr: Jaxpr, branches: bool = True) -> Iterator[JaxprEqn]:
    """Every equation, with those inside loops and branches. Calls give way to their contents."""
    for equation in jaxpr.eqns:
        if equation.primitive.name not in _CALLS:
            yield equation
        if branches or equation.primitive.name != "cond":
            for inner in jaxprs_in_params(equation.params):
                yield from equations(inner, branches)


def working_bytes(closed: Jaxpr | ClosedJaxpr) -> int:
    """The most memory that a jaxpr's results hold at one time, if none of them is fused away."""
    jaxpr, _ = opened(closed)
    last_use = {
        var: number
        for number, variables in enumerate([*(e.invars for e in jaxpr.eqns), jaxpr.outvars])
        for var in variables
        if not isinstance(var, Literal)
    }
    live = peak = 0
    freed = collections.Counter[int]()
    for number, equation in enumerate(jaxpr.eqns):
        peak = max([peak, *(live + working_bytes(j) for j in jaxprs_in_params(equation.params))])
        for var in equation.outvars:
            live += (size := bytes_of(shape_of(var)))
            freed[last_use.get(var, number)] += size
        peak = max(peak, live)
        live -= freed[number]
    return peak
