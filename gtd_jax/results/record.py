"""The record of an experiment, which a result keeps in its attributes.

Checkpoints, `merge`, `rerun` and `compare` all use it to tell whether two experiments are the same.
"""

import dataclasses
import json
import reprlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

Json: TypeAlias = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None
Label: TypeAlias = str | int | float
Better: TypeAlias = Literal["lower", "higher"]
Topic: TypeAlias = Literal[
    "name", "code", "problems", "fixed", "swept", "length", "start_state", "measurement"
]

SETTING = "setting"
MEAN_POINTS = 100  # the points of a default curve, including the start, which a mean leaves out
_ROUNDING = 1e-5  # how far the projections of one problem may lie apart on two machines
_FORMAT_1_METRICS = ("rmspbe", "rmsve", "rmsbe", "neu", "value", "episode_return", "episode_length")


def even_times(length: int, points: int) -> np.ndarray:
    """The times of a curve: at most `points`, evenly spread from the start to the end."""
    return np.rint(np.linspace(0, length, min(points, length + 1))).astype(np.int32)


def state_names(variables: Iterable[Hashable]) -> list[str]:
    """Those of a result's variables that are arrays of kept states."""
    return [name for name in map(str, variables) if f"{name}.".startswith(("state.", "state["))]


class Sketch(NamedTuple):
    """A summary of a problem that identifies it up to rounding.

    Attributes:
        outline: A hash of the parts of its definition that do not depend on the hardware.
        projections: Weighted sums of the other parts, such as features and sampled rewards.
    """

    outline: str
    projections: Sequence[float]


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class ProblemRecord:
    """The record of one problem of a grid.

    Attributes:
        digest: A hash of the arrays that it was given. For a family, those of member 0.
        factory: The name of the function that made it.
        arguments: That function's arguments. Large arrays and functions are only named.
        code: The precision and a fingerprint of the caller's functions, if it has any.
        per_seed: Whether it is a family, with another member for each seed.
        resampled: Whether its seeds are resamples of one log, and so not independent runs.
        deterministic: Whether all seeds get the same experience, as on a stream.
        sketch: What tells it from other problems. Results up to release 0.2.0 have none.
        former_digest: The digest that those results have for it, if that differs from `digest`.
        start_shapes: If states were kept, the shapes that they were made from on this problem.
        algorithm_code: What `Runs.code` would be if this problem had been swept alone.
        padded: The true types of the kept arrays that differ between the problems.
    """

    digest: str
    factory: str = ""
    arguments: Mapping[str, Json] = dataclasses.field(default_factory=dict)
    code: str = ""
    per_seed: bool = False
    resampled: bool = False
    sketch: Sketch | None = None
    former_digest: str = ""
    start_shapes: Json = None
    deterministic: bool = False
    algorithm_code: Mapping[str, str] = dataclasses.field(default_factory=dict)
    padded: Mapping[str, ArrayType | None] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "ProblemRecord":
        """Reads it from the JSON of any file format."""
        sketch = Sketch(*fields["sketch"]) if fields.get("sketch") else None
        resampled = fields.get("resampled", fields.get("factory") == "from_log")
        padded = {
            name: own and ArrayType(tuple(own[0]), own[1])
            for name, own in fields.get("padded", {}).items()
        }
        return cls(**{**fields, "sketch": sketch, "resampled": resampled, "padded": padded})

    def __str__(self) -> str:
        return (
            f"{self.factory or 'problem'}{' per seed' if self.per_seed else ''} {self.digest[:8]}"
        )

    def same_as(self, other: "ProblemRecord", by_code: bool) -> bool:
        """Whether two records describe the same problem.

        `by_code` also compares the fingerprints of their functions. That only makes sense if both
        were recorded with the same versions.
        """
        by_code &= self.code.partition(" ")[0] == other.code.partition(" ")[0]
        if self.per_seed != other.per_seed or (by_code and self.code != other.code):
            return False
        # The same functions define the same problem, even where chaos makes their samples differ.
        same_functions = bool(self.code) and self.code == other.code
        if self.sketch and other.sketch:
            gaps = (
                abs(a - b)
                for a, b in zip(self.sketch.projections, other.sketch.projections, strict=True)
            )
            return self.sketch.outline == other.sketch.outline and (
                same_functions or all(gap <= _ROUNDING for gap in gaps)
            )
        if (self.former_digest or self.digest) == (other.former_digest or other.digest):
            return True
        return same_functions and self._arguments_are_whole and self.arguments == other.arguments

    @property
    def _arguments_are_whole(self) -> bool:
        """Whether the arguments and the functions together define the problem.

        They do not if a large array was only named.
        """
        abridged = isinstance(self.arguments.get("initial_weights"), str)
        return self.factory in ("from_environment", "from_gymnax") and not abridged


