"""One actor rule over any critic of state values.

With the critic's TD error δ, the ratio ρ = π(a|s)/μ(a|s), the interest i and the entropy H:

    ψ = ∇log π(a|s) + τ sign(δ) ∇H
    F = i + γ₋ρ₋F,  M = (1 − ξ)i + ξF
    e = ρ(Mψ + γ₋λe)
    u ← u + αδe / max(1, ακ max(|δ|, 1)‖e‖₁)
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gtd_jax.checks import inputs
from gtd_jax.control import arguments
from gtd_jax.control.agent import Agent
from gtd_jax.control.arguments import Spaces
from gtd_jax.control.distributions import Gaussian, Softmax, distribution, output_count
from gtd_jax.control.state import ReadsThrough
from gtd_jax.learner.algorithm import Algorithm, cached, refuse_prediction_only, td_error
from gtd_jax.learner.carries import having_seen, with_attached, with_successive_inputs
from gtd_jax.learner.encoder import LinearEncoder, NetworkEncoder
from gtd_jax.learner.horde import Horde
from gtd_jax.learner.network import Network, check_is_network
from gtd_jax.learner.observations import is_whole_number, part_shapes
from gtd_jax.learner.params import Params, extended, fraction, non_negative
from gtd_jax.learner.recurrence import RecurrentCarry, attached, forgetting
from gtd_jax.learner.scaling import scaled
from gtd_jax.learner.spaces import Box, read_actions
from gtd_jax.learner.sparse import Features, Sparse
from gtd_jax.learner.starting import first_state
from gtd_jax.learner.state import State
from gtd_jax.learner.step_bound import overshoot
from gtd_jax.learner.trainable import with_trainable, zeros_like_weights
from gtd_jax.learner.transition import Transition
from gtd_jax.learner.vectors import Vector, gradient
from gtd_jax.problems.arguments import FeatureFunction
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import cast, dtypes_of
from gtd_jax.tracing.trees import tree_where
from gtd_jax.tracing.types import Array, Flag, Key, Numbers, Tree

_HYPER = {
    "actor_alpha": non_negative(),
    "actor_lam": fraction(0.0),
    "emphasis": fraction(0.0),
    "entropy": non_negative(0.0),
    "actor_kappa": non_negative(0.0),
}
_as_network_input = NetworkEncoder(image=True).observe


class ActorMemory(NamedTuple):
    """What the actor remembers of the running episode."""

    trace: Vector  # e
    decay: Array  # γ₋, or 0 at an episode's start
    follow_on: Array  # γ₋ρ₋F
    carry: RecurrentCarry | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ActorCriticState(ReadsThrough):
    """The critic's state, whose fields read through, and the actor's weights and memory."""

    critic: Any
    actor: Tree
    actor_memory: ActorMemory
    spaces: Spaces = dataclasses.field(metadata={"static": True})
    # Whether the next `update` needs a mask, since `start` or the last `act` had one.
    masks: bool = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ActorCritic(Agent):
    """What `gtd.actor_critic` makes. Its functions are the private methods of the same names."""

    critic: Algorithm
    actor: Network
    critic_features: FeatureFunction | None = None
    actor_features: FeatureFunction | None = None

    start: Callable[..., ActorCriticState] = dataclasses.field(init=False, compare=False)
    act: Callable[..., tuple[Array, Tree]] = dataclasses.field(init=False, compare=False)
    update: Callable[..., ActorCriticState] = dataclasses.field(init=False, compare=False)
    predict: Callable[..., Array] = dataclasses.field(init=False, compare=False)

    def __post_init__(self) -> None:
        # A problem's initial weights are for the problem's features.
        start = self._start_without_weights if self.critic_features else self._start
        vars(self).update(start=start, act=self._act, update=self._update, predict=self._predict)
        super().__post_init__()

    @property
    def is_linear_in_observation(self) -> bool:
        """Whether the critic or the actor takes the observation itself for linear features."""
        critic = self.critic.is_linear and not self.critic_features
        return critic or bool(self.actor.from_linear and not self.actor_features)

    @flags.with_plain_arithmetic
    def _start(
        self,
        params: Params,
        key: Key,
        observation: Tree,
        actions: int | Box,
        *,
        weights: Tree = None,
        masks: bool = False,
    ) -> ActorCriticState:
        """Returns the state before the first action.

        Args:
            params: From `agent.params(...)`.
            key: Draws the networks' weights.
            observation: The first one, or any of its shape and dtype.
            actions: Their number for a softmax policy, or a `Box` for a Gaussian one.
                Gymnasium's `Discrete` and `Box` will do as well.
            weights: The critic's initial weights. Set the actor's by `state._replace(actor=...)`.
            masks: Promises that every transition has `available`.
        """
        actions = read_actions(actions)
        features = arguments.as_observation(observation)
        if self.is_linear_in_observation and is_whole_number(features):
            raise ValueError(
                f"the observation is one whole number, and {self.name} would be linear in it. If "
                "it numbers a state, make features of it, as gtd.features.state_aggregation does. "
                "If it is a quantity, pass it as a float"
            )
        for_critic, for_actor = jax.random.split(key)
        size = self._critic_input(features).shape[-1]
        vector, theta = arguments.initial_weights(self.critic, weights, size)
        zero, one = jnp.zeros(()), jnp.ones(())
        step = Transition(phi=features, next_phi=features, reward=zero, discount=one)
        example = self._for_critic(step, one, one)
        critic_params = arguments.params_of_part(self, self.critic, params)
        critic = first_state(self.critic, critic_params, for_critic, example, vector, theta)

        outputs = output_count(actions)
        actor = self.actor.draw(for_actor, x := self._actor_input(None, features), outputs)
        advice = ": a preference per action, or for a Box the means and then the deviations"
        shape = jax.eval_shape(lambda: self.actor.values(self.actor.at_start(actor, x), x))
        inputs.shaped(
            f"the output of the actor {self.actor.name}", shape, (outputs,), advice=advice
        )
        carry = self.actor.first_carry(actor, x)
        memory = ActorMemory(Vector(zeros_like_weights(actor, self.actor)), zero, zero, carry)
        spaces = Spaces(features.shape, part_shapes(observation), actions, bool(masks))
        state = ActorCriticState(critic, actor, memory, spaces, spaces.masks)
        return cast(state, dtypes_of(state))  # a weakly typed leaf would make `jit` compile twice

    def _start_without_weights(
        self,
        params: Params,
        key: Key,
        observation: Tree,
        actions: int | Box,
        *,
        masks: bool = False,
    ) -> ActorCriticState:
        return self._start(params, key, observation, actions, masks=masks)

    @flags.with_plain_arithmetic
    def policy(
        self, state: ActorCriticState, observation: Tree, available: Numbers | None = None
    ) -> Softmax | Gaussian:
        """Returns the actor's distribution over actions.

        Args:
            state: The agent's.
            observation: One observation.
            available: A boolean mask [A] of the discrete actions that may be taken. Default: all.

        Returns:
            An object with `sample(key)`, `mode()`, `log_prob(action)` and `entropy()`. A softmax
            also has `probabilities` [A], and a Gaussian `mean` and `deviation`, each [D].
        """
        state = arguments.checked_state(self.name, state, ActorCriticState)
        return self._policy(state, state.actor, state.spaces.observation(observation), available)

    def _act(
        self,
        params: Params,
        state: ActorCriticState,
        key: Key,
        observation: Tree,
        *,
        available: Numbers | None = None,
        greedy: Flag = False,
    ) -> tuple[Array, ActorCriticState]:
        """Returns an action of the actor's policy, and the state to pass to `update`.

        With `greedy`, it is the most likely action. A continuous action is not clipped. Clip it for
        the environment, and not for `update`.
        """
        policy = self.policy(state, observation, available)
        action = policy.sample(key)
        if greedy is not False:
            action = jnp.where(greedy, policy.mode(), action)
        return action, state._replace(masks=state.spaces.masks or available is not None)

    @flags.with_plain_arithmetic
    def _update(self, params: Params, state: ActorCriticState, t: Transition) -> ActorCriticState:
        """Returns the state after one step of the critic and one of the actor.

        Args:
            params: From `agent.params(...)`.
            state: The agent's.
            t: It has the observations in `phi` and `next_phi`, and the `action` as it was drawn.
                Give it `behaviour_prob`, the action's probability or density, if another policy
                chose the action.
        """
        state = arguments.checked_state(self.name, state, ActorCriticState)
        t = self._checked(state, t)
        action = t.need("action")
        memory = state.actor_memory
        probability = jnp.exp(self._policy(state, state.actor, t.phi, t.available).log_prob(action))
        rho = jnp.ones(()) if t.behaviour_prob is None else probability / t.behaviour_prob
        for_critic = self._for_critic(t, rho, probability)
        critic = self.critic.update(
            arguments.params_of_part(self, self.critic, params), state.critic, for_critic
        )
        delta = self._td_error(state.critic, critic, for_critic)

        def objective(weights: Tree) -> Array:
            policy = self._policy(state, weights, t.phi, t.available)
            return policy.log_prob(action) + params.entropy * jnp.sign(delta) * policy.entropy()

        follow_on = t.interest + memory.follow_on
        emphasis = (1 - params.emphasis) * t.interest + params.emphasis * follow_on
        lam = getattr(params, "lam", None) if params.actor_lam is None else params.actor_lam
        trace = gradient(objective, state.actor, self.actor)[1] * (rho * emphasis)
        trace += memory.trace * (rho * memory.decay * (0 if lam is None else lam))
        step = (
            params.actor_alpha
            * delta
            / overshoot(params.actor_alpha, params.actor_kappa, delta, trace)
        )
        decay = jnp.where(t.truncated, 0, t.discount)
        follow_on = jnp.where(decay > 0, decay * rho * follow_on, 0)
        new = state._replace(
            critic=critic,
            masks=state.spaces.masks,
            actor=with_trainable(state.actor, Vector.of(state.actor, self.actor) + trace * step),
            actor_memory=ActorMemory(trace, decay, follow_on, self._next_carry(state, t)),
        )
        return cast(new, dtypes_of(state))

    def _next_carry(self, state: ActorCriticState, t: Transition) -> RecurrentCarry | None:
        if not self.actor.recurrence:
            return None
        x = self.actor.as_input(self._actor_input(state.critic, t.phi))
        weights = attached(state.actor, state.actor_memory.carry)
        return forgetting(self.actor.recurrence.advanced(weights, x), t.ended)

    def _predict(self, state: ActorCriticState, x: Tree) -> Array:
        """Returns the critic's value of an observation, a scalar."""
        features = self._critic_input(arguments.as_observation(x, state.spaces.parts))
        return jnp.reshape(self.critic.predict(state.critic, features), ())

    def _checked(self, state: ActorCriticState, t: Transition) -> Transition:
        if t.action is None:
            raise ValueError(f"{self.name} needs Transition.action, the action that was taken")
        if state.masks:
            arguments.require_masks(t, "available")
        t = state.spaces.with_observations(t)
        t.replace(action=None).check_scalars()
        if isinstance(state.spaces.actions, Box):
            action = jnp.atleast_1d(jnp.asarray(t.action, float))
            inputs.shaped("Transition.action", action, state.spaces.actions.shape)
        else:
            action = arguments.checked_action(t.need("action"), state.spaces.actions)
        names = {"reward", "discount", "truncated", "interest", "behaviour_prob"} & t.given.keys()
        scalars = {name: jnp.reshape(t.given[name], ()) for name in names}
        return t.replace(action=action, **scalars)

    def _for_critic(self, t: Transition, rho: Array, probability: Array) -> Transition:
        phi, next_phi = self._critic_input(t.phi), self._critic_input(t.next_phi)
        parts = self.critic.parts
        return Transition(
            phi=phi,
            reward=t.reward,
            discount=t.discount,
            # Anything may stand after a termination. A network sees to that itself.
            next_phi=next_phi
            if self.critic.network
            else tree_where(t.discount == 0, phi, next_phi),
            truncated=jnp.asarray(t.truncated, bool),
            ended=t.given.get("ended"),
            rho=rho,
            target_prob=probability,
            behaviour_prob=probability if t.behaviour_prob is None else t.behaviour_prob,
            interest=t.interest if parts and parts.trace.reads_interest else None,
        )

    def _td_error(self, before: Any, after: State, t: Transition) -> Array:
        """δ at the critic's weights from before its step, in the units that it learns in."""
        if self.critic.has_own_predict:
            ahead = self.critic.predict(having_seen(self.critic.network, before, t.phi), t.next_phi)
            delta = t.reward + t.discount * ahead.sum() - self.critic.predict(before, t.phi).sum()
        elif (network := self.critic.network) is None:
            delta = td_error(before.theta, t)
        else:
            t = network.prepared(before.theta, t)
            t = scaled(before, after, t) if getattr(before, "scaling", None) else t
            theta = with_attached(before).theta if network.recurrence else before.theta
            delta = network.td_error(theta, with_successive_inputs(network, t))
        return delta - before.average_reward if self.critic.differential else delta

    def _policy(
        self, state: ActorCriticState, weights: Tree, features: Features, available: Numbers | None
    ) -> Softmax | Gaussian:
        weights = attached(weights, state.actor_memory.carry)
        outputs = self.actor.values(weights, self._actor_input(state.critic, features))
        if available is not None and isinstance(state.spaces.actions, Box):
            raise ValueError("a mask of available actions needs discrete actions, and not a Box")
        mask = arguments.checked_mask("available", available, len(outputs))
        return distribution(outputs, state.spaces.actions, mask)

    def _critic_input(self, features: Features) -> Features:
        if self.critic_features:
            features = arguments.as_observation(self.critic_features(features))
        if self.critic.network:
            return _as_network_input(features)
        return LinearEncoder(image=not isinstance(features, Sparse)).observe(features)

    def _actor_input(self, critic: Tree, features: Features) -> Array:
        """Where both read the observation itself, the actor shares the critic's scaling of it."""
        if self.actor_features:
            return _as_network_input(arguments.as_observation(self.actor_features(features)))
        scaling = None if self.critic_features else getattr(critic, "scaling", None)
        x = _as_network_input(features)
        return scaling.input(x) if scaling else x


