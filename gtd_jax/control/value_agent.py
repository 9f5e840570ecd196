"""An agent that acts by policies over a learner's action values."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from gtd_jax import policies
from gtd_jax.checks import inputs
from gtd_jax.control import arguments
from gtd_jax.control.agent import Agent
from gtd_jax.control.arguments import Spaces
from gtd_jax.control.state import MOST_STEPS, AgentState, Setup, around, stored_part
from gtd_jax.learner.algorithm import Algorithm, LearnerState
from gtd_jax.learner.carries import having_seen
from gtd_jax.learner.encoder import Encoder, LinearEncoder, NetworkEncoder, could_be_rows, is_image
from gtd_jax.learner.network import unmasked
from gtd_jax.learner.observations import ROWS_OR_IMAGE, PerAction, part_shapes
from gtd_jax.learner.params import Params
from gtd_jax.learner.reads import fields_read, trace_update
from gtd_jax.learner.spaces import Box, read_actions
from gtd_jax.learner.sparse import Features, densify, sparse_if_possible
from gtd_jax.learner.starting import first_state
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.numerics.random_bits import random_bits
from gtd_jax.policies import Policy
from gtd_jax.problems.acting import UNDECIDED, importance_ratio
from gtd_jax.problems.sampling import as_key, draw_from, key_bits
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import cast, dtypes_of
from gtd_jax.tracing.trees import tree_index, tree_where
from gtd_jax.tracing.types import Array, Bits, Flag, Key, Numbers, Tree

_GOLDEN_RATIO = 0x9E3779B9  # adding it again and again spreads words evenly


def greedy_action(values: Array, key: Key, available: Numbers | None) -> Array:
    """An available action of the highest value. Ties are broken at random."""
    mask = arguments.checked_mask("available", available, len(values))
    chances = policies.greedy.among(None, values, unmasked(values, mask))
    return draw_from(chances, jax.random.bits(as_key(key_bits(key)), (), jnp.uint32))


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ValueAgent(Agent):
    """What `gtd.agent` makes. Its functions are the private methods of the same names.

    Attributes:
        learner: Learns the action values.
        behaviour: The policy that acts.
        target: The policy whose values are learned.
        cut_traces: Traces are cut as Watkins has it, and not weighted by ratios.
    """

    learner: Algorithm
    behaviour: Policy
    target: Policy
    cut_traces: bool = False

    start: Callable[..., AgentState] = dataclasses.field(init=False, compare=False)
    act: Callable[..., tuple[Array, AgentState]] = dataclasses.field(init=False, compare=False)
    update: Callable[..., AgentState] = dataclasses.field(init=False, compare=False)
    predict: Callable[..., Array] = dataclasses.field(init=False, compare=False)

    def __post_init__(self) -> None:
        vars(self).update(start=self._start, act=self._act)
        vars(self).update(update=self._update, predict=self._predict)
        super().__post_init__()

    @property
    def has_own_predict(self) -> bool:
        return self.learner.has_own_predict

    def _act(
        self,
        params: Params,
        state: AgentState,
        key: Key,
        observation: Tree,
        *,
        available: Numbers | None = None,
        greedy: Flag = False,
    ) -> tuple[Array, AgentState]:
        """Returns an action of the behaviour policy, and the state to pass to `update`.

        Args:
            params: From `agent.params(...)`.
            state: From `start` or `update`.
            key: A new one for each call.
            observation: The present one.
            available: A boolean mask [A] of the actions that may be taken. Default: all.
            greedy: Take an action of the highest value instead.
        """
        bits = random_bits(key_bits(key), 0, 1, 2)[:, 0]  # a key's own data may be all zeros
        action, acted = self.choose(params, state, bits, observation, available)
        if greedy is False:
            return action, acted
        values = self._predict(state, state.setup.spaces.observation(observation))
        return jnp.where(greedy, greedy_action(values, key, available), action), acted

    @flags.with_plain_arithmetic
    def choose(
        self, params: Params, state: Tree, bits: Bits, observation: Tree, available: Numbers | None
    ) -> tuple[Array, AgentState]:
        """`act` with two random words in place of the key, which spares a run the hash."""
        state = arguments.checked_state(self.name, state, AgentState)
        values = self._values(state, state.setup.spaces.observation(observation))
        mask = arguments.checked_mask("available", available, len(values))
        behaviour, _ = self._policies(self._scheduled(params, state.steps), values, mask)
        action = draw_from(behaviour, bits[0])
        if state.setup.reads_next_action:
            action = jnp.where(state.next_action == UNDECIDED, action, state.next_action)
        masks = state.setup.spaces.masks or mask is not None
        return action, state._replace(next_action=jnp.int32(UNDECIDED), bits=bits[1], masks=masks)

    @flags.with_plain_arithmetic
    def _update(self, params: Params, state: AgentState, t: Transition) -> AgentState:
        """Returns the state after learning from one step.

        Args:
            params: From `agent.params(...)`.
            state: From `act`.
            t: It has the observations in `phi` and `next_phi`, and the `action`. The policies at
                both are filled in where they are absent. A transition that already has all that
                a linear learner reads, such as one from `gtd.experience`, is taken as it is.
        """
        state = arguments.checked_state(self.name, state, AgentState)
        params = self._scheduled(params, state.steps)
        next_action = jnp.int32(UNDECIDED)
        if t.action is not None:
            t = self._with_policies(params, state, t)
            if state.setup.reads_next_action:
                goes_on = jnp.reshape((t.discount != 0) & ~t.truncated, ())
                next_action = jnp.where(goes_on, t.need("next_action"), next_action)
            t = self._encoded(state.setup, t)
        elif self.network or arguments.as_observation(t.phi).ndim > 1:
            raise ValueError(f"{self.name} needs Transition.action, the action that was taken")
        return state._replace(
            learner=self._learn(params, state.learner, t),
            steps=state.steps + (state.steps < MOST_STEPS),
            next_action=next_action,
            bits=state.bits + jnp.uint32(_GOLDEN_RATIO),  # in case no `act` comes in between
            masks=state.setup.spaces.masks,
        )

    def _with_policies(self, params: Params, state: AgentState, t: Transition) -> Transition:
        """The transition with the policies at s and s′, by the weights from before the step."""
        t = state.setup.spaces.with_observations(t)
        t.check_scalars()
        if state.masks:
            arguments.require_masks(t, "available", "next_available")
        # Anything may stand after a termination: NaN, or a mask that allows no action.
        terminated = jnp.reshape(t.discount == 0, ())
        next_phi = tree_where(terminated, t.phi, t.next_phi)
        values = self._values(state, t.phi)
        seen = having_seen(self.network, state.learner, self._encoder(state.setup).observe(t.phi))
        next_values = self._values(state._replace(learner=seen), next_phi)
        action = arguments.checked_action(t.need("action"), len(values))
        mask = arguments.checked_mask("Transition.available", t.available, len(values))
        next_mask = arguments.checked_mask(
            "Transition.next_available", t.next_available, len(values), may_be_empty=True
        )
        next_mask = None if next_mask is None else next_mask | terminated

        behaviour_prob, target_prob = tree_index(self._policies(params, values, mask), action)
        next_behaviour, next_policy = self._policies(params, next_values, next_mask)
        t = _with_defaults(t, behaviour_prob=behaviour_prob, target_prob=target_prob)
        t = _with_defaults(t, next_behaviour=next_behaviour, next_policy=next_policy)
        t = _with_defaults(
            t,
            trace_rho=importance_ratio(t.need("target_prob"), t.need("behaviour_prob")),
            next_action=draw_from(t.need("next_behaviour"), state.bits),
        )
        return t.replace(
            next_phi=next_phi,
            action=action,
            truncated=jnp.asarray(t.truncated, bool),
            available=None,
            next_available=next_mask,
        )

    def _encoded(self, setup: Setup, t: Transition) -> Transition:
        """What the learner reads. `_retarget` needs the mask and all actions' features at s′."""
        encoder = self._encoder(setup)
        if self.seeded:  # a buffer must have room for a mask, in case one comes
            t = _with_defaults(t, next_available=jnp.ones(len(t.need("next_policy")), bool))
        if not self.network:
            t = t.replace(next_phi_actions=encoder.observe(t.next_phi))
        t = encoder.complete(t)
        return densify(t) if setup.dense_because else t

    def _learn(self, params: Params, state: State, t: Transition) -> LearnerState:
        own = arguments.params_of_part(self, self.learner, params)
        parts = self.learner.parts
        if not (parts and self.learner.has_parts and self.seeded):
            return self.learner.update(own, state, self._cut(t))
        state, t = parts.through_stages(own, state, t)
        retarget = functools.partial(self._retarget, params, state)
        return parts.learn(own, state, (jax.vmap(retarget) if parts.batched else retarget)(t))

    def _retarget(self, params: Params, state: State, t: Transition) -> Transition:
        """With the policies at s′ computed anew, since replay and scaling change its values."""
        t = self._cut(t)
        theta = state.theta if state.target is None else state.target.theta
        if self.network:
            values = self.network.values(theta, t.next_phi)
            values *= state.scaling.reward_unit if state.scaling else 1  # the units that it acts in
            behaviour, target = self._policies(params, values, t.next_available)
            return t.replace(next_policy=target, next_behaviour=behaviour)
        rows = t.need("next_phi_actions")
        values = self.learner.predict(state, rows, theta)
        behaviour, target = self._policies(params, values, t.next_available)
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

    def _scheduled(self, params: Params, steps: Array) -> Params:
        """The hyper-parameters after so many steps, as the policies' schedules change them."""
        params = arguments.checked_params(self, params)
        changes: dict[str, Array] = {}
        for policy in self.behaviour, self.target:
            changes.update(policy.schedule(params, steps) if policy.schedule else {})
        return params._replace(**changes)

    def _encoder(self, setup: Setup) -> Encoder:
        return NetworkEncoder(setup.image) if self.network else LinearEncoder()

    def _values(self, state: AgentState, features: Features) -> Array:
        if not self.network:
            self._check_rows(features, None)
        return self._predict(state, features)

    def _predict(
        self, state: Tree, x: Tree, theta: Tree = None, *, available: Numbers | None = None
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
        if self.network and isinstance(state, AgentState):
            features = arguments.as_observation(x, state.setup.spaces.parts)
            x = self._encoder(state.setup).observe(features)
        values = self.learner.predict(stored_part(state), x, theta)
        mask = arguments.checked_mask("available", available, len(jnp.atleast_1d(values)))
        return values if mask is None else jnp.where(mask, values, -jnp.inf)

    def _start(
        self,
        params: Params,
        key: Key,
        observation: Tree,
        actions: int | Box,
        *,
        weights: Tree = None,
        masks: bool = False,
    ) -> AgentState:
        """Returns the state before the first action.

        Args:
            params: From `agent.params(...)`.
            key: Draws a network's weights, and seeds a replay buffer.
            observation: The first one, or any of its shape and dtype.
            actions: How many there are, or Gymnasium's `Discrete`.
            weights: The initial weights. A vector is for linear features, and of the networks
                only `linear()` reads it. Anything else is a network's pytree.
            masks: Promises that every transition has `available` and `next_available`.
        """
        if isinstance(count := read_actions(actions), Box):
            raise ValueError(
                f"{self.name} chooses among action values, so it needs a number of discrete "
                f"actions, but got the continuous {actions!r}"
            )
        features = arguments.as_observation(observation)
        if self.network and isinstance(observation, PerAction):
            inputs.shaped("the rows of PerAction", features, (count, None))
        elif self.network and could_be_rows(features, count):
            raise ValueError(f"an observation of shape {features.shape} {ROWS_OR_IMAGE}")
        spaces = Spaces(features.shape, part_shapes(observation), count, bool(masks))
        setup = self.setup(params, key, features, spaces, is_image(features, count), weights)
        return self.first_state(params, key, features, setup, weights)

    @flags.with_plain_arithmetic
    def setup(
        self,
        params: Params,
        key: Key,
        features: Features,
        spaces: Spaces,
        image: bool,
        weights: Tree,
    ) -> Setup:
        """The first half of `start`. It traces the learner, to see what that reads and can take."""

        def traced(dense_because: str) -> Setup:
            setup = Setup(spaces, image, self.memory, dense_because)
            first = jax.eval_shape(lambda: self.first_state(params, key, features, setup, weights))
            example = self._example(setup, features)
            jaxpr, new_state = trace_update(
                lambda t, learner: self._learn(params, learner, t), example, first.learner
            )
            read = fields_read(jaxpr, example, new_state) & {"next_action", "next_phi_sampled"}
            return dataclasses.replace(setup, reads_next_action=bool(read))

        return sparse_if_possible(traced, features)

    @flags.with_plain_arithmetic
    def first_state(
        self, params: Params, key: Key, features: Features, setup: Setup, weights: Tree
    ) -> AgentState:
        """The second half of `start`."""
        example = self._example(setup, features)
        vector, theta = arguments.initial_weights(self.learner, weights, features.shape[-1])
        own = arguments.params_of_part(self, self.learner, params)
        learner = first_state(self.learner, own, key, example, vector, theta)
        # A weakly typed leaf would make a jitted `update` compile twice.
        return around(cast(learner, dtypes_of(learner)), setup)

    def _example(self, setup: Setup, features: Features) -> Transition:
        """A transition like those that the learner will get, at one observation."""
        actions = setup.spaces.actions
        assert isinstance(actions, int)
        if not self.network:
            self._check_rows(features, actions)
        uniform = jnp.full(actions, 1 / actions)
        t = Transition(
            phi=features,
            action=jnp.int32(0),
            reward=jnp.zeros(()),
            discount=jnp.ones(()),
            next_phi=features,
            truncated=jnp.bool_(False),
            target_prob=uniform[0],
            behaviour_prob=uniform[0],
            trace_rho=jnp.ones(()),
            next_policy=uniform,
            next_behaviour=uniform,
            next_action=jnp.int32(0),
        )
        return self._encoded(setup, t)

    def _check_rows(self, features: Features, actions: int | None) -> None:
        if features.ndim == 2 and actions in (None, features.shape[0]):
            return
        advice = "gtd.features.per_action makes them from a state's features"
        raise ValueError(
            f"{self.name} is linear, so an observation must be a row of features for each action, "
            f"of shape ({actions or 'A'}, n), but it has shape {features.shape}. "
            f"{arguments.ONE_AT_A_TIME if features.ndim > 2 else advice}"
        )


def _with_defaults(t: Transition, **defaults: Array) -> Transition:
    return Transition(**defaults | t.given)
