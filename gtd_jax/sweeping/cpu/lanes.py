"""A `vmap` that keeps the batch on the last axis, where a CPU's vector lanes can reach it.

`jax.vmap(in_axes=-1)` moves the batch to the front inside the function. Here the function's
jaxpr is evaluated again with a trailing lane axis on every batched value. `lane_rules` says how
for single primitives; this file follows calls and control flow.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from gtd_jax.sweeping.cpu.lane_rules import (
    ELEMENTWISE,
    RULES,
    RULES_IN_BRANCHES,
    SUMS,
    Rule,
    Value,
    spread,
)
from gtd_jax.tracing.jaxprs import callee, dependent_outputs, opened, shape_of
from gtd_jax.tracing.types import Array, Flag, Tree

T = TypeVar("T")


class _Lanes(NamedTuple):
    width: int
    true: Flag
    rules: Mapping[str, Rule] = RULES


def map_lanes(
    function: Callable[..., T], args: tuple[Tree, ...], batched: Tree, out_batched: Tree, true: Flag
) -> T:
    """Call an unbatched `function` on arguments whose last axis is the batch.

    Args:
        function: Takes `*args` without their lane axis.
        args: Pytrees of arrays.
        batched: A prefix tree of `args`, True where the leaves have a lane axis.
        out_batched: The same for the result.
        true: A True that the compiler cannot know to be one; see `_stored`.
    """
    leaves, structure = jax.tree.flatten(args)
    values = list(map(Value, leaves, jax.tree.leaves(jax.tree.broadcast(batched, args))))
    lanes = _Lanes(next(value.array.shape[-1] for value in values if value.batched), true)
    one_lane = [jax.ShapeDtypeStruct(value.shape, value.array.dtype) for value in values]
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(
        *jax.tree.unflatten(structure, one_lane)
    )
    wanted = jax.tree.leaves(jax.tree.broadcast(out_batched, shapes))
    outputs = _arrays(_evaluate(jaxpr, values, lanes), wanted, lanes)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _evaluate(closed: Jaxpr | ClosedJaxpr, inputs: Sequence[Value], lanes: _Lanes) -> list[Value]:
    jaxpr, constants = opened(closed)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for name, constant in zip(jaxpr.constvars, constants, strict=True):
        known[name] = Value(constant, False)

    def read(var: Var | Literal) -> Value:
        return Value(var.val, False) if isinstance(var, Literal) else known[var]

    for equation in jaxpr.eqns:
        inputs = [read(var) for var in equation.invars]
        for i, var in enumerate(equation.invars):
            if isinstance(var, Var) and inputs[i].is_sum and _rereads(equation, inputs[i]):
                inputs[i] = known[var] = _stored(inputs[i], lanes)
        outputs = _apply(equation, inputs, lanes)
        known.update(zip(equation.outvars, outputs, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _rereads(equation: JaxprEqn, value: Value) -> bool:
    """Whether the loop that an equation becomes would read `value` more than once."""
    name, size = equation.primitive.name, math.prod(value.shape)
    if name in SUMS or name in ELEMENTWISE:
        return size > 1 if name in SUMS else size < shape_of(equation.outvars[0]).size
    return name == "broadcast_in_dim"


def _stored(value: Value, lanes: _Lanes) -> Value:
    """Keep a sum, such as θ·φ, from being computed anew for each weight that it multiplies.

    XLA copies cheap operations into every loop that uses them, and drops optimisation barriers
    before it does, but it has to store the operand of a branch. The reversal is never taken; with
    anything cheaper there, the branch would be simplified away.
    """
    return Value(lax.cond(lanes.true, lambda x: x, lambda x: jnp.flip(x, -1), value.array), True)


def _apply(equation: JaxprEqn, inputs: list[Value], lanes: _Lanes) -> list[Value]:
    name = equation.primitive.name
    if (inner := callee(equation)) is not None:
        return _evaluate(inner, inputs, lanes)

    def bind(*arrays: Array) -> list[Array]:
        out = equation.primitive.bind(*arrays, **equation.params)
        return out if equation.primitive.multiple_results else [out]

    arrays = [value.array for value in inputs]
    if not any(value.batched for value in inputs):
        return [Value(out, False) for out in bind(*arrays)]
    if name in _CONTROL_FLOW and (outputs := _CONTROL_FLOW[name](equation, inputs, lanes)):
        return outputs
    if name in RULES and (array := lanes.rules[name](equation, inputs, lanes.width)) is not None:
        return [Value(array, True, name in SUMS or any(value.is_sum for value in inputs))]
    axes = [value.array.ndim - 1 if value.batched else None for value in inputs]
    return [Value(jnp.moveaxis(out, 0, -1), True) for out in jax.vmap(bind, axes)(*arrays)]


def _arrays(values: Sequence[Value], batched: Sequence[bool], lanes: _Lanes) -> list[Array]:
    return [spread(v, lanes.width) if b else v.array for v, b in zip(values, batched, strict=True)]


def _depends(closed: Jaxpr | ClosedJaxpr, batched: Sequence[bool]) -> list[bool]:
    """Which outputs of a jaxpr `_evaluate` will batch, given which inputs are."""

    def within(equation: JaxprEqn, inputs: list[bool]) -> list[bool] | None:
        if equation.primitive.name == "while" and _has_one_test(equation):
            return _while_batching(equation, inputs)
        return _cond_batching(equation, inputs) if equation.primitive.name == "cond" else None

    return dependent_outputs(closed, batched, within)


def _batching(
    analyse: Callable[[JaxprEqn, list[bool]], list[bool] | None],
    equation: JaxprEqn,
    inputs: list[Value],
    lanes: _Lanes,
) -> list[bool] | None:
    """Which outputs of a loop or branch get lanes. A single lane cannot disagree with itself."""
    if lanes.width == 1:
        return [True] * len(equation.outvars)
    return analyse(equation, [value.batched for value in inputs])


def _has_one_test(equation: JaxprEqn) -> bool:
    """A loop that was itself vmapped has a test per member."""
    return not equation.params["cond_jaxpr"].out_avals[0].shape


def _while_operands(equation: JaxprEqn, items: list[T]) -> tuple[list[T], list[T], list[T]]:
    first = equation.params["cond_nconsts"]
    second = first + equation.params["body_nconsts"]
    return items[:first], items[first:second], items[second:]


def _while_batching(equation: JaxprEqn, batched: list[bool]) -> list[bool] | None:
    """Which parts of the carry get lanes; None if the lanes would stop at different times."""
    test_constants, constants, carry = _while_operands(equation, batched)
    while True:
        outputs = _depends(equation.params["body_jaxpr"], constants + carry)
        grown = [a or b for a, b in zip(carry, outputs, strict=True)]
        if grown == carry:
            (ragged,) = _depends(equation.params["cond_jaxpr"], test_constants + carry)
            return None if ragged else carry
        carry = grown


def _while(equation: JaxprEqn, inputs: list[Value], lanes: _Lanes) -> list[Value] | None:
    batched = _batching(_while_batching, equation, inputs, lanes)
    if batched is None or not _has_one_test(equation):
        return None
    test_constants, constants, start = _while_operands(equation, inputs)

    def test(carry: list[Array]) -> Array:
        values = test_constants + list(map(Value, carry, batched))
        return _evaluate(equation.params["cond_jaxpr"], values, lanes)[0].shared

    def body(carry: list[Array]) -> list[Array]:
        values = constants + list(map(Value, carry, batched))
        return _arrays(_evaluate(equation.params["body_jaxpr"], values, lanes), batched, lanes)

    return list(map(Value, lax.while_loop(test, body, _arrays(start, batched, lanes)), batched))


def _cond_batching(equation: JaxprEqn, batched: list[bool]) -> list[bool] | None:
    """Which outputs get lanes; None if the lanes would take different branches."""
    if batched[0]:
        return None
    branches = [_depends(branch, batched[1:]) for branch in equation.params["branches"]]
    return [any(flags) for flags in zip(*branches, strict=True)]


def _cond(equation: JaxprEqn, inputs: list[Value], lanes: _Lanes) -> list[Value] | None:
    batched = _batching(_cond_batching, equation, inputs, lanes)
    if batched is None:
        return None
    lanes = lanes._replace(rules=RULES_IN_BRANCHES)
    branches = [
        lambda branch=branch: _arrays(_evaluate(branch, inputs[1:], lanes), batched, lanes)
        for branch in equation.params["branches"]
    ]
    return list(map(Value, lax.switch(inputs[0].shared, branches), batched))


_CONTROL_FLOW = {"while": _while, "cond": _cond}
