"""Problems from gymnax."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Required, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks.extras import require
from gtd_jax.features import dense, state_aggregation
from gtd_jax.learner.observations import is_whole_number
from gtd_jax.learner.spaces import Box
from gtd_jax.problems.arguments import FeatureFunction, PolicyFunction, observed
from gtd_jax.problems.recipe import brief, with_recipe
from gtd_jax.problems.remaking import following_edits
from gtd_jax.problems.sampling import as_key
from gtd_jax.problems.simulated.environment import EnvironmentOptions
from gtd_jax.problems.simulated.simulator import (
    SimulatedProblem,
    any_action,
    in_32_bits,
    is_environment,
)
from gtd_jax.problems.sketching import joined, sketch
from gtd_jax.results.bounds import UNBOUNDED, Bounds
from gtd_jax.tracing.fingerprints import digest
from gtd_jax.tracing.types import Array, Key, Numbers, Tree

if TYPE_CHECKING:
    from gymnax.environments.environment import Environment, EnvParams
    from gymnax.environments.spaces import Space

# gymnax declares no range of rewards, so these are from its code, by the module of the class.
_REWARD_RANGES = {
    "gymnax.environments.classic_control.acrobot": (-1, 0),
    "gymnax.environments.classic_control.cartpole": (0, 1),
    "gymnax.environments.classic_control.mountain_car": (-1, -1),
}


class _Arguments(TypedDict, total=False):
    discount: Required[float]
    features: FeatureFunction | None
    behaviour: PolicyFunction | None
    target: PolicyFunction | None
    time_limit: int | None
    initial_weights: Numbers | None
    samples: int | None
    rollouts_per_state: int
    horizon: int


@dataclasses.dataclass(frozen=True, eq=False)
class _Adapter:
    """Presents a gymnax environment and its parameters as an `Environment`."""

    env: "Environment"
    params: "EnvParams"
    num_actions: int
    action_space: Box | None
    action_shape: tuple[int, ...]

    @property
    def reward_range(self) -> Bounds:
        """It is unknown for a wrapper or a subclass, which may change the rewards."""
        return _REWARD_RANGES.get(type(self.env).__module__, UNBOUNDED)

    def reset(self, key: Key) -> tuple[Tree, Tree]:
        observation, state = self.env.reset(key, self.params)
        return state, observation

    def step(self, key: Key, state: Tree, action: Array) -> tuple[Tree, Tree, Array, Array, Array]:
        _, state, reward, terminated, truncated, final_observation = self._step(key, state, action)
        return state, final_observation, reward, terminated, truncated

    def _step(
        self, key: Key, state: Tree, action: Array
    ) -> tuple[Tree, Tree, Array, Array, Array, Tree]:
        """Steps as gymnax 1.0 does, but returns the final observation instead of `info`."""
        observation, state, reward, *flags, info = self.env.step(
            key, state, action.reshape(self.action_shape), self.params
        )
        if len(flags) == 1 and {"terminated", "truncated"} <= info.keys():
            # A wrapper may have ended the episode on its own, which only `done` shows.
            done = jnp.asarray(flags[0], bool)
            truncated = jnp.asarray(info["truncated"], bool)
            flags = [done & jnp.logical_or(info["terminated"], ~truncated), done & truncated]
        if len(flags) != 2 or "final_observation" not in info:
            raise ValueError(
                f"the step of {type(self.env).__name__} must tell terminated from truncated, and "
                "give the observation from before a reset. As in gymnax 1.0, return (observation, "
                "state, reward, terminated, truncated, info), with info['final_observation']"
            )
        return observation, state, reward, flags[0], flags[1], info["final_observation"]

    def unlimited(self) -> "_Adapter":
        """Returns a copy with no reset at the time limit, which Monte Carlo returns run past."""
        layers = [env := in_32_bits(self.env)]
        for layer in layers:
            layers += filter(is_environment, vars(layer).values())
            vars(layer)["is_truncated"] = lambda state, params: jnp.zeros((), bool)
        return dataclasses.replace(self, env=env)

    def check_unlimited(self) -> None:
        """Refuses a wrapper whose time limit `unlimited` cannot lift."""
        one_step_limit = dataclasses.replace(
            self.unlimited(), params=self.params.replace(max_steps_in_episode=1)
        )
        with jax.enable_x64(False):
            step = jax.jit(
                lambda key: one_step_limit.step(
                    key, one_step_limit.reset(key)[0], any_action(self)
                )[-1]
            )
            truncated = step(as_key(np.zeros(2, np.uint32)))
        if truncated:
            raise ValueError(
                f"the time limit of {type(self.env).__name__} cannot be lifted, as Monte Carlo "
                "returns and time_limit=None need. Hold a wrapped environment in an attribute, and "
                "leave the limit to its is_truncated"
            )

    def check_observations(self) -> None:
        """Refuses a wrapper that changes observations, but not the last one of an episode."""

        def step(key: Key) -> tuple[Tree, Tree, Array]:
            observation, _, _, terminated, truncated, final_observation = self._step(
                key, self.reset(key)[0], any_action(self)
            )
            return observation, final_observation, terminated | truncated

        with jax.enable_x64(False):
            observation, final_observation, ended = jax.jit(step)(as_key(np.zeros(2, np.uint32)))
        leaves = jax.tree.leaves(observation), jax.tree.leaves(final_observation)
        if not ended and not all(map(np.array_equal, *leaves)):
            raise ValueError(
                f"the wrapper or step of {type(self.env).__name__} changes the observation, but "
                "not info['final_observation'], which learners bootstrap from. Change both alike"
            )


def _tabular(space: "Space", observation: Tree) -> FeatureFunction | None:
    """Makes features that are one-hot in each discrete part of a space, or None if it has none.

    `observation` has the shapes of a real one, since a wrapper may have left the space as it was.
    """
    spaces = require("gymnax").environments.spaces
    if isinstance(space, spaces.Discrete):
        if getattr(observation, "size", 0) != 1:
            return None
        if not is_whole_number(observation):
            raise ValueError(
                "the observation space is Discrete, but the observation is a float. If it numbers "
                f"a state, pass features=gtd.features.state_aggregation(range({space.n})). If it "
                "is a quantity, pass features=jnp.ravel"
            )
        return state_aggregation(np.arange(space.n))
    if isinstance(space, spaces.Dict) and isinstance(observation, Mapping):
        members = {key: space.spaces.get(key) for key in sorted(observation)}
    elif isinstance(space, spaces.Tuple) and isinstance(observation, tuple | list):
        members = dict(enumerate(space.spaces))
    else:
        return None
    parts = {key: _tabular(part, observation[key]) for key, part in members.items()}

    def features(entries: Mapping[object, Tree]) -> Array:
        return observed([dense(part or observed)(entries[key]) for key, part in parts.items()])

    return features if any(parts.values()) else None


def _actions(name: str, space: "Space") -> tuple[int, Box | None, tuple[int, ...]]:
    """Returns the fields of an `_Adapter` that describe a space of actions."""
    spaces = require("gymnax").environments.spaces
    if isinstance(space, spaces.Discrete):
        return int(space.n), None, ()
    if not isinstance(space, spaces.Box):
        raise ValueError(f"the actions of {name} must be Discrete or a Box, but are {space!r}")
    low, high = (np.broadcast_to(bound, space.shape).ravel() for bound in (space.low, space.high))
    return 0, Box(low, high), tuple(space.shape)


def _default_features(adapter: _Adapter) -> FeatureFunction | None:
    try:
        space = adapter.env.observation_space(adapter.params)
    except (AttributeError, NotImplementedError):
        return None
    with jax.enable_x64(False):
        observation = jax.eval_shape(lambda: adapter.reset(as_key(np.zeros(2, np.uint32)))[1])
    return _tabular(space, observation)


def from_gymnax(
    env: Any, params: "EnvParams | None" = None, **arguments: Unpack[_Arguments]
) -> SimulatedProblem:
    """Makes a problem from a gymnax environment, with discrete or continuous actions.

    As in `from_environment`, errors are estimated only if there is a `behaviour` or a `target`.

    Args:
        env: The environment, wrapped or not, or its id.
        params: The environment's parameters, which hold its time limit. Default: its
            `default_params`.
        **arguments: `discount`, which is required, and the other keywords of `from_environment`. A
            `time_limit` replaces the one in `params`, and None lifts it. A discrete observation
            has tabular features by default.

    Returns:
        A problem that agents can act in, and that learners can follow the behaviour policy in.

    Raises:
        ImportError: If gymnax is not installed.
        TypeError: If `discount` is missing, or a keyword is not one of `from_environment`'s.
        ValueError: If `env` is not a gymnax environment that can be used, or its `step` does
            not tell termination from truncation and give the final observation. If a wrapper
            changes observations but not the final one, or hides a time limit that has to be
            lifted. Also in the cases that `from_environment` refuses.

    Examples:
        >>> import gtd_jax as gtd
        >>> car = gtd.problems.from_gymnax("MountainCar-v0", discount=0.99)
        >>> car.actions, car.time_limit, car.initial_weights.shape
        (3, 200, (2,))
    """
    gymnax = require("gymnax")
    if isinstance(env, str):
        with jax.enable_x64(False):  # some draw their layout as they are made
            env = gymnax.make(env)[0]
    if not hasattr(env, "default_params"):
        raise ValueError(f"env must be a gymnax environment or its id, got {env!r}")
    params = env.default_params if params is None else params
    space = env.action_space(params)
    actions = _actions(env.name, space)
    described = {"env": env.name, "params": repr(params)}
    limit = int(params.max_steps_in_episode)
    keywords: _Arguments = {"time_limit": limit, **arguments}
    options = EnvironmentOptions(**keywords)
    if (options.time_limit or 0) > limit:
        params = params.replace(max_steps_in_episode=options.time_limit)

    def adapter() -> _Adapter:
        limited = _Adapter(in_32_bits(env), jax.tree.map(in_32_bits, params), *actions)
        return limited if options.time_limit else limited.unlimited()

    options.features = options.features or _default_features(adapter())
    bare = isinstance(env, gymnax.environments.environment.Environment)

    def make() -> SimulatedProblem:
        if not (bare and getattr(env.step, "__module__", "").startswith("gymnax.")):
            adapter().check_observations()
            if options.behaviour or options.target or not options.time_limit:
                adapter().check_unlimited()
        problem = options.on(adapter(), adapter().unlimited())
        record = problem.record
        named = [np.bytes_(env.name), np.bytes_(repr(adapter().params))]
        assert record.sketch is not None
        summary = joined([sketch(named, []), record.sketch])
        # Up to release 0.2.0, time_limit=None kept the limit, and so named another problem.
        former = digest(np.bytes_(f"{described}{record.former_digest}"))
        former = former if options.time_limit else ""
        return with_recipe(problem, digest=summary.outline, sketch=summary, former_digest=former)

    problem = following_edits(make, lambda: options.simulator(adapter()).fingerprint())
    recorded = described | {name: brief(value) for name, value in vars(options).items()}
    return with_recipe(problem, factory="from_gymnax", arguments=recorded)
