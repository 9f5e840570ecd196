"""Turns a study into batches for the engine, and the engine's tiles into one set of arrays."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from gtd_jax.engine.driver import Finished
from gtd_jax.engine.loop import Batch, Loop
from gtd_jax.running.build import Carry, Inputs, Summary, build
from gtd_jax.running.divergence import Faults
from gtd_jax.running.kept import STEPS_DONE
from gtd_jax.running.spec import RunSpec, Schedule
from gtd_jax.running.start import StartState, named_arrays
from gtd_jax.sweeping.study import Group, KeptOutputs, Study, stack
from gtd_jax.tracing.programs import KEPT
from gtd_jax.tracing.types import Tree


@functools.lru_cache(maxsize=4 * KEPT)
def _loop(spec: RunSpec, keeps: KeptOutputs) -> Loop:
    """Builds the loop of a run whose summary holds, by name, only what is kept of the state."""
    loop = build(spec)

    def finish(inputs: Inputs, carry: Carry) -> Summary:
        summary: Any = loop.finish(inputs, carry)
        kept = {"theta": spec.weights(summary.state)} if keeps.weights else {}
        if keeps.state:
            kept |= named_arrays(summary.state) | {STEPS_DONE: carry.steps_done}
        return summary._replace(state=kept)

    return loop._replace(finish=finish)


def along(axis: int, tree: Tree) -> Any:
    """Gives leaves with one leading axis a batch's three, of which theirs becomes `axis`."""
    index = tuple(slice(None) if k == axis else None for k in range(3))
    return jax.tree.map(lambda leaf: leaf[index], tree)


def shared_where_equal(traced_params: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Shortens to one entry each hyper-parameter that is the same in all settings.

    What is computed from a shared value, such as a trace from λ, is then computed once.
    """
    return {name: row[:1] if (row == row[:1]).all() else row for name, row in traced_params.items()}


def make_batch(
    spec: RunSpec,
    keeps: KeptOutputs,
    shape: tuple[int, int, int],
    problems: Any,
    traced_params: Mapping[str, np.ndarray],
    schedule: Schedule,
    keys: np.ndarray,
    start: StartState | None = None,
) -> Batch:
    """Makes a batch. `problems`, `traced_params` and `start` must have its three leading axes."""
    length = int(schedule.length)
    times = jax.tree.map(
        lambda leaf: leaf[None, None, None], schedule._replace(length=np.array(length, np.int32))
    )
    inputs, steps = (
        Inputs(problems, traced_params, times, start),
        None if spec.by_episode else length,
    )
    width = jax.tree.map(lambda leaf: leaf[0, 0, 0], problems).bits_width
    return Batch(_loop(spec, keeps), shape, inputs, keys, width, length, steps, spec.acts)


def batch_of(study: Study, group: Group) -> Batch:
    """Makes the batch over a group's problems, the study's seeds and the group's settings."""
    problems = along(int(group.per_seed), stack(group.problems))
    traced_params, start = along(2, shared_where_equal(group.settings.traced_params)), None
    if study.start:
        start = study.start.at(np.array(group.cells), group.settings.numbers, study.settings.count)
    arguments = group.sizes, problems, traced_params, group.schedule, study.keys(group), start
    return make_batch(group.spec, study.keeps, *arguments)


def gathered(study: Study, tiles: Iterable[Finished]) -> tuple[Summary, str]:
    """Joins tiles into arrays of [problems, settings, seeds, ...], and names their back ends."""
    combined: Any = None
    shape, backends = (len(study.grid), study.settings.count, len(study.seeds)), set()
    for number, (problems, seeds, settings), summary, backend in tiles:
        summary.faults.refuse()
        group, summary = study.groups[number], summary._replace(faults=Faults())
        if combined is None:
            combined = jax.tree.map(
                lambda leaf: np.empty(shape + leaf.shape[3:], leaf.dtype), summary
            )
        cells, numbers = np.take(group.cells, problems)[:, None], group.settings.numbers[settings]
        for target, part in zip(*map(jax.tree.leaves, (combined, summary)), strict=True):
            target[cells, numbers, seeds.start : seeds.stop] = part.swapaxes(1, 2)
        backends.add(backend)
    return combined, "; ".join(sorted(backends))
