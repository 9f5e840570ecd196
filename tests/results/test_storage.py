import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from tests.helpers import DATA, near, sweep, user_algorithm, walk

GRID = gtd.problem_grid(walk, features=["tabular", "inverted"], target=0.2)


def run(alpha=(0.1, 9.0), seeds=(3, 1), algorithm=gtd.gq, problem=GRID, eta=0.5, steps=50):
    return sweep(
        algorithm,
        problem,
        {"alpha": alpha, "eta": eta},
        seeds=seeds,
        steps=steps,
        curve_points=3,
        weights=True,
    )


def test_a_result_comes_back_identical_and_plain_xarray_opens_it(tmp_path):
    result, path = run(), tmp_path / "new folder" / "gq.nc"
    gtd.save(result, path)
    loaded = gtd.load(str(path))
    xr.testing.assert_identical(loaded, result)
    assert (loaded.diverged.dtype, loaded.rmspbe.dtype) == (bool, np.float32)
    with xr.open_dataset(path) as plain:
        xr.testing.assert_equal(plain, result)
        assert plain.attrs["gtd_jax_format"] == 4
        assert json.loads(plain.attrs["problems"])[1]["arguments"]["features"] == "inverted"


def test_named_results_keep_any_names_and_their_order(tmp_path):
    result = run()
    named = {
        "zebra": result,
        "GQ+ (η=1/2)": gtd.stats.best(result),
        "": run(seeds=4),
        "seed": result,
    }
    gtd.save(named, tmp_path / "all.nc")
    loaded = gtd.load(tmp_path / "all.nc")
    assert list(loaded) == list(named)
    for name in named:
        xr.testing.assert_identical(loaded[name], named[name])


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    gtd.save(old := run(), tmp_path / "gq.nc")

    def full_disk(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(OSError, match="No space"):
        gtd.save(run(seeds=4), tmp_path / "gq.nc")
    xr.testing.assert_identical(gtd.load(tmp_path / "gq.nc"), old)
    assert [path.name for path in tmp_path.iterdir()] == ["gq.nc"]


def test_foreign_damaged_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "file.nc"
    for attrs, message in [({}, "not written by gtd.save"), ({"gtd_jax_format": 99}, "format 99")]:
        xr.Dataset(attrs=attrs).to_netcdf(path, engine="h5netcdf")
        with pytest.raises(ValueError, match=message):
            gtd.load(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="damaged"):
        gtd.load(path)


@pytest.mark.parametrize("name", ["format_2_states.nc", "format_3.nc", "format_4.nc"])
def test_no_damage_is_read_as_other_numbers(name, tmp_path):
    path = tmp_path / name
    whole = (DATA / name).read_bytes()
    checksum = whole.index(b"gtd_jax sha256 ")
    zeroed = [
        whole[:offset] + bytes(512) + whole[offset + 512 :] for offset in range(0, len(whole), 512)
    ]
    flipped = [
        whole[:offset] + bytes([whole[offset] ^ 1]) + whole[offset + 1 :]
        for offset in [*range(0, len(whole), 997), checksum, checksum + 20]
    ]
    for content in {*zeroed, *flipped, whole[:-1], whole[:-80], whole + b"0"} - {whole}:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            gtd.load(path)


def test_any_names_are_saved_and_checkpointed(tmp_path):
    problems = gtd.problem_grid(
        lambda **options: walk(target=options["π / μ"]), **{"π / μ": [0.1, 0.2]}
    )
    metrics = dict.fromkeys(["error/step", " padded ", "a\nb", ".", "θ"], "rmspbe")
    arguments = {"seeds": 1, "steps": 5, "metrics": metrics, "checkpoint": tmp_path / "work"}
    result = sweep(gtd.td, problems, {"alpha": 0.1}, **arguments)
    xr.testing.assert_identical(sweep(gtd.td, problems, {"alpha": 0.1}, **arguments), result)
    gtd.save({"all": result, "one": result.isel({"π / μ": 0})}, tmp_path / "names.nc")
    xr.testing.assert_identical(gtd.load(tmp_path / "names.nc")["all"], result)
    xr.testing.assert_identical(gtd.load(tmp_path / "names.nc")["one"], result.isel({"π / μ": 0}))


def test_format_1_opens_whole():
    """These files are never written again: every later release must pass this test."""
    single, named = gtd.load(DATA / "format_1.nc"), gtd.load(DATA / "format_1_named.nc")
    assert list(named) == ["gq", "GQ / best"]
    xr.testing.assert_identical(named["gq"], single)
    contents = json.loads((DATA / "format_1.json").read_text())
    assert json.loads(json.dumps(single.to_dict())) == contents
    assert gtd.stats.best(single).alpha.values.tolist() == [0.1, 0.1]
    assert single.rmspbe.sel(features="tabular", step=0).mean() == near(1 / 6, rel=1e-5)


def test_format_4_opens_whole():
    """It is `format_1.nc`, loaded and saved again, and is never written again."""
    xr.testing.assert_identical(gtd.load(DATA / "format_4.nc"), gtd.load(DATA / "format_1.nc"))


def test_further_seeds_and_step_sizes_merge(tmp_path):
    gtd.save(run(), tmp_path / "first.nc")
    parts = [gtd.load(tmp_path / "first.nc"), run(seeds=[0, 3]), run([0.05, 0.2], [3, 1, 0])]
    merged, whole = gtd.merge(*parts), run([0.1, 9.0, 0.05, 0.2], [3, 1, 0])
    xr.testing.assert_equal(merged.diverged, whole.diverged)
    xr.testing.assert_allclose(merged.drop_sel(alpha=9.0), whole.drop_sel(alpha=9.0))
    xr.testing.assert_equal(merged.sel(alpha=[9.0], seed=[1]), parts[0].sel(alpha=[9.0], seed=[1]))
    assert merged.attrs == whole.attrs
    assert (merged.diverged.dtype, merged.rmspbe.dtype) == (bool, np.float32)


def test_runs_that_diverged_need_not_repeat_their_numbers_in_an_overlap():
    small, large = run(), run([0.1, 9.0, 0.05, 0.2], [3, 1, 0])
    small["theta"] = small.theta.where(~small.diverged, 2 * small.theta)
    xr.testing.assert_equal(gtd.merge(small, large), large)
    with pytest.raises(ValueError, match="disagree on theta"):
        gtd.merge(small.assign(theta=2 * small.theta), large)
    with pytest.raises(ValueError, match="disagree on diverged"):
        gtd.merge(small.assign(diverged=small.diverged & False), large)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"alpha": [0.2, 0.3]}, "cells missing"),
        ({"eta": 1}, "fixed hyper-parameters"),
        ({"steps": 60}, "steps"),
        ({"algorithm": gtd.gq2}, "algorithm"),
        ({"algorithm": gtd.gq2.alias("gq")}, "update function"),
        ({"problem": gtd.problem_grid(walk, features=["tabular", "inverted"])}, "problems"),
    ],
)
def test_incompatible_results_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        gtd.merge(run(), run(seeds=[5, 6], **changes))


def test_overlapping_results_must_agree():
    result = run(algorithm=user_algorithm())
    with pytest.raises(ValueError, match="disagree"):
        gtd.merge(result, result.assign(rmspbe_mean=result.rmspbe_mean * 2))
