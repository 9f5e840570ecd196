"""The memory of a recurrent network, and the gradients through it.

Each unit has its own weights u, and a hidden state m = f(u, m₋, o). A learner keeps one carry for
each of its networks in `state.carry`. During a step the carry is attached to that network's
weights, so a rule reads values and gradients as it does from any other network.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.tracing.dtypes import cast, dtypes_of
from gtd_jax.tracing.types import Array, Flag, Tree

T = TypeVar("T")
NO_CURVATURE = "it needs second derivatives, and a carry holds only first ones"


class RecurrentCarry(NamedTuple):
    """What a network remembers from before the present observation. An episode starts with zeros.

    Attributes:
        hidden: m, [units, size]. With a window, it is from before the window's observations.
        sensitivity: ∂m/∂u, whose leaves are [units, size, ...]. None with a window.
        observations: The window's earlier ones, [window − 1, ...], with the latest last.
        count: How many of those are from this episode.
        origin: During a step, the units' weights as a constant. A derivative of a whole run moves
            it along with them, and so does not count the sensitivity as well.
    """

    hidden: Array = None
    sensitivity: Tree = None
    observations: Array = None
    count: Array = None
    origin: Tree = None


class RecurrentWeights(NamedTuple):
    """The weights of a recurrent network.

    Attributes:
        units: Each leaf has a leading axis of units.
        head: Those of the network that reads the units' outputs.
        carry: Empty, except during a step. None in a gradient, or in any other vector of weights.
    """

    units: Tree
    head: Tree
    carry: RecurrentCarry | None = RecurrentCarry()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Successive:
    """The input at s′, which a recurrent network reaches only by way of the input at s."""

    first: Array
    second: Array


def is_carry(node: Tree) -> bool:
    return isinstance(node, RecurrentCarry)


def has_carries(state: Tree) -> bool:
    """Whether a recurrent network is anywhere in a state."""
    return any(map(is_carry, jax.tree.leaves(state, is_carry)))


def forgetting(state: T, ended: Flag = True) -> T:
    """Any state, with its carries as they are at an episode's start if the episode has `ended`."""

    def emptied(leaf: Array) -> Array:
        return jnp.where(jnp.reshape(ended, ()), 0, leaf)

    return jax.tree.map(
        lambda node: jax.tree.map(emptied, node) if is_carry(node) else node,
        state,
        is_leaf=is_carry,
    )


def attached(weights: Tree, carry: RecurrentCarry | None) -> Tree:
    """Any network's weights, with its carry if it has one."""
    if carry is None:
        return weights
    assert isinstance(weights, RecurrentWeights)
    return weights._replace(carry=carry._replace(origin=weights.units))


@jax.custom_jvp
def _depending_on(weights: Tree, carry: RecurrentCarry) -> Array:
    """One unit's hidden state, whose derivative by the unit's weights is the sensitivity."""
    return carry.hidden


@_depending_on.defjvp
def _(
    primals: tuple[Tree, RecurrentCarry], tangents: tuple[Tree, RecurrentCarry]
) -> tuple[Array, Array]:
    def change(sensitivity: Array, of_weights: Array, of_origin: Array) -> Array:
        return jnp.tensordot(sensitivity, of_weights - of_origin, of_weights.ndim)

    _, carry = primals
    of_weights, of_carry = tangents
    changes = jax.tree.map(change, carry.sensitivity, of_weights, of_carry.origin)
    return carry.hidden, sum(jax.tree.leaves(changes), of_carry.hidden)


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """The recurrent layer of a network.

    Attributes:
        step: `(u, m₋, o) -> m`, for one unit.
        shape: `o -> (units, size)`.
        window: How many steps a gradient reaches back. None for all of the episode.
    """

    step: Callable[[Tree, Array, Array], Array]
    shape: Callable[[Array], tuple[int, int]]
    window: int | None

    def start(self, weights: Tree, x: Array) -> RecurrentCarry:
        """The carry at an episode's start, for inputs like `x`."""
        assert isinstance(weights, RecurrentWeights)
        dtype = jnp.result_type(*jax.tree.leaves(weights.units), x)
        hidden = jnp.zeros(self.shape(x), dtype)
        if self.window:
            earlier = jnp.zeros((self.window - 1, *x.shape), x.dtype)
            return RecurrentCarry(hidden, None, earlier, jnp.int32(0))
        sensitivity = jax.tree.map(
            lambda leaf: jnp.zeros((*hidden.shape, *leaf.shape[1:]), dtype), weights.units
        )
        return RecurrentCarry(hidden, sensitivity)

    def hidden(self, weights: RecurrentWeights, x: Array | Successive) -> Array:
        """m after the input, [units, size]. Its gradient reaches back through the carry."""
        units, _, carry = weights
        if isinstance(x, Successive):
            return self._of_all_units(units, self.hidden(weights, x.first), x.second)
        if carry is None or carry.hidden is None:
            raise ValueError(
                "a recurrent network's values depend on its carry, which a learner keeps in its "
                "state. Call predict(state, x) of the learner or the agent"
            )
        if not self.window:
            return self._of_all_units(units, jax.vmap(_depending_on)(units, carry), x)

        def take_in(hidden: Array, earlier: tuple[Array, Array]) -> tuple[Array, None]:
            observation, seen = earlier
            return jnp.where(seen, self._of_all_units(units, hidden, observation), hidden), None

        seen = jnp.arange(self.window - 1, 0, -1) <= carry.count
        hidden, _ = lax.scan(take_in, carry.hidden, (carry.observations, seen))
        return self._of_all_units(units, hidden, x)

    def _of_all_units(self, units: Tree, hidden: Array, x: Array) -> Array:
        return jax.vmap(self.step, (0, 0, None))(units, hidden, x).astype(hidden.dtype)

    def advanced(self, weights: Tree, x: Array) -> RecurrentCarry:
        """The carry once it has taken in the input `x`."""
        assert isinstance(weights, RecurrentWeights)
        assert weights.carry
        units = weights.units
        carry = weights.carry
        if self.window:
            window = jnp.concatenate([carry.observations, x[None]])
            full = carry.count == self.window - 1
            hidden = jnp.where(full, self._of_all_units(units, carry.hidden, window[0]), 0)
            new = RecurrentCarry(hidden, None, window[1:], carry.count + ~full)
        else:
            jacobian = jax.jacrev(lambda own, carry: self.step(own, _depending_on(own, carry), x))
            sensitivity = jax.vmap(jacobian)(units, carry) if jax.tree.leaves(units) else units
            new = RecurrentCarry(self.hidden(weights, x), sensitivity)
        return cast(new, dtypes_of(carry._replace(origin=None)))
