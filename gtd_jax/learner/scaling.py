"""Scaling observations and rewards by their running statistics (Elsayed et al. 2024)."""

import dataclasses
import functools
from collections.abc import Callable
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
from gtd_jax.learner.parts import Parts, Seed, Stage
from gtd_jax.learner.sparse import Features, as_array
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import FEATURE_FIELDS, Transition
from gtd_jax.numerics.sums import Sum
from gtd_jax.tracing.dependence import of_outputs, union
from gtd_jax.tracing.differentiation import root
from gtd_jax.tracing.dtypes import is_float
from gtd_jax.tracing.jaxprs import shape_of
from gtd_jax.tracing.trees import tree_repeated, tree_where
from gtd_jax.tracing.types import Array, Flag, Scalar, Tree, Weights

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


class Centre(NamedTuple):
    """The one value for all states at which the TD errors so far sum to 0: b = Σr / Σ(1 − γ).

    The values less b are those of the rewards r − (1 − γ)b, whatever the discounts are.
    """

    value: Sum
    weight: Sum  # Σ(1 − γ). If it is infinite, b stays as it is

    def centred(self, t: Transition) -> Array:
        """Returns r − (1 − γ)b, or 0 if that is only rounding, which scaling would magnify."""
        gap = t.reward - (1 - t.discount) * self.value.total
        return jnp.where(abs(gap) > 4 * jnp.finfo(gap.dtype).eps * jnp.abs(t.reward), gap, 0 * gap)

    def after(self, t: Transition) -> "Centre":
        shape = self.value.total.shape
        gap, ending = (
            x.reshape(shape) for x in jnp.broadcast_arrays(self.centred(t), 1 - t.discount)
        )
        weight = self.weight.plus_unbounded(ending)
        return Centre(
            self.value.plus(gap / jnp.where(weight.total > 0, weight.total, jnp.inf)), weight
        )


Moments: TypeAlias = tuple[RunningMoments | None, RunningMoments | None]
Own: TypeAlias = tuple[Array, Array]  # the fields of a `Scaling` that belong to one episode


class Scaling(NamedTuple):
    """The running statistics of `with_scaling`. The moments of what is not scaled are None.

    Where one network makes K predictions, all that concerns rewards is [K].
    """

    observations: RunningMoments | None
    returns: RunningMoments | None  # of `discounted`
    discounted: Array  # u = r + γu, or r on an episode's last step
    starting: Array  # the next observation is an episode's first, and is not yet counted
    centre: Centre | None = None

    @classmethod
    def none(
        cls, network: Network | None, weights: Tree, x: Input, observations: bool, rewards: bool
    ) -> "Scaling":
        """The statistics before any step, for inputs like `x`."""
        # If each action's features were scaled separately, all actions would come to look alike.
        takes_floats = network is None or network.takes_floats
        if observations and takes_floats and not isinstance(x, PerAction):
            if network and not network.input_dtype:
                _refuse_indices(network, weights, network.as_input(x))
            moments = RunningMoments.none(jnp.shape(x))
        else:
            moments = None
        returns = RunningMoments.none(()) if rewards else None
        return cls(moments, returns, jnp.zeros(()), jnp.bool_(True))

    def after(self, t: Transition) -> "Scaling":
        observations, returns, discounted, starting, centre = self
        ended = jnp.logical_or(t.discount == 0, t.truncated)
        if observations:
            observations = observations.plus(t.phi, starting)
            observations = observations.plus(t.next_phi, jnp.any(t.discount != 0))
        if returns:
            centre = centre and centre.after(t)
            reward = centre.centred(t) if centre else t.reward
            earlier = jnp.where(ended, 0, t.discount * discounted)
            discounted = jnp.reshape(reward + earlier, discounted.shape)
            returns = returns.plus(discounted)
        return Scaling(observations, returns, discounted, ended.all(), centre)

    def for_copies(self, count: int) -> "Scaling":
        """Several environments share the moments, and each has the other fields for itself."""
        return Scaling(*self[:2], *tree_repeated(self[2:4], count))

    def after_each(self, transitions: Transition) -> "Scaling":
        """Counts a step of each environment in turn, but for those that are not active."""

        def count(moments: Moments, copy: tuple[Own, Transition]) -> tuple[Moments, Own]:
            own, t = copy
            old = Scaling(*moments, *own)
            new = tree_where(t.active, old.after(t), old)
            return new[:2], new[2:4]

        moments, own = lax.scan(count, self[:2], (self[2:4], transitions))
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
        if self.centre:  # while it explains all rewards, it is nearly all of the values
            unit = jnp.where(unit > 0, unit, jnp.abs(self.centre.value.total) / 10**5)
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
        uncentred = values(self.input(x)) * self.reward_unit
        return uncentred + self.centre.value.total if self.centre else uncentred


