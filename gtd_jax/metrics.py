"""Errors of linear weights on a problem.

D weights states, or state-action pairs, by the behaviour policy's long-run visit frequency. P and
r belong to the target policy. A = ΦᵀD(Φ − γPΦ), b = ΦᵀDr and C = ΦᵀDΦ.

Each function takes `theta` of shape [..., n] and returns shape [...]. On a problem with G
predictions it takes [..., G, n] and returns their mean.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax.numpy as jnp

from gtd_jax.checks import inputs
from gtd_jax.problems.problem import Problem
from gtd_jax.tracing import flags
from gtd_jax.tracing.differentiation import root
from gtd_jax.tracing.types import Array, Numbers, Scalar, Weights

__all__ = ["Metric", "neu", "rmsbe", "rmspbe", "rmsve"]

Function: TypeAlias = Callable[[Any, Weights], Scalar]


@dataclasses.dataclass(frozen=True)
class Metric:
    """A metric with its direction, which choosing a best setting needs.

    Attributes:
        function: `(problem, theta) -> scalar`, or the name of a built-in metric.
        better: Whether "lower" or "higher" is. A run that diverged gets the worst end.

    Examples:
        >>> import gtd_jax as gtd
        >>> balanced = gtd.Metric("episode_length", better="higher")
        >>> sparse = gtd.Metric(lambda problem, theta: abs(theta).sum(), better="lower")
    """

    function: Function | str
    better: Literal["lower", "higher"]

    def __post_init__(self) -> None:
        inputs.one_of("better", self.better, dict.fromkeys(["lower", "higher"]))


def rmspbe(problem: Problem, theta: Numbers) -> Array:
    """The root mean squared projected Bellman error, √((b − Aθ)ᵀC⁺(b − Aθ))."""
    return _mean(problem, root(_squared(problem, "rmspbe", theta)))


def rmsve(problem: Problem, theta: Numbers) -> Array:
    """The root mean squared value error, ‖Φθ − v‖ under D."""
    return _mean(problem, root(_squared(problem, "rmsve", theta)))


def rmsbe(problem: Problem, theta: Numbers) -> Array:
    """The root mean squared Bellman error, ‖r + γPΦθ − Φθ‖ under D."""
    return _mean(problem, root(_squared(problem, "rmsbe", theta)))


def neu(problem: Problem, theta: Numbers) -> Array:
    """The squared norm of the expected TD update, ‖b − Aθ‖²."""
    return _mean(problem, _squared(problem, "neu", theta))


@flags.with_plain_arithmetic
def _squared(problem: Problem, metric: str, theta: Numbers) -> Array:
    if not isinstance(problem, Problem):
        raise ValueError(f"{metric} needs one problem, got {problem!r}")
    weights = inputs.shaped(
        "theta", jnp.asarray(theta, float), (..., *problem.initial_weights.shape)
    )
    return problem.current().error(metric)(weights)


def _mean(problem: Problem, errors: Array) -> Array:
    errors = errors.mean(axis=-1) if problem.predictions else errors
    return jnp.where(jnp.isnan(errors), jnp.inf, errors)