@dataclasses.dataclass(frozen=True)
class MetricRecord:
    """The record of one metric. The sequences have an entry per problem.

    Attributes:
        built_in: Which built-in metric it is, under whatever name. Empty for a custom metric.
        better: Whether "lower" or "higher" is better, or None if it has no direction.
        code: Fingerprints of the caller's function.
        mean_points: How many points its mean is over, or 0 if it is over every update or episode.
        averaged: Whether a point of its curve is a mean over the episodes or steps since the
            previous point. Up to format 2, it was always a single value.
        arguments: Those of the function in `gtd.metrics` that made it, if one did.
    """

    built_in: str
    better: Better | None
    code: Sequence[str]
    mean_points: Sequence[int]
    averaged: bool = False
    arguments: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @property
    def curve_point(self) -> str:
        """What a point of its curve is, for messages."""
        return "a mean since the last" if self.averaged else "a single value"


class Axis(NamedTuple):
    """A swept hyper-parameter: the labels on its coordinate, and the values that they stand for."""

    labels: list[Label]
    values: list[Json]


class Past(NamedTuple):
    """The training that runs continued from.

    Attributes:
        stages: A description of each earlier stage.
        elapsed: The step or episode at which the curves begin.
    """

    stages: Sequence[str] = ()
    elapsed: int = 0


@dataclasses.dataclass(frozen=True)
class Runs:
    """How the runs of a sweep were set up. An exact result has no runs.

    Attributes:
        unit: What `length` counts.
        length: The length of each run.
        curve_points: The argument of that name, as it was passed.
        errors_at: The argument of that name, as it was passed.
        precision: "float32" or "float64".
        metrics: The record of each metric, by name.
        code: Fingerprints of the algorithm's functions, keyed by their names in error messages.
        past: The training that the runs continued from.
        calls_back: Whether the runs called Python code, which no fingerprint takes in.
    """

    unit: Literal["step", "episode"]
    length: int
    curve_points: int | str
    errors_at: str
    precision: str
    metrics: Mapping[str, MetricRecord]
    code: Mapping[str, str]
    past: Past
    calls_back: bool = False


