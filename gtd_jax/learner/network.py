"""What a network is, and how values are read from one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.learner.observations import PerAction
from gtd_jax.learner.trainable import as_network_weights
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.dtypes import is_float
from gtd_jax.tracing.jaxprs import discretises, last_factor
from gtd_jax.tracing.types import Array, Key, Scalar, Tree

T = TypeVar("T")
Input: TypeAlias = Array | PerAction
Values: TypeAlias = Callable[[Input], Array]  # [1] for a state's value, or [A]


@dataclasses.dataclass(frozen=True, repr=False)
class Network:
    """Defines a differentiable function from an input to a state's value, or to one per action.

    `gtd.networks` has ready-made ones. Pass a network to `gtd.with_network`, or to one of the
    learners and agents in `gtd.deep`.

    Attributes:
        init: `(key, x, outputs) -> weights`, a pytree of arrays. `x` is an example input. Integer
            arrays, masks, random keys and Flax's other variables in it are not learned.
        apply: `(weights, x) -> [outputs]`, for one input.
        name: What it is called in errors.
        from_linear: `(initial_weights[n], outputs) -> weights`, for a network that can start where
            a problem's linear learners do.
        built_in: Whether it is one of `gtd.networks` and calls no function of yours. It is not an
            argument.

    Raises:
        ValueError: If `init` or `apply` cannot be called.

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
    built_in: bool = dataclasses.field(default=False, init=False)

    def __post_init__(self) -> None:
        inputs.function("init", self.init)
        inputs.function("apply", self.apply)

    def __repr__(self) -> str:
        return f"<Network {self.name}>"

    def values(self, weights: Tree, x: Input) -> Array:
        """Computes the network's values at one input.

        Args:
            weights: A pytree from `init`, or a learner's `state.theta`.
            x: One input. Integers are passed as floats, unless `apply` refuses those.

        Returns:
            An array of at least 32 bits: [1] for a state's value, or [A] for action values.

        Raises:
            ValueError: If `apply` does not return one array.
        """

        def outputs(row: Array) -> Array:
            array = jnp.atleast_1d(self._outputs(weights, row))
            return array.astype(jnp.promote_types(array.dtype, jnp.float32))

        return _per_row(outputs, x)

    def _outputs(self, weights: Tree, x: Array) -> Array:
        outputs = _preferring_floats(functools.partial(self.apply, weights), x)
        if not isinstance(outputs, jax.Array | np.ndarray | np.generic | float):
            raise ValueError(
                f"the apply of {self.name} must return one array of outputs, but returned a "
                f"{type(outputs).__name__}. A network cannot have a recurrent or mutable state"
            )
        return outputs

    def value(self, weights: Tree, t: Transition) -> Array:
        """Computes v(s), or q(s, a) if the transition has an action."""
        return of_action(self.values(weights, t.phi), t.action)

    def ahead(self, weights: Tree, t: Transition) -> Array:
        """Computes γv(s′) under the target policy."""
        return t.discount * weighted(self.values(weights, t.next_phi), t.next_policy)

    def td_error(self, weights: Tree, t: Transition) -> Array:
        """Computes δ = r + γv(s′) − q(s, a)."""
        return t.reward + self.ahead(weights, t) - self.value(weights, t)

    def head(self, weights: Tree, head: Array, x: Input) -> Array:
        """Computes the values with `head`, of shape [units, outputs], for the last layer."""
        return _per_row(lambda row: self.last_hidden(weights, row) @ head, x)

    def last_hidden(self, weights: Tree, x: Array) -> Array:
        """Computes the activations, [units], that enter the last matrix product of `apply`."""
        activations = last_factor(functools.partial(self.apply, weights), self.as_input(weights, x))
        if activations is None:
            raise ValueError(
                f"{self.name} has no last layer for a head to share, since it takes no matrix "
                "product of its input. Pass secondary='network'"
            )
        return activations.ravel()

    def draw(self, key: Key, x: Input, outputs: int) -> Tree:
        """Draws initial weights, for inputs like `x` and so many outputs."""
        init = functools.partial(self.init, key)
        return as_network_weights(_preferring_floats(lambda x: init(x, outputs), one_input(x)))

    def as_input(self, weights: Tree, x: Array) -> Array:
        """Returns `x` in the dtype that `apply` gets."""

        def accepted(x: Array) -> Array:
            jax.eval_shape(functools.partial(self.apply, weights), x)
            return x

        return x if is_float(jnp.asarray(x)) else _preferring_floats(accepted, x)

    def reads_codes(self, weights: Tree, x: Array) -> bool:
        """Whether it takes its input for an index or a flag, which standardising would destroy."""
        x = self.as_input(weights, x)
        return not is_float(x) or discretises(self.apply, weights, x)

    def prepared(self, weights: Tree, t: Transition) -> Transition:
        """Returns the transition as the network reads it.

        After a termination, the next input is replaced by the present one, since it may be anything
        and could overflow. Narrow integers, such as pixels, keep their dtype to save room in a
        buffer. Wider ones may be floats that were written without a point, so they get the dtype
        that `apply` gets.
        """
        x = jnp.asarray(one_input(t.phi))
        wide = x.dtype.itemsize >= 4
        phi = (
            jax.tree.map(lambda a: a.astype(self.as_input(weights, x).dtype), t.phi)
            if wide
            else t.phi
        )

        def successor(next_input: Input | None, discount: Scalar) -> Any:
            def unless_terminated(next_leaf: Array, leaf: Array) -> Array:
                return jnp.where(discount == 0, leaf, next_leaf)

            return None if next_input is None else jax.tree.map(unless_terminated, next_input, phi)

        return t.replace(
            phi=phi,
            next_phi=successor(t.next_phi, t.discount),
            next_phi_sampled=successor(t.next_phi_sampled, t.discount_sampled),
        )

    def check(self, weights: Tree, t: Transition) -> None:
        """Refuses a network whose outputs are not the values that this transition is about."""
        t.check_scalars()
        if (t.action is None) != (t.next_policy is None):
            raise ValueError("action values need both Transition.action and Transition.next_policy")
        shape = jax.eval_shape(functools.partial(self._outputs), weights, one_input(t.phi)).shape
        if (shape or (1,)) != (expected := (outputs_for(t),)):
            reason = f"one for each of {expected[0]} actions"
            if t.action is None or isinstance(t.phi, PerAction):
                reason = "one value of " + ("a state" if t.action is None else "action features")
            raise ValueError(
                f"the outputs of {self.name} have shape {shape}, but must have {expected}: {reason}"
            )


