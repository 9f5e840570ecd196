"""A loop, traced once for the shapes of its inputs, with all of its pytrees flattened."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from gtd_jax.engine.loop import Loop, first_carry, take_steps
from gtd_jax.numerics.random_bits import random_bits
from gtd_jax.tracing import dependence, flags
from gtd_jax.tracing.programs import KEPT
from gtd_jax.tracing.pruning import pruned
from gtd_jax.tracing.simplifying import simplified
from gtd_jax.tracing.types import Array, Bits, Flag

T = TypeVar("T")
Leaves: TypeAlias = Sequence[Array | np.ndarray]
Axes: TypeAlias = int  # a bit for each axis of the grid along which something varies
KEY_AXES: Axes = 1 << 1
ALL_AXES: Axes = 0b111


def scalar(dtype: DTypeLike, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def axes_of(leaf: np.ndarray) -> Axes:
    return sum(1 << axis for axis in range(3) if leaf.shape[axis] > 1)


class Variation(NamedTuple):
    """Along which axes of the grid each leaf varies. It is stored along those only."""

    inputs: tuple[Axes, ...]
    key: Axes
    carry: tuple[Axes, ...]
    done: Axes


class BitSource(NamedTuple):
    """Where the steps of one call get their random bits.

    Attributes:
        shape: Of the array of words that the call is given, such as a key.
        draw: From that array, the steps taken before the call and those taken since, the bits of
            the next steps: [width, any].
    """

    shape: tuple[int, ...]
    draw: Callable[[Bits, Array, Array], Bits]

    @classmethod
    def key(cls, width: int, block: int) -> "BitSource":
        """The run's key, from which the bits of `block` steps are drawn at a time."""
        return cls(
            (2,), lambda key, taken, since: random_bits(key, taken + since + 1, block, width)
        )

    @classmethod
    def table(cls, width: int, steps: int) -> "BitSource":
        """Bits that were drawn ahead, with a row for each step of the call."""

        def row(table: Bits, taken: Array, since: Array) -> Bits:
            return lax.dynamic_index_in_dim(table, since, allow_negative_indices=False).T

        return cls((steps, width), row)


def _replayed(closed: ClosedJaxpr) -> Callable[..., Leaves]:
    """`jit` alone would trace a function again in a thread with another default device."""
    return lambda *arguments: jaxpr_as_fun(closed)(*jax.tree.leaves(arguments))


class Program:
    """`loop` takes and gives lists of arrays, and each of its functions is traced only once.

    The jaxprs `init`, `step` and `finish` have XLA's simplifications and no unused equations,
    unlike those of `as_written`.
    """

    def __init__(
        self, loop: Loop, structure: PyTreeDef, inputs: Sequence[jax.ShapeDtypeStruct], width: int
    ) -> None:
        self.inputs = list(inputs)
        self.width = width
        trees: dict[str, PyTreeDef] = {}

        def init(inputs: Leaves, bits: Bits) -> Leaves:
            carry = loop.init(structure.unflatten(inputs), bits)
            leaves, trees["carry"] = jax.tree.flatten(carry)
            return [jnp.asarray(leaf, leaf.dtype) for leaf in map(jnp.asarray, leaves)]

        def step(inputs: Leaves, carry: Leaves, bits: Bits, live: Flag) -> Leaves:
            new = loop.step(
                structure.unflatten(inputs), trees["carry"].unflatten(carry), bits, live
            )
            return jax.tree.leaves(new)

        def done(carry: Leaves) -> Array:
            return loop.done(trees["carry"].unflatten(carry))

        def finish(inputs: Leaves, carry: Leaves) -> Leaves:
            results = loop.finish(structure.unflatten(inputs), trees["carry"].unflatten(carry))
            leaves, trees["results"] = jax.tree.flatten(results)
            return leaves

        bits = scalar("uint32", width)
        with jax.disable_jit(False):
            first = jax.make_jaxpr(init)(self.inputs, bits)
            self.carry = [scalar(aval.dtype, *aval.shape) for aval in first.out_avals]
            self.as_written = (
                first,
                jax.make_jaxpr(step)(self.inputs, self.carry, bits, scalar(bool)),
                jax.make_jaxpr(finish)(self.inputs, self.carry),
            )
            self.init, self.step, self.finish = map(pruned, map(simplified, self.as_written))
            self.done = jax.make_jaxpr(done)(self.carry)
        self.loop = Loop(_replayed(self.init), _replayed(self.step), done, _replayed(self.finish))
        if flags.eager():  # the caller wants to see values
            self.loop = Loop(init, step, done, finish)
        self.carry_structure = trees["carry"]
        self.results_structure = trees["results"]
        self._made: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def start(self, inputs: Leaves, key: Bits) -> Leaves:
        return first_carry(self.loop, inputs, key, self.width)

    def advance(
        self,
        bits: BitSource,
        in_lockstep: bool,
        inputs: Leaves,
        carry: Leaves,
        source: Bits,
        progress: Array,
    ) -> tuple[Leaves, Array]:
        """The carry after some more steps, and how much is done.

        `progress` holds the steps that were taken, those to take now, and the run's length.
        """
        taken, count, length = progress
        draw = functools.partial(bits.draw, source, taken)
        carry = take_steps(self.loop, inputs, carry, draw, count, length, in_lockstep)
        return carry, self.loop.done(carry)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What a back end makes of this program, such as its code. It goes when this does."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._made:
                self._made[key] = make()
        return self._made[key]

    def variation(self, inputs: tuple[Axes, ...], key: Axes) -> Variation:
        """Follows the grid's axes from the inputs through the jaxprs."""
        return self.once((Variation, inputs, key), lambda: self._variation(inputs, key))

    def _variation(self, inputs: tuple[Axes, ...], key: Axes) -> Variation:
        def step(carry: list[Axes]) -> list[Axes]:
            (done,) = dependence.of_outputs(self.done, carry)
            new = dependence.of_outputs(self.step, [*inputs, *carry, key, done])
            return [axes | done for axes in new]  # a run that is over may stop taking steps

        carry = dependence.in_the_long_run(step, dependence.of_outputs(self.init, [*inputs, key]))
        (done,) = dependence.of_outputs(self.done, carry)
        return Variation(inputs, key, tuple(carry), done)


def program_of(loop: Loop, structure: PyTreeDef, inputs: Leaves, width: int) -> Program:
    """`inputs` are the leaves of a batch or of a tile."""
    shapes = tuple((leaf.shape[3:], leaf.dtype) for leaf in inputs)
    return _program(loop, structure, shapes, width, flags.current())


@functools.lru_cache(maxsize=KEPT)
def _program(
    loop: Loop,
    structure: PyTreeDef,
    shapes: Sequence[tuple[tuple[int, ...], np.dtype]],
    width: int,
    _: flags.Flags,
) -> Program:
    return Program(loop, structure, [scalar(dtype, *shape) for shape, dtype in shapes], width)