@dataclasses.dataclass(frozen=True)
class Record:
    """Everything that a result's attributes say. The seeds and numbers are in the result itself.

    Attributes:
        algorithm: The algorithm's name.
        label: The algorithm's name in plots.
        family: The algorithm's family, which chooses its colour.
        variant: Its number within the family, which chooses its line style.
        built_in: Whether it is the library's algorithm of that name. None in format 1.
        problem_axes: The labels along each problem axis.
        problems: The problems of the grid, in row-major order.
        swept: The hyper-parameters that are axes.
        fixed: The hyper-parameters that have one value.
        versions: The versions of gtd_jax and of JAX.
        runs: How the runs were set up, or None for an exact result.
    """

    algorithm: str
    label: str
    family: str
    variant: int
    built_in: bool | None
    problem_axes: Mapping[str, list[Label]]
    problems: Sequence[ProblemRecord]
    swept: Mapping[str, Axis]
    fixed: Mapping[str, Json]
    versions: tuple[str, str]
    runs: Runs | None = None

    def attributes(self) -> dict[str, str | int]:
        """Converts the record to a Dataset's attributes. Structured values become JSON text."""
        plain: dict[str, str | int] = {
            "algorithm": self.algorithm,
            "label": self.label,
            "family": self.family,
            "variant": self.variant,
            "gtd_jax_version": self.versions[0],
            "jax_version": self.versions[1],
        }
        structured: dict[str, object] = {
            "built_in": self.built_in,
            "problem_axes": self.problem_axes,
            "problems": [vars(problem) for problem in self.problems],
            "swept": {name: axis._asdict() for name, axis in self.swept.items()},
            "fixed": dict(sorted(self.fixed.items())),
        }
        if runs := self.runs:
            periodic = any(any(metric.mean_points) for metric in runs.metrics.values())
            plain |= {
                f"{runs.unit}s": runs.length,
                "curve_points": runs.curve_points,
                "errors_at": "curve_points" if periodic else "updates",
                "errors_at_argument": runs.errors_at,
                "precision": runs.precision,
            }
            structured |= {
                "metrics": list(runs.metrics),
                "metric_definitions": [vars(metric) for metric in runs.metrics.values()],
                "fingerprints": runs.code,
            }
            structured |= {"past": runs.past._asdict()} if runs.past.stages else {}
            structured |= {"calls_back": True} if runs.calls_back else {}
        return plain | {name: json.dumps(value) for name, value in structured.items()}

    @classmethod
    def read(cls, attrs: Mapping[str, Any]) -> "Record":
        """Reads a record from the attributes of any file format."""
        problems = [ProblemRecord.read(fields) for fields in json.loads(attrs["problems"])]
        return cls(
            algorithm=attrs["algorithm"],
            label=attrs["label"],
            family=attrs["family"],
            variant=int(attrs["variant"]),
            built_in=json.loads(attrs.get("built_in", "null")),
            problem_axes=json.loads(attrs["problem_axes"]),
            problems=problems,
            swept={name: Axis(**axis) for name, axis in json.loads(attrs["swept"]).items()},
            fixed=json.loads(attrs["fixed"]),
            versions=(attrs["gtd_jax_version"], attrs["jax_version"]),
            runs=_read_runs(attrs, len(problems)) if "precision" in attrs else None,
        )

    @property
    def defines_metrics(self) -> bool:
        """Whether the record says what its metrics are. Format 1 only names them."""
        return self.built_in is not None

    @property
    def listed(self) -> list[str]:
        """The hyper-parameters that a list of settings gave. They lie along the axis `setting`."""
        entries = self.swept[SETTING].values if SETTING in self.swept else []
        return list(
            dict.fromkeys(
                name for setting in entries if isinstance(setting, Mapping) for name in setting
            )
        )

    def restricted(self, labels: Mapping[str, Sequence[Label]]) -> "Record":
        """The record that a sweep of only these problems would have. It names every axis."""
        if {name: list(own) for name, own in labels.items()} == self.problem_axes:
            return self
        axes = self.problem_axes.items()
        places = np.ix_(*([whole.index(label) for label in labels[name]] for name, whole in axes))
        cells = np.ravel_multi_index(places, [len(whole) for _, whole in axes]).ravel()
        problems = [self.problems[cell] for cell in cells]
        runs = self.runs
        if runs:
            metrics = {
                name: dataclasses.replace(
                    metric,
                    code=[metric.code[cell] for cell in cells],
                    mean_points=[metric.mean_points[cell] for cell in cells],
                )
                for name, metric in runs.metrics.items()
            }
            code = combined_code([problem.algorithm_code for problem in problems])
            runs = dataclasses.replace(runs, metrics=metrics, code=code)
        kept = {name: list(labels[name]) for name, _ in axes}
        return dataclasses.replace(self, problem_axes=kept, problems=problems, runs=runs)

    def code_compares_with(self, other: "Record") -> bool:
        """Whether equal functions are sure to have equal fingerprints in both records."""
        precisions = (record.runs and record.runs.precision for record in (self, other))
        return self.versions == other.versions and len(set(precisions)) == 1

    def proves_same_algorithm(self, other: "Record") -> bool:
        """Whether the records show the same algorithm, given that `differences` found none.

        Finding no difference is not enough, since their fingerprints may not be comparable.
        """
        if not (self.runs and other.runs):
            return True
        if self.runs.calls_back or other.runs.calls_back:
            return False
        if self.runs.code and self.runs.code == other.runs.code:
            return True
        if self.code_compares_with(other):
            return bool(self.runs.code.keys() & other.runs.code.keys())
        return {self.built_in, other.built_in} in ({True}, {True, None})

    def differences(self, other: "Record", *topics: Topic) -> list[str]:
        """Describes each way in which `other` is a different experiment, within `topics`.

        The topic "start_state" is the start state: the training that the runs continued from.
        """
        aliases = self._aliases(other) if "start_state" in topics else {}
        old, new = (record._facts(topics, aliases) for record in (self, other))
        if "measurement" in topics and self.defines_metrics and other.defines_metrics:
            old, new = old | self._metric_definitions(), new | other._metric_definitions()
        mismatches = named_differences(old, new)
        if self.runs and other.runs and self.code_compares_with(other):
            old_code, new_code = (record._code(topics) for record in (self, other))
            mismatches += [key for key, code in old_code.items() if new_code.get(key, code) != code]
        if "problems" in topics:
            mismatches += self.problem_differences(self.problems, other, other.problems)
        return mismatches

    def problem_differences(
        self,
        old_problems: Sequence[ProblemRecord],
        other: "Record",
        new_problems: Sequence[ProblemRecord],
    ) -> list[str]:
        """Describes the first difference, if any, between problems of this record and `other`."""
        if len(old_problems) != len(new_problems):
            return [f"problems (were {len(old_problems)}, are {len(new_problems)})"]
        for old, new in zip(old_problems, new_problems, strict=True):
            if not old.same_as(new, by_code=False):
                changed = named_differences(old.arguments, new.arguments)
                detail = changed[0] if changed else "other arrays or functions"
                if old.factory != new.factory:
                    detail = f"now from {new.factory or 'another source'}"
                return [f"problems ({old.factory}: {detail})"]
            if not old.same_as(new, by_code=self.versions == other.versions):
                return [f"problems (the environment, features or policies of {old.factory})"]
        return []

    def shared_by_tasks(self) -> dict[str, object]:
        """What must be the same for all tasks of one result, by its name in messages."""
        facts = self._facts(["name", "fixed", "length", "measurement"], {})
        facts = {key: value for key, value in facts.items() if not key.startswith("errors_at")}
        return facts | self._metric_definitions() | {"swept hyper-parameters": list(self.swept)}

    def _aliases(self, other: "Record") -> dict[str, str]:
        """Maps each short digest that a shared problem has had to its digest in this record."""
        return {
            digest[:8]: problem.digest[:8]
            for problem, other_problem in zip(self.problems, other.problems, strict=False)
            if problem.same_as(other_problem, by_code=False)
            for digest in (problem.former_digest, other_problem.former_digest, other_problem.digest)
            if digest
        }

    def _facts(self, topics: Sequence[Topic], aliases: Mapping[str, str]) -> dict[str, object]:
        facts: dict[Topic, dict[str, object]] = {
            "name": {"algorithm": self.algorithm},
            "fixed": {f"fixed hyper-parameters: {k}": v for k, v in self.fixed.items()},
            "swept": {f"hyper-parameter {k}": axis.values for k, axis in self.swept.items()},
        }
        facts["swept"]["swept hyper-parameters"] = list(self.swept)
        if runs := self.runs:
            metrics = runs.metrics.items()
            facts["length"] = {f"{runs.unit}s": runs.length}
            stages = [
                " ".join(aliases.get(word, word) for word in stage.split(" "))
                for stage in runs.past.stages
            ]
            facts["start_state"] = {"what they went on from": stages}
            facts["measurement"] = {
                "curve_points": runs.curve_points,
                "precision": runs.precision,
                "metrics": list(runs.metrics),
                **{
                    f"errors_at: the points in {name}_mean": list(metric.mean_points)
                    for name, metric in metrics
                },
                **{f"a point of the curve {name}": metric.curve_point for name, metric in metrics},
            }
        return {key: value for topic in topics for key, value in facts.get(topic, {}).items()}

    def _metric_definitions(self) -> dict[str, object]:
        metrics = self.runs.metrics if self.runs else {}
        return {
            f"the metric {name}": (metric.built_in, metric.better, *metric.arguments.items())
            for name, metric in metrics.items()
        }

    def _code(self, topics: Sequence[Topic]) -> dict[str, object]:
        code: dict[str, object] = {}
        if self.runs and "code" in topics:
            code |= self.runs.code
        if self.runs and "measurement" in topics:
            code |= {
                f"the function of {name}": list(metric.code)
                for name, metric in self.runs.metrics.items()
            }
        return code


