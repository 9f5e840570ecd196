"""The thesis's claims, each judged by paired comparisons on fresh seeds."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from experiments.report import Report
from gtd_jax import stats

MARGIN = 0.05  # errors within this share of each other are alike
FOR, AGAINST, UNDECIDED = "for", "against", "undecided"
ES = "Expected Sarsa"
Results = dict[str, xr.Dataset]
_LISTED = 18


class Case(NamedTuple):
    """One comparison of A with B, and which way it speaks."""

    name: str
    a: float
    b: float
    difference: xr.Dataset
    speaks: str


def cases(name: str, a: xr.DataArray, b: xr.DataArray, low: float, high: float) -> Iterator[Case]:
    """At every point of their axes, test that (A − B) / B lies between `low` and `high`."""
    if not a.size:  # the small version lacks some feature sets
        return
    differences = stats.compare(a, b)
    for index in itertools.product(*(range(size) for size in differences.sizes.values())):
        point = dict(zip(differences.sizes, index, strict=True))
        found, first, second = (
            differences.isel(point),
            a.isel(point).mean().item(),
            b.isel(point).mean().item(),
        )
        if np.isinf(first) and np.isinf(second):
            continue
        least, most = (bound * abs(second) if bound else 0 for bound in (low, high))
        inside = (low == -np.inf or found.low > least) and (high == np.inf or found.high < most)
        speaks = FOR if inside else AGAINST if found.low > most or found.high < least else UNDECIDED
        place = [
            f"{v}" if k == "features" else f"{k} {v:g}" for k in point for v in [found[k].item()]
        ]
        yield Case(", ".join([name, *place]), first, second, found, speaks)


def lower(name: str, a: xr.DataArray, b: xr.DataArray, by: float = 0) -> list[Case]:
    return list(cases(name, a, b, -np.inf, -by))


def higher(name: str, a: xr.DataArray, b: xr.DataArray, by: float = 0) -> list[Case]:
    return list(cases(name, a, b, by, np.inf))


def alike(name: str, a: xr.DataArray, b: xr.DataArray, margin: float = MARGIN) -> list[Case]:
    return list(cases(name, a, b, -margin, margin))


def score(result: xr.Dataset, **options: Any) -> xr.DataArray:
    return stats.held_out(result, **options).rmspbe_mean


def only(values: xr.DataArray, *features: str) -> xr.DataArray:
    return values.isel(features=values.features.isin(features))


def pairs(
    test: Callable[..., list[Case]], scores: dict[str, xr.DataArray], *names: tuple[str, str]
) -> list[Case]:
    return [case for a, b in names for case in test(f"{a} vs {b}", scores[a], scores[b])]


def on_policy_claims(results: Results) -> dict[str, list[Case]]:
    wide, results = results["GQ2"], results | {"GQ2": results["GQ2"].sel(eta=slice(None, 4))}
    best = {label: score(result) for label, result in results.items()}
    by_alpha = {label: score(results[label], keep="alpha") for label in (ES, "Sarsa")}
    by_eta = {k: score(results[k].sel(eta=slice(None, 2)), keep="eta") for k in ("GQ", "GQ2")}
    small, large = (score(results["GQ+"].sel(eta=s)) for s in (slice(None, 0.25), slice(0.5, None)))
    unlike = {label: only(errors, "dependent") for label, errors in best.items()}
    like = {label: only(errors, "tabular", "inverted") for label, errors in best.items()}
    return {
        "Expected Sarsa beats Sarsa at every α": pairs(lower, by_alpha, (ES, "Sarsa")),
        "From slowest: GQ-NEU, GQ2, GQ, Expected Sarsa": pairs(
            higher, best, *itertools.pairwise(["GQ-NEU", "GQ2", "GQ", ES])
        ),
        "GQ+ matches Expected Sarsa, except on dependent features": (
            pairs(alike, like, ("GQ+", ES)) + pairs(higher, unlike, ("GQ+", ES))
        ),
        "Recomputing the TD error helps every method": pairs(
            lower, best, *[(f"{label}+", label) for label in ("GQ-NEU", "GQ2", "GQ")]
        ),
        "GQ+ is best at small η": lower("η ≤ 0.25 vs η ≥ 0.5", small, large),
        "GQ beats GQ2 up to η = 2": pairs(lower, by_eta, ("GQ", "GQ2")),
        "GQ2 gains nothing from η above 4": higher(
            "η > 4 vs η ≤ 4", score(wide.sel(eta=slice(5, None))), best["GQ2"], -MARGIN
        ),
    }


def spread(result: xr.Dataset, along: str) -> xr.DataArray:
    """The hardest policy's error less the easiest's; the choosing seeds say which those are."""
    chosen = stats.best(result.isel(seed=slice(result.sizes["seed"] // 2)), average=along)
    means, fresh = chosen.rmspbe_mean.mean("seed"), score(result, average=along)
    hardest, easiest = (
        fresh.sel({along: end.variable}, drop=True)
        for end in (means.idxmax(along), means.idxmin(along))
    )
    return hardest.reset_coords(drop=True) - easiest.reset_coords(drop=True)


def same_ranking(results: Results, shared: dict[str, xr.DataArray]) -> list[Case]:
    """Neighbours in the ranking under one setting, compared again with a setting per target."""
    labels = [ES, "GQ+", "GQ", "GQ2+", "GQ2", "GQ-NEU+", "GQ-NEU"]
    tuned = {label: score(results[label].sel(behaviour=0.5)).mean("target") for label in labels}
    found = []
    for features in shared[ES].features.values:
        order = sorted(labels, key=lambda label: only(shared[label], features).mean().item())
        with_features = {label: only(values, features) for label, values in tuned.items()}
        found += pairs(lower, with_features, *itertools.pairwise(order))
    return found


def off_policy_claims(results: Results, slices: dict[str, Results]) -> dict[str, list[Case]]:
    targets, behaviours = (
        {k: r.rmspbe_mean for k, r in slices[a].items()} for a in ("target", "behaviour")
    )
    means = {label: errors.mean("target") for label, errors in targets.items()}
    t50_means = {label: errors.mean("behaviour") for label, errors in behaviours.items()}
    hard = {label: only(errors, "inverted", "dependent") for label, errors in means.items()}
    at_t10 = {
        k: only(errors, "inverted", "dependent").sel(target=[0.1]) for k, errors in targets.items()
    }
    on_policy = {"behaviour": 0.5, "target": 0.5, "alpha": 0.25, "eta": 0.25}
    equal = {
        label: score(result.sel({k: v for k, v in on_policy.items() if k in result.dims}))
        for label, result in results.items()
    }

    def harder(name: str, values: xr.DataArray, along: str, sign: int) -> list[Case]:
        leaning = sign * (values[along] - 0.5)
        return higher(
            name, values[{along: leaning > 0}].mean(along), values[{along: leaning < 0}].mean(along)
        )

    gq, factored = results["GQ"], [("Factored GQ", "GQ"), ("Double-Factored GQ", "GQ")]
    return {
        "The behaviour policy matters more than the target": higher(
            "GQ's range over behaviours vs over targets",
            spread(gq.sel(target=0.5), "behaviour"),
            spread(gq.sel(behaviour=0.5), "target"),
        ),
        "Left-leaning targets and right-leaning behaviours are harder": (
            harder("GQ, T10–40 vs T60–90", targets["GQ"], "target", -1)
            + harder("GQ, B60–80 vs B20–40", behaviours["GQ"], "behaviour", 1)
        ),
        "Tuning for each target separately keeps the ranking": same_ranking(results, means),
        "The factored forms are worse than GQ": [
            case._replace(name=f"{name}: {case.name}")
            for name, errors in {"B50": means, "T50": t50_means}.items()
            for case in pairs(higher, errors, *factored)
        ],
        "The hybrids equal Expected Sarsa on-policy (to 0.01%, at α = 0.25)": pairs(
            functools.partial(alike, margin=1e-4), equal, ("Hybrid-GQ", ES), ("TDGQ", ES)
        ),
        "Hybrid-GQ practically dominates GQ": (
            pairs(lower, targets, ("Hybrid-GQ", "GQ"))
            + pairs(lower, behaviours, ("Hybrid-GQ", "GQ"))
        ),
        "TDGQ is worse than GQ at T10, on inverted and dependent features": pairs(
            higher, at_t10, ("TDGQ", "GQ")
        ),
        "AB is far worse (by half again) on inverted and dependent features": pairs(
            functools.partial(higher, by=0.5), hard, ("AB", "GQ")
        ),
        'The "+" forms of chapter 7 perform alike, except AB+': (
            pairs(alike, means, ("Hybrid-GQ+", "GQ+"), ("TDGQ+", "GQ+"))
            + pairs(functools.partial(higher, by=MARGIN), means, ("AB+", "GQ+"))
        ),
    }


def judge(
    on_policy: Results, off_policy: Results, slices: dict[str, Results]
) -> dict[str, list[Case]]:
    return on_policy_claims(on_policy) | off_policy_claims(off_policy, slices)


def verdict(evidence: list[Case]) -> str:
    heard = {case.speaks for case in evidence}
    if AGAINST in heard:
        return "Fails in part" if FOR in heard else "Fails"
    if FOR in heard:
        return "Holds where decided" if UNDECIDED in heard else "Holds"
    return "Undecided"


def write_verdicts(report: Report, claims: dict[str, list[Case]]) -> None:
    report.heading("Verdicts")
    report.text(
        f"""Each claim is split into paired comparisons of mean RMSPBE. One speaks for the claim if
        its whole interval agrees with it, and against if none of it does. "Alike" and "no gain"
        mean within {MARGIN:.0%}. Cases in which both sides diverged say nothing and are not
        counted. The intervals are not corrected for their number. The measurements are below."""
    )
    counts = {
        claim: collections.Counter(case.speaks for case in claim_cases)
        for claim, claim_cases in claims.items()
    }
    report.table(
        ["Claim", "Verdict", "For", "Against", "Undecided"],
        [
            [k, f"**{verdict(claims[k])}**", n[FOR], n[AGAINST], n[UNDECIDED]]
            for k, n in counts.items()
        ],
    )


def write_evidence(report: Report, claims: dict[str, list[Case]]) -> None:
    report.heading("Evidence")
    report.text("Errors are mean RMSPBE × 1,000.")
    for claim, evidence in claims.items():
        shown, note = evidence, ""
        if len(evidence) > _LISTED:
            agreeing = [case for case in evidence if case.speaks == FOR]
            closest = sorted(agreeing, key=lambda case: abs(case.a / case.b - 1))[:3]
            shown = [case for case in evidence if case.speaks != FOR] + closest
            note = f" Of the {len(agreeing)} cases for it, the three closest are shown."
        report.text(f"**{claim}.** {verdict(evidence)}.{note}")
        report.table(
            ["A vs B", "A", "B", "A − B", "Speaks"],
            [
                [
                    c.name,
                    stats.text(1000 * c.a),
                    stats.text(1000 * c.b),
                    stats.text(1000 * c.difference),
                    c.speaks,
                ]
                for c in shown
            ],
        )
