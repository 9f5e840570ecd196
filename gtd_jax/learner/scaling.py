"""Scaling observations and rewards by their running statistics (Elsayed et al. 2024)."""

import dataclasses
import functools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from gtd_jax.checks import inputs
from gtd_jax.learner.algorithm import Algorithm, cached
from gtd_jax.learner.combinators import parts_of, rebuilt
from gtd_jax.learner.network import Input, Network, Values
from gtd_jax.learner.observations import PerAction
from gtd_jax.learner.params import Params
from gtd_jax.learner.parts import Seed, Stage
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.numerics.sums import Sum
from gtd_jax.tracing.dependence import of_outputs, union
from gtd_jax.tracing.differentiation import root
from gtd_jax.tracing.dtypes import is_float
from gtd_jax.tracing.jaxprs import shape_of
from gtd_jax.tracing.trees import tree_repeated, tree_where
from gtd_jax.tracing.types import Array, Flag, Scalar, Tree

_MAX_COUNT = 2**31 - 2  # a count stops growing here, so that it does not overflow
_INPUT, _WEIGHT = 1, 2  # marks of what a value is computed from


class RunningMoments(NamedTuple):
    """A running mean and variance per component (Welford 1962)."""

    count: Array
    mean: Sum
    squares: Sum

    @classmethod
    def none(cls, shape: tuple[int, ...]) -> "RunningMoments":
        return cls(jnp.int32(0), Sum.zero(*shape), Sum.zero(*shape))

    @jax.jit  # so that JAX keeps its trace
    def plus(self, x: Scalar, counts: Flag = True) -> "RunningMoments":
        count = jnp.minimum(self.count, _MAX_COUNT) + jnp.int32(counts)
        x = jnp.where(counts, x, self.mean.total)
        gap = x - self.mean.total
        mean = self.mean.plus(gap / jnp.maximum(count, 1))
        return RunningMoments(count, mean, self.squares.plus(gap * (x - mean.total)))

    @property
    def deviation(self) -> Array:
        """The standard deviation, which is 0 until something has varied."""
        return root(jnp.maximum(self.squares.total, 0) / jnp.maximum(self.count - 1, 1))

    @jax.jit
    def standardised(self, x: Array) -> Array:
        """Standardises `x`. A component that has never varied becomes 0.

        No small constant is added to the deviation, since it would depend on the units.
        """
        varied = (deviation := self.deviation) > 0
        return jnp.where(varied, (x - self.mean.total) / jnp.where(varied, deviation, 1), 0)


Moments: TypeAlias = tuple[RunningMoments | None, RunningMoments | None]
Own: TypeAlias = tuple[Array, Array]  # the fields of a `Scaling` that belong to one episode


class Scaling(NamedTuple):
    """The running statistics of `with_scaling`. The moments of what is not scaled are None."""

    observations: RunningMoments | None
    returns: RunningMoments | None  # of `discounted`
    discounted: Array  # u = r + γu, or r on an episode's last step
    starting: Array  # the next observation is an episode's first, and is not yet counted

    @classmethod
    def none(
        cls, network: Network, weights: Tree, x: Input, observations: bool, rewards: bool
    ) -> "Scaling":
        """The statistics before any step, for inputs like `x`."""
        # If each action's features were scaled separately, all actions would come to look alike.
        if observations and network.takes_floats and not isinstance(x, PerAction):
            if not network.input_dtype:
                _refuse_indices(network, weights, network.as_input(x))
            moments = RunningMoments.none(jnp.shape(x))
        else:
            moments = None
        returns = RunningMoments.none(()) if rewards else None
        return cls(moments, returns, jnp.zeros(()), jnp.bool_(True))

    def after(self, t: Transition) -> "Scaling":
        observations, returns, discounted, starting = self
        ended = jnp.logical_or(t.discount == 0, t.truncated).reshape(())
        if observations:
            observations = observations.plus(t.phi, starting).plus(
                t.next_phi, jnp.reshape(t.discount != 0, ())
            )
        if returns:
            discounted = jnp.reshape(t.reward + jnp.where(ended, 0, t.discount * discounted), ())
            returns = returns.plus(discounted)
        return Scaling(observations, returns, discounted, ended)

    def for_copies(self, count: int) -> "Scaling":
        """Several environments share the moments, and each has the other fields for itself."""
        return Scaling(*self[:2], *tree_repeated(self[2:], count))

    def after_each(self, transitions: Transition) -> "Scaling":
        """Counts a step of each environment in turn, but for those that are not active."""

        def count(moments: Moments, copy: tuple[Own, Transition]) -> tuple[Moments, Own]:
            own, t = copy
            old = Scaling(*moments, *own)
            new = tree_where(t.active, old.after(t), old)
            return new[:2], new[2:]

        moments, own = lax.scan(count, self[:2], (self[2:], transitions))
        return Scaling(*moments, *own)

    @property
    @jax.jit
    def reward_unit(self) -> Scalar:
        """What rewards are divided by. It is 1 while all of them have been 0."""
        if self.returns is None:
            return 1.0
        deviation = self.returns.deviation
        size = jnp.abs(self.returns.mean.total)
        # Rewards that differ only by rounding would otherwise be magnified without bound.
        unit = jnp.where(deviation > 0, jnp.maximum(deviation, size / 100), size)
        return jnp.where(unit > 0, unit, 1)

    def input(self, x: Array) -> Array:
        """Returns the network's input for an observation that the learner is about to step from."""
        if self.observations is None:
            return x
        shape = self.observations.mean.total.shape
        inputs.shaped("the observation", x, shape, advice=". Map over a batch with jax.vmap")
        return self.observations.plus(x, self.starting).standardised(x)

    def raw_values(self, values: Values, x: Array) -> Array:
        """Returns the values that the learner would give `x` now, in the rewards' own units."""
        return values(self.input(x)) * self.reward_unit


