"""`gtd.rank`."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any, TypeAlias

import jax
import numpy as np
import xarray as xr

from gtd_jax import stats
from gtd_jax.checks import inputs
from gtd_jax.checks.files import as_folder
from gtd_jax.checks.machine import cores
from gtd_jax.control.agent import Agent
from gtd_jax.learner.algorithm import Algorithm, DoesNotApply
from gtd_jax.problems.grid import Family, Problems, as_grid
from gtd_jax.problems.problem import Problem
from gtd_jax.ranking import budget, instability, scoring, sharing, suite
from gtd_jax.ranking.suite import ProblemSet
from gtd_jax.results import rankings
from gtd_jax.results.version import __version__
from gtd_jax.running.resolved_metrics import OneMetric, resolve
from gtd_jax.sweeping import several
from gtd_jax.sweeping.grid_sweep import progress_bar
from gtd_jax.sweeping.ranges import varying
from gtd_jax.sweeping.settings import as_dict, read_settings
from gtd_jax.sweeping.several import Algorithms, Folder
from gtd_jax.tracing import flags

Members: TypeAlias = Problems | Sequence[Problem]
ScoresOrRefusal: TypeAlias = xr.Dataset | DoesNotApply

# The key says whether the rules are differential.
_RIVALS = {False: suite.RIVALS, True: suite.DIFFERENTIAL_RIVALS}
_SUITES = {False: suite.standard, True: suite.average_reward}
_STEPS = 1000  # of a run on the caller's problems
_MEMBERS = 10  # that are drawn from a `Family`
_RARELY = 200  # collections of the middle generation before a full one. Python takes 10


def rank(
    algorithm_or_list: Algorithm | Algorithms,
    *,
    problems: Members | Mapping[str, Members] | Sequence[str] | None = None,
    rivals: Algorithm | Algorithms | None = None,
    baseline: Algorithm | None = None,
    hyper: Mapping[str, object] | None = None,
    metric: OneMetric = "rmspbe",
    steps: int | None = None,
    checkpoint: Folder = None,
    progress: bool = True,
) -> xr.Dataset:
    """Ranks rules against their rivals, by their error and their stability on a suite of problems.

    Every learner is tuned alike, with 256 settings on each problem. Some seeds choose a setting,
    and others score it. Far longer runs at that setting then show whether it is unstable, by one
    test for every rule. Differential rules get average-reward problems, and their rivals are
    Differential TD and GQ.

    Args:
        algorithm_or_list: The rule to rank, or a list of rules. A dict gives them other names.
        problems: What to rank on, in place of the whole suite. Pass the names of some of the
            suite's families, or one family of yours, or a dict of them. A family is a problem, a
            list of problems or a grid.
        rivals: The rules to compare with. Default: TD, averaged TD and TDC, Hedged TD, Damped TD,
            GTD2, TDC, TDRC, GQ+, Hybrid-GQ, ETD, Faded GQ+ and STHTD-MP.
        baseline: The rule whose error the others are divided by. Default: TD, or Differential TD.
            On the suite's families where those diverge, it is GTD2 or Differential GQ.
        hyper: For each hyper-parameter, a range, values to choose from, or one value. It applies to
            the learners that have that name. By default `alpha`, `eta` and `ridge` have ranges, and
            the others keep their defaults.
        metric: The error. Its mean over a run is the score.
        steps: The length of every run that tunes or scores. Default: the length that the suite sets
            for each family, and 1,000 for yours.
        checkpoint: A folder to keep scores in. A later call reads them from there, unless the rule
            or the experiment has changed.
        progress: Whether to show a progress bar.

    Returns:
        A Dataset over `algorithm` and `family`. `error` is the geometric mean over the problems.
        `error_ratio` is the error against the baseline's, with its 95% interval from `low` to
        `high`. `unstable` is the share of problems on which the chosen setting is unstable, or
        settles at over three times its initial error. `unstable_at_small_step` is the share on
        which a sixteenth of its `alpha` fails too. `long_run` and `long_run_worst` are the median
        and the highest ratio of a long run's last error to its first. `stability` says how all that
        was found: "sampled". `setting` gives the median of each tuned hyper-parameter, and
        `on_edge` the share of problems whose setting lies on the edge of a range, if that matters.
        The coordinate `baseline` names each family's. `status` is "ranked", or says why numbers are
        NaN: "no baseline" or "does not apply".

    Raises:
        ValueError: If the rules mix discounted and differential ones, one is an agent, two share a
            name, or a rule to rank applies to none of the families. If `hyper` has a name that no
            learner takes, or a required hyper-parameter has no range. If lower is not known to be
            better for `metric`. If `problems` is empty, names an unknown family or holds a log.

    Examples:
        >>> import gtd_jax as gtd
        >>> walk, setting = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> ranking = gtd.rank(
        ...     gtd.tdc, problems=walk, rivals=gtd.td, hyper=setting, steps=100, progress=False
        ... )
        >>> ranking.algorithm.values.tolist(), ranking.status.values.tolist()
        (['tdc', 'td'], [['ranked'], ['ranked']])
    """
    ranked = several.by_name(algorithm_or_list)
    differential, *mixed = {algorithm.differential for algorithm in ranked.values()}
    if mixed:
        raise ValueError("rank discounted and differential rules apart: no problem suits both")
    competitors = _competitors(ranked, _RIVALS[differential] if rivals is None else rivals)
    default = baseline or _RIVALS[differential][0]
    learners = [*competitors.values(), *several.by_name([default]).values()]
    _check(learners, hyper := as_dict(hyper or {}), metric)
    with flags.plain_arithmetic():
        families = _families(problems, steps, _SUITES[differential])
        baselines = {k: baseline or family.baseline or default for k, family in families.items()}
        jobs = [(learner, name) for learner in competitors.values() for name in families]
        jobs = list(dict.fromkeys([*jobs, *((learner, k) for k, learner in baselines.items())]))
        settings = {
            (learner, lam): read_settings(learner, budget.settings_for(learner, hyper, lam))
            for learner, lam in dict.fromkeys((learner, families[k].lam) for learner, k in jobs)
        }
    folder = None if checkpoint is None else as_folder(checkpoint)
    gain = 0 if varying(hyper) else suite.EDGE_GAIN  # the caller's ranges may be far too narrow
    stop = Event()  # Ctrl-C and errors reach only this thread, which tells the others
    device = jax.default_device.value
    from_suite = _is_from_suite(problems)

    @flags.inheriting
    @flags.with_plain_arithmetic
    def score_family(algorithm: Algorithm, name: str) -> ScoresOrRefusal:
        family = families[name]
        if family.lam is not None and "lam" not in algorithm.hyper:
            return DoesNotApply(f"{algorithm.name} has no lam, and this family is about traces")
        with jax.default_device(device), flags.quiet_overflow():
            padded = sharing.padded(algorithm, family, metric, name if from_suite else None)
            study = scoring.study_of(algorithm, settings[algorithm, family.lam], family, metric)
            try:
                return scoring.score(study, padded, gain, folder, stop)
            except DoesNotApply as refusal:
                return refusal

    # Most of the time goes into tracing and compiling, which overlap in threads.
    pool = ThreadPoolExecutor(min(4, cores() + 1))
    outcomes: dict[tuple[Algorithm, str], ScoresOrRefusal] = {}
    try:
        pending = {job: pool.submit(score_family, *job) for job in jobs}
        with (
            progress_bar("Ranking", len(pending), progress, "sweeps") as report,
            _less_collecting(),
        ):
            for (algorithm, name), future in pending.items():
                outcomes[algorithm, name] = future.result()
                report(1)
                row = [outcomes.get((algorithm, k)) for k in families]
                refusals = [outcome for outcome in row if isinstance(outcome, DoesNotApply)]
                if algorithm in ranked.values() and len(refusals) == len(families):
                    raise refusals[0]
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)

    cells = [
        [_cell(outcomes[learner, k], outcomes[baselines[k], k]) for k in families]
        for learner in competitors.values()
    ]
    labels = [
        learner.label if name == learner.name else name for name, learner in competitors.items()
    ]
    attrs: dict[str, object] = {"baseline": default.name, rankings.BASELINE_LABEL: default.label}
    attrs["metric"] = resolve([metric])[0].name
    attrs |= {"gtd_jax_version": __version__, "jax_version": jax.__version__}
    attrs[rankings.STABILITY_TEST] = instability.VERSION
    return xr.Dataset(
        {
            name: (("algorithm", "family"), [[cell[name] for cell in row] for row in cells])
            for name in _ABSENT
        },
        {
            "algorithm": list(competitors),
            "label": ("algorithm", labels),
            "family": list(families),
            "baseline": ("family", [learner.label for learner in baselines.values()]),
            "problems": ("family", [len(family.problems) for family in families.values()]),
            "steps": ("family", [family.steps for family in families.values()]),
        },
        {**attrs, **({"suite_version": suite.VERSION} if from_suite else {})},
    )


@contextlib.contextmanager
def _less_collecting() -> Iterator[None]:
    """Spaces out Python's full garbage collections, each of which visits every kept program."""
    young, middle, old = gc.get_threshold()
    if old >= _RARELY:  # as when another ranking is under way, which will restore it
        yield
        return
    gc.set_threshold(young, middle, _RARELY)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def _competitors(
    ranked: dict[str, Algorithm], rivals: Algorithm | Algorithms
) -> dict[str, Algorithm]:
    others = several.by_name(rivals) if rivals else {}
    for name, algorithm in ranked.items():
        if others.get(name, algorithm) != algorithm:
            raise ValueError(f"a rule and a rival are both named {name!r}; rename one with .alias")
    return ranked | others


