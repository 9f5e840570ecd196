"""Which results of a jaxpr are computed from which inputs.

Each input has a mark, an integer with a bit for each source that it depends on. A result gets the
union of the marks that can reach it.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from gtd_jax.tracing.batching import any_in_batch_p
from gtd_jax.tracing.jaxprs import callee, opened
from gtd_jax.tracing.types import Tree

Visitor: TypeAlias = Callable[[JaxprEqn, list[int]], object]


def scan_layout(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many are carries."""
    if "ft_in" in equation.params:  # from jax 0.12
        constants, carries, _ = map(len, equation.params["ft_in"].unpack())
        return constants, carries
    return equation.params["num_consts"], equation.params["num_carry"]


def of_outputs(
    closed: Jaxpr | ClosedJaxpr, marks: Sequence[int], visit: Visitor | None = None
) -> list[int]:
    """The marks of a jaxpr's outputs. `visit` sees each equation with those of its inputs.

    Calls give way to their contents.
    """
    jaxpr, _ = opened(closed)
    known = dict(zip(jaxpr.invars, marks, strict=True))
    for equation in jaxpr.eqns:
        inputs = [0 if isinstance(var, Literal) else known.get(var, 0) for var in equation.invars]
        if (inner := callee(equation)) is not None:
            if visit or any(inputs):
                known.update(zip(equation.outvars, of_outputs(inner, inputs, visit), strict=True))
            continue
        if visit:
            visit(equation, inputs)
        if any(inputs):
            known.update(zip(equation.outvars, of_equation(equation, inputs), strict=True))
    return [0 if isinstance(var, Literal) else known.get(var, 0) for var in jaxpr.outvars]


def depends_on(function: Callable[..., Tree], argument: Tree, *others: Tree) -> bool:
    """Whether any result of `function` is computed from its first argument."""
    closed = jax.make_jaxpr(function)(argument, *others)
    marks = [1] * len(jax.tree.leaves(argument)) + [0] * len(jax.tree.leaves(others))
    return any(of_outputs(closed, marks))


def of_equation(equation: JaxprEqn, marks: Sequence[int]) -> list[int]:
    """The marks of its outputs. Loops and branches are followed, and all else mixes its inputs."""
    name = equation.primitive.name
    params = equation.params
    if equation.primitive is any_in_batch_p:  # the same for all that are batched together
        return [0]
    if name == "cond":
        branches = [of_outputs(branch, marks[1:]) for branch in params["branches"]]
        return [union([marks[0], *outputs]) for outputs in zip(*branches, strict=True)]
    if name == "while":
        tested = params["cond_nconsts"]
        fixed = params["cond_nconsts"] + params["body_nconsts"]

        def iteration(carry: list[int]) -> list[int]:
            (test,) = of_outputs(params["cond_jaxpr"], [*marks[:tested], *carry])
            return [
                m | test for m in of_outputs(params["body_jaxpr"], [*marks[tested:fixed], *carry])
            ]

        return in_the_long_run(iteration, marks[fixed:])
    if name == "scan":
        constants, carries = scan_layout(equation)
        fixed_marks = marks[:constants]
        rows = marks[constants + carries :]
        return in_the_long_run(
            lambda carry: of_outputs(params["jaxpr"], [*fixed_marks, *carry, *rows]),
            marks[constants : constants + carries],
        )
    return [union(marks)] * len(equation.outvars)


def in_the_long_run(step: Callable[[list[int]], list[int]], start: Sequence[int]) -> list[int]:
    """The marks of a loop's carries after any number of steps, and of a step's further outputs."""
    carry = list(start)
    while True:
        outputs = step(carry)
        grown = [old | new for old, new in zip(carry, outputs, strict=False)]
        if grown == carry:
            return [*carry, *outputs[len(carry) :]]
        carry = grown


def union(marks: Sequence[int]) -> int:
    return functools.reduce(operator.or_, marks, 0)
