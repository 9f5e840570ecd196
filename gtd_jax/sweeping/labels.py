"""Labels a sweep's arrays, and makes the record of what was run."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.grid import ProblemGrid
from gtd_jax.results import bounds
from gtd_jax.results.record import Axis, Json, MetricRecord, Past, Record, Runs, combined_code
from gtd_jax.results.version import __version__
from gtd_jax.running.kept import POSITION, STEPS_DONE
from gtd_jax.running.probing import Probe
from gtd_jax.running.resolved_metrics import ResolvedMetric
from gtd_jax.running.start import shapes_of
from gtd_jax.running.start_shapes import StartShapes, network_fingerprint
from gtd_jax.sweeping.layout import ResultLayout
from gtd_jax.sweeping.settings import Settings
from gtd_jax.sweeping.study import Group, Study
from gtd_jax.tracing import flags
from gtd_jax.tracing.fingerprints import calls_back, digest, recorded

# Unlike fingerprints, the shapes of a learner's arrays hold across precisions and versions of JAX.
WEIGHT_SHAPES = "the shapes of the weights"
STATE_SHAPES = "the shapes of the state"


def check_names(study: Study) -> None:
    """Refuses a sweep whose axes and variables could not stand in one Dataset."""
    names = [*study.grid.axes, *study.settings.coordinates, "seed", study.options.unit, "diverged"]
    for metric in study.groups[0].spec.metrics:
        names += [metric.name + suffix for suffix in ("", "_mean", "_final", "_entry")]
    names += ["theta", "feature", "prediction"] if study.keeps.weights else []
    if study.keeps.state:
        if len({group.problems[0].deterministic for group in study.groups}) > 1:
            raise ValueError("with keep_state=True, sweep streams apart from other problems")
        names += [STEPS_DONE, *_stored_shapes(study)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]!r} would name two things in the result; rename one of them")
    shapes = {
        jax.eval_shape(group.spec.weights, group.probe.state).shape
        for group in study.groups
        if study.keeps.weights
    }
    if len(shapes) > 1:
        raise ValueError(
            "weights=True needs weights of one shape on all problems and settings. Pass "
            "keep_state=True instead, and take a run's state with gtd.state_of"
        )


def _stored_shapes(study: Study) -> dict[str, tuple[int, ...]]:
    padded = {name: flat.shape for name, flat in study.padded_types.items()}
    return shapes_of(study.groups[0].probe.state) | padded


def _as_json(value: object) -> Json:
    if isinstance(value, Mapping):
        return {name: _as_json(entry) for name, entry in value.items()}
    if callable(value):
        return {"function": getattr(value, "__name__", type(value).__name__)}
    return np.asarray(value).tolist()


def grid_record(
    algorithm: Algorithm, grid: ProblemGrid, settings: Settings, runs: Runs | None = None
) -> Record:
    """Makes the record that every result over a grid has."""
    return Record(
        algorithm=algorithm.name,
        label=algorithm.label,
        family=algorithm.family,
        variant=algorithm.variant,
        built_in=algorithm.id == algorithm.name,
        problem_axes={name: labels.tolist() for name, labels in grid.axes.items()},
        problems=[problem.record for problem in grid.problems],
        swept={
            k: Axis(v.tolist(), list(map(_as_json, settings.along(k))))
            for k, v in settings.axes.items()
        },
        fixed={name: _as_json(value) for name, value in settings.fixed.items()},
        versions=(__version__, jax.__version__),
        runs=runs,
    )


def _code(study: Study, group: Group) -> dict[str, str]:
    """The fingerprints of a group's algorithm, and for an agent the shapes of its arrays.

    Those shapes identify an agent across versions, which its numbers cannot do.
    """
    code = {name: digest([np.bytes_(recorded(own))]) for name, own in group.probe.code.items()}
    if not group.spec.collector.follows_target:
        state = group.probe.state
        for name, arrays in (WEIGHT_SHAPES, getattr(state, "theta", state)), (STATE_SHAPES, state):
            code[name] = str(sorted(leaf.shape for leaf in jax.tree.leaves(arrays)))
    code = {name + group.settings.where: own for name, own in code.items()}
    if study.start:
        code["the state that they went on from"] = digest([np.bytes_(study.start.source)])
    return code


def _calls_back(group: Group) -> bool:
    codes = [*group.probe.code.values(), *(part.code for part in group.spec.metrics)]
    return any(map(calls_back, [*codes, group.problems[0].code]))


def _start_shapes(probe: Probe) -> Json:
    network = network_fingerprint(probe.adapter, probe.state, probe.example)
    return StartShapes.of(probe.example, network).as_json()


def record(study: Study) -> Record:
    """The record of a sweep."""
    options = study.options
    code: list[dict[str, str]] = [{} for _ in study.grid.problems]
    for group in study.groups:
        own = _code(study, group)
        for cell in group.cells:
            code[cell] |= own
    by_cell = {cell: group for group in study.groups for cell in group.cells}
    cell_groups = [by_cell[cell] for cell in sorted(by_cell)]

    def metric_record(number: int) -> MetricRecord:
        by_problem = [(group.spec.metrics[number], group.schedule.counted) for group in cell_groups]
        points = [int(np.sum(counted)) if metric.periodic else 0 for metric, counted in by_problem]
        return MetricRecord(
            by_problem[0][0].built_in,
            by_problem[0][0].better,
            [recorded(metric.code) for metric, _ in by_problem],
            points,
            by_problem[0][0].averaged and 0 < options.points <= options.length,
            dict(by_problem[0][0].arguments),
        )

    runs = Runs(
        unit=options.unit,
        length=options.length,
        curve_points="all" if options.curve_points == "all" else int(options.curve_points),
        errors_at=options.errors_at,
        precision="float64" if flags.x64() else "float32",
        metrics={
            metric.name: metric_record(number)
            for number, metric in enumerate(cell_groups[0].spec.metrics)
        },
        code=combined_code(code),
        past=study.start.past if study.start else Past(),
        calls_back=any(map(_calls_back, study.groups)),
    )
    sweep_record = grid_record(study.algorithm, study.grid, study.settings, runs)
    problems = [
        dataclasses.replace(problem, algorithm_code=own)
        for problem, own in zip(sweep_record.problems, code, strict=True)
    ]
    if study.keeps.state:
        problems = [
            dataclasses.replace(problem, start_shapes=_start_shapes(group.probe), padded=types)
            for problem, group, types in zip(problems, cell_groups, study.uneven_types, strict=True)
        ]
    return dataclasses.replace(sweep_record, problems=problems)


def _bounds_by_problem(study: Study, metric: ResolvedMetric) -> list[bounds.Bounds]:
    """A metric's bounds on each problem of the grid.

    A family gives none, since the members of these seeds do not speak for those of others.
    """
    by_cell = {
        cell: metric.bounds_on(problem)
        for group in study.groups
        if not group.per_seed
        for cell, problem in zip(group.cells, group.problems, strict=True)
    }
    return [by_cell.get(cell, metric.bounds or bounds.UNBOUNDED) for cell in range(len(study.grid))]


def layout(study: Study) -> ResultLayout:
    """Names the axes and the variables of a sweep's result."""
    spec = study.groups[0].spec
    state = study.groups[0].probe.state
    options = study.options
    coords = {**study.axes, **study.settings.coordinates}
    elapsed = study.start.past.elapsed if study.start else 0

    def variable(*extra_dims: str, **attrs: str | None) -> tuple[list[str], dict[str, str]]:
        return list(extra_dims), {name: value for name, value in attrs.items() if value}

    estimated = any(group.problems[0].estimated for group in study.groups)
    variables = {}
    for number, metric in enumerate(spec.metrics):
        name = metric.name
        attrs = {"metric": name, "built_in": metric.built_in, "better": metric.better}
        attrs["estimated"] = (
            "from samples"
            if estimated and not (metric.averaged or metric.shape or metric.arguments)
            else None
        )
        attrs[bounds.BOUNDS] = bounds.as_attribute(_bounds_by_problem(study, metric))
        default_mean_over = (
            "episodes" if spec.by_episode and not metric.of_transition else "updates"
        )
        mean_over = {
            "curve points" if g.spec.metrics[number].periodic else default_mean_over
            for g in study.groups
        }
        entry = [f"{name}_entry"] * len(metric.shape)
        coords |= dict(zip(entry, map(np.arange, metric.shape), strict=True))
        variables[f"{name}_mean"] = variable(
            *entry, **attrs, mean_over=" or ".join(sorted(mean_over))
        )
        variables[f"{name}_final"] = variable(*entry, **attrs)
        if spec.curves:
            variables[name] = variable(options.unit, *entry, **attrs)
            times = options.times(options.points).astype(int)
            coords[options.unit] = elapsed + times[spec.first_point :]
    variables["diverged"] = variable()
    if study.keeps.state:
        for name, shape in sorted({**_stored_shapes(study), STEPS_DONE: ()}.items()):
            variables[name] = variable(*(f"{name}_{axis}" for axis in range(len(shape))))
        if study.groups[0].problems[0].deterministic:
            variables[POSITION] = variable(f"{POSITION}_0")
    if study.keeps.weights:
        rank = jax.eval_shape(spec.weights, state).ndim
        variables["theta"] = variable(*["prediction", "feature"][-rank:])
    sizes = len(study.grid), study.settings.count, len(study.seeds)
    batches = [(group.cells, group.settings.numbers.tolist()) for group in study.groups]
    return ResultLayout(list(study.axes), coords, variables, sizes, batches, study.padded_types)
