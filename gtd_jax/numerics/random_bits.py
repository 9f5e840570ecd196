"""Random bits that depend on a key and the number of a step, and on nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gtd_jax.tracing.types import Array, Bits


def random_bits(key: Bits, first: Array | int, steps: int, width: int) -> Array:
    """Generates random uint32s, [width, steps], for the steps from `first` on. `width` is even."""
    shape = (width // 2, 1, steps)
    step = jnp.asarray(first).astype(jnp.uint32) + lax.broadcasted_iota(jnp.uint32, shape, 2)
    pair = 1 + lax.broadcasted_iota(jnp.uint32, shape, 0)  # pair 0 is what `fold_in` would give
    return jnp.concatenate(_threefry(key, pair, step), axis=1).reshape(width, steps)


def random_bits_on_host(key: np.ndarray, step: int, width: int) -> np.ndarray:
    """Generates the bits of one step, [width], in NumPy, so that nothing is compiled."""
    pair = np.arange(1, 1 + width // 2, dtype=np.uint32)
    return np.stack(threefry(key, pair, np.full_like(pair, step)), axis=1).ravel()


def threefry(key: Bits, a: Bits, b: Bits) -> tuple[Bits, Bits]:
    """Applies JAX's generator, Threefry-2x32 with 20 rounds (Salmon et al. 2011), to (a, b).

    JAX compiles it as a loop on a CPU. Written out, it runs and compiles several times faster.
    """
    schedule = key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    a, b = a + key[0], b + key[1]
    for group in range(1, 6):
        for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a = a + b
            b = (b << rotation | b >> 32 - rotation) ^ a
        a, b = a + schedule[group % 3], b + schedule[(group + 1) % 3] + np.uint32(group)
    return a, b


_threefry = jax.jit(threefry)  # so that it is traced once for each shape


def scrambled(word: Bits) -> Bits:
    """Applies MurmurHash3's finaliser, after which each bit depends on all that the word had."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16
