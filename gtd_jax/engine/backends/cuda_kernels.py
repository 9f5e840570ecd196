"""Writes a program's kernels for a GPU. That needs no GPU."""

from typing import NamedTuple

import jax

from gtd_jax.engine.backends.kernels import Kernels
from gtd_jax.engine.backends.operations import operations
from gtd_jax.engine.compiler.kernel import Code, Kernel, written
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.reading import type_of
from gtd_jax.engine.compiler.target import Target
from gtd_jax.engine.compiler.targets.teams.emitting import emit
from gtd_jax.engine.compiler.targets.teams.partitions import WARP
from gtd_jax.engine.compiler.targets.teams.placement import PRIVATE_ENTRIES
from gtd_jax.engine.compiler.terms import Address
from gtd_jax.engine.program import BitSource, Program, Variation, scalar
from gtd_jax.tracing.jaxprs import equations, shape_of
from gtd_jax.tracing.types import Array, Bits

DRAWN_STEPS = 4096  # in a table of bits that are drawn ahead
_BLOCK = 256  # threads of the largest team
_THREAD_ENTRIES = 128  # of the largest operation that a lone thread is given
_WARP_ENTRIES = 2048  # and that a warp is given
_THREAD_TOTAL = 1024  # entries in all operations on longer arrays, beyond which its registers spill
_BRANCH_SHARE = 1 / 16  # of the steps are taken to run a branch


class Written(NamedTuple):
    """A program's kernels.

    Attributes:
        kernels: How their memory is laid out.
        codes: Those of "advance" and "finish", of "start" unless XLA makes the first carry, and of
            "draw" if bits are drawn ahead.
        operations: Of a step that takes all of its branches.
    """

    kernels: Kernels
    codes: dict[str, Code]
    operations: float


def team_size(program: Program, varies: Variation) -> int:
    """From the step alone, so that a run's numbers do not depend on the rest of the grid."""

    def choose() -> int:
        sizes = [
            operation.entries * (_BRANCH_SHARE if operation.in_branch else 1)
            for operation in operations(program, varies)
            if not operation.masks
        ]
        if max(sizes, default=0) > _WARP_ENTRIES:
            return _BLOCK
        # A table of sparse weights belongs in shared memory, which a lone thread does not have.
        steps = equations(program.step.jaxpr)
        tables = [shape_of(e.outvars[0]).size for e in steps if "scatter" in e.primitive.name]
        small = max([0, *sizes, *tables]) <= _THREAD_ENTRIES
        return (
            1 if small and sum(n for n in sizes if n > PRIVATE_ENTRIES) <= _THREAD_TOTAL else WARP
        )

    return program.once(team_size, choose)


def write(program: Program, varies: Variation, target: Target, drawn_ahead: bool) -> Written:
    """Raises `Unsupported` as the compiler does."""

    def make() -> Written:
        threads = team_size(program, varies)
        layout = Layout(target, min(threads, WARP), threads=threads)
        bits = BitSource.key(program.width, threads)  # each thread draws those of one step
        if drawn_ahead:
            bits = BitSource.table(program.width, DRAWN_STEPS)
        # Unless it is brief, LLVM takes seconds over a network's start.
        kernels = Kernels(program, varies, layout, 0, bits, _in_words, is_brief=lambda _: True)
        start, advance, finish = kernels.built(lambda kernel: written(kernel, emit))
        draw = written(_draw(program.width, layout), emit) if drawn_ahead else None
        codes = {"advance": advance, "finish": finish, "start": start, "draw": draw}
        count = sum(op.each * op.entries * op.repeats for op in operations(program, varies))
        return Written(kernels, {name: code for name, code in codes.items() if code}, count)

    return program.once((Written, target, drawn_ahead), make)


def _in_words(size: int) -> int:
    return size + -size % 8


def _draw(width: int, layout: Layout) -> Kernel:
    """Writes one row of a table of bits, given the key, the progress and that row's number."""

    def row(key: Bits, progress: Array, since: Array) -> Bits:
        return BitSource.key(width, 1).draw(key, progress[0], since)[:, 0]

    closed = jax.make_jaxpr(row)(scalar("uint32", 2), scalar("int32", 3), scalar("int32"))
    avals = [*closed.in_avals, *closed.out_avals]
    buffers = [layout.buffer(*type_of(aval), batched=False, dense=True) for aval in avals]
    for number, buffer in enumerate(buffers):
        buffer.address = Address(number)
    return Kernel(closed, buffers[:-1], buffers[-1:], len(buffers), layout)
