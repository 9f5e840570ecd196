import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import stats
from gtd_jax.engine import chunks, driver
from tests.helpers import sweep, walk

HYPER, OPTIONS = {"alpha": [0.01, 0.1]}, {"seeds": 4, "steps": 100, "curve_points": 11}


def test_a_finished_checkpoint_reads_as_the_result(tmp_path):
    problems = gtd.problem_grid(walk, target=[0.2, 0.7])
    results = sweep(
        [gtd.td, gtd.gq], problems, HYPER, **OPTIONS, keep_state=True, checkpoint=tmp_path
    )
    loaded = gtd.load_checkpoint(tmp_path)
    assert list(loaded) == ["td", "gq"]
    for name, result in loaded.items():
        assert result.finished.all()
        xr.testing.assert_equal(gtd.merge(result), results[name])


def test_a_lost_tile_is_unfinished_and_the_others_can_be_used(tmp_path):
    whole = sweep(gtd.gq, walk(), HYPER, **OPTIONS | {"seeds": 64}, checkpoint=tmp_path)
    if len(pieces := sorted(tmp_path.glob("*.piece"))) == 1:
        pytest.skip("one core makes one tile")
    pieces[0].unlink()
    part = gtd.load_checkpoint(tmp_path)
    assert 0 < part.finished.mean() < 1
    xr.testing.assert_equal(part.rmspbe, whole.rmspbe.where(part.finished))
    with pytest.raises(ValueError, match="finished"):
        stats.best(part)


def test_runs_under_way_have_their_curves_so_far(tmp_path, monkeypatch):
    run = chunks.Task.run

    def one_call_only(task, at, seconds, processor):
        if at.steps:
            raise KeyboardInterrupt
        return run(task, at._replace(steps_per_call=45), 0.0, processor)

    call = gtd.agents.q_learning, walk(), {"alpha": 0.1}
    options = OPTIONS | {"seeds": 1, "checkpoint": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr(chunks.Task, "run", one_call_only)
        patch.setattr(driver, "_SAVE_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            sweep(*call, **options)
    part, whole = gtd.load_checkpoint(tmp_path), sweep(*call, **options)
    assert not part.finished.any()
    assert np.isnan(part.episode_return_mean).all()
    xr.testing.assert_equal(part.episode_return, whole.episode_return.where(whole.step <= 45))
    assert gtd.plot.learning_curves(part).lines[0].get_xdata().tolist() == [10, 20, 30, 40]


def test_a_folder_without_a_sweep_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no checkpoint"):
        gtd.load_checkpoint(tmp_path)