@cached
def actor_critic(
    critic: Algorithm,
    network: Network,
    *,
    off_policy: bool = False,
    critic_features: FeatureFunction | None = None,
    actor_features: FeatureFunction | None = None,
) -> ActorCritic:
    """Makes an agent whose actor follows the policy gradient that a critic estimates.

    The policy is a softmax over discrete actions, and a Gaussian over a `Box`. The agent has the
    critic's hyper-parameters, and these:

    - `actor_alpha`, the actor's step size, which has no default.
    - `actor_lam`, the decay of its trace. The default is 0.
    - `emphasis`, from 0 for Off-PAC's weighting of states to 1 for ACE's. The default is 0.
    - `entropy`, the weight of a bonus for the policy's entropy. The default is 0.
    - `actor_kappa`, the bound on the actor's step, as in `gtd.with_step_bound`. The default of 0
      means no bound.

    Args:
        critic: Any learner of state values, linear or with a network.
        network: The actor's. It has an output for each discrete action. For a `Box` of D entries it
            has D means, followed by D numbers whose softplus gives the standard deviations.
        off_policy: In a run, let the problem's behaviour policy choose the actions. On a log that
            is always so. In your own loop, a transition's `behaviour_prob` decides instead.
        critic_features: Maps an observation to what the critic reads. Default: the observation.
        actor_features: Maps an observation to what the actor reads. Default: the observation.

    Returns:
        An agent with `start`, `act` and `update`. Its `predict(state, observation)` gives the
        critic's value, and `policy(state, observation)` the actor's distribution. In its state,
        `theta` holds the critic's weights and `actor` the actor's.

    Raises:
        ValueError: If the critic is an agent or a horde, learns only action values, is for
            prediction only, or has a hyper-parameter of one of the names above.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> agent = gtd.actor_critic(gtd.tdrc, gtd.networks.linear())
        >>> params = agent.params(alpha=0.1, actor_alpha=0.01)
        >>> key, x = jax.random.key(0), [1.0, 0, 0]
        >>> state = agent.start(params, key, x, actions=gtd.Box([-2.0], [2.0]))
        >>> state.theta.shape, state.actor.shape, agent.act(params, state, key, x)[0].shape
        ((3,), (3, 2), (1,))
    """
    if not isinstance(critic, Algorithm) or isinstance(critic, Agent | Horde):
        raise ValueError(f"critic must be an algorithm that learns one prediction, got {critic!r}")
    refuse_prediction_only(critic)
    if critic.values == "action":
        raise ValueError(f"a critic needs state values, but {critic.name} learns action values")
    check_is_network(network)
    for name, function in ("critic_features", critic_features), ("actor_features", actor_features):
        if function is not None:
            inputs.function(name, function)
    if shared := _HYPER.keys() & critic.params._fields:
        raise ValueError(f"{critic.name} and the actor both have the hyper-parameter {min(shared)}")
    return ActorCritic(
        f"{critic.name}_{'off_policy_' if off_policy else ''}actor_critic",
        extended(critic.params, _HYPER),
        critic=critic,
        actor=network,
        critic_features=critic_features,
        actor_features=actor_features,
        off_policy=bool(off_policy),
        values="state",
        differential=critic.differential,
        memory=("actor_memory", *(f"critic.{name}" for name in critic.memory)),
        label=f"{critic.label} actor-critic",
        family=critic.family,
        variant=critic.variant,
        doc=f"An actor-critic with {critic.label} for its critic.",
    )
