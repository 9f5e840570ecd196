"""Ghiassian and Sutton 2021: eleven off-policy learners on the Collision task."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import gtd_jax as gtd
from experiments.off_policy_study import FULL_GRID, QUICK_GRID, as_lam, contenders, run_study
from experiments.report import Report, panels
from gtd_jax import stats

# The best mean RMSVE at a given λ, read from the paper's figure.
PUBLISHED = [
    ("TD", 0, 0.32),
    ("TD", 1, 0.10),
    ("ETD", 0, 0.12),
    ("Tree backup", 1, 0.17),
    ("V-trace", 1, 0.17),
    ("ABTD", 1, 0.17),
]
SMALL_STEPS = {"alpha": 2**-10, "eta": 1, "followon_decay": 0.4}


def limits(report: Report, contenders: dict[gtd.Algorithm, dict[str, Any]], seeds: int) -> None:
    """Where each learner would end with small enough steps, which no finite run shows."""
    lams, steps = ([0, 1], 500) if report.quick else ([0, 0.25, 0.5, 0.75, 0.9, 1], 200_000)
    members = {seed: gtd.problems.collision(seed) for seed in range(seeds)}
    chosen = list(contenders.items())[: 3 if report.quick else None]
    figure, axes = panels(
        [algorithm.label for algorithm, _ in chosen], columns=4, sharex=True, sharey=True
    )
    rows = []
    for ax, (algorithm, grid) in zip(axes, chosen, strict=True):
        hyper = {name: SMALL_STEPS.get(name, values) for name, values in grid.items()}
        hyper[trace := "zeta" if "zeta" in hyper else "lam"] = lams
        exact = gtd.exact.sweep(algorithm, members, hyper, mean_square=False)
        pairs = zip(members.values(), exact.fixed_point.values, strict=True)
        limit = np.mean([gtd.metrics.rmsve(*pair) for pair in pairs], axis=0)
        run: Any = {"seeds": seeds, "steps": steps, "metrics": "rmsve", "curve_points": 0}
        sampled = gtd.sweep(algorithm, gtd.problems.collision(), hyper, **run)
        gtd.plot.sensitivity({"Sampled": as_lam(sampled)}, ax, along="lam", metric="rmsve_final")
        ax.plot(lams, limit, color="#D55E00", linestyle="--", label="Exact limit")
        ax.set(yscale="linear", ylim=(0, 0.4))
        ax.label_outer()
        final = stats.interval(sampled, "rmsve_final")
        cells = [f"{limit[i]:.3f}; {stats.text(final.isel({trace: i}))}" for i in (0, -1)]
        rows.append([algorithm.label, *cells, f"{exact.mean_stable.mean().item():.0%}"])
        finite = exact.trace_variance_finite.all().item()
        rows[-1].append("always" if finite else "not always")
    gtd.plot.legend(figure)
    report.heading("The limits, exactly")
    report.text(
        f"""The RMSVE at each learner's exact fixed point, as a mean over the same {seeds} sets of
        features, beside the final RMSVE of {steps:,} sampled steps. Those are at α = 2⁻¹⁰, η = 1
        and a decay of 0.4, untuned. The gap is their noise, and what they have yet to learn."""
    )
    report.figure(figure, "collision_limits", "Bands are 95% intervals over the features and runs.")
    header = [
        "Algorithm",
        "At λ = 0: exact; sampled",
        "At λ = 1",
        "Stable",
        "Finite trace variance",
    ]
    report.table(header, rows)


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
            [label, lam, stats.text(stats.interval(fresh[label].sel(lam=lam))), value]
            for label, lam, value in PUBLISHED
            if label in fresh
        ],
    )
    limits(report, hyper, seeds)
    report.write()


if __name__ == "__main__":
    main()
