"""Problems from a user's own jittable environment, or from gymnax."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.extras import require
from gtd_jax.errors import estimates
from gtd_jax.problems.acting import UNDECIDED
from gtd_jax.problems.finite.model import starting_weights
from gtd_jax.problems.problem import make_recipe, recorded
from gtd_jax.problems.simulated import rollouts
from gtd_jax.problems.simulated.simulator import Environment, SimulatedProblem, Simulator

_MONTE_CARLO_STATES = 2000
_FOR_CONTROL = (
    "it was made without policies, for agents; pass behaviour= or target= to get estimates"
)


@recorded
def from_environment(
    env: Environment,
    *,
    discount: float,
    features: Callable[[Any], Any],
    behaviour: Callable[[Any], Any] | None = None,
    target: Callable[[Any], Any] | None = None,
    time_limit: int | None = None,
    initial_weights: Any = None,
    samples: int | None = None,
    rollouts_per_state: int = 16,
    horizon: int = 2000,
) -> SimulatedProblem:
    """A problem on any `Environment`. Its errors are estimates, and results say so.

    Without any policy the problem is for agents, and nothing is estimated.

    Args:
        env: Has `num_actions`, `reset(key)` and `step(key, state, action)`.
        discount: γ.
        features: `observation -> [n]` for state values, or `-> [A, n]` for action values.
        behaviour: `observation -> [A]` probabilities. Default: uniform.
        target: Likewise. Default: the behaviour.
        time_limit: Truncate episodes after this many steps. Running by episodes needs one.
        initial_weights: [n]. Default 0.
        samples: Held-out transitions for the RMSPBE and NEU. Default: 2,000 to 50,000, fewer with
            more features. The RMSVE uses up to 2,000 of them.
        rollouts_per_state: Monte Carlo returns per held-out state, for the RMSVE.
        horizon: The most steps of such a rollout.
    """
    return _problem(env, env, **{k: v for k, v in locals().items() if k != "env"})


def _problem(
    env: Environment,
    endless_env: Environment,
    *,
    discount: Any,
    features: Any,
    behaviour: Any,
    target: Any,
    time_limit: Any,
    initial_weights: Any,
    samples: Any,
    rollouts_per_state: Any,
    horizon: Any,
) -> SimulatedProblem:
    if missing := [name for name in ("num_actions", "reset", "step") if not hasattr(env, name)]:
        raise ValueError(f"env must have num_actions, reset and step, but lacks {missing[0]}")
    actions = inputs.count("env.num_actions", env.num_actions)
    for_control = behaviour is None and target is None
    if behaviour is None:
        behaviour = lambda observation: jnp.full(actions, 1 / actions)  # noqa: E731
    simulator = Simulator(
        env,
        inputs.function("features", features),
        inputs.function("behaviour", behaviour),
        inputs.function("target", behaviour if target is None else target),
    )
    problem = SimulatedProblem(
        simulator=simulator,
        discount=np.float64(inputs.fraction("discount", discount)),
        mean_start_features=None,
        initial_weights=None,
        errors={},
        reward_scale=np.float64(1),
        off_policy=np.False_,
        values="state",
        episodic=time_limit is not None,
        time_limit=None if time_limit is None else inputs.count("time_limit", time_limit),
        estimated=True,
        lacking=tuple((name, _FOR_CONTROL) for name in ("rmspbe", "rmsve", "rmsbe", "neu")),
    )
    shape = _feature_shape(problem, actions)
    problem = dataclasses.replace(
        problem,
        values="action" if len(shape) == 2 else "state",
        initial_weights=starting_weights(initial_weights, shape[-1]),
    )
    repeats, horizon = (
        inputs.count("rollouts_per_state", rollouts_per_state),
        inputs.count("horizon", horizon),
    )
    samples = int(np.clip(2**22 // shape[-1], 2000, 50_000)) if samples is None else samples
    samples = inputs.count("samples", samples)
    with jax.default_matmul_precision("highest"):
        start = np.asarray(rollouts.mean_start_features(problem, 1000, shape[-1]), np.float64)
        problem = dataclasses.replace(
            problem, mean_start_features=inputs.numbers("features", start)
        )
        if not for_control:
            problem = _with_estimates(problem, endless_env, samples, repeats, horizon)
    definition = [start.astype(np.float32), problem.discount, problem.initial_weights, time_limit]
    return dataclasses.replace(problem, recipe=make_recipe("", {}, [definition, problem.recipe]))


def _feature_shape(problem: SimulatedProblem, actions: int) -> tuple[int, ...]:
    def at_start() -> Any:
        place = problem.first_place(jnp.zeros(problem.noise_width, jnp.uint32))
        return problem.features_at(place), *problem.policies(place)

    phi, behaviour, target = jax.eval_shape(at_start)
    inputs.shaped("the result of behaviour", behaviour, (actions,))
    inputs.shaped("the result of target", target, (actions,))
    if not phi.shape or phi.shape[:-1] not in ((), (actions,)):
        raise ValueError(f"features must return shape (n,) or ({actions}, n), got {phi.shape}")
    return phi.shape


def _with_estimates(
    problem: SimulatedProblem, endless_env: Environment, samples: int, repeats: int, horizon: int
) -> SimulatedProblem:
    per_stream = math.ceil(samples / rollouts.STREAMS)
    stream_length = min(20_000, max(2000, 4 * (problem.time_limit or 0)))
    found = jax.device_get(
        rollouts.held_out(problem, per_stream, math.ceil(stream_length / per_stream))
    )
    t = found.transition
    behaviour = inputs.distributions("behaviour", inputs.numbers("behaviour", found.behaviour))
    target = inputs.distributions("target", inputs.numbers("target", found.target))
    if (uncovered := (target > 0) & (behaviour == 0)).any():
        raise ValueError(
            f"the target policy takes action {np.argwhere(uncovered)[0, 1]} at an observation "
            "where the behaviour policy never does"
        )
    inputs.numbers("features", getattr(t.phi, "values", t.phi))
    reward_scale = np.abs(inputs.numbers("rewards", t.reward)).max()
    errors, lacking = estimates.projected_estimates(t), {"rmsbe": estimates.NO_RMSBE}

    chosen = np.random.RandomState(0).permutation(len(target))[:_MONTE_CARLO_STATES]
    places, phi, actions = jax.tree.map(
        lambda leaf: leaf[chosen], (found.place, t.phi, found.action)
    )
    actions = actions if problem.values == "action" else np.full_like(actions, UNDECIDED)
    endless = dataclasses.replace(
        problem, simulator=dataclasses.replace(problem.simulator, env=endless_env)
    )
    values, left = rollouts.returns(endless, places, actions, repeats, horizon)
    if left > 10 * rollouts.NEGLIGIBLE:
        lacking["rmsve"] = (
            f"its true values could not be estimated, because the target policy's returns are "
            f"unfinished after horizon={horizon} steps. Raise that, or lower the discount"
        )
    else:
        errors["rmsve"] = estimates.value_estimate(phi, values)
    return dataclasses.replace(
        problem,
        errors=errors,
        lacking=tuple(lacking.items()),
        reward_scale=reward_scale,
        off_policy=(np.abs(target - behaviour) > 1e-6).any(),
        recipe={"samples": [found.action, *map(np.float32, (t.reward, behaviour, target))]},
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _Gymnax:
    env: Any
    params: Any
    num_actions: int

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        observation, state = self.env.reset(key, self.params)
        return state, observation

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        _, state, reward, terminated, truncated, info = self.env.step(
            key, state, action, self.params
        )
        return state, info["final_observation"], reward, terminated, truncated


def from_gymnax(env: Any, params: Any = None, **arguments: Any) -> SimulatedProblem:
    """A problem on a gymnax environment with discrete actions.

    Args:
        env: The environment, or its id.
        params: Its parameters, which hold its time limit. Default: its own.
        **arguments: `discount`, `features` and the other keywords of `from_environment`.
    """
    gymnax = require("gymnax")
    env = gymnax.make(env)[0] if isinstance(env, str) else env
    if not hasattr(env, "default_params"):
        raise ValueError(f"env must be a gymnax environment or its id, got {env!r}")
    params = env.default_params if params is None else params
    space = env.action_space(params)
    if not isinstance(space, gymnax.environments.spaces.Discrete):
        raise ValueError(f"{env.name} has continuous actions; they must be discrete")
    limit = int(params.max_steps_in_episode)
    call = inspect.signature(from_environment).bind(env, **{"time_limit": limit} | arguments)
    call.apply_defaults()
    # gymnax resets at its time limit, which a Monte Carlo return has to run past.
    later = params.replace(max_steps_in_episode=limit + call.kwargs["horizon"] + 1)
    limited, endless = (_Gymnax(env, own, int(space.n)) for own in (params, later))
    problem: Any = _problem(limited, endless, **call.kwargs)
    described = {"env": env.name, "params": repr(params)}
    recipe = make_recipe(
        "from_gymnax", described | call.kwargs, np.bytes_(f"{described}{problem.identity}")
    )
    return dataclasses.replace(problem, recipe=recipe)
