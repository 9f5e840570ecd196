"""Lays out the arrays that are not in registers. The busiest get the shared memory."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from gtd_jax.engine.compiler.nests import Branching, Nest, Statement
from gtd_jax.engine.compiler.terms import ArrayBuffer

ALIGNMENT = 16  # bytes, of the widest load
_ROUNDS = 8  # that a loop is taken to run
_Lifetimes: TypeAlias = dict[ArrayBuffer, range]


class ByteRange(NamedTuple):
    """Some bytes behind one of the kernel's pointers."""

    pointer: str
    start: int
    end: int

    def meets(self, other: "ByteRange") -> bool:
        return self.pointer == other.pointer and self.start < other.end and other.start < self.end


def memories(buffers: Iterable[ArrayBuffer]) -> list[ArrayBuffer]:
    return list(dict.fromkeys(buffer.memory for buffer in buffers))


def spans(
    arrays: list[ArrayBuffer],
    exchanges: Mapping[Statement, ArrayBuffer],
    statements: list[Statement],
    room: int,
) -> dict[ArrayBuffer, ByteRange]:
    """In `room` bytes of shared memory, or else in global memory.

    Arrays that are never alive together may overlap.
    """
    lives = _lifetimes(statements, exchanges)
    uses = _uses(statements)
    by_use = [*exchanges.values(), *sorted(arrays, key=lambda array: array.bytes / uses[array])]
    busiest = _fitting(by_use, lives, room)

    def turn(array: ArrayBuffer) -> tuple[bool, bool, int]:
        """Small and long-lived arrays go first, which leaves few gaps."""
        return array not in busiest, array.bytes > room // 8, -len(lives[array])

    placed: dict[ArrayBuffer, ByteRange] = {}
    for array in sorted([*arrays, *exchanges.values()], key=turn):
        life = lives[array]
        taken = sorted(
            span
            for other, span in placed.items()
            if lives[other].start < life.stop and life.start < lives[other].stop
        )
        shared = _first_gap("%shared", array.bytes, taken)
        placed[array] = shared if shared.end <= room else _first_gap("%scratch", array.bytes, taken)
    return placed


def _lifetimes(
    statements: list[Statement], exchanges: Mapping[Statement, ArrayBuffer]
) -> _Lifetimes:
    """From the first use of each array to its last. Any that enters a loop outlives it."""
    lives: _Lifetimes = {}
    clock = itertools.count()

    def visit(statement: Statement) -> None:
        now = next(clock)
        exchange = [exchanges[statement]] if statement in exchanges else []
        for memory in memories([*statement.own_buffers, *exchange]):
            lives[memory] = range(lives[memory].start if memory in lives else now, now + 1)
        if isinstance(statement, Branching):
            for inner in itertools.chain(*statement.bodies):
                visit(inner)
            end = next(clock)
            for memory, life in lives.items() if statement.repeats else ():
                if life.start <= now < life.stop:
                    lives[memory] = range(life.start, end)

    for statement in statements:
        visit(statement)
    return lives


def _uses(statements: Iterable[Statement]) -> collections.Counter[ArrayBuffer]:
    """Roughly how many entries of each array are read or written."""
    uses = collections.Counter[ArrayBuffer]()
    for statement in statements:
        points = statement.points if isinstance(statement, Nest) else 1
        uses.update(dict.fromkeys(memories(statement.own_buffers), points))
        if isinstance(statement, Branching):
            rounds = _ROUNDS if statement.repeats else 1
            for memory, count in _uses(itertools.chain(*statement.bodies)).items():
                uses[memory] += rounds * count
    return uses


def _fitting(arrays: list[ArrayBuffer], lives: _Lifetimes, room: int) -> set[ArrayBuffer]:
    """Those for which there is room all their lives, if the earlier ones choose first."""
    taken = np.zeros(max((life.stop for life in lives.values()), default=0), int)
    fitting = set()
    for array in arrays:
        during = taken[lives[array].start : lives[array].stop]
        if during.max() + array.bytes + ALIGNMENT <= room:
            during += array.bytes + ALIGNMENT
            fitting.add(array)
    return fitting


def _first_gap(pointer: str, size: int, taken: list[ByteRange]) -> ByteRange:
    """`taken` is sorted."""
    start = 0
    size = size + -size % ALIGNMENT
    for span in taken:
        if span.meets(ByteRange(pointer, start, start + size)):
            start = span.end
    return ByteRange(pointer, start, start + size)
