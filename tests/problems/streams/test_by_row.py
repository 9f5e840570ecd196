"""Discounts and ratios for each row, the ends of recordings, and the errors of many predictions."""

import jax
import numpy as np
import pandas as pd
import pytest

import gtd_jax as gtd
from gtd_jax.problems import from_stream
from gtd_jax.results.datasets import record_of
from tests.helpers import DATA, run, sweep
from tests.results.format_3_sources import SWEEPS

ROWS, DISCOUNTS = 120, [0.5, 0.7]
RANDOM = np.random.RandomState(0)
TABLE = pd.DataFrame(
    {
        "x": np.sin(np.arange(ROWS) / 3),
        "y": np.cos(np.arange(ROWS) / 5),
        "moving": RANDOM.choice([0, 0.8, 1], ROWS, p=[0.1, 0.3, 0.6]),
        "rho": RANDOM.choice([0.5, 1.5], ROWS),
        "last": np.isin(np.arange(ROWS), [49, 50, 84]),  # row 50 is a recording of its own
    }
)
HEADERS = {"row_discounts": "moving", "ratios": "rho", "ends": "last"}
STREAM = from_stream(TABLE, ["x", "y"], DISCOUNTS, **HEADERS)
X = TABLE[["x", "y"]].to_numpy()
STEP_ROWS = np.flatnonzero(~TABLE["last"][:-1])


def returns_by_hand(cumulants, discounts, ratios, ends):
    returns, beyond = np.zeros(cumulants.shape), np.ones(cumulants.shape)
    for row in reversed(np.flatnonzero(~ends[:-1])):
        ahead = discounts[row + 1] * returns[row + 1]
        returns[row] = ratios[row + 1] * (cumulants[row + 1] + ahead)
        beyond[row] = discounts[row + 1] * beyond[row + 1]
    returns[(beyond > 1e-3).any(axis=1)] = np.nan
    return returns


GAMMAS = np.outer(TABLE.moving, DISCOUNTS)
RETURNS = returns_by_hand(X, GAMMAS, TABLE.rho.values, TABLE["last"].values)


def td_by_hand(alpha, lam):
    theta, trace, predictions = np.zeros((2, 2)), np.zeros((2, 2)), []
    for row in STEP_ROWS:
        decay = GAMMAS[row] * lam * (row - 1 in STEP_ROWS)
        trace = TABLE.rho[row + 1] * (X[row] + decay[:, None] * trace)
        predictions.append(theta @ X[row])
        delta = X[row + 1] + GAMMAS[row + 1] * (theta @ X[row + 1]) - theta @ X[row]
        theta = theta + alpha * delta[:, None] * trace
    return theta, np.array(predictions)


def test_a_horde_with_traces_learns_and_is_scored_as_by_hand():
    metrics = ["return_error", "return_errors", "relative_return_error", "rmsve", "predictions"]
    options = {"metrics": metrics, "weights": True, "curve_points": "all", "steps": STREAM.steps}
    result = sweep(gtd.td, STREAM, {"alpha": 0.1, "lam": 0.9}, seeds=1, **options)
    ax = gtd.plot.predictions(result, STREAM, entry=1)
    result = result.squeeze("seed")
    theta, predictions = td_by_hand(0.1, 0.9)
    squares = np.nanmean((predictions - RETURNS[STEP_ROWS]) ** 2, axis=0)
    relative = squares / np.nanvar(RETURNS, axis=0)
    rmsve = np.sqrt(np.nanmean((X @ theta.T - RETURNS) ** 2, axis=0)).mean()
    assert (result.backend, STREAM.steps) == ("native", ROWS - 4)
    np.testing.assert_allclose(result.theta, theta, atol=1e-5)
    np.testing.assert_allclose(result.return_errors_mean, np.sqrt(squares), rtol=1e-5)
    assert result.return_error_mean == pytest.approx(np.sqrt(squares.mean()), rel=1e-5)
    assert result.relative_return_error_mean == pytest.approx(np.sqrt(relative.mean()), rel=1e-5)
    assert result.rmsve_final == pytest.approx(rmsve, rel=1e-5)

    assert ax.get_ylabel() == "y, γ = 0.7 × moving, ρ = rho"
    drawn = STEP_ROWS[len(STREAM.returns) > STEP_ROWS]
    np.testing.assert_allclose(ax.lines[0].get_xydata().T, [drawn, RETURNS[drawn, 1]], atol=1e-5)
    np.testing.assert_allclose(
        ax.lines[1].get_xydata().T, [STEP_ROWS, predictions[:, 1]], atol=1e-5
    )


