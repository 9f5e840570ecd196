"""Tunes hyper-parameters by gradient descent through whole runs."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr

from gtd_jax import stats
from gtd_jax.checks import axes, inputs
from gtd_jax.control.agent import Agent
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.grid import Problems
from gtd_jax.running.resolved_metrics import OneMetric, resolve
from gtd_jax.sweeping.grid_sweep import sweep
from gtd_jax.sweeping.one_call import run_grid
from gtd_jax.sweeping.settings import Seeds, read_seeds, read_settings
from gtd_jax.tracing import flags
from gtd_jax.tracing.types import Array, Numbers


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The best setting that `gtd.tune` reached, and its score on fresh seeds.

    Attributes:
        setting: The tuned and the fixed hyper-parameters, by name.
        params: The same setting, as the algorithm's params.
        score: The metric's mean at that setting, on fresh seeds.
        interval: The 95% interval of that score.
        result: The sweep on those fresh seeds.
        history: A Dataset over `iteration` and `start`. It has the tuned hyper-parameters, and the
            `score` on the seeds that were tuned on, which is infinite where a run diverged.
    """

    setting: dict[str, object]
    params: Any
    score: float
    interval: tuple[float, float]
    result: xr.Dataset = dataclasses.field(repr=False)
    history: xr.Dataset = dataclasses.field(repr=False)


@flags.with_plain_arithmetic
@flags.quiet_overflow()
def tune(
    algorithm: Algorithm,
    problem_or_grid: Problems,
    starts: Mapping[str, Numbers],
    *,
    seeds: Seeds,
    steps: int | None = None,
    episodes: int | None = None,
    fixed: Mapping[str, object] | None = None,
    metric: OneMetric = "rmspbe",
    iterations: int = 100,
    optimizer: optax.GradientTransformation | None = None,
) -> Tuning:
    """Tunes hyper-parameters by gradient descent through whole runs.

    It optimises the metric's mean over steps, seeds and problems, as a function of the logarithms
    of the hyper-parameters. It then scores the best setting that it visited on fresh seeds.

    Args:
        algorithm: A learner. It cannot be an agent, whose choices of action have no gradient.
        problem_or_grid: A problem, or a grid of problems of one shape. One setting serves them all.
        starts: The hyper-parameters to tune, with one or more positive values each. Descent starts
            from every combination. A start that diverges backs off and goes on.
        seeds: The seeds to tune on, as a count or a sequence. As many further seeds give the
            reported score.
        steps: The length of a run in steps. Pass this or `episodes`.
        episodes: The length of a run in episodes.
        fixed: The values of hyper-parameters that are not tuned.
        metric: A name or a `Metric`, which must have a direction, or a function to minimise.
        iterations: How many steps of descent to take.
        optimizer: An optax optimiser. Default: Adam with a rate that decays from 0.2.

    Returns:
        A `Tuning`. It has the best `setting` as a dict and as `params`, its `score` and 95%
        `interval` on fresh seeds, the sweep on those seeds as `result`, and the `history` of the
        descent over `iteration` and `start`.

    Raises:
        ValueError: If the algorithm is an agent, or a built-in metric has no direction. If `starts`
            is empty, has a value that is not positive, or names a hyper-parameter that is an
            integer or is also in `fixed`. If every start diverged however far it backed off, or
            every gradient was NaN, infinite or 0.

    Examples:
        >>> import gtd_jax as gtd
        >>> walk = gtd.problems.random_walk()
        >>> tuning = gtd.tune(gtd.td, walk, {"alpha": 0.01}, seeds=4, steps=100, iterations=5)
        >>> tuning.setting["alpha"] > 0.01, tuning.history.score.shape
        (True, (5, 1))
    """
    if isinstance(algorithm, Agent):
        raise ValueError(f"tune does not apply to the agent {algorithm.name}; sweep it")
    if not starts or (both := set(starts) & set(fixed or {})):
        raise ValueError(f"{both} cannot be both tuned and fixed" if starts else "starts is empty")
    fixed_axes = {name: axes.fixed(value) for name, value in (fixed or {}).items()}
    settings = read_settings(algorithm, {**starts, **fixed_axes})
    tuning_seeds = read_seeds(seeds)
    if integers := [name for name in starts if algorithm.hyper[name].integer]:
        raise ValueError(f"{integers[0]} is an integer, which has no gradient; sweep it")
    (resolved,) = resolve([metric])
    if resolved.better is None and resolved.built_in:
        raise ValueError(
            f"the metric {resolved.name!r} has no direction; say whether higher or lower is better "
            "with gtd.Metric"
        )
    sign = -1 if resolved.better == "higher" else 1
    values = next(settings.groups()).traced_params
    points = np.log(np.stack([inputs.positive(name, values.get(name)) for name in starts], axis=-1))
    iterations = inputs.count("iterations", iterations)
    optimizer = optimizer or optax.adam(
        optax.cosine_decay_schedule(0.2, iterations, 0.05), b1=0.7, b2=0.9
    )
    run_options: dict[str, Any] = {
        "steps": steps,
        "episodes": episodes,
        "metrics": {"score": metric},
    }

    def score(point: Array) -> tuple[Array, Array]:
        hyper = fixed_axes | dict(zip(starts, jnp.exp(point), strict=True))
        grid = run_grid(
            algorithm, problem_or_grid, hyper, seeds=tuning_seeds, curve_points=0, **run_options
        )
        return (sign * grid.mean["score"].mean(),) * 2

    declared = [algorithm.hyper[name] for name in starts]
    with np.errstate(divide="ignore"):
        bounds = np.log(
            [(max(0, bound.at_least, bound.above or 0), bound.at_most) for bound in declared]
        ).T
    path, scores, had_gradient = jax.device_get(
        _descend(score, points, bounds, optimizer, iterations)
    )
    if np.isinf(scores).all():
        raise ValueError(f"all starts of {algorithm.name} diverged, however far they backed off")
    if not had_gradient.any():
        raise ValueError(
            f"every gradient through {algorithm.name} was NaN, infinite or 0, so nothing was "
            "tuned. Look for a root, a norm or a rounding at 0 in the update, or sweep it"
        )
    best = path[np.unravel_index(scores.argmin(), scores.shape)]
    tuned = dict(zip(starts, np.exp(best).tolist(), strict=True))

    run_options["metrics"] = [metric]
    fresh_seeds = tuning_seeds.max() + 1 + np.arange(len(tuning_seeds))
    result = sweep(
        algorithm,
        problem_or_grid,
        tuned | fixed_axes,
        seeds=fresh_seeds,
        progress=False,
        **run_options,
    )
    per_seed = stats.scores(result)
    other_axes = [name for name in per_seed.dims if name != "seed"]
    interval = stats.interval(per_seed.mean(other_axes, keep_attrs=True))
    history = {"score": sign * scores} | dict(
        zip(starts, np.moveaxis(np.exp(path), -1, 0), strict=True)
    )
    setting = tuned | dict(fixed or {})
    return Tuning(
        setting,
        algorithm.params(**setting),
        interval.estimate.item(),
        (interval.low.item(), interval.high.item()),
        result,
        xr.Dataset({name: (("iteration", "start"), series) for name, series in history.items()}),
    )


