"""Holds new native code against JAX on the CPU, before any result depends on it.

The start, a few steps and the finish are taken both ways, for two runs. Each begins from the native
carry, so that differences in rounding cannot grow.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from gtd_jax.checks import machine
from gtd_jax.engine.compiler.terms import Shape
from gtd_jax.engine.program import Leaves, Program
from gtd_jax.engine.tiles import TileInputs, TileRuns
from gtd_jax.numerics.compensated import Compensated, compensated_leaves
from gtd_jax.numerics.random_bits import random_bits_on_host
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.host import host_device

_STEPS = 1, 2, 3, 20, 21  # some come later, when the carry is no longer mostly zeros
_RUNS = (0, 0, 0), (-1, -1, -1)  # the first lane and the last
_TOLERANCE = 1e-4  # of the largest change in an array
_ROUNDINGS = 4  # units in the last place of an entry
_TRIALS = 12  # with shaken arguments
_NOISE = 16  # a difference may be so many times the largest noise of those trials
_PART = 2**16  # entries that are compared at once. Half of the trials shake no larger array
_COPIES = 8  # of the checked runs' carries, which the check may hold at one time

# XLA otherwise cuts even a small program into many modules, and sets up LLVM anew for each.
_OPTIONS = flags.BRIEF | {"xla_cpu_parallel_codegen_split_count": 1}


class NativeCode(Protocol):
    """A program, compiled for a processor."""

    @property
    def group(self) -> Shape:
        """Of the runs that go through a step together."""

    @property
    def start(self) -> object | None:
        """None where XLA makes the first carry."""

    def runs(self, tile: TileInputs, carry: Leaves | None) -> TileRuns: ...


class Reference(NamedTuple):
    """A program's functions for one run, as XLA compiles them for the CPU."""

    init: Future[jax.stages.Compiled]
    step: Future[jax.stages.Compiled]
    finish: Future[jax.stages.Compiled]


def reference(program: Program) -> Reference:
    """Starts to compile them, in the background."""

    @flags.inheriting
    def compiled(closed: ClosedJaxpr) -> jax.stages.Compiled:
        with jax.default_device(host_device()):
            jitted = jax.jit(jaxpr_as_fun(closed), compiler_options=_OPTIONS)
            return jitted.lower(*closed.in_avals).compile()

    def begin() -> Reference:
        pool = ThreadPoolExecutor(2)
        init, step, finish = (pool.submit(compiled, closed) for closed in program.as_written)
        pool.shutdown(wait=False)
        return Reference(init, step, finish)

    return program.once(Reference, begin)


def fits_memory(tile: TileInputs) -> bool:
    runs = min(2, math.prod(tile.shape))  # lanes come in larger groups only where they are small
    return _COPIES * runs * bytes_of(tile.program.carry) <= machine.memory()


def disagreement(code: NativeCode, reference: Reference, tile: TileInputs) -> str:
    """Where the native code differs by more than rounding explains, if it does."""
    program = tile.program
    tile = tile.corner(_sample(code.group, tile.shape))
    marks = compensated_leaves(program.carry_structure)
    places = _RUNS[: math.prod(tile.shape)]

    def of_run(place: Shape, leaves: Leaves) -> list[np.ndarray]:
        return [leaf[(*place, ...)] for leaf in leaves]

    def bits(place: Shape, step: int) -> np.ndarray:
        return random_bits_on_host(tile.keys[place], step, program.width)

    with contextlib.closing(code.runs(tile, None)) as runs:
        carry = runs.carry()
        taken = 0
        for place in places if code.start else ():
            arguments = [*of_run(place, tile.inputs), bits(place, 0)]
            if wrong := _wrong(reference.init.result(), arguments, of_run(place, carry), marks):
                return f"array {wrong[0]} of the carry differed at the start"
        for step in _STEPS:
            if taken < step - 1:
                runs.advance(taken, step - 1 - taken)
                carry = runs.carry()
            runs.advance(step - 1, 1)
            old = carry
            carry = runs.carry()
            taken = step
            for place in places:
                before, after = of_run(place, old), of_run(place, carry)
                if program.loop.done(before) >= tile.length:
                    continue
                arguments = [*of_run(place, tile.inputs), *before, bits(place, step), np.True_]
                if wrong := _wrong(
                    reference.step.result(), arguments, after, marks, len(tile.inputs)
                ):
                    return f"array {wrong[0]} of the carry differed at step {step}"
        results = runs.finish()
        for place in places:
            arguments = of_run(place, [*tile.inputs, *carry])
            if wrong := _wrong(reference.finish.result(), arguments, of_run(place, results), []):
                return f"array {wrong[0]} of the results differed"
    return ""


def _sample(group: Shape, shape: Shape) -> Shape:
    """One group of lanes, or else two runs."""
    if math.prod(group) == 1:
        longest = shape.index(max(shape))
        group = tuple(2 if axis == longest else 1 for axis in range(3))
    return tuple(map(min, group, shape))


