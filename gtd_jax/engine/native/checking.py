"""Holds new machine code against JAX for a few steps, before any result depends on it."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from gtd_jax.engine.native.backend import Kernels, NativeRuns
from gtd_jax.engine.program import ALL_AXES, Leaves, Variation, cropped
from gtd_jax.numerics.random_bits import random_bits_on_host

_STEPS = 1, 2, 3, 20, 21  # some come later, when the carry is no longer mostly zeros
_TRIALS = 8


def disagreement(
    kernels: Kernels,
    reference: Callable[..., Any],
    varies: Variation,
    inputs: Leaves,
    keys: np.ndarray,
    length: int,
) -> str:
    """Where the last lane of the tile's first group differs from `reference`, if it does.

    Each step begins from the native carry, so that differences in rounding cannot grow.
    """
    axis, count, _ = kernels.lanes
    runs = max(leaf.shape[axis] for leaf in [*inputs, keys])
    shape = tuple(min(count, runs) if k == axis else 1 for k in range(3))
    *inputs, keys = (cropped(leaf, ALL_AXES, shape) for leaf in [*inputs, keys])
    group, taken = NativeRuns(kernels, varies, inputs, keys, None, shape), 0

    def last(leaves: Leaves) -> list[np.ndarray]:
        return [leaf[-1, -1, -1, ...] for leaf in leaves]

    for step in _STEPS:
        group.advance(taken, step - 1 - taken, length)
        before, taken = last(group.carry()), step
        if kernels.program.loop.done(before) >= length:
            break
        group.advance(step - 1, 1, length)
        bits = random_bits_on_host(keys[-1, -1, -1], step, kernels.program.width)
        arguments = [*last(inputs), *before, bits, np.True_]
        if wrong := _wrong_leaves(reference, arguments, last(group.carry())):
            return f"array {wrong[0]} of the carry differed at step {step}"
    return ""


def _wrong_leaves(reference: Callable[..., Any], arguments: Leaves, found: Leaves) -> list[int]:
    """Those that are further off than rounding explains.

    Some arrays hold nothing but rounding. The rest of a compensated sum is as small as the last
    digits of its total, which precedes it. Others show themselves by moving as much when the step's
    arguments change in their last digits, though that test has to copy all the inputs.
    """
    expected = list(map(np.asarray, reference(*arguments)))
    excess = {n: _gap(found[n], leaf) - _tolerance(leaf) for n, leaf in enumerate(expected)}
    for n, (total, rest) in enumerate(itertools.pairwise(expected), 1):
        if (total.shape, total.dtype) == (rest.shape, rest.dtype) and total.dtype.kind == "f":
            excess[n] -= 4 * float(np.finfo(total.dtype).eps) * _largest(total)
    wrong, random = [n for n, gap in excess.items() if gap > 0], np.random.RandomState(0)

    def shaken(leaf: np.ndarray) -> np.ndarray:
        if leaf.dtype.kind != "f":
            return leaf
        with np.errstate(all="ignore"):
            change = 4 * np.finfo(leaf.dtype).eps * random.uniform(-1, 1, leaf.shape)
            return np.asarray(leaf * (1 + change), leaf.dtype)

    for _ in range(_TRIALS):
        if wrong:
            other = reference(*map(shaken, arguments))
            wrong = [n for n in wrong if 16 * _gap(np.asarray(other[n]), expected[n]) < excess[n]]
    return wrong


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        gaps = np.where((a == b) | ((a != a) & (b != b)), 0, abs(a.astype(float) - b.astype(float)))
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))


def _tolerance(expected: np.ndarray) -> float:
    if expected.dtype.kind != "f":
        return 0.0
    return 1e-6 + 1e-4 * _largest(expected)


def _largest(leaf: np.ndarray) -> float:
    return float(abs(leaf[np.isfinite(leaf)]).max(initial=0))
