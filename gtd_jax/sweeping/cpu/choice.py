"""Chooses the layout whose steps should take the fewest vector instructions.

A layout takes `width` runs through a step together. Their shared work counts as one more register
of lanes, or as one more run in a turn. Each cache that their states overflow makes it half as dear
again.
"""

import math
from collections.abc import Iterator

from jax.extend.core import Jaxpr

from gtd_jax.sweeping.cpu.fusing import can_fuse
from gtd_jax.sweeping.planning import Kind, even, operation_shapes
from gtd_jax.sweeping.study import Group
from gtd_jax.tracing.dtypes import bytes_of
from gtd_jax.tracing.jaxprs import equations, shape_of

_REGISTER = 16  # float32 lanes in an AVX-512 register
_CACHES = 2**15, 2**19, 2**22, 2**24  # bytes
_LOOKUP = 6  # instructions, for an entry that each lane reads from a place of its own


def choose(group: Group, step: Jaxpr) -> tuple[Kind, int]:
    """The kind of layout, and its width."""
    if not can_fuse(step):
        return "wide", 1
    state, (_, seeds, settings) = bytes_of(group.findings.state), group.sizes
    shapes = [[n for n in shape if n != 1] for shape in operation_shapes(step)]
    sizes = [math.prod(shape) for shape in shapes]
    # Along a row of a run's own, what does not fill a register takes an instruction an entry.
    along = sum(math.prod(own[:-1]) * sum(divmod(own[-1], _REGISTER)) for own in shapes if own)
    every = [(own.primitive.name, own.outvars) for own in equations(step, branches=False)]
    looked_up = sum(
        shape_of(out[0]).size for name, out in every if name in ("dynamic_slice", "gather")
    )

    def cost(layout: tuple[Kind, int]) -> float:
        kind, width = layout
        batches = seeds * math.ceil(settings / width)
        instructions = sum(sizes) * (width // _REGISTER + 1)
        if kind == "turns":
            instructions = along * (width + 1) + sizes.count(1)
        elif kind == "seeds":
            batches = settings * math.ceil(seeds / width)
            instructions += _LOOKUP * looked_up * width
        return batches * instructions * 1.5 ** sum(width * state > cache for cache in _CACHES)

    return min(_possible(group, any(name.startswith("scatter") for name, _ in every)), key=cost)


def _possible(group: Group, scatters: bool) -> Iterator[tuple[Kind, int]]:
    job, (_, seeds, settings) = group.job, group.sizes

    def widths(runs: int, unit: int) -> list[int]:
        return [even(runs, math.ceil(runs / (unit * most)), unit) for most in (16, 8, 4, 2, 1)]

    yield "turns", 1
    if job.algorithm.seeded:  # a network's products and a buffer's rows have no form in lanes
        return
    yield "settings", 1
    if job.closed_loop:  # every run of an agent takes its own path
        return
    yield from (("turns", width) for width in widths(settings, 1))
    yield from (("settings", width) for width in widths(settings, _REGISTER)[1:])
    if not (group.per_seed or job.by_episode or scatters):  # lanes step and write together
        yield from (("seeds", width) for width in widths(seeds, _REGISTER)[1:])