@pytest.mark.parametrize("by_row", [True, False])
def test_returns_stop_at_the_ends_of_long_recordings(by_row):
    signals, factors = np.random.RandomState(1).uniform(0.5, 1, (2, 20_000, 2))
    ratios, ends = signals[:, 0] + 0.25, np.arange(20_000) % 9000 == 8191
    factors = factors if by_row else np.ones_like(factors)
    given = {"row_discounts": factors} if by_row else {}
    stream = from_stream(signals, signals, 0.9, ratios=ratios, ends=ends, **given)
    expected = returns_by_hand(signals, 0.9 * factors, ratios, ends)
    np.testing.assert_allclose(stream.returns, expected[: len(stream.returns)], rtol=1e-5)
    assert np.isnan(expected[len(stream.returns) :]).all()


def test_with_ratios_the_returns_average_the_target_policys_value():
    """The behaviour earns 1 on half of its steps, and the target policy would on 70% of them."""
    earned = np.random.RandomState(0).randint(2, size=100_000)
    stream = from_stream(earned, earned, 0.5, ratios=np.where(earned, 1.4, 0.6))
    assert stream.returns.mean() == pytest.approx(0.7 / (1 - 0.5), rel=0.02)


def test_returns_that_the_ratios_hide_are_not_scored():
    followed = np.random.RandomState(0).randint(2, size=3000)
    stream = from_stream(followed, followed, 0.99, ratios=2 * followed)
    with pytest.raises(ValueError, match=r"should average 1.*metrics=\[\]"):
        run(gtd.td, {"alpha": 0.01}, stream, steps=9)
    assert run(gtd.td, {"alpha": 0.01}, stream, steps=9, metrics=[]).state.theta > 0


def test_these_columns_are_no_sensors_however_they_are_given():
    as_series = {name: TABLE[header] for name, header in HEADERS.items()}
    as_arrays = {name: column.to_numpy() for name, column in as_series.items()}
    for stream in (
        from_stream(TABLE, TABLE, DISCOUNTS, **HEADERS),
        from_stream(TABLE, ["x", "y"], DISCOUNTS, **as_series),
        from_stream(TABLE, ["x", "y"], DISCOUNTS, **HEADERS | {"ratios": TABLE[["rho"]]}),
        from_stream(X, X, DISCOUNTS, **as_arrays),
    ):
        assert stream.identity == STREAM.identity
    assert STREAM.sensors == ("x", "y")
    assert from_stream(TABLE, "x", **HEADERS, sensors=["moving"]).sensors == ("moving",)
    choices = [{}, *({name: as_arrays["ends"]} for name in HEADERS)]
    assert len({from_stream(X, X, 0.5, **given).identity for given in choices}) == 4


