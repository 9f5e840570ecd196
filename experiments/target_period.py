"""How often should DQN copy its target network by default?"""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

import gtd_jax as gtd
from experiments.deep_control import NETWORK, TIME_LIMITS, outcome
from experiments.report import Report, panels
from gtd_jax import stats

PERIODS = 1, 10, 100, 1000
ALPHAS = 10.0 ** np.arange(-4, -2.4, 0.5)
Scored = Mapping[str, Mapping[int, xr.Dataset]]  # by problem and period


def times_behind(scored: Scored, period: int) -> int:
    """On how many problems another period is ahead of it."""

    def behind(by_period: Mapping[int, xr.Dataset]) -> bool:
        others = (by_period[other] for other in by_period if other != period)
        return any(stats.compare(by_period[period], other).sign.item() == -1 for other in others)

    return sum(map(behind, scored.values()))


def shortfall(scored: Scored, period: int) -> float:
    """Its gap to a problem's best score as a share of that score, on average over the problems."""
    gaps = []
    for by_period in scored.values():
        means = {other: stats.scores(result).mean().item() for other, result in by_period.items()}
        best = max(means.values())
        gaps.append((best - means[period]) / abs(best))
    return float(np.mean(gaps))


def choice(scored: Scored) -> int:
    """A period of 1 is no target network, so it cannot be chosen."""
    return min(
        PERIODS[1:], key=lambda period: (times_behind(scored, period), shortfall(scored, period))
    )


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("target_period", "The period of DQN's target network", argv)
    choosing, scoring, steps = (1, 2, 1000) if report.quick else (4, 16, 50_000)
    agent = gtd.deep.dqn(NETWORK)
    scored: dict[str, dict[int, xr.Dataset]] = {}
    for name, limit in list(TIME_LIMITS.items())[: 1 if report.quick else None]:
        problem = gtd.problems.from_gymnax(name, discount=0.99, time_limit=limit)
        by_period = scored[name.partition("-")[0]] = {}
        for period in PERIODS:
            grid = {"alpha": ALPHAS, "target_period": period}
            swept = gtd.sweep(agent, problem, grid, seeds=choosing, steps=steps)
            chosen = stats.best(swept, allow_diverged=True)
            by_period[period] = gtd.rerun(chosen, agent, problem, seeds=scoring, curve_points=21)

    report.text(
        f"""This is `gtd.deep.dqn` with 32-32 units, γ = 0.99 and its other defaults, which are
        Adam, batches of 32 from the last 4,000 steps, and both scalings. A run has {steps:,} steps,
        and its score is the mean over them of the latest episode's return. Mountain Car is cut off
        after 1,000 steps, and the others after 500.

        Each period gets four step sizes from 10⁻⁴ up, a factor of √10 apart. On each problem,
        {choosing} seeds choose one, and {scoring} fresh ones score it.

        **The rule, fixed before the run.** A period is behind on a problem if another is ahead of
        it there by the paired 95% interval. The default is the one of 10, 100 and 1,000 that is
        behind on the fewest problems. A tie goes to the lowest shortfall, which is the gap to a
        problem's best score as a share of that score, on average over the problems. A period of 1
        is no target network, so it is compared but cannot be chosen."""
    )
    verdict(report, scored)
    scores(report, scored)
    report.write()


def verdict(report: Report, scored: Scored) -> None:
    chosen = choice(scored)
    report.heading("Verdict")
    report.text(
        f"""**The rule picks a period of {chosen:,}.** That is for small problems and short runs,
        and says nothing of longer ones."""
    )
    report.table(
        ["Period", "Problems on which it is behind", "Shortfall"],
        [[f"{p:,}", times_behind(scored, p), f"{shortfall(scored, p):.1%}"] for p in PERIODS],
    )
    report.text(f"The score of period {chosen:,} minus that of each other, on the fresh seeds:")
    report.table(
        ["Against", *scored],
        [
            [
                f"{other:,}",
                *(outcome(by_period[chosen], by_period[other]) for by_period in scored.values()),
            ]
            for other in PERIODS
            if other != chosen
        ],
    )


def scores(report: Report, scored: Scored) -> None:
    report.heading("Scores")
    figure, axes = panels(list(scored))
    for ax, (problem, by_period) in zip(axes, scored.items(), strict=True):
        results = {f"Period {period:,}": result for period, result in by_period.items()}
        report.text(f"**{problem}**")
        report.results(stats.table(results))
        gtd.plot.learning_curves(results, ax)
    report.text("† marks a step size on the grid's edge.")
    gtd.plot.legend(figure, columns=4)
    report.figure(figure, "curves", "The chosen step sizes on the fresh seeds, with 95% intervals.")


if __name__ == "__main__":
    main()
