"""Problems on any jittable environment, whose errors can only be estimated."""

import dataclasses
import functools
import inspect
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gtd_jax.checks import inputs
from gtd_jax.learner.network import Values, weighted
from gtd_jax.learner.observations import arranged, as_pytree
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.sparse import Features
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.acting import (
    ACTION,
    NEXT_ACTION,
    UNDECIDED,
    Interactive,
    Outcome,
    ProblemState,
    importance_ratio,
)
from gtd_jax.problems.arguments import (
    FeatureFunction,
    Meaning,
    PolicyFunction,
    features_from,
    marked_features,
    meaning_of,
    observed,
)
from gtd_jax.problems.problem import Step, pytree, static
from gtd_jax.problems.sampling import as_key, draw_from
from gtd_jax.results.bounds import UNBOUNDED, Bounds
from gtd_jax.tracing.closures import call_with_copies
from gtd_jax.tracing.dtypes import cast, dtypes_of, is_float, settled
from gtd_jax.tracing.fingerprints import fingerprint_of_jaxpr
from gtd_jax.tracing.jaxprs import equations
from gtd_jax.tracing.trees import tree_index, tree_where
from gtd_jax.tracing.types import Array, Bits, Flag, Key, Scalar, Tree

T = TypeVar("T")
_STARTS = 256  # a network's start value averages this many, drawn with a key that no seed has


class Environment(Protocol):
    """Describes what `from_environment` needs: a jittable environment.

    For continuous actions, give it an attribute `action_space`, a `gtd.Box`, in place of
    `num_actions`. Its `step` then gets a vector that was clipped to the box. An attribute
    `reward_range`, with the lowest and the highest reward of a step, gives the intervals of an
    agent's returns their bounds.

    Any object with `num_actions`, `reset` and `step` will do, and it need not inherit from this
    class. States and observations are pytrees.

    Attributes:
        num_actions: The number of actions, which are numbered from 0.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> class Guess:
        ...     num_actions = 2
        ...
        ...     def reset(self, key):
        ...         coin = jax.random.bernoulli(key).astype(int)
        ...         return coin, jax.nn.one_hot(coin, 2)
        ...
        ...     def step(self, key, coin, action):
        ...         return coin, jax.nn.one_hot(coin, 2), action == coin, True, False
        >>> gtd.problems.from_environment(Guess(), discount=0.9).actions
        2
    """

    @property
    def num_actions(self) -> int:
        """The number of actions, which are numbered from 0."""

    def reset(self, key: Key, /) -> tuple[Tree, Tree]:
        """Starts an episode.

        Args:
            key: A JAX random key.

        Returns:
            A pair `(state, observation)`.
        """

    def step(self, key: Key, state: Any, action: Array, /) -> tuple[Tree, Tree, Scalar, Flag, Flag]:
        """Takes one action. It must not reset when the episode ends, since the problem does that.

        Args:
            key: A JAX random key.
            state: The state from `reset`, or from the previous step.
            action: An integer scalar below `num_actions`.

        Returns:
            A tuple `(state, observation, reward, terminated, truncated)`, of which the last three
            are scalars. After a termination the observation is not read, and may be anything.
        """


def actions_of(env: Environment) -> int | Box:
    """Returns an environment's `Box`, or else its number of actions."""
    space = getattr(env, "action_space", None)
    return space if isinstance(space, Box) else inputs.count("env.num_actions", env.num_actions)


def any_action(env: Environment) -> Array:
    """Returns an action of the shape and the dtype that an environment takes."""
    space = actions_of(env)
    return jnp.zeros(space.shape, jnp.float32) if isinstance(space, Box) else jnp.int32(0)


def is_environment(value: object) -> bool:
    """Whether a value is an instance with `reset` and `step`, even if it only forwards them."""
    if inspect.isclass(value) or inspect.ismodule(value) or not hasattr(value, "__dict__"):
        return False
    declared = any(hasattr(type(value), name) for name in ("step", "__getattr__"))
    return declared and all(callable(getattr(value, name, None)) for name in ("reset", "step"))


def in_32_bits(value: T) -> T:
    """Converts a 64-bit JAX array to 32 bits, or copies an environment with such arrays converted.

    The environments that it wraps are copied too. Any other value is returned as it is. A copy is
    also new to JAX, which would otherwise reuse its old trace of a jitted method.
    """
    if isinstance(value, jax.Array) and value.dtype.name in ("float64", "int64"):
        return cast(value, [value.dtype.name.replace("64", "32")])
    if not is_environment(value):
        return value
    fresh = object.__new__(type(value))  # copy.copy would recurse in a wrapper's __getattr__
    vars(fresh).update({name: in_32_bits(attribute) for name, attribute in vars(value).items()})
    return fresh


