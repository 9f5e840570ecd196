"""Where do Hedged TD and Damped TD break, and can Hedged TD's known weaknesses be mended?"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

import gtd_jax as gtd
from experiments import hard_problems, mending
from experiments.hard_problems import near_the_edge, opposite, random_task, star, two_states
from experiments.leaderboard import AVERAGED, SLACK, SLACK_AGAINST_GTD2, count
from experiments.report import Report, panels
from gtd_jax import problems, stats

FIRST_SEED = 53_000_000  # no rule was designed or mended on these
SLACK_AGAINST_AVERAGING = 1.1
RULES = [gtd.hedged_td, gtd.damped_td, *AVERAGED, gtd.td, gtd.gtd2]


def rankings(report: Report) -> list[xr.Dataset]:
    """Writes the tables of `gtd.rank`, and returns them."""
    found = []

    def rank(text: str, families: dict[str, Any], steps: int, **options: Any) -> None:
        found.append(gtd.rank(RULES, problems=families, rivals=[], steps=steps, **options))
        if text:
            report.text(text)
        report.results(stats.table(found[-1]))

    report.heading("Problems outside the suite")
    tasks = {
        kind: [random_task(FIRST_SEED + i, **changes) for i in range(2 if report.quick else 12)]
        for kind, changes in hard_problems.KINDS.items()
    }
    text = """Each cell is the error against TD's, from `gtd.rank`. The first families have 12
        random MDPs each, with 10 states and 4 features, and are tuned for 2,000 steps."""
    if report.quick:
        rank(text, {"ordinary": tasks["ordinary"]}, 100, hyper={"alpha": [0.01, 0.1], "eta": 1})
        return found
    rank(text, tasks, 2000)
    ordinary = tasks["ordinary"]
    rank("These runs last only 100 steps.", {"short runs": ordinary}, 100)
    rank("These are judged by the RMSVE.", {"by the RMSVE": ordinary}, 2000, metric="rmsve")
    hard = opposite(FIRST_SEED, 100, states=4, actions=3, features=3)
    rank(
        """These are 100 MDPs with 4 states, 3 actions and opposite policies at γ = 0.99, tuned for
        500 steps: without traces, and then with λ = 0.5.""",
        {"opposite policies": hard},
        500,
    )
    rank("", {"opposite policies, with traces": hard}, 500, hyper={"lam": 0.5})
    rank(
        """On these 20 MDPs each, TD converges but is near its edge of stability. Runs start far
        from the solution and last 3,000 steps. In "spirals" a mode turns far faster than it
        decays.""",
        {
            name: list(itertools.islice(near_the_edge(FIRST_SEED, name == "spirals"), 20))
            for name in ("spirals", "no rewards")
        },
        3000,
    )
    rank(
        """TD diverges on these, so the errors are against GTD2's, over 5,000 steps. They are
        Baird's counterexample with 12 states, and with rewards of three sizes.""",
        {f"a star with rewards of {size:g}": star(11, noise=size) for size in (0.1, 1, 10)},
        5000,
        baseline=gtd.gtd2,
    )
    return found


def verdicts(report: Report, found: list[xr.Dataset]) -> None:
    rows = []
    for ranking in found:
        for family in ranking.family.values:
            row = ranking.sel(family=[family])
            ratio = row.error_ratio.squeeze("family")
            own = ratio.sel(algorithm="hedged_td").item()
            averaged = own / ratio.sel(algorithm=[rule.name for rule in AVERAGED]).min().item()
            failures = count(row, "unstable").sel(algorithm=["hedged_td", "gtd2"]).values
            slack = SLACK if row.baseline.item() == "TD" else SLACK_AGAINST_GTD2
            cells = {
                f"{own:.3g} of {row.baseline.item()}'s": own <= slack,
                f"{averaged:.3g}": averaged <= SLACK_AGAINST_AVERAGING,
                "{} against {}".format(*failures): failures[0] <= failures[1],
            }
            rows.append(
                [family, *(k if holds else f"**{k}: fails**" for k, holds in cells.items())]
            )
    report.heading("Hedged TD against its targets")
    header = "Error", "Against the better averaged rival", "Unstable problems, against GTD2's"
    report.table(["Family", *header], rows)


def plateau(report: Report) -> None:
    steps = 100 if report.quick else 200_000
    cases = {f"{size:g}": two_states(size) for size in (0, 1, 10, 100)}
    rules = [gtd.damped_td, gtd.hedged_td, gtd.gtd2]
    results = gtd.sweep(rules, cases, {"alpha": 0.01}, seeds=8, steps=steps)
    late = [r.rmspbe.isel(step=slice(-25, None)).median(["step", "seed"]) for r in results.values()]
    start = results["gtd2"].rmspbe.values.flat[0]
    report.heading("Rewards without noise, where TD diverges")
    report.text(
        f"""On the θ → 2θ problem, the rewards make every TD error 0 at the solution. Each run
        starts at an RMSPBE of {start:.2g}. These are the medians over the last quarter of {steps:,}
        steps, at α = 0.01."""
    )
    rows = [[name, *(f"{x.sel(problem=name):.2g}" for x in late)] for name in cases]
    report.table(["The solution", *(rule.label for rule in rules)], rows)


