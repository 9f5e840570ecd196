"""Puts a block's statements in order, lets loops share a pass, and reuses memory in place.

Every value starts with a buffer of its own, so any order of the statements that respects `after` is
right. A value takes over an older one's memory only if all that read the older one can go first.
Otherwise it keeps its own and is copied, which is slower but never wrong.
"""

import collections
import heapq
import itertools
from collections.abc import Hashable, Iterable

from gtd_jax.engine.compiler.arrays import Block, LazyArray
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.nests import (
    Branching,
    Nest,
    Statement,
    Store,
    loads_in,
    nest,
    nests_of,
)
from gtd_jax.engine.compiler.target import Costs
from gtd_jax.engine.compiler.terms import ArrayBuffer, offset_of, replaced


def schedule(
    work: dict[Block, list[LazyArray]],
    block: Block,
    layout: Layout,
    ends: dict[ArrayBuffer, ArrayBuffer],
    outputs: Iterable[ArrayBuffer] = (),
) -> list[Statement]:
    """A block's statements in order. Each key of `ends` holds its value when they are done."""
    statements: list[Statement] = []
    for array in work[block]:
        statements += (
            [_branching(array, work, layout)] if array.control else nests_of(array, layout)
        )
    latest: dict[ArrayBuffer, Statement] = {}
    for statement in statements:
        statement.after = {
            latest[buffer] for buffer in statement.reads | statement.writes if buffer in latest
        }
        latest |= dict.fromkeys(statement.writes, statement)
    if not layout.brief:
        _share_passes(statements, layout.costs)
        _drop_unread(statements, {*outputs, *ends.values()})
    unplaced = _reuse_memory(statements, ends, set(outputs), layout.copied_bytes)
    ordered = _in_order(statements)
    if all(s.points < layout.costs.overlapped for s in ordered if isinstance(s, Nest)):
        ordered = _by_depth(ordered)
    return [*ordered, *(_copy(ends[slot], slot, layout) for slot in unplaced)]


def _branching(array: LazyArray, work: dict[Block, list[LazyArray]], layout: Layout) -> Branching:
    assert array.control
    slots = {slot.buffer: slot.results for slot in array.control.slots if slot.buffer and slot.size}
    bodies = []
    for place, body in enumerate(array.control.bodies):
        ends = {slot: found for slot, results in slots.items() if (found := results[place].buffer)}
        bodies.append(schedule(work, body, layout, ends))
    selector = array.operands[0][()]
    loads = loads_in(selector).union(*(statement.loads for body in bodies for statement in body))
    return Branching(loads, set(slots), selector, bodies, array.control.repeats)


def _copy(old: ArrayBuffer, new: ArrayBuffer, layout: Layout) -> Nest:
    lanes, *shape = new.shape
    return nest(lanes, tuple(shape), 0, lambda at: Store(new, new.offset(at), old.load(at)), layout)


def _waits_for(statements: Iterable[Statement], other: Statement) -> bool:
    """Whether any of these statements does, however indirectly."""
    found: set[Statement] = set()
    waiting = list(statements)
    while waiting and other not in found:
        new = waiting.pop().after - found
        found |= new
        waiting += new
    return other in found


def _share_passes(statements: list[Statement], costs: Costs) -> None:
    """Joins nests over the same axes that touch the same entries: first a writer to its readers."""
    groups = collections.defaultdict[Hashable, list[Nest]](list)
    for statement in statements:
        if (
            isinstance(statement, Nest)
            and statement.points >= costs.shared_pass
            and not statement.copied
        ):
            whole = statement.stores[0].plain or statement.stores[0].fold
            groups[statement.extents, statement.vector, statement.width] += (
                [statement] if whole else []
            )
    joined = set[Statement]()
    for siblings, group in itertools.product((False, True), groups.values()):
        for a, b in itertools.combinations(group, 2):
            first, second = (b, a) if b in a.after else (a, b)
            if not (a in joined or b in joined) and _worth_joining(first, second, siblings, costs):
                _join(first, second, statements)
                joined.add(second)