def _has_nan(observations: Tree) -> Flag:
    leaves = filter(is_float, jax.tree.leaves(observations))
    return jnp.array([jnp.isnan(leaf).any() for leaf in leaves], bool).any()


class EnvState(NamedTuple):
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

    def _reset(self, key: Key) -> EnvState:
        state, observation = self.env.reset(key)
        return EnvState(state, as_pytree(observation))

    def _step(
        self, key: Key, env_state: EnvState, action: Array
    ) -> tuple[EnvState, Scalar, Flag, Flag]:
        results = self.env.step(key, env_state.state, action)
        if len(results) != 5:
            raise ValueError(
                "env.step must return (state, observation, reward, terminated, truncated), but "
                f"returns {len(results)} values"
            )
        state, observation, reward, terminated, truncated = results
        name = "the observation from env.step"
        observation = arranged(name, as_pytree(observation), env_state.observation)
        return EnvState(state, observation), reward, terminated, truncated

    @functools.cached_property
    def _dtypes(self) -> tuple[DTypeLike, ...]:
        """The dtypes that the environment's state settles on after some steps.

        `reset` may give looser ones, as when it writes a velocity as the integer 0.
        """

        def step(env_state: EnvState) -> EnvState:
            return self._step(key(), env_state, any_action(self.env))[0]

        def key() -> Key:
            return as_key(jnp.zeros(2, jnp.uint32))

        with jax.enable_x64(False):
            first = jax.eval_shape(lambda: self._reset(key()))
            return dtypes_of(settled(functools.partial(jax.eval_shape, step), first))

    def reset(self, key: Key) -> EnvState:
        with jax.enable_x64(False):
            return cast(call_with_copies(self._reset, key), self._dtypes)

    def step(
        self, key: Key, env_state: EnvState, action: Array
    ) -> tuple[EnvState, Array, Array, Array]:
        """Returns the next state, the reward, and the terminated and truncated flags."""
        if isinstance(box := actions_of(self.env), Box):
            # A run reports an action that is not finite, so the environment need not cope with it.
            action = jnp.clip(jnp.nan_to_num(action), box.low, box.high).astype(jnp.float32)
        with jax.enable_x64(False):
            reached, reward, *ends = call_with_copies(self._step, key, env_state, action)
            env_state = cast(reached, self._dtypes)
        terminated, truncated = (jnp.asarray(flag, bool).reshape(()) for flag in ends)
        return env_state, jnp.asarray(reward, float).reshape(()), terminated, truncated

    @functools.cached_property
    def meaning(self) -> Meaning:
        """How its features are read."""
        features = jax.eval_shape(
            lambda bits: marked_features(self.features, self.reset(as_key(bits)).observation),
            jax.ShapeDtypeStruct((2,), jnp.uint32),
        )
        actions = actions_of(self.env)
        return meaning_of(self.features, features, 0 if isinstance(actions, Box) else actions)

    def features_at(self, env_state: EnvState) -> Features:
        """Raw features: [n], an image, or [A, n]."""
        return features_from(self.features, env_state.observation)

    def policies(self, env_state: EnvState) -> tuple[Array, Array]:
        def probabilities(policy: PolicyFunction) -> Array:
            return call_with_copies(lambda: jnp.asarray(policy(env_state.observation), float))

        return probabilities(self.behaviour), probabilities(self.target)

    def fingerprint(self) -> str:
        """Hashes what the environment, the features and both policies compute now."""

        def call_all(bits: Bits, action: Array) -> Tree:
            env_state = self.reset(as_key(bits))
            return (
                self.step(as_key(bits), env_state, action),
                self.features_at(env_state),
                self.policies(env_state),
            )

        shapes = (
            jax.ShapeDtypeStruct((2,), jnp.uint32),
            jax.eval_shape(lambda: any_action(self.env)),
        )
        traced = jax.make_jaxpr(call_all)(*shapes)
        if any(equation.primitive.name == "io_callback" for equation in equations(traced.jaxpr)):
            raise ValueError(
                "this environment has side effects (io_callback), so its runs cannot be batched or "
                "repeated. Step it in a loop of your own, with an agent's start, act and update"
            )
        return fingerprint_of_jaxpr(traced)


