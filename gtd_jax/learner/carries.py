"""The carries in a learner's state, of which each recurrent set of weights has one."""

from typing import cast

from gtd_jax.learner.network import Network
from gtd_jax.learner.observations import PerAction
from gtd_jax.learner.recurrence import (
    RecurrentCarry,
    RecurrentWeights,
    Successive,
    attached,
    forgetting,
)
from gtd_jax.learner.state import State
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array


def first_carries(
    network: Network, state: State, x: Array | PerAction
) -> dict[str, RecurrentCarry]:
    """One for each network in a state. A head or a tangent vector has none of its own."""
    assert network.recurrence
    x = network.recurrent_input(x)
    return {
        name: network.recurrence.start(weights, x)
        for name, weights in zip(("theta", "w", "v"), state, strict=False)
        if isinstance(weights, RecurrentWeights) and weights.carry is not None
    }


def with_attached(state: State) -> State:
    """The state as a rule reads it, with each carry attached to its weights."""
    if not state.carry:
        return state
    weights = {name: attached(getattr(state, name), carry) for name, carry in state.carry.items()}
    return state._replace(**weights, inner=state.inner and with_attached(state.inner))


def with_successive_inputs(network: Network | None, t: Transition) -> Transition:
    """The transition as a rule reads it, in which a recurrent network gets to s′ by way of s."""
    if not (network and network.recurrence):
        return t
    names = {"next_phi", "next_phi_sampled"} & t.given.keys()
    return t.replace(**{name: cast(Array, Successive(t.phi, t.given[name])) for name in names})


def advanced(network: Network | None, before: State, after: State, t: Transition) -> State:
    """Ends a step. The carries take in the input at s, by the weights from `before` the step."""
    if not (network and network.recurrence):
        return after
    x = network.as_input(t.phi)
    carry = {name: network.recurrence.advanced(getattr(before, name), x) for name in before.carry}
    return after._replace(
        **{name: getattr(after, name)._replace(carry=RecurrentCarry()) for name in carry},
        carry=forgetting(carry, t.ended),
        inner=after.inner and advanced(network, before.inner, after.inner, t),
    )


def having_seen(network: Network | None, state: State, x: Array) -> State:
    """The state from which to predict at the observation that follows `x`."""
    if not (network and network.recurrence):
        return state
    x = network.as_input(state.scaling.input(x) if state.scaling else x)
    carry = network.recurrence.advanced(with_attached(state).theta, x)
    return state._replace(carry=state.carry | {"theta": carry})
