"""Ghiassian and Sutton 2021: eleven off-policy learners on the Collision task."""

from collections.abc import Sequence

import gtd_jax as gtd
from experiments.off_policy_study import FULL_GRID, QUICK_GRID, contenders, run_study
from experiments.report import Report, with_interval

# The best mean RMSVE at a given λ, read from the paper's figure.
PUBLISHED = [
    ("TD", 0, 0.32),
    ("TD", 1, 0.10),
    ("ETD", 0, 0.12),
    ("Tree backup", 1, 0.17),
    ("V-trace", 1, 0.17),
    ("ABTD", 1, 0.17),
]


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("collision", "Ghiassian and Sutton 2021: the Collision task", argv)
    grid, seeds, steps = (QUICK_GRID, 3, 500) if report.quick else (FULL_GRID, 50, 20_000)
    hyper = contenders(grid, xi_max=2)
    fresh = run_study(
        report, "collision", gtd.problems.collision(), hyper, seeds=seeds, steps=steps
    )
    report.heading("Beside the published figure")
    report.text("Every run draws its own features, which is why the intervals are wide.")
    report.table(
        ["Algorithm", "λ", "Mean RMSVE", "Published, about"],
        [
            [label, lam, with_interval(gtd.stats.interval(fresh[label].sel(lam=lam))), value]
            for label, lam, value in PUBLISHED
            if label in fresh
        ],
    )
    report.write()


if __name__ == "__main__":
    main()
