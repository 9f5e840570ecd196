"""Finds what this machine's workers compute on, given the back end that the caller asks for."""

import itertools
import math
import os
import typing
from typing import Literal, NamedTuple, TypeAlias

import chex
import jax

from gtd_jax.engine.backends import devices
from gtd_jax.engine.backends.devices import Device, Unavailable
from gtd_jax.engine.compiler.target import Target
from gtd_jax.engine.compiler.targets import host
from gtd_jax.engine.compiler.terms import Unsupported
from gtd_jax.tracing import flags
from gtd_jax.tracing.host import host_device

Backend: TypeAlias = Literal["auto", "cpu", "gpu", "xla"]
CHOSEN = 'backend is "xla"', "GTD_JAX_CPU_TRICKS is 0", "jit is disabled"  # reasons for XLA


class Processor(NamedTuple):
    """What one worker computes on.

    Attributes:
        platform: JAX's name for its kind, such as "cpu" or "gpu".
        device: Where XLA computes, if the processor is on this machine.
        target: What native code is written for, or None if there is to be none.
        reason_for_xla: Why there is to be none.
        gpu: The GPU that runs native code, if it is on this machine.
        free_bytes: Of that GPU's memory, beside JAX's share.
    """

    platform: str
    device: chex.Device | None
    target: Target | None = None
    reason_for_xla: str = ""
    gpu: Device | None = None
    free_bytes: float = math.inf


def unknown(error: Unsupported) -> str:
    return f"the native back end does not know {error}"


def reason_against_native(backend: Backend) -> str:
    """What the caller has done that rules native code out, if anything."""
    if backend not in (known := typing.get_args(Backend)):
        raise ValueError(f"backend must be one of {', '.join(map(repr, known))}, got {backend!r}")
    tricks = os.environ.get("GTD_JAX_CPU_TRICKS", "1")
    if tricks not in ("0", "1"):
        raise ValueError(f"the variable GTD_JAX_CPU_TRICKS must be 0 or 1, got {tricks!r}")
    holds = backend == "xla", backend == "auto" and tricks == "0", flags.eager()
    return next(itertools.compress(CHOSEN, holds), "")


def kind(device: chex.Device) -> str:
    """JAX's name for its platform, but "cuda" for a GPU of NVIDIA's."""
    return "cuda" if "cuda" in device.client.platform_version.lower() else device.platform


def available(backend: Backend, reason_for_xla: str) -> list[Processor]:
    """At least one. With a `reason_for_xla`, nothing native is looked for."""
    chosen = jax.default_device.value
    named = chosen is None or isinstance(chosen, str)
    defaults = jax.local_devices(backend=chosen) if named else [chosen]
    if not reason_for_xla:
        try:
            return _native(backend, defaults)
        except Unsupported as error:
            reason_for_xla = unknown(error)
        except Unavailable as error:
            reason_for_xla = str(error)
    platform = "gpu" if kind(defaults[0]) == "cuda" else kind(defaults[0])
    return [Processor(platform, device, reason_for_xla=reason_for_xla) for device in defaults]


def _native(backend: Backend, defaults: list[chex.Device]) -> list[Processor]:
    default_kind = kind(defaults[0])
    if backend == "cpu" or (backend, default_kind) == ("auto", "cpu"):
        cpus = defaults if default_kind == "cpu" else [host_device()]
        return [Processor("cpu", device, host.target()) for device in cpus]
    if default_kind == "cuda":
        gpus = devices.gpus([device.local_hardware_id for device in defaults])
        for device in defaults:  # JAX may take its share of the memory only with its first array
            jax.device_put(0, device).block_until_ready()
    elif backend == "gpu":
        gpus = devices.gpus()
        defaults = defaults[:1] * len(gpus)
    else:
        raise Unsupported(f"the device {defaults[0].device_kind}")
    return [
        Processor("gpu", device, gpu.target, gpu=gpu, free_bytes=gpu.free_bytes())
        for device, gpu in zip(defaults, gpus, strict=True)
    ]
