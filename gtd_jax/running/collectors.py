"""Collectors make a run's experience: by the problem's behaviour policy, or by an agent."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp

from gtd_jax.checks import inputs
from gtd_jax.learner.encoder import Encoder, RawEncoder
from gtd_jax.learner.params import Params
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.sparse import Features, densify
from gtd_jax.learner.transition import Transition
from gtd_jax.numerics.random_bits import random_bits
from gtd_jax.problems.acting import ACTION, NEXT_ACTION, Interactive, ProblemState
from gtd_jax.problems.logged.replay import LoggedProblem
from gtd_jax.problems.problem import Problem, Step
from gtd_jax.running.adapters import Adapter, Example
from gtd_jax.tracing.trees import tree_index
from gtd_jax.tracing.types import Array, Bits, Tree

P = ParamSpec("P")
T = TypeVar("T")
_FOR_AGENTS = "phi", "reward", "discount", "next_phi", "truncated", "behaviour_prob", "interest"


def actions_of(problem: Problem) -> int | Box | None:
    """Returns how many actions a problem has, or their `Box`."""
    return problem.actions if isinstance(problem, Interactive | LoggedProblem) else None


@dataclasses.dataclass(frozen=True)
class Collector(abc.ABC):
    """Makes one step of experience at a time.

    Attributes:
        acts: The algorithm chooses the actions, so the episodes are its own.
        follows_target: The transitions are about the problem's target policy.
        dense: Sparse features are written out in full.
        marks_ends: Transitions have the field `ended`.
        envs: How many copies of the problem take each step together. Its states and its steps then
            have a leading axis of that length. None for one copy and no such axis.
    """

    acts: ClassVar[bool] = False
    follows_target: ClassVar[bool] = False

    dense: bool = False
    marks_ends: bool = False
    envs: int | None = None

    @property
    def transitions(self) -> int:
        """How many of them one step makes."""
        return self.envs or 1

    def for_each_copy(self, function: Callable[P, T]) -> Callable[P, T]:
        return jax.vmap(function) if self.envs else function

    def of_first_copy(self, tree: T) -> T:
        return tree_index(tree, 0) if self.envs else tree

    @abc.abstractmethod
    def start(self, problem: Problem, bits: Bits) -> tuple[Tree, Example]:
        """Returns the problem's first state, and what the algorithm's is made from."""

    def collect(
        self,
        problem: Problem,
        problem_state: Tree,
        bits: Bits,
        adapter: Adapter,
        params: Params,
        state: Tree,
    ) -> tuple[Step, Tree]:
        """Returns one step in the problem, and the algorithm's state, which acting may change."""
        return self._marked(self._follow(problem, problem_state, bits)), state

    def _marked(self, step: Step) -> Step:
        if not self.marks_ends:
            return step
        return step._replace(transition=step.transition.replace(ended=step.episode_end))

    def _follow(self, problem: Problem, problem_state: Tree, bits: Bits) -> Step:
        step = problem.behaviour_step(bits, problem_state)
        return densify(step) if self.dense else step


@dataclasses.dataclass(frozen=True)
class ForLearner(Collector):
    """Follows the behaviour policy. `encoder` completes what the problem has left raw."""

    follows_target = True

    encoder: Encoder = dataclasses.field(default_factory=RawEncoder)

    def start(self, problem: Problem, bits: Bits) -> tuple[Tree, Example]:
        problem_state = problem.init_state(bits)
        first = self._marked(self._follow(problem, problem_state, bits)).transition
        return problem_state, Example(first, problem.initial_weights, image=problem.encoder.image)

    def _follow(self, problem: Problem, problem_state: Tree, bits: Bits) -> Step:
        step = super()._follow(problem, problem_state, bits)
        return step._replace(transition=self.encoder.complete(step.transition))


class ForOffPolicyAgent(Collector):
    """Follows the behaviour policy, and shows its actions and nothing of the target policy."""

    def start(self, problem: Problem, bits: Bits) -> tuple[Tree, Example]:
        problem_state = problem.init_state(bits)
        first = self._follow(problem, problem_state, bits).transition
        return problem_state, _for_agent(problem, first.phi, first.available)

    def _follow(self, problem: Problem, problem_state: Tree, bits: Bits) -> Step:
        step = super()._follow(problem, problem_state, bits)
        t = Transition(**{k: v for k, v in step.transition.given.items() if k in _FOR_AGENTS})
        if isinstance(problem, Interactive):
            env_state = cast(ProblemState, problem_state).env_state
            t = t.replace(available=problem.available_at(env_state))
        action = problem.behaviour_action(bits, problem_state)
        return step._replace(transition=t.replace(action=action))


