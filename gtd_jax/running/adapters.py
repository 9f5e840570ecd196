"""The one protocol of a run, and how a learner or an agent is adapted to it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp

from gtd_jax.control.actor_critic import ActorCritic
from gtd_jax.control.agent import Agent, names_keyword, takes_keyword
from gtd_jax.control.arguments import Spaces, as_observation
from gtd_jax.control.distributions import Gaussian, Softmax
from gtd_jax.control.rollouts.ppo import PPO
from gtd_jax.control.state import AgentState, Setup, with_memory_of
from gtd_jax.control.value_agent import ValueAgent
from gtd_jax.errors.evaluator import Predict
from gtd_jax.errors.network import over_weights
from gtd_jax.learner.algorithm import Algorithm, LearnerState
from gtd_jax.learner.encoder import LinearEncoder
from gtd_jax.learner.params import Params, build
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.starting import first_state
from gtd_jax.learner.trainable import trainable
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.sampling import as_key
from gtd_jax.tracing.trees import tree_repeated
from gtd_jax.tracing.types import Array, Bits, Key, Tree, Weights

TracedParams: TypeAlias = Mapping[str, Array]  # the hyper-parameters that are traced
Act: TypeAlias = Callable[[Params, Tree, Bits, Tree, Array | None], tuple[Array, Tree]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Example:
    """All that a first state is made from, but for the hyper-parameters and a key.

    Attributes:
        experience: An agent's first observation, or a learner's first transition.
        weights: The problem's initial weights.
        actions: How many an agent has, or their `Box`. None for a learner.
        masks: Whether some actions are not always available.
        image: Whether features with several axes are one input, and not a row for each action.
        stacked: The first observations of all copies, if the run steps several.
    """

    experience: Tree
    weights: Weights
    actions: int | Box | None = dataclasses.field(default=None, metadata={"static": True})
    masks: bool = dataclasses.field(default=False, metadata={"static": True})
    image: bool = dataclasses.field(default=False, metadata={"static": True})
    stacked: Tree = None

    @property
    def observation(self) -> Tree:
        return self.experience.phi if isinstance(self.experience, Transition) else self.experience


class ValueFunction(NamedTuple):
    """A state's values, as a function of some weights and an input, and those weights."""

    predict: Predict
    weights: Tree

    def __call__(self, x: Tree) -> Array:
        return self.predict(self.weights, x)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Adapter:
    """Any algorithm as a run sees it. The run never reads the state that these functions pass.

    Attributes:
        algorithm: What was adapted, for its name and its hyper-parameters.
        static_params: The hyper-parameters that are compiled in.
        start: `(params, key, example, earlier) -> state`. With an `earlier` state, the new one has
            the memory that a new episode has at those weights.
        act: `(params, state, bits, observation, available) -> (action, state)`, for an agent.
        update: `(params, state, transition) -> state`.
        values: `state -> ValueFunction`, or None if the algorithm does not say what they are.
        linear: Whether the values are θ·φ.
        policy: `(state, observation, available) -> distribution`, for an actor.
        watched: `state -> arrays`. The run has diverged if they cease to be finite.
        with_memory_of: `(source, state) -> state`, with the fields of `source` that belong to the
            running episode.
        kept: `(state before, state after) -> state`: as much of a step as lasts.
        dense_because: Why the algorithm makes sparse features dense, or "".
    """

    algorithm: Algorithm
    static_params: Mapping[str, object]
    start: Callable[[Params, Key, Example, Tree], Tree]
    act: Act | None = None
    update: Callable[[Params, Tree, Transition], Tree]
    values: Callable[[Tree], ValueFunction] | None
    linear: bool = False
    policy: Callable[..., Softmax | Gaussian] | None = None
    watched: Callable[[Tree], Tree]
    with_memory_of: Callable[[Tree, Tree], Tree]
    kept: Callable[[Tree, Tree], Tree] = lambda before, after: after
    dense_because: str = ""

    @property
    def name(self) -> str:
        return self.algorithm.name

    def params(self, traced_params: TracedParams) -> Params:
        """The algorithm's params, from the traced ones and the static ones."""
        return build(self.algorithm.params, {**traced_params, **self.static_params})

    def first_state(self, traced_params: TracedParams, example: Example) -> Tree:
        """A first state for its shapes alone, or where nothing in it is drawn at random."""
        return self.start(self.params(traced_params), jax.random.key(0), example, None)


