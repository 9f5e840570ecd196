"""Problems on any jittable environment, whose errors can only be estimated."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from gtd_jax.learner.sparse import as_features
from gtd_jax.problems.acting import Interactive, Outcome, Position
from gtd_jax.problems.problem import Step, pytree, static
from gtd_jax.problems.sampling import as_key


class Environment(Protocol):
    """A jittable environment with discrete actions. States and observations are pytrees."""

    @property
    def num_actions(self) -> int:
        """Actions are numbered from 0."""

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """Returns (state, observation)."""

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        """Returns (state, observation, reward, terminated, truncated), without resetting."""


class Place(NamedTuple):
    state: Any
    observation: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Simulator:
    """An environment with the functions of its observations."""

    env: Environment
    features: Callable[[Any], Any]
    behaviour: Callable[[Any], Any]
    target: Callable[[Any], Any]

    @functools.cached_property
    def dtypes(self) -> Any:
        """Of a place after a step; `reset` may be looser, as with a velocity of 0."""

        def one_step(key: Any) -> Place:
            return Place(*self.env.step(key, self.env.reset(key)[0], jnp.int32(0))[:2])

        with jax.enable_x64(False):
            place = jax.eval_shape(lambda: one_step(jax.random.key(0)))
        return [leaf.dtype for leaf in jax.tree.leaves(place)]

    def place(self, state: Any, observation: Any) -> Place:
        leaves, structure = jax.tree.flatten(Place(state, observation))
        return jax.tree.unflatten(structure, map(jnp.asarray, leaves, self.dtypes))


@pytree
class SimulatedProblem(Interactive):
    """An environment with policies and features that are functions of the observation.

    The environment always computes in 32 bits, so that a seed means the same with x64 on or off.
    """

    simulator: Simulator = static()
    discount: Any
    mean_start_features: Any

    @property
    def noise_width(self) -> int:
        return 8

    def start_features(self, state: Any) -> Any:
        return self.mean_start_features

    def first_place(self, words: Any) -> Place:
        key = as_key(words[4:6])
        with jax.enable_x64(False):
            return self.simulator.place(*self.simulator.env.reset(key))

    def act(self, words: Any, place: Place, action: Any) -> Outcome:
        key = as_key(words[6:8])
        with jax.enable_x64(False):
            state, observation, reward, *ends = self.simulator.env.step(key, place.state, action)
            place = self.simulator.place(state, observation)
        terminated, truncated = (jnp.asarray(flag, bool).reshape(()) for flag in ends)
        discount = jnp.where(terminated, 0.0, self.discount)
        return Outcome(
            place, jnp.asarray(reward, float).reshape(()), discount, terminated, truncated
        )

    def features_at(self, place: Place) -> Any:
        return as_features(self.simulator.features(place.observation))

    def policies(self, place: Place, features: Any = None) -> tuple[Any, Any]:
        """The behaviour's and the target's probabilities, each [A]."""
        chosen = self.simulator.behaviour, self.simulator.target
        behaviour, target = (jnp.asarray(policy(place.observation), float) for policy in chosen)
        return behaviour, target

    def begin(self, words: Any) -> Position:
        return self.enter(words)

    def advance(self, words: Any, state: Position) -> Step:
        return self.follow(self.policies, words, state)
