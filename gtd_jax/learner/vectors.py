"""The forms that a direction may take, and the arithmetic of pytrees of weights."""

import dataclasses
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from gtd_jax.learner.network import Network
from gtd_jax.learner.sparse import Features
from gtd_jax.learner.trainable import trainable, with_trainable
from gtd_jax.tracing.types import Array, Scalar, Tree

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Vector:
    """A pytree that stands in for an array under `+`, `-`, scaling and `@`."""

    tree: Tree

    __array_ufunc__ = None  # makes NumPy leave `scalar * vector` to this class

    @classmethod
    def of(cls, weights: Tree, network: Network | None) -> "Vector":
        """Makes a vector of a network's pytree, without the leaves that are not weights."""
        return cls(trainable(weights, network))

    @jax.jit  # so that JAX keeps the trace, which is long with many layers
    def __add__(self, other: "Vector") -> "Vector":
        return jax.tree.map(operator.add, self, other)

    @jax.jit
    def __sub__(self, other: "Vector") -> "Vector":
        return jax.tree.map(operator.sub, self, other)

    @jax.jit
    def __mul__(self, scale: Scalar) -> "Vector":
        return jax.tree.map(lambda leaf: scale * leaf, self)

    __rmul__ = __mul__

    def __matmul__(self, other: "Vector") -> Array:
        return jax.tree.map(operator.mul, self, other).sum()

    def __abs__(self) -> "Vector":
        return jax.tree.map(jnp.abs, self)

    def sum(self) -> Array:
        return sum(map(jnp.sum, jax.tree.leaves(self)), jnp.zeros(()))


def gradient(
    function: Callable[[Tree], Array], weights: Tree, network: Network | None
) -> tuple[Array, Vector]:
    """A scalar function's value at `weights`, and its gradient."""
    value, slope = jax.value_and_grad(of_trainable(function, weights))(trainable(weights, network))
    return value, Vector(slope)


def of_trainable(function: Callable[[Tree], T], weights: Tree) -> Callable[[Tree], T]:
    """Returns `function` as a function of `trainable(weights)`, which JAX can differentiate."""
    return lambda varied: function(with_trainable(weights, varied))


class GradientOf(NamedTuple):
    """A direction that is left as the function of the weights whose gradient it is.

    The mean over a batch is then one backward pass, and no gradient is formed per transition.
    """

    function: Callable[[Tree], Array]


AnyDirection: TypeAlias = Features | Vector | GradientOf


def along(direction: AnyDirection, weights: Tree, network: Network | None) -> Array:
    """Evaluates, at `weights`, a function that has `direction` for its gradient."""
    if isinstance(direction, GradientOf):
        return direction.function(weights)
    if isinstance(direction, Vector):
        return direction @ Vector.of(weights, network)
    return direction @ jnp.asarray(weights)
