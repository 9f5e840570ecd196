"""Labels a sweep's arrays, and records what is needed to run it again."""

import functools
import json
from typing import Any

import jax
import numpy as np
import xarray as xr

from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.grid import ProblemGrid
from gtd_jax.problems.problem import digest, plain
from gtd_jax.results.version import __version__
from gtd_jax.running import fingerprints
from gtd_jax.running.probing import Findings
from gtd_jax.running.tallies import Summary
from gtd_jax.sweeping.study import Group, Settings, Study
from gtd_jax.tracing import flags


def check_names(study: Study, groups: list[Group], weights: bool) -> None:
    """Refuse a sweep whose axes and variables could not stand in one Dataset."""
    names = [*study.grid.axes, *study.settings.axes, "seed", study.options.unit, "diverged"]
    names += [m.name + suffix for m in groups[0].job.measures for suffix in ("", "_mean", "_final")]
    names += ["theta", "feature", "prediction"] if weights else []
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]!r} would name two things in the result; rename one of them")
    shapes = {group.findings.state.theta.shape for group in groups}
    if weights and len(shapes) > 1:
        raise ValueError(
            f"weights=True needs weights of one shape, but these have {sorted(shapes)}"
        )


def grid_attributes(algorithm: Algorithm, grid: ProblemGrid, settings: Settings) -> dict[str, Any]:
    """The attributes that every result over a grid has. Structured ones are JSON text."""
    swept = {
        name: {"labels": labels.tolist(), "values": settings.values[name].tolist()}
        for name, labels in settings.axes.items()
    }
    return {
        "algorithm": algorithm.name,
        "label": algorithm.label,
        "family": algorithm.family,
        "variant": algorithm.variant,
        "problem_axes": json.dumps({name: own.tolist() for name, own in grid.axes.items()}),
        "problems": f"[{', '.join(problem.record for problem in grid.problems)}]",
        "swept": json.dumps(swept),
        "fixed": json.dumps(settings.fixed, default=plain, sort_keys=True),
        "gtd_jax_version": __version__,
        "jax_version": jax.__version__,
    }


@functools.lru_cache(maxsize=256)
def _of_experience(findings: Findings) -> dict[str, str]:
    return fingerprints.of_experience(
        findings.job, findings.problem, findings.hyper, findings.state.theta
    )


def _fingerprints(groups: list[Group]) -> dict[str, str]:
    each = [dict(group.job.fingerprints) | _of_experience(group.findings) for group in groups]
    return {key: digest([np.bytes_(prints[key]) for prints in each]) for key in each[0]}


def attributes(study: Study, groups: list[Group]) -> dict[str, Any]:
    """The attributes of a sweep's result."""
    job, options = groups[0].job, study.options
    return grid_attributes(study.algorithm, study.grid, study.settings) | {
        f"{options.unit}s": options.length,
        "curve_points": options.curve_points if options.every_point else int(options.curve_points),
        "metrics": json.dumps([measure.name for measure in job.measures]),
        "errors_at": "curve_points" if job.at_marks_only else "updates",
        "precision": "float64" if flags.x64() else "float32",
        "fingerprints": json.dumps(_fingerprints(groups)),
    }


def identity(study: Study, groups: list[Group], weights: bool, platform: str) -> dict[str, Any]:
    """All that decides a sweep's numbers, under the names by which a difference is reported."""
    record, settings = attributes(study, groups), study.settings
    kept = ("steps", "episodes", "curve_points", "metrics", "errors_at", "precision", "jax_version")
    problems = [(group.cells, [p.identity for p in group.problems]) for group in groups]
    hyper = settings.values | settings.constants
    return {
        **{key: record[key] for key in kept if key in record},
        **_fingerprints(groups),
        **{
            f"hyper-parameter {k}": v.tolist() if k in settings.values else plain(v)
            for k, v in hyper.items()
        },
        "swept hyper-parameters": list(settings.axes),
        "problems": digest(np.bytes_(json.dumps(problems))),
        "seeds": study.seeds.tolist(),
        "weights": weights,
        "platform": platform,
    }


def label(study: Study, groups: list[Group], summary: Summary) -> xr.Dataset:
    """A Dataset from arrays of [problems, settings, seeds, ...]."""
    job, unit = groups[0].job, study.options.unit
    coords = study.grid.axes | study.settings.axes | {"seed": study.seeds}
    dims = tuple(coords)

    def variable(array: np.ndarray, *more: str, **attrs: Any) -> tuple[Any, ...]:
        return (*dims, *more), array.reshape(*study.shape, *array.shape[3:]), attrs

    estimated = any(group.problems[0].estimated for group in groups)
    over = "curve points" if job.at_marks_only else "episodes" if job.by_episode else "updates"
    variables = {}
    for measure in job.measures:
        name = measure.name
        attrs = {"metric": name, "better": "higher" if measure.worst < 0 else "lower"}
        if estimated and not measure.of_episodes:
            attrs["estimated"] = "from samples"
        variables[f"{name}_mean"] = variable(summary.mean[name], **attrs, mean_over=over)
        variables[f"{name}_final"] = variable(summary.final[name], **attrs)
        if job.curves:
            variables[name] = variable(summary.curve[name][..., job.first_point :], unit, **attrs)
            coords[unit] = np.pad(groups[0].schedule.marks.astype(int), (1, 0))[job.first_point :]
    variables["diverged"] = variable(summary.diverged)
    if summary.state is not None:
        variables["theta"] = variable(
            summary.state, *("prediction", "feature")[5 - summary.state.ndim :]
        )
    return xr.Dataset(variables, coords, attributes(study, groups))
