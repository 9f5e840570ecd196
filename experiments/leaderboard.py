"""Which learner is as fast as TD where TD works, and as safe as GTD2 where it does not?"""

from collections.abc import Sequence
from typing import Any

import xarray as xr

import gtd_jax as gtd
from experiments.report import Report

SLACK, SLACK_ON_BAIRD = 1.03, 1.35
QUICK: dict[str, Any] = {"problems": ["boyan", "baird"], "rivals": gtd.gtd2, "steps": 200}


def worst(ranking: xr.Dataset) -> xr.DataArray:
    """Each learner's highest ratio, on the families that have the usual baseline."""
    return ranking.error_ratio.where(ranking.baseline == ranking.baseline_label).max("family")


def count_unstable(ranking: xr.Dataset) -> xr.DataArray:
    return (ranking.unstable * ranking.problems).sum("family").round().astype(int)


def summary(standing: xr.Dataset) -> list[str]:
    """A learner's row under `HEADER`."""
    family = standing.family[standing.error_ratio == worst(standing)][0].item()
    ranked = standing.problems.where(standing.unstable >= 0).sum()
    unstable = f"{count_unstable(standing).item()} of {ranked:.0f}"
    return [standing.label.item(), f"{worst(standing).item():.3f}, on {family}", unstable]


HEADER = ["Learner", "Worst error against TD", "Unstable problems"]


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("leaderboard", "Speed against safety on the standard suite", argv)
    report.text(
        f"""This is [`gtd.rank`](../../ranking.md) with its defaults. **The test, fixed before the
        run:** a learner passes if it applies to every family, has at most {SLACK} times TD's error
        on each family where TD is stable, has at most {SLACK_ON_BAIRD} times GTD2's error on both
        of Baird's, and is unstable on no more problems than GTD2. These are small problems with
        linear features and constant steps, and say nothing beyond that.

        Every learner takes the same [test of stability](../../ranking.md#stability), at the setting
        that was best for a short run. So a learner that converges for small steps is unstable
        wherever that setting's step is too large for a long one."""
    )
    ranking = gtd.rank(gtd.damped_td, **(QUICK if report.quick else {}))
    on_baird = ranking.error_ratio.where(ranking.baseline == "GTD2").max("family")
    unstable = count_unstable(ranking)
    passes = (ranking.status != "does not apply").all("family") & (worst(ranking) <= SLACK)
    passes &= (on_baird <= SLACK_ON_BAIRD) & (unstable <= unstable.sel(algorithm="gtd2"))
    rows = [
        [*summary(ranking.isel(algorithm=i)), f"{ratio:.3g}", "**yes**" if passes[i] else "no"]
        for i, ratio in enumerate(on_baird.values)
    ]
    report.table([*HEADER, "Worst error against GTD2 on Baird", "Passes"], rows)
    caption = """Under a ratio is its 95% interval over seeds. † marks a family on which a wider
        range of settings might help."""
    report.figure(gtd.plot.ranking(ranking).figure, "leaderboard", caption)
    report.write()


if __name__ == "__main__":
    main()
