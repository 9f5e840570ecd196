"""A search for a rule that costs O(n) a step, is never unstable, and keeps up with TD."""

from collections.abc import Callable, Sequence
from typing import Any

import optax
import xarray as xr

import gtd_jax as gtd
from experiments import leaderboard
from experiments.candidates import averaged, corrected
from experiments.leaderboard import HEADER, SLACK, count_unstable, passes, summary, worst
from experiments.report import Report
from gtd_jax import problems

FIRST_SEED = 100_000  # the suite's are below 200
HARDER = 3000


def adagrad(rule: gtd.Algorithm) -> gtd.Algorithm:
    return gtd.with_optimizer(rule, optax.adagrad)


# An aid, and the rules that get it. So does the TD that they are held against.
CANDIDATES: list[tuple[Callable[[gtd.Algorithm], gtd.Algorithm], list[gtd.Algorithm]]] = [
    (
        lambda rule: rule,
        [
            gtd.gq_plus,
            gtd.recompute_td_error(gtd.tdrc),
            gtd.recompute_td_error(gtd.gtd2),
            gtd.proximal_gtd2,
            *(corrected(eta, hybrid) for hybrid in (False, True) for eta in (1, 4, 16)),
            *(corrected(eta, gated=True) for eta in (1, 4, 16)),
            *(corrected(eta, faded=True) for eta in (1, 2)),
        ],
    ),
    (averaged, [corrected(4), corrected(4, hybrid=True)]),
    (adagrad, [gtd.gq_plus, gtd.gtd2]),
]


def outside_the_suite() -> dict[str, Any]:
    """Families like the suite's, with no problem in common."""

    def mdps(count: int, distances: Sequence[float], **options: Any) -> list[Any]:
        return [
            problems.random_mdp(
                FIRST_SEED + i, policy_distance=distances[i % len(distances)], **options
            )
            for i in range(count)
        ]

    features, spread = ("tabular", "inverted"), [0, 0.25, 0.5, 0.75, 1]
    tiny: dict[str, Any] = {"states": 3, "branching": 1, "discount": 0.99}
    return {
        "walks": [
            problems.random_walk_with_actions(k, 0.4, p) for k in features for p in (0.2, 0.6)
        ],
        "state_walks": [problems.random_walk(k, 0.45, p) for k in features for p in (0.55, 0.75)],
        "boyan": [problems.boyan_chain(20, discount) for discount in (0.95, 1.0)],
        "collision": [problems.collision(FIRST_SEED + i) for i in range(10)],
        "noisy_mdps": mdps(50, spread, states=6, features=4, action_values=True),
        "tiny_mdps": mdps(200, [1], features=4, action_values=True, **tiny),
        "tiny_state_mdps": mdps(100, [1], features=2, **tiny),
    }


def harder(number: int) -> Any:
    """Six kinds with opposite policies and deterministic moves, at γ = 0.99."""
    states, actions, features, by_action = [
        (2, 2, 3, True),
        (3, 2, 5, True),
        (3, 3, 4, True),
        (2, 2, 1, False),
        (4, 2, 3, False),
        (4, 3, 3, False),
    ][number % 6]
    return problems.random_mdp(
        2 * FIRST_SEED + number,
        states=states,
        actions=actions,
        features=features,
        branching=1,
        policy_distance=1,
        discount=0.99,
        action_values=by_action,
    )


def main(argv: Sequence[str] | None = None) -> None:
    report = Report(
        "search",
        "A search for a safe rule that keeps up with TD",
        argv,
        explore="stop before the suite",
    )
    families, candidates = outside_the_suite(), CANDIDATES
    if report.quick:
        families, candidates = {"boyan": families["boyan"]}, [(averaged, [corrected(4)])]
    report.text(
        f"""**The test, fixed before the search.** Candidates are ranked on problems outside the
        suite, for 1,000 steps, against a TD with the same aid. The finalist is the one with the
        lowest worst ratio among those that are unstable on the fewest problems. It alone runs the
        suite, once. It ships if it applies to every family there, is never unstable, and has at
        most {SLACK} times TD's error on each.

        **Added after a first round, and before any candidate ran the suite:** the two faded rules,
        and one more condition. The finalist must also be stable in the mean, by exact analysis, on
        {HARDER:,} further small MDPs, since a few hundred say little about "never".

        **Changed after a first finalist had run the suite:** `gtd.rank`'s test of stability, which
        was too lenient. The whole search was then run again, with the same candidates and problems.
        So two finalists have run the suite. The first was Faded GQ+ at η = 1, which did not pass.

        A name with η has it fixed; the others tune it for each problem. The rules are in
        `experiments/candidates.py`. In the tables, each takes the same
        [test of stability](../../ranking.md#stability) at the setting that was chosen.
        That test misses growth that a shrinking step hides, so it may count too few for the rules
        with Adagrad."""
    )
    rules: dict[str, tuple[gtd.Algorithm, gtd.Algorithm]] = {}
    rankings = []
    for aid, plain in candidates:
        aided_rules, baseline = {aided.label: aided for aided in map(aid, plain)}, aid(gtd.td)
        rankings.append(gtd.rank(aided_rules, problems=families, rivals=[], baseline=baseline))
        rules |= {name: (rule, baseline) for name, rule in aided_rules.items()}
    found = xr.concat(rankings, "algorithm")
    found = found.sortby([count_unstable(found), worst(found)])
    report.heading("Outside the suite")
    report.table(HEADER, summary(found))
    report.results(gtd.stats.table(found.isel(algorithm=slice(4))))
    if not report.options.explore:
        conclude(report, *rules[found.algorithm[0].item()])
    report.write()


def conclude(report: Report, finalist: gtd.Algorithm, baseline: gtd.Algorithm) -> None:
    options: Any = (leaderboard.QUICK if report.quick else {}) | {"rivals": baseline}
    ranking = gtd.rank({finalist.label: finalist}, baseline=baseline, **options)
    report.heading("The finalist on the suite")
    count = 3 if report.quick else HARDER
    grid = gtd.problem_grid(harder, number=range(count))
    try:
        verdicts = gtd.exact.sweep(finalist, grid, {"alpha": 1}, mean_square=False).mean_stable
    except ValueError as refusal:  # the gated rules and those with Adagrad are not affine
        if "not affine" not in str(refusal):
            raise
        safe, further = False, "cannot be shown stable on the further MDPs, since it is not affine"
    else:
        safe, lost = verdicts.all(), (~verdicts).sum().item()
        further = f"is unstable in the mean on {lost} of the {count:,} further MDPs"
    on_suite = passes(ranking)[0]
    report.text(
        f"""**{finalist.label} {"ships" if on_suite and safe else "does not ship"}.** It
        {"passes" if on_suite else "does not pass"} on the suite, and {further}."""
    )
    report.table(HEADER, summary(ranking))
    report.results(gtd.stats.table(ranking))


if __name__ == "__main__":
    main()
