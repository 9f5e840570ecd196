"""Encoders turn a problem's features into what a kind of learner reads."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp

from gtd_jax.learner.observations import PerAction
from gtd_jax.learner.sparse import Features, Sparse, as_array, as_features
from gtd_jax.learner.transition import FEATURE_FIELDS, Transition
from gtd_jax.tracing.dtypes import is_float
from gtd_jax.tracing.trees import tree_index
from gtd_jax.tracing.types import Numbers


def as_raw_features(features: Numbers | Sparse) -> Features:
    """Converts like `as_features`, but integers and flags keep their dtype for a buffer's sake."""
    if isinstance(features, Sparse) or is_float(array := jnp.asarray(features)):
        return as_features(features)
    return array


def could_be_rows(features: Features, actions: int) -> bool:
    """Whether features have the shape of a row for each action, which an image may have too."""
    return not isinstance(features, Sparse) and features.shape[:-1] == (actions,)


def is_image(features: Features, actions: int | None) -> bool:
    """Whether features with several axes are one input, and not a row for each of the actions."""
    several_axes = not isinstance(features, Sparse) and features.ndim > 1
    return several_axes and features.shape[:-1] != (actions,)


@dataclasses.dataclass(frozen=True)
class Encoder(abc.ABC):
    """Says what a learner sees of an observation, and of a step.

    Attributes:
        image: Features with several axes are one input. Otherwise they have a row per action.
    """

    linear: ClassVar[bool] = False

    image: bool = False

    @abc.abstractmethod
    def observe(self, features: Features) -> Any:
        """Returns what the learner gets for the features of one state."""

    def complete(self, t: Transition) -> Transition:
        """Returns the transition that a rule reads, from one that holds raw features.

        For action values, `t` has `action`, and the policies at s′ that are known.
        """
        fields = t.given
        return t.replace(**{k: self.observe(fields[k]) for k in FEATURE_FIELDS if k in fields})


class LinearEncoder(Encoder):
    """Gives vectors of floats. For action values, it picks and averages the actions' rows."""

    linear = True

    def observe(self, features: Features) -> Features:
        floats = as_features(features)
        return as_array(floats).ravel() if self.image else floats

    def complete(self, t: Transition) -> Transition:
        t = super().complete(t)
        if t.action is None:
            return t
        rows = t.next_phi
        policies = (t.next_policy, t.next_behaviour)
        under_target, under_behaviour = (
            None if policy is None else policy @ rows for policy in policies
        )
        derived: dict[str, Any] = {
            "next_phi_behaviour": under_behaviour,
            "next_phi_sampled": None if t.next_action is None else tree_index(rows, t.next_action),
        }
        fields: dict[str, Any] = (
            derived | t.given | {"phi": tree_index(t.phi, t.action), "next_phi": under_target}
        )
        used_up: dict[str, Any] = dict.fromkeys(
            ["action", "next_policy", "next_behaviour", "next_action"]
        )
        return Transition(**fields | used_up)


class NetworkEncoder(Encoder):
    """Gives dense arrays in their own shape. Action features are an input for each action."""

    def observe(self, features: Features | PerAction) -> Any:
        if isinstance(features, PerAction):
            return features
        array = jnp.atleast_1d(as_array(as_raw_features(features)))
        return PerAction(array) if array.ndim == 2 and not self.image else array


class RawEncoder(Encoder):
    """Leaves the features as they are, for an agent that encodes them itself."""

    def observe(self, features: Features) -> Features:
        return features
