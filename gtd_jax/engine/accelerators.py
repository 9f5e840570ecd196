"""Plans for a GPU or a TPU: tiles as wide as the memory allows, and loops of fixed length."""

import math
from typing import Any

import jax
import numpy as np

from gtd_jax.engine import xla
from gtd_jax.engine.loop import Batch
from gtd_jax.engine.program import Axes, Leaves, Program, Variation
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.jaxprs import working_bytes

_SHARE = 0.8  # of the free memory, since an allocator cannot use all of it
_UNKNOWN_MEMORY = 2**33  # bytes, taken for a device that is elsewhere or does not say
_MOST_STEPS, _STEPS_BY_EPISODE = 1024, 256  # in one call
# jax 0.12 gives this another name.
_on_one_device = (
    vars(jax.sharding).get("make_single_device_sharding") or jax.sharding.SingleDeviceSharding
)


def free_bytes(device: Any) -> float:
    stats = device and device.memory_stats()
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats else _UNKNOWN_MEMORY


def steps_per_call(steps: int | None) -> int:
    """Where possible it divides the steps, since a shorter last call must be compiled anew."""
    if steps is None:
        return _STEPS_BY_EPISODE
    if steps <= _MOST_STEPS:
        return steps
    counts = range(_MOST_STEPS, _MOST_STEPS // 8, -1)
    return next((count for count in counts if steps % count == 0), _MOST_STEPS)


def tile_shape(
    batch: Batch, program: Program, varies: Variation, devices: int, device: Any
) -> tuple[int, ...]:
    """The widest tile that fits, with one tile at least for each of the `devices`.

    An estimate from the jaxprs gives a first shape. With a `device` to compile for, the compiler's
    own figure then corrects it.
    """
    room, most = _SHARE * free_bytes(device), math.ceil(math.prod(batch.shape) / devices)
    shape = _cut(batch.shape, most)
    while (size := _estimate(program, varies, shape)) > room and math.prod(shape) > 1:
        shape = _cut(batch.shape, math.prod(shape) * room / size)
    if device is None:
        return shape

    def needed(shape: tuple[int, ...]) -> int:
        return compiled_bytes(program, varies, shape, steps_per_call(batch.steps), device)

    if (size := needed(shape)) < room / 2:  # the estimate knows nothing of fusion
        wider = _cut(batch.shape, min(most, math.prod(shape) * room / size))
        shape, size = wider, size if wider == shape else needed(wider)
    while size > room and math.prod(shape) > 1:
        size = needed(shape := _cut(batch.shape, math.prod(shape) * room / size))
    return shape


def _cut(sizes: tuple[int, ...], runs: float) -> tuple[int, ...]:
    """An even part of the grid with at most so many runs, and at least one.

    Settings are cut last, since they share their experience, and problems first.
    """
    shape = list(sizes)
    for axis, size in enumerate(sizes):
        fitting = max(1, min(size, int(runs / (math.prod(shape) // size))))
        shape[axis] = math.ceil(size / math.ceil(size / fitting))
    return tuple(shape)


def _in_tile(leaf: Any, axes: Axes, shape: tuple[int, ...], device: Any = None) -> Any:
    leading = [size if axes >> axis & 1 else 1 for axis, size in enumerate(shape)]
    sharding = device and _on_one_device(device)
    return jax.ShapeDtypeStruct((*leading, *leaf.shape), leaf.dtype, sharding=sharding)


def _estimate(program: Program, varies: Variation, shape: tuple[int, ...]) -> int:
    pairs = zip([*program.inputs, *program.carry], [*varies.inputs, *varies.carry], strict=True)
    held = bytes_of([_in_tile(leaf, axes, shape) for leaf, axes in pairs])
    working = max(map(working_bytes, (program.init, program.step, program.finish)))
    return held + math.prod(shape) * (16 + working)


def executables(
    program: Program, varies: Variation, shape: tuple[int, ...], steps: int, device: Any
) -> list[jax.stages.Compiled]:
    """A tile's start, steps and finish, compiled for a device without any of its arrays."""

    def in_tile(leaves: Leaves, marks: tuple[Axes, ...]) -> Leaves:
        return [_in_tile(x, axes, shape, device) for x, axes in zip(leaves, marks, strict=True)]

    inputs, carry = in_tile(program.inputs, varies.inputs), in_tile(program.carry, varies.carry)
    (keys,) = in_tile([np.zeros(2, np.uint32)], (varies.key,))
    start, advance, finish = xla.compiled(program, varies, shape, for_accelerator=True)
    lowered = [
        start.lower(inputs, keys),
        advance.lower(inputs, carry, keys, np.zeros(3, np.int32), steps),
        finish.lower(inputs, carry),
    ]
    return [part.compile() for part in lowered]


def compiled_bytes(
    program: Program, varies: Variation, shape: tuple[int, ...], steps: int, device: Any
) -> int:
    """The most memory that a tile holds at one time, by the compiler's account."""
    parts: list[Any] = [
        p.memory_analysis() for p in executables(program, varies, shape, steps, device)
    ]
    return max(
        part.argument_size_in_bytes
        + part.output_size_in_bytes
        + part.temp_size_in_bytes
        - part.alias_size_in_bytes
        for part in parts
    )
