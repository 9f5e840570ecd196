"""Do GQ+ and Hybrid-GQ keep their lead with networks, on harder problems?"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optax
import xarray as xr
from matplotlib.figure import Figure

import gtd_jax as gtd
from experiments.report import Report, panels
from gtd_jax import stats

NETWORK = gtd.networks.mlp([32, 32])
ALPHAS = 10.0 ** np.arange(-4, -0.9, 0.5)
GRID, ETAS = {"alpha": ALPHAS}, {"alpha": ALPHAS, "eta": [0.1, 1]}
TIME_LIMITS = {"CartPole-v1": 500, "Acrobot-v1": 500, "MountainCar-v0": 1000}
CANDIDATES = "GQ+", "Hybrid-GQ", "GQ+(λ)"
RIVALS = "Q(λ)", "QRC(λ)", "Stream Q(λ)", "DQN"
BASELINES = "GQ", "Q-learning"
ROWS = {"one step": ("GQ+", "Hybrid-GQ", *BASELINES), "traces or replay": ("GQ+(λ)", *RIVALS)}


def contenders() -> dict[str, tuple[gtd.Agent, dict[str, object]]]:
    def from_thesis(rule: gtd.Algorithm) -> gtd.Agent:
        return gtd.deep.control(gtd.with_network(rule, NETWORK))

    return {
        "GQ+": (from_thesis(gtd.gq_plus), {**ETAS, "lam": 0}),
        "GQ+(λ)": (from_thesis(gtd.gq_plus), {**ETAS, "lam": 0.8}),
        "Hybrid-GQ": (from_thesis(gtd.hybrid_gq), {**ETAS}),
        "GQ": (from_thesis(gtd.gq), {**ETAS}),
        "Q-learning": (gtd.deep.q_lambda(NETWORK), {**GRID, "lam": 0}),
        "Q(λ)": (gtd.deep.q_lambda(NETWORK), {**GRID}),
        "QRC(λ)": (gtd.deep.qrc(NETWORK), {**ETAS}),
        "Stream Q(λ)": (gtd.deep.stream_q(NETWORK), {"alpha": 10 * ALPHAS}),
        "DQN": (gtd.deep.dqn(NETWORK), {"alpha": ALPHAS / 10, "target_period": [1, 100]}),
    }


def outcome(first: xr.Dataset, second: xr.Dataset) -> str:
    found = stats.compare(first, second)
    word = ("undecided", "**ahead**", "behind")[found.sign.item()]
    finite = np.isfinite([found.low.item(), found.high.item()]).all()
    return f"{word}, {stats.text(found)}" if finite else f"{word}: runs diverged"


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("deep_control", "GQ+ and Hybrid-GQ with networks", argv)
    choosing, scoring, steps = (1, 2, 500) if report.quick else (5, 20, 100_000)
    field, limits = contenders(), dict(list(TIME_LIMITS.items())[: 1 if report.quick else None])
    if report.quick:
        field = {label: field[label] for label in ("GQ+", "GQ+(λ)", "Q-learning", "Q(λ)")}
    swept: dict[str, dict[str, xr.Dataset]] = {}
    scored: dict[str, dict[str, xr.Dataset]] = {}
    for name, limit in limits.items():
        problem = gtd.problems.from_gymnax(name, discount=0.99, time_limit=limit)
        title = name.partition("-")[0]
        swept[title], scored[title] = {}, {}
        for label, (agent, grid) in field.items():
            swept[title][label] = gtd.sweep(agent, problem, grid, seeds=choosing, steps=steps)
            chosen = stats.best(swept[title][label], allow_diverged=True)
            scored[title][label] = gtd.rerun(chosen, agent, problem, seeds=scoring, curve_points=41)

    report.text(
        f"""With linear values, Hackman (2012) found GQ+ and Hybrid-GQ well ahead of GQ, and about
        as fast as TD. Here all agents have 32-32 units, γ = 0.99, both scalings, ε going from 1 to
        0.01 over 20,000 steps, and a greedy target. A run has {steps:,} steps, and its score is the
        mean over them of the latest episode's return. Mountain Car is cut off after 1,000 steps,
        and the others after 500."""
    )
    report.text(
        f"""Each agent gets seven step sizes, a factor of √10 apart. Those with a second network
        also get η = 0.1 and 1, and DQN a target period of 1 and 100. λ is 0.8 where a name has it,
        else 0. DQN uses Adam on batches of 32, and so does far more work a step; the others take
        plain steps. {choosing} seeds choose a setting, and {scoring} fresh ones score it."""
    )
    report.text(
        """**The test, fixed before the run.** A rule keeps its lead if it is ahead of GQ on at
        least two of the three problems and behind on none, by the paired 95% interval. It leads the
        field if the same holds against each of Q(λ), QRC(λ), Stream Q(λ) and DQN.

        GQ has no trace here, so GQ+(λ)'s lead over it is in part the trace's. The agents, problems,
        seeds and test were never changed, but the library's scaling, replay and intervals were
        mended after results had been seen. Before that, one-step GQ+ did not pass the test."""
    )
    verdicts(report, scored)
    scores(report, swept, scored)
    if not report.quick:
        failures(report, scored)
    report.write()


def verdicts(report: Report, scored: dict[str, dict[str, xr.Dataset]]) -> None:
    labels = next(iter(scored.values()))
    pairs = [(a, b) for a in CANDIDATES for b in BASELINES + RIVALS if {a, b} <= labels.keys()]

    def leads(first: str, second: str) -> bool:
        signs = [
            stats.compare(by_agent[first], by_agent[second]).sign.item()
            for by_agent in scored.values()
        ]
        return signs.count(1) >= 2 and -1 not in signs

    def answer(first: str, others: Sequence[str]) -> str:
        holds = all((first, other) in pairs and leads(first, other) for other in others)
        return "**yes**" if holds else "no"

    report.heading("Verdicts")
    report.table(
        ["Rule", "Keeps its lead over GQ", "Leads the field"],
        [
            [candidate, answer(candidate, ["GQ"]), answer(candidate, RIVALS)]
            for candidate in CANDIDATES
            if candidate in labels
        ],
    )
    report.text("The differences in score, on the fresh seeds:")
    report.table(
        ["Rule", "Against", *scored],
        [
            [a, b, *(outcome(by_agent[a], by_agent[b]) for by_agent in scored.values())]
            for a, b in pairs
        ],
    )


def scores(
    report: Report,
    swept: dict[str, dict[str, xr.Dataset]],
    scored: dict[str, dict[str, xr.Dataset]],
) -> None:
    report.heading("Scores")
    for problem, results in scored.items():
        report.text(f"**{problem}**")
        report.results(stats.table(results))
    report.text("† marks a setting on the grid's edge, as one of two values always is.")
    figure = two_rows(gtd.plot.learning_curves, scored)
    report.figure(figure, "curves", "The chosen settings, on the fresh seeds, with 95% intervals.")
    figure = two_rows(gtd.plot.sensitivity, swept)
    for band in [area for ax in figure.axes for area in ax.collections]:
        band.remove()
    caption = """Means of the few seeds that chose, whose intervals would fill the frames and are
        left out. A cross marks divergence."""
    report.figure(figure, "sensitivity", caption)


def failures(report: Report, scored: dict[str, dict[str, xr.Dataset]]) -> None:
    wide, rows = gtd.networks.mlp([128, 128]), []
    variants: dict[str, tuple[gtd.Agent, dict[str, float]]] = {
        "As above": (gtd.deep.qrc(NETWORK), {}),
        "ε falls over 60,000 steps": (gtd.deep.qrc(NETWORK), {"epsilon_steps": 60_000}),
        "128-128 units": (gtd.deep.qrc(wide), {}),
        "Adam, α = 0.0003": (gtd.deep.qrc(NETWORK, optimizer=optax.adam), {"alpha": 3e-4}),
    }
    for name, limit in list(TIME_LIMITS.items())[1:]:
        problem = gtd.problems.from_gymnax(name, discount=0.99, time_limit=limit)
        chosen = scored[title := name.partition("-")[0]]["QRC(λ)"]
        for label, (agent, changes) in variants.items():
            hyper = {k: chosen[k].item() for k in ("alpha", "eta")} | changes
            options: Any = {"steps": 100_000, "curve_points": 11, "seeds": chosen.seed.values}
            result = gtd.sweep(
                agent, problem, hyper, metrics=["episode_return", "value"], **options
            )
            solves = result.episode_return > -0.9 * limit
            failed, ever = ~solves.isel(step=-1), solves.any("step")
            value = stats.text(result.value_final[failed].median().item()) if failed.any() else ""
            counts = [str((failed & part).sum().item()) for part in (~ever, ever)]
            rows.append([title, label, stats.text(stats.interval(result)), *counts, value])
    report.heading("Why QRC fails some seeds")
    report.text(
        """This part was added after the results above were seen, and has no test. A seed has failed
        if its episodes in the last tenth of the run last over 90% of the time limit on average.
        The last column is the median value that the failed seeds give to the start."""
    )
    report.table(["Problem", "Variant", "Score", "Never learned", "Forgot", "Value"], rows)
    report.text(
        """Every step of these problems costs 1. An agent that does not reach the goal therefore
        learns the value −1/(1 − γ) = −100 for every action, and nothing then draws it anywhere.
        With ε at 0.01 and no replay, it seldom finds the goal again. The other streaming agents
        fail in the same way. A slower fall of ε helps on both problems, but we have left the
        published defaults as they are."""
    )


def two_rows(draw: Callable[..., object], results: dict[str, dict[str, xr.Dataset]]) -> Figure:
    cells = [(problem, row) for row in ROWS for problem in results]
    figure, axes = panels([f"{problem}: {row}" for problem, row in cells], columns=len(results))
    for ax, (problem, row) in zip(axes, cells, strict=True):
        draw({k: result for k, result in results[problem].items() if k in ROWS[row]}, ax)
    gtd.plot.legend(figure, columns=5)
    return figure


if __name__ == "__main__":
    main()
