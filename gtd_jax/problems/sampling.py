"""Random draws that depend on the key and the step's number, and on nothing else.

Experience is made from uint32 random bits by integer comparisons. So it is the same however the
steps are split into chunks, on any device, and with x64 on or off.
"""

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.tracing.trees import tree_index
from gtd_jax.tracing.types import Array, Bits, Key


def key_bits(key: Key) -> Bits:
    """Returns the two uint32s that seed a run. Every kind of key has the seed in its last two."""
    try:
        data = jax.random.key_data(key)
    except TypeError:
        raise ValueError(f"key must come from jax.random.key(seed), got {key!r}") from None
    if data.ndim != 1:
        raise ValueError(f"key must be a single key, got {len(data)}; map over them with jax.vmap")
    return data[-2:]


def seed_keys(seeds: np.ndarray, stage: int = 0) -> np.ndarray:
    """Returns the data of `jax.random.key(seed + stage · 2³²)` per seed, without compiling."""
    return np.stack([np.full_like(seeds, stage), seeds], axis=-1).astype(np.uint32)


def as_key(bits: Bits) -> Key:
    """Wraps two uint32s as a key, for code that draws from `jax.random`, such as environments."""
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


def tails(probabilities: np.ndarray) -> np.ndarray:
    """Converts probabilities to the table that `draw` reads.

    Entry k is the probability of an outcome after k, in units of 2⁻³¹. The last axis is padded
    with zeros to a power of two.
    """
    count = probabilities.shape[-1]
    later = np.cumsum(probabilities[..., :0:-1], axis=-1)[..., ::-1]
    table = np.zeros((*probabilities.shape[:-1], 1 << (count - 1).bit_length()), np.uint32)
    table[..., : count - 1] = np.rint(later * 2**31)
    return table


def draw(table: Array, bits: Bits, *row: Array | int) -> Array:
    """Draws an outcome from one row of a table of `tails`, by bisection. `bits` is one uint32."""
    index = jnp.int32(0)
    stride = table.shape[-1] // 2
    while stride:
        further = (bits >> 1) < tree_index(table, *row, index + stride - 1)
        index = index + stride * further.astype(jnp.int32)
        stride //= 2
    return index


def draw_from(probabilities: Array, bits: Bits) -> Array:
    """Draws an outcome from [A] probabilities that are only known while running."""
    remaining = jnp.float32(0)
    index = jnp.int32(0)
    probabilities = jnp.asarray(probabilities, jnp.float32)
    threshold = (bits >> 8).astype(jnp.float32) * 2.0**-24 * probabilities.sum()
    for probability in list(probabilities)[:0:-1]:
        remaining += probability
        index += (threshold < remaining).astype(jnp.int32)
    return index
