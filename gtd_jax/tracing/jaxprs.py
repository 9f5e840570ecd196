"""Reading jaxprs in a way that holds across JAX versions."""

from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from gtd_jax.tracing.types import Array, Tree

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}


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
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def equations(jaxpr: Jaxpr, branches: bool = True) -> Iterator[JaxprEqn]:
    """Every equation, with those inside loops and branches. Calls give way to their contents."""
    for equation in jaxpr.eqns:
        if equation.primitive.name not in _CALLS:
            yield equation
        if branches or equation.primitive.name != "cond":
            for inner in jaxprs_in_params(equation.params):
                yield from equations(inner, branches)


def inner_constants(jaxpr: Jaxpr) -> Iterator[Array]:
    """The arrays that are written into a jaxpr, or closed over by the functions that it calls."""
    for equation in jaxpr.eqns:
        yield from (var.val for var in equation.invars if isinstance(var, Literal))
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else [value]:
                if isinstance(inner, Jaxpr | ClosedJaxpr):
                    inner, constants = opened(inner)
                    yield from (*constants, *inner_constants(inner))


def depends_on(function: Callable[..., Tree], argument: Tree, *others: Tree) -> bool:
    """Whether any result of `function` is computed from its first argument."""

    def batched(argument: Tree, *others: Tree) -> Tree:
        twice = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), argument)
        return jax.vmap(lambda one: function(one, *others), out_axes=None)(twice)

    if not jax.tree.leaves(argument):
        return False
    try:
        jax.eval_shape(batched, argument, *others)
    except ValueError:  # vmap found a batched result
        return True
    return False
