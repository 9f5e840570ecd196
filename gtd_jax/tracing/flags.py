"""JAX's precision setting, which the library follows and never changes."""

import jax
import numpy as np


def x64() -> bool:
    """Whether this thread computes in float64."""
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64
