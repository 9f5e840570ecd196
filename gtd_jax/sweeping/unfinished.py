"""`gtd.load_checkpoint`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from gtd_jax.engine.checkpoints import Checkpoint, peek
from gtd_jax.engine.loop import Tile
from gtd_jax.results.datasets import FINISHED, with_backends, with_record
from gtd_jax.results.record import Record
from gtd_jax.sweeping import several
from gtd_jax.sweeping.layout import ResultLayout

_ELAPSED = ""  # no variable has this name


def load_checkpoint(path: str | os.PathLike[str]) -> Any:
    """Reads what a running or an interrupted sweep has done so far.

    It changes nothing in the folder, so another process may call it while the sweep runs.

    Args:
        path: The folder that the sweep got as `checkpoint=`.

    Returns:
        A result like the sweep's, with the further variable `finished`. A run that is not finished
        has its curves as far as it has come, and NaN for all its other numbers. For a sweep of
        several algorithms, it is a dict of the results of those that have saved anything.

    Raises:
        ValueError: If the folder is no checkpoint of a sweep, or nothing was saved in it yet.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> _ = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, checkpoint="tdc")
        >>> so_far = gtd.load_checkpoint("tdc")
        >>> so_far.sel(seed=so_far.finished.all("alpha")).seed.values.tolist()
        [0, 1, 2, 3]
    """
    folder = Path(path).expanduser()
    found: Any
    if folders := several.noted_folders(folder):
        begun = {k: part for k, part in folders.items() if (part / "sweep.json").exists()}
        found = {k: result for k, part in begun.items() if (result := _read(part)) is not None}
    else:
        found = _read(folder)
    if not found:
        raise ValueError(f"the sweep has saved nothing in {str(path)!r} yet")
    return found


def _read(folder: Path) -> xr.Dataset | None:
    identity, checkpoint = peek(folder)
    layout = ResultLayout.read(identity["layout"])
    record = Record.read(identity["record"])
    backends: set[str] = set()
    if not (tiles := list(_saved_tiles(checkpoint, layout, record, backends))):
        return None
    assert record.runs is not None
    result = layout._replace(variables={**layout.variables, _ELAPSED: ([], {})}).gather(tiles)
    elapsed = result[_ELAPSED].variable
    unit = record.runs.unit
    result = result.drop_vars(_ELAPSED)
    finished = elapsed >= record.runs.length
    for name, values in result.data_vars.items():
        known = finished
        if unit in values.dims:
            known = (elapsed > 0) & (result[unit].variable <= record.runs.past.elapsed + elapsed)
        if values.dtype.kind == "f":
            result[name] = values.where(known)
    return with_backends(with_record(result.assign({FINISHED: finished}), record), backends)


def _saved_tiles(
    checkpoint: Checkpoint, layout: ResultLayout, record: Record, backends: set[str]
) -> Iterator[tuple[int, Tile, dict[str, np.ndarray]]]:
    """Adds to `backends` those that ran them."""
    tiles = (
        (batch, tile)
        for batch, (cells, settings) in enumerate(layout.batches)
        for tile in checkpoint.plans[batch].tiles((len(cells), layout.sizes[2], len(settings)))
    )
    for number, (batch, tile) in enumerate(tiles):
        types = record.problems[layout.batches[batch][0][0]].padded
        present = [name for name in layout.variables if types.get(name, True)]
        names = [*sorted(present), _ELAPSED]  # as JAX orders the leaves of `Outputs`
        progress = checkpoint.load(number)
        if leaves := progress.results or progress.preview:
            if any(fault.any() for fault in leaves[len(names) :]):
                raise ValueError("a run has met a fault. Call the sweep again, which names it")
            backends.add(progress.backend)
            yield batch, tile, dict(zip(names, leaves, strict=False))