def _check(learners: Iterable[Algorithm], hyper: Mapping[str, object], metric: OneMetric) -> None:
    if agent := next((learner for learner in learners if isinstance(learner, Agent)), None):
        raise ValueError(f"rank compares errors of prediction, so sweep the agent {agent.name}")
    several.grids_by_name({str(i): learner for i, learner in enumerate(learners)}, hyper)
    if (resolved := resolve([metric])[0]).better != "lower":
        raise ValueError(
            f"rank needs an error, which {resolved.name!r} is not known to be; declare one with "
            "gtd.Metric(function, better='lower')"
        )


def _is_from_suite(problems: object) -> bool:
    named = isinstance(problems, Sequence) and all(isinstance(name, str) for name in problems)
    return named or problems is None


def _families(
    problems: object, steps: int | None, standard: Callable[[], dict[str, ProblemSet]]
) -> dict[str, ProblemSet]:
    if problems is None:
        families = standard()
    elif isinstance(problems, Sequence) and _is_from_suite(problems):
        names = [problems] if isinstance(problems, str) else problems
        families = {name: inputs.one_of("family", name, standard()) for name in names}
    else:
        members_by_name: Any = problems if isinstance(problems, Mapping) else {"problems": problems}
        families = {
            str(name): ProblemSet(_members(members), _STEPS)
            for name, members in members_by_name.items()
        }
    if not families:
        raise ValueError("problems is empty")
    if steps is None:
        return families
    return {
        name: family._replace(steps=inputs.count("steps", steps))
        for name, family in families.items()
    }


