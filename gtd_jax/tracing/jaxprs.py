"""Reading jaxprs in a way that holds across JAX versions."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import jaxprs_in_params

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}


def callee(equation: Any) -> Any:
    """The jaxpr that an equation merely calls, or None."""
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def equations(jaxpr: Any, branches: bool = True) -> Iterator[Any]:
    """Every equation, with those inside loops and branches. Calls give way to their contents."""
    for equation in jaxpr.eqns:
        if equation.primitive.name not in _CALLS:
            yield equation
        if branches or equation.primitive.name != "cond":
            for inner in jaxprs_in_params(equation.params):
                yield from equations(inner, branches)
