"""Chooses which arrays get memory, and how each is laid out. All others stay lazy."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr

from gtd_jax.engine.native.arrays import DEAR, TOP, Array, Block
from gtd_jax.engine.native.terms import Buffer, Shape, row_major
from gtd_jax.tracing.jaxprs import equations, shape_of

JAM = 4  # so many rows are unrolled side by side, and what they share is then computed once
_WIDE = 64  # entries, from which a pass of its own costs more than a few repeated operations
_DEEPEST = 40  # lazy arrays in a chain, each of which takes some of Python's stack


class Target(NamedTuple):
    """What code is written for.

    Attributes:
        width: How many numbers a vector register holds.
        lanes: How many runs go through a step together.
        lanes_last: A register holds one number of each of several runs. Otherwise it holds several
            numbers of one run.
        brief: The code runs too seldom to be worth unrolling.
        last_axes: For some shapes, the axis along which entries are to be neighbours.
    """

    width: int
    lanes: int = 1
    lanes_last: bool = False
    brief: bool = False
    last_axes: tuple[tuple[Shape, int], ...] = ()

    def buffer(self, shape: Shape, dtype: np.dtype, batched: bool, dense: bool = False) -> Buffer:
        lanes, shape = self.lanes if batched else 1, tuple(map(int, shape))
        if batched and self.lanes_last:
            return Buffer((lanes, *shape), dtype, (1, *row_major((*shape, lanes))[:-1]))
        if dense or not shape:
            return Buffer((lanes, *shape), dtype, row_major((lanes, *shape)))
        last = self.last_axis(shape)  # its rows start on whole registers
        row = shape[last] + (-shape[last] % self.width if shape[last] > self.width else 0)
        roomy = (lanes, *shape[:last], row, *shape[last + 1 :])
        return Buffer((lanes, *shape), dtype, strides_with_last(roomy, last + 1))

    def last_axis(self, shape: Shape) -> int:
        """The one that fills a register best, unless `last_axes` says otherwise."""
        best = max(range(len(shape)), key=lambda axis: (min(shape[axis], self.width), axis))
        return dict(self.last_axes).get(tuple(shape), best)

    def for_lookups_in(self, jaxpr: Jaxpr) -> "Target":
        """Lays out arrays so that a gather or a scatter moves whole registers, where it can.

        A horde's weights are [predictions, features], and sparse features pick whole columns.
        """
        chosen: dict[Shape, int] = {}
        for equation in equations(jaxpr):
            if (name := equation.primitive.name) != "gather" and not name.startswith("scatter"):
                continue
            window, collapsed, started, *_ = equation.params["dimension_numbers"]
            moved = equation.outvars[0] if name == "gather" else equation.invars[2]
            table, part = shape_of(equation.invars[0]).shape, shape_of(moved).shape
            picks_columns = len(table) == 2 and len(window) == 1 and started == collapsed == (1,)
            if picks_columns and part[window[0]] >= self.width:
                chosen |= {table: 0, part: window[0]}
        return self._replace(last_axes=tuple(chosen.items()))

    def entries(self, array: Array) -> int:
        return array.size * (self.lanes if array.batched else 1)


def strides_with_last(shape: Shape, axis: int) -> Shape:
    """Row-major, but for one axis along which entries are neighbours."""
    axis %= len(shape)
    *outer, _ = row_major((*shape[:axis], *shape[axis + 1 :], shape[axis]))
    return (*outer[:axis], 1, *outer[axis:])


def _live(outputs: Sequence[Array]) -> list[Array]:
    found, waiting = set(outputs), list(outputs)
    while waiting:
        array = waiting.pop()
        new = {*array.operands, *array.results} - found
        found |= new
        waiting += new
    return sorted(found, key=lambda array: array.serial)


def _too_dear(array: Array, cost: int, users: list[Array], target: Target) -> bool:
    """Whether it is better stored than computed wherever it is read."""
    if cost > 8 * DEAR or (cost > 1 and len(users) > 1):
        return True
    entries = target.entries(array)
    repeats = JAM if entries >= _WIDE and cost < DEAR and not target.lanes_last else 1
    return cost > 0 and any(
        user.block is not array.block
        or (target.entries(user) > repeats * entries and not user.patches)  # a broadcast repeats it
        or (user.patches and user.element and array is not user.operands[0])  # it may read the base
        for user in users
    )


def _lookup_cost(array: Array, target: Target) -> int:
    """A whole row of a table is read where it lies. Single entries are fetched one by one."""
    table, *places = array.operands
    by_lane = target.lanes_last and any(place.batched for place in places)
    single = by_lane or any(place.size >= array.size > 1 for place in places)
    # A late read of a carry would keep it from being updated in place.
    early = table.block is not TOP and JAM * array.size <= table.size
    return 9 * DEAR if early else 2 if single else 0


def store(outputs: Sequence[Array], target: Target) -> dict[Block, list[Array]]:
    """Gives out buffers. Returns what each block writes, in an order that works."""
    arrays, users = _live(outputs), collections.defaultdict(list)
    for array in arrays:
        for operand in set(array.operands):
            users[operand].append(array)
    costs, depths, work = dict[Array, int](), dict[Array, int](), collections.defaultdict(list)
    for array in arrays:
        lazy = [operand for operand in set(array.operands) if operand in costs]
        cost = array.cost + sum(costs[operand] for operand in lazy)
        cost += _lookup_cost(array, target) if array.indexed else 0
        depth = 1 + max((depths[operand] for operand in lazy), default=0)
        needed = array.stored or array.fold or array.patches or array.results or depth > _DEEPEST
        if not (array.buffer or array.control) and (
            needed or _too_dear(array, cost, users[array], target)
        ):
            array.buffer = target.buffer(array.shape, array.dtype, bool(array.batched), array.dense)
        if array.buffer or array.control:
            work[array.block].append(array)
        else:
            costs[array], depths[array] = cost, depth
    return work
