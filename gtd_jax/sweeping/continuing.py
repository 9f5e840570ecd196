"""What a sweep's runs go on from: one state for all, or each its own from an earlier result."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import cast

import jax
import numpy as np
import xarray as xr

from gtd_jax.results.datasets import problem_indices, record_of
from gtd_jax.results.record import SETTING, Past, state_names
from gtd_jax.results.tasks import Types, unpadded
from gtd_jax.running.kept import POSITION, STEPS_DONE, kept_states
from gtd_jax.running.start import StartState, arrays_by_path, as_state, single_start
from gtd_jax.running.upgrading import upgraded
from gtd_jax.sweeping.settings import Settings
from gtd_jax.tracing.fingerprints import digest
from gtd_jax.tracing.types import Tree


@dataclasses.dataclass(frozen=True)
class SweepStart:
    """Where each run of a sweep begins.

    Attributes:
        states: Views of shape [*problem axes, *swept axes, seeds, ...]. The state is a dict of
            named arrays.
        padded: For each problem, the true types of the arrays that are stored padded.
        past: What the result's record will say of the earlier stages.
        source: A hash of the state, or of the earlier result's code and settings, but no seeds.
        numbers: A hash of all that the runs begin from.
        stage: How many sweeps lie behind these seeds. Each has experience of its own.
    """

    states: StartState
    padded: Sequence[Types]
    past: Past
    source: str
    numbers: str
    stage: int

    def at(self, cells: np.ndarray, settings: np.ndarray, count: int, like: Tree) -> StartState:
        """Selects the start states of some runs, as arrays of [cells, seeds, settings, ...].

        `count` is the number of settings in the whole sweep. A leaf that all runs share has a
        length of 1 along the three axes. `like` has the shapes of these runs' state.
        """
        shape = self.states.steps_done.shape
        runs = (cells[:, None, None] * count + settings) * shape[-1] + np.arange(shape[-1])[:, None]

        def select_runs(leaf: np.ndarray) -> np.ndarray:
            first = leaf[(0,) * len(shape) + (...,)]
            shared = not any(leaf.strides[: len(shape)]) or (
                leaf is self.states.steps_done and (leaf == first).all()
            )
            return first[None, None, None] if shared else leaf[np.unravel_index(runs, shape)]

        selected = jax.tree.map(select_runs, self.states)
        stored = cast(dict[str, np.ndarray], selected.state)
        for types in {repr(self.padded[cell]): self.padded[cell] for cell in cells}.values():
            arrays = unpadded(stored, types)
            state = as_state(arrays, {name: x.shape[3:] for name, x in arrays.items()}, like)
        return selected._replace(state=state)


def read_start(
    state: object,
    steps_done: int,
    axes: Mapping[str, np.ndarray],
    problems: int,
    settings: Settings,
    unit: str,
    like: Tree,
) -> SweepStart:
    """Reads a sweep's start from a learner's state with `steps_done` behind it, or a result."""
    shape = tuple(map(len, axes.values()))
    if isinstance(state, xr.Dataset):
        return _from_result(_with_labels_of(settings, state), axes, problems, unit, like)
    start = jax.tree.map(np.asarray, single_start(state, steps_done, like))
    named = start._replace(state=arrays_by_path(start.state))
    states = jax.tree.map(lambda leaf: np.broadcast_to(leaf, shape + leaf.shape), named)
    past = Past([f"{steps_done:,} steps to a given state"], steps_done if unit == "step" else 0)
    identity = digest(start)
    return SweepStart(states, [{}] * problems, past, identity, identity, stage=0)


def _with_labels_of(settings: Settings, result: xr.Dataset) -> xr.Dataset:
    """Gives the result's listed settings the labels that they have in this sweep's list.

    A label is only an index into a list, so settings are matched by their values.
    """
    if SETTING not in settings.axes or result.sizes.get(SETTING, 1) == 1:
        return result
    labels = settings.axes[SETTING]
    listed = xr.Dataset(coords=settings.coordinates)
    shared = sorted(set(record_of(result).listed) & set(listed.coords))
    same = np.full((len(labels), result.sizes[SETTING]), bool(shared))
    for name in shared:
        same &= listed[name].values[:, None] == result[name].values
    same_label = same & (labels[:, None] == result[SETTING].values)
    matches = np.where(same_label.any(axis=1)[:, None], same_label, same)
    if (unclear := matches.sum(axis=1) != 1).any():
        raise ValueError(
            f"each run goes on from the state of its own setting, but setting "
            f"{labels[unclear.argmax()]} of this list is not one of the result's. Choose one "
            "state for all with .sel or gtd.stats.best. Or say which setting each state is to go "
            "on with, as in result.assign_coords(alpha=('setting', [0.1, 0.2]))"
        )
    return result.isel({SETTING: matches.argmax(axis=1)}).assign_coords({SETTING: labels})


def _from_result(
    result: xr.Dataset, axes: Mapping[str, np.ndarray], count: int, unit: str, like: Tree
) -> SweepStart:
    record = record_of(result)
    kept = upgraded(kept_states(result), like)
    names = state_names(kept)
    for name in map(str, result.diverged.dims):
        if name in axes and np.isin(axes[name], result[name]).all():
            kept = kept.sel({name: axes[name]})
        elif result.sizes[name] == 1 and name != "seed":
            kept = kept.squeeze(name)
        else:
            raise ValueError(
                f"each run goes on from the state with its own {name}, so this sweep needs an axis "
                f"{name} whose values the result has. Or choose one with .sel or gtd.stats.best"
            )
    sizes = {name: len(labels) for name, labels in axes.items()}

    def spread(name: str) -> np.ndarray:
        variable = kept[name].variable
        return variable.set_dims(
            sizes | {k: n for k, n in variable.sizes.items() if k not in sizes}
        ).values

    states = StartState(
        {name: spread(name) for name in names},
        spread(STEPS_DONE),
        spread("diverged"),
        spread(POSITION) if POSITION in kept else None,
    )

    assert record.runs is not None  # an exact result keeps no states
    runs = record.runs
    numbers = problem_indices(record, kept)
    problems = [record.problems[number] for number in np.unique(numbers)]
    if numbers.shape[-1] > 1 and problems[0].padded:
        raise ValueError(
            "these runs no longer say which task they are of. Select without drop=True"
        )
    by_cell = numbers[..., 0].variable.set_dims(sizes).values.reshape(count, -1)[:, 0]
    padded = [record.problems[number].padded for number in by_cell]
    problem_text = (
        problems[0] if len(problems) == 1 else f"problems {_hash([p.digest for p in problems])}"
    )
    past = Past(
        [*runs.past.stages, f"{runs.length:,} {runs.unit}s of {problem_text}"],
        runs.past.elapsed + runs.length if runs.unit == unit else 0,
    )
    selected_labels = {k: kept[k].values.tolist() for k in record.swept if k not in kept.dims}
    source = _hash([runs.code, record.fixed, selected_labels])
    return SweepStart(
        states, padded, past, source, digest([kept[k].values for k in kept]), len(past.stages)
    )


def _hash(facts: object) -> str:
    return digest(np.bytes_(json.dumps(facts, sort_keys=True)))
