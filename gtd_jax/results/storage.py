"""Results in NetCDF files, which plain xarray opens too."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xarray as xr

from gtd_jax.results.files import replacing

FORMAT = 1
_VERSION, _NAMES = "gtd_jax_format", "gtd_jax_results"


def save(result: Any, path: Any) -> None:
    """Write a result, or a dict of named ones. An existing file is replaced whole or not at all.

    A single result is the file's root, for `xarray.open_dataset`. Named results are its groups,
    for `xarray.open_datatree`.
    """
    if isinstance(result, xr.Dataset):
        groups = {"/": result.assign_attrs({_VERSION: FORMAT})}
    elif (
        isinstance(result, Mapping)
        and result
        and all(isinstance(k, str) and isinstance(v, xr.Dataset) for k, v in result.items())
    ):
        names = _group_names(list(result))
        groups = {"/": xr.Dataset(attrs={_VERSION: FORMAT, _NAMES: json.dumps(names)})}
        groups |= {group: result[name] for name, group in names.items()}
    else:
        raise ValueError(f"result must be a Dataset or a dict of them by name, got {type(result)}")
    # HDF5 handles a full disk badly, so it writes to memory, and the file is written plainly.
    tree = xr.DataTree.from_dict({name: own.drop_encoding() for name, own in groups.items()})
    content = tree.to_netcdf(engine="h5netcdf")
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def _group_names(names: list[str]) -> dict[str, str]:
    """Each result's own name where NetCDF allows it, and else its number."""
    return {name: name if name.isidentifier() else f"{i}" for i, name in enumerate(names)}


def load(path: Any) -> Any:
    """What `save` was given: a Dataset or a dict of them, read fully into memory."""
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"there is no file {str(path)!r}")
    try:
        with xr.open_datatree(path, engine="h5netcdf") as tree:
            tree.load()
    except OSError as error:
        raise ValueError(f"{str(path)!r} is damaged, or no NetCDF file: {error}") from error
    version = tree.attrs.pop(_VERSION, None)
    if version is None:
        raise ValueError(f"{str(path)!r} was not written by gtd.save: it has no format version")
    if version > FORMAT:
        raise ValueError(
            f"{str(path)!r} has format {version}; upgrade gtd_jax, which reads {FORMAT}"
        )
    if _NAMES not in tree.attrs:
        return _dataset(tree)
    return {name: _dataset(tree[group]) for name, group in json.loads(tree.attrs[_NAMES]).items()}


def _dataset(node: Any) -> xr.Dataset:
    result = node.to_dataset().drop_encoding()
    result.attrs = {
        k: v.item() if getattr(v, "ndim", 1) == 0 else v for k, v in result.attrs.items()
    }
    return result
