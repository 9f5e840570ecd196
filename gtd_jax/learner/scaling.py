"""Scaling observations and rewards by their running statistics (Elsayed et al. 2024)."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gtd_jax.learner.algorithm import Algorithm, cached
from gtd_jax.learner.combinators import parts_of, rebuilt
from gtd_jax.learner.network import Input, PerAction, Values
from gtd_jax.learner.params import Params
from gtd_jax.learner.parts import Seed, Stage
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.numerics.sums import Sum
from gtd_jax.tracing.types import Array, Flag, Scalar


class Moments(NamedTuple):
    """A running mean and variance per component (Welford 1962)."""

    count: Array
    mean: Sum
    squares: Sum

    @classmethod
    def none(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(jnp.int32(0), Sum.zero(*shape), Sum.zero(*shape))

    def plus(self, x: Scalar, counts: Flag = True) -> "Moments":
        count, gap = self.count + jnp.int32(counts), jnp.where(counts, x - self.mean.total, 0)
        mean = self.mean.plus(gap / jnp.maximum(count, 1))
        return Moments(count, mean, self.squares.plus(gap * (x - mean.total)))

    @property
    def spread(self) -> Array:
        """The standard deviation. It is 1 until something has varied."""
        squares = self.squares.total
        return jnp.sqrt(jnp.where(squares > 0, squares / jnp.maximum(self.count - 1, 1), 1) + 1e-8)

    def standardised(self, x: Array) -> Array:
        return (x - self.mean.total) / self.spread


class Scaling(NamedTuple):
    """What is not scaled has no moments."""

    observations: Moments | None
    returns: Moments | None  # of `discounted`
    discounted: Array  # u = r + γu, or r on an episode's last step
    starting: Array  # the next observation is an episode's first, and is not yet counted

    def raw_values(self, values: Values, x: Input) -> Array:
        """The values that the learner would give `x` now, in the rewards' own units."""
        if self.observations and not isinstance(x, PerAction):
            x = self.observations.plus(x, self.starting).standardised(x)
        return values(x) * self.returns.spread if self.returns else values(x)


def _start(observations: bool, rewards: bool, params: Params, state: State, seed: Seed) -> Scaling:
    assert seed.example is not None  # a stage waits for one
    # Scaled apart, the features of all actions would come to look alike.
    observations &= not isinstance(seed.example.phi, PerAction)
    return Scaling(
        Moments.none(jnp.shape(seed.example.phi)) if observations else None,
        Moments.none(()) if rewards else None,
        jnp.zeros(()),
        jnp.bool_(True),
    )


def _scale(params: Params, state: State, t: Transition) -> tuple[Scaling, Transition]:
    seen, returns, discounted, starting = state.scaling
    ended = jnp.logical_or(t.discount == 0, t.truncated)
    if seen:
        before = seen.plus(t.phi, starting)
        seen = before.plus(t.next_phi)
        t = t.replace(
            phi=before.standardised(t.phi),
            next_phi=seen.standardised(t.next_phi),
            next_phi_sampled=jax.tree.map(seen.standardised, t.next_phi_sampled),
        )
    if returns:
        discounted = t.reward + jnp.where(ended, 0, t.discount * discounted)
        returns = returns.plus(discounted)
        t = t.replace(reward=t.reward / returns.spread)
    return Scaling(seen, returns, discounted, ended), t


@cached
def with_scaling(
    algorithm: Algorithm, *, observations: bool = True, rewards: bool = True
) -> Algorithm:
    """Let a network learn from inputs and rewards of about unit size. Results keep their units.

    Args:
        algorithm: Made of parts, with a network.
        observations: Standardise each component by its running mean and variance, on arrival.
            Features per action are left as they are.
        rewards: Divide by the running standard deviation of the discounted sum of past rewards.
    """
    parts = parts_of(algorithm, "with_scaling")
    if not parts.network or "scaling" in parts.stages:
        cause = "it scales already" if parts.network else "it has no network"
        raise ValueError(f"with_scaling does not apply to {algorithm.name}: {cause}")
    stage = Stage(functools.partial(_start, bool(observations), bool(rewards)), _scale)
    return rebuilt(
        algorithm,
        dataclasses.replace(parts, stages={**parts.stages, "scaling": stage}),
        0,
        name=f"scaled_{algorithm.name}",
        label=f"Scaled {algorithm.label}",
    )
