"""What all agents that learn from rollouts share: scaling, storing, and following a loss."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gtd_jax.checks import inputs
from gtd_jax.control.agent import Agent
from gtd_jax.control.arguments import (
    Spaces,
    as_observation,
    checked_params,
    checked_state,
    initial_weights,
    require_masks,
)
from gtd_jax.control.rollouts import arguments
from gtd_jax.control.rollouts.rollout import Counts, Rollout, at_each_step, passes
from gtd_jax.control.state import MOST_STEPS, AgentState, Setup, around
from gtd_jax.learner.network import Network, as_network_weights, check_is_network, refuse_recurrent
from gtd_jax.learner.observations import is_whole_number, part_shapes
from gtd_jax.learner.optimizers import StepSizeSchedule
from gtd_jax.learner.params import Hyper, Params, fraction, non_negative
from gtd_jax.learner.scaling import Scaling
from gtd_jax.learner.spaces import Box, read_actions
from gtd_jax.learner.sparse import as_array
from gtd_jax.learner.trainable import trainable, with_trainable
from gtd_jax.learner.transition import Transition
from gtd_jax.learner.vectors import Vector
from gtd_jax.problems.sampling import as_key
from gtd_jax.tracing import flags
from gtd_jax.tracing.batching import when
from gtd_jax.tracing.differentiation import root
from gtd_jax.tracing.dtypes import cast, dtypes_of
from gtd_jax.tracing.trees import tree_index, tree_repeated, tree_where
from gtd_jax.tracing.types import Array, Flag, Key, Numbers, Scalar, Tree

if TYPE_CHECKING:
    import optax

Networks: TypeAlias = dict[str, Tree]  # an entry for each, by the name of its weights
Batch: TypeAlias = tuple[Transition, tuple[Array, ...]]  # steps, and what was fixed about each


def count(default: int) -> Hyper:
    return Hyper(default, at_least=1, integer=True)


def shared_hyper(alpha: float, rollout: int, minibatches: int, max_norm: float) -> dict[str, Hyper]:
    """Declares the hyper-parameters that each of these agents has."""
    return {
        "alpha": non_negative(alpha),
        "lam": fraction(0.95),
        "rollout": count(rollout),
        "epochs": count(4),
        "minibatches": count(minibatches),
        "max_norm": Hyper(max_norm, above=0, finite=False),
    }


class RolloutState(NamedTuple):
    """What such an agent has learned, and its unfinished rollout. Unused weights are None."""

    optimizer: Networks  # the state of each one's
    scaling: Scaling
    rollout: Rollout
    theta: Tree
    actor: Tree = None
    w: Tree = None


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class RolloutAgent(Agent, abc.ABC):
    """An agent that acts under frozen weights, and then makes passes over what it has gathered.

    A subclass says how it acts and what it lowers. `start`, `act`, `update` and `predict` are the
    private methods of the same names.
    """

    network: Network
    schedule: StepSizeSchedule | None
    scale_observations: bool
    scale_rewards: bool
    memory: tuple[str, ...] = ("rollout", "scaling.discounted", "scaling.starting")

    start: Callable[..., AgentState] = dataclasses.field(init=False, compare=False)
    act: Callable[..., tuple[Array, AgentState]] = dataclasses.field(init=False, compare=False)
    update: Callable[..., AgentState] = dataclasses.field(init=False, compare=False)
    predict: Callable[..., Array] = dataclasses.field(init=False, compare=False)

    def __post_init__(self) -> None:
        check_is_network(self.network)
        refuse_recurrent(self.network, self.name, "it takes steps out of their order")
        if self.schedule is not None:
            inputs.function("schedule", self.schedule)
        vars(self).update(start=self._start, act=self._act)
        vars(self).update(update=self._update, predict=self._predict)
        super().__post_init__()

    @abc.abstractmethod
    def outputs(self, spaces: Spaces) -> dict[str, int]:
        """How many each network has, by the name of its weights."""

    @abc.abstractmethod
    def optimizer(self, rate: Callable[[Array], Scalar]) -> "optax.GradientTransformation":
        """Makes one network's optimiser, from its step size after so many of its steps."""

    @abc.abstractmethod
    def step_sizes(self, params: Params) -> dict[str, Scalar]:
        """Those of each network, before any schedule."""

    @abc.abstractmethod
    def choose(
        self, params: Params, state: AgentState, key: Key, x: Array, available: Array | None
    ) -> tuple[Array, Array]:
        """Returns an action to learn from and a greedy one, for one scaled observation."""

    @abc.abstractmethod
    def fixed(
        self, params: Params, spaces: Spaces, weights: Networks, steps: Transition
    ) -> tuple[Array, ...]:
        """Computes what the loss needs from before the first pass. Each array is [T, N]."""

    @abc.abstractmethod
    def loss(self, params: Params, spaces: Spaces, weights: Networks, minibatch: Batch) -> Array:
        """Computes a number whose gradient each network descends."""

    def state_values(self, weights: Tree, x: Array) -> Array:
        """Applies a network of one output at each step."""
        return at_each_step(lambda x: self.network.values(weights, x)[0], x)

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
    ) -> AgentState:
        """Returns the state before the first action.

        Args:
            params: From `agent.params(...)`.
            key: Draws the networks' weights.
            observation: The first one of each environment.
            actions: Their number or a `Box`, or Gymnasium's space, for one environment.
            weights: The initial `theta`.
            masks: Promises that every transition has masks.
        """
        counts = Counts.read(checked_params(self, params), self.envs or 1)
        first = tree_index(arguments.stacked(observation, self.envs), 0)
        x = as_array(as_observation(first))
        if self.is_linear and is_whole_number(x):
            raise ValueError(
                f"the observation is one whole number, and {self.name} would be linear in it. If "
                "it numbers a state, make features of it, as gtd.features.state_aggregation does. "
                "If it is a quantity, pass it as a float"
            )
        spaces = Spaces(x.shape, part_shapes(first), read_actions(actions), bool(masks))
        networks = self._first_weights(key, x, self.outputs(spaces), weights)
        moments = {
            name: self.optimizer(lambda count: 0.0).init(trainable(tree, self.network))
            for name, tree in networks.items()
        }
        scaling = Scaling.none(
            self.network, networks["theta"], x, self.scale_observations, self.scale_rewards
        ).for_copies(self.envs or 1)

        def example() -> Transition:
            shape = spaces.actions.shape if isinstance(spaces.actions, Box) else ()
            action = jnp.zeros((self.envs or 1, *shape), int)
            phi = tree_repeated(x, self.envs)
            t = Transition(phi=phi, action=action, reward=0, discount=1, next_phi=phi)
            return self._row(arguments.transitions(spaces, t, self.envs), scaling, scaling)

        rollout = Rollout.empty(jax.eval_shape(example), counts)
        learner = RolloutState(moments, scaling, rollout, **networks)
        # A weakly typed leaf would make a jitted `update` compile twice.
        return around(cast(learner, dtypes_of(learner)), Setup(spaces, True, self.memory))

    def _first_weights(self, key: Key, x: Array, outputs: dict[str, int], given: Tree) -> Networks:
        network = self.network
        keys = dict(zip(outputs, jax.random.split(key, len(outputs)), strict=True))
        networks = {name: network.draw(keys[name], x, size) for name, size in outputs.items()}
        vector, theta = initial_weights(self, given, x.size)
        if theta is not None:
            networks["theta"] = as_network_weights(theta)
        elif vector is not None and network.from_linear:
            networks["theta"] = network.from_linear(vector.astype(float), outputs["theta"])
        for name, size in outputs.items():
            values = jax.eval_shape(functools.partial(network.values, networks[name]), x)
            inputs.shaped(f"the output of {network.name} for state.{name}", values, (size,))
        return networks

    @flags.with_plain_arithmetic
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
        """Returns an action for each environment, and the state to pass to `update`.

        Args:
            params: From `agent.params(...)`.
            state: From `start` or `update`.
            key: One new key for each call, whatever the number of environments.
            observation: The present one of each environment.
            available: Boolean masks [N, A] of the actions that may be taken. Default: all.
            greedy: Take the most likely action, or one of the highest value, instead.
        """
        state = checked_state(self.name, state, AgentState)
        spaces = state.setup.spaces
        x = arguments.observations(spaces, observation, self.envs, "the observation")
        masks = arguments.masks(spaces, available, self.envs, "available")
        keys = jax.random.split(key, len(x) + 1)
        choose = functools.partial(self.choose, checked_params(self, params), state)
        actions, best = jax.vmap(choose)(keys[1:], self._input(state.scaling, x), masks)
        actions = actions if greedy is False else jnp.where(greedy, best, actions)
        bits = jax.random.bits(keys[0], (), jnp.uint32)  # with which `update` shuffles
        acted = state._replace(bits=bits, masks=spaces.masks or available is not None)
        return actions if self.envs else actions[0], acted

    @flags.with_plain_arithmetic
    def _update(self, params: Params, state: AgentState, t: Transition) -> AgentState:
        """Stores a step of each environment, and learns if the rollout is then full.

        Args:
            params: From `agent.params(...)`.
            state: From `act`.
            t: It has the observations in `phi` and `next_phi`, and each `action` as `act` gave it.
                A row whose `active` is False takes its place in the rollout, and teaches nothing.
        """
        state = checked_state(self.name, state, AgentState)
        learner: RolloutState = state.learner
        spaces = state.setup.spaces
        learner.rollout.counts.check_same(checked_params(self, params))
        t = arguments.transitions(spaces, self._checked(state, t), self.envs)
        scaling = learner.scaling.after_each(t)
        rollout, full = learner.rollout.plus(self._row(t, learner.scaling, scaling))

        def learn(old: tuple[Networks, Networks]) -> tuple[Networks, Networks]:
            steps = rollout.rows.transitions
            steps = steps.replace(reward=steps.reward / scaling.reward_unit)
            batch = steps, self.fixed(params, spaces, old[0], steps)
            key = as_key(jnp.stack([state.bits, state.steps.astype(jnp.uint32)]))
            descend = functools.partial(self._descend, params, spaces)
            return passes(descend, old, batch, key, rollout.counts)

        weights = {name: learner._asdict()[name] for name in learner.optimizer}
        weights, moments = when(full, learn, (weights, learner.optimizer))
        taken = jnp.sum(t.active, dtype=jnp.int32)
        return state._replace(
            learner=RolloutState(moments, scaling, rollout, **weights),
            steps=state.steps + jnp.minimum(taken, MOST_STEPS - state.steps),
            masks=spaces.masks,
        )

    def _checked(self, state: AgentState, t: Transition) -> Transition:
        if t.action is None:
            raise ValueError(f"{self.name} needs Transition.action, the actions that were taken")
        if t.behaviour_prob is not None:
            raise ValueError(
                f"{self.name} learns only from the actions of its own act, so it has no use for "
                "Transition.behaviour_prob. For those of another policy, use gtd.actor_critic"
            )
        if state.masks:
            require_masks(t, "available", *(["next_available"] if self.values == "action" else []))
        return t

    def _row(self, t: Transition, before: Scaling, after: Scaling) -> Transition:
        """Each observation is scaled as it is when its action is drawn, so that ρ starts at 1."""
        return t.replace(phi=self._input(before, t.phi), next_phi=self._input(after, t.next_phi))

    def _input(self, scaling: Scaling, x: Array) -> Array:
        x = self.network.as_input(x)
        return scaling.observations.standardised(x) if scaling.observations else x

    def _descend(
        self, params: Params, spaces: Spaces, old: tuple[Networks, Networks], minibatch: Batch
    ) -> tuple[Networks, Networks]:
        """Takes one step of each optimiser, all from the weights before it."""
        weights, moments = old

        def loss(varied: Networks) -> Array:
            whole = {name: with_trainable(weights[name], tree) for name, tree in varied.items()}
            return self.loss(params, spaces, whole, minibatch)

        varied = {name: trainable(tree, self.network) for name, tree in weights.items()}
        gradients = jax.grad(loss)(varied)
        new_weights, new_moments = {}, {}
        for name, step_size in self.step_sizes(params).items():
            gradient = Vector(gradients[name])
            gradient *= 1 / jnp.maximum(1, root(gradient @ gradient) / params.max_norm)
            optimizer = self.optimizer(functools.partial(self._scheduled, step_size))
            change, new_moments[name] = optimizer.update(gradient.tree, moments[name])
            new_weights[name] = with_trainable(weights[name], Vector(varied[name]) + Vector(change))
        # With nothing to learn from, momentum and a penalty must not move the weights either.
        new = tree_where(jnp.any(minibatch[0].active), (new_weights, new_moments), old)
        return cast(new, dtypes_of(old))

    def _scheduled(self, step_size: Scalar, count: Array) -> Scalar:
        return step_size * jnp.asarray(self.schedule(count)) if self.schedule else step_size

    def input_at(self, state: AgentState, observation: Tree) -> Array:
        """Returns what the networks get for one observation."""
        state = checked_state(self.name, state, AgentState)
        return self._input(state.scaling, as_array(state.setup.spaces.observation(observation)))

    @flags.with_plain_arithmetic
    def _predict(self, state: AgentState, x: Tree) -> Array:
        """Returns the value of one observation, or of each action there, in the rewards' units."""
        values = self.network.values(state.theta, self.input_at(state, x))
        return (values if self.values == "action" else values[0]) * state.scaling.reward_unit
