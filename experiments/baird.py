"""Baird's counterexample: sampled learning curves, and the exact verdict beside them."""

from collections.abc import Sequence

import numpy as np

import gtd_jax as gtd
from experiments.report import Report, grid_for, number, panels, shared_legend

ALGORITHMS = {
    "State values": [gtd.td, gtd.bs_gtd, gtd.bs_gtd2, gtd.brm, gtd.gtd, gtd.gtd2, gtd.tdc],
    "Action values": [
        gtd.expected_sarsa,
        gtd.gq2,
        gtd.gq,
        gtd.factored_gq,
        gtd.ab,
        gtd.hybrid_gq,
        gtd.tdgq,
    ],
}
SETTING = {"alpha": 0.002, "eta": 4}


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("baird", "Baird's counterexample", argv)
    seeds, steps = (3, 500) if report.quick else (100, 20_000)
    report.text(
        f"""{seeds} runs of {steps:,} steps, all at α = {SETTING["alpha"]} and η = {SETTING["eta"]}.
        Nothing is tuned, since a tiny step size would only hide divergence. The table's verdicts
        are exact, from the eigenvalues of each expected update."""
    )
    figure, axes = panels(list(ALGORITHMS))
    rows = []
    for ax, (values, algorithms) in zip(axes, ALGORITHMS.items(), strict=True):
        problem, results = gtd.problems.baird(action_values=values == "Action values"), []
        for algorithm in algorithms[:: 6 if report.quick else 1]:
            hyper = grid_for(algorithm, **SETTING)
            results.append(result := gtd.sweep(algorithm, problem, hyper, seeds=seeds, steps=steps))
            if "eta" in hyper:
                eta = gtd.exact.smallest_stable_eta(algorithm, hyper, problem)
            else:
                eta = 0 if gtd.exact.stability(algorithm, hyper, problem).mean_stable else np.inf
            stable = {0: "always", np.inf: "never"}.get(eta, f"for η > {number(eta)}")
            final = number(result.rmspbe_final.median().item())
            rows.append([values, algorithm.label, stable, result.diverged.sum().item(), final])
        gtd.plot.learning_curves(results, ax, legend=False)
    shared_legend(figure)
    report.figure(
        figure, "baird", "A cross marks where the first run passed the limit for divergence."
    )
    report.table(["Problem", "Algorithm", "Stable", "Diverged runs", "Median final RMSPBE"], rows)
    report.write()


if __name__ == "__main__":
    main()