def adapt(
    algorithm: Algorithm,
    static_params: Mapping[str, object],
    traced_params: TracedParams,
    example: Example,
) -> Adapter:
    """Adapts a learner or an agent. The arrays in the last two arguments may be mere shapes."""
    learner = _learner(algorithm, static_params, example.image)
    if isinstance(algorithm, ValueAgent):
        return _value_agent(algorithm, learner, traced_params, example)
    return _agent(algorithm, learner) if isinstance(algorithm, Agent) else learner


def _theta(state: Tree) -> Tree:
    return None if state is None else cast(LearnerState, state).theta


def _learner(learner: Algorithm, static_params: Mapping[str, object], image: bool) -> Adapter:
    def start(params: Params, key: Key, example: Example, earlier: Tree) -> Tree:
        first = cast(Transition, example.experience)
        state = first_state(learner, params, key, first, example.weights, _theta(earlier))
        if not hasattr(state, "theta"):
            raise ValueError(f"the state of {learner.name} must keep its value weights in `.theta`")
        return state

    def predict(state: Tree, theta: Tree, x: Tree) -> Array:
        x = x if learner.network else LinearEncoder(image).observe(x)
        return jnp.atleast_1d(learner.predict(state, x, theta))

    def values(state: Tree) -> ValueFunction:
        of_theta = functools.partial(predict, state)
        return ValueFunction(*over_weights(of_theta, _theta(state), learner.network))

    return Adapter(
        algorithm=learner,
        static_params=static_params,
        start=start,
        update=learner.update,
        values=values,
        linear=not (learner.network or learner.has_own_predict),
        watched=lambda state: trainable(_theta(state), learner.network),
        with_memory_of=functools.partial(with_memory_of, memory=learner.memory),
    )


def _value_agent(
    agent: ValueAgent, learner: Adapter, traced_params: TracedParams, example: Example
) -> Adapter:
    """Its state shows that of its learner, so all but acting is as for a learner."""

    def find_setup(traced_params: TracedParams, example: Example) -> Setup:
        assert example.actions is not None
        features = as_observation(example.experience)
        spaces = Spaces(features.shape, (), example.actions, example.masks)
        params = learner.params(traced_params)
        key = jax.random.key(0)
        return agent.setup(params, key, features, spaces, example.image, example.weights)

    setup = jax.eval_shape(find_setup, traced_params, example)

    def start(params: Params, key: Key, example: Example, earlier: Tree) -> AgentState:
        weights = example.weights if earlier is None else _theta(earlier)
        return agent.first_state(params, key, as_observation(example.experience), setup, weights)

    return dataclasses.replace(
        learner,
        start=start,
        act=agent.choose,
        update=lambda params, state, t: agent.update(params, state, t.replace(interest=None)),
        dense_because=setup.dense_because,
    )


def _agent(agent: Agent, learner: Adapter) -> Adapter:
    """Nothing is known of its state, so all of that may be weights."""

    def start(params: Params, key: Key, example: Example, earlier: Tree) -> Tree:
        observations = example.stacked
        if observations is None:
            observations = tree_repeated(example.experience, agent.envs)
        positional: list[Tree] = [params, key, observations]
        keywords: dict[str, Tree] = {}
        if takes_keyword(agent.start, "actions"):
            keywords["actions"] = example.actions
        else:
            positional.append(example.actions)
        if takes_keyword(agent.start, "weights"):
            keywords["weights"] = jnp.asarray(example.weights)
        if names_keyword(agent.start, "masks"):
            keywords["masks"] = example.masks
        return agent.start(*positional, **keywords)

    def values(state: Tree) -> ValueFunction:
        predict = agent.predict
        assert predict is not None
        return ValueFunction(lambda state, x: jnp.atleast_1d(predict(state, x)), state)

    return dataclasses.replace(
        learner,
        start=start,
        act=functools.partial(act_with_key, agent),
        values=None if agent.predict is None else values,
        linear=False,
        policy=agent.policy if isinstance(agent, ActorCritic | PPO) else None,
        watched=lambda state: state,
    )


def act_with_key(
    agent: Agent,
    params: Params,
    state: Tree,
    bits: Bits,
    observation: Tree,
    available: Array | None,
    **keywords: Tree,
) -> tuple[Array, Tree]:
    """Calls an agent's `act` as a loop of the caller's would."""
    if available is not None:
        keywords["available"] = available
    pair = agent.act(params, state, as_key(bits), observation, **keywords)
    if not (isinstance(pair, tuple) and len(pair) == 2):
        raise ValueError(f"the act of {agent.name} must return a pair, (action, state)")
    return pair