def _members(members: Members) -> list[Problem]:
    problems: list[Problem] = []
    grid = as_grid(dict(enumerate(members)) if isinstance(members, Sequence) else members)
    for problem in grid.problems:
        problems += (
            map(problem.member, range(_MEMBERS)) if isinstance(problem, Family) else [problem]
        )
    if any(problem.resampled or problem.deterministic for problem in problems):
        raise ValueError(
            "rank needs fresh experience to score a setting on, which a log lacks, as does a stream"
        )
    return [problem.current() for problem in problems]


_ABSENT: dict[str, object] = {
    **dict.fromkeys(["error_ratio", "low", "high", "error"], np.nan),
    **dict.fromkeys([*instability.Verdicts._fields, "long_run_worst"], np.nan),
    "stability": "",
    "on_edge": 0.0,
    "setting": "",
    "status": rankings.DOES_NOT_APPLY,
}


def _cell(outcome: ScoresOrRefusal, baseline: ScoresOrRefusal) -> dict[str, object]:
    """Summarises one learner on one family, and compares it with the baseline's outcome there."""
    if isinstance(outcome, DoesNotApply):
        return _ABSENT
    errors = outcome.error.values.astype(float)
    cell = {**_ABSENT, **outcome.attrs, "status": rankings.NO_BASELINE}
    for name in "unstable", "unstable_at_small_step", "on_edge":
        cell[name] = outcome[name].mean().item()
    if (ratios := outcome.long_run.dropna("problem").values).size:
        cell |= {"long_run": np.median(ratios), "long_run_worst": ratios.max()}
    cell["error"] = np.exp(np.log(np.maximum(errors.mean(axis=1), 1e-300)).mean())
    if isinstance(baseline, DoesNotApply):
        return cell
    baseline_errors = baseline.error.values.astype(float)
    usable = ~baseline.unstable.values & np.isfinite(baseline_errors).all(1)
    usable &= baseline_errors.any(1)
    if not usable.any():
        return cell
    ratio = zip(
        ("error_ratio", "low", "high"), _ratio(errors[usable], baseline_errors[usable]), strict=True
    )
    return cell | dict(ratio) | {"status": rankings.RANKED}


def _ratio(errors: np.ndarray, baseline_errors: np.ndarray) -> list[float]:
    """Computes the geometric mean over problems of the ratio of mean errors, and its interval.

    Both arrays are [problems, seeds]. To first order, the logarithm of that ratio is a mean over
    the seeds, which are paired.
    """
    if np.isinf(errors).any():
        return [np.inf] * 3

    def log_error(values: np.ndarray) -> xr.DataArray:
        mean = np.maximum(values.mean(axis=1, keepdims=True), 1e-300)
        return xr.DataArray((np.log(mean) + values / mean).mean(axis=0), dims="seed")

    interval = stats.compare(log_error(errors), log_error(baseline_errors))
    return [np.exp(interval[name].item()) for name in ("estimate", "low", "high")]
