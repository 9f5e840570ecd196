"""Which critic serves an off-policy actor best?"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

import gtd_jax as gtd
from experiments.report import Report, panels
from gtd_jax import stats

CRITICS = {
    "TD": gtd.td,
    "TDC": gtd.tdc,
    "TDRC": gtd.tdrc,
    "Emphatic TD": gtd.etd,
    "GQ+": gtd.gq_plus,
}
ACTORS = {"Off-PAC": 0.0, "ACE": 1.0}  # by emphasis
GRID = {"alpha": 4.0 ** np.arange(-5, 0), "actor_alpha": 4.0 ** np.arange(-4, 1), "eta": [0.25, 4]}
Scored = Mapping[tuple[str, str], Mapping[str, xr.Dataset]]  # by problem and actor, and by critic


def problems() -> dict[str, tuple[Any, gtd.Network]]:
    """Each with its actor. A seed of a family has an MDP of its own."""

    def family(**sizes: Any) -> tuple[Any, gtd.Network]:
        mdps = gtd.problems.Family(functools.partial(gtd.problems.random_mdp, **sizes))
        return mdps, gtd.networks.linear()

    return {
        "Counterexample": (gtd.problems.off_pac_counterexample(), gtd.networks.aliased()),
        "10 states": family(states=10, features=5, discount=0.9),
        "3 states": family(states=3, features=2, branching=1, discount=0.99),
    }


def leaders(by_critic: Mapping[str, xr.Dataset]) -> list[str]:
    """The critics that no other is ahead of."""

    def is_behind(result: xr.Dataset) -> bool:
        rivals = (other for other in by_critic.values() if other is not result)
        return any(stats.compare(result, other).sign.item() == -1 for other in rivals)

    return [name for name, result in by_critic.items() if not is_behind(result)]


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("critics", "Critics for an off-policy actor", argv)
    choosing, scoring, steps = (3, 3, 200) if report.quick else (30, 100, 5000)
    scored: dict[tuple[str, str], dict[str, xr.Dataset]] = {}
    for name, (problem, actor) in list(problems().items())[: 1 if report.quick else None]:
        for label, critic in list(CRITICS.items())[: 2 if report.quick else None]:
            agent = gtd.actor_critic(critic, actor, off_policy=True)
            grid = {k: v for k, v in GRID.items() if k in agent.hyper}
            for method, emphasis in ACTORS.items():
                hyper = grid | {"emphasis": emphasis}
                swept = gtd.sweep(agent, problem, hyper, seeds=choosing, steps=steps)
                chosen = stats.best(swept, allow_diverged=True)
                fresh = gtd.rerun(chosen, agent, problem, seeds=scoring)
                scored.setdefault((name, method), {})[label] = fresh

    report.text(
        f"""An actor learns from a fixed behaviour policy for {steps:,} steps, with each of five
        critics and without traces. Its score is the mean over the run of the exact objective J. The
        actor is Off-PAC's or ACE's. There are three problems: the counterexample to Off-PAC with a
        tabular critic, random MDPs with 10 states, 5 features and γ = 0.9, and deterministic ones
        with 3 states, 2 features and γ = 0.99. Each seed has its own random MDP, on which actor and
        critic are linear in the same features.

        The critic's step size goes from 4⁻⁵ to 4⁻¹, and the actor's from 4⁻⁴ to 1, in factors of 4.
        η is ¼ or 4. For each problem, actor and critic, {choosing} seeds choose one setting, and
        {scoring} fresh ones score it. A run that diverges has the worst score.

        **The test, fixed before the run.** A critic leads a case if no other is ahead of it by the
        paired 95% interval. One critic is the best if it leads in more of the six cases than any
        other does. The intervals are not corrected for the number of comparisons."""
    )
    verdict(report, scored)
    scores(report, scored)
    report.write()


def verdict(report: Report, scored: Scored) -> None:
    leading = {case: leaders(by_critic) for case, by_critic in scored.items()}
    counts = {name: sum(name in names for names in leading.values()) for name in CRITICS}
    best = [name for name, count in counts.items() if count == max(counts.values())]
    report.heading("Verdict")
    claim = f"{best[0]} wins" if len(best) == 1 else "no one critic wins"
    tally = ", ".join(f"{name} {count}" for name, count in counts.items())
    report.text(
        f"By that test, {claim}, but see below. The numbers of cases that each leads are: {tally}."
    )
    rows = []
    for case, by_critic in scored.items():
        means = {name: stats.scores(result).mean().item() for name, result in by_critic.items()}
        order = sorted(means, key=means.__getitem__, reverse=True)
        rows.append([*case, ", ".join(leading[case]), " > ".join(order)])
    report.table(["Problem", "Actor", "Critics that lead", "By mean score"], rows)
    report.text(
        """The last column and this paragraph were added after the first run. The test is weaker
        than it sounds, because a critic also leads when its scores vary so much that no other can
        be shown to be ahead. Do not trust a verdict that rests on one case in which the winner's
        mean is low. Many settings also lie on the grid's edge, so a wider grid could change the
        order."""
    )


def scores(report: Report, scored: Scored) -> None:
    report.heading("Scores")
    figure, axes = panels([", ".join(case) for case in scored], columns=len(ACTORS))
    for ax, (case, by_critic) in zip(axes, scored.items(), strict=True):
        report.text(f"**{', '.join(case)}**")
        report.results(stats.table(dict(by_critic)))
        gtd.plot.learning_curves(dict(by_critic), ax)
    report.text("† marks a setting on the grid's edge. With only two values, η always is.")
    gtd.plot.legend(figure, columns=5)
    report.figure(
        figure,
        "curves",
        """The chosen settings on the fresh seeds, with 95% intervals. On random MDPs, most of an
        interval's width comes from the differences between MDPs, which pairing removes.""",
    )


if __name__ == "__main__":
    main()
