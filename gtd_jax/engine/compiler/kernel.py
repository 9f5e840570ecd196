"""What the compiler is given, and what it gives back."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jax.extend.core import ClosedJaxpr

from gtd_jax.engine.compiler.arrays import TOP, LazyArray, copy
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.nests import Branching, Nest, Statement
from gtd_jax.engine.compiler.reading import Reader, type_of
from gtd_jax.engine.compiler.scheduling import schedule
from gtd_jax.engine.compiler.storing import store
from gtd_jax.engine.compiler.terms import ArrayBuffer

_WRITING = threading.Lock()  # all compilations share one table of terms


class Kernel(NamedTuple):
    """A jaxpr on memory that its caller lays out.

    Attributes:
        closed: What it computes.
        inputs: Each has an address.
        outputs: So has each of these. One that is also an input is updated in place.
        pointers: How many the kernel is called with.
        layout: What it is written for.
    """

    closed: ClosedJaxpr
    inputs: Sequence[ArrayBuffer]
    outputs: Sequence[ArrayBuffer]
    pointers: int
    layout: Layout


@dataclasses.dataclass(frozen=True, eq=False)
class Code:
    """A kernel as LLVM's text, with the function `entry` and without its target's runtime.

    Attributes:
        text: The code.
        layout: What it was written for.
        constants: The bytes of its large constants, which its caller passes to it.
        scratch_bytes: Of the working memory that its caller provides.
        shared_bytes: Of the memory that its team shares.
        private_bytes: Of the arrays that each thread of the team holds for itself.
    """

    text: str
    layout: Layout
    constants: np.ndarray
    scratch_bytes: int
    shared_bytes: int = 0
    private_bytes: int = 0


Emitter: TypeAlias = Callable[[Kernel, list[Statement]], Code]


def written(kernel: Kernel, emit: Emitter) -> Code:
    """Takes a kernel through all stages but the last, which is LLVM's.

    Raises:
        Unsupported: For a primitive, a parameter or a dtype that is not known.
    """
    with _WRITING:
        return emit(kernel, _statements(kernel))


def _statements(kernel: Kernel) -> list[Statement]:
    closed, inputs, outputs, _, layout = kernel
    arguments = [
        LazyArray(*type_of(aval), buffer=buffer, batched=buffer.shape[0] > 1)
        for aval, buffer in zip(closed.in_avals, inputs, strict=True)
    ]
    results = []
    ends = {}
    fresh = []
    for array, buffer in zip(Reader(layout).read(closed, arguments), outputs, strict=True):
        assert buffer.shape[0] > 1 or not array.batched
        results.append(result := copy(array, batched=buffer.shape[0] > 1, buffer=buffer))
        if buffer not in inputs:
            fresh.append(buffer)
        elif buffer.size:
            result.buffer = ends[buffer] = ArrayBuffer(buffer.shape, buffer.dtype, buffer.strides)
    return _without_idle(schedule(store(results, layout), TOP, layout, ends, fresh))


def _without_idle(statements: list[Statement]) -> list[Statement]:
    """Which copies are idle is known only once all blocks are scheduled."""
    for statement in statements:
        if isinstance(statement, Branching):
            statement.bodies = list(map(_without_idle, statement.bodies))
    return [
        statement
        for statement in statements
        if not (isinstance(statement, Nest) and statement.idle)
    ]
