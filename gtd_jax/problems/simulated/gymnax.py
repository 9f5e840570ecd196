"""Problems from gymnax."""

import dataclasses
from typing import Any, Required, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks.extras import require
from gtd_jax.problems.arguments import FeatureFunction, PolicyFunction
from gtd_jax.problems.recipe import amended, brief, following_edits
from gtd_jax.problems.sampling import as_key
from gtd_jax.problems.simulated.environment import Question
from gtd_jax.problems.simulated.simulator import SimulatedProblem, in_32_bits
from gtd_jax.tracing.fingerprints import digest
from gtd_jax.tracing.types import Array, Key, Numbers, Tree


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
    env: Any
    params: Tree
    num_actions: int

    def reset(self, key: Key) -> tuple[Tree, Tree]:
        observation, state = self.env.reset(key, self.params)
        return state, observation

    def step(self, key: Key, state: Tree, action: Array) -> tuple[Tree, Tree, Array, Array, Array]:
        _, state, reward, terminated, truncated, info = self.env.step(
            key, state, action, self.params
        )
        return state, info["final_observation"], reward, terminated, truncated

    def endless(self) -> "_Adapter":
        """Without the reset at the time limit, which a Monte Carlo return has to run past."""
        env = core = in_32_bits(self.env)
        while "_env" in vars(core):
            core = core._env
        core.is_truncated = lambda state, params: jnp.zeros((), bool)
        return dataclasses.replace(self, env=env)

    def check_observations(self) -> None:
        """Refuse a wrapper that changes observations, but not the last one of an episode."""

        def step(key: Key) -> tuple[Tree, Tree, Array]:
            state, action = self.reset(key)[0], jnp.int32(0)
            seen, _, _, terminated, truncated, info = self.env.step(key, state, action, self.params)
            return seen, info["final_observation"], terminated | truncated

        with jax.enable_x64(False):
            seen, final, ended = jax.jit(step)(as_key(np.zeros(2, np.uint32)))
        leaves = jax.tree.leaves(seen), jax.tree.leaves(final)
        if not ended and not all(map(np.array_equal, *leaves)):
            raise ValueError(
                f"the wrapper or step of {type(self.env).__name__} changes the observation, but "
                "not info['final_observation'], which learners bootstrap from. Change both alike"
            )


def from_gymnax(env: Any, params: Any = None, **arguments: Unpack[_Arguments]) -> SimulatedProblem:
    """A problem on a gymnax environment with discrete actions.

    Args:
        env: The environment, wrapped or not, or its id.
        params: Its parameters, which hold its time limit. Default: its own.
        **arguments: `discount` and the other keywords of `from_environment`. A
            `time_limit` takes the place of the one in `params`.
    """
    gymnax = require("gymnax")
    env = gymnax.make(env)[0] if isinstance(env, str) else env
    if not hasattr(env, "default_params"):
        raise ValueError(f"env must be a gymnax environment or its id, got {env!r}")
    params = env.default_params if params is None else params
    space = env.action_space(params)
    if not isinstance(space, gymnax.environments.spaces.Discrete):
        raise ValueError(f"{env.name} has continuous actions; they must be discrete")
    described, limit = {"env": env.name, "params": repr(params)}, int(params.max_steps_in_episode)
    given: _Arguments = {"time_limit": limit, **arguments}
    question = Question(**given)
    if (question.time_limit or 0) > limit:
        params = params.replace(max_steps_in_episode=question.time_limit)

    def adapter() -> _Adapter:
        return _Adapter(in_32_bits(env), jax.tree.map(in_32_bits, params), int(space.n))

    def make() -> SimulatedProblem:
        if not env.step.__module__.startswith("gymnax.") or "_env" in vars(env):
            adapter().check_observations()
        problem = question.on(adapter(), adapter().endless())
        return amended(problem, digest=digest(np.bytes_(f"{described}{problem.identity}")))

    problem = following_edits(make, lambda: question.simulator(adapter()).fingerprint())
    recorded = described | {name: brief(own) for name, own in vars(question).items()}
    return amended(problem, factory="from_gymnax", arguments=recorded)
