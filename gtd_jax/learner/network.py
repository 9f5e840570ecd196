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
from gtd_jax.learner.recurrence import Recurrence, RecurrentCarry, Successive, attached
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.dtypes import as_floats, is_float, is_key
from gtd_jax.tracing.types import Array, Key, Scalar, Tree, Weights

T = TypeVar("T")
Apply: TypeAlias = Callable[[Any, Array], Array]  # of weights in the network's own form, and x
Input: TypeAlias = Array | PerAction
Values: TypeAlias = Callable[[Input], Array]  # [1] for a state's value, or [A]


@dataclasses.dataclass(frozen=True, repr=False)
class Network:
    """Defines a differentiable function from an input to a state's value, or to one per action.

    `gtd.networks` has ready-made ones, and adapters for Flax and Equinox. Pass a network to
    `gtd.with_network`, or to one of the learners and agents in `gtd.deep`.

    Attributes:
        init: `(key, x, outputs) -> weights`, a pytree of arrays. `x` is an example input.
        apply: `(weights, x) -> [outputs]`, for one input.
        name: What it is called in errors.
        from_linear: `(initial_weights[n], outputs) -> weights`, for a network that can start where
            a problem's linear learners do.
        input_dtype: What `apply` gets: `float`, `int` or `bool`. Only floats are standardised by
            `gtd.with_scaling`. Undeclared, it gets floats, and scaling is refused if it turns them
            into indices or flags.
        hidden: `(weights, x) -> [units]`, the input of the last layer. A head needs it.
        trainable: `path -> bool`, whether the floats at a path such as "params/Dense_0/kernel" are
            learned. Undeclared, all are but those under "batch_stats". Integers, masks, random
            keys, and NNX variables other than `nnx.Param` never are.
        recurrence: The memory of a network from `gtd.networks.recurrent` and its relatives, which
            set it. Only a learner's `predict` gives the values of such a network.
        built_in: Whether it is one of `gtd.networks` and calls no function of yours. It is not an
            argument.

    Raises:
        ValueError: If one of the functions cannot be called, or `input_dtype` is another type.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> gtd.Network(
        ...     lambda key, x, outputs: jax.random.normal(key, (x.size, outputs)),
        ...     lambda weights, x: jax.numpy.tanh(x) @ weights,
        ... )
        <Network network>
    """

    init: Callable[[Key, Array, int], Tree]
    apply: Apply
    name: str = "network"
    from_linear: Callable[[Array, int], Tree] | None = None
    _: dataclasses.KW_ONLY
    input_dtype: type | None = None
    hidden: Apply | None = None
    trainable: Callable[[str], bool] | None = None
    recurrence: Recurrence | None = None
    built_in: bool = dataclasses.field(default=False, init=False)

    def __post_init__(self) -> None:
        inputs.function("init", self.init)
        inputs.function("apply", self.apply)
        for name, function in ("hidden", self.hidden), ("trainable", self.trainable):
            if function is not None:
                inputs.function(name, function)
        if not any(self.input_dtype is dtype for dtype in (None, float, int, bool)):
            raise ValueError(f"input_dtype must be float, int or bool, got {self.input_dtype!r}")

    def __repr__(self) -> str:
        return f"<Network {self.name}>"

    def values(self, weights: Tree, x: Input) -> Array:
        """Computes the network's values at one input.

        Args:
            weights: A pytree from `init`, or a learner's `state.theta`.
            x: One input. It is converted to `input_dtype`, or else to floats.

        Returns:
            An array of at least 32 bits: [1] for a state's value, or [A] for action values.

        Raises:
            ValueError: If `apply` does not return one array, or fails on integers that it got as
                floats.
        """

        def outputs(row: Array) -> Array:
            array = jnp.atleast_1d(self._outputs(weights, row))
            return array.astype(jnp.promote_types(array.dtype, jnp.float32))

        return _per_row(outputs, x)

    def _outputs(self, weights: Tree, x: Array) -> Array:
        outputs = self._on_input(functools.partial(self.apply, weights), x)
        if not isinstance(outputs, jax.Array | np.ndarray | np.generic | float):
            raise ValueError(
                f"the apply of {self.name} must return one array of outputs, but returned a "
                f"{type(outputs).__name__}. For a hidden state, use gtd.networks.recurrent"
            )
        return outputs

    def _output_shape(self, weights: Tree, x: Array) -> tuple[int, ...]:
        return jax.eval_shape(lambda: self._outputs(self.at_start(weights, x), x)).shape

    def first_carry(self, weights: Tree, x: Input) -> RecurrentCarry | None:
        """Returns the carry at an episode's start, or None for a network without memory."""
        return self.recurrence.start(weights, self.recurrent_input(x)) if self.recurrence else None

    def at_start(self, weights: Tree, x: Input) -> Tree:
        """Returns the weights with that carry attached."""
        return attached(weights, self.first_carry(weights, x))

    def recurrent_input(self, x: Input) -> Array:
        """Returns `x` as a recurrent layer takes it in, which is once for each step."""
        if isinstance(x, PerAction):
            raise ValueError(
                f"{self.name} is recurrent, so it takes one observation at each step, and not "
                "features for each action. Leave those out, and it has an output for each action"
            )
        return self.as_input(x)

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
        """Computes the activations, [units], that enter the last layer."""
        if self.hidden is None:
            raise ValueError(
                f"{self.name} does not say which features a head is to read. Declare them, as in "
                "gtd.Network(init, apply, hidden=lambda weights, x: <the last layer's input>), or "
                "pass secondary='network'"
            )
        return jnp.ravel(self._on_input(functools.partial(self.hidden, weights), x))

    def draw(self, key: Key, x: Input, outputs: int) -> Tree:
        """Draws initial weights, for inputs like `x` and so many outputs."""
        weights = self._on_input(lambda x: self.init(key, x, outputs), one_input(x))
        return as_network_weights(weights)

    @property
    def takes_floats(self) -> bool:
        return self.input_dtype in (None, float)

    def as_input(self, x: Array) -> Array:
        """Returns `x` in the dtype that `apply` gets."""
        return as_floats(x) if self.takes_floats else jnp.asarray(x).astype(self.input_dtype)

    def _on_input(self, function: Callable[[Array], T], x: Array) -> T:
        if isinstance(x, Successive):
            return function(jax.tree.map(self.as_input, x))
        x = jnp.asarray(x)
        try:
            return function(self.as_input(x))
        except (TypeError, ValueError) as error:
            if self.input_dtype or is_float(x):
                raise
            raise ValueError(
                f"{self.name} failed on an input of {x.dtype}, which it got as floats: {error}. "
                "If it reads indices or flags, give the network input_dtype=int or input_dtype=bool"
            ) from error

    def prepared(self, weights: Tree, t: Transition) -> Transition:
        """Returns the transition as the network reads it.

        After a termination, the next input is replaced by the present one, since it may be anything
        and could overflow. Narrow integers, such as pixels, keep their dtype to save room in a
        buffer. Wider ones may be floats that were written without a point, so they get the dtype
        that `apply` gets.
        """
        x = jnp.asarray(one_input(t.phi))
        if not (self.input_dtype or is_float(x)):
            self._output_shape(weights, x)  # later, nothing shows that the floats were integers
        phi = t.phi
        if x.dtype.itemsize >= 4:
            dtype = self.as_input(x).dtype
            phi = jax.tree.map(lambda leaf: leaf.astype(dtype), phi)

        def successor(next_input: T, discount: Scalar) -> T:
            def unless_terminated(next_leaf: Array, leaf: Array) -> Array:
                return jnp.where(jnp.all(discount == 0), leaf, next_leaf)

            if next_input is None:
                return next_input
            return jax.tree.map(unless_terminated, next_input, phi)

        return t.replace(
            phi=phi,
            next_phi=successor(t.next_phi, t.discount),
            next_phi_sampled=successor(t.next_phi_sampled, t.discount_sampled),
        )

    def check(self, weights: Tree, t: Transition) -> None:
        """Refuses a network whose outputs are not the values that this transition is about."""
        t.check_scalars()
        if self.recurrence:
            self.recurrent_input(t.phi)
        if (t.action is None) != (t.next_policy is None):
            raise ValueError("action values need both Transition.action and Transition.next_policy")
        shape = self._output_shape(weights, one_input(t.phi))
        if (shape or (1,)) != (expected := (outputs_for(t),)):
            reason = f"one for each of {expected[0]} actions"
            if t.action is None or isinstance(t.phi, PerAction):
                reason = "one value of " + ("a state" if t.action is None else "action features")
            raise ValueError(
                f"the outputs of {self.name} have shape {shape}, but must have {expected}: {reason}"
            )


