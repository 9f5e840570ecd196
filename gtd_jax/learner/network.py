"""What a network is, and how values are read from one."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gtd_jax.checks import inputs
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.dtypes import as_floats
from gtd_jax.tracing.jaxprs import last_factor
from gtd_jax.tracing.types import Array, Key, Tree


class PerAction(NamedTuple):
    """An input per action, as on a problem with action features. The network has one output."""

    rows: Array  # [A, n]


Input: TypeAlias = Array | PerAction
Values: TypeAlias = Callable[[Input], Array]  # [1] for a state's value, or [A]


@dataclasses.dataclass(frozen=True, repr=False)
class Network:
    """A differentiable function from an input to a state's value, or to one per action.

    Attributes:
        init: `(key, x, outputs) -> weights`, a pytree of float arrays. `x` is an example input.
        apply: `(weights, x) -> [outputs]`, for one input.
        name: What it is called in errors.
        from_linear: `(initial_weights[n], outputs) -> weights`, for a network that can start where
            a problem's linear learners do.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> gtd.Network(
        ...     lambda key, x, outputs: jax.random.normal(key, (x.size, outputs)),
        ...     lambda weights, x: jax.numpy.tanh(x) @ weights,
        ... )
        <Network network>
    """

    init: Callable[[Key, Array, int], Tree]
    apply: Callable[[Any, Array], Array]
    name: str = "network"
    from_linear: Callable[[Array, int], Tree] | None = None

    def __post_init__(self) -> None:
        inputs.function("init", self.init)
        inputs.function("apply", self.apply)

    def __repr__(self) -> str:
        return f"<Network {self.name}>"

    def values(self, weights: Tree, x: Input) -> Array:
        """[1] for a state, or [A]."""
        return _per_row(lambda row: jnp.atleast_1d(self.apply(weights, row)), x)

    def value(self, weights: Tree, t: Transition) -> Array:
        """v(s), or q(s, a)."""
        return of_action(self.values(weights, t.phi), t.action)

    def ahead(self, weights: Tree, t: Transition) -> Array:
        """γv(s′), under the target policy."""
        return t.discount * weighted(self.values(weights, t.next_phi), t.next_policy)

    def td_error(self, weights: Tree, t: Transition) -> Array:
        """δ = r + γv(s′) − q(s, a)"""
        return t.reward + self.ahead(weights, t) - self.value(weights, t)

    def head(self, weights: Tree, head: Array, x: Input) -> Array:
        """The same from another last layer, [units, outputs]."""
        return _per_row(lambda row: self.last_hidden(weights, row) @ head, x)

    def last_hidden(self, weights: Tree, x: Array) -> Array:
        """[units]: what the last matrix product of `apply` gets from the input."""
        found = last_factor(lambda x: self.apply(weights, x), x)
        if found is None:
            raise ValueError(
                f"{self.name} has no last layer for a head to share, since it takes no matrix "
                "product of its input. Pass secondary='network'"
            )
        return found.ravel()

    def draw(self, key: Key, example: Transition) -> Tree:
        """Initial weights for transitions like `example`."""
        return jax.tree.map(as_floats, self.init(key, one_input(example.phi), outputs_for(example)))

    def check(self, weights: Tree, t: Transition) -> None:
        """Refuse outputs that are not the values that this transition is about."""
        t.check_scalars()
        if (t.action is None) != (t.next_policy is None):
            raise ValueError("action values need both Transition.action and Transition.next_policy")
        shape = jax.eval_shape(lambda *own: self.apply(*own), weights, one_input(t.phi)).shape
        if (shape or (1,)) != (wanted := (outputs_for(t),)):
            reason = f"one for each of {wanted[0]} actions"
            if t.action is None or isinstance(t.phi, PerAction):
                reason = "one value of " + ("a state" if t.action is None else "action features")
            raise ValueError(
                f"the outputs of {self.name} have shape {shape}, but must have {wanted}: {reason}"
            )


def _per_row(function: Callable[[Array], Array], x: Input) -> Array:
    return jax.vmap(function)(x.rows)[:, 0] if isinstance(x, PerAction) else function(x)


def one_input(x: Input) -> Array:
    """What `apply` gets."""
    return x.rows[0] if isinstance(x, PerAction) else x


def outputs_for(t: Transition) -> int:
    """How many outputs a network needs."""
    if t.action is None or isinstance(t.phi, PerAction):
        return 1
    return len(t.need("next_policy"))


def of_action(values: Array, action: Array | None) -> Array:
    """The value of an action, or of the state."""
    return values[0] if action is None else weighted(values, jnp.arange(len(values)) == action)


def weighted(values: Array, policy: Array | None) -> Array:
    """A state's value under a policy, which is held constant in a gradient."""
    return values[0] if policy is None else jnp.sum(policy * values)


def check_is_network(network: object) -> None:
    if not isinstance(network, Network):
        raise ValueError(
            "network must come from gtd.networks, as in gtd.networks.mlp([32, 32]), or be a "
            f"gtd.Network(init, apply), got {network!r}"
        )
