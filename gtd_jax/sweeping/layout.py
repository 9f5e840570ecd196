"""Where the numbers of a sweep's runs go in its Dataset."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from gtd_jax.engine.loop import Tile
from gtd_jax.results import tasks
from gtd_jax.results.record import ArrayType


class ResultLayout(NamedTuple):
    """All of a result but its numbers. A checkpoint stores it, and so can be read on its own.

    Attributes:
        dims: The problem axes, the swept hyper-parameters and `seed`.
        coords: All coordinates.
        variables: Each variable's further dimensions and its attributes, by its name.
        sizes: The numbers of problems, settings and seeds.
        batches: For each of the engine's batches, the indices of its problems and of its settings.
        padded: The arrays of kept states that differ between the problems, as they are stored.
    """

    dims: list[str]
    coords: Mapping[Any, Any]
    variables: Mapping[str, tuple[list[str], dict[str, str]]]
    sizes: tuple[int, int, int]
    batches: list[tuple[list[int], list[int]]]
    padded: Mapping[str, ArrayType]

    def as_json(self) -> dict[str, object]:
        return self._replace(coords=xr.Dataset(coords=self.coords).to_dict())._asdict()

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "ResultLayout":
        coords = xr.Dataset.from_dict(fields["coords"]).coords
        padded = {name: ArrayType(*own) for name, own in fields.get("padded", {}).items()}
        return cls(**{**fields, "coords": coords, "padded": padded})

    def gather(self, tiles: Iterable[tuple[int, Tile, Mapping[str, np.ndarray]]]) -> xr.Dataset:
        """Joins the variables of tiles, each given with its batch. Runs in no tile get zeros."""
        arrays = {k: np.zeros((*self.sizes, *to.shape), to.dtype) for k, to in self.padded.items()}
        for batch, (problems, seeds, settings), variables in tiles:
            cells, numbers = map(np.take, self.batches[batch], (problems, settings))
            for name, part in variables.items():
                part = tasks.padded(part, 3, self.padded[name]) if name in self.padded else part
                if name not in arrays:
                    arrays[name] = np.zeros((*self.sizes, *part.shape[3:]), part.dtype)
                arrays[name][cells[:, None], numbers, seeds.start : seeds.stop] = part.swapaxes(
                    1, 2
                )
        shape = [len(self.coords[name]) for name in self.dims]
        labelled = {
            name: (
                [*self.dims, *extra],
                arrays[name].reshape(*shape, *arrays[name].shape[3:]),
                attrs,
            )
            for name, (extra, attrs) in self.variables.items()
        }
        return xr.Dataset(labelled, self.coords)
