"""The state of an agent that was made from a learner."""

import dataclasses
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp

from gtd_jax.control.arguments import Spaces
from gtd_jax.learner.state import is_among
from gtd_jax.problems.acting import UNDECIDED
from gtd_jax.tracing.types import Array, Tree

T = TypeVar("T")

MOST_STEPS = 2**31 - 1  # they are counted in 32 bits


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Setup:
    """All of an agent's state that is static.

    Attributes:
        spaces: Its observations and actions.
        image: An observation with several axes is one input, and not a row for each action.
        memory: The fields of the learner's state that belong to the running episode.
        dense_because: Why the learner cannot take sparse features, or "".
        reads_next_action: The learner reads a′, as Sarsa does, so a′ must be the action taken next.
    """

    spaces: Spaces
    image: bool
    memory: tuple[str, ...]
    dense_because: str = ""
    reads_next_action: bool = False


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
        masks: Whether the next `update` needs masks, since `start` or the last `act` had them.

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
    setup: Setup = dataclasses.field(metadata={"static": True})
    masks: bool = dataclasses.field(metadata={"static": True})


def around(learner: Tree, setup: Setup, steps: Array | int = 0) -> AgentState:
    """The state of an agent that has not yet chosen an action."""
    count = jnp.asarray(steps, jnp.int32)
    undecided = jnp.int32(UNDECIDED)
    return AgentState(learner, count, undecided, jnp.uint32(0), setup, setup.spaces.masks)


def stored_part(state: Tree) -> Tree:
    """What a result keeps of any algorithm's state. Of an `AgentState`, that is the learner's."""
    return state.learner if isinstance(state, AgentState) else state


def with_stored_part(like: Tree, stored: Tree, steps: Array | int) -> Tree:
    """The inverse of `stored_part`, for a state of the same kind as `like`."""
    return around(stored, like.setup, steps) if isinstance(like, AgentState) else stored


def with_memory_of(source: T, state: T, memory: tuple[str, ...]) -> T:
    """Any state, with the `memory` fields of another. An agent in it knows its own."""

    def chosen(path: tuple[object, ...], new: Tree, old: Tree) -> Tree:
        if is_among(path, memory):
            return new
        if isinstance(new, AgentState) and isinstance(old, AgentState):
            learner = with_memory_of(new.learner, old.learner, new.setup.memory)
            return around(learner, new.setup, old.steps)
        return old

    return jax.tree.map_with_path(
        chosen, source, state, is_leaf=lambda node: isinstance(node, AgentState)
    )


def undecided(state: T) -> T:
    """Any state, without the actions that agents in it have chosen for the running episode."""
    return with_memory_of(state, state, ())
