"""`gtd.state_of` and `gtd.params_of`, which take one run out of a result."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import xarray as xr

from gtd_jax.checks.axes import fixed, split_axes
from gtd_jax.control.agent import Agent
from gtd_jax.control.state import undecided, with_stored_part
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.horde import Horde, horde
from gtd_jax.results.datasets import problem_indices, record_of
from gtd_jax.results.record import Json, Record
from gtd_jax.results.version import __version__
from gtd_jax.running import upgrading
from gtd_jax.running.adapters import Adapter, Example, adapt
from gtd_jax.running.kept import only_cell
from gtd_jax.running.options import Setting, read_setting
from gtd_jax.running.start import start_from_cell
from gtd_jax.running.start_shapes import StartShapes, network_fingerprint
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import with_typed_keys
from gtd_jax.tracing.types import Tree


@flags.with_plain_arithmetic
def state_of(cell: xr.Dataset, algorithm: Algorithm) -> Any:
    """Gives the last state of one run of a sweep, ready for `predict`, `act` or `update`.

    Args:
        cell: One run of a sweep that had `keep_state=True`, as `result.sel(...)` selects it. The
            result may have been saved and loaded.
        algorithm: The learner or the agent that was swept.

    Returns:
        The state that `gtd.run` gives for that run, as JAX arrays. An agent's has its number of
        steps, so its ε goes on from where it was. Traces are as the last step left them.

    Raises:
        ValueError: If the result kept no states, holds more than one run, or has a state that does
            not fit the algorithm. Another network is refused even if it has the same shapes,
            provided that the versions of gtd_jax and JAX are those that made the result.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1]}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=2, steps=50, keep_state=True)
        >>> state = gtd.state_of(result.sel(alpha=0.1, seed=0), gtd.tdc)
        >>> gtd.tdc.predict(state, problem.features).shape
        (5,)
    """
    record = record_of(cell)
    cell = only_cell(cell)
    setting = _setting_of(cell, record, algorithm)
    shapes = _recorded_shapes(cell, record)
    if shapes and (shapes.actions is not None) == isinstance(algorithm, Agent):
        state = _rebuilt(cell, algorithm, setting, shapes)
        check_network(cell, algorithm)
        return state
    return upgrading.first_that_fits(
        cell, algorithm, functools.partial(_rebuilt, cell, algorithm, setting)
    )


def params_of(cell: xr.Dataset, algorithm: Algorithm) -> Any:
    """Gives the hyper-parameters of one setting of a sweep, both the swept and the fixed ones.

    Args:
        cell: A result with one setting, as `result.sel(...)` or `gtd.stats.best` selects it.
        algorithm: The learner or the agent that was swept.

    Returns:
        An instance of `algorithm.params`. A hyper-parameter that was a function gets its default,
        because a result only names functions.

    Raises:
        ValueError: If the result has several settings, or no longer says which one it has.

    Examples:
        >>> import gtd_jax as gtd
        >>> problem, grid = gtd.problems.random_walk(), {"alpha": [0.03, 0.1], "eta": 2}
        >>> result = gtd.sweep(gtd.tdc, problem, grid, seeds=2, steps=50, keep_state=True)
        >>> gtd.params_of(result.sel(alpha=0.1), gtd.tdc)
        Params(alpha=0.1, eta=2.0, lam=None)
    """
    record = record_of(cell)
    for name in record.swept:
        if name not in cell.coords or cell[name].size != 1:
            raise ValueError(f"params_of needs a result with one {name}; choose it with .sel")
    traced, static = _setting_of(cell, record, algorithm)
    plain = {name: value if value.ndim else value.item() for name, value in traced.items()}
    return algorithm.params(**plain, **static)


def check_network(result: xr.Dataset, algorithm: Algorithm) -> None:
    """Refuses another network than the one that was swept. Fingerprints hold for one version."""
    record = record_of(result)
    cell = result.isel(dict.fromkeys(result.diverged.dims, 0))
    shapes = _recorded_shapes(cell, record)
    if not (shapes and shapes.network) or record.versions != (__version__, jax.__version__):
        return
    with jax.enable_x64(bool(record.runs and record.runs.precision == "float64")):
        example = shapes.example()
        adapter, like = _adapted(algorithm, _setting_of(cell, record, algorithm), example)
        if network_fingerprint(adapter, like, example) != shapes.network:
            raise ValueError(
                f"the network of {algorithm.name} computes something else than the one that was "
                "swept"
            )


def _recorded_shapes(cell: xr.Dataset, record: Record) -> StartShapes | None:
    fields = record.problems[problem_indices(record, cell).values[0]].start_shapes
    return StartShapes.read(fields) if fields else None


def _setting_of(cell: xr.Dataset, record: Record, algorithm: Algorithm) -> Setting:
    """Reads the cell's hyper-parameters. A record only names a function, so it gets its default."""
    values: dict[str, Json] = dict(record.fixed)
    for name, axis in record.swept.items():
        # A cell that was selected with drop=True has lost its labels, which rarely shape a state.
        value = axis.values[axis.labels.index(cell[name].item()) if name in cell.coords else 0]
        values |= value if isinstance(value, dict) and record.listed else {name: value}
    names = getattr(getattr(algorithm, "params", None), "_fields", ())
    hyper = {k: fixed(v) for k, v in values.items() if k in names and not isinstance(v, dict)}
    return read_setting(algorithm, split_axes(hyper)[1])


def _adapted(algorithm: Algorithm, setting: Setting, example: Example) -> tuple[Adapter, Tree]:
    """Returns the algorithm as a run saw it, and its first state without data."""
    if example.weights.ndim == 2 and not isinstance(algorithm, Agent | Horde):
        algorithm = horde(algorithm)
    adapter = adapt(algorithm, setting.static_params, setting.traced_params, example)
    return adapter, jax.eval_shape(adapter.first_state, setting.traced_params, example)


def _rebuilt(cell: xr.Dataset, algorithm: Algorithm, setting: Setting, shapes: StartShapes) -> Tree:
    _, like = _adapted(algorithm, setting, shapes.example())
    start = start_from_cell(cell, like)
    arrays = with_typed_keys(jax.tree.map(jnp.asarray, start.state))
    return undecided(with_stored_part(like, arrays, start.steps_done))
