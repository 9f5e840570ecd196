"""What a step does, read from its jaxpr, so that a back end can plan before it compiles."""

import functools
import math
from typing import NamedTuple

from jax.extend.core import JaxprEqn, jaxprs_in_params

from gtd_jax.engine.compiler import functions
from gtd_jax.engine.program import ALL_AXES, Axes, Program, Variation
from gtd_jax.tracing import dependence
from gtd_jax.tracing.jaxprs import shape_of

_FREE = {"broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "stop_gradient", "copy"}
_LOOKUPS = {"dynamic_slice", "gather"}
_LIVE: Axes = 1 << 3  # marks what depends on whether the run is over


class Operation(NamedTuple):
    """Of one step.

    Attributes:
        shape: What it goes through.
        axes: Along which it varies.
        place_axes: Along which the place that it reads or writes varies, if it has one.
        sums: How many results it reduces to.
        each: Instructions for an entry.
        repeats: How often a step does it.
        masks: Along which it only holds some runs still while others go on, or 0. It is not needed
            unless the lanes differ along those.
        in_branch: Some steps may skip it.
    """

    shape: tuple[int, ...]
    axes: Axes
    place_axes: Axes | None
    sums: int
    each: float
    repeats: int
    masks: Axes
    in_branch: bool = False

    @property
    def entries(self) -> int:
        return math.prod(self.shape)


def operations(program: Program, varies: Variation) -> list[Operation]:
    """Those of a step."""
    found: list[Operation] = []

    def visit(
        equation: JaxprEqn, marks: list[Axes], repeats: int = 1, in_branch: bool = False
    ) -> None:
        name = equation.primitive.name
        axes = dependence.union(marks)
        if name in ("scan", "while", "cond"):
            times = repeats * (1 if name == "cond" else equation.params.get("length", 4))
            inside = functools.partial(visit, repeats=times, in_branch=in_branch or name == "cond")
            for inner in jaxprs_in_params(equation.params):
                dependence.of_outputs(inner, [axes] * len(inner.invars), inside)
            if name == "cond" and (disagreeing := marks[0] & ALL_AXES):
                selections = (shape_of(var).shape for var in equation.outvars)
                found.extend(
                    Operation(shape, axes, None, 0, 2, repeats, disagreeing, in_branch)
                    for shape in selections
                )
        elif name not in _FREE and equation.outvars:
            is_mask = name == "select_n" and marks[0] & _LIVE
            masks = (varies.done or _LIVE) if is_mask else 0
            operation = _operation(equation, marks)
            found.append(operation._replace(repeats=repeats, masks=masks, in_branch=in_branch))

    marks = [*varies.inputs, *varies.carry, varies.key, varies.done | _LIVE]
    dependence.of_outputs(program.step, marks, visit)
    return found


def tables(program: Program) -> list[bool]:
    """For each input, whether a step looks something up in it, or in what is made from it."""
    found: list[int] = []

    def visit(equation: JaxprEqn, marks: list[int]) -> None:
        if equation.primitive.name in _LOOKUPS or any(jaxprs_in_params(equation.params)):
            found.extend(marks[:1] if equation.primitive.name in _LOOKUPS else marks)

    bits = [1 << number for number in range(len(program.inputs))]
    dependence.of_outputs(program.step, [*bits, *[0] * (len(program.carry) + 2)], visit)
    return [bool(dependence.union(found) & bit) for bit in bits]


def _operation(equation: JaxprEqn, marks: list[Axes]) -> Operation:
    name = equation.primitive.name
    shapes: list[tuple[int, ...]] = [getattr(var.aval, "shape", ()) for var in equation.invars]
    out = shape_of(equation.outvars[0]).shape
    axes = dependence.union(marks)
    plain = Operation(out, axes, None, 0, 1, 1, 0)
    if name in _LOOKUPS:
        return plain._replace(place_axes=dependence.union(marks[1:]), each=0.5)
    if name == "dynamic_update_slice":
        return plain._replace(shape=shapes[1], place_axes=dependence.union(marks[2:]))
    if name.startswith("scatter"):
        return plain._replace(shape=shapes[2], place_axes=marks[1], each=3)
    if name == "dot_general":
        summed = tuple(shapes[0][axis] for axis in equation.params["dimension_numbers"][0][0])
        return plain._replace(shape=(*out, *summed), sums=math.prod(out) if summed else 0)
    if name == "conv_general_dilated":
        return plain._replace(shape=(*out, math.prod(shapes[1]) // max(shapes[1][-1], 1)))
    if name.startswith(("reduce_", "arg")) and name != "reduce_precision":
        return plain._replace(shape=shapes[0], sums=math.prod(out))
    if name.startswith("random_") and name not in ("random_wrap", "random_unwrap"):
        return plain._replace(each=100)
    return plain._replace(each=15) if name in functions.FUNCTIONS else plain
