"""Sizes the tiles that XLA runs on a GPU or a TPU, by its compiler's figure for their memory."""

import functools
import math
from typing import Any

import chex
import jax
import numpy as np

from gtd_jax.engine.backends import tiling, xla
from gtd_jax.engine.compiler.terms import Shape
from gtd_jax.engine.loop import Batch
from gtd_jax.engine.program import Axes, Leaves, Program, Variation
from gtd_jax.tracing.jaxprs import working_bytes

_SHARE = 0.8  # of the free memory, since an allocator cannot use all of it
_UNKNOWN_MEMORY = 2**33  # bytes, taken for a device that is elsewhere or does not say
# jax 0.12 gives this another name.
_on_one_device = (
    vars(jax.sharding).get("make_single_device_sharding") or jax.sharding.SingleDeviceSharding
)


def free_bytes(device: chex.Device | None) -> float:
    """Within JAX's share of the device."""
    stats = device and device.memory_stats()
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats else _UNKNOWN_MEMORY


def estimated_shape(
    batch: Batch, program: Program, varies: Variation, devices: int, device: chex.Device | None
) -> Shape:
    """The widest tile that fits by the jaxprs' account, with at least one for each device."""
    leaves = [*program.inputs, *program.carry]
    marks = [*varies.inputs, *varies.carry]
    parts = program.init, program.step, program.finish
    working = program.once(working_bytes, lambda: max(map(working_bytes, parts)))

    def needed(shape: Shape) -> int:
        return tiling.bytes_in_tile(leaves, marks, shape) + math.prod(shape) * (16 + working)

    most = math.ceil(math.prod(batch.shape) / devices)
    return tiling.widest(batch.shape, most, needed, _SHARE * free_bytes(device))


def tile_shape(
    batch: Batch, program: Program, varies: Variation, devices: int, device: chex.Device | None
) -> Shape:
    """With a `device` to compile for, the compiler's own figure corrects the estimate."""
    shape = estimated_shape(batch, program, varies, devices, device)
    if device is None:
        return shape

    @functools.cache
    def needed(shape: Shape) -> int:
        return compiled_bytes(program, varies, shape, xla.fixed_steps(batch.steps), device)

    room = _SHARE * free_bytes(device)
    runs = math.prod(shape)
    if needed(shape) < room / 2:  # the estimate knows nothing of fusion
        runs = min(math.ceil(math.prod(batch.shape) / devices), int(runs * room / needed(shape)))
    return tiling.widest(batch.shape, runs, needed, room)


def compiled_bytes(
    program: Program, varies: Variation, shape: Shape, steps: int, device: chex.Device
) -> int:
    """The most memory that a tile holds at one time."""

    def in_tile(leaves: Leaves, marks: tuple[Axes, ...]) -> Leaves:
        return [
            jax.ShapeDtypeStruct(
                (*tiling.leading_shape(axes, shape), *leaf.shape),
                leaf.dtype,
                sharding=_on_one_device(device),
            )
            for leaf, axes in zip(leaves, marks, strict=True)
        ]

    inputs = in_tile(program.inputs, varies.inputs)
    carry = in_tile(program.carry, varies.carry)
    (keys,) = in_tile([np.zeros(2, np.uint32)], (varies.key,))
    start, advance, finish = xla.compiled(program, varies, shape, for_accelerator=True)
    lowered = [
        start.lower(inputs, keys),
        advance.lower(inputs, carry, keys, np.zeros(3, np.int32), steps),
        finish.lower(inputs, carry),
    ]
    parts: list[Any] = [part.compile().memory_analysis() for part in lowered]
    return max(
        part.argument_size_in_bytes
        + part.output_size_in_bytes
        + part.temp_size_in_bytes
        - part.alias_size_in_bytes
        for part in parts
    )
