"""Drops the equations of a jaxpr that have no effect, and on which no result depends."""

import operator
from collections.abc import Sequence
from itertools import compress
from typing import TypeVar

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from jax.interpreters.partial_eval import dce_jaxpr

from gtd_jax.tracing.jaxprs import equations

T = TypeVar("T")


def pruned(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same function of the same arguments."""
    while True:
        closed, _ = _keeping(closed, [True] * len(closed.out_avals), True)
        if (shorter := _with_fewer_carries(closed)) is closed:
            return closed
        closed = shorter


def _keeping(
    closed: ClosedJaxpr, outputs: Sequence[bool], inputs: bool | Sequence[bool]
) -> tuple[ClosedJaxpr, list[bool]]:
    """With these outputs and at least these inputs, and which inputs that leaves."""
    jaxpr, used = dce_jaxpr(closed.jaxpr, outputs, inputs)
    return ClosedJaxpr(jaxpr, closed.consts), used


def _with_fewer_carries(value: T) -> T:
    """JAX 0.10 does not look into while loops. What has none to shorten is returned as it is."""
    new: object = value
    if isinstance(value, Jaxpr):
        ends = [*(equation.invars for equation in value.eqns), value.outvars]
        read = {var for variables in ends for var in variables if isinstance(var, Var)}
        shorter = [_shortened(equation, read) for equation in value.eqns]
        new = value if _same(shorter, value.eqns) else value.replace(eqns=shorter)
    elif isinstance(value, ClosedJaxpr):
        jaxpr = _with_fewer_carries(value.jaxpr)
        new = value if jaxpr is value.jaxpr else ClosedJaxpr(jaxpr, value.consts)
    elif isinstance(value, tuple) and type(value) is tuple:  # a named one would lose its names
        parts = tuple(map(_with_fewer_carries, value))
        new = value if _same(parts, value) else parts
    return new  # type: ignore[return-value]


def _same(new: Sequence[object], old: Sequence[object]) -> bool:
    return all(map(operator.is_, new, old))


def _shortened(equation: JaxprEqn, read: set[Var]) -> JaxprEqn:
    if equation.primitive.name == "while":
        shorter = _shortened_loop(equation, [var in read for var in equation.outvars])
        if _size(shorter) < _size(equation):
            return shorter
    params = {key: _with_fewer_carries(value) for key, value in equation.params.items()}
    unchanged = _same([*params.values()], [*equation.params.values()])
    return equation if unchanged else equation.replace(params=params)


def _size(loop: JaxprEqn) -> int:
    parts = loop.params["cond_jaxpr"], loop.params["body_jaxpr"]
    return len(loop.invars) + sum(1 for part in parts for _ in equations(part.jaxpr))


def _shortened_loop(loop: JaxprEqn, carries: list[bool]) -> JaxprEqn:
    """With these carries, and those that they or the test are computed from."""
    params = loop.params
    tested = params["cond_nconsts"]
    fixed = params["body_nconsts"]
    while True:
        test, in_test = _keeping(params["cond_jaxpr"], [True], [False] * tested + carries)
        body, in_body = _keeping(params["body_jaxpr"], carries, [False] * fixed + carries)
        if (needed := list(map(operator.or_, in_test[tested:], in_body[fixed:]))) == carries:
            break
        carries = needed
    changes = {
        "cond_jaxpr": test,
        "cond_nconsts": sum(in_test[:tested]),
        "body_jaxpr": body,
        "body_nconsts": sum(in_body[:fixed]),
    }
    return loop.replace(
        invars=list(compress(loop.invars, in_test[:tested] + in_body)),
        outvars=list(compress(loop.outvars, carries)),
        params=params | changes,
    )