def _start(
    network: Network | None,
    params: Params,
    state: State,
    seed: Seed,
    *,
    observations: bool,
    rewards: bool,
    centre: bool,
) -> Scaling:
    t = seed.example
    scaling = Scaling.none(network, state.theta, t.phi, observations, rewards)
    if not rewards or t.action is not None:
        return scaling
    shape = jnp.shape(jnp.squeeze(t.reward))
    return scaling._replace(
        returns=RunningMoments.none(shape),
        discounted=jnp.zeros(shape),
        centre=Centre(Sum.zero(*shape), Sum.zero(*shape)) if centre else None,
    )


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
    reward = after.scaling.centre.centred(t) if after.scaling.centre else t.reward
    return t.replace(reward=reward / after.scaling.reward_unit)


def _with_constant(features: Features) -> Array:
    """Centred features cannot express the mean of the values, so a linear rule gets a 1 as well."""
    return jnp.append(as_array(features), 1)


def _scaled_for_linear(before: State, after: State, t: Transition) -> Transition:
    def changed(change: Callable[[Features], Array], t: Transition) -> Transition:
        return t.replace(**{k: change(v) for k, v in t.given.items() if k in FEATURE_FIELDS})

    return changed(_with_constant, scaled(before, after, changed(as_array, t)))


def _linear_value(state: State, x: Array) -> Array:
    return state.scaling.raw_values(lambda z: _with_constant(z) @ state.theta, x)


def _with_constant_weight(
    linear: Parts, parts: Parts, params: Params, theta: Weights, seed: Seed
) -> State:
    """Weights that a run goes on from have that one already."""
    lacks_it = theta.shape == seed.example.phi.shape
    return linear.start(parts, params, jnp.append(theta, 0) if lacks_it else theta, seed)


@cached
def with_scaling(
    algorithm: Algorithm, *, observations: bool = True, rewards: bool = True, centre: bool = True
) -> Algorithm:
    """Makes a learner learn from inputs and rewards of about unit size.

    The results of a run, and the values from `predict`, stay in the problem's own units. A linear
    learner gets a constant feature after the others, and so one more weight.

    Args:
        algorithm: An algorithm that is made of parts. If it has no network, it then learns only
            state values.
        observations: Whether to standardise each component of an input by its running mean and
            variance. Features per action are left as they are, and so is the input of a network
            that declares integers or flags.
        rewards: Whether to divide rewards by the running standard deviation of the discounted sum
            of past rewards.
        centre: Whether state values are also learned less their running mean, so that an offset in
            the rewards does not matter. It needs `rewards`. Action values are never centred.

    Returns:
        An algorithm with the same hyper-parameters. It keeps the statistics in `state.scaling`.

    Raises:
        ValueError: If the algorithm is not made of parts or scales already. If it has no network,
            and is for action values or average rewards, or has a `predict` of its own.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.with_scaling(gtd.deep.td(gtd.networks.mlp([32, 32]))).name
        'scaled_deep_td'
    """
    parts = parts_of(algorithm, "with_scaling")
    linear = parts.network is None
    causes = {
        "it scales already": "scaling" in parts.stages,
        "it has no network, and features of actions are not scaled": linear
        and algorithm.values == "action",
        "it has no network, and learns an average reward": linear and algorithm.differential,
        "its own predict would not see the scaled features": linear and algorithm.has_own_predict,
    }
    if cause := next((cause for cause, holds in causes.items() if holds), None):
        raise ValueError(f"with_scaling does not apply to {algorithm.name}: {cause}")
    start = functools.partial(
        _start, parts.network, observations=observations, rewards=rewards, centre=centre
    )
    stage = Stage(start, _count, _scaled_for_linear if linear else scaled)
    changes: dict[str, object] = {}
    if linear:
        parts = dataclasses.replace(parts, start=functools.partial(_with_constant_weight, parts))
        changes = {"values": "state", "predict": _linear_value}
    return rebuilt(
        algorithm,
        dataclasses.replace(parts, stages={**parts.stages, "scaling": stage}),
        0,
        name=f"scaled_{algorithm.name}",
        label=f"Scaled {algorithm.label}",
        memory=(*algorithm.memory, "scaling.discounted", "scaling.starting"),
        **changes,
    )
