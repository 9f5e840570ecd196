"""Which learner is as fast as TD where TD works, and as safe as GTD2 where it does not?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

import gtd_jax as gtd
from experiments.report import Report

SLACK, SLACK_AGAINST_GTD2, GAIN = 1.03, 1.35, 0.97
AVERAGED = [gtd.with_averaging(gtd.td), gtd.with_averaging(gtd.tdc)]
QUICK: dict[str, Any] = {"problems": ["baird", "garnets", "changing"], "rivals": [], "steps": 200}


def count(ranking: xr.Dataset, verdict: str) -> xr.DataArray:
    """On how many problems each learner got a verdict."""
    return (ranking[verdict] * ranking.problems).sum("family").round().astype(int)


def worst(ratios: xr.DataArray) -> str:
    """A learner's highest ratio, and the family of it."""
    if ratios.isnull().all():
        return "does not apply"
    return f"{ratios.max().item():.3g}, on {ratios.idxmax('family').item()}"


def verdict(passes: object) -> str:
    return "**yes**" if passes else "no"


def speed(report: Report, ranking: xr.Dataset) -> xr.Dataset:
    """Writes the table of errors, and returns who passes each test of speed."""
    fixed = ranking.error_ratio.drop_sel(family="changing")
    against_td, against_gtd2 = (fixed.where(fixed.baseline == name) for name in ("TD", "GTD2"))
    best_averaged = against_td.sel(algorithm=[rule.name for rule in AVERAGED]).min("algorithm")
    against_averaged = np.exp(np.log(against_td / best_averaged).mean("family"))
    changing = ranking.error_ratio.sel(family="changing")
    rows = [
        [
            label,
            worst(against_td[i]),
            worst(against_gtd2[i]),
            "does not apply" if against_td[i].isnull().all() else f"{against_averaged[i]:.3g}",
            "does not apply" if changing[i].isnull() else f"{changing[i]:.3g}",
        ]
        for i, label in enumerate(ranking.label.values)
    ]
    report.heading("Speed")
    header = ["Learner", "Worst error against TD", "Worst against GTD2, where TD diverges"]
    header += ["Mean against the better averaged rival", "Against TD, on a changing task"]
    report.table(header, rows)
    fast = (against_td.max("family") <= SLACK) & (against_gtd2.max("family") <= SLACK_AGAINST_GTD2)
    return xr.Dataset(
        {"fast": fast, "gains": against_averaged <= GAIN, "tracks": changing <= SLACK}
    )


def safety(report: Report, ranking: xr.Dataset) -> xr.DataArray:
    """Writes the table of the long runs, and returns who is as safe as GTD2."""
    unstable, still = (count(ranking, name) for name in ("unstable", "unstable_at_small_step"))
    tested = ranking.problems.where(ranking.unstable >= 0).sum("family")
    rows = [
        [label, f"{unstable[i]:d} of {tested[i]:.0f}", still[i].item(), worst(ranking.long_run[i])]
        for i, label in enumerate(ranking.label.values)
    ]
    report.heading("Safety")
    report.text(
        """Every learner takes the same [test of stability](../../ranking.md#stability), at the
        setting that was best for a short run, and where it fails also at a sixteenth of that α. The
        last column divides a long run's last error by its first, and takes a family's median."""
    )
    header = "Unstable problems", "Also at a small step", "Worst end against the start"
    report.table(["Learner", *header], rows)
    return (unstable <= unstable.sel(algorithm="gtd2")) & (still <= still.sel(algorithm="gtd2"))


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("leaderboard", "Speed against safety on the standard suite", argv)
    report.text(
        f"""This is [`gtd.rank`](../../ranking.md) with its defaults. These are small problems with
        linear features, and say nothing beyond that. **The tests were fixed before the run**, and
        before Hedged TD had run on this version of the suite. To pass any of them, a learner must
        apply to every family.

        It is *fast* if it has at most {SLACK} times TD's error on each fixed family where TD is
        stable, and at most {SLACK_AGAINST_GTD2} times GTD2's on each where TD diverges. It is
        *safe* if it is unstable on no more problems than GTD2, both at its tuned step and at a
        small one. It *gains on averaging* if its error is at most {GAIN} times that of the better
        of averaged TD and averaged TDC, as a geometric mean over the fixed families where TD is
        stable. It *tracks* if it has at most {SLACK} times TD's error on the changing tasks."""
    )
    ranking = gtd.rank([gtd.td, *AVERAGED, gtd.gtd2], **QUICK) if report.quick else gtd.rank(gtd.td)
    passes = speed(report, ranking).assign(safe=safety(report, ranking))
    passes &= (ranking.status != "does not apply").all("family")
    report.heading("Verdicts")
    rows = [
        [label, *(verdict(passes[name][i]) for name in ("fast", "safe", "gains", "tracks"))]
        for i, label in enumerate(ranking.label.values)
    ]
    report.table(["Learner", "Fast", "Safe", "Gains on averaging", "Tracks"], rows)
    caption = """Under a ratio is its 95% interval over seeds. † marks a family on which a wider
        range of settings might help."""
    report.figure(gtd.plot.ranking(ranking).figure, "leaderboard", caption)
    report.write()


if __name__ == "__main__":
    main()
