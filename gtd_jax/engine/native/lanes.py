"""Chooses which runs go through a step together, by counting the step's instructions."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import JaxprEqn, jaxprs_in_params

from gtd_jax.engine.native import functions
from gtd_jax.engine.program import Axes, Program, Variation
from gtd_jax.tracing import dependence
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.jaxprs import shape_of

_CACHES = 2**15, 2**19, 2**23  # bytes. Each that is overflowed makes a pass dearer
_FREE = {"broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "stop_gradient", "copy"}
_LOOKUPS = {"dynamic_slice", "gather"}
_LIVE: Axes = 1 << 3  # marks what depends on whether the run is over
_WITHOUT_SHUFFLES = 0.85  # what an instruction costs where no number ever changes its lane
_LATENCY = 8  # instructions that could have run while a lone sum was waited for


class Lanes(NamedTuple):
    """So many runs along one axis of the grid. See `Target.lanes_last`."""

    axis: int = 2
    size: int = 1
    last: bool = False


class Operation(NamedTuple):
    """Of one step.

    Attributes:
        shape: What it goes through.
        axes: Along which it varies.
        place_axes: Along which the place that it reads or writes varies, if it has one.
        sums: How many results it reduces to.
        each: Instructions for an entry.
        repeats: How often a step does it.
        masks: It only holds a finished run still.
    """

    shape: tuple[int, ...]
    axes: Axes
    place_axes: Axes | None
    sums: int
    each: float
    repeats: int
    masks: bool


def operations(program: Program, varies: Variation) -> list[Operation]:
    """Those of a step, but for its branches."""
    found: list[Operation] = []

    def visit(equation: JaxprEqn, marks: list[Axes], repeats: int = 1) -> None:
        name, axes = equation.primitive.name, dependence.union(marks)
        if name in ("scan", "while"):
            times = repeats * equation.params.get("length", 4)
            for inner in jaxprs_in_params(equation.params):
                repeated = functools.partial(visit, repeats=times)
                dependence.of_outputs(inner, [axes] * len(inner.invars), repeated)
        elif name not in _FREE and name != "cond" and equation.outvars:
            masks = name == "select_n" and bool(marks[0] & _LIVE)
            found.append(_operation(equation, marks)._replace(repeats=repeats, masks=masks))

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
    out, axes = shape_of(equation.outvars[0]).shape, dependence.union(marks)
    plain = Operation(out, axes, None, 0, 1, 1, False)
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


def _instructions(operation: Operation, lanes: Lanes, width: int) -> float:
    shape, entries = operation.shape, math.prod(operation.shape)
    row = max(shape, key=lambda n: min(n, width), default=1) or 1
    alone = (
        operation.each * entries / row * math.ceil(row / width) + min(operation.sums, _LATENCY) * 3
    )
    if operation.place_axes is not None and len(shape) < 2 and operation.each > 1:
        alone = operation.each * entries  # a scatter goes entry by entry
    if lanes.size == 1 or not operation.axes >> lanes.axis & 1:
        return alone + _LATENCY * (operation.sums > 0 and lanes.size == 1)
    if (operation.place_axes or 0) >> lanes.axis & 1 and (lanes.last or entries < width):
        return (operation.each + 1) * entries * lanes.size
    if lanes.last:
        return _WITHOUT_SHUFFLES * operation.each * entries * lanes.size / width
    return alone * (0.75 * lanes.size if entries > 1 else 1)


def choose(
    program: Program, varies: Variation, shape: tuple[int, ...], workers: int, width: int
) -> tuple[Lanes, float]:
    """The lanes with which the last worker should finish first, and a run's cost for a step."""
    steps = operations(program, varies)

    def group_cost(lanes: Lanes) -> float:
        in_lockstep = lanes.size > 1 and varies.done >> lanes.axis & 1
        pairs = zip(program.carry, varies.carry, strict=True)
        held = sum(
            bytes_of(leaf) * (lanes.size if axes >> lanes.axis & 1 else 1) for leaf, axes in pairs
        )
        slowdown = 1.4 ** sum(held > cache for cache in _CACHES)
        return sum(
            _instructions(op, lanes, width)
            * op.repeats
            * (slowdown if math.prod(op.shape) > 8 else 1)
            for op in steps
            if in_lockstep or not op.masks
        )

    def duration(lanes: Lanes) -> float:
        groups = math.prod(shape) // shape[lanes.axis] * math.ceil(shape[lanes.axis] / lanes.size)
        return math.ceil(groups / workers) * group_cost(lanes)

    best = min(_candidates(shape, width), key=duration)
    return best, group_cost(best) / best.size


def _candidates(shape: tuple[int, ...], width: int) -> Iterator[Lanes]:
    yield Lanes()
    for axis in 2, 1, 0:
        if (runs := shape[axis]) > 1:
            yield from (Lanes(axis, count) for count in (2, 3, 4) if count <= runs)
            registers = math.ceil(runs / width)
            parts = {math.ceil(registers / math.ceil(registers / most)) for most in (1, 2, 4, 6)}
            yield from (Lanes(axis, width * part, True) for part in sorted(parts))