def _wrong(
    function: Callable[..., Leaves],
    arguments: Leaves,
    found: Leaves,
    marks: Sequence[Compensated],
    first_updated: int | None = None,
) -> list[int]:
    """The results that are further off than rounding explains.

    If the results are new values of some arguments, from `first_updated` on, then what is judged is
    their change. Where terms cancel, rounding can be most of it. That shows as noise in the change
    when the arguments are shaken in their last digits.
    """
    corrections = {mark.total: mark for mark in marks}

    def change(number: int, part: slice, results: Leaves, arguments: Leaves) -> np.ndarray:
        """A compensated sum counts as one number."""
        total = _entries(results[number], part)
        if first_updated is not None:
            old = _entries(arguments[first_updated + number], part)
            total = np.where(np.isfinite(old), total - old, total)
        if mark := corrections.get(number):
            return total + mark.sign * change(mark.correction, part, results, arguments)
        return total

    def gap(number: int, results: Leaves, given: Leaves, digit: float = 0) -> float:
        """The largest from the expected change, beyond so many roundings of each entry."""
        largest = 0.0
        for part in _parts(expected[number]):
            changes = (
                change(number, part, results, given),
                change(number, part, expected, arguments),
            )
            rounding = digit * _sizes(_entries(expected[number], part))
            largest = max(largest, (_gaps(*changes) - rounding).max())
        return largest

    def excess(number: int) -> float:
        if (dtype := expected[number].dtype).kind != "f":
            return max(1, gap(number, found, arguments))
        eps = float(np.finfo(dtype).eps)
        tiny = float(np.finfo(dtype).tiny)
        digit = _ROUNDINGS * (eps**2 if number in corrections else eps)
        changes = (change(number, part, expected, arguments) for part in _parts(expected[number]))
        # A GPU keeps float64's denormal numbers, which XLA flushes.
        allowed = _TOLERANCE * max(_sizes(part).max() for part in changes) + _ROUNDINGS * tiny
        return gap(number, found, arguments, digit) - allowed

    expected = list(map(np.asarray, function(*arguments)))
    differing = {n for n, leaf in enumerate(expected) if not np.array_equal(leaf, found[n])}
    differing |= {mark.total for mark in marks if mark.correction in differing}
    differing -= {mark.correction for mark in marks}
    random = np.random.RandomState(0)
    with np.errstate(all="ignore"):
        excesses = {number: excess(number) for number in sorted(differing)}
        wrong = [number for number, size in excesses.items() if size > 0]
        for trial in range(_TRIALS):
            if wrong:
                largest = _PART if trial < _TRIALS // 2 else math.inf
                shaken = [_shaken(x, random) if x.size <= largest else x for x in arguments]
                results = list(map(np.asarray, function(*shaken)))
                wrong = [n for n in wrong if _NOISE * gap(n, results, shaken) < excesses[n]]
        for _ in range(_TRIALS):
            if wrong:
                means, given = _rounded_anew(function, arguments, random)
                wrong = [
                    n
                    for n in wrong
                    if means[n].size > _PART or _NOISE * gap(n, means, given) < excesses[n]
                ]
    return wrong


def _rounded_anew(
    function: Callable[..., Leaves], arguments: Leaves, random: np.random.RandomState
) -> tuple[Leaves, Leaves]:
    """The mean of the results on either side of the arguments, and the mean of those two places.

    The slope drops out, and rounding remains. That shows the noise in 1 − p for a probability p
    near 1, which a change in the last digits of the arguments does not move at all.
    """

    def is_moved(leaf: np.ndarray) -> bool:
        return leaf.dtype.kind == "f" and leaf.size <= _PART

    def sides(leaf: np.ndarray) -> Leaves:
        if not is_moved(leaf):
            return [leaf, leaf]
        share = np.finfo(leaf.dtype).eps ** 0.5 * random.uniform(-1, 1, leaf.shape)
        return [np.asarray(leaf * (1 + sign * share), leaf.dtype) for sign in (1, -1)]

    def means(firsts: Leaves, seconds: Leaves) -> Leaves:
        pairs = zip(map(np.asarray, firsts), map(np.asarray, seconds), strict=True)
        return [(a.astype(float) + b) / 2 if is_moved(a) else a for a, b in pairs]

    above, below = zip(*map(sides, arguments), strict=True)
    return means(function(*above), function(*below)), means(above, below)


def _parts(leaf: np.ndarray) -> list[slice]:
    return [slice(start, start + _PART) for start in range(0, leaf.size, _PART)]


def _entries(leaf: np.ndarray, part: slice) -> np.ndarray:
    return leaf.reshape(-1)[part].astype(float)


def _shaken(leaf: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    if leaf.dtype.kind != "f":
        return leaf
    entries = leaf.flatten()
    most = _ROUNDINGS * float(np.finfo(leaf.dtype).eps)
    for part in _parts(leaf):
        entries[part] *= 1 + random.uniform(-most, most, len(entries[part]))
    return entries.reshape(leaf.shape)


def _gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NaN equals NaN, and is infinitely far from anything else."""
    gaps = np.where((a == b) | ((a != a) & (b != b)), 0, abs(a - b))
    return np.nan_to_num(gaps, nan=np.inf, posinf=np.inf)


def _sizes(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), abs(x), 0)
