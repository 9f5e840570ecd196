"""Baird's counterexample: sampled learning curves, and the exact verdict beside them."""

from collections.abc import Sequence

import numpy as np

import gtd_jax as gtd
from experiments.report import Report, panels
from gtd_jax import stats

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
ALPHA = {"alpha": 0.002}
SETTING = {**ALPHA, "eta": 4}


def weights(report: Report, steps: int) -> None:
    baird, (figure, axes) = gtd.problems.baird(), panels(["TD", "TDC"])
    for ax, algorithm, setting in zip(axes, [gtd.td, gtd.tdc], [ALPHA, SETTING], strict=True):
        runs = gtd.sweep(algorithm, baird, setting, seeds=10, steps=steps, metrics="weights")
        expected = gtd.exact.expected_weights(algorithm, setting, baird, steps=steps)
        gtd.plot.trajectories(runs, ax, expected=expected)
    gtd.plot.legend(figure)
    report.figure(figure, "weights", "The exact expected weights, over ten sampled runs.")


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
        problem = gtd.problems.baird(action_values=values == "Action values")
        algorithms = algorithms[:: 6 if report.quick else 1]
        results = gtd.sweep(algorithms, problem, SETTING, seeds=seeds, steps=steps)
        gtd.plot.learning_curves(results, ax)
        for algorithm, result in zip(algorithms, results.values(), strict=True):
            if "eta" in algorithm.hyper:
                eta = gtd.exact.smallest_stable_eta(algorithm, SETTING, problem)
            else:
                eta = 0 if gtd.exact.stability(algorithm, ALPHA, problem).mean_stable else np.inf
            stable = {0: "always", np.inf: "never"}.get(eta, f"for η > {stats.text(eta)}")
            final = stats.text(result.rmspbe_final.median().item())
            rows.append([values, algorithm.label, stable, result.diverged.sum().item(), final])
    gtd.plot.legend(figure)
    report.figure(
        figure, "baird", "A cross marks where the first run passed the limit for divergence."
    )
    report.table(["Problem", "Algorithm", "Stable", "Diverged runs", "Median final RMSPBE"], rows)
    weights(report, steps // 10)
    report.write()


if __name__ == "__main__":
    main()
