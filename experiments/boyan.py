"""Meyer, Knopp and Shen, "Bootstrapped Gradient Temporal-Difference Learning"."""

from collections.abc import Sequence

import numpy as np

import gtd_jax as gtd
from experiments.report import Report, panels
from gtd_jax import stats

ALGORITHMS = [gtd.td, gtd.tdc, gtd.brm, gtd.brm_double, gtd.gtd, gtd.bs_gtd, gtd.gtd2, gtd.bs_gtd2]
GRID = {"alpha": 2.0 ** np.arange(-3, 4.5, 0.5), "eta": 2.0 ** np.arange(-10, 5)}


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("boyan", "Meyer, Knopp and Shen: Bootstrapped Gradient TD", argv)
    problem, runs = gtd.problems.boyan_chain(), 5 if report.quick else 200
    algorithms = ALGORITHMS[4:] if report.quick else ALGORITHMS
    results = gtd.sweep(algorithms, problem, GRID, seeds=2 * runs, episodes=100, curve_points="all")
    best = stats.held_out(results)
    report.text(
        f"""The 14-state Boyan chain. The paper gives no grid and no result, so this one is ours:
        100 episodes, α = 2⁻³..2⁴ in half powers and η = 2⁻¹⁰..2⁴. {runs} runs choose the setting
        and {runs} fresh ones score it, with 95% intervals; † marks the grid's edge."""
    )
    figure, (left, right) = panels(["At the best setting", "At the best η for each α"])
    gtd.plot.learning_curves(best, left)
    gtd.plot.sensitivity(stats.held_out(results, keep="alpha"), right)
    gtd.plot.legend(figure)
    report.figure(figure, "boyan", "Crosses mark step sizes at which a run diverged.")
    report.results(
        stats.table(sorted(best.values(), key=lambda result: result.rmspbe_mean.mean().item()))
    )
    for name in ("gtd", "gtd2"):
        change, label = stats.compare(best[f"bs_{name}"], best[name]), name.upper()
        effect = {-1: "helps", 0: "makes no clear difference to", 1: "hurts"}[change.sign.item()]
        report.text(f"Bootstrapping {effect} {label}: the error changes by {stats.text(change)}.")
    report.write()


if __name__ == "__main__":
    main()
