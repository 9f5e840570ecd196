"""Which learner is as fast as TD where TD works, and safe where it does not?"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

import gtd_jax as gtd
from experiments.report import (
    Report,
    chosen_then_scored,
    grid_for,
    number,
    panels,
    shared_legend,
    with_interval,
)

ALPHAS = 2.0 ** np.arange(-9, 1.5, 2 / 3)
SHARED = {"eta": 4.0 ** np.arange(-2, 4), "reg": 4.0 ** np.arange(-4, 1)}
STEPS, RUNS, SLACK = 1000, 10, 1.05
DISTANCES = [0, 0.25, 0.5, 0.75, 1]
# States, features and branching: from noisy and coarse, to deterministic and exactly representable.
KINDS = [(3, 3, 2), (6, 4, 2), (3, 4, 1), (3, 6, 1)]
# Each with whether its "+" form runs too, which has the same limit of small steps.
LEARNERS = {
    gtd.gq2: False,
    gtd.ab: False,
    **dict.fromkeys([gtd.gq, gtd.hybrid_gq, gtd.tdgq], True),
    **dict.fromkeys([gtd.tdrc, gtd.regularize(gtd.hybrid_gq), gtd.regularize(gtd.tdgq)], True),
}


def mdp(number: int) -> Any:
    """Twenty in a row cover every kind at every distance between the policies."""
    states, features, branching = KINDS[kind(number)]
    return gtd.problems.random_mdp(
        number,
        states=states,
        features=features,
        branching=branching,
        policy_distance=DISTANCES[number % len(DISTANCES)],
        discount=0.99,
        action_values=True,
    )


def kind(number: Any) -> Any:
    return number // len(DISTANCES) % len(KINDS)


class Entry(NamedTuple):
    """A learner's results over the problems and its shared settings."""

    algorithm: gtd.Algorithm
    log_ratio: xr.DataArray  # of its error to TD's, on the problems where TD is stable
    unstable: xr.DataArray

    def on(self, numbers: Any) -> "Entry":
        parts = (
            own.isel(number=own.number.isin(numbers)) for own in (self.log_ratio, self.unstable)
        )
        return Entry(self.algorithm, *parts)

    def at(self, setting: dict[str, float]) -> "Entry":
        return Entry(self.algorithm, self.log_ratio.sel(setting), self.unstable.sel(setting))

    def points(self) -> list[tuple[float, float, dict[str, float]]]:
        """(share unstable, error against TD, setting) for every setting, from the safest."""
        share, ratio = self.unstable.mean("number"), self.log_ratio.mean("number")
        cells = [dict(zip(share.dims, index, strict=True)) for index in np.ndindex(share.shape)]
        found = [
            (share[c].item(), np.exp(ratio[c].item()), {str(k): share[c][k].item() for k in c})
            for c in cells
        ]
        return sorted(found, key=lambda point: point[:2])


def errors(algorithm: gtd.Algorithm, problems: Any, shared: dict[str, Any]) -> xr.DataArray:
    """Mean RMSPBE on fresh seeds, with α tuned for each problem and shared setting."""
    hyper = grid_for(algorithm, **shared)
    result = gtd.sweep(
        algorithm, problems, {"alpha": ALPHAS} | hyper, seeds=2 * RUNS, steps=STEPS, curve_points=0
    )
    fresh = chosen_then_scored(result, keep=list(hyper)).reset_coords(drop=True)
    return fresh.rmspbe_mean.mean("seed").astype(float)


def unstable(algorithm: gtd.Algorithm, problems: Any, shared: dict[str, Any]) -> xr.DataArray:
    hyper = {"alpha": 1} | grid_for(algorithm, **shared)
    return ~gtd.exact.sweep(algorithm, problems, hyper, mean_square=False).mean_stable


def measure(count: int, learners: dict[gtd.Algorithm, bool], shared: dict[str, Any]) -> list[Entry]:
    every = gtd.problem_grid(mdp, number=range(count))
    td_unstable = unstable(gtd.td, every, shared)
    where_td_works = gtd.problem_grid(mdp, number=td_unstable.number[~td_unstable].values)
    baseline = errors(gtd.td, where_td_works, shared)
    entries = [Entry(gtd.td, xr.zeros_like(baseline), td_unstable)]
    for base, with_plus in learners.items():
        verdicts = unstable(base, every, shared)
        for algorithm in [base, gtd.recompute_td_error(base)][: 1 + with_plus]:
            ratio = errors(algorithm, where_td_works, shared) / baseline
            entries.append(Entry(algorithm, xr.ufuncs.log(ratio.fillna(1)), verdicts))
    return entries


def against_td(log_ratio: xr.DataArray) -> xr.Dataset:
    """The geometric mean, with an interval from resampling the problems."""
    return gtd.stats.interval(log_ratio.rename(number="seed")).map(np.exp)


