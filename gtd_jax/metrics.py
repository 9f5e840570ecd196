"""Errors of weights on a problem.

D weights states, or state-action pairs, by the behaviour policy's long-run visit frequency. P and
r belong to the target policy. A = ΦᵀD(Φ − γPΦ), b = ΦᵀDr and C = ΦᵀDΦ.

Each function takes `theta` of shape [..., n] and returns shape [...]. On a problem with G
predictions it takes [..., G, n] and returns the mean of their errors. With `network=`, `theta` is
that network's pytree. The network's values then stand for Φθ, and its gradients for Φ wherever
else Φ appears (Maei et al. 2009).
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax

from gtd_jax.checks import inputs
from gtd_jax.errors.network import over_weights
from gtd_jax.learner.encoder import NetworkEncoder
from gtd_jax.learner.functions import linear_values
from gtd_jax.learner.network import Network, check_is_network, refuse_recurrent
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.problem import Problem
from gtd_jax.results.bounds import Bounds, read_bounds
from gtd_jax.tracing import flags
from gtd_jax.tracing.types import Array, Key, Scalar, Tree, Weights

__all__ = ["Metric", "frozen_return", "neu", "rmsbe", "rmspbe", "rmsve"]

Function: TypeAlias = Callable[[Any, Weights], Scalar]
StateFunction: TypeAlias = Callable[[Any, Any, Array], Scalar]
TransitionFunction: TypeAlias = Callable[[Any, Any, Transition], Scalar]


@dataclasses.dataclass(frozen=True)
class Metric:
    """Tells a run what to measure, and whether lower or higher is better.

    `metrics=` also takes a bare name or function. Wrap one in a `Metric` to give it the direction
    that choosing a best setting needs, to declare its bounds, or to let it read the whole state or
    the transition.

    Attributes:
        function: `(problem, theta) -> scalar or vector`, or the name of a built-in metric.
        better: "lower" or "higher". With None, a built-in metric keeps the direction that it has.
            A run that diverged gets the worst score in this direction.
        of_state: If true, the function is `(problem, state, step) -> scalar or vector`. It gets
            the learner's whole state, and the number of steps that the state has learned from.
        of_transition: If true, the function is `(params, state, transition) -> scalar or vector`.
            It gets the arguments of every update, so the state is that from before the update. A
            point of its curve is the mean over the steps since the previous point.
        bounds: The lowest and the highest value that it can have. Either may be infinite. Results
            keep them for their intervals. With None, a built-in metric keeps the bounds it has.

    Raises:
        ValueError: If `better` is not "lower", "higher" or None. If `of_state` and `of_transition`
            are both true, or if one is and `function` cannot be called. If `bounds` is not an
            increasing pair.

    Examples:
        >>> import gtd_jax as gtd
        >>> balanced = gtd.Metric("episode_length", better="higher")
        >>> capped = gtd.Metric("episode_return", bounds=(0, 500))
        >>> sparse = gtd.Metric(lambda problem, theta: abs(theta).sum(), better="lower")
        >>> secondary = gtd.Metric(lambda problem, state, step: state.w, of_state=True)
        >>> ratio = gtd.Metric(lambda params, state, t: t.rho, of_transition=True)
    """

    function: Function | StateFunction | TransitionFunction | str
    better: Literal["lower", "higher"] | None = None
    of_state: bool = dataclasses.field(default=False, kw_only=True)
    of_transition: bool = dataclasses.field(default=False, kw_only=True)
    bounds: Bounds | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.bounds is not None:
            object.__setattr__(self, "bounds", read_bounds(self.bounds))
        if self.better is not None:
            inputs.one_of("better", self.better, dict.fromkeys(["lower", "higher"]))
        if self.of_state and self.of_transition:
            raise ValueError("pass of_state or of_transition, which gets the state too, not both")
        if self.of_state or self.of_transition:
            inputs.function("a metric of the state or the transition", self.function)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FrozenReturn(Metric):
    """What `frozen_return` makes."""

    episodes: int
    greedy: bool


def frozen_return(episodes: int = 5, *, greedy: bool = True) -> Metric:
    """Makes the metric "frozen_return", an agent's mean return while it does not learn.

    At each point of the curve, a copy of the agent acts as in `gtd.evaluate`, in episodes of its
    own. The training's experience and numbers stay as they would be without it.

    Args:
        episodes: How many the copy takes at each point.
        greedy: As in `gtd.evaluate`.

    Returns:
        A metric for `metrics=`, for which higher is better. The problem needs a time limit.

    Raises:
        ValueError: If `episodes` is not a positive integer.

    Examples:
        >>> import gtd_jax as gtd
        >>> agent, maze = gtd.deep.stream_q(gtd.networks.mlp([8])), gtd.problems.t_maze(2)
        >>> metric = gtd.metrics.frozen_return(episodes=5)
        >>> gtd.sweep(agent, maze, {}, seeds=2, steps=500, metrics=metric).frozen_return.dims
        ('seed', 'step')
    """
    count = inputs.count("episodes", episodes)
    return FrozenReturn("frozen_return", "higher", episodes=count, greedy=bool(greedy))


def rmspbe(problem: Problem, theta: Tree, network: Network | None = None) -> Array:
    """Computes the root mean squared projected Bellman error, √((b − Aθ)ᵀC⁺(b − Aθ)).

    It is 0 at the TD fixed point. It is exact on a finite problem, and is estimated from held-out
    transitions on an environment or a log.

    Args:
        problem: One problem from `gtd.problems`, and not a grid or a family.
        theta: Linear weights of shape [..., n], or [..., G, n] on a problem with G predictions.
            With `network`, the pytree of that network's weights.
        network: The `gtd.Network` that `theta` belongs to, or None for linear weights. A network
            needs a problem with one prediction.

    Returns:
        The error, of shape [...], averaged over any predictions. For a network it is a scalar.

    Raises:
        ValueError: If the arguments do not fit each other or are not of the kinds above, or if a
            network's gradients would not fit in memory. Also if the problem has no RMSPBE, as with
            an environment without policies or a log with `held_out=0`. The message says why.

    Examples:
        >>> import gtd_jax as gtd
        >>> walk = gtd.problems.random_walk()
        >>> round(float(gtd.metrics.rmspbe(walk, walk.initial_weights)), 3)
        0.24
        >>> round(float(gtd.metrics.rmspbe(walk, walk.td_fixed_point)), 3)
        0.0
    """
    return _error(problem, "rmspbe", theta, network)


def rmsve(problem: Problem, theta: Tree, network: Network | None = None) -> Array:
    """Computes the root mean squared value error, ‖Φθ − v‖ under D.

    It is exact on a finite problem. On an environment, Monte Carlo returns of the target policy
    stand in for the true values v.

    Args:
        problem: One problem from `gtd.problems`, and not a grid or a family.
        theta: Linear weights of shape [..., n], or [..., G, n] on a problem with G predictions.
            With `network`, the pytree of that network's weights.
        network: The `gtd.Network` that `theta` belongs to, or None for linear weights. A network
            needs a problem with one prediction.

    Returns:
        The error, of shape [...], averaged over any predictions. For a network it is a scalar.

    Raises:
        ValueError: If the arguments do not fit each other or are not of the kinds above. Also if
            the problem has no RMSVE, as with a log or an environment without policies. The message
            says why.

    Examples:
        >>> import gtd_jax as gtd, numpy as np
        >>> walk = gtd.problems.random_walk("tabular")
        >>> theta = np.stack([walk.true_values, walk.true_values + 0.5])
        >>> [round(float(error), 3) for error in gtd.metrics.rmsve(walk, theta)]
        [0.0, 0.5]
    """
    return _error(problem, "rmsve", theta, network)


def rmsbe(problem: Problem, theta: Tree, network: Network | None = None) -> Array:
    """Computes the root mean squared Bellman error, ‖r + γPΦθ − Φθ‖ under D.

    Only finite problems have it, because it cannot be estimated from single transitions.

    Args:
        problem: One problem from `gtd.problems`, and not a grid or a family.
        theta: Linear weights of shape [..., n], or [..., G, n] on a problem with G predictions.
            With `network`, the pytree of that network's weights.
        network: The `gtd.Network` that `theta` belongs to, or None for linear weights. A network
            needs a problem with one prediction.

    Returns:
        The error, of shape [...], averaged over any predictions. For a network it is a scalar.

    Raises:
        ValueError: If the arguments do not fit each other or are not of the kinds above. Also if
            the problem has no RMSBE, as with an environment or a log. The message says why.

    Examples:
        >>> import gtd_jax as gtd
        >>> baird = gtd.problems.baird()
        >>> round(float(gtd.metrics.rmsbe(baird, baird.initial_weights)), 2)
        8.22
    """
    return _error(problem, "rmsbe", theta, network)


def neu(problem: Problem, theta: Tree, network: Network | None = None) -> Array:
    """Computes the squared norm of the expected TD update, ‖b − Aθ‖².

    Like the RMSPBE, it is 0 at the TD fixed point, and is estimated on an environment or a log.
    Unlike the RMSPBE, it is a square, and it depends on the units of the features.

    Args:
        problem: One problem from `gtd.problems`, and not a grid or a family.
        theta: Linear weights of shape [..., n], or [..., G, n] on a problem with G predictions.
            With `network`, the pytree of that network's weights.
        network: The `gtd.Network` that `theta` belongs to, or None for linear weights. A network
            needs a problem with one prediction.

    Returns:
        The error, of shape [...], averaged over any predictions. For a network it is a scalar.

    Raises:
        ValueError: If the arguments do not fit each other or are not of the kinds above, or if a
            network's gradients would not fit in memory. Also if the problem has no NEU, as with an
            environment without policies or a log with `held_out=0`. The message says why.

    Examples:
        >>> import gtd_jax as gtd
        >>> walk = gtd.problems.random_walk()
        >>> round(float(gtd.metrics.neu(walk, walk.initial_weights)), 4)
        0.0064
    """
    return _error(problem, "neu", theta, network)


@flags.with_plain_arithmetic
def _error(problem: Problem, name: str, theta: Tree, network: Network | None) -> Array:
    if not isinstance(problem, Problem):
        raise ValueError(f"{name} needs one problem, got {problem!r}")
    problem = problem.current()
    if network is None:
        problem.require(name)
        if not problem.encoder.linear:
            raise ValueError(f"these weights are a network's; pass network= to {name}")
        return problem.evaluator().error(name, linear_values, theta)
    check_is_network(network)
    refuse_recurrent(network, name, "it needs one value for each state")
    if problem.predictions:
        raise ValueError(f"a network's {name} needs a problem with one prediction")
    problem = problem.with_encoder(NetworkEncoder, _has_several_outputs(network, theta, problem))
    problem.require(name)
    return problem.evaluator().error(name, *over_weights(network.values, theta, network))


def _has_several_outputs(network: Network, theta: Tree, problem: Problem) -> bool:
    encoded = dataclasses.replace(problem, encoder=NetworkEncoder(problem.encoder.image))

    def first_values(key: Key) -> Array:
        return network.values(theta, encoded.step(key, encoded.reset(key)).transition.phi)

    return jax.eval_shape(first_values, jax.random.key(0)).size > 1
