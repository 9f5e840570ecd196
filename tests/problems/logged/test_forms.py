"""Tables and columns as people have them give the log that clean ones do."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import gtd_jax as gtd
from gtd_jax.learner.sparse import densify
from gtd_jax.problems import from_log
from tests.helpers import near, run

STAGE = np.tile([0, 1], 10)  # two steps an episode; the second pays 1
CLEAN = {
    "observations": STAGE,
    "actions": 0 * STAGE,
    "rewards": STAGE,
    "next_observations": np.ones(20, int),
    "terminated": STAGE == 1,
    "behaviour_prob": np.ones(20),
}
OPTIONS = {"target": [[1.0]] * 2, "features": np.eye(2), "discount": 0.5}
HEADER = "Episode, OBSERVATIONS,Actions , Rewards,Next  Observations,terminated,Behaviour-Prob,"


def csv(header=HEADER, damage=None, **options):
    lines = [
        f"e{i // 2}, {s}, 0, {s}.0,{' ' if s else 1}, {bool(s)}, 1," for i, s in enumerate(STAGE)
    ]
    lines[5:5] = [",,,,,,,", " , , , , , , , "]
    if damage:
        lines[13] = lines[13].replace("1.0", damage)
    return pd.read_csv(io.StringIO("\n".join([header, *lines, ",,,,,,,"])), **options)


def stream(log):
    return densify(gtd.experience(log, jax.random.key(0), steps=4)[0])


@pytest.mark.parametrize(
    "table",
    [
        csv,
        lambda: csv(dtype=str),
        lambda: csv().convert_dtypes(),
        lambda: csv().to_dict("records"),
        lambda: pd.DataFrame(CLEAN).to_records(),
        lambda: CLEAN | {"next_observations": [1, None] * 10, "next_actions": STAGE},
        lambda: CLEAN | {"next_observations": [1, -1] * 10, "behaviour_prob": 1},
    ],
)
def test_tables(table):
    assert from_log(table(), **OPTIONS).identity == from_log(**CLEAN, **OPTIONS).identity


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: from_log(csv(HEADER.replace("Rewards", "Reward")), **OPTIONS),
            "' Reward' is nearly 'rewards'",
        ),
        (lambda: from_log(csv(HEADER + "Truncation"), **OPTIONS), "'Truncation' is nearly"),
        (lambda: from_log(csv(HEADER + "rewards"), **OPTIONS), "rewards is given twice"),
        (lambda: from_log(csv(), rewards=STAGE, **OPTIONS), "rewards is given twice"),
        (
            lambda: from_log(csv(HEADER.replace("terminated", "done")), **OPTIONS),
            "lacks the column terminated",
        ),
        (lambda: from_log(csv(damage="n.a."), **OPTIONS), "rewards.*row 13 holds ' n.a.'"),
        (lambda: from_log(csv(damage=" "), **OPTIONS), r"rewards\[13\]"),
        (lambda: from_log(csv(damage="inf"), **OPTIONS), r"rewards\[13\] is inf"),
        (lambda: from_log(csv(damage="(-2.5)"), **OPTIONS), r"rewards.*row 13.*\(-2.5\)"),
        (lambda: from_log(csv(sep=";"), **OPTIONS), "headers are .*Episode, OBS.*sep="),
        (lambda: from_log(CLEAN | {"observations": ["(1)"] * 20}, discount=1), r"holds '\(1\)'"),
        (lambda: from_log("log.csv", **OPTIONS), "read_csv"),
        (lambda: from_log(CLEAN, truncated=True, **OPTIONS), "starts="),
        (
            lambda: from_log(CLEAN, **OPTIONS | {"features": gtd.features.state_aggregation([0])}),
            "row 0.*groups",
        ),
        (lambda: from_log(CLEAN, features=np.eye(2)[:, None], discount=1), "without a target"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def in_numpy(position):
    return np.eye(2)[np.digitize(position, [1.0])]


@pytest.mark.parametrize(
    ("observations", "next_observations", "features"),
    [
        (STAGE + 0.5, STAGE + 1.5, in_numpy),
        (STAGE * 1e5, np.full(20, 1e5), lambda x: jnp.array([1 - x * x / 1e10, x / 1e5])),
        (STAGE * 1.0, STAGE + 1.0, lambda state: jnp.eye(2)[state]),
        (STAGE * 1.0, STAGE + 1.0, gtd.features.state_aggregation([0, 1])),
        ([f"[{1 - s}. {s}.]" for s in STAGE], ["[0, 1]", ""] * 10, lambda x: x),
        (list(np.eye(2)[STAGE]), [np.eye(2)[1], None] * 10, lambda x: x),
        (
            {"a": 1 - STAGE, "b": STAGE},
            {"a": [0, np.nan] * 10, "b": np.ones(20)},
            lambda x: [x["a"], x["b"]],
        ),
        ([{"s": s} for s in STAGE], [{"s": 1}, None] * 10, lambda x: in_numpy(x["s"])),
    ],
    ids=["numpy", "whole floats", "index", "groups", "text", "vectors", "dict", "dicts"],
)
def test_observations(observations, next_observations, features):
    columns = CLEAN | {"observations": observations, "next_observations": next_observations}
    t = stream(from_log(**columns, **OPTIONS | {"features": features, "target": lambda x: [1.0]}))
    np.testing.assert_allclose(t.phi, np.eye(2)[STAGE[:4]], atol=1e-6)
    np.testing.assert_allclose(t.discount[:, None] * t.next_phi, [[0, 0.5], [0, 0]] * 2, atol=1e-6)


def test_without_a_target_the_value_is_that_of_the_logging_policy():
    log = from_log(**CLEAN | {"behaviour_prob": None}, features=np.eye(2), discount=0.5)
    assert run(gtd.lstd, {"ridge": 1e-4}, log, steps=20).final["value"] == near(0.5, rel=1e-3)


def test_the_rows_of_an_auto_reset_are_no_experience():
    phase = np.tile([0, 1, 2], 10)[:-1]
    columns = {"observations": phase, "next_observations": (phase + 1) % 3, "actions": 0 * phase}
    columns |= {"rewards": phase == 1, "terminated": phase == 1}
    options = {"features": np.eye(3), "discount": 0.5}
    with pytest.raises(ValueError, match=r"row 2.*reset_rows=True"):
        from_log(columns, **options)
    cut_short = pd.DataFrame(columns)[:-1].assign(truncated=np.arange(28) == 27)
    with pytest.raises(ValueError, match="before you join"):
        from_log(pd.concat([cut_short] * 3), **options)
    real = from_log(pd.DataFrame(columns)[phase < 2], **options)
    assert from_log(columns, reset_rows=True, **options).identity == real.identity
    assert from_log(columns, reset_rows=False, **options).identity != real.identity
    same_step = CLEAN | {"next_observations": 1 - STAGE}  # its terminal rows show the next start
    assert from_log(same_step, **OPTIONS).episodes == 8


def test_the_row_of_a_reset_may_hold_anything():
    observations = np.tile([0, 1, np.nan], 10)
    columns = {
        "observations": observations,
        "next_observations": np.roll(observations, -1),
        "actions": [0] * 30,
    }
    columns |= {
        "rewards": observations == 1,
        "terminated": observations == 1,
        "behaviour_prob": 1 + 0 * observations,
    }
    log = from_log(columns, reset_rows=True, **OPTIONS)
    assert log.identity == from_log(CLEAN, **OPTIONS).identity


@pytest.mark.parametrize(
    ("text", "reward"), [("(2.50)", -2.5), ("\N{MINUS SIGN}3", -3), ("np.float32(4.0)", 4)]
)
def test_rewards_as_they_are_printed(text, reward):
    assert from_log(csv(damage=text), **OPTIONS).rows.reward[11] == reward


@pytest.mark.parametrize(
    "written",
    [
        tuple,
        lambda x: list(np.float32(x)),
        lambda x: list(x == 1),
        lambda x: repr(np.uint8(x)),
        lambda x: repr(jnp.asarray(x)),
        lambda x: x[None, :, None],
        lambda x: (x[:1], x[1:]),
    ],
)
def test_arrays_as_they_are_printed(written):
    cells = [written(row) for row in np.eye(2, dtype=int)[STAGE]]
    frame = pd.DataFrame(CLEAN | {"observations": cells, "next_observations": [cells[1]] * 20})
    log = from_log(pd.read_csv(io.StringIO(frame.to_csv())), discount=0.5, held_out=0)
    np.testing.assert_array_equal(log.rows.observation.reshape(20, 2), np.eye(2)[STAGE])


def wandering(rounded, resets):
    """A walk in the plane that is truncated every ten steps, and perhaps put back at 0 then."""
    moves = np.random.default_rng(0).uniform(-1.4, 1.4, (60, 10, 2))
    moves = np.rint(moves) if rounded else moves
    next_observations = (moves.cumsum(1) if resets else moves.reshape(-1, 2).cumsum(0)).reshape(
        -1, 2
    )
    truncated = np.arange(600) % 10 == 9
    next_observations[truncated & resets] = 0
    columns = {
        "observations": np.r_[[[0, 0]], next_observations[:-1]],
        "next_observations": next_observations,
    }
    idle = dict.fromkeys(["actions", "terminated"], np.zeros(600))
    return columns | idle | {"rewards": np.ones(600), "truncated": truncated}


@pytest.mark.parametrize("rounded", [False, True])
def test_a_log_must_say_whether_its_truncations_lead_to_a_reset_or_cut_a_stream(rounded):
    options = {"discount": 0.5, "held_out": 0}
    for resets in False, True:
        columns = wandering(rounded, resets)
        with pytest.raises(ValueError, match=r"reset_observations=False.*reset_observations=True"):
            from_log(columns, **options)
    assert len(from_log(columns, reset_observations=False, **options).rows.reward) == 600
    shorter = {name: column[~columns["truncated"]] for name, column in columns.items()}
    expected = from_log(shorter | {"truncated": np.arange(540) % 9 == 8}, **options)
    assert from_log(columns, reset_observations=True, **options).identity == expected.identity


def hopping(episodes, resets):
    """Episodes of five steps from state 0, in which any state can follow any other."""
    visited = np.random.default_rng(episodes).integers(3, size=(episodes, 6))
    visited[:, 0] = 0
    visited[:, 5] *= not resets
    columns = {"observations": visited[:, :5].ravel(), "next_observations": visited[:, 1:].ravel()}
    columns |= {"actions": 0, "rewards": 1, "terminated": False}
    return pd.DataFrame(columns).assign(truncated=lambda log: log.index % 5 == 4)


def test_a_log_that_shows_its_real_last_observations_need_not_say_so():
    options = {"features": np.eye(3), "discount": 0.5}
    real = hopping(40, resets=False)
    declared = from_log(real, reset_observations=False, **options)
    assert from_log(real, **options).identity == declared.identity
    resetting = hopping(40, resets=True)
    cut_short = resetting[: resetting.query("next_observations > 0").index[-1] + 1].copy()
    cut_short.loc[cut_short.index[-1], "truncated"] = True
    for log in resetting, pd.concat([cut_short, resetting]):
        with pytest.raises(ValueError, match="reset_observations=True"):
            from_log(log, **options)


def test_nothing_need_be_said_where_the_answer_cannot_matter():
    cycle = CLEAN | {"next_observations": 1 - STAGE, "terminated": 0 * STAGE, "rewards": 1 + STAGE}
    assert from_log(cycle, truncated=np.arange(20) % 4 == 3, **OPTIONS).episodes == 4
    assert from_log(cycle, truncated=True, starts=[0], **OPTIONS).episodes == 16


def test_reset_rows_are_refused_however_near_to_a_start_the_episodes_end():
    visited = np.array([4, 7, 3, 0, 7, 5, 8, 7, 3, 0, 7, 5])  # episodes end in 3 and 5
    last = np.isin(visited[1:], [3, 5])
    columns = {"observations": visited[:-1], "next_observations": visited[1:], "terminated": last}
    with pytest.raises(ValueError, match="reset_rows=True"):
        from_log(columns, actions=0 * last, rewards=last, features=np.eye(9), discount=0.5)


def test_a_function_keeps_whole_floats_unless_it_needs_an_index():
    columns = CLEAN | {"observations": np.eye(2)[STAGE], "next_observations": [[0, 1]] * 20}
    log = from_log(columns, features=lambda x: x.at[0].set(0.5), discount=0.5)
    np.testing.assert_array_equal(stream(log).phi[:2], [[0.5, 0], [0.5, 1]])
    log = from_log(
        CLEAN | {"observations": 1.0 * STAGE}, features=lambda s: np.eye(2)[s], discount=0.5
    )
    np.testing.assert_array_equal(stream(log).phi[:2], np.eye(2))
    with pytest.raises(KeyError, match="speed"):
        from_log(CLEAN, features=lambda x: {}["speed"], discount=0.5)
