"""Asks the installed XLA which of its optional simplifications it makes.

They differ from one release of jax to the next: 0.11.0 makes all of these, and 0.12.1 only one.
"""

from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.tracing.host import host_device
from gtd_jax.tracing.types import Array

# At x = y = 1000, each is positive and finite if it is simplified, and 0, inf or NaN as written.
_PROBES: dict[str, Callable[[Array, Array], Array]] = {
    "add of add": lambda x, y: x + 1e30 - 1e30,
    "add of sub": lambda x, y: -((1e30 - x) - 1e30),
    "mul of mul": lambda x, y: x * 1e36 * 1e-36,
    "mul of exp": lambda x, y: jnp.exp(x) * jnp.exp(-y),
    "div of exp": lambda x, y: jnp.exp(x) / jnp.exp(y),
    "pow of exp": lambda x, y: jnp.exp(x) ** (1 / y),
    "log of exp": lambda x, y: jnp.log(jnp.exp(x)),
    "log of pow": lambda x, y: jnp.log(x**y),
    "sqrt of mul": lambda x, y: jnp.sqrt(jnp.square(x**10)),
    "dot_general of flag": lambda x, y: (x > np.array([2000, 0])) @ jnp.exp(y - np.array([0, 999])),
}


@cache
def simplifies(outer: str, inner: str) -> bool:
    """Whether XLA merges the primitive `outer` with an operand made by `inner`."""
    x = np.full(2, 1000, np.float32)
    with jax.default_device(host_device()), jax.debug_nans(False), jax.debug_infs(False):
        compiled = jax.jit(_PROBES[f"{outer} of {inner}"]).lower(x, x).compile()
        return bool(0 < np.asarray(compiled(x, x)).flat[0] < np.inf)
