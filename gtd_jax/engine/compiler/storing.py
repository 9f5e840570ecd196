"""Chooses which arrays get memory. All others stay lazy."""

import collections
from collections.abc import Sequence

from gtd_jax.engine.compiler.arrays import DEAR, TOP, Block, LazyArray
from gtd_jax.engine.compiler.layout import Layout

_DEEPEST = 40  # lazy arrays in a chain, each of which takes some of Python's stack


def _live(outputs: Sequence[LazyArray]) -> list[LazyArray]:
    found = set(outputs)
    waiting = list(outputs)
    while waiting:
        array = waiting.pop()
        new = {*array.operands, *array.results} - found
        found |= new
        waiting += new
    return sorted(found, key=lambda array: array.serial)


def _too_dear(array: LazyArray, cost: int, users: list[LazyArray], layout: Layout) -> bool:
    """Whether it is better stored than computed wherever it is read."""
    if cost > 8 * DEAR or (cost > 1 and len(users) > 1):
        return True
    entries = layout.entries(array)
    jammed = entries >= layout.costs.own_pass and cost < DEAR and not layout.lanes_last
    repeats = layout.costs.jam if jammed else 1
    return cost > 0 and any(
        user.block is not array.block
        or (layout.entries(user) > repeats * entries and not user.patches)  # a broadcast repeats it
        or (user.patches and user.element and array is not user.operands[0])  # it may read the base
        for user in users
    )


def _lookup_cost(array: LazyArray, layout: Layout) -> int:
    """A whole row of a table is read where it lies. Single entries are fetched one by one."""
    table, *places = array.operands
    by_lane = layout.lanes_last and any(place.batched for place in places)
    single = by_lane or any(place.size >= array.size > 1 for place in places)
    # A late read of a carry would keep it from being updated in place.
    early = table.block is not TOP and layout.costs.jam * array.size <= table.size
    return 9 * DEAR if early else 2 if single else 0


def store(outputs: Sequence[LazyArray], layout: Layout) -> dict[Block, list[LazyArray]]:
    """Gives out buffers. Returns what each block writes, in an order that works."""
    arrays = _live(outputs)
    users = collections.defaultdict(list)
    for array in arrays:
        for operand in set(array.operands):
            users[operand].append(array)
    costs: dict[LazyArray, int] = {}
    depths: dict[LazyArray, int] = {}
    work = collections.defaultdict(list)
    for array in arrays:
        lazy = [operand for operand in set(array.operands) if operand in costs]
        cost = array.cost + sum(costs[operand] for operand in lazy)
        cost += _lookup_cost(array, layout) if array.indexed else 0
        depth = 1 + max((depths[operand] for operand in lazy), default=0)
        needed = array.stored or array.fold or array.patches or array.results or depth > _DEEPEST
        if not (array.buffer or array.control) and (
            needed or _too_dear(array, cost, users[array], layout)
        ):
            array.buffer = layout.buffer(array.shape, array.dtype, bool(array.batched), array.dense)
        if array.buffer or array.control:
            work[array.block].append(array)
        else:
            costs[array] = cost
            depths[array] = depth
    return work
