import io
import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import gtd_jax as gtd
from gtd_jax import stats
from gtd_jax.problems import from_stream
from tests.helpers import run, sweep

ROWS, DISCOUNTS = 200, np.array([0, 0.5, 0.8])
SENSORS = np.sin(np.arange(ROWS)[:, None] / [3, 5, 7] + [0, 1, 2]).astype(np.float32)
STREAM = from_stream(SENSORS, SENSORS, DISCOUNTS)
KNOWN = ROWS - 31  # 0.8³¹ is just below a thousandth
ONCE = {"seeds": 1, "steps": ROWS - 1}


def true_returns(cumulants, discounts):
    returns = np.zeros(np.broadcast_shapes(cumulants.shape, np.shape(discounts)))
    for row in reversed(range(len(cumulants) - 1)):
        returns[row] = cumulants[row + 1] + discounts * returns[row + 1]
    return returns


def td_by_hand(alpha=0.1):
    theta, predictions = np.zeros((3, 3)), []
    for x, following in itertools.pairwise(SENSORS):
        predictions.append(theta @ x)
        theta = theta + alpha * np.outer(following + DISCOUNTS * (theta @ following) - theta @ x, x)
    return theta, np.array(predictions)


def frame():
    table = pd.DataFrame(SENSORS, columns=["light", "heat", "$load_"])
    return table.set_index(pd.date_range("2026-01-01", periods=ROWS, freq="s"))


def test_a_step_pays_the_next_rows_cumulant_and_the_last_one_is_truncated():
    t, ended = gtd.experience(STREAM, jax.random.key(0), steps=STREAM.steps)
    np.testing.assert_array_equal(t.phi, SENSORS[:-1])
    np.testing.assert_array_equal(t.next_phi, SENSORS[1:])
    np.testing.assert_array_equal(t.reward, SENSORS[1:])
    assert np.flatnonzero(ended).tolist() == np.flatnonzero(t.truncated).tolist() == [ROWS - 2]


@pytest.mark.parametrize("shape", [(), (1,), (2,)])
@pytest.mark.parametrize("discounts", [0, 0.999, [0.3, 0.99]])
def test_returns_are_the_discounted_sums_that_followed(shape, discounts):
    signal = np.random.default_rng(0).normal(size=(20_000, *shape)).astype(np.float32)
    returns = from_stream(signal, signal, discounts).returns
    expected = true_returns(signal.reshape(len(signal), -1), np.array(discounts))
    np.testing.assert_allclose(
        returns.reshape(len(returns), -1), expected[: len(returns)], atol=1e-4
    )
    assert np.max(discounts) ** (len(signal) - len(returns)) <= 1e-3


@pytest.mark.parametrize("length", [{"steps": ROWS - 1}, {"episodes": 1}])
def test_a_horde_learns_and_is_scored_as_by_hand(length):
    metrics = ["return_error", "rmsve", "predictions"]
    options = {"metrics": metrics, "weights": True, "curve_points": "all", **length}
    result = sweep(gtd.td, STREAM, {"alpha": 0.1}, seeds=1, **options).squeeze("seed")
    (theta, predictions), returns = td_by_hand(), true_returns(SENSORS, DISCOUNTS)[:KNOWN]
    np.testing.assert_allclose(result.theta, theta, atol=1e-5)
    squares = ((predictions[:KNOWN] - returns) ** 2).mean(axis=1)
    assert result.return_error_mean == pytest.approx(np.sqrt(squares.mean()), rel=1e-5)
    rmsve = np.sqrt(((SENSORS[:KNOWN] @ theta.T - returns) ** 2).mean(axis=0)).mean()
    assert result.rmsve_final == pytest.approx(rmsve, rel=1e-5)
    assert float(gtd.metrics.rmsve(STREAM, theta)) == pytest.approx(rmsve, rel=1e-5)
    if "steps" in length:
        np.testing.assert_allclose(result.predictions, predictions, atol=1e-5)
        np.testing.assert_allclose(result.return_error[:KNOWN], np.sqrt(squares), atol=1e-5)
        assert (result.return_error[KNOWN:] == result.return_error[KNOWN - 1]).all()


def test_a_stage_goes_on_in_its_own_stream_and_starts_another_at_the_top(tmp_path):
    options = {"seeds": 1, "keep_state": True, "weights": True}
    gtd.save(sweep(gtd.td, STREAM, {"alpha": 0.1}, steps=99, **options), tmp_path / "first.nc")
    first = gtd.load(tmp_path / "first.nc")
    second = sweep(gtd.td, STREAM, {"alpha": 0.1}, steps=100, state=first, **options)
    np.testing.assert_allclose(second.theta[0], td_by_hand()[0], atol=1e-5)
    alone = run(gtd.td, {"alpha": 0.1}, STREAM, steps=100, state=first)
    np.testing.assert_allclose(alone.state.theta, second.theta[0], atol=1e-5)
    other = from_stream(SENSORS[::-1], SENSORS[::-1], DISCOUNTS)
    later = run(gtd.td, {"alpha": 0}, other, steps=100, state=first, metrics="predictions")
    expected = SENSORS[::-1][:100] @ first.theta[0].values.T
    np.testing.assert_allclose(later.metrics["predictions"], expected, atol=1e-5)


