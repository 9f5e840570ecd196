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

from gtd_jax.checks import inputs
from gtd_jax.learner.algorithm import linear_values
from gtd_jax.learner.encoder import NetworkEncoder
from gtd_jax.learner.network import Network, check_is_network
from gtd_jax.problems.problem import Problem
from gtd_jax.tracing import flags
from gtd_jax.tracing.types import Array, Key, Scalar, Tree, Weights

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
    return _error(problem, "rmspbe", theta, network)


def rmsve(problem: Problem, theta: Tree, network: Network | None = None) -> Array:
    """The root mean squared value error, ‖Φθ − v‖ under D."""
    return _error(problem, "rmsve", theta, network)


def rmsbe(problem: Problem, theta: Tree, network: Network | None = None) -> Array:
    """The root mean squared Bellman error, ‖r + γPΦθ − Φθ‖ under D."""
    return _error(problem, "rmsbe", theta, network)


def neu(problem: Problem, theta: Tree, network: Network | None = None) -> Array:
    """The squared norm of the expected TD update, ‖b − Aθ‖²."""
    return _error(problem, "neu", theta, network)


@flags.with_plain_arithmetic
def _error(problem: Problem, name: str, theta: Tree, network: Network | None) -> Array:
    if not isinstance(problem, Problem):
        raise ValueError(f"{name} needs one problem, got {problem!r}")
    problem = problem.current()
    if network is None:
        problem.error(name)
        return problem.evaluator().error(name, linear_values, theta)
    check_is_network(network)
    if problem.predictions:
        raise ValueError(f"a network's {name} needs a problem with one prediction")
    problem = problem.with_encoder(NetworkEncoder, _has_several_outputs(network, theta, problem))
    problem.require(name)
    return problem.evaluator().error(name, network.values, theta)


def _has_several_outputs(network: Network, theta: Tree, problem: Problem) -> bool:
    encoded = dataclasses.replace(problem, encoder=NetworkEncoder(problem.encoder.image))

    def first_values(key: Key) -> Array:
        return network.values(theta, encoded.step(key, encoded.reset(key)).transition.phi)

    return jax.eval_shape(first_values, jax.random.key(0)).size > 1
