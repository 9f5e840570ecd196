"""Chooses a layout and a tile size for a group of runs. The choice never changes a result."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gtd_jax.running import loop
from gtd_jax.running.loop import Job
from gtd_jax.running.probing import Findings
from gtd_jax.sweeping.cpu.fusing import fusable_primitive
from gtd_jax.sweeping.cpu.lane_rules import is_long_product
from gtd_jax.sweeping.kernels import Lanes, Wide
from gtd_jax.sweeping.study import Group
from gtd_jax.tracing.jaxprs import equations

_REGISTER = 16  # float32 lanes in an AVX-512 register
_MOST_LANES = 128
_FEW_SETTINGS = 3  # up to here, the lanes are better filled with seeds
_SETTINGS_FOR_LONG_PRODUCTS = 48  # with fewer, the features make the better vectors
_LARGEST_BATCH_BYTES = 2**26
_LANES_BYTES = 2**21  # of a tile's carry
_WIDE_BYTES = 2**23  # a wide batch goes through all of it every step, so it should stay in cache
_ACCELERATOR_BYTES = 2**29
_PROBLEM_BYTES = 2**23  # of the problems in one tile
_NOISE_BYTES = 2**22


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
        lanes: How many runs share a kernel; 0 for one wide batch.
        of_seeds: The lanes hold seeds, and not settings.
        block_steps: Random words are drawn for this many steps at a time.
        first_steps: How many steps to take before their speed is known.
        whole_blocks: Loops have a length that is known when they are compiled, which spares an
            accelerator a round trip to the host after every step.
    """

    shape: tuple[int, int, int]
    lanes: int
    of_seeds: bool
    block_steps: int
    first_steps: int
    whole_blocks: bool

    def layout(self, group: Group, weights: bool) -> Wide:
        problems, seeds, settings = self.shape
        common = group.job, (problems, seeds, settings), group.per_seed, weights
        return Lanes(*common, self.lanes, self.of_seeds) if self.lanes else Wide(*common)

    def blocks(self, sizes: tuple[int, int, int]) -> Iterator[Block]:
        cuts = [
            [range(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(sizes, self.shape, strict=True)
        ]
        return itertools.starmap(Block, itertools.product(*cuts))


class _Profile(NamedTuple):
    """What one step of one run is made of."""

    fusable: bool
    long_products: bool
    sparse: bool
    operations: int  # a rough count


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@functools.lru_cache(maxsize=256)
def _profile(job: Job, findings: Findings) -> _Profile:
    def step(problem: Any, hyper: Any, block: Any, length: Any) -> Any:
        schedule = loop.Schedule(length, length[None])
        carry = loop.begin(job, problem, hyper, schedule, block[:, 0])
        return loop.advance(job, problem, hyper, schedule, carry, block, 0, length)

    block = jax.ShapeDtypeStruct((findings.problem.noise_width, 1), jnp.uint32)
    length = jax.ShapeDtypeStruct((), jnp.int32)
    jaxpr = jax.make_jaxpr(step)(findings.problem, findings.hyper, block, length).jaxpr
    body = [equation for equation in jaxpr.eqns if equation.primitive.name == "while"][-1]
    every_step = list(equations(body.params["body_jaxpr"].jaxpr, branches=False))
    scatters = [e for e in every_step if e.primitive.name.startswith("scatter")]
    operations = sum(
        max(var.aval.size for var in (e.invars if e.primitive.name == "dot_general" else e.outvars))
        for e in every_step
        if e.outvars and e not in scatters
    )
    fusable = all(map(fusable_primitive, equations(body.params["body_jaxpr"].jaxpr)))
    return _Profile(fusable, any(map(is_long_product, every_step)), bool(scatters), operations)


def _even(size: int, parts: int, unit: int = 1) -> int:
    """The length of each part, a multiple of `unit`, when `size` is cut into at most `parts`."""
    return unit * math.ceil(size / (parts * unit))


def _choose_lanes(group: Group, profile: _Profile, seeds: int, settings: int) -> tuple[int, bool]:
    """How many lanes, or 0 for a wide batch, and whether they hold seeds."""
    job = group.job
    if job.closed_loop:  # every run of an agent takes its own path
        return int(profile.fusable and not profile.long_products), False
    if not profile.fusable or (profile.long_products and settings < _SETTINGS_FOR_LONG_PRODUCTS):
        return 0, False
    room = _LARGEST_BATCH_BYTES // _bytes(group.findings.state) // _REGISTER * _REGISTER
    few = settings <= _FEW_SETTINGS
    of_seeds = (
        few and seeds >= 2 * _REGISTER and not (group.per_seed or job.by_episode or profile.sparse)
    )
    if not room or (few and not of_seeds):
        return 1, False
    runs = seeds if of_seeds else settings
    return _even(runs, math.ceil(runs / min(room, _MOST_LANES)), _REGISTER), of_seeds


def _tile_shape(
    sizes: list[int], units: list[int], limits: list[int], runs: int, workers: int
) -> Any:
    """The tile of at most `runs` with which the last worker should finish first.

    Settings share experience and problems share random words, so seeds are cut first.
    """
    largest = list(units)
    for axis in (2, 0, 1):
        room = max(1, runs // math.prod(largest)) * units[axis]
        largest[axis] = min(room, limits[axis], _even(sizes[axis], 1, units[axis]))

    def options(axis: int) -> list[int]:
        fewest = math.ceil(sizes[axis] / largest[axis])
        parts = sorted({fewest, fewest + 1, 2 * fewest, workers * fewest, 2 * workers * fewest})
        return list(dict.fromkeys(_even(sizes[axis], n, units[axis]) for n in parts))

    def duration(shape: tuple[int, ...]) -> float:
        tiles = math.prod(math.ceil(size / part) for size, part in zip(sizes, shape, strict=True))
        work = shape[1] * (shape[0] * (shape[2] + 2) + 1)  # with sampling, and drawing the words
        return math.ceil(tiles / workers) * (work + runs / 200)

    return min(itertools.product(*map(options, range(3))), key=duration)


def plan(group: Group, sizes: tuple[int, int, int], workers: int, platform: str) -> Plan:
    """The plan for a group with these numbers of problems, seeds and settings."""
    job, findings, on_cpu = group.job, group.findings, platform == "cpu"
    profile = _profile(job, findings)
    lanes, of_seeds = _choose_lanes(group, profile, *sizes[1:]) if on_cpu else (0, False)

    points = len(group.schedule.marks) if job.curves else 0
    run_bytes = _bytes(findings.state) + 4 * len(job.measures) * (3 + points) + 16
    budget = _LANES_BYTES if lanes else _WIDE_BYTES if on_cpu else _ACCELERATOR_BYTES
    problems = max(1, _PROBLEM_BYTES // _bytes(findings.problem))
    limits = (
        [1, problems, sizes[2] + lanes] if group.per_seed else [problems, 2**14, sizes[2] + lanes]
    )
    units = [1, lanes, 1] if of_seeds else [1, 1, lanes or 1]
    shape = _tile_shape(list(sizes), units, limits, max(1, budget // run_bytes), workers)

    length, runs = group.schedule.length, math.prod(shape)
    if not on_cpu:
        steps = 256 if job.by_episode else _even(length, math.ceil(length / 1024))
        return Plan(shape, 0, False, steps, steps, True)
    most = max(512, min(2**16, _NOISE_BYTES // (4 * findings.problem.noise_width * shape[1])))
    wanted = length * (16 if job.by_episode else 1)
    steps = min(1 << most.bit_length() - 1, max(512, 1 << (wanted - 1).bit_length()))
    if job.by_episode and not lanes:
        steps = 512  # a wide batch idles to the end of its last block
    first = (10**10 if lanes else 10**9) // (runs * profile.operations)
    return Plan(shape, lanes, of_seeds, steps, max(1, min(steps, first)), False)