def long_runs(report: Report) -> None:
    steps = 1000 if report.quick else 2**25
    cases = {
        "A star of 10 states": star(9),
        "The same with rewards": star(9, noise=1),
        "The same on-policy": star(9, True, 1),
    }
    rules = [gtd.hedged_td, gtd.damped_td, gtd.gtd2]
    options: Any = {"seeds": 2, "steps": steps, "curve_points": 257, "errors_at": "curve_points"}
    results = gtd.sweep(rules, cases, {"alpha": 0.003}, **options)
    report.heading("Long runs in float32")
    figure, axes = panels(list(cases))
    for ax, name in zip(axes, cases, strict=True):
        for rule, result in zip(rules, results.values(), strict=True):
            curve = result.rmspbe.sel(problem=name).mean("seed")[1:]
            ax.loglog(curve.step, curve, label=rule.label, **gtd.plot.look(rule) | {"marker": ""})
        ax.set(xlabel="Steps", ylabel="RMSPBE")
    axes[0].legend()
    report.figure(figure, "long_runs", f"Means of two runs of {steps:,} steps, at α = 0.003.")


def compositions(report: Report) -> None:
    network, alphas = gtd.networks.mlp([32, 32]), 2.0 ** np.arange(-12, 1)
    uses: dict[str, tuple[Any, ...]] = {
        "A horde on Rooms (RMSPBE)": (lambda rule: rule, problems.rooms(), {"lam": 0.5}, 5000),
        "ACE's critic (objective)": (
            lambda rule: gtd.actor_critic(rule, gtd.networks.aliased(), off_policy=True),
            problems.off_pac_counterexample(),
            {"actor_alpha": 0.1, "emphasis": 1},
            5000,
        ),
    }
    if not report.quick:
        tiles = gtd.features.tile_coding([-1.2, -0.07], [0.6, 0.07])
        car = problems.from_gymnax(
            "MountainCar-v0",
            discount=0.99,
            time_limit=1000,
            features=gtd.features.per_action(tiles, 3),
        )
        pole = problems.from_gymnax("CartPole-v1", discount=0.99)
        deep = {gtd.td: gtd.deep.td(network), gtd.damped_td: gtd.deep.damped_td(network)}
        curved = deep | {gtd.damped_td: gtd.deep.damped_td(network, curvature=True)}
        uses |= {
            "Q-learning on Mountain Car, with tiles (return)": (
                lambda rule: gtd.agent(rule, target=gtd.policies.greedy),
                car,
                {},
                50_000,
            ),
            "Q(λ) on CartPole, with a network (return)": (
                lambda rule: gtd.deep.control(deep[rule]),
                pole,
                {"lam": 0.8},
                100_000,
            ),
            "The same with curvature": (
                lambda rule: gtd.deep.control(curved[rule]),
                pole,
                {"lam": 0.8},
                100_000,
            ),
        }
    rows = []
    for name, (compose, problem, fixed, steps) in uses.items():
        row = [name]
        for learner in map(compose, (gtd.td, gtd.damped_td)):
            length = 100 if report.quick else steps
            swept = gtd.sweep(learner, problem, {"alpha": alphas, **fixed}, seeds=5, steps=length)
            fresh = gtd.rerun(stats.best(swept), learner, problem, seeds=20)
            largest = swept.alpha[~swept.diverged.any("seed")].max().item()
            row += [stats.text(stats.interval(fresh)), stats.text(largest)]
        rows.append(row)
    report.heading("Damped TD in other roles")
    report.text(
        """Five seeds choose α among the powers of 2 up to 1, and twenty others score it. The
        largest α is the largest at which none of the five diverged."""
    )
    report.table(["Use", "TD", "Largest α", "Damped TD", "Largest α"], rows)
    spiral(report)


def spiral(report: Report) -> None:
    network = gtd.networks.spiral()
    options: Any = {"seeds": 10, "steps": 100 if report.quick else 10**6, "metrics": "rmsve"}
    damped = [gtd.deep.damped_td(network, curvature=flag) for flag in (False, True)]
    learners = [gtd.deep.td(network), *damped, gtd.deep.maei_gtd2(network)]
    results = gtd.sweep(learners, problems.spiral(), {"alpha": 2e-7}, **options)
    figure, (ax,) = panels(["Tsitsiklis and Van Roy's spiral"])
    gtd.plot.learning_curves(results, ax).set_ylim(20, 500)
    report.figure(figure, "spiral", "A network of one weight, at α = 2·10⁻⁷, on ten seeds.")


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("own_rules", "Trying to break Hedged TD and Damped TD", argv)
    report.text(
        f"""**The families and the targets were fixed before the run.** On each family,
        [Hedged TD](../../own_rules.md) should have at most {SLACK} times TD's error, or
        {SLACK_AGAINST_GTD2} times GTD2's where TD diverges. It should have at most
        {SLACK_AGAINST_AVERAGING} times the error of the better of averaged TD and averaged TDC, and
        be unstable on no more problems than GTD2. The sections on rewards without noise, on long
        runs and on other roles have no target.

        The random problems are new to both rules. Both have met stars, spirals and opposite
        policies of other sizes or seeds before."""
    )
    verdicts(report, rankings(report))
    for section in plateau, long_runs, mending.section, compositions:
        section(report)
    report.write()


if __name__ == "__main__":
    main()