@pytree
class SimulatedProblem(Interactive):
    """An environment with policies and features that are functions of the observation."""

    known_finite: ClassVar[bool] = False

    simulator: Simulator = static()
    discount: Array
    mean_start_features: Array

    @property
    def default_metrics(self) -> tuple[str, ...]:
        # A network may have about as many weights as there are samples. Its RMSPBE then keeps most
        # of the sampling noise, so that is no default for a network.
        if self.held_out is None:
            return ("rmspbe",)
        return ("value",) if "rmsve" in dict(self.missing_errors) else ("rmsve",)

    @property
    def bits_width(self) -> int:
        return 8

    @property
    def actions(self) -> int | Box:
        return actions_of(self.simulator.env)

    @property
    def meaning(self) -> Meaning:
        return self.simulator.meaning

    @property
    def reward_bounds(self) -> tuple[Bounds, Bounds]:
        declared = getattr(self.simulator.env, "reward_range", UNBOUNDED)  # it is optional
        low, high = inputs.shaped(
            "reward_range", inputs.numbers("reward_range", declared, infinite=True), (2,)
        ).tolist()
        return (low, high), (low, high)

    def start_features(self, state: ProblemState) -> Array:
        return self.mean_start_features

    def mean_start_value(self, values: Values, state: ProblemState) -> Array:
        def value_at_start(key: Key) -> Array:
            env_state = self.simulator.reset(key)
            target = self.policies(env_state)[1] if self.values == "action" else None
            return weighted(values(self.encoder.observe(self.features_at(env_state))), target)

        return jax.vmap(value_at_start)(
            jax.random.split(as_key(jnp.uint32([3, 0])), _STARTS)
        ).mean()

    def env_reset(self, bits: Bits) -> EnvState:
        return self.simulator.reset(as_key(bits[4:6]))

    def env_step(self, bits: Bits, env_state: EnvState, action: Array) -> Outcome:
        reached, reward, terminated, truncated = self.simulator.step(
            as_key(bits[6:8]), env_state, action
        )
        # After a termination the observation may be anything, even NaN, so the previous one stays.
        observation = tree_where(terminated, env_state.observation, reached.observation)
        if self.simulator.features is not observed:
            # A comparison or a cast in the features would hide NaN. A run finds it in the reward.
            reward = jnp.where(_has_nan((env_state.observation, observation)), jnp.nan, reward)
        discount = jnp.where(terminated, 0.0, self.discount)
        return Outcome(
            EnvState(reached.state, observation), reward, discount, terminated, truncated
        )

    def features_at(self, env_state: EnvState) -> Features:
        return self.simulator.features_at(env_state)

    def policies(self, env_state: EnvState) -> tuple[Array, Array]:
        """The behaviour's and the target's probabilities, each [A]."""
        return self.simulator.policies(env_state)

    def init_state(self, bits: Bits) -> ProblemState:
        return self.start_episode(bits)

    def behaviour_action(self, bits: Bits, state: ProblemState) -> Array:
        if isinstance(self.actions, Box):
            raise ValueError("a problem with continuous actions has no behaviour policy to follow")
        drawn = draw_from(self.policies(state.env_state)[0], bits[ACTION])
        return jnp.where(state.action == UNDECIDED, drawn, state.action)

    def behaviour_step(self, bits: Bits, state: ProblemState) -> Step:
        behaviour, target = self.policies(state.env_state)
        action = self.behaviour_action(bits, state)
        next_state, outcome, ended = self.take_action(bits, state, action)
        behaviour_prob, target_prob = tree_index((behaviour, target), action)
        ratio = importance_ratio(target_prob, behaviour_prob)
        t = Transition(
            phi=self.features_at(state.env_state),
            reward=outcome.reward,
            discount=outcome.discount,
            next_phi=self.features_at(outcome.env_state),
            target_prob=target_prob,
            behaviour_prob=behaviour_prob,
            truncated=outcome.truncated,
        )
        if self.values == "state":
            return Step(next_state, self.encoder.complete(t.replace(rho=ratio)), ended)
        next_behaviour, next_target = self.policies(outcome.env_state)
        next_action = draw_from(next_behaviour, bits[NEXT_ACTION])
        t = t.replace(
            action=action,
            trace_rho=ratio,
            next_policy=next_target,
            next_behaviour=next_behaviour,
            next_action=next_action,
        )
        next_state = next_state._replace(action=jnp.where(ended, UNDECIDED, next_action))
        return Step(next_state, self.encoder.complete(t), ended)
