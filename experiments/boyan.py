"""Meyer, Knopp and Shen, "Bootstrapped Gradient Temporal-Difference Learning"."""

from collections.abc import Sequence

import numpy as np

import gtd_jax as gtd
from experiments.report import (
    Report,
    chosen_then_scored,
    grid_for,
    panels,
    setting,
    shared_legend,
    with_interval,
)

ALGORITHMS = [gtd.td, gtd.tdc, gtd.brm, gtd.brm_double, gtd.gtd, gtd.bs_gtd, gtd.gtd2, gtd.bs_gtd2]
GRID = {"alpha": 2.0 ** np.arange(-3, 4.5, 0.5), "eta": 2.0 ** np.arange(-10, 5)}


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("boyan", "Meyer, Knopp and Shen: Bootstrapped Gradient TD", argv)
    problem, runs = gtd.problems.boyan_chain(), 5 if report.quick else 200
    algorithms = ALGORITHMS[4:] if report.quick else ALGORITHMS
    results = {
        a.label: gtd.sweep(
            a, problem, grid_for(a, **GRID), seeds=2 * runs, episodes=100, curve_points="all"
        )
        for a in algorithms
    }
    best = {label: chosen_then_scored(result) for label, result in results.items()}
    report.text(
        f"""The 14-state Boyan chain. The paper gives no grid and no result, so this one is ours:
        100 episodes, α = 2⁻³..2⁴ in half powers and η = 2⁻¹⁰..2⁴. {runs} runs choose the setting
        and {runs} fresh ones score it, with 95% intervals; † marks the grid's edge."""
    )
    figure, (left, right) = panels(["At the best setting", "At the best η for each α"])
    gtd.plot.learning_curves(best, left, legend=False)
    gtd.plot.sensitivity(
        [chosen_then_scored(r, keep="alpha") for r in results.values()], right, legend=False
    )
    shared_legend(figure)
    report.figure(figure, "boyan", "Crosses mark step sizes at which a run diverged.")
    ranked = sorted(best.items(), key=lambda item: item[1].rmspbe_mean.mean().item())
    report.table(
        ["Algorithm", "Mean RMSPBE", "Setting"],
        [[label, with_interval(gtd.stats.interval(own)), setting(own)] for label, own in ranked],
    )
    for label in ("GTD", "GTD2"):
        change = gtd.stats.compare(best[f"BS-{label}"], best[label])
        effect = {-1: "helps", 0: "makes no clear difference to", 1: "hurts"}[change.sign.item()]
        report.text(
            f"Bootstrapping {effect} {label}: the error changes by {with_interval(change)}."
        )
    report.write()


if __name__ == "__main__":
    main()
