"""`gtd.evaluate`."""

import dataclasses
from concurrent.futures import Executor
from typing import TypeVar, cast

import numpy as np
import xarray as xr

from gtd_jax.control.agent import Agent
from gtd_jax.engine.backends.processors import Backend
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.grid import ProblemGrid, Problems, as_grid
from gtd_jax.results.datasets import record_of
from gtd_jax.results.record import Record
from gtd_jax.running.options import CurvePoints, Mode, Options
from gtd_jax.running.resolved_metrics import Metrics
from gtd_jax.selection.selections import (
    grid_for,
    holds_functions,
    selected_like,
    settings_of,
    swept_for,
)
from gtd_jax.sweeping import labels, several
from gtd_jax.sweeping.cell_state import check_network
from gtd_jax.sweeping.grid_sweep import run_studies, run_study
from gtd_jax.sweeping.several import Algorithms, Folder
from gtd_jax.sweeping.study import Study
from gtd_jax.tracing import flags

Trained = TypeVar("Trained", xr.Dataset, dict[str, xr.Dataset])


def evaluate(
    agent: Agent | Algorithms,
    trained: Trained,
    problem_or_grid: Problems,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    greedy: bool = True,
    metrics: Metrics | None = None,
    curve_points: CurvePoints = 100,
    progress: bool = True,
    checkpoint: Folder = None,
    version: str | None = None,
    executor: Executor | None = None,
    backend: Backend = "auto",
) -> Trained:
    """Lets every trained agent of a sweep act without learning, and scores its episodes.

    Each agent acts and updates as it did in training, but keeps only the fields of its `memory`. So
    the weights and the scalings stay as they are. The random numbers are new ones.

    Args:
        agent: The one that was swept, or the list or dict of them.
        trained: Its sweep with `keep_state=True`, or any selection from that. Or a dict of
            those by name.
        problem_or_grid: The training problem, or another with the same observations and actions.
            A single problem serves for all the problems that `trained` has.
        episodes: How many each run takes. Pass this or `steps`.
        steps: How many each run takes, for a problem whose episodes may not end.
        greedy: Take the action of highest value, or an actor's most likely one. With False, the
            agent explores as it did at the end of training. An agent of your own gets
            `greedy=True` if its `act` has that keyword. Otherwise it takes the best action by its
            `predict`, if that gives action values.
        metrics: As in `gtd.sweep`. Default: "episode_return" and "episode_length".
        curve_points: As in `gtd.sweep`.
        progress: Show a progress bar.
        checkpoint: As in `gtd.sweep`.
        version: As in `gtd.sweep`.
        executor: As in `gtd.sweep`.
        backend: As in `gtd.sweep`.

    Returns:
        A result like a sweep's, over the axes of `trained`. `episode_return_mean` is each run's
        mean return. A run that diverged in training counts as diverged. A dict gives a dict.

    Raises:
        ValueError: If `agent` is no agent or not the one that was swept, if `trained` kept no
            states, or if those do not fit the problem. If `act` keeps something of its observations
            in the state, and the agent does not declare its `memory`.

    Examples:
        >>> import gtd_jax as gtd
        >>> features, agent = gtd.features.one_hot(48, 4), gtd.agents.q_learning
        >>> cliff = gtd.problems.from_gymnasium(
        ...     "CliffWalking-v1", discount=1, features=features, time_limit=100
        ... )
        >>> trained = gtd.sweep(agent, cliff, {"alpha": 1}, seeds=2, steps=9000, keep_state=True)
        >>> gtd.evaluate(agent, trained, cliff, episodes=3).episode_return_mean.values.tolist()
        [-13.0, -13.0]
    """
    options = Options(steps, episodes, metrics, curve_points, "auto")
    mode: Mode = "greedy" if greedy else "exploring"
    named = several.by_name(agent)
    if learners := [each for each in named.values() if not isinstance(each, Agent)]:
        raise ValueError(f"evaluate needs an agent, which can act, but got {learners[0]!r}")
    by_name = isinstance(trained, dict)
    results = trained if isinstance(trained, dict) else {"": trained}
    with flags.plain_arithmetic():
        grid = as_grid(problem_or_grid)
        studies = {
            name: _study(swept_for(name, result, named), result, grid, options, mode, version)
            for name, result in results.items()
        }
        if by_name:
            scores = run_studies(studies, progress, checkpoint, executor, backend)
        else:
            scores = {
                k: run_study(v, progress, checkpoint, executor, backend) for k, v in studies.items()
            }
    for name, study in studies.items():
        result = selected_like(results[name], scores[name])
        if study.start and options.unit in result.coords:  # it does not go on with the count
            result[options.unit] = result[options.unit] - study.start.past.elapsed
        scores[name] = result.sel(seed=results[name].seed.values)
    return cast(Trained, scores if by_name else scores[""])


def _study(
    agent: Algorithm,
    trained: xr.Dataset,
    grid: ProblemGrid,
    options: Options,
    mode: Mode,
    version: str | None,
) -> Study:
    record = record_of(trained)
    check_network(trained, agent)
    seeds = np.atleast_1d(trained.seed.values)
    grid = grid_for(trained, grid)
    learning = Study(agent, grid, settings_of(agent, trained), seeds, options, version=version)
    if holds_functions(record):
        _check_functions(record, learning)
    frozen = dataclasses.replace(options, mode=mode)
    return dataclasses.replace(learning, options=frozen, state=trained)


def _check_functions(record: Record, study: Study) -> None:
    """Refuses an agent whose default functions cannot be shown to be those that were swept."""
    again = labels.record(study)
    if record.differences(again, "code") or not record.proves_same_algorithm(again):
        raise ValueError(
            f"a hyper-parameter of {record.algorithm} is a function, and nothing shows that this "
            "agent's default is the one that was swept. Evaluate it with the versions, the "
            "precision and the functions that it was trained with"
        )
