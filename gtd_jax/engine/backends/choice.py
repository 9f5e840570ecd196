"""Chooses between native code and XLA for a program, and says why where it is XLA."""

import functools
import math
import warnings
from collections.abc import Callable

from gtd_jax.engine.backends import accelerators, checking, cpu, cuda, xla
from gtd_jax.engine.backends.checking import NativeCode
from gtd_jax.engine.backends.cuda_kernels import write
from gtd_jax.engine.backends.lanes import Lanes
from gtd_jax.engine.backends.processors import CHOSEN, Backend, Processor, unknown
from gtd_jax.engine.compiler.targets import arm
from gtd_jax.engine.compiler.terms import Shape, Unsupported
from gtd_jax.engine.loop import Batch
from gtd_jax.engine.program import Leaves, Program, Variation
from gtd_jax.engine.tiles import Plan, TileInputs, TileRuns

_BECAUSE = "XLA, because "
_FAILED = "the native code failed"
told: set[str] = set()  # the causes of a fall-back that this process has warned of


def plan(
    backend: Backend,
    processor: Processor,
    workers: int,
    batch: Batch,
    program: Program,
    varies: Variation,
    lanes_like: Shape | None = None,
) -> Plan:
    """For so many workers with such a processor. See `execute` for `lanes_like`."""
    target = processor.target
    reason = processor.reason_for_xla
    if target and processor.platform == "cpu" and backend == "auto":
        reason = cpu.slower_than_xla(program)
        target = None if reason else target
    if target and processor.platform == "cpu":
        sizes = tuple(map(max, batch.shape, lanes_like or batch.shape))
        alone = batch.chaotic or lanes_like == (1, 1, 1)
        return cpu.plan(sizes, program, varies, workers, target, alone)
    if target:
        runs = math.ceil(math.prod(batch.shape) / workers)
        if backend == "auto":  # XLA must be able to take these tiles over, should the code fail
            fitting = accelerators.estimated_shape(
                batch, program, varies, workers, processor.device
            )
            runs = math.prod(fitting)
        try:
            written = write(program, varies, target, cuda.draws_ahead(batch, program, varies))
        except Exception as error:
            reason = _reason(error)
        else:
            return cuda.plan(batch.shape, runs, program, varies, written, processor.free_bytes)
    _refuse_unless_allowed(backend, reason)
    if processor.platform == "cpu":  # any CPU's costs serve to size the first call
        for_cpu = cpu.plan(batch.shape, program, varies, workers, arm.target(""), True)
        return for_cpu._replace(reason_for_xla=reason)
    shape = accelerators.tile_shape(batch, program, varies, workers, processor.device)
    return Plan(shape, xla.fixed_steps(batch.steps), reason_for_xla=reason)


def runs(
    backend: Backend, processor: Processor, tile: TileInputs, carry: Leaves | None
) -> TileRuns:
    """They start afresh, or from a saved `carry`."""
    code = tile.plan.reason_for_xla or processor.reason_for_xla or _native(processor, tile)
    if not isinstance(code, str):
        return code.runs(tile, carry)
    _refuse_unless_allowed(backend, code)
    return xla.runs(tile, carry, processor.platform, _BECAUSE + code)


def warn_of_a_fall_back(ran_on: str) -> None:
    """Given a tile's `backend`. A fault of ours is always told, and any other cause only once."""
    reason = ran_on.removeprefix(_BECAUSE)
    if reason != ran_on and reason not in CHOSEN and reason not in told:
        if not reason.startswith(_FAILED):
            told.add(reason)
        message = (
            f"this sweep runs on {ran_on}. Its results are right, but it may take many times as "
            'long as native code. With backend="xla" there is no warning'
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _refuse_unless_allowed(backend: Backend, reason: str) -> None:
    if backend in ("cpu", "gpu"):
        raise ValueError(
            f'backend="{backend}" cannot run this sweep, because {reason}. With backend="auto" '
            "it runs on XLA where it has to"
        )


def _reason(error: Exception) -> str:
    """The user's code was traced before, so an error in compiling or launching is not theirs."""
    return unknown(error) if isinstance(error, Unsupported) else f"{_FAILED} with {error!r}"


def _native(processor: Processor, tile: TileInputs) -> NativeCode | str:
    """Compiled and checked at its first use, on this tile. Or else why XLA has to run."""
    program = tile.program
    varies = tile.varies
    key: object
    make: Callable[[], NativeCode]
    if processor.gpu:
        key = processor.gpu, tile.plan.drawn_ahead
        make = functools.partial(cuda.CudaCode, tile, processor.gpu)
    else:
        assert processor.target
        lanes = Lanes(*tile.plan.lanes)
        key = processor.target, lanes, *(axes & lanes.axes for axes in (*varies.inputs, varies.key))
        make = functools.partial(cpu.CpuCode, program, varies, lanes, processor.target)
    return program.once((NativeCode, key), lambda: _checked(make, tile))


def _checked(make: Callable[[], NativeCode], tile: TileInputs) -> NativeCode | str:
    if not checking.fits_memory(tile):
        return "a run is too large for its native code to be checked in this memory"
    reference = checking.reference(tile.program)  # XLA compiles it meanwhile
    try:
        code = make()
        difference = checking.disagreement(code, reference, tile)
    except MemoryError:  # which may pass, and so is not remembered
        raise
    except Exception as error:
        return _reason(error)
    return f"{_FAILED} to agree with JAX: {difference}" if difference else code
