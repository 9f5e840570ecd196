"""The state of an agent that was made from a learner."""

import dataclasses
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from gtd_jax.learner.encoder import Encoder
from gtd_jax.learner.observations import Layout
from gtd_jax.learner.state import is_among
from gtd_jax.problems.acting import UNDECIDED
from gtd_jax.tracing.types import Array, Tree

T = TypeVar("T")

MOST_STEPS = 2**31 - 1  # they are counted in 32 bits


class Setup(NamedTuple):
    """What `start` found out, for `act` and `update` to go by.

    Attributes:
        encoder: Makes observations into what the learner reads.
        observation_shape: None where an old result does not say.
        memory: The fields of the learner's state that belong to the running episode.
        dense: The learner cannot take sparse features.
        reads_next_action: The learner reads a′, as Sarsa does, so a′ must be the action taken next.
        layout: The parts of the first observation, by which later ones are joined.
    """

    encoder: Encoder
    observation_shape: tuple[int, ...] | None
    memory: tuple[str, ...]
    dense: bool = False
    reads_next_action: bool = False
    layout: Layout = ()


class ReadsThrough:
    """For a dataclass whose first field is a learner's state, which lends it its own fields."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not vars(self):  # copying asks before there are any fields
            raise AttributeError(name)
        return getattr(next(iter(vars(self).values())), name)

    def _replace(self, **changes: Any) -> Self:
        first, *others = (changes.pop(name, value) for name, value in vars(self).items())
        return type(self)(*[first._replace(**changes) if changes else first, *others])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AgentState(ReadsThrough):
    """The state of an agent that acts from action values, such as any from `gtd.agent`.

    The learner's fields read through, so `state.theta` is `state.learner.theta`, and
    `state._replace(theta=...)` sets it.

    Attributes:
        learner: The learner's state.
        steps: How many updates it has made. They drive a policy's schedule.
        next_action: The action that `update` has chosen for the next `act`, or −1.
        bits: A random word from the last `act`, with which `update` chooses that action.
        setup: What `start` found out about the observations and the learner. It holds no arrays.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> agent, features = gtd.agents.q_learning, jax.numpy.eye(3)
        >>> state = agent.start(agent.params(alpha=0.1), jax.random.key(0), features, actions=3)
        >>> state.theta.shape, int(state.steps)
        ((3,), 0)
    """

    learner: Any
    steps: Array
    next_action: Array
    bits: Array
    setup: Setup | None = dataclasses.field(metadata={"static": True})


def around(learner: Tree, setup: Setup | None, steps: Array | int = 0) -> AgentState:
    """The state of an agent that has not yet chosen an action."""
    return AgentState(
        learner, jnp.asarray(steps, jnp.int32), jnp.int32(UNDECIDED), jnp.uint32(0), setup
    )


def _is_agent_state(node: object) -> bool:
    return isinstance(node, AgentState)


def stored_part(state: Tree) -> Any:
    """What a result keeps of any algorithm's state. Of an `AgentState`, that is the learner's."""
    return state.learner if isinstance(state, AgentState) else state


def with_stored_part(like: T, stored: Tree, steps: Array | int) -> Any:
    """The inverse of `stored_part`, for a state of the same kind as `like`."""
    return around(stored, like.setup, steps) if isinstance(like, AgentState) else stored


def undecided(state: T) -> T:
    """Any state, without the actions that agents in it have chosen for the running episode."""

    def cleared(node: Tree) -> Tree:
        return (
            around(node.learner, node.setup, node.steps) if isinstance(node, AgentState) else node
        )

    return jax.tree.map(cleared, state, is_leaf=_is_agent_state)


def in_new_episode(state: T, fresh: T, memory: tuple[str, ...]) -> T:
    """Any state, with the `memory` fields of a `fresh` one. An agent in it resets its own."""

    def chosen(path: tuple[object, ...], new: Any, old: Any) -> Tree:
        if is_among(path, memory):
            return new
        if isinstance(old, AgentState):
            learner = in_new_episode(old.learner, new.learner, new.setup.memory)
            return around(learner, new.setup, old.steps)
        return old

    return jax.tree.map_with_path(chosen, fresh, state, is_leaf=_is_agent_state)
