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
    """What `tune` found.

    Attributes:
        setting: The tuned and the fixed hyper-parameters, by name.
        params: The same, as the algorithm's params.
        score: The metric's mean at that setting, on fresh seeds.
        interval: Its 95% interval.
        result: The sweep on those fresh seeds.
        history: Over `iteration` and `start`: the hyper-parameters, and the `score` on the seeds
            that were tuned on, which is infinite where a run diverged.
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
    """Optimise a metric's mean over runs, seeds and problems, by descent on log hyper-parameters.

    Args:
        algorithm: Any but an agent, whose choices of action have no gradient.
        problem_or_grid: Problems of one shape; one setting serves them all.
        starts: The hyper-parameters to tune, with one or more positive values each. Every
            combination is a start. A start that diverges backs off and goes on.
        seeds: To tune on. As many further seeds give the reported score.
        steps: The length of a run. Pass this or `episodes`.
        episodes: The length of a run.
        fixed: Hyper-parameters that are not tuned.
        metric: A name or a `Metric`, which must have a direction, or a function to minimise.
        iterations: Of descent.
        optimizer: An optax optimiser. Default: Adam with a rate that decays from 0.2.
    """
    if isinstance(algorithm, Agent):
        raise ValueError(f"tune does not apply to the agent {algorithm.name}; sweep it")
    if not starts or (both := set(starts) & set(fixed or {})):
        raise ValueError(f"{both} cannot be both tuned and fixed" if starts else "starts is empty")
    fixed_axes = {name: axes.fixed(value) for name, value in (fixed or {}).items()}
    settings, tuning_seeds = read_settings(algorithm, {**starts, **fixed_axes}), read_seeds(seeds)
    if integers := [name for name in starts if algorithm.hyper[name].integer]:
        raise ValueError(f"{integers[0]} is an integer, which has no gradient; sweep it")
    (resolved,) = resolve([metric])
    if resolved.better is None and resolved.built_in:
        raise ValueError(
            f"the metric {resolved.name!r} has no direction; say whether higher or lower is better "
            "with gtd.Metric"
        )
    sign, values = -1 if resolved.better == "higher" else 1, next(settings.batches()).traced_params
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
    interval = stats.interval(per_seed.mean([name for name in per_seed.dims if name != "seed"]))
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
    """The points visited, [iterations, starts, d], their scores, and which had a gradient."""

    def step(state: _State, _: None) -> tuple[_State, _History]:
        point, last_finite, optimizer_state = state
        # Forward mode: there are few inputs, and it needs no memory of the run.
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