def _preferring_floats(function: Callable[[Array], T], x: Array) -> T:
    """Calls a function with integers as floats, unless it refuses those, as a lookup does."""
    if is_float(x := jnp.asarray(x)):
        return function(x)
    try:
        return function(x.astype(float))
    except (TypeError, ValueError):
        return function(x)


def _per_row(function: Callable[[Array], Array], x: Input) -> Array:
    return jax.vmap(function)(x.rows)[:, 0] if isinstance(x, PerAction) else function(x)


def one_input(x: Input) -> Array:
    """Returns an input as `apply` gets it. Of action features, that is the first row."""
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
    """A state's value under a policy, which is held constant in a gradient.

    An action that the policy never takes adds nothing, even if its value is masked with −inf.
    """
    return values[0] if policy is None else jnp.sum(policy * jnp.where(policy != 0, values, 0))


def unmasked(values: Array, available: Array | None) -> Array:
    """The actions that the problem allows, and that the network has not given the value −inf."""
    return (values != -jnp.inf) & (True if available is None else available)


def check_is_network(network: object) -> None:
    """Refuses anything but a `Network`."""
    if not isinstance(network, Network):
        raise ValueError(
            "network must come from gtd.networks, as in gtd.networks.mlp([32, 32]), or be a "
            f"gtd.Network(init, apply), got {network!r}"
        )
