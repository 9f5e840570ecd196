"""Runs that go on from one stream to another, or within one."""

import jax
import numpy as np
import pandas as pd
import pytest

import gtd_jax as gtd
from gtd_jax.problems import from_stream
from tests.helpers import run, sweep

PHASE = np.arange(200) / 20
TABLE = pd.DataFrame({"x": np.sin(PHASE), "y": np.cos(PHASE), "z": np.sin(2 * PHASE)})
HYPER = {"alpha": 0.05}


def stage(stream, steps=50, **options):
    return sweep(gtd.td, stream, HYPER, seeds=1, steps=steps, keep_state=True, **options)


@pytest.mark.parametrize(
    ("table", "cumulants", "cause"),
    [
        (TABLE[["y", "x", "z"]], ["x", "y"], r"columns \['x', 'y', 'z'\]"),
        (TABLE.rename(columns={"z": "other"}), ["x", "y"], "those headers"),
        (TABLE, ["y", "x"], "at another place"),
    ],
    ids=["sensors moved", "another sensor", "predictions moved"],
)
def test_weights_never_meet_other_columns_in_silence(table, cumulants, cause, tmp_path):
    gtd.save(stage(from_stream(TABLE, ["x", "y"], 0.5)), tmp_path / "first.nc")
    first, stream = gtd.load(tmp_path / "first.nc"), from_stream(table, cumulants, 0.5)
    with pytest.raises(ValueError, match=cause):
        stage(stream, state=first)
    with pytest.raises(ValueError, match=cause):
        run(gtd.td, HYPER, stream, steps=5, state=first)
    assert stage(from_stream(TABLE[50:], ["x", "y"], 0.5), state=first).steps_done == 100


def test_a_plain_array_has_no_headers_to_disagree_with():
    table, array = from_stream(TABLE, "x", 0.5), from_stream(TABLE.values, TABLE.x.values, 0.5)
    later = stage(table, state=stage(array))
    assert later.steps_done == stage(array, state=stage(table)).steps_done == 100


def test_a_run_in_which_no_return_is_known_has_no_score():
    stream = from_stream(TABLE, "x", 0.9)
    first = stage(stream, len(stream.returns))
    with pytest.raises(ValueError, match="no row of this run has a known return"):
        stage(stream, 9, state=first)
    assert stage(stream, 9, state=first, metrics=[]).steps_done == len(stream.returns) + 9
    traced = jax.jit(lambda key: gtd.run(gtd.td, HYPER, stream, key, steps=9, state=first))
    assert traced(jax.random.key(0)).mean["return_error"] == np.inf


def test_a_curve_has_no_perfect_points_before_its_first_known_return():
    stream = from_stream(TABLE, "x", 0.9)
    first, unknown = stage(stream, len(stream.returns)), stream.steps - len(stream.returns)
    curve = stage(stream, unknown + 5, state=first, curve_points="all").return_error.values[0]
    assert np.isinf(curve[:unknown]).all()
    assert np.isfinite(curve[unknown:]).all()
