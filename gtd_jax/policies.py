"""Policies that turn action values into probabilities, for agents."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gtd_jax.learner.params import Declaration, Hyper, Params, fraction, non_negative
from gtd_jax.tracing.types import Array

__all__ = ["Policy", "decaying_epsilon_greedy", "epsilon_greedy", "greedy", "softmax"]


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """Defines how an agent turns action values into probabilities.

    Pass a policy to `gtd.agent`, as the behaviour or as the target.

    Attributes:
        name: Becomes part of the agent's name.
        probabilities: `(params, values[A]) -> probabilities[A]`. An action that is not available
            has the value −inf, and any probability that it gets goes to the others.
        hyper: Its hyper-parameters, each a `Hyper` or a plain default. They join the agent's.
        doc: What `help` and the reference say of it.
        schedule: `(params, steps taken) -> {name: value}`. When the agent acts or learns, these
            take the place of the hyper-parameters of those names.
        built_in: Whether it is one of `gtd.policies`. It is not an argument.

    Examples:
        >>> import gtd_jax as gtd, jax.numpy as jnp
        >>> def evenly(params, values):
        ...     return jnp.ones_like(values) / len(values)
        >>> gtd.agent(gtd.td, gtd.policies.Policy("random", evenly), gtd.policies.greedy)
        <Agent td_random_greedy(alpha, lam=None): action values>
    """

    name: str
    probabilities: Callable[[Any, Array], Array]
    hyper: Mapping[str, Declaration] = dataclasses.field(default_factory=dict)
    doc: str = ""
    schedule: Callable[[Any, Array], Mapping[str, Array]] | None = None
    built_in: bool = dataclasses.field(default=False, init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "__doc__", self.doc or type(self).__doc__)

    def __repr__(self) -> str:
        return f"<Policy {self.name}({', '.join(self.hyper)})>"

    def among(self, params: Params | None, values: Array, available: Array | None) -> Array:
        """Computes the policy's probabilities over the available actions.

        Args:
            params: Has the policy's hyper-parameters as attributes.
            values: The action values, [A].
            available: A boolean mask [A], or None if every action is available.

        Returns:
            The probabilities, [A], which are 0 for an action that is not available. They are
            uniform over the available actions if the policy gives none of those any probability.
        """
        masked = values if available is None else jnp.where(available, values, -jnp.inf)
        probabilities = jnp.asarray(self.probabilities(params, masked), float)
        if available is None:
            return probabilities
        probabilities = jnp.where(available & (probabilities > 0), probabilities, 0)
        probabilities = jnp.where(probabilities.any(), probabilities, available)
        return probabilities / probabilities.sum()


def _evenly(mask: Array, like: Array) -> Array:
    return mask.astype(like.dtype) / mask.sum(dtype=like.dtype)


def _greedy(params: Params, values: Array) -> Array:
    return _evenly(values == values.max(), values)


def _epsilon_greedy(params: Params, values: Array) -> Array:
    explore = _evenly(values != -jnp.inf, values)
    return (1 - params.epsilon) * _greedy(params, values) + params.epsilon * explore


def _falling_epsilon(params: Params, steps: Array) -> dict[str, Array]:
    share_left = jnp.maximum(params.epsilon_steps - steps, 0) / jnp.maximum(params.epsilon_steps, 1)
    return {"epsilon": params.epsilon + share_left * (params.epsilon_start - params.epsilon)}


def _softmax(params: Params, values: Array) -> Array:
    return jax.nn.softmax(values / params.temperature)


greedy = Policy(
    "greedy", _greedy, doc="Takes the action of highest value. Ties are broken at random."
)
epsilon_greedy = Policy(
    "epsilon_greedy",
    _epsilon_greedy,
    {"epsilon": fraction(0.1)},
    "Greedy, but uniform over the available actions with chance `epsilon`.",
)
decaying_epsilon_greedy = Policy(
    "decaying_epsilon_greedy",
    _epsilon_greedy,
    {"epsilon": fraction(0.01), "epsilon_start": fraction(1.0), "epsilon_steps": non_negative(2e4)},
    "ε-greedy, with ε falling evenly from `epsilon_start` to `epsilon` over `epsilon_steps` steps.",
    _falling_epsilon,
)
softmax = Policy(
    "softmax",
    _softmax,
    {"temperature": Hyper(1.0, above=0)},
    "Takes an action with a chance in proportion to exp(value / `temperature`).",
)
for _policy in greedy, epsilon_greedy, decaying_epsilon_greedy, softmax:
    vars(_policy)["built_in"] = True