def as_network_weights(tree: Tree) -> Weights:
    """Widens the floats of a caller's pytree to 32 bits, since fewer lose every small step.

    Integer arrays beside floats are indices or masks. Without any floats they are the weights.
    """
    numbers = [leaf for leaf in jax.tree.leaves(tree) if not is_key(leaf)]
    no_floats = not any(jnp.issubdtype(jnp.result_type(leaf), jnp.floating) for leaf in numbers)

    def converted(leaf: Array) -> Array:
        if is_key(leaf):
            return leaf
        array = as_floats(leaf) if no_floats or type(leaf) is int else jnp.asarray(leaf)
        narrow = is_float(array) and array.dtype.itemsize < 4
        return array.astype(jnp.float32) if narrow else array

    return jax.tree.map(converted, tree)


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


def refuse_recurrent(network: Network, user: str, reason: str) -> None:
    """Refuses a recurrent network for something that cannot work with one."""
    if network.recurrence:
        raise ValueError(f"{user} does not apply to the recurrent network {network.name}: {reason}")


def check_is_network(network: object) -> None:
    """Refuses anything but a `Network`."""
    if not isinstance(network, Network):
        raise ValueError(
            "network must come from gtd.networks, as in gtd.networks.mlp([32, 32]), or be a "
            f"gtd.Network(init, apply), got {network!r}"
        )
