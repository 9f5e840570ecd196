"""A frozen agent: it acts and updates as ever, but keeps only its memory of the episode."""

import dataclasses

import jax
import jax.numpy as jnp

from gtd_jax.control.agent import Agent, names_keyword
from gtd_jax.control.state import with_memory_of
from gtd_jax.control.value_agent import greedy_action
from gtd_jax.learner.params import Params
from gtd_jax.learner.scaling import Scaling
from gtd_jax.learner.state import is_among
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.sampling import as_key
from gtd_jax.running.adapters import Adapter, Example, TracedParams, act_with_key
from gtd_jax.tracing import dependence
from gtd_jax.tracing.trees import tree_repeated
from gtd_jax.tracing.types import Array, Bits, Tree


def frozen(
    adapter: Adapter, greedy: bool, traced_params: TracedParams, example: Example
) -> Adapter:
    """Freezes an adapted agent. The arrays in the last two arguments may be mere shapes.

    It acts in one environment. An agent with `envs` is shown that one in the place of each.
    """
    agent = adapter.algorithm
    assert isinstance(agent, Agent)
    keywords = {"greedy": True} if greedy and names_keyword(agent.act, "greedy") else {}
    predict = agent.predict if greedy and not keywords and agent.values != "state" else None

    def act(
        params: Params, state: Tree, bits: Bits, observation: Tree, available: Array | None
    ) -> tuple[Array, Tree]:
        state = jax.tree.map(_not_counting, state, is_leaf=_is_scaling)
        shown = tree_repeated((observation, available), agent.envs)
        action, acted = act_with_key(agent, params, state, bits, *shown, **keywords)
        action = action[0] if agent.envs else action
        if predict:  # its act cannot be told to be greedy
            action = greedy_action(predict(state, observation), as_key(bits), available)
        return action, acted

    def update(params: Params, state: Tree, t: Transition) -> Tree:
        t = t.replace(behaviour_prob=jnp.ones(())) if agent.off_policy else t
        return adapter.update(params, state, tree_repeated(t, agent.envs))

    acting = dataclasses.replace(adapter, act=act, update=update)
    declared = agent.memory != Agent.memory
    lasting = agent.memory + (() if declared else _counters(acting, traced_params, example))
    return dataclasses.replace(
        acting,
        with_memory_of=lambda source, state: _with_memory_of(source, state, agent.memory),
        kept=lambda before, after: _with_memory_of(after, before, lasting),
        watched=lambda state: (),
    )


def _is_scaling(node: Tree) -> bool:
    return isinstance(node, Scaling)


def _not_counting(node: Tree) -> Tree:
    """A scaling would otherwise count an episode's first observation before it scales it."""
    if not isinstance(node, Scaling):
        return node
    return node._replace(starting=jnp.zeros_like(node.starting))


def _with_memory_of(source: Tree, state: Tree, memory: tuple[str, ...]) -> Tree:
    """Scalings stay whole, so that the values remain those of the training's last step."""
    changed = with_memory_of(source, state, memory)
    return jax.tree.map(
        lambda new, old: old if _is_scaling(old) else new, changed, state, is_leaf=_is_scaling
    )


def _counters(adapter: Adapter, traced_params: TracedParams, example: Example) -> tuple[str, ...]:
    """The fields that `act` advances for its own later use, such as a count of steps or a key.

    They go on. If one takes in the observation, it may be either memory or something learned.
    """

    def act(state: Tree, observation: Tree, traced_params: TracedParams, bits: Bits) -> Tree:
        assert adapter.act
        mask = None
        if example.masks and isinstance(example.actions, int):
            mask = jnp.ones(example.actions, bool)
        return adapter.act(adapter.params(traced_params), state, bits, observation, mask)

    state = jax.eval_shape(adapter.first_state, traced_params, example)
    traced = jax.make_jaxpr(act)(state, example.experience, traced_params, jnp.zeros(2, "uint32"))
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    observed = 1 << len(paths)
    marks = [1 << number for number in range(len(paths))]
    marks += [observed] * len(jax.tree.leaves(example.experience))
    action, *fields = dependence.of_outputs(
        traced, marks + [0] * (len(traced.in_avals) - len(marks))
    )

    counters = []
    variables = zip(traced.jaxpr.invars, traced.jaxpr.outvars[1:], strict=False)
    for path, mark, field, (old, new) in zip(paths, marks, fields, variables, strict=False):
        if old is new or not action & mark or is_among(path, adapter.algorithm.memory):
            continue
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if field & observed:
            raise ValueError(
                f"the act of {adapter.name} keeps something of its observations in state.{name}. "
                f"If that belongs to the episode, make the agent with memory=({name!r},). If it "
                "is learned, and so must stay as it is, make the agent with memory=()"
            )
        counters.append(name)
    return tuple(counters)
