"""Ghiassian et al. 2020, "Gradient Temporal-Difference Learning with Regularized Corrections"."""

from collections.abc import Sequence

import numpy as np
import optax

import gtd_jax as gtd
from experiments.report import Report, panels
from gtd_jax import stats

ALGORITHMS = [gtd.tdrc, gtd.gtd2, gtd.tdc, gtd.vtrace, gtd.htd, gtd.td]
PROBLEMS = {
    "Tabular": (gtd.problems.random_walk("tabular"), 3000),
    "Inverted": (gtd.problems.random_walk("inverted"), 3000),
    "Dependent": (gtd.problems.random_walk("dependent"), 3000),
    "Boyan": (gtd.problems.boyan_chain(13), 10_000),
    "Baird": (gtd.problems.baird(), 20_000),
}
# Bar heights relative to TDRC, read from the paper's figure to about ±0.03.
PUBLISHED = {
    "Tabular": {"GTD2": 1.63, "TDC": 1.29, "V-trace": 1.22, "HTD": 0.96, "TD": 0.94},
    "Inverted": {"GTD2": 1.35, "TDC": 1.12, "V-trace": 1.26, "HTD": 1.02, "TD": 1.08},
    "Dependent": {"GTD2": 1.56, "TDC": 1.28, "V-trace": 1.45, "HTD": 0.93, "TD": 0.89},
}
ALPHAS = 2.0 ** np.arange(-11, 5)
ETAS = {label: {"eta": 2.0 ** np.arange(7)} for label in ("GTD2", "TDC")}


def study(report: Report, optimiser: str, algorithms: dict[str, gtd.Algorithm], runs: int) -> None:
    problems = dict(list(PROBLEMS.items())[: 1 if report.quick else None])
    figure, axes = panels([*problems, *[""] * len(problems)], columns=len(problems))
    rows, gaps = [], []
    for column, (name, (problem, steps)) in enumerate(problems.items()):
        results = {
            label: gtd.sweep(
                algorithm,
                problem,
                {"alpha": ALPHAS} | ETAS.get(label, {}),
                seeds=2 * runs,
                steps=steps,
            )
            for label, algorithm in algorithms.items()
        }
        best = stats.held_out(results)
        gtd.plot.learning_curves(best, axes[column])
        gtd.plot.sensitivity(results, axes[len(problems) + column])
        for label, result in best.items():
            ratio = (result.rmspbe_mean.mean() / best["TDRC"].rmspbe_mean.mean()).item()
            published = PUBLISHED.get(name, {}).get(label)
            gaps += [abs(ratio - published)] if published else []
            error = stats.text(stats.interval(result))
            rows.append(
                [name, label, stats.setting_text(result), error, f"{ratio:.2f}", published or ""]
            )
    gtd.plot.legend(figure)
    report.heading(optimiser)
    report.figure(
        figure, optimiser.split()[0].lower(), "Above, at the best setting. Below, at every α."
    )
    report.text(
        f"""{sum(gap <= 0.03 for gap in gaps)} of the {len(gaps)} ratios lie within 0.03 of the
        published bars, and the largest gap is {max(gaps):.2f}."""
    )
    report.table(
        ["Problem", "Algorithm", "Setting", "Mean RMSPBE", "Against TDRC", "Published"], rows
    )


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("tdrc", "Ghiassian et al. 2020: TD with Regularized Corrections", argv)
    runs, algorithms = (3, ALGORITHMS[:2]) if report.quick else (200, ALGORITHMS)
    report.text(
        f"""λ = 0, reg = 1 and α = 2⁻¹¹..2⁴. η is 1, but 2⁰..2⁶ for GTD2 and TDC: with Adagrad, GTD2
        only comes near its published bars above η = 1.
        {runs} runs choose the setting and {runs} fresh ones score
        it, with 95% intervals; † marks the grid's edge. The paper has one figure, which stands
        beside both tables. Its Boyan numbers are left out, because its code samples one chain and
        scores another. On Baird, an unstable learner's best α is the one that moves it least."""
    )
    study(report, "Constant step sizes", {a.label: a for a in algorithms}, runs)
    adagrad = {
        a.label: gtd.with_optimizer(a, optax.adagrad, initial_accumulator_value=0.0)
        for a in algorithms
    }
    study(report, "Adagrad", adagrad, runs)
    report.write()


if __name__ == "__main__":
    main()
