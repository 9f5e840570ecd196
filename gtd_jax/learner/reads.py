"""Finds out which fields of a transition a rule reads, by tracing its update."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from gtd_jax.learner.state import BufferRows
from gtd_jax.learner.transition import ENDED_NAME, Transition
from gtd_jax.tracing import dependence
from gtd_jax.tracing.jaxprs import equations
from gtd_jax.tracing.types import Tree


def trace_update(
    update: Callable[..., Tree], t: Transition, *others: Tree
) -> tuple[ClosedJaxpr, Any]:
    """Returns the jaxpr of `update(t, *others)` as it is now, and the shapes of its result."""
    return jax.make_jaxpr(lambda *arguments: update(*arguments), return_shape=True)(t, *others)


def asks_if_ended(traced: ClosedJaxpr) -> bool:
    """Whether an update took the default of `Transition.ended`."""
    return any(equation.params.get("name") == ENDED_NAME for equation in equations(traced.jaxpr))


def fields_read(traced: ClosedJaxpr, t: Transition, new_state: Tree) -> frozenset[str]:
    """Returns the fields of `t` that the new state is computed from.

    A replay buffer stores every field, so its rows do not count.

    Args:
        traced: From `trace_update`.
        t: The transition that it was traced on.
        new_state: The shapes of its result.
    """
    field_of_leaf = [path[0].name for path, _ in jax.tree.leaves_with_path(t)]
    bit_masks = [1 << number for number in range(len(field_of_leaf))]
    bit_masks += [0] * (len(traced.in_avals) - len(bit_masks))
    by_output = jax.tree.unflatten(
        jax.tree.structure(new_state), dependence.of_outputs(traced, bit_masks)
    )
    outputs = jax.tree.leaves(by_output, is_leaf=lambda node: isinstance(node, BufferRows))
    reached = dependence.union([marks for marks in outputs if not isinstance(marks, BufferRows)])
    return frozenset(name for number, name in enumerate(field_of_leaf) if reached >> number & 1)
