"""Ghiassian and Sutton 2021: eleven off-policy learners on the two Rooms tasks."""

from collections.abc import Sequence
from typing import Any

import gtd_jax as gtd
from experiments.off_policy_study import FULL_GRID, QUICK_GRID, contenders, run_study
from experiments.report import Report
from gtd_jax import stats

THIN_GRID = {
    "alpha": [2.0**power for power in (-15, -13, -11, -9, -8, -7, -6, -4)],
    "lam": [0, 0.5, 0.9, 1],
    "eta": [2**-4, 1, 16],
    "followon_decay": [0.2, 0.6],
}


def main(argv: Sequence[str] | None = None) -> None:
    title = "Ghiassian and Sutton 2021: the Rooms tasks"
    report = Report("rooms", title, argv, full="run the paper's whole grid, 26 times the work")
    grid: Any = QUICK_GRID if report.quick else FULL_GRID if report.options.full else THIN_GRID
    run: Any = {"seeds": 2, "steps": 300} if report.quick else {"seeds": 50, "steps": 50_000}
    report.text(
        "Each update is of all eight predictions, and the error is the mean of their RMSVEs."
    )
    for name, high_variance in [("rooms", False), ("high_variance", True)]:
        report.heading("High-variance Rooms" if high_variance else "Rooms")
        run_study(
            report, name, gtd.problems.rooms(high_variance), contenders(grid, xi_max=4), **run
        )

    hyper = {"alpha": 2**-7, "lam": 0.5}
    ours = stats.interval(gtd.sweep(gtd.tdrc, gtd.problems.rooms(), hyper, metrics="rmsve", **run))
    report.heading("Beside the authors' code")
    report.table(
        ["On Rooms", "Mean RMSVE", "The authors' code"],
        [["TDRC, α = 2⁻⁷, λ = 0.5", stats.text(ours), "0.143 ± 0.003"]],
    )
    report.write()


if __name__ == "__main__":
    main()
