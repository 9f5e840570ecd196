"""What it takes to score a learner's values on a problem, and how linear weights are scored."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp

from gtd_jax.checks import inputs
from gtd_jax.errors.quadratic import Quadratic
from gtd_jax.tracing.differentiation import root
from gtd_jax.tracing.types import Array, Tree

Predict: TypeAlias = Callable[[Any, Any], Array]  # the values, from weights and one input
# An error whose matrix has more entries than this would dwarf the update that it follows.
_COSTLY_ENTRIES = 2**15


class Evaluator(abc.ABC):
    """Scores values on one problem. `Problem.evaluator` gives the kind that its encoder needs."""

    @abc.abstractmethod
    def squared_error(self, name: str, predict: Predict, theta: Tree) -> Array:
        """Returns the square behind the named error."""

    @abc.abstractmethod
    def start_value(self, predict: Predict, theta: Tree, problem_state: Tree) -> Array:
        """Returns the mean value at an episode's start, under the target policy."""

    @abc.abstractmethod
    def is_costly(self, name: str, theta: Tree) -> bool:
        """Says whether taking a metric after every update would cost far more than learning."""

    def error(self, name: str, predict: Predict, theta: Tree) -> Array:
        """Returns the named error. Weights that are not finite give infinity, and never NaN."""
        squared = self.squared_error(name, predict, theta)
        error = jnp.asarray(squared if name == "neu" else root(squared), float)
        return jnp.where(jnp.isnan(error), jnp.inf, error)


@dataclasses.dataclass(frozen=True)
class LinearEvaluator(Evaluator):
    """Scores linear weights by quadratic forms that were factored ahead. It needs no `predict`.

    Attributes:
        errors: The squared errors, by the name of their metric.
        shape: The weights' shape: [n], or [G, n] with G predictions, whose errors are averaged.
        start_features: Maps the problem's state to the mean features at an episode's start.
        start_columns: The indices of the features that `start_features` gives, or None for all.
    """

    errors: Mapping[str, Quadratic]
    shape: tuple[int, ...]
    start_features: Callable[[Tree], Array]
    start_columns: Array | None

    def squared_error(self, name: str, predict: Predict, theta: Tree) -> Array:
        return self.errors[name](self._checked(theta))

    def error(self, name: str, predict: Predict, theta: Tree) -> Array:
        errors = super().error(name, predict, theta)
        return errors.mean(axis=-1) if len(self.shape) == 2 else errors

    def start_value(self, predict: Predict, theta: Tree, problem_state: Tree) -> Array:
        weights = self._checked(theta)
        weights = weights if self.start_columns is None else weights[..., self.start_columns]
        return jnp.einsum("...i,...i->...", self.start_features(problem_state), weights).mean()

    def is_costly(self, name: str, theta: Tree) -> bool:
        return name in self.errors and self.errors[name].entries > _COSTLY_ENTRIES

    def _checked(self, theta: Tree) -> Array:
        return inputs.shaped("theta", jnp.asarray(theta, float), (..., *self.shape))
