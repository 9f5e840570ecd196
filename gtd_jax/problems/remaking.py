"""Caches problems and their held-out samples, and makes them again when they are stale."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax

from gtd_jax.problems.problem import Problem
from gtd_jax.problems.recipe import with_recipe
from gtd_jax.tracing import flags

P = TypeVar("P", bound=Problem)
Samples = TypeVar("Samples")


def once_per_encoder(sample: Callable[[P], Samples]) -> Callable[[P], Samples]:
    """Caches a `Recipe.held_out` function by encoder, kind of values and precision."""
    cache: dict[Hashable, Samples] = {}

    def remembered(problem: P) -> Samples:
        if (key := (problem.values, problem.encoder, flags.x64())) not in cache:
            cache[key] = sample(problem)
        return cache[key]

    return remembered


def following_edits(make: Callable[[], P], fingerprint: Callable[[], str]) -> P:
    """Calls `make`, and lets the problem call it again whenever the fingerprint has changed.

    A notebook may change what the caller's functions compute, through a global or a function that
    they call. Programs that were compiled before then, and errors that were estimated before then,
    must not be reused.
    """
    x64 = flags.x64()

    @functools.lru_cache(maxsize=1)
    def problem_for(code: str) -> P:
        return with_recipe(dataclasses.replace(make(), code=code), latest=latest)

    def latest() -> P:
        with (
            jax.core.eval_context(),  # the caller may be inside a jit of their own
            jax.enable_x64(x64),
            flags.plain_arithmetic(),
            flags.quiet_overflow(),
        ):
            return problem_for(f"{64 if x64 else 32}-bit {fingerprint()}")

    return latest()