def draw(report: Report, entries: list[Entry], chosen: list[Entry]) -> None:
    figure, (ax,) = panels([""])
    figure.set_size_inches(9, 5.8)
    for entry, final in zip(entries, chosen, strict=True):
        front: list[tuple[float, float]] = []
        for share, ratio, _ in entry.points():
            if ratio < (front[-1][1] if front else np.inf):
                front.append((100 * share, ratio))
        look = gtd.plot.look(entry.algorithm)
        ax.plot(*np.reshape(front, (-1, 2)).T, linewidth=1, alpha=0.6, **look | {"marker": None})
        share, ratio, _ = final.points()[0]
        ax.plot(
            100 * share,
            ratio,
            label=entry.algorithm.label,
            markersize=7,
            markeredgecolor="white",
            **look,
        )
    ax.set_xscale("symlog", linthresh=1)
    ax.set_xticks(ticks := [0, 0.5, 1, 2, 5, 10], map(str, ticks))
    ax.set(xlabel="Unstable problems (%)", ylabel="Error against TD, where TD is stable")
    ax.grid(alpha=0.25)
    shared_legend(figure)
    caption = """On the held-out half; the lower left is best. A marker is the chosen setting, and a
        line joins a learner's best trade-offs over all its settings."""
    report.figure(figure, "leaderboard", caption)


def conclude(report: Report, safe: list[Entry]) -> None:
    ranked = sorted(safe, key=lambda entry: entry.log_ratio.mean().item())
    if not ranked:
        report.text(
            "**No learner wins on both**: none is stable on every held-out MDP and on Baird."
        )
        return
    label, ratio = ranked[0].algorithm.label, against_td(ranked[0].log_ratio)
    verdict = (
        f"**{label} wins on both.**" if ratio.high <= SLACK else "**No learner wins on both.**"
    )
    report.text(
        f"""{verdict} To win, a learner must be stable on every held-out MDP and on Baird, with an
        error whose whole interval lies below {SLACK} times TD's. The fastest of the {len(ranked)}
        safe ones is {label}, at {with_interval(ratio)}."""
    )
    for other in ranked[1:4]:
        gap = against_td(other.log_ratio - ranked[0].log_ratio)
        report.text(
            f"- {other.algorithm.label} has {with_interval(gap, digits=4)} times its error."
        )


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("leaderboard", "Speed against safety on random MDPs", argv)
    count, learners, shared = 1200, LEARNERS, SHARED
    if report.quick:
        count, learners, shared = (
            10,
            {gtd.tdrc: False},
            {"eta": np.array([1, 16]), "reg": np.array([0.01, 1])},
        )
    entries, (choosing, held_out) = measure(count, learners, shared), np.split(np.arange(count), 2)
    report.text(
        f"""{count:,} random MDPs with action values and γ = 0.99, of the kinds in the table's
        header (states / features / branching), at five distances between the policies from equal
        to opposite. Safety is exact: the sign of the expected update's eigenvalues. Speed is the
        mean RMSPBE over {STEPS:,} steps, with α tuned per problem on {RUNS} runs and scored on
        {RUNS} fresh ones, as a geometric mean of ratios to TD's, with a 95% interval over problems.
        Each learner gets one η from 4⁻²..4³ and one reg from 4⁻⁴..1: on the first half of the MDPs,
        the fastest of the settings with the fewest unstable problems. All numbers below are from
        the second half. These are small problems with linear features, constant steps and no
        traces, and say nothing beyond that."""
    )
    rows, chosen, safe = [], [], []
    for entry in entries:
        setting = entry.on(choosing).points()[0][2]
        chosen.append(own := entry.on(held_out).at(setting))
        baird = gtd.exact.stability(
            entry.algorithm, {"alpha": 1} | setting, gtd.problems.baird(True)
        )
        safe += [own] if baird.mean_stable and not own.unstable.any() else []
        kinds = [own.log_ratio[kind(own.log_ratio.number) == k] for k in range(len(KINDS))]
        rows.append(
            [
                entry.algorithm.label,
                ", ".join(f"{name} = {number(value)}" for name, value in setting.items()).replace(
                    "eta", "η"
                ),
                f"{own.unstable.sum().item()} ({own.unstable.mean().item():.1%})",
                "stable"
                if baird.mean_stable
                else f"grows, {number(baird.growth_rate, 2)} α a step",
                with_interval(against_td(own.log_ratio)),
                *(f"{np.exp(part.mean().item()):.2f}" if part.size else "" for part in kinds),
            ]
        )
    conclude(report, safe)
    draw(report, [entry.on(held_out) for entry in entries], chosen)
    header = ["Learner", "Setting", "Unstable", "Baird", "Error against TD"]
    report.table(header + [" / ".join(map(str, own)) for own in KINDS], rows)
    report.write()


if __name__ == "__main__":
    main()
