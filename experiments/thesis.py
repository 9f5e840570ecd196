"""Hackman 2012, "Faster Gradient-TD Algorithms": the figures of chapters 4, 5 and 7."""

import functools
from collections.abc import Sequence
from typing import Any

import xarray as xr

import gtd_jax as gtd
from experiments import thesis_claims
from experiments.report import Report, panels
from gtd_jax import stats

FEATURES = ["tabular", "inverted", "dependent"]
ON_POLICY_ALPHAS = [0.001, 0.003, 0.005, 0.008, 0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.5, 0.9]
ON_POLICY_ALPHAS += [1, 1.2, 1.4, 1.6, 1.8, 2]
ON_POLICY_ETAS = [0.1, 0.25, 0.5, 0.75, 1, 2, 4]
OFF_POLICY = {"alpha": [0.001, 0.01, 0.1, 0.25, 0.5, 0.9, 1, 1.5, 2], "eta": [0.25, 0.5, 1, 2, 4]}

GRADIENT = [gtd.gq_neu, gtd.gq2, gtd.gq]
HYBRIDS = [gtd.ab, gtd.hybrid_gq, gtd.tdgq]
FACTORED = [gtd.factored_gq, gtd.double_factored_gq]
WITH_PLUS = [form for plain in GRADIENT for form in (plain, gtd.recompute_td_error(plain))]
Results = dict[str, xr.Dataset]


def run_on_policy(features: list[str], quick: bool) -> Results:
    """Chapter 4. GQ2 also gets the larger η that the thesis mentions but does not plot."""
    problems = gtd.problem_grid(gtd.problems.random_walk_with_actions, features=features)
    run: Any = {"seeds": 2 * (3 if quick else 30), "episodes": 50 if quick else 1000}
    results = {}
    for algorithm in [gtd.sarsa, gtd.expected_sarsa, *WITH_PLUS]:
        etas = ON_POLICY_ETAS + ([8, 16] if algorithm is gtd.gq2 else [])
        hyper = {"alpha": ON_POLICY_ALPHAS} | ({"eta": etas} if "eta" in algorithm.hyper else {})
        result = gtd.sweep(algorithm, problems, hyper, curve_points="all", **run)
        results[algorithm.label] = result.sel(episode=slice(0, 200)).copy(deep=True)
    return results


def run_off_policy(features: list[str], quick: bool) -> Results:
    """Chapters 5 and 7."""
    problems = gtd.problem_grid(
        gtd.problems.random_walk_with_actions,
        features=features,
        behaviour=[b / 10 for b in range(2, 9)],
        target=[t / 10 for t in range(1, 10)],
    )
    run: Any = {"seeds": 2 * (2 if quick else 50), "steps": 500, "curve_points": 0}
    algorithms = [gtd.expected_sarsa, *WITH_PLUS, *FACTORED, *HYBRIDS]
    algorithms += map(gtd.recompute_td_error, HYBRIDS)
    return gtd.sweep(
        {algorithm.label: algorithm for algorithm in algorithms}, problems, OFF_POLICY, **run
    )


def draw(report: Report, number: str, caption: str, plot: Any, results: list[xr.Dataset]) -> None:
    """One of the thesis's figures, with a panel per feature set."""
    features = results[0].features.values
    figure, axes = panels([f"{name.capitalize()} features" for name in features])
    for ax, name in zip(axes, features, strict=True):
        plot([result.sel(features=name) for result in results], ax)
    if not axes[0].images:
        gtd.plot.legend(figure)
    report.figure(figure, f"figure_{number.replace('.', '_')}", f"**Figure {number}.** {caption}")


