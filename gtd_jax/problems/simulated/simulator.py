"""Problems on any jittable environment, whose errors can only be estimated."""

import dataclasses
import functools
import inspect
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gtd_jax.learner.network import Values, weighted
from gtd_jax.learner.sparse import Features, as_array, as_features
from gtd_jax.problems.acting import Interactive, Outcome, Position
from gtd_jax.problems.arguments import (
    FeatureFunction,
    PolicyFunction,
    features_from,
    image_shape,
)
from gtd_jax.problems.problem import Step, pytree, static
from gtd_jax.problems.sampling import as_key
from gtd_jax.tracing.closures import detached
from gtd_jax.tracing.dtypes import cast, dtypes_of, settled
from gtd_jax.tracing.fingerprints import fingerprint
from gtd_jax.tracing.types import Array, Flag, Key, Scalar, Tree, Words

T = TypeVar("T")
_STARTS = 256  # sampled for a network's start value, with a key that is no seed's


class Environment(Protocol):
    """A jittable environment with discrete actions. States and observations are pytrees."""

    @property
    def num_actions(self) -> int:
        """Actions are numbered from 0."""

    def reset(self, key: Key, /) -> tuple[Tree, Tree]:
        """Returns (state, observation)."""

    def step(self, key: Key, state: Any, action: Array, /) -> tuple[Tree, Tree, Scalar, Flag, Flag]:
        """Returns (state, observation, reward, terminated, truncated), without resetting."""


def is_environment(value: object) -> bool:
    """Whether it is an instance with `reset` and `step`, which a wrapper may only forward."""
    if inspect.isclass(value) or inspect.ismodule(value) or not hasattr(value, "__dict__"):
        return False
    declared = any(hasattr(type(value), name) for name in ("step", "__getattr__"))
    return declared and all(callable(getattr(value, name, None)) for name in ("reset", "step"))


def in_32_bits(value: T) -> T:
    """A pytree, or a copy of an environment and of those that it wraps, without 64-bit JAX arrays.

    A copy is also new to JAX, which would answer for a jitted method with its old trace.
    """
    if isinstance(value, jax.Array) and value.dtype.name in ("float64", "int64"):
        return cast(value, [value.dtype.name.replace("64", "32")])
    if not is_environment(value):
        return value
    fresh = object.__new__(type(value))  # copy.copy would recurse in a wrapper's __getattr__
    vars(fresh).update({name: in_32_bits(own) for name, own in vars(value).items()})
    return fresh


class Place(NamedTuple):
    state: Tree
    observation: Tree


