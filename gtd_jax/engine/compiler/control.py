"""Loops and branches over lazy arrays, also where the lanes disagree."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from gtd_jax.engine.compiler import scalars
from gtd_jax.engine.compiler.arrays import (
    Block,
    Control,
    LazyArray,
    Type,
    copy,
    full,
    pointwise,
    spread,
)
from gtd_jax.engine.compiler.reductions import reduced
from gtd_jax.engine.compiler.terms import BOOL, Index, Term

Body: TypeAlias = Callable[[Sequence[LazyArray], Block], Sequence[LazyArray]]
_FEW = 64  # entries, which are cheap to copy


def in_any_lane(flag: LazyArray, lanes: int) -> LazyArray:
    if not flag.batched:
        return flag
    stored = copy(flag, stored=True)

    def element(index: Index) -> Term:
        assert stored.buffer
        return stored.buffer.load((), lane=index[0])

    return reduced("or", LazyArray((lanes,), BOOL, (stored,), element, batched=False), [0])


def _chosen(flag: LazyArray, yes: Sequence[LazyArray], no: Sequence[LazyArray]) -> list[LazyArray]:
    return [
        pointwise(new.type, scalars.where, spread(flag, new.shape, ()), new, old)
        for new, old in zip(yes, no, strict=True)
    ]


def loop(
    start: Sequence[LazyArray],
    batched: Sequence[bool],
    test: Body,
    step: Body,
    block: Block,
    lanes: int,
) -> list[LazyArray]:
    """The carries after the last step. A lane whose test has failed holds still.

    The test's answer is one more carry, so that a loop has only one block.
    """
    body = Block(block.depth + 1)
    (first,) = test(start, block)
    slots = [copy(x, block=block, batched=flag) for x, flag in zip(start, batched, strict=True)]
    old = [copy(slot, block=body) for slot in slots]
    new = step(old, body)
    (running,) = test(old, body)
    new = _chosen(running, new, old) if running.batched else new
    slots.insert(0, copy(in_any_lane(first, lanes), block=block))
    results = {body: [in_any_lane(test(new, body)[0], lanes), *new]}
    return _after(slots[0], slots, results, block, repeats=True)[1:]


def switch(
    which: LazyArray, branches: Sequence[Body], inputs: Sequence[LazyArray], block: Block
) -> list[LazyArray]:
    """The outputs of the branch with that number, in which all lanes agree."""
    held = [copy(x, block=block) for x in inputs]
    results = {}
    for branch in branches:
        body = Block(block.depth + 1)  # the copies keep a branch's work inside it
        results[body] = branch([copy(x, block=body) for x in held], body)
    slots = []
    for outputs in zip(*results.values(), strict=True):
        shape, dtype = outputs[0].type
        batched = any(x.batched for x in outputs)
        # A large output that a branch has left as it was, or has only patched, is updated in place.
        sources = (_source(x, held) for x in outputs if x.size > _FEW)
        slot = next((x for x in sources if x and x.batched == batched and x not in slots), None)
        slots.append(slot or LazyArray(shape, dtype, block=block, batched=batched))
    return _after(which, slots, results, block, repeats=False)


def _source(x: LazyArray, candidates: Sequence[LazyArray]) -> LazyArray | None:
    """The candidate that an array is a copy of, but for some patches."""
    while x not in candidates:
        if x.cost or not x.operands or x.operands[0].type != x.type:
            return None
        x = x.operands[0]
    return x


def switch_by_lane(
    which: LazyArray,
    branches: Sequence[Body],
    inputs: Sequence[LazyArray],
    outs: Sequence[Type],
    block: Block,
    lanes: int,
) -> list[LazyArray]:
    """Where lanes disagree, a branch runs for all of them if any needs it."""
    outputs = nothing = [full(out, 0) for out in outs]
    for number, branch in enumerate(branches):
        taken = pointwise(Type((), BOOL), scalars.eq, which, full(which.type, number))
        found = switch(in_any_lane(taken, lanes), [lambda *_: nothing, branch], inputs, block)
        outputs = _chosen(taken, found, outputs) if number else found
    return outputs


def _after(
    selector: LazyArray,
    slots: list[LazyArray],
    results: Mapping[Block, Sequence[LazyArray]],
    block: Block,
    repeats: bool,
) -> list[LazyArray]:
    """What the slots hold afterwards. One that nothing reads is never computed."""
    for place, slot in enumerate(slots):
        assert slot.batched or not any(outputs[place].batched for outputs in results.values())
        slot.results = [
            copy(outputs[place], block=body, batched=slot.batched, stored=True)
            for body, outputs in results.items()
        ]
    whole = LazyArray(
        (), BOOL, (selector,), control=Control([*results], repeats, slots), block=block
    )
    return [LazyArray(*slot.type, (slot, whole), slot.__getitem__) for slot in slots]
