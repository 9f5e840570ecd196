import pytest
import xarray as xr

from gtd_jax import stats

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
    header, _, *rows = cells(stats.table(td, columns="target"))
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


def test_held_out_chooses_on_one_half_and_scores_on_the_other(gq):
    chosen, held_out = stats.best(gq.sel(seed=range(10))), stats.held_out(gq)
    for target in gq.target.values:
        setting = {name: chosen[name].sel(target=target).item() for name in ("alpha", "eta")}
        expected = gq.rmspbe.sel(target=target, seed=range(10, 20), **setting)
        xr.testing.assert_equal(held_out.rmspbe.sel(target=target).variable, expected.variable)
    with pytest.raises(ValueError, match="two seeds"):
        stats.held_out(gq.sel(seed=[0]))