def test_seeds_that_are_one_run_give_no_interval():
    results = sweep([gtd.td, gtd.tdc], STREAM, {"alpha": 0.1}, seeds=5, steps=99)
    interval = stats.interval(results["td"], bounds=(0, 10))
    assert (interval.low, interval.high) == (-np.inf, np.inf)
    difference = stats.compare(results["td"], results["tdc"])
    assert difference.estimate != 0
    assert difference.sign == 0
    assert "[" not in stats.table(results)
    assert not gtd.plot.learning_curves(results).collections


def test_a_network_learns_one_prediction_and_its_seeds_differ():
    stream, learner = from_stream(SENSORS, SENSORS[:, 0], 0.5), gtd.deep.td(gtd.networks.mlp([8]))
    metrics = ["return_error", "rmsve"]
    result = sweep(learner, stream, {"alpha": 0.02}, seeds=4, episodes=5, metrics=metrics)
    assert (result.rmsve_final < 0.7 * result.rmsve.sel(episode=1) + 0.2).all()
    assert (result.return_error.sel(episode=5) < result.return_error.sel(episode=1)).all()
    assert np.isfinite(stats.interval(result).high)


def test_hashed_tiles_learn_what_linear_features_cannot():
    signal = np.tile(SENSORS[:, :1], (10, 1))
    tiles = gtd.features.hashed_tile_coding([-1], [1], size=512)
    coded, raw = (
        from_stream(signal, np.roll(signal, 1) ** 2, 0, features=f) for f in (tiles, None)
    )
    options = {"seeds": 1, "episodes": 1, "metrics": "rmsve"}
    errors = [sweep(gtd.tdrc, p, {"alpha": 0.03}, **options).rmsve_final for p in (coded, raw)]
    assert errors[0] < 0.2 * errors[1]


def test_a_table_as_people_write_it_is_the_same_stream():
    dated = frame().rename_axis("Timestamp").reset_index()
    as_text = pd.read_csv(io.StringIO(dated.to_csv(index=False)), dtype=str)
    names = list(frame().columns)
    for stream in (
        from_stream(frame(), frame(), DISCOUNTS),
        from_stream(dated, names, DISCOUNTS),
        from_stream(as_text, names, DISCOUNTS),
        from_stream(frame().assign(t=range(ROWS)).convert_dtypes(), names, DISCOUNTS, times="t"),
        from_stream(SENSORS.tolist(), jnp.asarray(SENSORS), DISCOUNTS.tolist()),
    ):
        assert stream.identity == STREAM.identity
    assert from_stream(SENSORS, SENSORS[::-1], DISCOUNTS).identity != STREAM.identity


def with_cell(value):
    table = frame().astype(object if isinstance(value, str) else float)
    table.iloc[17, 1] = value
    return table


@pytest.mark.parametrize(
    ("observations", "changes", "message"),
    [
        (with_cell(np.nan), {}, r"row 17 \(2026-01-01 00:00:17\), column 'heat' holds nan"),
        (with_cell("n/a"), {}, "row 17 .*column 'heat' holds 'n/a'"),
        (with_cell(1e300), {}, "float32, but row 17"),
        (SENSORS, {"cumulants": with_cell(np.inf).values}, "cumulants .* row 17, column 1"),
        (frame().iloc[[0, 1, 3, 2, *range(4, ROWS)]], {}, "row 3 of the index"),
        (frame().assign(time=[0, 5, 4, *range(9, ROWS + 6)]), {}, "row 2 of the column 'time'"),
        (SENSORS, {"times": ["2026-01-01"] * 9 + [None] * (ROWS - 9)}, "row 9 of times"),
        (frame(), {"cumulants": "lihgt"}, "light"),
        (frame(), {"cumulants": frame().light[::-1]}, "same index"),
        (SENSORS, {"cumulants": SENSORS[1:]}, "a row per observation"),
        (SENSORS, {"cumulants": SENSORS, "discounts": [0.5, 0.9]}, "3 cumulants and 2 discounts"),
        (SENSORS, {"discounts": 1}, "below 1"),
        (SENSORS, {"discounts": 0.99}, "only known after 688"),
        (SENSORS, {"features": lambda x: 1 / x}, "infinity in row 0"),
    ],
)
def test_bad_input_is_named(observations, changes, message):
    with pytest.raises(ValueError, match=message):
        from_stream(observations, **{"cumulants": SENSORS[:, 0], "discounts": 0.5} | changes)


