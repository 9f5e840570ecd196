import importlib
import re

import numpy as np
import optax
import pytest
import xarray as xr

import gtd_jax as gtd
from experiments import collision, off_policy_study, target_period, tdrc, thesis_claims
from tests.helpers import ROOT, near, sweep

FIGURES = {
    "thesis": 12,
    "boyan": 1,
    "baird": 2,
    "tdrc": 2,
    "collision": 3,
    "rooms": 4,
    "leaderboard": 1,
    "own_rules": 2,
    "mountain_car": 1,
    "frozen_lake": 1,
    "deep_control": 2,
    "layer_norm": 1,
    "target_period": 1,
    "breakout": 1,
    "critics": 1,
    "memory": 1,
    "gradient_ppo": 1,
    "benchmark": 0,
}


@pytest.mark.release
@pytest.mark.parametrize(("name", "figures"), FIGURES.items())
def test_the_quick_version_writes_its_report(name, figures, tmp_path):
    if name in (
        "mountain_car",
        "deep_control",
        "layer_norm",
        "target_period",
        "breakout",
        "memory",
        "gradient_ppo",
    ):
        pytest.importorskip("gymnax")
    importlib.import_module(f"experiments.{name}").main(["--quick", "--out", str(tmp_path)])
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    shown = re.findall(r"\((\w+\.png)\)", report)
    assert sorted(shown) == sorted(path.name for path in tmp_path.glob("*.png"))
    assert len(shown) == figures
    assert "| --- |" in report
    assert not re.search(r"\bnan\b", report)


@pytest.mark.parametrize(
    ("shifts", "verdict"),
    [
        ([-1, -1], "Holds"),
        ([-1, 0], "Holds where decided"),
        ([-1, 1], "Fails in part"),
        ([0, np.inf], "Fails"),
        ([0, 0], "Undecided"),
    ],
)
def test_verdicts_follow_the_numbers(shifts, verdict):
    b = xr.DataArray(np.full((2, 20), 5.0), {"alpha": [1, 2], "seed": range(20)})
    a = b + np.array(shifts)[:, None] + 0.1 * (-1) ** np.arange(20)
    assert thesis_claims.verdict(thesis_claims.lower("A vs B", a, b)) == verdict


@pytest.mark.parametrize(
    ("problems", "chosen"),
    [
        ([[9, 5, 7, 6]], 100),  # period 1 is best, but no target network
        ([[5, 9, 8.5, 5], [5, 9, 8.5, 5], [5, 1, 9, 5]], 10),  # seldom behind, though by much
        ([[5, 9, 5, 8], [5, 5, 5, 9], [5, 9, 5, 5], [5, 5, 5, 9]], 1000),  # a tie, and less short
    ],
)
def test_the_target_period_follows_the_rule(problems, chosen):
    def result(period, mean):
        noise = np.random.default_rng(period).normal(0, 0.01, 20)
        return xr.DataArray(mean + noise, {"seed": range(20)})

    scored = {
        str(i): {p: result(p, mean) for p, mean in zip(target_period.PERIODS, means, strict=True)}
        for i, means in enumerate(problems)
    }
    assert target_period.choice(scored) == chosen


def test_dqn_defaults_to_the_period_that_the_stored_report_picks():
    report = (ROOT / "docs/results/target_period/report.md").read_text(encoding="utf-8")
    period = gtd.deep.dqn(gtd.networks.linear()).params(alpha=1).target_period
    assert f"picks a period of {period:,.0f}.**" in report


@pytest.mark.release
@pytest.mark.parametrize("name", tdrc.PUBLISHED)
def test_the_bars_of_the_tdrc_paper(name):
    """With its Adagrad. The bars were read to about ±0.03, and 200 runs add 0.02 of noise."""
    problem, steps = tdrc.PROBLEMS[name]

    def error(algorithm):
        hyper = {"alpha": tdrc.ALPHAS} | tdrc.ETAS.get(algorithm.label, {})
        adagrad = gtd.with_optimizer(algorithm, optax.adagrad, initial_accumulator_value=0.0)
        result = sweep(adagrad, problem, hyper, seeds=400, steps=steps, curve_points=0)
        return gtd.stats.held_out(result).rmspbe_mean.mean().item()

    errors = {algorithm.label: error(algorithm) for algorithm in tdrc.ALGORITHMS}
    ratios = {label: errors[label] / errors["TDRC"] for label in tdrc.PUBLISHED[name]}
    assert ratios == pytest.approx(tdrc.PUBLISHED[name], abs=0.05)


@pytest.mark.release
@pytest.mark.parametrize(("label", "lam", "published"), collision.PUBLISHED)
def test_the_curves_of_the_collision_paper(label, lam, published):
    """Theirs is a mean of 50 runs with the noise of ours, and was read to about ±0.005."""
    contenders = off_policy_study.contenders(off_policy_study.FULL_GRID | {"lam": lam}, xi_max=2)
    ((algorithm, hyper),) = [pair for pair in contenders.items() if pair[0].label == label]
    result = sweep(
        algorithm,
        gtd.problems.collision(),
        hyper,
        seeds=100,
        steps=20_000,
        metrics="rmsve",
        curve_points=0,
    )
    errors = gtd.stats.held_out(result).rmsve_mean
    assert errors.mean() == near(published, abs=0.005 + 2 * errors.std().item() * np.sqrt(2 / 50))


@pytest.mark.release
def test_the_authors_number_on_rooms():
    """Their code gives 0.143 ± 0.003."""
    hyper = {"alpha": 2**-7, "lam": 0.5}
    result = sweep(gtd.tdrc, gtd.problems.rooms(), hyper, seeds=50, steps=50_000, metrics="rmsve")
    assert result.rmsve_mean.mean() == near(0.143, abs=0.003)


@pytest.mark.release
def test_the_thesis_gets_the_verdicts_of_the_stored_report(tmp_path):
    def verdicts(folder):
        text = (folder / "report.md").read_text(encoding="utf-8")
        return re.findall(r"^\| (.+?) \| \*\*(.+?)\*\* \|", text, re.MULTILINE)

    importlib.import_module("experiments.thesis").main(["--out", str(tmp_path)])
    assert len(verdicts(tmp_path)) == 16
    assert verdicts(tmp_path) == verdicts(ROOT / "docs" / "results" / "thesis")
