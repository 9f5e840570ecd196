"""Several algorithms in one call."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias, cast

from gtd_jax.checks.files import as_folder, not_ours, replacing
from gtd_jax.control.agent import Agent
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.sweeping.settings import Grid, as_dict, is_list

Algorithms: TypeAlias = Sequence[Algorithm] | Mapping[str, Algorithm]
Folder: TypeAlias = str | os.PathLike[str] | None
_NAMES = "algorithms.json"


def by_name(algorithms: Algorithm | Algorithms) -> dict[str, Algorithm]:
    """Returns the algorithms under their names, or under the keys of a dict of them."""
    listed = algorithms.values() if isinstance(algorithms, Mapping) else algorithms
    if isinstance(listed, str) or not isinstance(listed, Iterable):
        listed = [listed]
    if not (members := list(listed)):
        raise ValueError("the list of algorithms is empty")
    for algorithm in members:
        if not isinstance(algorithm, Algorithm):
            raise ValueError(
                f"algorithm must be a gtd.Algorithm, or a list of them, got {algorithm!r}"
            )
    names = (
        list(algorithms)
        if isinstance(algorithms, Mapping)
        else [algorithm.name for algorithm in members]
    )
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"the names of algorithms must be text, got {names}")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two algorithms are named {repeated[0]!r}; name them with a dict")
    return dict(zip(map(str, names), members, strict=True))


def grids_by_name(algorithms: Mapping[str, Algorithm], hyper: Grid) -> dict[str, Grid]:
    """Gives each algorithm its own grid, or the part of a shared one that it has a use for."""
    known = dict.fromkeys(
        name for algorithm in algorithms.values() for name in algorithm.params._fields
    )
    if isinstance(hyper, Mapping) and hyper.keys() & (algorithms.keys() - known.keys()):
        if odd := sorted(map(str, hyper.keys() ^ algorithms.keys())):
            raise ValueError(
                f"with a grid for each algorithm, the keys of hyper must be {list(algorithms)}, "
                f"but {odd[0]!r} is {'missing' if odd[0] in algorithms else 'among them'}"
            )
        return {name: cast(Grid, hyper[name]) for name in algorithms}
    rows = [as_dict(row) for row in (hyper if is_list(hyper) else [hyper])]
    if unknown := [name for row in rows for name in row if name not in known]:
        raise ValueError(
            f"unknown hyper-parameter {unknown[0]!r}: these algorithms take {', '.join(known)}. "
            f"To give each a grid of its own, name them {list(algorithms)}"
        )
    grids: dict[str, Grid] = {}
    for name, algorithm in algorithms.items():
        kept = [{k: v for k, v in row.items() if k in algorithm.params._fields} for row in rows]
        grids[name] = kept if is_list(hyper) else kept[0]
    return grids


def _folder_for(checkpoint: Path, name: str) -> Path:
    """Returns one algorithm's folder within a checkpoint.

    The hash keeps apart names that a file system would take for the same.
    """
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)[:40]
    return checkpoint / f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def note_folders(checkpoint: Folder, names: Iterable[str]) -> dict[str, Path | None]:
    """Returns each algorithm's folder, and adds their names to the checkpoint's list of them."""
    if checkpoint is None:
        return dict.fromkeys(names)
    root = as_folder(checkpoint)
    if (root / _NAMES).exists() and not noted_folders(root):
        raise not_ours(root / _NAMES)
    folders = {name: as_folder(_folder_for(root, name)) for name in names}
    listed = noted_folders(root) | folders
    with replacing(root / _NAMES) as scratch:
        scratch.write_text(json.dumps(list(listed)))
    return dict(folders)


def noted_folders(checkpoint: Path) -> dict[str, Path]:
    """Returns the folder of each algorithm that a checkpoint lists, by name.

    A list of which no folder exists is somebody else's file.
    """
    try:
        names = json.loads((checkpoint / _NAMES).read_bytes())
        folders = {name: _folder_for(checkpoint, name) for name in names}
    except (FileNotFoundError, ValueError, TypeError):
        return {}
    return folders if any(folder.is_dir() for folder in folders.values()) else {}


def state_for(state: object, name: str, algorithm: Algorithm) -> object:
    """Picks an algorithm's entry from a dict of states or results. Any other state is shared."""
    if not isinstance(state, dict) or hasattr(state, "theta"):
        return state
    if name not in state and isinstance(algorithm, Agent) and not algorithm.built_in:
        return state  # which may well be a dict
    if name not in state:
        raise ValueError(f"state has nothing for {name!r}; it has {list(state)}")
    return state[name]
