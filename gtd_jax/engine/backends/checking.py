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

from gtd_jax.engine.backends.xla import host_device
from gtd_jax.engine.compiler.terms import Shape
from gtd_jax.engine.program import Leaves, Program
from gtd_jax.engine.tiles import Runs, TileInputs
from gtd_jax.numerics.compensated import Compensated, compensated_leaves
from gtd_jax.numerics.random_bits import random_bits_on_host
from gtd_jax.tracing import flags

_STEPS = 1, 2, 3, 20, 21  # some come later, when the carry is no longer mostly zeros
_RUNS = (0, 0, 0), (-1, -1, -1)  # the first lane and the last
_TOLERANCE = 1e-4  # of the largest change in an array
_ROUNDINGS = 4  # units in the last place of an entry
_TRIALS, _NOISE = 12, 16  # a difference may be so many times the largest noise of so many trials
_QUICKLY_SHAKEN = 2**16  # entries. Half of the trials leave larger arrays as they are


class NativeCode(Protocol):
    """A program, compiled for a processor."""

    @property
    def group(self) -> Shape:
        """Of the runs that go through a step together."""

    @property
    def start(self) -> object | None:
        """None where XLA makes the first carry."""

    def runs(self, tile: TileInputs, carry: Leaves | None) -> Runs: ...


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
            jitted = jax.jit(jaxpr_as_fun(closed), compiler_options=flags.BRIEF)
            return jitted.lower(*closed.in_avals).compile()

    def begin() -> Reference:
        pool = ThreadPoolExecutor(2)
        step, init, finish = (
            pool.submit(compiled, closed) for closed in (program.step, program.init, program.finish)
        )
        pool.shutdown(wait=False)
        return Reference(init, step, finish)

    return program.once(Reference, begin)


def disagreement(code: NativeCode, reference: Reference, tile: TileInputs) -> str:
    """Where the native code differs by more than rounding explains, if it does."""
    program, tile = tile.program, tile.corner(_sample(code.group, tile.shape))
    marks = compensated_leaves(program.carry_structure)
    places = _RUNS[: math.prod(tile.shape)]

    def of_run(place: Shape, leaves: Leaves) -> list[np.ndarray]:
        return [leaf[(*place, ...)] for leaf in leaves]

    def bits(place: Shape, step: int) -> np.ndarray:
        return random_bits_on_host(tile.keys[place], step, program.width)

    with contextlib.closing(code.runs(tile, None)) as runs:
        carry, taken = runs.carry(), 0
        for place in places if code.start else ():
            arguments = [*of_run(place, tile.inputs), bits(place, 0)]
            if wrong := _wrong(reference.init.result(), arguments, of_run(place, carry), marks):
                return f"array {wrong[0]} of the carry differed at the start"
        for step in _STEPS:
            if taken < step - 1:
                runs.advance(taken, step - 1 - taken)
                carry = runs.carry()
            runs.advance(step - 1, 1)
            old, carry, taken = carry, runs.carry(), step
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

    def change(number: int, results: Leaves, arguments: Leaves) -> np.ndarray:
        """A compensated sum counts as one number."""
        new = np.asarray(results[number], float)
        old = 0 if first_updated is None else np.asarray(arguments[first_updated + number], float)
        total = np.where(np.isfinite(old), new - old, new)
        if mark := corrections.get(number):
            return total + mark.sign * change(mark.correction, results, arguments)
        return total

    def excess(number: int) -> float:
        exact = expected[number]
        if exact.dtype.kind != "f":
            return max(1, _gaps(found[number], exact).max())
        kind, wanted = np.finfo(exact.dtype), change(number, expected, arguments)
        digit = kind.eps**2 if number in corrections else kind.eps
        # A GPU keeps float64's denormal numbers, which XLA flushes.
        rounding = _ROUNDINGS * (digit * _sizes(exact) + kind.tiny)
        gaps = _gaps(change(number, found, arguments), wanted) - rounding
        return gaps.max(initial=0) - _TOLERANCE * _sizes(wanted).max(initial=0)

    def noise(number: int, results: Leaves, shaken: Leaves) -> float:
        pair = change(number, results, shaken), change(number, expected, arguments)
        return _gaps(*pair).max(initial=0)

    expected = list(map(np.asarray, function(*arguments)))
    differing = {n for n, leaf in enumerate(expected) if leaf.tobytes() != found[n].tobytes()}
    differing |= {mark.total for mark in marks if mark.correction in differing}
    differing -= {mark.correction for mark in marks}
    random = np.random.RandomState(0)
    with np.errstate(all="ignore"):
        excesses = {number: excess(number) for number in sorted(differing)}
        wrong = [number for number, size in excesses.items() if size > 0]
        for trial in range(_TRIALS):
            if wrong:
                largest = _QUICKLY_SHAKEN if trial < _TRIALS // 2 else math.inf
                shaken = [_shaken(x, random) if x.size <= largest else x for x in arguments]
                results = function(*shaken)
                wrong = [n for n in wrong if _NOISE * noise(n, results, shaken) < excesses[n]]
    return wrong


def _shaken(leaf: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    if leaf.dtype.kind != "f":
        return leaf
    share = _ROUNDINGS * float(np.finfo(leaf.dtype).eps) * random.uniform(-1, 1, leaf.shape)
    return np.asarray(leaf * (1 + share), leaf.dtype)


def _gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NaN equals NaN, and is infinitely far from anything else."""
    gaps = np.where((a == b) | ((a != a) & (b != b)), 0, abs(a.astype(float) - b.astype(float)))
    return np.nan_to_num(gaps, nan=np.inf, posinf=np.inf)


def _sizes(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), abs(x.astype(float)), 0)
