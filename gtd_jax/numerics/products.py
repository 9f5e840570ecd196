"""Products of a matrix and a vector, over any leading axes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.tracing.types import Array


def product(matrix: Array, vector: Array) -> Array:
    return jnp.einsum("...ij,...j->...i", matrix, vector, precision="highest")


@jax.custom_batching.custom_vmap
def _masked(matrix: Array, vector: Array) -> Array:
    upper = np.triu(np.ones(matrix.shape[-2:], bool))
    return jnp.where(upper, matrix * vector[..., None, :], 0).sum(axis=-1)


@_masked.def_vmap
def _batched(size: int, batched: Sequence[bool], *operands: Array) -> tuple[Array, bool]:
    axes = [0 if flag else None for flag in batched]
    return jax.vmap(product, axes, axis_size=size)(*operands), True


@jax.custom_jvp
def upper_product(matrix: Array, vector: Array) -> Array:
    """Multiplies an upper triangular matrix by a vector.

    A mask lets the native back end skip the zeros. For a batch, XLA is faster without the mask.
    """
    return _masked(matrix, vector)


@upper_product.defjvp
def _derivative(
    operands: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return jax.jvp(product, operands, tangents)
