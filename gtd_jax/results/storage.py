"""Results in NetCDF files, which plain xarray opens too."""

import hashlib
import io
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import xarray as xr

from gtd_jax.results.datasets import find_record, with_marked_seeds
from gtd_jax.results.files import replacing

FORMAT = 2
_VERSION, _RESULTS, _RENAMED = "gtd_jax_format", "gtd_jax_results", "gtd_jax_renamed"
_SEAL = b"gtd_jax sha256 "
_SEAL_BYTES = len(_SEAL) + 64
_ALLOWED_NAME = re.compile(r"\w([^/\x00-\x1f\x7f]*[^/\x00-\x20\x7f])?")


def save(result: xr.Dataset | Mapping[str, xr.Dataset], path: str | os.PathLike[str]) -> None:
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
        names = {k: k if k.isidentifier() else f"{i}" for i, k in enumerate(map(str, result))}
        groups = {"/": xr.Dataset(attrs={_VERSION: FORMAT, _RESULTS: json.dumps(names)})}
        groups |= {group: cast(xr.Dataset, result[name]) for name, group in names.items()}
    else:
        raise ValueError(f"result must be a Dataset or a dict of them by name, got {type(result)}")
    # HDF5 handles a full disk badly, so it writes to memory, and the file is written plainly.
    tree = xr.DataTree.from_dict({name: _storable(own) for name, own in groups.items()})
    content = bytes(tree.to_netcdf(engine="h5netcdf"))
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        scratch.write_bytes(content + _seal(content))


def _seal(content: bytes) -> bytes:
    """Ends the file. HDF5 ignores what lies beyond its own end, and has no checksum of it all."""
    return _SEAL + hashlib.sha256(content).hexdigest().encode()


def _storable(result: xr.Dataset) -> xr.Dataset:
    """With stand-ins for the names that NetCDF cannot hold."""
    names = dict.fromkeys(map(str, [*result.variables, *result.dims]))
    renamed = {
        name: re.sub(r"\W", "_", name) + f"_gtd_jax_{number}"
        for number, name in enumerate(names)
        if not _ALLOWED_NAME.fullmatch(name) or (" " in name and name in result.coords)
    }
    result = result.drop_encoding().rename(renamed)
    return result.assign_attrs({_RENAMED: json.dumps(renamed)}) if renamed else result


def load(path: str | os.PathLike[str]) -> Any:
    """What `save` was given: a Dataset or a dict of them, read fully into memory."""
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"there is no file {str(path)!r}")
    content = path.read_bytes()
    damaged = f"{str(path)!r} is damaged, or was changed after gtd.save wrote it"
    sealed = content[-_SEAL_BYTES:].startswith(_SEAL)
    if sealed and content[-_SEAL_BYTES:] != _seal(content[:-_SEAL_BYTES]):
        raise ValueError(f"{damaged}: its checksum is wrong")
    try:
        with xr.open_datatree(io.BytesIO(content), engine="h5netcdf") as tree:
            tree.load()
    except MemoryError:
        raise
    except Exception as error:  # HDF5 has no one kind of error for a broken file
        raise ValueError(f"{str(path)!r} is damaged, or no NetCDF file: {error}") from error
    version = tree.attrs.pop(_VERSION, None)
    if version is None:
        raise ValueError(f"{str(path)!r} was not written by gtd.save: it has no format version")
    if version > FORMAT:
        raise ValueError(
            f"{str(path)!r} has format {version}; upgrade gtd_jax, which reads {FORMAT}"
        )
    if version > 1 and not sealed:
        raise ValueError(f"{damaged}: its checksum is missing")
    if _RESULTS not in tree.attrs:
        return _restored(tree.to_dataset(), version)
    groups = json.loads(tree.attrs[_RESULTS])
    return {
        name: _restored(tree.children[own].to_dataset(), version) for name, own in groups.items()
    }


def _restored(stored: xr.Dataset, version: int) -> xr.Dataset:
    renamed = json.loads(stored.attrs.get(_RENAMED, "{}"))
    result = stored.drop_encoding().rename({own: name for name, own in renamed.items()})
    attrs = {name: value for name, value in result.attrs.items() if name != _RENAMED}
    result.attrs = {k: v.item() if getattr(v, "ndim", 1) == 0 else v for k, v in attrs.items()}
    record = find_record(result)
    if version == 1 and record and any(problem.resampled for problem in record.problems):
        return with_marked_seeds(result)  # or a variable's seeds would pass for independent runs
    return result
