"""Chooses the back end of a program, and says why where it is not the native one."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from gtd_jax.engine.native.backend import Kernels
from gtd_jax.engine.native.checking import disagreement
from gtd_jax.engine.native.lanes import Lanes
from gtd_jax.engine.native.terms import Unsupported
from gtd_jax.engine.program import Leaves, Program, Variation
from gtd_jax.tracing import flags

DISTRUSTED = "XLA, because the native code failed"  # a fault of ours, so the caller is told


def cpu_tricks() -> bool:
    """Whether the caller allows the native back end."""
    wanted = os.environ.get("GTD_JAX_CPU_TRICKS", "1")
    if wanted not in ("0", "1"):
        raise ValueError(f"the variable GTD_JAX_CPU_TRICKS must be 0 or 1, got {wanted!r}")
    return wanted == "1"


def reason_for_xla(platform: str) -> str:
    """What rules the native back end out for every program, if anything does."""
    if platform != "cpu":
        return f"XLA, because it ran on a {platform.upper()}"
    if not cpu_tricks():
        return "XLA, because GTD_JAX_CPU_TRICKS is 0"
    return "XLA, because jit is disabled" * flags.eager()


def native_kernels(
    program: Program, varies: Variation, lanes: Lanes, inputs: Leaves, keys: np.ndarray, length: int
) -> Kernels | str:
    """Compiled and checked at their first use, on these inputs. Or else why XLA has to run."""
    lane = (lanes.size > 1) << lanes.axis
    key = Kernels, lanes, tuple(axes & lane for axes in (*varies.inputs, varies.key))
    with program.compiled.setdefault(("lock", key), threading.Lock()):
        if key not in program.compiled:
            program.compiled[key] = _compiled(program, varies, lanes, inputs, keys, length)
    return program.compiled[key]


def _compiled(
    program: Program, varies: Variation, lanes: Lanes, inputs: Leaves, keys: np.ndarray, length: int
) -> Kernels | str:
    settings = flags.current()

    def reference() -> jax.stages.Compiled:
        with flags.applied(settings), jax.default_device(jax.devices("cpu")[0]):
            step = jax.jit(program.loop.step, compiler_options=flags.BRIEF)
            return step.lower(*program.step.in_avals).compile()

    helper = ThreadPoolExecutor(1)
    try:
        checker = helper.submit(reference)
        kernels = Kernels(program, varies, lanes)
    except Unsupported as error:
        return f"XLA, because the native back end does not know {error}"
    except Exception as error:  # the user's code was traced before, so this is not theirs
        return f"{DISTRUSTED} to compile: {error!r}"
    finally:
        helper.shutdown(wait=False)
    if difference := disagreement(kernels, checker.result(), varies, inputs, keys, length):
        return f"{DISTRUSTED} to agree with JAX: {difference}"
    return kernels