def combined_code(by_problem: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """The fingerprints of a sweep, from those on each of its problems in any order."""
    return {
        name: " or ".join(sorted({own.get(name, "") for own in by_problem}))
        for name in by_problem[0]
    }


def named_differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """Describes each key whose value differs, such as "steps (was 100, is 101)"."""
    return [
        f"{key} (was {reprlib.repr(old.get(key))}, is {reprlib.repr(new.get(key))})"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]


def _read_runs(attrs: Mapping[str, Any], num_problems: int) -> Runs:
    unit: Literal["step", "episode"] = "step" if "steps" in attrs else "episode"
    length = int(attrs[f"{unit}s"])
    names = json.loads(attrs["metrics"])
    points = attrs["curve_points"]
    points = points if isinstance(points, str) else int(points)
    if "metric_definitions" in attrs:
        metrics = [MetricRecord(**fields) for fields in json.loads(attrs["metric_definitions"])]
    else:
        num_eval_times = length if points == "all" else min(length, int(points or MEAN_POINTS) - 1)
        mean_points = [num_eval_times * (attrs["errors_at"] == "curve_points")] * num_problems
        metrics = [_format_1_metric(name, mean_points) for name in names]
    errors_at = attrs.get("errors_at_argument", attrs["errors_at"])
    by_name = dict(zip(names, metrics, strict=True))
    code = json.loads(attrs["fingerprints"])
    past = Past(**json.loads(attrs.get("past", "{}")))
    calls_back = json.loads(attrs.get("calls_back", "false"))
    return Runs(
        unit, length, points, errors_at, attrs["precision"], by_name, code, past, calls_back
    )


def _format_1_metric(name: str, mean_points: list[int]) -> MetricRecord:
    """Infers a metric's record from its name, which is all that format 1 has.

    That format took "lower" to be better for every metric without a known direction.
    """
    directions: dict[str, Better | None] = {"episode_return": "higher", "value": None}
    built_in = name if name in _FORMAT_1_METRICS else ""
    return MetricRecord(
        built_in, directions.get(name, "lower"), [""] * len(mean_points), mean_points
    )
