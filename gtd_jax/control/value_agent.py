"""An agent that acts by policies over a learner's action values."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from gtd_jax.control import arguments
from gtd_jax.control.agent import Agent
from gtd_jax.control.state import MOST_STEPS, AgentState, Setup, around, stored_part
from gtd_jax.learner.algorithm import Algorithm, LearnerState
from gtd_jax.learner.encoder import Encoder, LinearEncoder, NetworkEncoder, is_image
from gtd_jax.learner.network import unmasked
from gtd_jax.learner.observations import layout_of
from gtd_jax.learner.params import Params
from gtd_jax.learner.reads import fields_read, trace_update
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.sparse import Features, densify
from gtd_jax.learner.starting import first_state
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.numerics.random_bits import random_bits
from gtd_jax.policies import Policy
from gtd_jax.problems.acting import UNDECIDED, importance_ratio
from gtd_jax.problems.sampling import draw_from, key_bits
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import cast, dtypes_of
from gtd_jax.tracing.trees import tree_index, tree_where
from gtd_jax.tracing.types import Array, Bits, Key, Numbers, Tree

_GOLDEN_RATIO = 0x9E3779B9  # adding it again and again spreads words evenly


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ValueAgent(Agent):
    """What `gtd.agent` makes. Its functions are the private methods of the same names.

    Attributes:
        learner: Learns the action values.
        behaviour: The policy that acts.
        target: The policy whose values are learned.
        cut_traces: Traces are cut as Watkins has it, and not weighted by ratios.
        encoder: In a run, the problem's. Otherwise `start` makes one.
        setup: In a run, what an earlier `start` found out, which saves tracing the learner again.
    """

    learner: Algorithm
    behaviour: Policy
    target: Policy
    cut_traces: bool = False
    encoder: Encoder | None = None
    setup: Setup | None = None

    init: Callable[..., AgentState] = dataclasses.field(init=False, compare=False)
    start: Callable[..., AgentState] = dataclasses.field(init=False, compare=False)
    act: Callable[..., tuple[Array, AgentState]] = dataclasses.field(init=False, compare=False)
    update: Callable[[Any, Any, Transition], AgentState] = dataclasses.field(
        init=False, compare=False
    )
    predict: Callable[..., Array] = dataclasses.field(init=False, compare=False)

    def __post_init__(self) -> None:
        for name in "init", "start", "act", "update", "predict":
            object.__setattr__(self, name, getattr(self, f"_{name}"))
        super().__post_init__()

    @flags.with_plain_arithmetic
    def _start(
        self,
        params: Params,
        key: Key,
        observation: Any,
        actions: int | Box,
        *,
        weights: Tree = None,
    ) -> AgentState:
        """Returns the state before the first action.

        Args:
            params: From `agent.params(...)`.
            key: Draws a network's weights, and seeds a replay buffer.
            observation: The first one, or any of its shape and dtype.
            actions: How many there are, or Gymnasium's `Discrete`.
            weights: The initial weights. A vector is for linear features, and of the networks
                only `linear()` reads it. Anything else is a network's pytree.
        """
        actions = arguments.action_count(self.name, actions)
        features, theta = arguments.as_observation(observation), None
        if not self.network:
            arguments.check_action_features(self.name, features, actions)
            weights = arguments.linear_weights(weights, features.shape[-1])
        elif not arguments.is_vector(weights):
            weights, theta = None, weights
        if self.network and not self.encoder:
            arguments.check_network_input(observation, features, actions)

        def started(setup: Setup) -> tuple[AgentState, Transition]:
            example = self.example(setup, features, actions)
            learner_params = arguments.params_of_part(self, self.learner, params)
            learner = first_state(self.learner, learner_params, key, example, weights, theta)
            # A weakly typed leaf would make a jitted `update` compile twice.
            return around(cast(learner, dtypes_of(learner)), setup), example

        if self.setup:
            return started(self.setup)[0]

        def traced(setup: Setup) -> AgentState:
            state, example = started(setup)
            jaxpr, new_state = trace_update(
                lambda t, learner: self._learn(params, learner, t), example, state.learner
            )
            read = fields_read(jaxpr, example, new_state) & {"next_action", "next_phi_sampled"}
            return state._replace(setup=setup._replace(reads_next_action=bool(read)))

        kind = NetworkEncoder if self.network else LinearEncoder
        encoder = self.encoder or kind(is_image(features, actions))
        setup = Setup(encoder, features.shape, self.memory, layout=layout_of(observation))
        try:
            return traced(setup)
        except Exception:  # `Sparse` stands in for an array in only some operations
            if densify(features) is features:
                raise
        return traced(setup._replace(dense=True))

    def _init(self, params: Params, initial_weights: Tree, **keywords: Any) -> AgentState:
        """Returns a state that learns from the learner's own transitions, and cannot act."""
        learner = self.learner.init(
            arguments.params_of_part(self, self.learner, params), initial_weights, **keywords
        )
        return around(learner, None)

    def _act(
        self,
        params: Params,
        state: AgentState,
        key: Key,
        observation: Any,
        *,
        available: Numbers | None = None,
    ) -> tuple[Array, AgentState]:
        """Returns an action of the behaviour policy, and the state to pass to `update`.

        Args:
            params: From `agent.params(...)`.
            state: From `start` or `update`.
            key: A new one for each call.
            observation: The present one.
            available: A boolean mask [A] of the actions that may be taken. Default: all.
        """
        bits = random_bits(key_bits(key), 0, 1, 2)[:, 0]  # a key's own data may be all zeros
        return self.choose(params, state, bits, observation, available=available)

    @flags.with_plain_arithmetic
    def choose(
        self, params: Params, state: Any, bits: Bits, observation: Tree, **available: Any
    ) -> tuple[Array, AgentState]:
        state = arguments.checked_state(self.name, state, AgentState)
        setup = arguments.setup_of(self.name, state)
        features = self._checked("the observation", observation, setup)
        values = self._predict(state, features)
        mask = arguments.checked_mask("available", available.get("available"), len(values))
        behaviour, _ = self._policies(self._scheduled(params, state.steps), values, mask)
        action = draw_from(behaviour, bits[0])
        if setup.reads_next_action:
            action = jnp.where(state.next_action == UNDECIDED, action, state.next_action)
        return action, state._replace(next_action=jnp.int32(UNDECIDED), bits=bits[1])

    @flags.with_plain_arithmetic
    def _update(self, params: Params, state: AgentState, t: Transition) -> AgentState:
        """Returns the state after learning from one step.

        Args:
            params: From `agent.params(...)`.
            state: From `act`.
            t: It has the observations in `phi` and `next_phi`, and the `action`. The policies at
                both are filled in where they are absent. A transition that already has all that
                the learner reads, such as one from `gtd.experience`, is taken as it is.
        """
        state = arguments.checked_state(self.name, state, AgentState)
        params, next_action = self._scheduled(params, state.steps), jnp.int32(UNDECIDED)
        if self._is_raw(state, t):
            setup = arguments.setup_of(self.name, state)
            t = self._with_policies(params, state, setup, t)
            if setup.reads_next_action:
                goes_on = jnp.reshape((t.discount != 0) & ~t.truncated, ())
                next_action = jnp.where(goes_on, t.need("next_action"), next_action)
            t = self._encoded(setup, t)
        return AgentState(
            self._learn(params, state.learner, t),
            state.steps + (state.steps < MOST_STEPS),
            next_action,
            state.bits + jnp.uint32(_GOLDEN_RATIO),  # in case no `act` comes in between
            state.setup,
        )

    def _predict(
        self, state: Any, x: Any, theta: Tree = None, *, available: Numbers | None = None
    ) -> Array:
        """Returns the values of the actions at an observation, [A].

        Args:
            state: The agent's. Unlike `act`, this takes no params.
            x: The observation.
            theta: Weights to use in place of the state's.
            available: A boolean mask [A]. The other actions get the value −inf.
        """
        if not hasattr(state, "theta"):
            raise ValueError(f"predict takes (state, observation), but its first is {state!r}")
        setup = state.setup if isinstance(state, AgentState) else None
        if setup and self.network:
            x = setup.encoder.observe(arguments.as_observation(x, setup.layout))
        values = self.learner.predict(stored_part(state), x, theta)
        if available is None:
            return values
        return jnp.where(
            arguments.checked_mask("available", available, len(values)), values, -jnp.inf
        )

    def fitted(self, encoder: Encoder, state: Any = None) -> Self:
        return dataclasses.replace(self, encoder=encoder, setup=state and state.setup)

    def example(self, setup: Setup, features: Features, actions: int) -> Transition:
        """A transition like those that the learner will get, at one observation."""
        uniform, zero = jnp.full(actions, 1 / actions), jnp.int32(0)
        t = Transition(
            phi=features,
            action=zero,
            reward=jnp.zeros(()),
            discount=jnp.ones(()),
            next_phi=features,
            truncated=jnp.bool_(False),
            target_prob=uniform[0],
            behaviour_prob=uniform[0],
            trace_rho=jnp.ones(()),
            next_policy=uniform,
            next_behaviour=uniform,
            next_action=zero,
        )
        return self._encoded(setup, t)

    def _is_raw(self, state: AgentState, t: Transition) -> bool:
        """Whether a transition holds observations, and not yet what the learner reads."""
        if t.action is not None:
            return bool(state.setup) or t.next_policy is None
        if self.network or arguments.as_observation(t.phi).ndim > 1:
            raise ValueError(f"{self.name} needs Transition.action, the action that was taken")
        return False

    def _checked(self, name: str, observation: Any, setup: Setup) -> Features:
        features = arguments.checked_observation(
            name, observation, setup.observation_shape, setup.layout
        )
        if not self.network:
            arguments.check_action_features(self.name, features, None)
        return features

    def _with_policies(
        self, params: Params, state: AgentState, setup: Setup, t: Transition
    ) -> Transition:
        """The transition with the policies at s and s′, by the weights from before the step."""
        phi = self._checked("Transition.phi", t.phi, setup)
        next_phi = self._checked("Transition.next_phi", t.next_phi, setup)
        t.check_scalars()
        # Anything may stand after a termination: NaN, or a mask that allows no action.
        terminated = jnp.reshape(t.discount == 0, ())
        next_phi = tree_where(terminated, phi, next_phi)
        values, next_values = self._predict(state, phi), self._predict(state, next_phi)
        action = arguments.checked_action(t.need("action"), len(values))
        available = arguments.checked_mask("Transition.available", t.available, len(values))
        next_mask = arguments.checked_mask(
            "Transition.next_available", t.next_available, len(values), may_be_empty=True
        )
        next_mask = None if next_mask is None else next_mask | terminated

        behaviour_prob, target_prob = tree_index(self._policies(params, values, available), action)
        next_behaviour, next_policy = self._policies(params, next_values, next_mask)
        t = _with_defaults(t, behaviour_prob=behaviour_prob, target_prob=target_prob)
        t = _with_defaults(t, next_behaviour=next_behaviour, next_policy=next_policy)
        t = _with_defaults(
            t,
            trace_rho=importance_ratio(t.need("target_prob"), t.need("behaviour_prob")),
            next_action=draw_from(t.need("next_behaviour"), state.bits),
        )
        return t.replace(
            phi=phi,
            next_phi=next_phi,
            action=action,
            truncated=jnp.asarray(t.truncated, bool),
            available=None,
            next_available=next_mask,
        )

    def _encoded(self, setup: Setup, t: Transition) -> Transition:
        """What the learner reads. `_retarget` needs the mask and all actions' features at s′."""
        if self.seeded:  # a buffer must have room for a mask, in case one comes
            t = _with_defaults(t, next_available=jnp.ones(len(t.need("next_policy")), bool))
        if not self.network:
            t = t.replace(next_phi_actions=setup.encoder.observe(t.next_phi))
        t = setup.encoder.complete(t)
        return densify(t) if setup.dense else t

    def _learn(self, params: Params, state: Any, t: Transition) -> LearnerState:
        own = arguments.params_of_part(self, self.learner, params)
        parts = self.learner.parts
        if not (parts and self.learner.has_parts and self.seeded):
            return self.learner.update(own, state, self._cut(t))
        state, t = parts.through_stages(own, state, t)
        retarget = functools.partial(self._retarget, params, state)
        return parts.learn(own, state, (jax.vmap(retarget) if parts.batched else retarget)(t))

    def _retarget(self, params: Params, state: State, t: Transition) -> Transition:
        """With the policies at s′ computed anew, since replay and scaling change its values."""
        t, theta = self._cut(t), state.theta if state.target is None else state.target.theta
        if self.network:
            values = self.network.values(theta, t.next_phi)
            values *= state.scaling.reward_unit if state.scaling else 1  # the units that it acts in
            behaviour, target = self._policies(params, values, t.next_available)
            return t.replace(next_policy=target, next_behaviour=behaviour)
        rows = t.need("next_phi_actions")
        behaviour, target = self._policies(params, rows @ theta, t.next_available)
        return t.replace(next_phi=target @ rows, next_phi_behaviour=behaviour @ rows)

    def _cut(self, t: Transition) -> Transition:
        return t.replace(trace_rho=jnp.where(t.trace_rho > 0, 1.0, 0.0)) if self.cut_traces else t

    def _policies(
        self, params: Params, values: Array, available: Array | None
    ) -> tuple[Array, Array]:
        """The behaviour's and the target's probabilities, each [A]."""
        available = unmasked(values, available) if self.network else available
        behaviour = self.behaviour.among(params, values, available)
        return behaviour, self.target.among(params, values, available)

    def _scheduled(self, params: Any, steps: Array) -> Params:
        """The hyper-parameters after so many steps, as the policies' schedules change them."""
        params, changes = arguments.checked_params(self, params), dict[str, Array]()
        for policy in self.behaviour, self.target:
            changes.update(policy.schedule(params, steps) if policy.schedule else {})
        return params._replace(**changes)


def is_custom_agent(algorithm: Algorithm) -> bool:
    """Whether it is an agent that does not act from a learner's action values."""
    return isinstance(algorithm, Agent) and not isinstance(algorithm, ValueAgent)


def _with_defaults(t: Transition, **defaults: Array) -> Transition:
    return Transition(**defaults | t.given)
