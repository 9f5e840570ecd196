"""When a problem, or its held-out samples, are made again, and when they are remembered."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax

from gtd_jax.problems.problem import Problem
from gtd_jax.problems.recipe import amended
from gtd_jax.tracing import flags

P = TypeVar("P", bound=Problem)
Samples = TypeVar("Samples")


def once_per_encoder(sample: Callable[[P], Samples]) -> Callable[[P], Samples]:
    """For `Recipe.held_out`: samples once for each encoder and kind of values."""
    cache: dict[Hashable, Samples] = {}

    def remembered(problem: P) -> Samples:
        if (key := (problem.values, problem.encoder, flags.x64())) not in cache:
            cache[key] = sample(problem)
        return cache[key]

    return remembered


def following_edits(make: Callable[[], P], fingerprint: Callable[[], str]) -> P:
    """`make()`, which is called anew whenever the caller's functions compute something else.

    A notebook may change that through a global or a helper, and neither a compiled program nor an
    estimate from before may answer for it.
    """
    x64 = flags.x64()

    @functools.lru_cache(maxsize=1)
    def problem_for(code: str) -> P:
        return amended(dataclasses.replace(make(), code=code), latest=latest)

    def latest() -> P:
        with (
            jax.core.eval_context(),  # the caller may be inside a jit of their own
            jax.enable_x64(x64),
            flags.plain_arithmetic(),
            flags.quiet_overflow(),
        ):
            return problem_for(f"{64 if x64 else 32}-bit {fingerprint()}")

    return latest()
