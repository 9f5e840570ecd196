"""What a caller asks of each run, checked before any work."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias, get_args

import jax
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.machine import fits_memory
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.params import check_names
from gtd_jax.results.record import MEAN_POINTS, even_times
from gtd_jax.running import resolved_metrics
from gtd_jax.running.spec import RunSpec, Schedule
from gtd_jax.tracing import flags
from gtd_jax.tracing.types import Array

CurvePoints: TypeAlias = int | Literal["all"]
ErrorsAt: TypeAlias = Literal["auto", "updates", "curve_points"]
Mode: TypeAlias = Literal["learning", "greedy", "exploring"]  # the last two are frozen
GivenParams: TypeAlias = Mapping[str, object] | tuple[object, ...]  # a dict, or the NamedTuple


class Setting(NamedTuple):
    """Checked hyper-parameters: those that are traced, and those that are compiled in."""

    traced_params: dict[str, Array]
    static_params: dict[str, object]


def read_setting(algorithm: Algorithm, params: GivenParams) -> Setting:
    """Checks params, or a dict of them, and fills in the defaults."""
    if not isinstance(algorithm, Algorithm):
        raise ValueError(f"algorithm must be a gtd.Algorithm, got {algorithm!r}")
    params = params._asdict() if hasattr(params, "_asdict") else params
    if not isinstance(params, Mapping):
        raise ValueError(f"expected the params of {algorithm.name} or a dict, got {params!r}")
    check_names(algorithm.params, params, algorithm.name)
    setting = Setting({}, {})
    for name, declared in algorithm.hyper.items():
        declared.check(name, value := params.get(name, declared.default))
        if value is None and declared.default is not None:
            raise ValueError(f"the hyper-parameter {name} needs a value, got None")
        if value is None or isinstance(value, str | bool) or callable(value):
            setting.static_params[name] = value
            continue
        array = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
        if declared.integer and isinstance(array, np.ndarray) and not array.ndim:
            setting.static_params[name] = int(array)
        else:
            dtype = int if declared.integer else bool if array.dtype == bool else float
            setting.traced_params[name] = array.astype(dtype)
    return setting


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments that `run`, `run_grid`, `sweep` and `evaluate` share."""

    steps: int | None
    episodes: int | None
    metrics: resolved_metrics.Metrics | None
    curve_points: CurvePoints
    errors_at: ErrorsAt
    mode: Mode = "learning"

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.episodes is None):
            raise ValueError(
                "pass either steps or episodes, "
                f"got steps={self.steps!r} and episodes={self.episodes!r}"
            )
        inputs.one_of("errors_at", self.errors_at, dict.fromkeys(get_args(ErrorsAt)))
        if self.points == 1:
            inputs.count("curve_points", self.curve_points, least=2)

    @property
    def unit(self) -> Literal["step", "episode"]:
        return "episode" if self.steps is None else "step"

    @property
    def length(self) -> int:
        return inputs.count(f"{self.unit}s", self.episodes if self.steps is None else self.steps)

    @property
    def points(self) -> int:
        """How many points a curve has, the start included."""
        if isinstance(self.curve_points, str) and self.curve_points == "all":
            return self.length + 1
        return min(self.length + 1, inputs.count("curve_points", self.curve_points, least=0))

    def check_fits(self, runs: int, state_bytes: int = 0, entries: int = 0) -> None:
        """Refuses a result that would not fit in memory.

        Args:
            runs: How many runs it has.
            state_bytes: How much of its state each run keeps.
            entries: How many numbers the metrics give together, or 0 if that is not yet known.
        """
        metrics = entries or (
            2 if self.metrics is None else len(resolved_metrics.resolve(self.metrics))
        )
        fits_memory(
            runs * ((8 if flags.x64() else 4) * metrics * (self.points + 2) + state_bytes),
            f"the result, of {runs:,} runs with curve_points={self.curve_points!r},",
            "Lower curve_points or seeds, or thin the grid",
        )

    def times(self, points: int) -> np.ndarray:
        """Returns at most `points` times, evenly spread from the start to the end."""
        return even_times(self.length, points)

    def schedule(self, spec: RunSpec) -> Schedule:
        """Returns the times at which a run measures.

        A periodic metric's mean is over the same times, however many points the curves have.
        """
        curve = self.times(self.points or 2)
        if not any(metric.periodic for metric in spec.metrics):
            return Schedule(self.length, curve[1:])
        times = np.union1d(curve, counted := self.times(MEAN_POINTS))
        shown = np.int32(np.searchsorted(times, curve))
        later = times[1:]
        return Schedule(self.length, later, np.isin(later, counted), shown, np.isin(later, curve))
