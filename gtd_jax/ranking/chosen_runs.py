"""Runs each problem at the settings that were chosen for it, and at no others."""

from collections.abc import Iterator, Sequence
from threading import Event

import numpy as np

from gtd_jax.engine.driver import execute
from gtd_jax.problems.grid import ProblemGrid
from gtd_jax.problems.problem import Problem
from gtd_jax.sweeping.batches import along, make_batch, shared_where_equal
from gtd_jax.sweeping.study import Group, Study, stack

ERROR = "error"  # the name of the one metric of a ranking's runs
SKIP = -1  # in place of the index of a setting
_FEW_RUNS = 64  # go one by one in less time than code for their own lanes takes to compile


def numbered(problems: Sequence[Problem]) -> ProblemGrid:
    return ProblemGrid({"problem": np.arange(len(problems))}, tuple(problems))


def run_chosen(
    study: Study,
    chosen: np.ndarray,
    variable: str,
    stop: Event,
    was_swept: bool = False,
    alpha_factor: float = 1.0,
) -> np.ndarray:
    """Returns one variable of the runs, [problems, seeds, choices, ...].

    Args:
        study: What to run.
        chosen: [problems, choices] indices of the study's settings. `SKIP` gives NaN.
        variable: Its name, as in the result of a sweep.
        stop: Soon after it is set, the call ends with a `CancelledError`.
        was_swept: Whether a grid of this study's shape has run, so that its code serves again.
        alpha_factor: Multiplies each setting's `alpha`.
    """
    parts = [
        part
        for group in study.groups
        for part in _run_group(study, group, chosen, variable, stop, was_swept, alpha_factor)
    ]
    first = parts[0][1]
    shape = len(chosen), len(study.seeds), chosen.shape[1], *first.shape[1:]
    values = np.full(shape, np.nan, first.dtype)
    for places, part in parts:
        values[places] = part
    return values


def _run_group(
    study: Study,
    group: Group,
    chosen: np.ndarray,
    variable: str,
    stop: Event,
    was_swept: bool,
    alpha_factor: float,
) -> Iterator[tuple[tuple[np.ndarray, ...], np.ndarray]]:
    """Yields the places of some runs in the whole result, and their values."""
    matches = chosen[group.cells, :, None] == group.settings.numbers
    members = np.flatnonzero(matches.any(axis=(1, 2)))
    if not members.size:
        return
    if members.size == 1 < len(group.cells):  # a lone problem would need code of its own
        members = np.array([members[0], members[0] - 1])
    # Where another group has a choice, the first setting runs in its place, and is dropped.
    wanted = matches[members].any(axis=2)
    settings = matches[members].argmax(axis=2)
    traced_params = {
        name: row[settings][:, None] if len(row) > 1 else row[None, None]
        for name, row in shared_where_equal(group.settings.traced_params).items()
    }
    if alpha_factor != 1:
        traced_params["alpha"] = traced_params["alpha"] * alpha_factor
    problems = along(0, stack([group.problems[member] for member in members]))
    shape = len(members), len(study.seeds), chosen.shape[1]
    arguments = shape, problems, traced_params, group.schedule, study.keys(group)
    batch = make_batch(group.spec, study.keeps, *arguments)
    lanes_like = len(group.cells), shape[1], shape[2]  # so that skipping problems needs no new code
    if was_swept:
        lanes_like = group.sizes
    elif group.spec.adapter.linear and np.prod(lanes_like) <= _FEW_RUNS:
        lanes_like = 1, 1, 1
    cells = np.take(group.cells, members)
    for _, tile, outputs, _ in execute([batch], stop=stop, lanes_like=lanes_like):
        outputs.faults.refuse()
        member, seed, choice = np.meshgrid(*tile, indexing="ij")
        kept = wanted[member, choice]
        yield (cells[member[kept]], seed[kept], choice[kept]), outputs.variables[variable][kept]
