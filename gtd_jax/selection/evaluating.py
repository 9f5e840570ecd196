"""`gtd.evaluate`."""

import dataclasses
from concurrent.futures import Executor

import numpy as np
import xarray as xr

from gtd_jax.control.agent import Agent
from gtd_jax.engine.backends.processors import Backend
from gtd_jax.problems.grid import ProblemGrid, Problems, as_grid
from gtd_jax.results.datasets import record_of
from gtd_jax.results.record import Record
from gtd_jax.running.options import CurvePoints, Options
from gtd_jax.running.resolved_metrics import Metrics
from gtd_jax.selection.selections import holds_functions, selected_like, settings_of
from gtd_jax.sweeping import labels
from gtd_jax.sweeping.cell_state import check_network
from gtd_jax.sweeping.grid_sweep import run_study
from gtd_jax.sweeping.several import Folder
from gtd_jax.sweeping.study import Study
from gtd_jax.tracing import flags


def evaluate(
    agent: Agent,
    trained: xr.Dataset,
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
) -> xr.Dataset:
    """Lets every trained agent of a sweep act without learning, and scores its episodes.

    Each agent acts and updates as it did in training, but keeps only the fields of its `memory`. So
    the weights and the scalings stay as they are. The random numbers are new ones.

    Args:
        agent: The one that was swept.
        trained: Its sweep with `keep_state=True`, or any selection from that.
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
        mean return. A run that diverged in training counts as diverged.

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
    if not isinstance(agent, Agent):
        raise ValueError(f"evaluate needs an agent, which can act, but got {agent!r}")
    record = record_of(trained)
    if record.algorithm != agent.name:
        raise ValueError(f"the result is of {record.algorithm}, and not of {agent.name}")
    options = Options(steps, episodes, metrics, curve_points, "auto")
    with flags.plain_arithmetic():
        check_network(trained, agent)
        grid = _over_problem_axes(as_grid(problem_or_grid), trained)
        seeds = np.atleast_1d(trained.seed.values)
        learning = Study(agent, grid, settings_of(agent, trained), seeds, options, version=version)
        if holds_functions(record):
            _check_functions(record, learning)
        options = dataclasses.replace(options, mode="greedy" if greedy else "exploring")
        study = dataclasses.replace(learning, options=options, state=trained)
        result = selected_like(trained, run_study(study, progress, checkpoint, executor, backend))
    if study.start and options.unit in result.coords:  # it does not continue the training's count
        result[options.unit] = result[options.unit] - study.start.past.elapsed
    return result.sel(seed=trained.seed.values)


def _check_functions(record: Record, study: Study) -> None:
    """Refuses an agent whose default functions cannot be shown to be those that were swept."""
    again = labels.record(study)
    if record.differences(again, "code") or not record.proves_same_algorithm(again):
        raise ValueError(
            f"a hyper-parameter of {record.algorithm} is a function, and nothing shows that this "
            "agent's default is the one that was swept. Evaluate it with the versions, the "
            "precision and the functions that it was trained with"
        )


def _over_problem_axes(grid: ProblemGrid, trained: xr.Dataset) -> ProblemGrid:
    """A single problem, once for each of the problems that the agents were trained on."""
    names = [name for name in record_of(trained).problem_axes if name in trained.dims]
    if grid.axes or not names:
        return grid
    axes = {name: trained[name].values for name in names}
    return ProblemGrid(axes, grid.problems * int(np.prod([trained.sizes[name] for name in names])))
