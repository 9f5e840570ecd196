"""Finds the statements before which the threads of a team must wait for each other."""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from gtd_jax.engine.compiler.nests import Branching, Nest, Statement
from gtd_jax.engine.compiler.targets.teams.placement import Placement
from gtd_jax.engine.compiler.targets.teams.spans import ByteRange
from gtd_jax.engine.compiler.terms import ArrayBuffer


class Uses(NamedTuple):
    """Of the memory that the threads have in common."""

    read: frozenset[ByteRange] = frozenset()
    written: frozenset[ByteRange] = frozenset()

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
        before: The statements that begin with one.
        before_selector: The branchings that have one whenever they read their selector.
    """

    def __init__(self, statements: list[Statement], placement: Placement) -> None:
        self.before: set[Statement] = set()
        self.before_selector: set[Statement] = set()
        self._placement = placement
        self._written = {buffer.memory for nest in placement.partitions for buffer in nest.writes}
        self._written.update(placement.exchanges.values())
        self._follow(statements, Uses())

    def _spans(self, buffers: Iterable[ArrayBuffer]) -> frozenset[ByteRange]:
        memories = {buffer.memory for buffer in buffers} & self._written
        return frozenset(filter(None, (_span(memory, self._placement) for memory in memories)))

    def _follow(self, statements: list[Statement], pending: Uses) -> Uses:
        """From the uses since the last barrier before these statements, to those after them."""
        for statement in statements:
            read = self._spans(load.data[0] for load in statement.own_loads)
            if isinstance(statement, Branching):
                pending = self._branching(statement, Uses(read), pending)
            elif isinstance(statement, Nest) and statement in self._placement.exchanges:
                exchange = self._spans([self._placement.exchanges[statement]])
                _after(
                    statement,
                    Uses(read, self._spans(statement.writes) | exchange),
                    pending,
                    self.before,
                )
                results = self._spans(store.buffer for store in statement.stores if store.fold)
                pending = Uses(exchange, results)  # the exchange has a barrier of its own
            else:
                pending = _after(
                    statement, Uses(read, self._spans(statement.writes)), pending, self.before
                )
        return pending

    def _branching(self, statement: Branching, selector: Uses, pending: Uses) -> Uses:
        if statement.repeats and any(pending):  # one barrier before a loop spares one in each round
            self.before.add(statement)
            pending = Uses()
        while True:
            chosen = _after(statement, selector, pending, self.before_selector)
            ends = functools.reduce(
                Uses.plus, [self._follow(body, chosen) for body in statement.bodies]
            )
            if not statement.repeats:
                return ends
            if pending.plus(ends) == pending:
                return chosen
            pending = pending.plus(ends)


def _after(statement: Statement, uses: Uses, pending: Uses, waiting: set[Statement]) -> Uses:
    """The uses since the last barrier. The statement joins those `waiting` if it needs one."""
    if statement in waiting or uses.races_with(pending):
        waiting.add(statement)
        return uses
    return pending.plus(uses)


def _span(memory: ArrayBuffer, placement: Placement) -> ByteRange | None:
    if memory.address:
        number, offset = memory.address
        return ByteRange(f"%a{number}", offset, offset + memory.bytes)
    return placement.spans.get(memory)
