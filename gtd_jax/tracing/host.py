"""The device for small computations that should not wait for a GPU's compiler."""

import functools
from typing import Any

import chex
import jax
from jaxlib import xla_client


@functools.cache
def host_device() -> chex.Device:
    """XLA's CPU, even where `JAX_PLATFORMS` leaves it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        client: Any = xla_client.make_cpu_client()
        return client.local_devices()[0]
