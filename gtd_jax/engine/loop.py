"""What the engine runs, and how one run takes its steps in JAX."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from gtd_jax.numerics.random_bits import random_bits
from gtd_jax.tracing.batching import any_in_batch
from gtd_jax.tracing.types import Array, Bits, Flag, Tree

Inputs = TypeVar("Inputs")
Carry = TypeVar("Carry")
Outputs = TypeVar("Outputs")
Tile: TypeAlias = tuple[range, range, range]  # a part of a batch's grid
_SCANNED_STEPS = 4096  # random bits are drawn for so many at a time


class Loop(NamedTuple, Generic[Inputs, Carry, Outputs]):
    """One run, as pure and unbatched functions on pytrees of plain arrays.

    Attributes:
        init: `(inputs, bits) -> carry`. The bits are uint32[width], from the key and step 0.
        step: `(inputs, carry, bits, live) -> carry`, with the same shapes and dtypes. Where a run
            is over but has to keep pace with others, `live` is False, and the step must leave what
            `finish` gives as it is. The engine never masks a carry, since that would copy it.
        done: `carry -> int32`: how much of the run is done.
        finish: `(inputs, carry) -> results`.
    """

    init: Callable[[Inputs, Bits], Carry]
    step: Callable[[Inputs, Carry, Bits, Flag], Carry]
    done: Callable[[Carry], Array]
    finish: Callable[[Inputs, Carry], Outputs]


class Batch(NamedTuple):
    """All the runs that share one loop, on a grid of three axes.

    Attributes:
        loop: What each of them does.
        shape: Of the grid.
        inputs: Every leaf has three leading axes, of length 1 where the runs share it.
        keys: [shape[1], 2]. A key for each index of the middle axis.
        width: How many random words a step takes.
        length: A run is over once this much of it is done.
        steps: How many steps that takes, if it is known ahead.
        chaotic: A difference in rounding can change a run's whole course. Its arithmetic must then
            be the same in any grid.
    """

    loop: Loop
    shape: tuple[int, int, int]
    inputs: Tree
    keys: np.ndarray
    width: int
    length: int
    steps: int | None
    chaotic: bool = False


def first_carry(loop: Loop[Inputs, Carry, Outputs], inputs: Inputs, key: Bits, width: int) -> Carry:
    return loop.init(inputs, random_bits(key, 0, 1, width)[:, 0])


def scan_steps(
    loop: Loop[Inputs, Carry, Outputs], inputs: Inputs, carry: Carry, bits: Bits
) -> Carry:
    """A step for each column of `bits`."""

    def step(carry: Carry, bits: Bits) -> tuple[Carry, None]:
        return loop.step(inputs, carry, bits, np.True_), None

    return lax.scan(step, carry, bits.T)[0]


def take_steps(
    loop: Loop[Inputs, Carry, Outputs],
    inputs: Inputs,
    carry: Carry,
    draw_bits: Callable[[Array], Bits],
    count: Array | None,
    length: Array | int,
    in_lockstep: bool = True,
) -> Carry:
    """Go on until the run is over, or for `count` steps if that comes first.

    Args:
        loop: The run.
        inputs: Its inputs.
        carry: Where it stands.
        draw_bits: From how many of these steps were taken, the bits of the next ones: [width, any].
        count: The most steps to take.
        length: Of the run.
        in_lockstep: It may be batched with runs that end at other times.
    """

    def unfinished(state: tuple[Array, Carry]) -> Array:
        running = any_in_batch(loop.done(state[1]) < length)
        return running if count is None else running & (state[0] < count)

    def take_block(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        first = state[0]
        block = draw_bits(state[0])

        def step(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
            taken, carry = state
            bits = lax.dynamic_index_in_dim(
                block, taken - first, 1, False, allow_negative_indices=False
            )
            live = loop.done(carry) < length if in_lockstep else np.True_
            return taken + 1, loop.step(inputs, carry, bits, live)

        return lax.while_loop(
            lambda s: unfinished(s) & (s[0] - first < block.shape[1]), step, state
        )

    return lax.while_loop(unfinished, take_block, (jnp.int32(0), carry))[1]


def whole_run(
    loop: Loop[Inputs, Carry, Outputs],
    inputs: Inputs,
    key: Bits,
    width: int,
    length: int,
    steps: int | None,
) -> Outputs:
    """The results of one run. With a known number of `steps`, it has a reverse derivative."""
    carry = first_carry(loop, inputs, key, width)
    if steps is None:
        carry = take_steps(
            loop, inputs, carry, lambda n: random_bits(key, n + 1, 256, width), None, length
        )
        return loop.finish(inputs, carry)

    def take(count: int, taken: Array | int, carry: Carry) -> Carry:
        return scan_steps(loop, inputs, carry, random_bits(key, taken + 1, count, width))

    blocks, rest = divmod(steps, _SCANNED_STEPS)
    if blocks:
        carry = lax.fori_loop(
            0, blocks, lambda i, c: take(_SCANNED_STEPS, i * _SCANNED_STEPS, c), carry
        )
    return loop.finish(inputs, take(rest, blocks * _SCANNED_STEPS, carry) if rest else carry)
