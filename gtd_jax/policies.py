"""Policies that turn action values into probabilities, for agents."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """A rule for choosing actions.

    Attributes:
        name: Its name.
        probabilities: `(params, values[A]) -> probabilities[A]`.
        hyper: Its hyper-parameters with their defaults, which join the agent's.
    """

    name: str
    probabilities: Callable[[Any, jax.Array], jax.Array]
    hyper: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Policy {self.name}({', '.join(self.hyper)})>"


def _greedy(params: Any, values: jax.Array) -> jax.Array:
    """Tied actions share the probability, so ties are broken at random."""
    best = (values == values.max()).astype(values.dtype)
    return best / best.sum()


def _epsilon_greedy(params: Any, values: jax.Array) -> jax.Array:
    return (1 - params.epsilon) * _greedy(params, values) + params.epsilon / len(values)


def _softmax(params: Any, values: jax.Array) -> jax.Array:
    return jax.nn.softmax(values / params.temperature)


greedy = Policy("greedy", _greedy)
epsilon_greedy = Policy("epsilon_greedy", _epsilon_greedy, {"epsilon": 0.1})
softmax = Policy("softmax", _softmax, {"temperature": 1.0})
