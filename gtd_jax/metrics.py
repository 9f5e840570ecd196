"""Errors of weights on a problem.

D weights states, or state-action pairs, by the behaviour policy's long-run visit frequency. P and
r belong to the target policy. A = ΦᵀD(Φ − γPΦ), b = ΦᵀDr and C = ΦᵀDΦ.

Each function takes `theta` of shape [..., n] and returns shape [...]. On a problem with G
predictions it takes [..., G, n] and returns their mean. With `network=`, `theta` is that network's
pytree. Its values then stand for Φθ, and its gradients for the rest of Φ (Maei et al. 2009).
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from gtd_jax.checks import inputs
from gtd_jax.learner.network import Network, check_is_network
from gtd_jax.problems.problem import Problem
from gtd_jax.tracing import flags
from gtd_jax.tracing.differentiation import root
from gtd_jax.tracing.types import Array, Scalar, Tree, Weights

__all__ = ["Metric", "neu", "rmsbe", "rmspbe", "rmsve"]

Function: TypeAlias = Callable[[Any, Weights], Scalar]
StateFunction: TypeAlias = Callable[[Any, Any, Array], Scalar]


@dataclasses.dataclass(frozen=True)
class Metric:
    """A metric, with what it looks at and its direction, which choosing a best setting needs.

    Attributes:
        function: `(problem, theta) -> scalar or vector`, or the name of a built-in metric.
        better: Whether "lower" or "higher" is, if either. A run that diverged gets the worst end.
        of_state: The function is `(problem, state, step)`: it gets the learner's whole state, and
            how many steps that has behind it.

    Examples:
        >>> import gtd_jax as gtd
        >>> balanced = gtd.Metric("episode_length", better="higher")
        >>> sparse = gtd.Metric(lambda problem, theta: abs(theta).sum(), better="lower")
        >>> secondary = gtd.Metric(lambda problem, state, step: state.w, of_state=True)
    """

    function: Function | StateFunction | str
    better: Literal["lower", "higher"] | None = None
    of_state: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.better is not None:
            inputs.one_of("better", self.better, dict.fromkeys(["lower", "higher"]))
        if self.of_state:
            inputs.function("a metric of the state", self.function)


def rmspbe(problem: Problem, theta: Tree, network: Network | None = None) -> Array:
    """The root mean squared projected Bellman error, √((b − Aθ)ᵀC⁺(b − Aθ))."""
    return _mean(problem, root(_squared(problem, "rmspbe", theta, network)))


def rmsve(problem: Problem, theta: Tree, network: Network | None = None) -> Array:
    """The root mean squared value error, ‖Φθ − v‖ under D."""
    return _mean(problem, root(_squared(problem, "rmsve", theta, network)))


def rmsbe(problem: Problem, theta: Tree, network: Network | None = None) -> Array:
    """The root mean squared Bellman error, ‖r + γPΦθ − Φθ‖ under D."""
    return _mean(problem, root(_squared(problem, "rmsbe", theta, network)))


def neu(problem: Problem, theta: Tree, network: Network | None = None) -> Array:
    """The squared norm of the expected TD update, ‖b − Aθ‖²."""
    return _mean(problem, _squared(problem, "neu", theta, network))


@flags.with_plain_arithmetic
def _squared(problem: Problem, metric: str, theta: Tree, network: Network | None) -> Array:
    if not isinstance(problem, Problem):
        raise ValueError(f"{metric} needs one problem, got {problem!r}")
    problem = problem.current()
    if network is None:
        error, shape = problem.error(metric), (..., *problem.initial_weights.shape)
        return error(inputs.shaped("theta", jnp.asarray(theta, float), shape))
    check_is_network(network)
    if problem.predictions:
        raise ValueError(f"a network's {metric} needs a problem with one prediction")
    seen, key = dataclasses.replace(problem, for_networks=True), jax.random.key(0)

    def first_values() -> Array:
        return network.values(theta, seen.step(key, seen.reset(key)).transition.phi)

    by_action = jax.eval_shape(first_values).size > 1
    return problem.as_networks_see(by_action).network_error(metric, network.values, theta)


def _mean(problem: Problem, errors: Array) -> Array:
    errors = errors.mean(axis=-1) if problem.predictions else errors
    return jnp.where(jnp.isnan(errors), jnp.inf, errors)