def test_what_does_not_apply_is_refused():
    with pytest.raises(ValueError, match="steps=199 for one pass"):
        sweep(gtd.td, STREAM, {"alpha": 0.1}, seeds=1, steps=ROWS)
    with pytest.raises(ValueError, match="no model"):
        sweep(gtd.td, STREAM, {"alpha": 0.1}, **ONCE, metrics="rmspbe")
    with pytest.raises(ValueError, match="from_stream"):
        sweep(gtd.td, gtd.problems.boyan_chain(), {"alpha": 0.1}, **ONCE, metrics="return_error")


def test_a_diverged_run_scores_infinity_and_a_result_reruns():
    result = sweep(gtd.td, STREAM, {"alpha": [0.1, 50]}, **ONCE)
    assert np.isinf(result.return_error_mean).values.ravel().tolist() == [False, True]
    again = gtd.rerun(stats.best(result), gtd.td, STREAM, seeds=1)
    assert again.return_error_mean.item() == pytest.approx(result.return_error_mean[0].item())


def test_the_plot_lines_predictions_up_with_their_returns():
    stream = from_stream(frame(), frame(), DISCOUNTS)
    result = sweep(
        gtd.td, stream, {"alpha": 0.1}, seeds=1, steps=100, metrics="predictions", curve_points=51
    )
    ax = gtd.plot.predictions(result.sel(step=slice(11, None)), stream, entry=2)
    assert ax.get_ylabel() == r"\$load_, γ = 0.8"
    for line, rows in zip(ax.lines, [true_returns(SENSORS, 0.8), td_by_hand()[1]], strict=True):
        np.testing.assert_array_equal(line.get_xdata(), np.arange(10.5, 100, 2))
        np.testing.assert_allclose(
            line.get_ydata(), rows[10:100, 2].reshape(-1, 2).mean(1), atol=1e-5
        )
    with pytest.raises(ValueError, match="not from this stream"):
        gtd.plot.predictions(result, from_stream(SENSORS, -SENSORS, DISCOUNTS))


def test_a_sweep_does_not_copy_the_rows():
    rows = np.ones((200_000, 20), np.float32)
    stream = from_stream(rows, rows, 0.5)
    sweep(gtd.td, stream, {"alpha": [0.01, 0.02]}, seeds=1, steps=10)  # compiles
    tracemalloc.start()
    sweep(gtd.td, stream, {"alpha": [0.01, 0.02]}, seeds=1, steps=10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 4


def test_hashed_tiles_match_plain_ones_where_nothing_collides():
    low, high = [-1, -1, -1], [1, 1, 1]
    hashed = gtd.features.hashed_tile_coding(low, high, size=2**24, groups=[[0, 2], 1])
    pair, single = (gtd.features.tile_coding(low[:n], high[:n]) for n in (2, 1))

    def shared(features, points):
        indices = np.asarray(jax.vmap(features)(points).indices)
        return (indices[:, None, :, None] == indices[None, :, None, :]).sum(axis=(2, 3))

    expected = shared(pair, SENSORS[:, ::2]) + shared(single, SENSORS[:, 1:2])
    np.testing.assert_array_equal(shared(hashed, SENSORS), expected)


@pytest.mark.parametrize("hyper", [{"alpha": 0.01}, {"alpha": [0.01, 0.02, 0.03], "lam": 0.5}])
@pytest.mark.slow
def test_a_wide_horde_on_hashed_tiles_sweeps_as_it_runs(hyper):
    tiles = gtd.features.hashed_tile_coding([-1] * 3, [1] * 3, size=40)  # with many collisions
    stream = from_stream(SENSORS, SENSORS[:, 0], np.linspace(0, 0.8, 21), features=tiles)
    result = sweep(gtd.tdc, stream, hyper, **ONCE, weights=True)
    alone = run(gtd.tdc, hyper | {"alpha": 0.01}, stream, steps=ROWS - 1)
    np.testing.assert_allclose(
        result.theta.values.reshape(-1, 21, 40)[0], alone.state.theta, atol=1e-5
    )


def test_flags_as_text_are_numbers_and_rules_that_read_probabilities_run():
    stream = from_stream(pd.DataFrame({"on": ["True", " false"] * 50}), "on", 0.5)
    assert stream.observations[:2].tolist() == [[1], [0]]
    cut, whole = (
        run(a, {"alpha": 0.1, "lam": 0.5}, stream, steps=50) for a in (gtd.tree_backup, gtd.td)
    )
    np.testing.assert_allclose(cut.state.theta, whole.state.theta, rtol=1e-5)
