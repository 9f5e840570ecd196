"""Runs a linear rule on a network's outputs, without rewriting the rule.

A step touches few feature vectors: φ, φ′, and those that a trace remembers. With a network, each
stands for an output, which has a value and a gradient. The rule is run on a tiny table in three
blocks:

                  products      coefficients    markers
    a feature     one-hot       one-hot         0
    weights       the values    0               one-hot

So θ·φ is the network's value. A direction then says, in its second block, how much of each
output's gradient it holds, and in its third how much of the weights themselves, as in a decay.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.learner.eligibility import Eligibility
from gtd_jax.learner.network import (
    Input,
    Network,
    of_action,
    one_input,
    outputs_for,
    weighted,
)
from gtd_jax.learner.params import Params
from gtd_jax.learner.parts import Parts, Seed
from gtd_jax.learner.state import State
from gtd_jax.learner.trainable import trainable, zeros_like_weights
from gtd_jax.learner.transition import Transition
from gtd_jax.learner.vectors import GradientOf, Vector, gradient, of_trainable
from gtd_jax.tracing.dtypes import cast, dtypes_of
from gtd_jax.tracing.types import Array, Tree, Weights

Secondary: TypeAlias = Literal["network", "head", "tangent"]
_WEIGHTS = ("theta", "w", "v")
_TRIAL_SIZE = 101  # a trace is started on weights of this length, to find its vectors


class Remembered(NamedTuple):
    """A vector of a trace. Its product with each of the weights is slope · weights + offset."""

    slopes: dict[str, Vector]
    offsets: dict[str, Array]


def _is_remembered(node: Tree) -> bool:
    return isinstance(node, Remembered)


def secondary_start(
    kind: Secondary, network: Network, name: str, theta: Tree, seed: Seed
) -> Weights:
    """Returns the first secondary weights."""
    if kind == "tangent":
        return zeros_like_weights(theta, network)
    x = one_input(seed.example.phi)
    outputs = outputs_for(seed.example)
    if kind == "head":
        hidden = jax.eval_shape(lambda: network.last_hidden(network.at_start(theta, x), x))
        return jnp.zeros((hidden.size, outputs), hidden.dtype)
    return cast(network.draw(seed.key(_WEIGHTS.index(name)), x, outputs), dtypes_of(theta))


@dataclasses.dataclass(frozen=True, eq=False)
class _Lifted:
    """A linear rule with a network. `fields` are the feature vectors that the rule reads."""

    linear: Parts
    network: Network
    secondary: Secondary
    fields: tuple[str, ...]

    def outputs(self, name: str, theta: Tree, weights: Tree, t: Transition) -> Array:
        """Computes what each of `fields` would give in a product with the weights of this name."""

        def read(x: Input) -> Array:
            if name == "theta" or self.secondary == "network":
                return self.network.values(weights, x)
            if self.secondary == "head":
                return self.network.head(theta, weights, x)
            values = of_trainable(lambda varied: self.network.values(varied, x), theta)
            return jax.jvp(values, (trainable(theta, self.network),), (weights,))[1]

        next_values = read(t.next_phi)
        by_action = t.action is not None
        readings: dict[str, Callable[[], Array]] = {
            "phi": lambda: of_action(read(t.phi), t.action),
            "next_phi": lambda: weighted(next_values, t.need("next_policy") if by_action else None),
            "next_phi_behaviour": lambda: weighted(next_values, t.need("next_behaviour")),
            "next_phi_sampled": lambda: (
                of_action(next_values, t.need("next_action"))
                if by_action and (t.next_action is not None or t.next_phi_sampled is None)
                else of_action(read(t.need("next_phi_sampled")), t.action)
            ),
        }
        return jnp.stack([readings[field]() for field in self.fields])

    def start(self, parts: Parts, params: Params, theta: Weights, seed: Seed) -> State:
        weights = {"theta": theta} | {
            name: secondary_start(self.secondary, self.network, name, theta, seed)
            for name in parts.secondary
        }
        dtype = jnp.result_type(*jax.tree.leaves(trainable(theta, self.network)))
        zero_vector = Remembered(
            {
                name: Vector(zeros_like_weights(tree, self.network))
                for name, tree in weights.items()
            },
            dict.fromkeys(weights, jnp.zeros((), dtype)),
        )
        memory = jax.tree.map(
            lambda leaf: zero_vector if np.shape(leaf) == (_TRIAL_SIZE,) else leaf,
            self.linear.trace.init(params, jnp.zeros(_TRIAL_SIZE, dtype)),
        )
        return State(**weights, trace=memory)

    def trace_step(self, params: Params, state: State, t: Transition) -> tuple[Eligibility, Tree]:
        remembered = filter(_is_remembered, jax.tree.leaves(state.trace, _is_remembered))
        table = _Table(self, t, list(remembered))
        indices = iter(range(len(self.fields), table.size))

        def in_table(leaf: Tree) -> Tree:
            return table.feature(next(indices)) if _is_remembered(leaf) else leaf

        def from_table(old: Tree, new: Array) -> Tree:
            return table.remember(state, new) if _is_remembered(old) else new

        old_memory = jax.tree.map(in_table, state.trace, is_leaf=_is_remembered)
        e, memory = self.linear.trace.step(params, table.state(state, old_memory), table.transition)
        new_memory = jax.tree.map(from_table, state.trace, memory, is_leaf=_is_remembered)
        return e._replace(extra=(table, e, memory)), new_memory

    def direction(
        self, name: str, params: Params, state: State, t: Transition, e: Eligibility
    ) -> GradientOf:
        table, e, memory = e.extra
        table_direction = self.linear.directions[name](
            params, table.state(state, memory), table.transition, e
        )
        return GradientOf(functools.partial(table.along, name, state, jnp.asarray(table_direction)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Table:
    """The table of one step, as the module's docstring lays it out."""

    lifted: _Lifted
    t: Transition
    remembered: list[Remembered]

    @property
    def size(self) -> int:
        """The length of each of the first two blocks."""
        return len(self.lifted.fields) + len(self.remembered)

    def feature(self, index: int) -> Array:
        one_hot = np.eye(self.size, dtype=np.float32)[index]
        return jnp.asarray(np.concatenate([one_hot, one_hot, np.zeros(3, np.float32)]), float)

    @property
    def transition(self) -> Transition:
        features = {field: self.feature(i) for i, field in enumerate(self.lifted.fields)}
        return self.t.replace(**{"next_phi_sampled": None, **features})  # type: ignore[arg-type]

    def as_vector(self, weights: Tree) -> Vector:
        return Vector.of(weights, self.lifted.network)

    def products(self, name: str, theta: Tree, weights: Tree) -> Array:
        remembered_products = [
            vector.slopes[name] @ self.as_vector(weights) + vector.offsets[name]
            for vector in self.remembered
        ]
        return jnp.hstack([self.lifted.outputs(name, theta, weights, self.t), *remembered_products])

    def state(self, state: State, memory: Tree) -> State:
        """Returns the state as the rule sees it. An inner learner has no products with a trace."""

        def table_state(learner: State, table: _Table, markers: np.ndarray) -> State:
            def table_weights(name: str, marker: np.ndarray) -> Array:
                products = table.products(name, learner.theta, getattr(learner, name))
                products = jnp.pad(products, (0, 2 * self.size - len(products)))
                return jnp.concatenate([products, marker.astype(products.dtype)])

            pairs = zip(_WEIGHTS, markers, strict=True)
            return State(
                **{k: table_weights(k, v) for k, v in pairs if getattr(learner, k) is not None}
            )

        untraced = dataclasses.replace(self, remembered=[])
        inner = state.inner and table_state(state.inner, untraced, np.zeros((3, 3)))
        return table_state(state, self, np.eye(3))._replace(trace=memory, inner=inner)

    def along(self, name: str, state: State, vector: Array, weights: Tree) -> Array:
        """Evaluates the function of the named weights whose gradient `vector` stands for."""
        coefficients = vector[self.size : 2 * self.size]
        markers = vector[2 * self.size :]
        total = jnp.sum(coefficients * self.products(name, state.theta, weights))
        for other, marker in zip(_WEIGHTS, markers, strict=True):
            same_shape = self.lifted.secondary != "head" or (other == "theta") == (name == "theta")
            if same_shape and getattr(state, other) is not None:
                total += marker * (self.as_vector(getattr(state, other)) @ self.as_vector(weights))
        return total

    def remember(self, state: State, vector: Array) -> Remembered:
        """Turns a vector of the table into one that a trace can keep for the next step.

        It holds to first order around the present weights, since old gradients are not taken again.
        """
        slopes, offsets = {}, {}
        for name in self.lifted.linear.directions:
            weights = getattr(state, name)
            value, slopes[name] = gradient(
                functools.partial(self.along, name, state, vector), weights, self.lifted.network
            )
            offsets[name] = value - slopes[name] @ self.as_vector(weights)
        return Remembered(slopes, offsets)


def lift(parts: Parts, network: Network, secondary: Secondary, fields: tuple[str, ...]) -> Parts:
    """Returns the parts with a network's values. `fields` are the feature vectors they read."""
    lifted = _Lifted(parts, network, secondary, fields)
    return dataclasses.replace(
        parts,
        directions={name: functools.partial(lifted.direction, name) for name in parts.directions},
        trace=dataclasses.replace(parts.trace, step=lifted.trace_step),
        other_traces="none",
        inner=parts.inner and lift(parts.inner, network, secondary, fields),
        network=network,
        start=lifted.start,
    )
