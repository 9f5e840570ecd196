"""Feature vectors with few active entries."""

import dataclasses
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import chex
import jax
import jax.numpy as jnp

from gtd_jax.tracing.dtypes import as_floats
from gtd_jax.tracing.types import Array, Numbers, Scalar, Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Sparse:
    """Holds a feature vector, or a stack of them, as its active entries.

    It stands in for an array under `@`, `+`, `-` and scaling. Each operation costs in proportion to
    the active entries. Repeated indices add up.

    Attributes:
        indices: [..., k]. The positions of the active entries, which are integers in [0, size).
        values: [..., k]. The entries at those positions.
        size: The length of the vector.

    Examples:
        >>> import gtd_jax as gtd, jax.numpy as jnp
        >>> phi = gtd.Sparse(jnp.array([0, 3]), jnp.array([1.0, 2.0]), size=4)
        >>> phi.dense().tolist(), float(phi @ jnp.arange(4.0))
        ([1.0, 0.0, 0.0, 2.0], 6.0)
    """

    indices: Array | chex.ArrayNumpy
    values: Array | chex.ArrayNumpy
    size: int = dataclasses.field(metadata={"static": True})

    __array_ufunc__ = None  # makes NumPy leave `array @ sparse` to this class

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that it stands for, [..., size]."""
        return (*self.values.shape[:-1], self.size)

    @property
    def ndim(self) -> int:
        """The number of axes of that array."""
        return self.values.ndim

    def dense(self) -> Array:
        """Writes the vector out in full.

        Returns:
            An array of shape [..., size], with zeros where no entry is active.
        """
        add = jnp.vectorize(
            lambda i, v: jnp.zeros(self.size, v.dtype).at[i].add(v), signature="(k),(k)->(n)"
        )
        return add(self.indices, self.values)

    def __getitem__(self, index: Any) -> "Features":
        """Rows of a stack stay sparse. An index that reaches the last axis gives an array."""
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) >= self.ndim or any(part is Ellipsis for part in parts):
            return self.dense()[index]
        return Sparse(jnp.asarray(self.indices)[index], jnp.asarray(self.values)[index], self.size)

    def __iter__(self) -> Iterator["Features"]:
        # Python's fallback on `__getitem__` would never end, since JAX clamps an index.
        return (self[row] for row in range(self.shape[0]))

    def __mul__(self, scale: Scalar) -> "Sparse":
        if isinstance(scale, Sparse) or jnp.ndim(scale):
            raise TypeError("sparse features can only be multiplied by a scalar")
        return Sparse(self.indices, scale * self.values, self.size)

    __rmul__ = __mul__

    def __truediv__(self, scale: Scalar) -> "Sparse":
        return self * (1 / scale)

    def __neg__(self) -> "Sparse":
        return self * -1

    def __add__(self, other: "Features") -> "Features":
        if isinstance(other, Sparse) and other.indices is self.indices:
            return Sparse(self.indices, self.values + other.values, self.size)
        if isinstance(other, Sparse):
            indices = jnp.concatenate([self.indices, other.indices], axis=-1)
            return Sparse(indices, jnp.concatenate([self.values, other.values], axis=-1), self.size)
        if jnp.shape(other) != (self.size,) or self.ndim != 1:
            raise TypeError(f"cannot add sparse {self.shape} to an array of {jnp.shape(other)}")
        entries = jnp.asarray(other).at[self.indices]
        values = self.values.astype(jnp.result_type(other))
        return entries.add(values, mode="promise_in_bounds", wrap_negative_indices=False)

    __radd__ = __add__

    def __sub__(self, other: "Features") -> "Features":
        return self + -other

    def __rsub__(self, other: "Features") -> "Features":
        return -self + other

    def __matmul__(self, vector: "Features") -> Array:
        if vector.shape != (self.size,):
            raise TypeError(f"cannot multiply sparse {self.shape} by shape {vector.shape}")
        if isinstance(vector, Sparse):
            matches = self.indices[..., None] == vector.indices
            entries = jnp.sum(jnp.where(matches, vector.values, 0), axis=-1)
        else:
            active = jnp.asarray(vector).at[self.indices]
            entries = active.get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.sum(self.values * entries, axis=-1)

    def __rmatmul__(self, vector: Array) -> "Features":
        if self.ndim == 1:
            return self @ vector
        return Sparse(self.indices.ravel(), (vector[:, None] * self.values).ravel(), self.size)


Features: TypeAlias = Array | Sparse
T = TypeVar("T")
NOT_FINITE = "an observation may be NaN, or state_aggregation may have a state outside its groups"


def densify(tree: T) -> T:
    """Replaces every `Sparse` in a pytree by its array."""
    return jax.tree.map(
        lambda leaf: leaf.dense() if isinstance(leaf, Sparse) else leaf,
        tree,
        is_leaf=lambda leaf: isinstance(leaf, Sparse),
    )


def sparse_if_possible(attempt: Callable[[str], T], features: Tree) -> T:
    """Calls `attempt("")`. If that fails on sparse features, calls it again with the cause.

    No one error can tell when a rule needs arrays: JAX refuses a `Sparse` in many ways of its own,
    without asking it. The second attempt is to use arrays, so it raises any other fault again.
    """
    try:
        return attempt("")
    except Exception as error:
        nodes = jax.tree.leaves(features, is_leaf=lambda node: isinstance(node, Sparse))
        if not any(isinstance(node, Sparse) for node in nodes):
            raise
        cause = f"{type(error).__name__}: {textwrap.shorten(str(error), 200)}"
    return attempt(cause)


def as_array(features: Features) -> Array:
    """Features as a plain array."""
    return features.dense() if isinstance(features, Sparse) else features


def with_float_values(features: Features) -> Features:
    """Turns integer features into floats. Floats keep their precision."""
    if isinstance(features, Sparse):
        return Sparse(features.indices, as_floats(features.values), features.size)
    return as_floats(features)


def as_features(features: Numbers | Sparse) -> Features:
    """Whatever a feature function returned, as floats."""
    if isinstance(features, Sparse):
        return Sparse(
            jnp.asarray(features.indices), jnp.asarray(features.values, float), features.size
        )
    return jnp.asarray(features, float)