_State = tuple[Array, Array, optax.OptState]
_History = tuple[Array, Array, Array]


def _descend(
    score: Callable[[Array], tuple[Array, Array]],
    points: np.ndarray,
    bounds: np.ndarray,
    optimizer: optax.GradientTransformation,
    iterations: int,
) -> _History:
    """Descends from each of `points`.

    Returns the points visited, [iterations, starts, d], their scores, and whether each had a finite
    gradient other than 0.
    """

    def step(state: _State, _: None) -> tuple[_State, _History]:
        point, last_finite, optimizer_state = state
        # Forward mode suits the few inputs, and does not have to store the run.
        gradient, value = jax.jacfwd(score, has_aux=True)(point)
        finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
        # Near divergence the gradient explodes, so only the direction of a steep one counts.
        slope = jnp.where(finite, gradient / jnp.maximum(jnp.abs(value), 1e-30), 0)
        change, optimizer_state = optimizer.update(
            slope / jnp.maximum(1, jnp.abs(slope).max()), optimizer_state, point
        )
        retreat = jnp.where(jnp.isnan(last_finite), point - jnp.log(2.0), (point + last_finite) / 2)
        next_point = jnp.clip(jnp.where(finite, point + change, retreat), *bounds)
        next_state = next_point, jnp.where(finite, point, last_finite), optimizer_state
        return next_state, (point, value, finite & gradient.any())

    def descend(point: Array) -> _History:
        start = point, jnp.full_like(point, jnp.nan), optimizer.init(point)
        return jax.lax.scan(step, start, length=iterations)[1]

    return jax.jit(jax.vmap(descend, out_axes=1))(points)
