"""Chooses a layout and a tile size for a group of runs. The choice never changes a result."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Primitive

from gtd_jax.problems.problem import Problem
from gtd_jax.running import loop
from gtd_jax.running.job import Job, Numeric, Schedule
from gtd_jax.running.probing import Findings
from gtd_jax.sweeping.kernels import Wide
from gtd_jax.sweeping.study import Group, Keeps
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.jaxprs import equations, shape_of, working_bytes
from gtd_jax.tracing.types import Array, Words

Kind: TypeAlias = Literal["wide", "turns", "settings", "seeds"]

_LANES_BYTES = 2**21  # of a tile's carry
_WIDE_BYTES = 2**23  # a wide batch goes through all of it every step, so it should stay in cache
_ACCELERATOR_BYTES = 2**29
_PROBLEM_BYTES = 2**23  # of the problems in one tile
_NOISE_BYTES = 2**22
_TURNS_STEPS = 2**15  # of all runs in a tile, which is enough to hide what starting it costs
_READING = "dot_general", "reduce_sum"
_NO_PASS = "scatter", "dynamic_update_slice", "broadcast", "reshape", "squeeze", "stop_gradient"


class Block(NamedTuple):
    """The part of a group that one tile covers."""

    problems: range
    seeds: range
    settings: range


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a group is cut up and run.

    Attributes:
        shape: The problems, seeds and settings in a tile.
        kind: Of layout: one "wide" batch, "turns", or vector lanes of "settings" or of "seeds".
        width: How many runs go together, in any but a wide one.
        block_steps: Random words are drawn for this many steps at a time.
        first_steps: How many steps to take before their speed is known.
        whole_blocks: Loops have a length that is known when they are compiled, which spares an
            accelerator a round trip to the host after every step.
        alone: Its tiles factorise matrices on a CPU, and so run one at a time; see `legs.ALONE`.
    """

    shape: tuple[int, int, int]
    kind: Kind
    width: int
    block_steps: int
    first_steps: int
    whole_blocks: bool
    alone: bool = False

    def layout(self, group: Group, keeps: Keeps) -> Wide:
        problems, seeds, settings = self.shape
        common = group.job, (problems, seeds, settings), group.per_seed, keeps
        return Wide(*common)

    def blocks(self, sizes: tuple[int, int, int]) -> Iterator[Block]:
        cuts = [
            [range(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(sizes, self.shape, strict=True)
        ]
        return itertools.starmap(Block, itertools.product(*cuts))


def cpu_tricks() -> bool:
    """Whether the caller allows anything but plain `vmap` and `scan` on a CPU."""
    wanted = os.environ.get("GTD_JAX_CPU_TRICKS", "1")
    if wanted not in ("0", "1"):
        raise ValueError(f"the variable GTD_JAX_CPU_TRICKS must be 0 or 1, got {wanted!r}")
    return wanted == "1"


@functools.lru_cache(maxsize=32)
def _one_step(job: Job, findings: Findings) -> Jaxpr:
    """The body of a run's loop."""

    def run(problem: Problem, hyper: Numeric, block: Words, length: Array) -> loop.Carry:
        schedule = Schedule(length, length[None], length[None] > 0)
        carry = loop.begin(job, problem, hyper, schedule, block[:, 0])
        return loop.advance(job, problem, hyper, schedule, carry, block, 0, length)

    block = jax.ShapeDtypeStruct((findings.problem.noise_width, 1), jnp.uint32)
    length = jax.ShapeDtypeStruct((), jnp.int32)
    with jax.disable_jit(False):
        jaxpr = jax.make_jaxpr(run)(findings.problem, findings.hyper, block, length).jaxpr
    loops = [equation for equation in jaxpr.eqns if equation.primitive.name == "while"]
    return loops[-1].params["body_jaxpr"].jaxpr


def operation_shapes(step: Jaxpr) -> list[tuple[int, ...]]:
    """What each operation of a step goes through, but for those in branches."""
    return [
        max(
            (shape_of(v).shape for v in (e.invars if e.primitive.name in _READING else e.outvars)),
            key=math.prod,
        )
        for e in equations(step, branches=False)
        if e.outvars and not e.primitive.name.startswith(_NO_PASS)
    ]


def _factorises(step: Jaxpr) -> bool:
    known = {own for own in vars(jax.lax.linalg).values() if isinstance(own, Primitive)}
    return any(own.primitive in known for own in equations(step))


def even(size: int, parts: int, unit: int = 1) -> int:
    """The length of each part, a multiple of `unit`, when `size` is cut into at most `parts`."""
    return unit * math.ceil(size / (parts * unit))


def _tile_shape(
    sizes: list[int], units: list[int], limits: list[int], runs: int, workers: int
) -> tuple[int, int, int]:
    """The tile of at most `runs` with which the last worker should finish first.

    Settings share experience and problems share random words, so seeds are cut first.
    """
    largest = list(units)
    for axis in (2, 0, 1):
        room = max(1, runs // math.prod(largest)) * units[axis]
        largest[axis] = min(room, limits[axis], even(sizes[axis], 1, units[axis]))

    def options(axis: int) -> list[int]:
        fewest = math.ceil(sizes[axis] / largest[axis])
        parts = sorted({fewest, fewest + 1, 2 * fewest, workers * fewest, 2 * workers * fewest})
        return list(dict.fromkeys(even(sizes[axis], n, units[axis]) for n in parts))

    def duration(shape: tuple[int, ...]) -> float:
        tiles = math.prod(math.ceil(size / part) for size, part in zip(sizes, shape, strict=True))
        work = shape[1] * (shape[0] * (shape[2] + 2) + 1)  # with sampling, and drawing the words
        return math.ceil(tiles / workers) * (work + runs / 200)

    return min(itertools.product(options(0), options(1), options(2)), key=duration)


def plan(group: Group, workers: int, platform: str) -> Plan:
    """The plan for so many workers on that kind of device."""
    job, findings, sizes, on_cpu = group.job, group.findings, group.sizes, platform == "cpu"
    step, kind, width = _one_step(job, findings), cast(Kind, "wide"), 1
    in_kernel = kind != "wide"

    points = len(group.schedule.marks) if job.curves else 0
    run_bytes = bytes_of(findings.state) + working_bytes(step) + 4 * job.entries * (3 + points) + 16
    budget = _LANES_BYTES if in_kernel else _WIDE_BYTES if on_cpu else _ACCELERATOR_BYTES
    problems = max(1, _PROBLEM_BYTES // bytes_of(findings.problem))
    limits = (
        [1, problems, sizes[2] + width] if group.per_seed else [problems, 2**14, sizes[2] + width]
    )
    units = [1, width, 1] if kind == "seeds" else [1, 1, width]
    length, most_runs = int(group.schedule.length), budget // run_bytes
    if kind == "turns":  # long runs get a tile each, so that one program serves every grid
        most_runs = min(most_runs, width * _TURNS_STEPS // length)
    shape = _tile_shape(list(sizes), units, limits, max(1, most_runs), workers)

    runs = math.prod(shape)
    if not on_cpu:
        steps = 256 if job.by_episode else even(length, math.ceil(length / 1024))
        return Plan(shape, kind, width, steps, steps, True)
    most = max(512, min(2**16, _NOISE_BYTES // (4 * findings.problem.noise_width * shape[1])))
    wanted = length * (16 if job.by_episode else 1)
    steps = min(1 << most.bit_length() - 1, max(512, 1 << (wanted - 1).bit_length()))
    if job.by_episode and not in_kernel:
        steps = 512  # a wide batch idles to the end of its last block
    first = (10**10 if in_kernel else 10**9) // (runs * sum(map(math.prod, operation_shapes(step))))
    return Plan(shape, kind, width, steps, max(1, min(steps, first)), False, _factorises(step))