@dataclasses.dataclass(frozen=True, eq=False)
class Simulator:
    """An environment with the functions of its observations.

    The environment always computes in 32 bits, so that a seed means the same with x64 on or off.
    """

    env: Environment
    features: FeatureFunction
    behaviour: PolicyFunction
    target: PolicyFunction

    @functools.cached_property
    def _dtypes(self) -> tuple[DTypeLike, ...]:
        """Of a place after some steps; `reset` may be looser, as with a velocity of 0."""

        def step(place: Place) -> Place:
            results = self.env.step(key(), place.state, jnp.int32(0))
            if len(results) != 5:
                raise ValueError(
                    "env.step must return (state, observation, reward, terminated, truncated), but "
                    f"returns {len(results)} values"
                )
            return Place(*results[:2])

        def key() -> Key:
            return as_key(jnp.zeros(2, jnp.uint32))

        with jax.enable_x64(False):
            first = jax.eval_shape(lambda: Place(*self.env.reset(key())))
            return dtypes_of(settled(functools.partial(jax.eval_shape, step), first))

    def reset(self, key: Key) -> Place:
        with jax.enable_x64(False):
            return cast(Place(*detached(self.env.reset, key)), self._dtypes)

    def step(self, key: Key, place: Place, action: Array) -> tuple[Place, Array, Array, Array]:
        """The next place, the reward, and whether the episode terminated or was truncated."""
        with jax.enable_x64(False):
            state, observation, reward, *ends = detached(self.env.step, key, place.state, action)
            place = cast(Place(state, observation), self._dtypes)
        terminated, truncated = (jnp.asarray(flag, bool).reshape(()) for flag in ends)
        return place, jnp.asarray(reward, float).reshape(()), terminated, truncated

    @functools.cached_property
    def input_shape(self) -> tuple[int, ...] | None:
        """That of the features, if they are an image."""

        def first(words: Words) -> Features:
            return as_features(self.features(self.reset(as_key(words)).observation))

        features = jax.eval_shape(first, jax.ShapeDtypeStruct((2,), jnp.uint32))
        return image_shape(self.features, features, int(self.env.num_actions))

    def features_at(self, place: Place, for_networks: bool = False) -> Features:
        """[n] or [A, n]."""
        features = features_from(self.features, place.observation, for_networks)
        return as_array(features).ravel() if self.input_shape else features

    def policies(self, place: Place) -> tuple[Array, Array]:
        def probabilities(policy: PolicyFunction) -> Array:
            return detached(lambda: jnp.asarray(policy(place.observation), float))

        return probabilities(self.behaviour), probabilities(self.target)

    def fingerprint(self) -> str:
        """Of all four, as they compute now."""

        def once(words: Words, action: Array) -> Tree:
            place = self.reset(as_key(words))
            return (
                self.step(as_key(words), place, action),
                self.features_at(place),
                self.policies(place),
            )

        shapes = jax.ShapeDtypeStruct((2,), jnp.uint32), jax.ShapeDtypeStruct((), jnp.int32)
        return fingerprint(once, *shapes)


@pytree
class SimulatedProblem(Interactive):
    """An environment with policies and features that are functions of the observation."""

    vetted: ClassVar[bool] = False

    simulator: Simulator = static()
    discount: Array
    mean_start_features: Array

    @property
    def default_metrics(self) -> tuple[str, ...]:
        # With about as many weights as samples, a projection keeps most of the noise.
        lacking = dict(self.lacking)
        if not self.for_networks or "rmspbe" in lacking:
            return ("rmspbe",)
        return ("value",) if "rmsve" in lacking else ("rmsve",)

    @property
    def noise_width(self) -> int:
        return 8

    @property
    def actions(self) -> int:
        return int(self.simulator.env.num_actions)

    def start_features(self, state: Position) -> Array:
        return self.mean_start_features

    def start_value_of(self, values: Values, state: Position) -> Array:
        def at(key: Key) -> Array:
            place = self.simulator.reset(key)
            target = self.policies(place)[1] if self.values == "action" else None
            return weighted(values(self.as_input(self.features_at(place))), target)

        return jax.vmap(at)(jax.random.split(as_key(jnp.uint32([3, 0])), _STARTS)).mean()

    def first_place(self, words: Words) -> Place:
        return self.simulator.reset(as_key(words[4:6]))

    def act(self, words: Words, place: Place, action: Array) -> Outcome:
        reached, reward, terminated, truncated = self.simulator.step(
            as_key(words[6:8]), place, action
        )
        # Anything may stand after a termination, even NaN, so the observation before it stays.
        observation = jax.tree.map(
            functools.partial(jnp.where, terminated), place.observation, reached.observation
        )
        discount = jnp.where(terminated, 0.0, self.discount)
        return Outcome(Place(reached.state, observation), reward, discount, terminated, truncated)

    def features_at(self, place: Place) -> Features:
        return self.simulator.features_at(place, self.for_networks)

    def policies(self, place: Place, features: Features | None = None) -> tuple[Array, Array]:
        """The behaviour's and the target's probabilities, each [A]."""
        return self.simulator.policies(place)

    def begin(self, words: Words) -> Position:
        return self.enter(words)

    def advance(self, words: Words, state: Position) -> Step:
        return self.follow(self.policies, words, state)
