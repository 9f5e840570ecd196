import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax.problems import from_log
from tests.helpers import near, sweep

WALK = gtd.problems.random_walk(target=0.7)
OPTIONS = {"target": [[0.3, 0.7]] * 5, "features": np.eye(5), "discount": 1}


def record(steps, seed=0):
    t, ended = jax.device_get(gtd.experience(WALK, jax.random.key(seed), steps=steps))
    return {
        "observations": t.phi.argmax(axis=1),
        "actions": (t.rho > 1).astype(int),
        "rewards": t.reward + np.random.default_rng(seed).normal(0, 0.1, steps),
        "next_observations": t.next_phi.argmax(axis=1),
        "terminated": np.array(ended),
        "behaviour_prob": np.array(t.behaviour_prob),
    }


def evaluate(problem, seeds=100):
    return sweep(
        gtd.lstd, problem, {"ridge": 0.01}, seeds=seeds, episodes=problem.episodes, curve_points=0
    )


@pytest.mark.release
@pytest.mark.parametrize(
    "features", [np.eye(5), gtd.features.one_hot(5, 2)], ids=["state", "action"]
)
def test_intervals_cover_the_targets_value_and_are_as_wide_as_logs_differ(features):
    """The target's value is 0.85, and the logged returns average 0."""
    logs = [
        from_log(**record(4000, seed), **OPTIONS | {"features": features}) for seed in range(12)
    ]
    intervals = xr.concat([gtd.stats.value_interval(evaluate(log)) for log in logs], "log")
    covered = (intervals.low < WALK.start_value) & (intervals.high > WALK.start_value)
    assert covered.sum() >= 9  # with 95% coverage, fewer happens 2 times in 1,000
    assert (intervals.high - intervals.low).mean() == near(
        4 * intervals.estimate.std(ddof=1), rel=0.5
    )


@pytest.mark.slow
def test_a_million_transitions_give_good_held_out_errors():
    problem = from_log(**record(10**6), **OPTIONS)
    assert gtd.metrics.rmspbe(problem, np.zeros(5)) == near(
        gtd.metrics.rmspbe(WALK, np.zeros(5)), rel=0.03
    )
    result = sweep(gtd.td, problem, {"alpha": 0.002}, seeds=4, steps=10**5)
    assert result.value_final.mean() == near(WALK.start_value, abs=0.03)
    assert "estimated" in result.rmspbe.attrs


def test_seeds_resample_whole_episodes_and_never_the_held_out_ones():
    rows = np.arange(60)
    columns = {
        "observations": rows,
        "next_observations": rows + 1,
        "actions": 0 * rows,
        "rewards": rows,
    }
    ends = {"terminated": rows % 6 == 2, "truncated": rows % 6 == 5, "behaviour_prob": np.ones(60)}
    problem = from_log(
        **columns,
        **ends,
        target=lambda x: jnp.ones(1),
        features=lambda x: jnp.array([x, 1]),
        discount=0.9,
        reset_observations=False,
    )
    assert problem.episodes == 16
    resamples = []
    for seed in range(20):
        t, ended = gtd.experience(problem, jax.random.key(seed), steps=96)
        episodes = np.asarray(t.reward).reshape(2, 16, 3)
        assert (np.diff(episodes) == 1).all()
        assert ended.tolist() == [False, False, True] * 32
        np.testing.assert_array_equal(t.discount == 0, t.reward % 6 == 2)
        np.testing.assert_array_equal(episodes[0], episodes[1])
        resamples.append(frozenset(episodes[0, :, 0]))
    assert len(set(resamples)) > 15
    assert set().union(*resamples) == set(problem.first_rows)


def test_columns_mean_the_same_however_they_are_typed(tmp_path):
    columns = record(500)
    columns["rewards"] = np.round(64 * columns["rewards"]) / 64  # which any parser reads exactly
    pd.DataFrame(columns).astype(float).to_csv(tmp_path / "log.csv", index=False)
    frame = pd.read_csv(tmp_path / "log.csv").set_axis(range(900, 400, -1))
    lists = {name: column.tolist() for name, column in columns.items()}
    assert len({from_log(**table, **OPTIONS).identity for table in (columns, frame, lists)}) == 1


def altered(name, row, value):
    column = record(500)[name].astype(float)
    column[row] = value
    return {name: column}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: altered("rewards", 17, np.nan), r"rewards\[17\] is nan"),
        (lambda: altered("observations", 3, np.nan), r"observations\[3\] is nan"),
        (lambda: altered("behaviour_prob", 42, 0), r"behaviour_prob\[42\] is 0"),
        (lambda: altered("behaviour_prob", 42, 1), "row 42"),
        (lambda: altered("actions", 5, 0.37), r"continuous.*actions\[5\]"),
        (lambda: altered("actions", 5, 2), r"actions\[5\] is 2"),
        (lambda: {"rewards": np.zeros(499)}, "one length.*'rewards': 499"),
        (lambda: {"behaviour_prob": None}, "behaviour_prob is required"),
        (lambda: {"terminated": np.zeros(500)}, "neither terminated nor truncated"),
        (lambda: {"features": np.eye(4)}, "4 rows of features"),
        (lambda: {"features": lambda s: jnp.array([1 / s])}, "NaN or infinity in row"),
        (lambda: {"held_out": 1}, "held_out=1"),
    ],
)
def test_bad_logs_are_refused_with_the_row_or_the_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        from_log(**record(500) | OPTIONS | changes())


@pytest.mark.parametrize(
    ("algorithm", "metric", "message"),
    [
        (gtd.td, "rmsve", "belong to the behaviour"),
        (gtd.td, "episode_return", "belong to the behaviour"),
        (gtd.hybrid_gq, "value", "next_phi_behaviour"),
        (gtd.agents.q_learning, "value", "act in"),
    ],
)
def test_what_a_log_cannot_answer_is_refused(algorithm, metric, message):
    problem = from_log(**record(500), **OPTIONS | {"features": gtd.features.one_hot(5, 2)})
    with pytest.raises(ValueError, match=message):
        sweep(algorithm, problem, {"alpha": 0.1}, seeds=1, steps=5, metrics=metric)
