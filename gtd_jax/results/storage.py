"""Results in NetCDF files, which plain xarray opens too."""

import io
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import xarray as xr

from gtd_jax.checks.files import replacing
from gtd_jax.results import checksums
from gtd_jax.results.datasets import find_record, with_record_on_seeds

FORMAT = 4
_VERSION = "gtd_jax_format"
_RESULTS = "gtd_jax_results"
_RENAMED = "gtd_jax_renamed"
_CHECKSUM = "gtd_jax_checksum"
_DTYPE = "gtd_jax_dtype"
_ALLOWED_NAME = re.compile(r"\w([^/\x00-\x1f\x7f]*[^/\x00-\x20\x7f])?")


def save(
    result: xr.Dataset | Mapping[str, xr.Dataset] | xr.DataTree, path: str | os.PathLike[str]
) -> None:
    """Writes a result, or a dict of named results, to a NetCDF file that holds its checksum.

    An existing file is replaced whole or not at all. Plain xarray can read the file too: a single
    result is its root, for `xarray.open_dataset`, and named results are its groups, for
    `xarray.open_datatree`.

    Args:
        result: A Dataset, or a dict of them by name. What xarray read from a saved file, as a
            Dataset or a DataTree, can be saved again.
        path: The file to write. Missing folders are created, and `~` is expanded.

    Raises:
        ValueError: If `result` is neither a Dataset nor a non-empty dict of them with string keys.
            If it is only the root of a file of named results, or a DataTree that has nested groups,
            or has both groups and variables at its root.
        OSError: If the file cannot be written.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> gtd.save({"tdc": result}, "results.nc")
        >>> list(gtd.load("results.nc"))
        ['tdc']
    """
    contents: object = _contents(result) if isinstance(result, xr.DataTree) else result
    if isinstance(contents, xr.Dataset):
        groups = {"/": _storable(contents)}
    elif (
        isinstance(contents, Mapping)
        and contents
        and all(isinstance(k, str) and isinstance(v, xr.Dataset) for k, v in contents.items())
    ):
        names = {k: k if k.isidentifier() else f"{i}" for i, k in enumerate(map(str, contents))}
        groups = {"/": xr.Dataset(attrs={_RESULTS: json.dumps(names)})}
        groups |= {group: _storable(contents[name]) for name, group in names.items()}
    else:
        raise ValueError(f"result must be a Dataset or a dict of them by name, got {type(result)}")
    groups["/"] = groups["/"].assign_attrs({_VERSION: FORMAT, _CHECKSUM: checksums.BLANK})
    # HDF5 handles a full disk badly, so it writes to memory, and the file is written plainly.
    file_bytes = bytes(xr.DataTree.from_dict(groups).to_netcdf(engine="h5netcdf"))
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        scratch.write_bytes(checksums.filled_in(file_bytes))


def _storable(result: xr.Dataset) -> xr.Dataset:
    """Replaces the names and the dtypes that NetCDF cannot hold with stand-ins."""
    if _RESULTS in result.attrs:
        raise ValueError(
            "this is only the root of a file of named results, and saving it would lose "
            f"{', '.join(json.loads(result.attrs[_RESULTS]))}. Open that file with gtd.load or "
            "xarray.load_datatree"
        )
    result = _restored(result)  # plain xarray may have read it from a file
    result = result.assign({k: _widened(result[k].variable) for k in result.data_vars})
    names = dict.fromkeys(map(str, [*result.variables, *result.dims]))
    renamed = {
        name: re.sub(r"\W", "_", name) + f"_gtd_jax_{number}"
        for number, name in enumerate(names)
        if not _ALLOWED_NAME.fullmatch(name) or (" " in name and name in result.coords)
    }
    result = result.rename(renamed)
    return result.assign_attrs({_RENAMED: json.dumps(renamed)}) if renamed else result


def _widened(variable: xr.Variable) -> xr.Variable:
    """Converts bfloat16, int4 and their like to a NetCDF dtype that holds them exactly."""
    name = variable.dtype.name
    if name != "float16" and not hasattr(ml_dtypes, name):
        return variable
    wide_dtype = np.int8 if "int" in name else np.complex64 if "complex" in name else np.float32
    return xr.Variable(
        variable.dims, variable.values.astype(wide_dtype), variable.attrs | {_DTYPE: name}
    )


