import functools
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax.engine.chunks import Task
from gtd_jax.ranking import budget, instability, scoring, suite
from gtd_jax.tracing.fingerprints import digest
from tests.helpers import near, sweep, user_algorithm

rank = functools.partial(gtd.rank, progress=False)
WALKS = [gtd.problems.random_walk(target=target) for target in (0.6, 0.7)]
FAMILIES = {"walks": WALKS, "baird": gtd.problems.baird()}
SMALL = {"problems": FAMILIES, "rivals": [gtd.td, gtd.hybrid_gq], "steps": 200}


@pytest.fixture(scope="module", autouse=True)
def shorter_long_runs():
    """No verdict here is close."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(instability, "_FEWEST_STEPS", 20_000)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranking")


@pytest.fixture(scope="module")
def ranking(folder):
    return rank(gtd.gtd2, checkpoint=folder, **SMALL)


def test_what_cannot_be_ranked_is_marked(ranking):
    assert ranking.algorithm.values.tolist() == ["gtd2", "td", "hybrid_gq"]
    assert ranking.status.values.tolist() == [["ranked", "no baseline"]] * 2 + [
        ["does not apply"] * 2
    ]
    assert (ranking.error_ratio.isnull() == (ranking.status != "ranked")).all()
    assert ranking.unstable[:2].values.tolist() == [[0, 0], [0, 1]]
    assert (ranking.stability[:2] == "sampled").all()


def test_an_edge_is_flagged_only_where_it_matters(ranking):
    assert not ranking.on_edge.sel(algorithm="td").any()  # on Baird, any tiny α does as well
    options = SMALL | {
        "problems": WALKS,
        "rivals": [],
        "hyper": {"alpha": gtd.log_uniform(1e-5, 0.01)},
    }
    narrow = rank(gtd.td, **options)
    assert narrow.on_edge == 1
    assert "†" in gtd.stats.table(narrow)


@pytest.mark.slow
def test_the_suite_scores_baird_against_gtd2_and_traces_only_with_traces():
    options = {"problems": ["baird", "traces"], "rivals": gtd.td, "steps": 200}
    ranking = rank(gtd.gtd, hyper={"eta": 1}, **options)
    assert ranking.baseline.values.tolist() == ["GTD2", "TD"]
    assert np.isfinite(ranking.error_ratio.sel(family="baird")).all()
    assert ranking.status.sel(family="traces").values.tolist() == ["does not apply", "ranked"]
    assert "λ = 0.8" in ranking.setting.sel(algorithm="td", family="traces").item()


def test_the_ratio_is_that_of_sweeps_by_hand(ranking):
    def errors(algorithm):
        settings = budget.settings_for(algorithm, {})
        result = sweep(
            algorithm, dict(enumerate(WALKS)), settings, seeds=100, steps=200, curve_points=0
        )
        means = result.rmspbe_mean.values.reshape(2, 256, 2, 50).mean(axis=-1)
        return means[[0, 1], means[..., 0].argmin(axis=1), 1]

    cell = ranking.sel(algorithm="gtd2", family="walks")
    assert cell.error_ratio == near(np.sqrt(np.prod(errors(gtd.gtd2) / errors(gtd.td))), rel=1e-4)
    assert 1 < cell.low < cell.error_ratio < cell.high
    assert ranking.error_ratio.sel(algorithm="td", family="walks") == 1


def test_every_learner_has_the_same_budget():
    for algorithm in (gtd.td, gtd.tdrc, gtd.lstd):
        assert len(budget.settings_for(algorithm, {})) == 256
    settings = budget.settings_for(gtd.tdc, {"lam": [0, 0.9], "eta": 1})
    assert len(settings) == 256
    assert {(setting["lam"], setting["eta"]) for setting in settings} == {(0, 1), (0.9, 1)}


@pytest.mark.slow
def test_a_checkpoint_reruns_only_what_was_edited_or_damaged(ranking, folder, monkeypatch):
    measured, measure = [], scoring._measured
    monkeypatch.setattr(
        scoring, "_measured", lambda study, *rest: measured.append(study) or measure(study, *rest)
    )
    xr.testing.assert_identical(rank(gtd.gtd2, checkpoint=folder, **SMALL), ranking)
    assert not measured
    next(folder.glob("*.nc")).write_bytes(b"damaged")
    xr.testing.assert_identical(rank(gtd.gtd2, checkpoint=folder, **SMALL), ranking)
    assert len(measured) == 1
    share = [1.0]
    mine = user_algorithm(lambda delta: share[0] * delta)
    ratios = []
    for share[0] in (1.0, 0.0):
        result = rank(mine, checkpoint=folder, **SMALL | {"problems": {"walks": WALKS}})
        ratios.append(result.error_ratio[0, 0])
    assert [study.algorithm.name for study in measured[1:]] == ["mine"] * 2
    assert ratios[1] > 1.5 * ratios[0]


def test_a_ranking_of_0_2_0_is_printed_and_drawn_with_its_marks():
    old = gtd.load(Path(__file__).with_name("ranking_0_2_0.nc"))
    assert gtd.stats.table(old).splitlines()[-1] == (
        "| baird | no baseline; error 8.43 †; 100% unstable (sampled) "
        "| no baseline; error 8.43 †; 100% unstable |"
    )
    assert "suite version 1" in gtd.stats.table(old)
    assert "100% unstable (sampled)" in [text.get_text() for text in gtd.plot.ranking(old).texts]


@pytest.mark.slow
def test_a_ranking_of_0_3_0_is_shown_as_it_was_and_never_beside_a_later_one():
    old = gtd.load(Path(__file__).with_name("ranking_0_3_0.nc"))
    header, _, row = gtd.stats.table(old).splitlines()
    assert header == "| Family (suite version 2) | TD | GTD2 |"
    assert row == "| baird (against GTD2) | 2.25 [2.09, 2.42]; 100% unstable | 1 [1, 1] |"
    assert "100% unstable" in [text.get_text() for text in gtd.plot.ranking(old).texts]
    new = rank(gtd.gtd2.alias("new"), problems=["baird"], rivals=[], steps=200)
    assert (new.suite_version, new.stability_test) == (3, 3)
    for show in gtd.stats.table, gtd.plot.ranking:
        with pytest.raises(ValueError, match="Rank all the rules again"):
            show(xr.concat([old, new], "algorithm", coords="minimal", compat="override"))


@pytest.mark.slow
def test_the_changing_family_is_a_run_on_a_task_and_then_on_its_reverse():
    problem = suite.standard()["changing"].problems[1]
    (changing,) = suite.ProblemSet([problem], 40, reverses=True).as_scored([problem])
    seen = {"reward": gtd.Metric(lambda params, state, t: t.reward, of_transition=True)}
    metrics = {"rmspbe": "rmspbe", "rmsve": "rmsve", "weights": "weights"} | seen
    plain, changed = (
        sweep(gtd.td, task, {"alpha": 0.1}, seeds=1, steps=40, metrics=metrics).isel(seed=0)
        for task in (problem, changing)
    )
    signs = np.where(changed.step <= 20, 1, -1)
    np.testing.assert_array_equal(changed.reward, signs * plain.reward)
    mirrored = signs[:, None] * changed.weights.transpose("step", ...).values
    for error in gtd.metrics.rmspbe, gtd.metrics.rmsve:
        expected = [error(problem, theta) for theta in mirrored]
        np.testing.assert_allclose(changed[error.__name__], expected, rtol=1e-5)


def test_td_diverges_on_the_diverging_family_which_has_rewards():
    for problem in suite.standard()["diverging"].problems:
        outcomes, phi = problem.outcomes, problem.features
        chances = problem.target.probability[..., None] * outcomes.probability
        ahead = np.einsum("sak,sakn->sn", chances * outcomes.discount, phi[outcomes.successor])
        assert np.linalg.eigvals(phi.T * problem.visitation @ (phi - ahead)).real.min() < -0.02
        assert np.abs(problem.td_fixed_point).max() > 0.1


def test_a_checkpoint_serves_no_verdict_of_another_test(ranking, folder, monkeypatch):
    def measure(*arguments):
        raise LookupError("measured again")

    monkeypatch.setattr(scoring, "_measured", measure)
    rank(gtd.gtd2, checkpoint=folder, **SMALL)
    monkeypatch.setattr(instability, "VERSION", instability.VERSION + 1)
    with pytest.raises(LookupError, match="measured again"):
        rank(gtd.gtd2, checkpoint=folder, **SMALL)


def test_an_error_in_the_rule_reaches_the_caller():
    def theta(params, state, t, e):
        raise ValueError("a slip of mine")

    with pytest.raises(ValueError, match="a slip of mine"):
        rank(gtd.from_parts("faulty", theta=theta), **SMALL | {"rivals": []})


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["tuning", "long runs"])
def test_an_interrupt_ends_every_thread(stage, monkeypatch):
    work, first_call = Task.run, threading.Lock()

    def interrupting(task, *arguments):
        if task.work.length >= 10**8 and first_call.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return work(task, *arguments)

    monkeypatch.setattr(Task, "run", interrupting)
    monkeypatch.setattr(instability, "_FEWEST_STEPS", 2**30)
    before, handler = set(threading.enumerate()), signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            rank(gtd.td, problems=WALKS, rivals=[], steps=10**8 if stage == "tuning" else 200)
    finally:
        signal.signal(signal.SIGINT, handler)
    for thread in set(threading.enumerate()) - before:
        if thread.is_alive():  # the interrupt may have come while it was being started
            thread.join(30)
        assert not thread.is_alive()


def test_a_ranking_is_printed_drawn_and_saved(ranking, tmp_path):
    lines = gtd.stats.table(ranking).splitlines()
    assert lines[0] == "| Family | GTD2 | TD | Hybrid-GQ |"
    assert lines[2].endswith("| 1 [1, 1] | does not apply |")
    assert "no baseline; error 8.23; 100% unstable" in lines[3]
    assert r"100\% unstable" in gtd.stats.table(ranking.sel(algorithm="td"), format="latex")
    assert "100% unstable" in [text.get_text() for text in gtd.plot.ranking(ranking).texts]
    gtd.save(ranking, tmp_path / "ranking.nc")
    assert gtd.stats.table(gtd.load(tmp_path / "ranking.nc")).splitlines() == lines


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        (gtd.agents.qrc, {}, "sweep the agent"),
        (gtd.tdc.alias("td"), {}, "both named 'td'"),
        (gtd.td, {"hyper": {"alfa": 1}}, "unknown hyper-parameter"),
        (gtd.td, {"metric": "value"}, "needs an error"),
        (gtd.td, {"problems": ["bayrd"]}, "unknown family"),
        (gtd.ab, {"problems": WALKS, "rivals": [], "steps": 200}, "does not apply"),
        (gtd.from_parts("own", theta=abs, hyper={"mix": gtd.Hyper()}), {}, "no default for mix"),
    ],
)
def test_bad_input_is_refused(algorithm, options, message):
    with pytest.raises(ValueError, match=message):
        rank(algorithm, **options)


def test_the_suite_changes_only_with_its_version():
    families = suite.standard() | suite.average_reward()
    sizes = {
        name: (len(family.problems), family.steps, family.seeds)
        for name, family in families.items()
    }
    rewards = [
        np.float32(p.outcomes.reward) for family in families.values() for p in family.problems
    ]
    suite_digest = digest([np.bytes_(repr([sizes, suite.BUDGET, suite.SPACE])), rewards])
    assert (suite.VERSION, suite_digest) == (3, "afde263d395c6a6a")
