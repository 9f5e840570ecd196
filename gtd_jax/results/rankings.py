"""What tables and plots know of a result of `gtd.rank`."""

import math

import xarray as xr

RANKED = "ranked"
NO_BASELINE = "no baseline"
DOES_NOT_APPLY = "does not apply"
BASELINE_LABEL = "baseline_label"
STABILITY_TEST = "stability_test"  # the attribute that holds the version of that test
_AT_SMALL_STEP = "unstable_at_small_step"  # absent up to version 2 of the test


def is_ranking(result: xr.Dataset) -> bool:
    return "error_ratio" in result and "status" in result


def as_grid(ranking: xr.Dataset) -> xr.Dataset:
    """Returns a ranking with both of its axes, restoring any that a selection has dropped."""
    if not isinstance(ranking, xr.Dataset) or not is_ranking(ranking):
        raise ValueError(f"expected a result of gtd.rank, got {type(ranking)}")
    if (
        _AT_SMALL_STEP in ranking
        and (ranking[_AT_SMALL_STEP].isnull() & (ranking.unstable >= 0)).any()
    ):
        raise ValueError(
            "this joins a ranking from before version 0.4.0 to a later one, but their problems and "
            "their tests of stability differ. Rank all the rules again"
        )
    if "algorithm" not in ranking.dims:
        label = ranking.label.item()
        ranking = ranking.expand_dims("algorithm").assign_coords(label=("algorithm", [label]))
    return ranking if "family" in ranking.dims else ranking.expand_dims("family")


def _instability(cell: xr.Dataset) -> str:
    """Says how often a rule is unstable, such as "3% unstable". It is empty if that is never."""
    if not (share := cell.unstable.item()) > 0:
        return ""
    # A ranking without a version mixes exact verdicts with more lenient, sampled ones.
    suffix = " (sampled)" * (
        STABILITY_TEST not in cell.attrs and cell.stability.item() == "sampled"
    )
    return f"{_percent(share)} unstable{suffix}"


def _instability_at_small_step(cell: xr.Dataset) -> str:
    """Says how much of that is left at a small step, if there is any and the ranking knows."""
    if _AT_SMALL_STEP not in cell or not cell.unstable > 0:
        return ""
    return f"{_percent(cell[_AT_SMALL_STEP].item())} at a small step"


def _long_run(cell: xr.Dataset) -> str:
    """Says where a typical long run ends, if that is finite and above its start."""
    ratio = cell.long_run.item() if "long_run" in cell else 0
    return f"ends at {float(f'{ratio:.2g}'):g} times its start" if 1.05 < ratio < math.inf else ""


def warnings(cell: xr.Dataset) -> list[str]:
    """All that the long runs show against a rule on one family."""
    found = _instability(cell), _instability_at_small_step(cell), _long_run(cell)
    return [text for text in found if text]


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.3g}'):g}%"


def edge_mark(cell: xr.Dataset) -> str:
    """† if a wider range might help over a twentieth of a family. Up to 0.2.0, if it might any."""
    return " †" * bool(cell.on_edge > (0.05 if "baseline" in cell.coords else 0))


def family_names(ranking: xr.Dataset) -> list[str]:
    """Names the families, and the baseline of any whose errors are not divided by the usual one."""
    names = list(map(str, ranking.family.values))
    if "baseline" not in ranking.coords:
        return names
    baselines = ranking.baseline.broadcast_like(ranking.family).values
    return [
        name if baseline == ranking.attrs.get(BASELINE_LABEL) else f"{name} (against {baseline})"
        for name, baseline in zip(names, baselines, strict=True)
    ]


def corner(ranking: xr.Dataset) -> str:
    """The heading over the families, with the version of the suite that they are from."""
    version = ranking.attrs.get("suite_version")
    return "Family" if version is None else f"Family (suite version {version})"