def _start(
    network: Network, observations: bool, rewards: bool, params: Params, state: State, seed: Seed
) -> Scaling:
    return Scaling.none(network, state.theta, seed.example.phi, observations, rewards)


def _refuse_indices(network: Network, weights: Tree, x: Array) -> None:
    """Refuses a network that compares or rounds its input before that meets any weight."""

    def check(equation: JaxprEqn, marks: list[int]) -> None:
        if union(marks) != _INPUT or not any(is_float(shape_of(v)) for v in equation.invars):
            return
        # A test for NaN or infinity means the same on a standardised input.
        literals = [var.val for var in equation.invars if isinstance(var, Literal)]
        if equation.primitive.name in ("ne", "is_finite") or np.isinf(literals).any():
            return
        if not all(is_float(shape_of(var)) for var in equation.outvars):
            raise ValueError(
                f"{network.name} seems to take its input for an index or a flag, which scaling "
                "would destroy. Give the network input_dtype=int, or input_dtype=float if its "
                "input may be standardised. Or pass scale_observations=False to the agent, or "
                "observations=False to with_scaling"
            )

    marks = [_WEIGHT] * len(jax.tree.leaves(weights)) + [_INPUT]
    of_outputs(jax.make_jaxpr(functools.partial(network.apply))(weights, x), marks, check)


def _count(params: Params, state: State, t: Transition) -> tuple[Scaling, Transition]:
    return state.scaling.after(t), t


def scaled(before: State, after: State, t: Transition) -> Transition:
    """Scales a transition. In a new one, s is scaled as it was when the action was chosen there."""
    if moments := after.scaling.observations:
        t = t.replace(
            phi=moments.standardised(t.phi) if before is after else before.scaling.input(t.phi),
            next_phi=moments.standardised(t.next_phi),
            next_phi_sampled=jax.tree.map(moments.standardised, t.next_phi_sampled),
        )
    return t.replace(reward=t.reward / after.scaling.reward_unit)


@cached
def with_scaling(
    algorithm: Algorithm, *, observations: bool = True, rewards: bool = True
) -> Algorithm:
    """Makes a network learn from inputs and rewards of about unit size.

    The results of a run, and the values from `predict`, stay in the problem's own units.

    Args:
        algorithm: An algorithm that is made of parts and has a network.
        observations: Whether to standardise each component of an input by its running mean and
            variance. Features per action are left as they are, and so is the input of a network
            that declares integers or flags.
        rewards: Whether to divide rewards by the running standard deviation of the discounted sum
            of past rewards.

    Returns:
        An algorithm with the same hyper-parameters. It keeps the statistics in `state.scaling`.

    Raises:
        ValueError: If the algorithm is not made of parts, has no network, or scales already.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.with_scaling(gtd.deep.td(gtd.networks.mlp([32, 32]))).name
        'scaled_deep_td'
    """
    parts = parts_of(algorithm, "with_scaling")
    if not parts.network or "scaling" in parts.stages:
        cause = "it scales already" if parts.network else "it has no network"
        raise ValueError(f"with_scaling does not apply to {algorithm.name}: {cause}")
    start = functools.partial(_start, parts.network, bool(observations), bool(rewards))
    stage = Stage(start, _count, scaled)
    return rebuilt(
        algorithm,
        dataclasses.replace(parts, stages={**parts.stages, "scaling": stage}),
        0,
        name=f"scaled_{algorithm.name}",
        label=f"Scaled {algorithm.label}",
        memory=(*algorithm.memory, "scaling.discounted", "scaling.starting"),
    )
