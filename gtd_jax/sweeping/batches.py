"""Turns a study into batches for the engine."""

import functools
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from gtd_jax.engine.loop import Batch, Loop
from gtd_jax.problems.problem import Problem
from gtd_jax.running.build import Carry, Inputs, build
from gtd_jax.running.divergence import Faults
from gtd_jax.running.kept import POSITION, STEPS_DONE
from gtd_jax.running.spec import RunSpec, Schedule
from gtd_jax.running.start import StartState, named_arrays
from gtd_jax.sweeping.study import Group, KeptOutputs, Study, stack
from gtd_jax.tracing.programs import KEPT
from gtd_jax.tracing.types import Array

T = TypeVar("T")


class Outputs(NamedTuple):
    """What a sweep keeps of a run.

    Attributes:
        variables: Its entries in the result's variables, by their names.
        elapsed: How many of its steps or episodes it has taken.
        faults: What it met that must be refused.
    """

    variables: dict[str, Array]
    elapsed: Array
    faults: Faults


@functools.lru_cache(maxsize=4 * KEPT)
def _loop(spec: RunSpec, keeps: KeptOutputs) -> Loop:
    """Builds the loop of a run that gives `Outputs`."""
    loop = build(spec)

    def finish(inputs: Inputs, carry: Carry) -> Outputs:
        summary = loop.finish(inputs, carry)
        variables = {name: curve[spec.first_point :] for name, curve in summary.curve.items()}
        variables |= {f"{name}_mean": mean for name, mean in summary.mean.items()}
        variables |= {f"{name}_final": final for name, final in summary.final.items()}
        variables["diverged"] = summary.diverged
        if keeps.weights:
            variables["theta"] = spec.weights(summary.state)
        if keeps.state:
            variables |= named_arrays(summary.state) | {STEPS_DONE: carry.steps_done}
            if (position := inputs.problem.position(carry.problem_state)) is not None:
                variables[POSITION] = position
        return Outputs(variables, carry.elapsed, summary.faults)

    return loop._replace(finish=finish)


def along(axis: int, tree: T) -> T:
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
    problems: Problem,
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
    inputs = Inputs(problems, traced_params, times, start)
    steps = spec.loop_steps(length)
    width = jax.tree.map(lambda leaf: leaf[0, 0, 0], problems).bits_width
    return Batch(_loop(spec, keeps), shape, inputs, keys, width, length, steps, spec.collector.acts)


def batch_of(study: Study, group: Group, start: StartState | None) -> Batch:
    """Makes the batch over a group's problems, the study's seeds and the group's settings."""
    problems = along(int(group.per_seed), stack(group.problems))
    traced_params = along(2, shared_where_equal(group.settings.traced_params))
    arguments = group.sizes, problems, traced_params, group.schedule, study.keys(group), start
    return make_batch(group.spec, study.keeps, *arguments)
