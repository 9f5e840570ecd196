import pytest
import xarray as xr

import gtd_jax as gtd
from gtd_jax import stats
from tests.helpers import sweep

NAME = r"a|b_c *d* <e> $f$ 100% & \g #h"


def cells(table):
    return [line[2:-2].split(" | ") for line in table.splitlines()]


def test_a_row_has_the_setting_and_the_interval(gq, td):
    chosen = stats.best({"td": td, "gq": gq})
    header, _, *rows = cells(stats.table(chosen))
    assert header == ["Algorithm", "target", "Setting", "Mean RMSPBE"]
    assert [row[:2] for row in rows] == [
        [a, t] for a in ("TD", "GQ") for t in ("0.1", "0.5", "0.9")
    ]
    last = chosen["gq"].sel(target=0.9)
    interval = stats.interval(last)
    assert rows[-1][2] == f"α = {last.alpha:g}, η = {last.eta:g}"
    numbers = f"{interval.estimate:.3g} [{interval.low:.3g}, {interval.high:.3g}]"
    assert rows[-1][3] == numbers + " †" * bool(last.on_edge)


def test_an_axis_can_make_the_columns_and_divergence_is_counted(td):
    title, table = stats.table(td, columns="target").split("\n\n")
    assert title == "Mean RMSPBE, by target:"
    header, _, *rows = cells(table)
    assert header == ["Algorithm", "α", "0.1", "0.5", "0.9"]
    assert rows[-1][1:3] == ["8.0", "20 of 20 diverged"]
    with pytest.raises(ValueError, match="no axis"):
        stats.table(td, columns="eta")


def test_names_are_escaped(td):
    named = {NAME: stats.best(td.sel(target=0.5)), "[x]\ny": td.sel(target=0.5, alpha=0.1)}
    markdown = r"| a\|b\_c \*d\* &lt;e&gt; &#36;f&#36; 100% &amp; \\g #h |"
    assert stats.table(named).splitlines()[2].startswith(markdown)
    lines = stats.table(named, format="latex").splitlines()
    assert lines[4].startswith(
        r"a\textbar{}b\_c *d* \textless{}e\textgreater{} \$f\$ 100\% \& \textbackslash{}g \#h & "
        r"$\alpha$ = "
    )
    assert lines[5].startswith("{}[x] y & ")
    assert "".join(lines).isascii()


def by_task(scores, better="higher"):
    coords = {"problem": ["Pole-v1", "Arm-2"]}
    return xr.DataArray(scores, coords, name="return", attrs={"better": better})


def test_latex_has_minus_signs_and_powers_but_keeps_hyphens():
    lines = stats.table({"Off-PAC": by_task([-13, -1.5e-7])}, format="latex").splitlines()
    assert lines[4:6] == [
        r"Off-PAC & Pole-v1 & $-13$ \\",
        r"Off-PAC & Arm-2 & $-1.5\times10^{-7}$ \\",
    ]
    one_sided = xr.Dataset({"estimate": 1e6, "low": -float("inf"), "high": 2e6})
    assert r"$10^{6}$ [$-\infty$, $2\times10^{6}$]" in stats.table(one_sided, format="latex")


def test_latex_spells_out_the_symbols_that_pdflatex_cannot_read():
    table = stats.table({"TD(Δ), ϵ ≥ 0, n=∞": by_task([1, 2])}, format="latex")
    assert table.splitlines()[4].startswith(r"TD($\Delta$), $\epsilon$ $\geq$ 0, n=$\infty$ & ")


def test_latex_marks_the_winner_on_each_problem_under_the_metrics_name():
    def lines(better):
        rivals = {"a": [5, -2], "b": [3, -1], "c": [5.0001, -float("inf")]}
        results = {name: by_task(scores, better) for name, scores in rivals.items()}
        return stats.table(results, format="latex", columns="problem").splitlines()

    assert lines("higher")[2:8] == [
        r"& \multicolumn{2}{c}{return, by problem} \\",
        r"Algorithm & Pole-v1 & Arm-2 \\",
        r"\hline",
        r"a & \textbf{5} & $-2$ \\",
        r"b & 3 & \textbf{\boldmath$-1$} \\",
        r"c & \textbf{5} & $-\infty$ \\",
    ]
    assert [line.count("textbf") for line in lines("lower")[5:8]] == [1, 1, 0]
    assert "textbf" not in "".join(lines(None))


def test_only_scores_on_one_problem_compete(td, gq):
    assert stats.table(td, format="latex").count("textbf") == 3
    chosen = stats.best(td)
    apart = {"low": chosen.sel(target=0.1), "high": chosen.sel(target=0.9)}
    assert "textbf" not in stats.table(apart, format="latex")
    table = stats.table([chosen, stats.best(gq)], format="latex", columns="target", statistic="iqm")
    assert table.count("textbf") == 3
    assert "{Mean RMSPBE (IQM), by target}" in table


def test_a_mean_return_says_when_it_is_weighted_by_steps():
    features = gtd.features.one_hot(48, 4)
    cliff = gtd.problems.from_gymnasium(
        "CliffWalking-v1", discount=1, features=features, time_limit=20
    )
    for length, note in ({"steps": 50}, " (weighted by steps)"), ({"episodes": 3}, ""):
        result = sweep(gtd.agents.q_learning, cliff, {"alpha": 0.1}, seeds=2, **length)
        assert cells(stats.table(result))[0][-1] == f"Mean episode return{note}"
        assert "weighted" not in stats.table(result, "episode_return_final")


def test_held_out_chooses_on_one_half_and_scores_on_the_other(gq):
    chosen, held_out = stats.best(gq.sel(seed=range(10))), stats.held_out(gq)
    for target in gq.target.values:
        setting = {name: chosen[name].sel(target=target).item() for name in ("alpha", "eta")}
        expected = gq.rmspbe.sel(target=target, seed=range(10, 20), **setting)
        xr.testing.assert_equal(held_out.rmspbe.sel(target=target).variable, expected.variable)
    with pytest.raises(ValueError, match="two seeds"):
        stats.held_out(gq.sel(seed=[0]))
