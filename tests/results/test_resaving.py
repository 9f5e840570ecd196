"""Saving, opening and saving again loses nothing."""

import hashlib

import h5py
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from tests.helpers import DATA, sweep, walk

DTYPES = [
    "bfloat16",
    "float16",
    "float8_e4m3fn",
    "float8_e5m2",
    "int4",
    "uint8",
    "bool",
    "complex64",
]


def td(seeds=2):
    return sweep(gtd.td, walk(), {"alpha": 0.1}, seeds=seeds, steps=5, metrics={"a/b": "rmspbe"})


def with_every_dtype(result):
    numbers = np.tile([0, 1, 3.3, 7], (result.sizes["seed"], 1))
    return result.assign(
        {f"state.{name}": (("seed", "entry"), numbers.astype(jnp.dtype(name))) for name in DTYPES}
    )


def assert_same(actual, expected):
    # xarray cannot compare bfloat16 and its like.
    xr.testing.assert_identical(actual.astype(complex), expected.astype(complex))
    assert actual.dtypes == expected.dtypes


@pytest.mark.parametrize("reopen", [gtd.load, xr.load_dataset, xr.load_datatree])
def test_every_dtype_and_name_comes_back_however_the_file_was_opened(reopen, tmp_path):
    gtd.save(result := with_every_dtype(td()), path := tmp_path / "td.nc")
    gtd.save(reopen(path), path)
    assert_same(gtd.load(path), result)


def test_every_dtype_merges():
    whole = with_every_dtype(td(3))
    assert_same(gtd.merge(whole.sel(seed=[0, 1]), whole.sel(seed=[1, 2])), whole)


def test_a_part_of_what_xarray_opened_can_be_saved(tmp_path):
    gtd.save(result := td(), path := tmp_path / "td.nc")
    gtd.save(xr.load_dataset(path)[["diverged"]], path)
    assert_same(gtd.load(path), result[["diverged"]])


def test_named_results_are_saved_again_whole_or_not_at_all(tmp_path):
    gtd.save(named := {"two seeds": td(), "more": td(3)}, path := tmp_path / "all.nc")
    with pytest.raises(ValueError, match="would lose two seeds, more"):
        gtd.save(xr.load_dataset(path), path)
    gtd.save(xr.load_datatree(path), path)
    loaded = gtd.load(path)
    assert list(loaded) == list(named)
    for name, result in named.items():
        assert_same(loaded[name], result)


def test_format_1_is_saved_again_through_xarray(tmp_path):
    gtd.save(xr.load_datatree(DATA / "format_1_kinds.nc"), path := tmp_path / "new.nc")
    for name, result in gtd.load(DATA / "format_1_kinds.nc").items():
        assert_same(gtd.load(path)[name], result)


def test_opening_for_writing_keeps_the_checksum_which_notices_a_write(tmp_path):
    gtd.save(td(), path := tmp_path / "td.nc")
    saved = path.read_bytes()
    h5py.File(path, "r+").close()
    assert path.read_bytes() == saved
    with h5py.File(path, "r+") as file:
        file["diverged"][0] = 1
    with pytest.raises(ValueError, match="checksum"):
        gtd.load(path)
    gtd.save(xr.load_datatree(path), path)
    assert gtd.load(path).diverged[0]


def test_the_checksum_is_an_attribute_that_covers_all_other_bytes(tmp_path):
    gtd.save(td(), path := tmp_path / "td.nc")
    checksum = xr.load_dataset(path).attrs["gtd_jax_checksum"]
    others = path.read_bytes().replace(checksum.encode(), b"")
    assert checksum == f"gtd_jax sha256 {hashlib.sha256(others).hexdigest()}"


def test_a_file_with_its_checksum_beyond_the_end_loads_after_hdf5_cut_that_off(tmp_path):
    result = td()[["diverged"]]
    content = bytes(result.assign_attrs(gtd_jax_format=2).to_netcdf(engine="h5netcdf"))
    path = tmp_path / "td.nc"
    path.write_bytes(content + b"gtd_jax sha256 " + hashlib.sha256(content).hexdigest().encode())
    assert_same(gtd.load(path), result)
    h5py.File(path, "r+").close()
    assert path.stat().st_size == len(content)
    assert_same(gtd.load(path), result)
