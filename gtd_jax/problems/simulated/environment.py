"""Problems from a jittable environment, with errors that are estimated by sampling it."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.machine import fits_memory
from gtd_jax.errors import estimates
from gtd_jax.errors.network import HeldOut
from gtd_jax.learner.encoder import LinearEncoder
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.sparse import NOT_FINITE, Features
from gtd_jax.problems.acting import UNDECIDED
from gtd_jax.problems.arguments import (
    FeatureFunction,
    PolicyFunction,
    observed,
    starting_weights,
)
from gtd_jax.problems.problem import ERRORS, few_columns
from gtd_jax.problems.recipe import recorded, with_recipe
from gtd_jax.problems.remaking import following_edits, once_per_encoder
from gtd_jax.problems.sampling import as_key
from gtd_jax.problems.simulated import rollouts
from gtd_jax.problems.simulated.simulator import (
    Environment,
    EnvState,
    SimulatedProblem,
    Simulator,
    actions_of,
    in_32_bits,
)
from gtd_jax.problems.sketching import sketch
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.fingerprints import digest
from gtd_jax.tracing.types import Array, Numbers, Tree

_MONTE_CARLO_STATES = 2000
_FOR_CONTROL = (
    "it was made without policies, for agents; pass behaviour= or target= to get estimates"
)


@recorded
def from_environment(
    env: Environment,
    *,
    discount: float,
    features: FeatureFunction | None = None,
    behaviour: PolicyFunction | None = None,
    target: PolicyFunction | None = None,
    time_limit: int | None = None,
    initial_weights: Numbers | None = None,
    samples: int | None = None,
    rollouts_per_state: int = 16,
    horizon: int = 2000,
) -> SimulatedProblem:
    """Makes a problem from any jittable `Environment`.

    With a `behaviour` or a `target`, the RMSPBE, NEU and RMSVE are estimated from samples, and
    results say so. Without either, the problem is for agents, and nothing is estimated.

    Args:
        env: An object with `num_actions`, `reset(key)` and `step(key, state, action)`.
        discount: The discount γ.
        features: `observation -> [n]` or an image for state values, or `-> gtd.PerAction([A, n])`
            for action values. Default: the observation itself.
        behaviour: The policy that acts, as `observation -> [A]` probabilities. Default: uniform.
        target: The policy whose values are learned, in the same form. Default: the behaviour.
        time_limit: Episodes are truncated after this many steps. Running by episodes needs one.
        initial_weights: [n] weights to start from. Default: zeros.
        samples: How many transitions to hold out for the RMSPBE and NEU. Default: 2,000 to 50,000,
            fewer with more features, and 2,000 for a network. The RMSVE of linear weights uses at
            most 2,000 of them.
        rollouts_per_state: How many Monte Carlo returns to average per held-out state, for the
            RMSVE.
        horizon: The most steps that such a rollout takes. If the returns are unfinished by then,
            the problem has no RMSVE.

    Returns:
        A problem that agents can act in, and that learners can follow the behaviour policy in.

    Raises:
        ValueError: If `env` lacks one of its three members or its `step` does not return five
            values, a number is out of range, or a function cannot be called or returns the wrong
            shape. If the samples show features or rewards that are not finite, probabilities that
            do not sum to 1, or an action of the target that the behaviour never takes. If the
            weights or the samples would not fit in memory.

    Examples:
        >>> import gtd_jax as gtd, jax.numpy as jnp
        >>> class Corridor:
        ...     num_actions = 2
        ...
        ...     def reset(self, key):
        ...         return 0.0, 0.0
        ...
        ...     def step(self, key, position, action):
        ...         position = position + 0.25 * action
        ...         return position, position, -1.0, position >= 1, False
        >>> problem = gtd.problems.from_environment(
        ...     Corridor(), discount=0.9, features=lambda position: jnp.array([1, position])
        ... )
        >>> problem.values, problem.actions, problem.initial_weights.shape
        ('state', 2, (2,))
    """
    options = EnvironmentOptions(
        **{name: value for name, value in locals().items() if name != "env"}
    )
    needed = [] if isinstance(getattr(env, "action_space", None), Box) else ["num_actions"]
    if missing := [name for name in (*needed, "reset", "step") if not hasattr(env, name)]:
        raise ValueError(
            "env must have num_actions or a gtd.Box for action_space, and reset and step, but "
            f"lacks {missing[0]}"
        )
    return following_edits(
        lambda: options.on(env_copy := in_32_bits(env), env_copy),
        lambda: options.simulator(in_32_bits(env)).fingerprint(),
    )


@dataclasses.dataclass(kw_only=True)
class EnvironmentOptions:
    """The checked keywords of `from_environment`."""

    discount: float
    features: FeatureFunction | None = None
    behaviour: PolicyFunction | None = None
    target: PolicyFunction | None = None
    time_limit: int | None = None
    initial_weights: Numbers | None = None
    samples: int | None = None
    rollouts_per_state: int = 16
    horizon: int = 2000

    def __post_init__(self) -> None:
        self.discount = inputs.fraction("discount", self.discount)
        self.rollouts_per_state = inputs.count("rollouts_per_state", self.rollouts_per_state)
        self.horizon = inputs.count("horizon", self.horizon)
        for name in ("time_limit", "samples"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, inputs.count(name, value))
        for name in ("features", "behaviour", "target"):
            if (value := getattr(self, name)) is not None:
                inputs.function(name, value)
        if self.initial_weights is not None:
            self.initial_weights = inputs.numbers("initial_weights", self.initial_weights)

    def simulator(self, env: Environment) -> Simulator:
        if isinstance(actions_of(env), Box) and (self.behaviour or self.target):
            raise ValueError("behaviour and target need discrete actions, but these are continuous")
        actions = _policy_size(env)
        behaviour = self.behaviour or (lambda observation: jnp.full(actions, 1 / actions))
        return Simulator(env, self.features or observed, behaviour, self.target or behaviour)

    def on(self, env: Environment, unlimited: Environment) -> SimulatedProblem:
        """Makes the problem. `unlimited` is the same environment without its time limit."""
        simulator = self.simulator(env)
        shape = _feature_shape(simulator)
        fits_memory(64 * shape[-1], f"weights for {shape[-1]:,} features", "Lower the features")
        weights = starting_weights(self.initial_weights, shape[-1])
        problem = SimulatedProblem(
            simulator=simulator,
            discount=np.float64(self.discount),
            mean_start_features=np.zeros(shape[-1]),
            initial_weights=weights,
            errors={},
            value_scale=np.float64(1),  # a run raises it to the rewards that it meets
            off_policy=np.False_,
            values="action" if len(shape) == 2 else "state",
            episodic=self.time_limit is not None,
            time_limit=self.time_limit,
            estimated=True,
            encoder=LinearEncoder(simulator.meaning.image),
            missing_errors=tuple((name, _FOR_CONTROL) for name in ERRORS),
            differential=None if self.discount == 1 else False,
        )
        start = np.asarray(rollouts.mean_start_features(problem, 1000, shape[-1]), np.float64)
        _check_finite(start)
        scale = np.maximum(1, np.abs(start) @ np.abs(weights))
        columns = few_columns(np.flatnonzero(start), len(start))
        problem = dataclasses.replace(
            problem, mean_start_features=start, start_columns=columns, value_scale=scale
        )
        definition: list[Tree] = [problem.discount, weights, self.time_limit]
        if isinstance(box := problem.actions, Box):
            definition += [box.low, box.high]
        sampled: list[np.ndarray] = []
        if self.behaviour or self.target:
            samples = self._held_out(problem, int(np.clip(2**22 // shape[-1], 2000, 50_000)))
            problem = self._with_estimates(problem, samples, self.simulator(unlimited))
            numbers = samples.transition.reward, samples.behaviour, samples.target
            sampled = [
                np.asarray(samples.action),
                *(np.asarray(array, np.float32) for array in numbers),
            ]
            sample = functools.partial(self._with_returns, self.simulator(unlimited))
            problem = with_recipe(problem, held_out=once_per_encoder(sample))
        # The mean start features are sketched as one column. One of them may be near 0, so their
        # rounding has to be judged against the largest.
        summary = sketch(
            definition, [start[:, None], [array.reshape(len(array), -1) for array in sampled]]
        )
        former = digest([np.float32(start), definition, sampled])
        return with_recipe(problem, digest=summary.outline, sketch=summary, former_digest=former)

    def _held_out(self, problem: SimulatedProblem, by_default: int) -> rollouts.Samples:
        count = self.samples or by_default
        bytes_per_sample = (
            bytes_of(jax.eval_shape(lambda: rollouts.held_out(problem, 1, 1))) / rollouts.STREAMS
        )
        fits_memory(
            4 * bytes_per_sample * count, f"{count:,} samples", "Lower samples or the features"
        )
        per_stream = math.ceil(count / rollouts.STREAMS)
        length = min(20_000, max(2000, 4 * (problem.time_limit or 0)))
        samples = jax.device_get(
            rollouts.held_out(problem, per_stream, math.ceil(length / per_stream))
        )
        behaviour = inputs.distributions(
            "behaviour", inputs.numbers("behaviour", samples.behaviour)
        )
        target = inputs.distributions("target", inputs.numbers("target", samples.target))
        if (uncovered := (target > 0) & (behaviour == 0)).any():
            raise ValueError(
                f"the target policy takes action {np.argwhere(uncovered)[0, 1]} at an observation "
                "where the behaviour policy never does"
            )
        _check_finite(samples.transition.phi, samples.transition.next_phi)
        if not np.isfinite(samples.transition.reward).all():
            raise ValueError("env gave rewards that are not finite, or an observation that is NaN")
        return samples._replace(behaviour=behaviour, target=target)

    def _returns(
        self, problem: SimulatedProblem, samples: rollouts.Samples, unlimited: Simulator
    ) -> tuple[np.ndarray, Array, dict[str, str]]:
        """Returns Monte Carlo values, the discount left at the horizon, and the missing errors."""
        actions = (
            samples.action
            if problem.values == "action"
            else np.full_like(samples.action, UNDECIDED)
        )
        values, discount_left = rollouts.returns(
            dataclasses.replace(problem, simulator=unlimited),
            samples.env_state,
            actions,
            self.rollouts_per_state,
            self.horizon,
        )
        missing_errors = {"rmsbe": estimates.NO_RMSBE}
        if discount_left > 10 * rollouts.NEGLIGIBLE:
            missing_errors["rmsve"] = (
                f"its true values could not be estimated, because {self._unfinished}"
            )
        return np.asarray(values), discount_left, missing_errors

    @property
    def _unfinished(self) -> str:
        return (
            f"the target policy's returns are unfinished after horizon={self.horizon} steps. "
            "Raise that, or lower the discount"
        )

    def _with_returns(
        self, unlimited: Simulator, problem: SimulatedProblem
    ) -> tuple[HeldOut, dict[str, str]]:
        samples = self._held_out(problem, _MONTE_CARLO_STATES)
        values, _, missing_errors = self._returns(problem, samples, unlimited)
        return HeldOut(samples.transition, values), missing_errors

    def _with_estimates(
        self, problem: SimulatedProblem, samples: rollouts.Samples, unlimited: Simulator
    ) -> SimulatedProblem:
        t = samples.transition
        chosen = np.random.RandomState(0).permutation(len(samples.action))[:_MONTE_CARLO_STATES]
        subset = jax.tree.map(lambda column: column[chosen], samples)
        values, discount_left, missing_errors = self._returns(problem, subset, unlimited)
        scales = np.where(t.rho, t.reward, 0), t.phi @ problem.initial_weights
        problem = dataclasses.replace(
            problem,
            value_scale=np.float64(max(np.abs(scale).max() for scale in scales)),
            off_policy=(np.abs(samples.target - samples.behaviour) > 1e-6).any(),
            differential=False,
        )
        if self.discount == 1 and discount_left >= 1 and values.any():
            if np.all(t.discount == 1):
                return problem.as_sampled_average_reward()
            return dataclasses.replace(
                problem, no_values=f"its true values seem not to exist: {self._unfinished}"
            )
        errors = estimates.projected_estimates(t)
        if "rmsve" not in missing_errors:
            returns = inputs.numbers("returns", values)
            errors["rmsve"] = estimates.value_estimate(subset.transition.phi, returns)
        return dataclasses.replace(
            problem, errors=errors, missing_errors=tuple(missing_errors.items())
        )


def _policy_size(env: Environment) -> int:
    """The length of a fixed policy's result. With continuous actions, that policy is never used."""
    return 1 if isinstance(actions := actions_of(env), Box) else actions


def _first_env_state(simulator: Simulator) -> EnvState:
    """Returns the shapes and dtypes of the environment's state after a reset."""
    return jax.eval_shape(lambda: simulator.reset(as_key(jnp.zeros(2, jnp.uint32))))


def _feature_shape(simulator: Simulator) -> tuple[int, ...]:
    observe = LinearEncoder(simulator.meaning.image).observe
    phi, behaviour, target = jax.eval_shape(
        lambda env_state: (
            observe(simulator.features_at(env_state)),
            *simulator.policies(env_state),
        ),
        _first_env_state(simulator),
    )
    actions = _policy_size(simulator.env)
    inputs.shaped("the result of behaviour", behaviour, (actions,))
    inputs.shaped("the result of target", target, (actions,))
    if not phi.shape or phi.shape[:-1] not in ((), (actions,)):
        raise ValueError(f"features must return shape (n,) or ({actions}, n), got {phi.shape}")
    return phi.shape


def _check_finite(*features: Features) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(features)):
        raise ValueError(f"features gave NaN or infinity at an observation ({NOT_FINITE})")
