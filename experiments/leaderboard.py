"""Which learner is as fast as TD where TD works, and safe where it does not?"""

from collections.abc import Sequence
from typing import Any

import xarray as xr

import gtd_jax as gtd
from experiments.report import Report

SLACK = 1.05
QUICK: dict[str, Any] = {"problems": ["boyan", "baird"], "rivals": gtd.td, "steps": 200}


def worst(ranking: xr.Dataset) -> xr.DataArray:
    """Each learner's highest ratio."""
    return ranking.error_ratio.max("family")


def count_unstable(ranking: xr.Dataset) -> xr.DataArray:
    return (ranking.unstable * ranking.problems).sum("family").round().astype(int)


def passes(ranking: xr.Dataset) -> xr.DataArray:
    """It applies to every family, is never unstable, and is within the slack of TD on each."""
    applies = (ranking.status != "does not apply").all("family")
    return applies & (count_unstable(ranking) == 0) & (worst(ranking) <= SLACK)


def summary(ranking: xr.Dataset) -> list[list[object]]:
    """A row for each learner, under `HEADER`."""
    return [
        [
            standing.label.item(),
            f"{worst(standing).item():.3f}, on {standing.error_ratio.idxmax().item()}",
            f"{count_unstable(standing).item()} of "
            f"{standing.problems.where(standing.unstable >= 0).sum():.0f}",
            "**yes**" if passes(standing) else "no",
        ]
        for standing in (ranking.sel(algorithm=name) for name in ranking.algorithm)
    ]


HEADER = ["Learner", "Worst error against TD", "Unstable problems", "Passes"]


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("leaderboard", "Speed against safety on the standard suite", argv)
    report.text(
        f"""This is [`gtd.rank`](../../ranking.md) with its defaults, and then with η held at 1. A
        learner passes if it applies to every family, is never unstable, and has at most {SLACK}
        times TD's error on each. These are small problems with linear features, constant steps and
        no traces, and say nothing beyond that.

        Every learner takes the same [test of stability](../../ranking.md#stability), at the setting
        that was best for a short run. So a learner that converges for small steps is unstable
        wherever that setting's step is too large for a long one. This test replaced a more lenient
        one after a first run; the suite and the conditions for passing stayed the same."""
    )
    for name, title, hyper in [
        ("leaderboard", "With η tuned for each problem", {}),
        ("default_eta", "With η = 1", {"eta": 1}),
    ]:
        ranking = gtd.rank(gtd.gq_plus, hyper=hyper, **(QUICK if report.quick else {}))
        report.heading(title)
        report.table(HEADER, summary(ranking))
        caption = f"""Suite version {ranking.suite_version}. Under a ratio is its 95% interval over
            seeds. † marks a family with a winner on the edge of a range."""
        report.figure(gtd.plot.ranking(ranking).figure, name, caption)
    report.write()


if __name__ == "__main__":
    main()