def test_a_clock_may_begin_anew_with_a_recording():
    clock = TABLE.groupby(TABLE["last"].shift(fill_value=False).cumsum()).cumcount()
    assert from_stream(TABLE.assign(time=clock), "x", **HEADERS).sensors == ("x", "y")
    with pytest.raises(ValueError, match=r"\['elapsed'\] .* may be times"):
        from_stream(TABLE.assign(elapsed=clock), "x", **HEADERS)
    with pytest.raises(ValueError, match=r"row 50 .* ends="):
        from_stream(TABLE.assign(time=clock), "x", 0.5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"row_discounts": None, "discounts": None}, "needs discounts"),
        ({"row_discounts": "rho"}, "row_discounts must be at most 1"),
        ({"row_discounts": np.ones(ROWS), "discounts": 1}, "no return is known"),
        ({"row_discounts": None, "discounts": 0.9}, "longest recording has 50 rows"),
        ({"ratios": "x"}, r"not be negative, but ratios\[10\]"),
        ({"ratios": np.ones(ROWS - 1)}, "ratios .* a row per observation"),
        ({"ratios": np.ones((ROWS, 3))}, "3 ratios and 2 discounts"),
        ({"ratios": TABLE.rho[::-1]}, "ratios must have the same index"),
        ({"ends": np.array([49, 84])}, "a flag for each row"),
        ({"ends": "moving"}, "true on the last row"),
        ({"discounts": "moving"}, "as row_discounts="),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        from_stream(TABLE, "x", **{"discounts": DISCOUNTS} | HEADERS | changes)


def test_rules_that_would_ignore_or_lack_the_policies_are_refused():
    naive = gtd.from_parts("naive", theta=lambda p, s, t, e: gtd.td_error(s.theta, t) * t.phi)
    with pytest.raises(ValueError, match=r"naive .* off-policy"):
        run(naive, {"alpha": 0.1}, STREAM, steps=9)
    with pytest.raises(ValueError, match=r"tree_backup .*target_prob"):
        run(gtd.tree_backup, {"alpha": 0.1, "lam": 0.5}, STREAM, steps=9)


@pytest.mark.slow
def test_a_saved_run_goes_on_at_its_next_step_and_reruns(tmp_path, x64):
    stream = from_stream(TABLE, ["x", "y"], DISCOUNTS, **HEADERS)
    options = {"seeds": 1, "steps": 58, "keep_state": True}
    gtd.save(sweep(gtd.td, stream, {"alpha": 0.1}, **options), tmp_path / "first.nc")
    first = gtd.load(tmp_path / "first.nc")
    second = sweep(gtd.td, stream, {"alpha": 0.1}, state=first, **options)
    np.testing.assert_allclose(second["state.theta"][0], td_by_hand(0.1, 0)[0], atol=1e-12)
    again = gtd.rerun(first, gtd.td, stream, progress=False)
    assert again.relative_return_error_mean.item() == first.relative_return_error_mean.item()


def test_a_sensors_unit_does_not_choose_the_setting_and_a_stuck_one_does_not_either():
    signals = np.column_stack([X, np.full(ROWS, 3.0)])
    options = {"seeds": 1, "steps": ROWS - 1}
    usual, other = (
        sweep(gtd.td, from_stream(X, signals * units, 0.5), {"alpha": [0.03, 0.3]}, **options)
        for units in ([1, 1, 1], [1, 1024, 1])
    )
    assert (usual.relative_return_error_mean == other.relative_return_error_mean).all()
    assert (usual.relative_return_error_mean < 1.5).all()
    assert "relative return error" in gtd.stats.table(gtd.stats.best(other))


def test_an_earlier_stream_keeps_its_record_and_its_results_mix_only_by_their_own_metric():
    stored = gtd.load(DATA / "format_3.nc")["stream"]
    _, stream, hyper = SWEEPS["stream"]
    recorded = record_of(stored).problems[0]
    assert stream.record.digest == recorded.digest
    assert stream.record.arguments == {"sensors": None, **recorded.arguments}
    fresh = sweep(gtd.td, stream, hyper, seeds=[7], steps=80, curve_points=3)
    with pytest.raises(ValueError, match="metrics"):
        gtd.merge([stored, fresh])


def test_a_discount_of_0_does_not_end_a_recording():
    t, _ = gtd.experience(STREAM, jax.random.key(0), steps=STREAM.steps)
    assert STEP_ROWS[np.asarray(t.ended)].tolist() == [48, 83, ROWS - 2]
