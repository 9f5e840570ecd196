"""Finds the tasks before which the threads of a team must wait for each other."""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from gtd_jax.engine.compiler.nests import Branching, Nest, Task
from gtd_jax.engine.compiler.targets.teams.placement import Placement, Span
from gtd_jax.engine.compiler.terms import Buffer


class Uses(NamedTuple):
    """Of the memory that the threads have in common."""

    read: frozenset[Span] = frozenset()
    written: frozenset[Span] = frozenset()

    def plus(self, other: "Uses") -> "Uses":
        return Uses(self.read | other.read, self.written | other.written)

    def races_with(self, other: "Uses") -> bool:
        pairs = itertools.chain(
            itertools.product(self.written, other.read | other.written),
            itertools.product(self.read, other.written),
        )
        return any(ours.meets(theirs) for ours, theirs in pairs)


class Barriers:
    """Each stands before a use of memory that would race with one since the last barrier.

    Attributes:
        before: The tasks that begin with one.
        before_selector: The branchings that have one whenever they read their selector.
    """

    def __init__(self, tasks: list[Task], placement: Placement) -> None:
        self.before: set[Task] = set()
        self.before_selector: set[Task] = set()
        self._placement = placement
        self._written = {buffer.memory for nest in placement.partitions for buffer in nest.writes}
        self._written.update(placement.exchanges.values())
        self._follow(tasks, Uses())

    def _spans(self, buffers: Iterable[Buffer]) -> frozenset[Span]:
        memories = {buffer.memory for buffer in buffers} & self._written
        return frozenset(filter(None, (_span(memory, self._placement) for memory in memories)))

    def _follow(self, tasks: list[Task], pending: Uses) -> Uses:
        """From the uses since the last barrier before these tasks, to those after them."""
        for task in tasks:
            read = self._spans(load.data[0] for load in task.own_loads)
            if isinstance(task, Branching):
                pending = self._branching(task, Uses(read), pending)
            elif isinstance(task, Nest) and task in self._placement.exchanges:
                exchange = self._spans([self._placement.exchanges[task]])
                _after(task, Uses(read, self._spans(task.writes) | exchange), pending, self.before)
                results = self._spans(store.buffer for store in task.stores if store.fold)
                pending = Uses(exchange, results)  # the exchange has a barrier of its own
            else:
                pending = _after(task, Uses(read, self._spans(task.writes)), pending, self.before)
        return pending

    def _branching(self, task: Branching, selector: Uses, pending: Uses) -> Uses:
        if task.repeats and any(pending):  # one barrier before a loop spares one in each round
            self.before.add(task)
            pending = Uses()
        while True:
            chosen = _after(task, selector, pending, self.before_selector)
            ends = functools.reduce(Uses.plus, [self._follow(body, chosen) for body in task.bodies])
            if not task.repeats:
                return ends
            if pending.plus(ends) == pending:
                return chosen
            pending = pending.plus(ends)


def _after(task: Task, uses: Uses, pending: Uses, waiting: set[Task]) -> Uses:
    """The uses since the last barrier. The task joins those `waiting` if it needs one."""
    if task in waiting or uses.races_with(pending):
        waiting.add(task)
        return uses
    return pending.plus(uses)


def _span(memory: Buffer, placement: Placement) -> Span | None:
    if memory.address:
        number, offset = memory.address
        return Span(f"%a{number}", offset, offset + memory.bytes)
    return placement.spans.get(memory)