def _worth_joining(first: Nest, second: Nest, siblings: bool, costs: Costs) -> bool:
    if first.folded and second.folded not in (0, first.folded):
        return False
    if first in second.after:  # it must read only the entry that has just been computed
        entries = {store.entry for store in first.stores if store.plain}
        if not {load for load in second.loads if load.data[0] in first.writes} <= entries:
            return False
    else:
        if not (siblings and first.folded == second.folded and first.vector is not None):
            return False
        shared = [load for load in first.loads & second.loads if load.axes >> first.vector & 1]
        if not any(costs.jam * load.data[0].size >= first.points for load in shared):
            return False
    return not (_waits_for(second.after - {first}, first) or _waits_for([first], second))


def _join(first: Nest, second: Nest, statements: list[Statement]) -> None:
    values = {store.entry: store.value for store in first.stores if store.plain}
    first.stores += [store._replace(value=replaced(store.value, values)) for store in second.stores]
    first.loads = loads_in(*(store.value for store in first.stores))
    first.writes |= second.writes
    first.after |= second.after - {first}
    first.folded = max(first.folded, second.folded)
    statements.remove(second)
    for statement in statements:
        if second in statement.after:
            statement.after = statement.after - {second} | {first}


def _drop_unread(statements: list[Statement], lasting: set[ArrayBuffer]) -> None:
    """What only its own pass reads is never written."""
    needed = lasting | {buffer for statement in statements for buffer in statement.reads}
    for statement in statements:
        if isinstance(statement, Nest) and len(statement.stores) > 1:
            statement.stores = [store for store in statement.stores if store.buffer in needed]
            statement.writes &= needed


def _reuse_memory(
    statements: list[Statement],
    ends: dict[ArrayBuffer, ArrayBuffer],
    fixed: set[ArrayBuffer],
    copied_bytes: int,
) -> list[ArrayBuffer]:
    """Sets homes. Returns the keys of `ends` whose values could not be computed in place."""
    users = collections.defaultdict(set)
    writers = collections.defaultdict(list)
    ordered = _in_order(statements)
    for statement in ordered:
        for buffer in statement.reads | statement.writes:
            users[buffer].add(statement)
        for buffer in statement.writes:
            writers[buffer].append(statement)
    heirs: dict[ArrayBuffer, ArrayBuffer] = {}
    slots = {value: slot for slot, value in ends.items()}

    def take_over(old: ArrayBuffer, new: ArrayBuffer) -> bool:
        first = writers[new][0]
        readers = users[old] - {writers[new][0]}
        if old.address and old.bytes <= copied_bytes:
            return False
        if first in users[old]:  # then each entry must be read only where it is overwritten
            stores = first.stores if isinstance(first, Nest) and old not in first.writes else []
            offsets = {store.offset for store in stores if store.buffer is new and store.plain}
            read = {offset_of(load) for load in first.loads if load.data[0] is old}
            if not offsets or read != offsets:
                return False
        if _waits_for(readers, first):
            return False
        first.after |= readers
        heirs[old] = new
        new.home = old
        return True

    for statement in ordered:  # a copy is free if the original is not needed afterwards
        old = statement.copied if isinstance(statement, Nest) else None
        if old and old not in heirs and old not in slots and (old in ends or writers[old]):
            (new,) = statement.writes
            astray = new in slots and old.memory in ends and old.memory is not slots[new]
            if not (astray or new in fixed or old in fixed):
                take_over(old, new)
    unplaced = []
    for slot in sorted(ends, key=lambda slot: -slot.size):
        old = slot
        while old in heirs:
            old = heirs[old]
        if ends[slot].memory is not slot and not take_over(old, ends[slot].memory):
            unplaced.append(slot)
    return unplaced


def _by_depth(ordered: list[Statement]) -> list[Statement]:
    """Puts independent statements side by side, so that one can run while another waits."""
    depths: dict[Statement, int] = {}
    for statement in ordered:
        depths[statement] = 1 + max(map(depths.__getitem__, statement.after), default=0)
    return sorted(ordered, key=depths.__getitem__)


def _in_order(statements: list[Statement]) -> list[Statement]:
    """As near to the order given as `after` allows."""
    missing = [len(statement.after) for statement in statements]
    waiting = collections.defaultdict(list)
    for place, statement in enumerate(statements):
        for other in statement.after:
            waiting[other].append(place)
    ready = [place for place, count in enumerate(missing) if not count]
    done = []
    while ready:
        done.append(statements[heapq.heappop(ready)])
        for place in waiting[done[-1]]:
            missing[place] -= 1
            if not missing[place]:
                heapq.heappush(ready, place)
    assert len(done) == len(statements), "the statements wait for each other"
    return done