def _narrowed(variable: xr.Variable) -> xr.Variable:
    attrs = dict(variable.attrs)
    name = attrs.pop(_DTYPE)
    return xr.Variable(variable.dims, variable.values.astype(getattr(ml_dtypes, name, name)), attrs)


def load(path: str | os.PathLike[str]) -> Any:
    """Reads a file that `gtd.save` wrote, fully into memory.

    Args:
        path: The file to read. `~` is expanded. Files from earlier releases load too.

    Returns:
        What was saved: a Dataset, or a dict of them by name.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is damaged, was changed after it was saved, was not written by
            `gtd.save`, or has a newer format than this release reads.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=4, steps=100, progress=False)
        >>> gtd.save(result, "tdc.nc")
        >>> gtd.load("tdc.nc").identical(result)
        True
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"there is no file {str(path)!r}")
    content = path.read_bytes()
    changed = ValueError(
        f"{str(path)!r} is damaged, or was changed after gtd.save wrote it: its checksum is wrong "
        "or missing. If you changed it on purpose, pass xarray.load_datatree(path) to gtd.save"
    )
    verdicts = checksums.verdicts(content)
    if (verdicts or _CHECKSUM.encode() in content) and not any(verdicts):
        raise changed
    try:
        with xr.open_datatree(io.BytesIO(content), engine="h5netcdf") as tree:
            tree.load()
    except MemoryError:
        raise
    except Exception as error:  # HDF5 has no one kind of error for a broken file
        raise ValueError(f"{str(path)!r} is damaged, or no NetCDF file: {error}") from error
    version = tree.attrs.get(_VERSION)
    if version is None:
        raise ValueError(f"{str(path)!r} was not written by gtd.save: it has no format version")
    if version > FORMAT:
        raise ValueError(
            f"{str(path)!r} has format {version}; upgrade gtd_jax, which reads {FORMAT}"
        )
    # HDF5 cuts off format 2's checksum when it merely opens the file for writing. The file is then
    # exactly as long as these bytes of its superblock say.
    cut_off = version == 2 and int.from_bytes(content[40:48], "little") == len(content)
    if version > 1 and not (verdicts or cut_off):
        raise changed
    return _contents(tree)


def _contents(tree: xr.DataTree) -> xr.Dataset | dict[str, xr.Dataset]:
    """The result or the named results in a file's groups."""
    if not tree.children and _RESULTS not in tree.attrs:
        return _restored(tree.to_dataset())
    if tree.data_vars or tree.depth > 1:
        raise ValueError("results must be either the root alone, or the groups right below it")
    names = {group: name for name, group in json.loads(tree.attrs.get(_RESULTS, "{}")).items()}
    groups = [group for group in {**names, **tree.children} if group in tree.children]
    return {names.get(group, group): _restored(tree[group].to_dataset()) for group in groups}


def _restored(stored: xr.Dataset) -> xr.Dataset:
    """Undoes `_storable`, and drops the file's attributes. `stored` may be part of a result."""
    renamed = json.loads(stored.attrs.get(_RENAMED, "{}"))
    stored_names = {*stored.variables, *stored.dims}
    result = stored.drop_encoding().rename({v: k for k, v in renamed.items() if v in stored_names})
    widened = [name for name, values in result.data_vars.items() if _DTYPE in values.attrs]
    result = result.assign({name: _narrowed(result[name].variable) for name in widened})
    attrs = {k: v for k, v in result.attrs.items() if k not in (_RENAMED, _VERSION, _CHECKSUM)}
    result.attrs = {k: v.item() if isinstance(v, np.generic) else v for k, v in attrs.items()}
    record = find_record(result)
    is_format_1 = record and "swept" in result.attrs and not record.defines_metrics
    if record and is_format_1 and any(problem.resampled for problem in record.problems):
        # Otherwise the seeds of a variable taken from it would pass for independent runs.
        return with_record_on_seeds(result)
    return result