def chapter_4(report: Report, results: Results) -> None:
    best = stats.held_out(results)
    sarsas, gradient = ["Sarsa", "Expected Sarsa"], [a.label for a in GRADIENT]

    def curves(results: list[xr.Dataset], ax: Any) -> None:
        gtd.plot.learning_curves(results, ax).set_yscale("linear")
        ax.set_ylim(0, 1.1 * max(line.get_ydata().max(initial=0) for line in ax.lines))

    def along(name: str, labels: list[str]) -> tuple[Any, list[xr.Dataset]]:
        kept = stats.held_out({label: results[label] for label in labels}, keep=name)
        return functools.partial(gtd.plot.sensitivity, along=name), list(kept.values())

    def heat_map(results: list[xr.Dataset], ax: Any) -> None:
        gtd.plot.heat_map(results[0], ax).tick_params(labelsize="x-small")

    report.heading("Chapter 4: on-policy")
    draw(report, "4.2", "Each at its best α.", curves, [best[label] for label in sarsas])
    draw(report, "4.3", "Crosses mark step sizes at which a run diverged.", *along("alpha", sarsas))
    draw(
        report,
        "4.4",
        "Each at its best setting.",
        curves,
        [best[k] for k in [*gradient, sarsas[1]]],
    )
    draw(report, "4.5", 'With the "+" forms.', curves, list(best.values())[1:])
    draw(report, "4.6", "GQ+ at every setting.", heat_map, [results["GQ+"]])
    draw(report, "4.7", "At the best α for each η.", *along("eta", ["GQ", "GQ2", sarsas[1]]))
    summary(report, {label: result.rmspbe_mean for label, result in best.items()})


def chapters_5_and_7(report: Report, slices: dict[str, Results]) -> None:
    def plot(along: str, results: list[xr.Dataset], ax: Any) -> None:
        gtd.plot.problem_axis(results, ax, along=along)
        ax.set_xlabel(f"The {along}'s probability of going right")

    report.heading("Chapters 5 and 7: off-policy")
    for numbers, algorithms in [
        (["5.1", "5.2"], WITH_PLUS),
        (["5.3", "5.4"], [*FACTORED, gtd.gq]),
        (["7.1", "7.2"], [*HYBRIDS, gtd.gq]),
    ]:
        for number, (along, results) in zip(numbers, slices.items(), strict=True):
            caption = "Each at the one setting that is best on average; the other policy is 50/50."
            shown = [results[algorithm.label] for algorithm in [*algorithms, gtd.expected_sarsa]]
            draw(report, number, caption, functools.partial(plot, along), shown)
    report.text("For B50, averaged over the targets:")
    summary(
        report, {k: result.rmspbe_mean.mean("target") for k, result in slices["target"].items()}
    )


def summary(report: Report, scores: dict[str, xr.DataArray]) -> None:
    scaled = {
        label: (1000 * errors).assign_attrs(metric="Mean RMSPBE × 1,000")
        for label, errors in scores.items()
    }
    report.results(stats.table(scaled, columns="features", settings=False))


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("thesis", "Hackman 2012: Faster Gradient-TD Algorithms", argv)
    features = FEATURES[2:] if report.quick else FEATURES
    on_policy, off_policy = (
        run_on_policy(features, report.quick),
        run_off_policy(features, report.quick),
    )
    slices = {
        along: {
            k: stats.held_out(r.sel({other: 0.5}), average=along) for k, r in off_policy.items()
        }
        for along, other in [("target", "behaviour"), ("behaviour", "target")]
    }
    report.text(
        f"""The random walk with actions, on the thesis's grids:
        {on_policy["GQ"].sizes["seed"] // 2}
        runs of {on_policy["GQ"].episodes:,} episodes on-policy, and
        {off_policy["GQ"].sizes["seed"] // 2} runs of 500 steps for each pair of policies
        off-policy. Those runs choose the settings, and as many fresh ones give the numbers.
        Brackets and bands are 95% bootstrap intervals; † marks a setting on the grid's edge."""
    )
    claims = thesis_claims.judge(on_policy, off_policy, slices)
    thesis_claims.write_verdicts(report, claims)
    on_policy["GQ2"] = on_policy["GQ2"].sel(eta=ON_POLICY_ETAS)
    chapter_4(report, on_policy)
    chapters_5_and_7(report, slices)
    thesis_claims.write_evidence(report, claims)
    report.write()


if __name__ == "__main__":
    main()