class ByAgent(Collector):
    """Lets the agent choose the actions."""

    acts = True

    def start(self, problem: Problem, bits: Bits) -> tuple[Tree, Example]:
        assert isinstance(problem, Interactive)
        first = self.for_each_copy(problem.start_episode)(self._bits_by_copy(bits))
        observed = self._observe(problem, first.env_state)
        example = _for_agent(problem, *self.of_first_copy(observed))
        return first, dataclasses.replace(example, stacked=observed[0] if self.envs else None)

    def collect(
        self,
        problem: Problem,
        problem_state: Tree,
        bits: Bits,
        adapter: Adapter,
        params: Params,
        state: Tree,
    ) -> tuple[Step, Tree]:
        assert isinstance(problem, Interactive)
        here = cast(ProblemState, problem_state)
        observation, available = self._observe(problem, here.env_state)
        actions = problem.actions
        action, state = act(
            adapter, params, state, bits, observation, available, actions, self.envs
        )
        # The check for divergence reports an action out of range. It must not reach the tables.
        allowed = action if isinstance(actions, Box) else jnp.clip(action, 0, actions - 1)
        take_action = self.for_each_copy(problem.take_action)
        problem_state, outcome, ended = take_action(self._bits_by_copy(bits), here, allowed)
        next_observation, next_available = self._observe(problem, outcome.env_state)
        transition = Transition(
            phi=observation,
            action=action,
            reward=outcome.reward,
            discount=outcome.discount,
            next_phi=next_observation,
            truncated=outcome.truncated,
            interest=self.for_each_copy(problem.interest_at)(here.env_state),
            available=available,
            next_available=next_available,
        )
        return self._marked(Step(problem_state, transition, ended)), state

    def _observe(self, problem: Interactive, env_state: Tree) -> tuple[Features, Array | None]:
        def observe(env_state: Tree) -> tuple[Features, Array | None]:
            features = problem.features_at(env_state)
            return densify(features) if self.dense else features, problem.available_at(env_state)

        return self.for_each_copy(observe)(env_state)

    def _bits_by_copy(self, bits: Bits) -> Bits:
        """Two of the step's words are the key of each copy's own. The agent gets two others."""
        return random_bits(bits[:ACTION], 0, self.envs, len(bits)).T if self.envs else bits


def _for_agent(problem: Problem, observation: Tree, available: Array | None) -> Example:
    actions = actions_of(problem)
    masks = available is not None
    return Example(observation, problem.initial_weights, actions, masks, problem.encoder.image)


def act(
    adapter: Adapter,
    params: Params,
    state: Tree,
    bits: Bits,
    observation: Tree,
    available: Array | None,
    actions: int | Box | None,
    envs: int | None,
) -> tuple[Array, Tree]:
    """Asks the agent for its actions, with the random bits of a step, and checks their form."""
    assert adapter.act
    own_bits = bits[ACTION : NEXT_ACTION + 1]
    action, acted = adapter.act(params, state, own_bits, observation, available)
    action = jnp.asarray(action) if isinstance(action, int | float) else action
    copies = (envs,) if envs else ()
    if isinstance(actions, Box):
        action = jnp.asarray(action, float)
        action = action[..., None] if action.ndim == len(copies) else action
        inputs.shaped(f"the action of {adapter.name}", action, (*copies, *actions.shape))
    elif getattr(action, "size", 0) == (envs or 1) and action.dtype.kind in "biu":
        action = action.astype(jnp.int32).reshape(copies)
    else:
        each = f" in each of its {envs} environments" if envs else ""
        raise ValueError(
            f"the act of {adapter.name} must return (action, state), with one integer for the "
            f"action{each}, but its action is {action!r}"
        )
    # Only its arrays are compared, since a state may note that `act` had a mask.
    check_alike(f"the act of {adapter.name}", state, acted, jax.tree.leaves)
    return action, acted


def check_alike(function: str, old: Tree, new: Tree, compared: Callable[[Tree], object]) -> None:
    """Refuses a function that changes the shapes of a state."""
    before, after = (jax.tree.map(jnp.shape, state) for state in (old, new))
    if compared(before) != compared(after):
        raise ValueError(
            f"{function} must return a state like the one it gets, but it turned {before} into "
            f"{after}"
        )
