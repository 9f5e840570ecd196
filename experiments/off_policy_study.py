"""The eleven algorithms of Ghiassian and Sutton 2021, for the Collision and Rooms studies."""

import dataclasses
import math
from typing import Any

import numpy as np
import xarray as xr

import gtd_jax as gtd
from experiments.report import Report, panels
from gtd_jax import stats

FULL_GRID = {
    "alpha": 2.0 ** np.arange(-18, 1),
    "lam": [0, 0.1, 0.2, 0.3, 0.5, 0.75, 0.875, 0.9, 0.9375, 0.96875, 0.984375, 1],
    "eta": 2.0 ** np.arange(-6, 9),
    "followon_decay": [0, 0.2, 0.4, 0.6, 0.8, 1],
}
QUICK_GRID = {"alpha": [2**-9, 2**-7], "lam": [0, 0.5, 1], "eta": [1], "followon_decay": [0.4]}
DECAYING_ETD = dataclasses.replace(gtd.etd, name="etd_decay", label="ETD with decay", variant=2)


def contenders(grid: dict[str, Any], xi_max: float) -> dict[gtd.Algorithm, dict[str, Any]]:
    """Each algorithm with its hyper-parameters."""
    traced = {"alpha": grid["alpha"], "lam": grid["lam"]}
    two_rates = [gtd.tdc, gtd.gtd2, gtd.htd, gtd.proximal_gtd2]
    return {
        gtd.td: traced,
        gtd.tdrc: traced,
        gtd.abtd: {"alpha": grid["alpha"], "zeta": grid["lam"], "xi_zero": 1, "xi_max": xi_max},
        **dict.fromkeys(two_rates, traced | {"eta": grid["eta"]}),
        gtd.etd: traced,
        DECAYING_ETD: traced | {"followon_decay": grid["followon_decay"]},
        gtd.tree_backup: traced,
        gtd.vtrace: traced | {"rho_clip": np.inf},
    }


def run_study(
    report: Report, name: str, problem: Any, hyper: Any, **run: Any
) -> dict[str, xr.Dataset]:
    """Sweep, draw and tabulate. Returns each algorithm on fresh seeds, at its best for every λ."""
    sweeps, fresh = {}, {}
    for algorithm, grid in list(hyper.items())[: 3 if report.quick else None]:
        result = gtd.sweep(algorithm, problem, grid, metrics="rmsve", curve_points=0, **run)
        trace = "zeta" if "zeta" in grid else "lam"
        again = gtd.rerun(stats.best(result, keep=trace), algorithm, problem, curve_points=100)
        sweeps[algorithm.label], fresh[algorithm.label] = (as_lam(r) for r in (result, again))
    best = {k: result.sel(lam=stats.best(sweeps[k]).lam.item()) for k, result in fresh.items()}
    settings = sum(math.prod(result.diverged.shape[:-1]) for result in sweeps.values())
    report.text(
        f"""{settings:,} settings × {run["seeds"]} runs × {run["steps"]:,} steps, or
        {settings * run["seeds"] * run["steps"] / 1e9:.1f} billion updates, choose the settings. As
        many fresh runs score them, with 95% intervals. For ABTD, λ stands for ζ. † marks a setting
        with α, η or the decay on the grid's edge."""
    )

    figure, (left, right) = panels(["At the best setting", "At the best setting for each λ"])
    figure.set_size_inches(10, 4.6)
    gtd.plot.learning_curves(best, left)
    gtd.plot.sensitivity(fresh, right, along="lam")
    gtd.plot.legend(figure)
    report.figure(figure, f"{name}_best", "On the fresh runs.")

    lams = [0, 0.5, 1]
    figure, axes = panels([f"λ = {lam}" for lam in lams], sharey=True)
    for ax, lam in zip(axes, lams, strict=True):
        gtd.plot.sensitivity({k: result.sel(lam=lam) for k, result in sweeps.items()}, ax)
    axes[0].set_ylim(0.9 * min(result.rmsve_mean.mean().item() for result in best.values()), 1.3)
    gtd.plot.legend(figure)
    report.figure(figure, f"{name}_sensitivity", "On the choosing runs. Crosses mark divergence.")

    def score(result: xr.Dataset) -> str:
        return stats.text(stats.interval(result))

    report.table(
        ["Algorithm", "Best mean RMSVE", "Setting", "At λ = 0", "At λ = 1"],
        [
            [
                k,
                score(result),
                stats.setting_text(result),
                *(score(fresh[k].sel(lam=lam)) for lam in (0, 1)),
            ]
            for k, result in best.items()
        ],
    )
    return fresh


def as_lam(result: xr.Dataset) -> xr.Dataset:
    """ABTD's ζ under the name λ, so that it can share an axis with the others."""
    if "zeta" not in result.dims:
        return result
    return result.rename(zeta="lam").assign_attrs(swept=result.swept.replace('"zeta"', '"lam"'))
